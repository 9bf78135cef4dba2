//! Garbage collection, and the other passes over the whole repository.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::pins::{ANNOUNCEMENT_SECONDS, COLLECTING, DigestList, NODES};
use super::records::Envelope;
use super::{REQUESTS_AT_ONCE, Repository};
use crate::bucket::{If, LAYERS, layer_key, tree_key};
use crate::pointer::{Hashing, Pointer};
use crate::remote::TRACES;
use crate::{Checked, Digest, Kind, LayerId, Result, Space, Version, parallel};

/// A collection stops deleting after this long, which leaves a margin for clocks that disagree.
const DELETING_TIME: Duration = Duration::from_secs(ANNOUNCEMENT_SECONDS / 2);
const VERIFY_STEP: usize = 4 << 20;

/// What a collection removed, or would remove.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    /// Layers.
    pub layers: u64,
    /// Their size in the repository.
    pub bytes: u64,
    /// Records that had expired, and cached build steps.
    pub records: u64,
    /// Layers that no record names, and that stay because some node is using them.
    pub layers_in_use: u64,
}

struct Found {
    kind: Kind,
    name: String,
    version: Version,
    record: Envelope,
}

fn digests<'a>(records: impl IntoIterator<Item = &'a Found>) -> HashSet<Digest> {
    records.into_iter().flat_map(|found| found.record.layers.values()).map(Pointer::name).collect()
}

impl Repository {
    /// Deletes the layers that no record and no node needs. With `drop_cached`, cached build steps
    /// stay only as far as their layers stay anyway. It is safe beside all other work, on any node.
    pub fn collect(&self, dry_run: bool, drop_cached: bool) -> Result<Collected> {
        self.refresh()?;
        let _only_collector = self.collecting.lock();
        let (blobs, traces) = (self.blobs()?, self.entries(TRACES)?);
        let (pinned, records) = (self.pinned()?, self.records()?);

        let (expired, live): (Vec<_>, Vec<_>) =
            records.iter().partition(|found| found.record.is_expired());
        let firm = digests(live.iter().copied().filter(|found| found.kind != Kind::Cached));
        let spare = |found: &&Found| {
            let stays = |digest| firm.contains(digest) || pinned.contains(digest);
            drop_cached
                && found.kind == Kind::Cached
                && !found.record.blobs().all(|blob| stays(&blob.digest))
        };
        let (spare, kept): (Vec<_>, Vec<_>) = live.into_iter().partition(spare);
        let named = digests(kept.iter().copied());
        let unnamed = blobs.keys().filter(|digest| !named.contains(digest));
        let (in_use, mut garbage): (BTreeSet<_>, BTreeSet<_>) =
            unnamed.partition(|digest| pinned.contains(digest));

        let mut doomed = [expired, spare].concat();
        if !dry_run {
            let delete = |found: &&Found| self.delete(found.kind, &found.name, &found.version);
            let mut deleted = parallel::try_map(&doomed, REQUESTS_AT_ONCE, delete)?.into_iter();
            doomed.retain(|_| deleted.next() == Some(true));
            garbage = self.delete_layers(garbage)?;

            let ids: HashSet<_> =
                kept.iter().flat_map(|found| found.record.layers.keys()).collect();
            let orphans = traces
                .iter()
                .filter(|trace| trace.name.parse::<LayerId>().is_ok_and(|id| !ids.contains(&id)));
            let orphans: Vec<_> = orphans.map(|trace| format!("{TRACES}/{}", trace.name)).collect();
            parallel::try_map(&orphans, REQUESTS_AT_ONCE, |key| self.remove(key))?;
            self.request("tidy", "drafts", || self.bucket.tidy())?;
        }
        Ok(Collected {
            layers: garbage.len() as u64,
            bytes: garbage.iter().map(|digest| blobs[digest]).sum(),
            records: doomed.iter().filter(|found| found.record.body.is_some()).count() as u64,
            layers_in_use: in_use.len() as u64,
        })
    }

    /// Deletes those of the candidates that are still garbage once they are announced, and gives them.
    fn delete_layers(&self, candidates: BTreeSet<Digest>) -> Result<BTreeSet<Digest>> {
        if candidates.is_empty() {
            return Ok(candidates);
        }
        let (key, began) = (format!("{COLLECTING}/{}", self.node), Instant::now());
        let announcement = DigestList::new(candidates);
        self.write(&key, &announcement, If::Always)?;
        let needed = (|| Ok([self.pinned()?, digests(&self.records()?), self.pinned()?]))();
        let needed = needed.inspect_err(|_: &crate::Error| drop(self.remove(&key)))?;

        let garbage = announcement.digests.into_iter();
        let garbage: Vec<_> =
            garbage.filter(|digest| !needed.iter().any(|set| set.contains(digest))).collect();
        // After a failure the announcement stays, since a delete may still be on its way.
        let deleted = parallel::try_map(&garbage, REQUESTS_AT_ONCE, |&digest| {
            let in_time = began.elapsed() < DELETING_TIME;
            let keys = [tree_key(digest), layer_key(digest)];
            in_time
                .then(|| keys.iter().try_for_each(|key| self.remove(key)).map(|()| digest))
                .transpose()
        })?;
        self.remove(&key)?;
        Ok(deleted.into_iter().flatten().collect())
    }

    /// The size of each layer.
    fn blobs(&self) -> Result<BTreeMap<Digest, u64>> {
        let blobs = self.entries(LAYERS)?.into_iter();
        Ok(blobs.filter_map(|blob| Some((blob.name.parse().ok()?, blob.size))).collect())
    }

    fn pinned(&self) -> Result<HashSet<Digest>> {
        let lists = self.read_all::<DigestList>(NODES)?.into_iter().map(|(_, pins, _)| pins);
        let current = lists.filter(|pins| pins.age() < self.config.node_timeout_hours * 3600);
        Ok(current.flat_map(|pins| pins.digests).collect())
    }

    /// One record that cannot be read fails them all: nobody knows which layers it needs.
    fn records(&self) -> Result<Vec<Found>> {
        let mut all = Vec::new();
        for kind in Kind::ALL {
            let records = self.read_all(kind.folder())?.into_iter();
            all.extend(records.map(|(name, record, version)| Found {
                kind,
                name,
                version,
                record,
            }));
        }
        Ok(all)
    }

    /// Where the repository's space goes. A layer counts for the first line that needs it.
    pub fn space(&self) -> Result<Vec<Space>> {
        self.id()?;
        let (mut blobs, pinned, records) = (self.blobs()?, self.pinned()?, self.records()?);
        let of = |kind| digests(records.iter().filter(|found| found.kind == kind));
        let everything = blobs.keys().copied().collect();
        let lines = [
            ("templates and snapshots", of(Kind::Template)),
            ("paused sandboxes", of(Kind::Sandbox)),
            ("in use on nodes", pinned),
            ("build cache", of(Kind::Cached)),
            ("garbage", everything),
        ];
        let count = |(what, needed): (_, HashSet<_>)| {
            Space::of(what, needed.iter().filter_map(|digest| blobs.remove(digest)))
        };
        Ok(lines.map(count).into())
    }

    /// Reads every record, and checks every layer that they name against its digest.
    pub fn check(&self) -> Result<Checked> {
        self.id()?;
        let mut checked = Checked::default();
        let mut users: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for kind in Kind::ALL {
            let keys: Vec<_> = self.list(kind)?.keys().map(|name| kind.key(name)).collect();
            let read = |key: &String| Ok::<_, crate::Error>(self.read::<Envelope>(key));
            for (key, record) in keys.iter().zip(parallel::try_map(&keys, REQUESTS_AT_ONCE, read)?)
            {
                match record {
                    Err(error) => checked.problems.push(error.to_string()),
                    Ok(None) => {}
                    Ok(Some((record, _))) => {
                        checked.records += 1;
                        for blob in record.blobs() {
                            users.entry((blob.digest, blob.size)).or_default().push(key.clone());
                        }
                    }
                }
            }
        }
        let blobs: Vec<_> = users.into_iter().collect();
        let problems = parallel::try_map(&blobs, 4, |((digest, size), users)| {
            let Some(problem) = self.check_blob(*digest, *size)? else { return Ok(None) };
            // Its records may have been deleted, and the layer collected, since they were read.
            let needs_it = |key: &&String| {
                let record = self.read::<Envelope>(key).ok().flatten();
                record.is_some_and(|(record, _)| record.blobs().any(|blob| blob.digest == *digest))
            };
            let users: Vec<_> = users.iter().filter(needs_it).map(String::as_str).collect();
            let message =
                format!("{} {problem}; it is needed by {}", layer_key(*digest), users.join(", "));
            Ok::<_, crate::Error>((!users.is_empty()).then_some(message))
        })?;
        checked.problems.extend(problems.into_iter().flatten());
        checked.layers = blobs.len() as u64;
        Ok(checked)
    }

    /// What is wrong with a blob, if anything.
    fn check_blob(&self, digest: Digest, size: u64) -> Result<Option<String>> {
        let key = layer_key(digest);
        match self.request("find", &key, || self.bucket.size(&key))? {
            None => return Ok(Some("is missing".into())),
            Some(found) if found != size => {
                return Ok(Some(format!("has {found} bytes, not {size}")));
            }
            Some(_) => {}
        }
        let mut hashing = Hashing::new(io::sink());
        for start in (0..size).step_by(VERIFY_STEP) {
            let range = start..size.min(start + VERIFY_STEP as u64);
            let read = self.request("read", &key, || {
                hashing.write_all(&self.bucket.read(&key, range.clone())?)
            });
            if let Err(error) = read {
                return Ok(Some(format!("cannot be read ({error})")));
            }
        }
        Ok((hashing.finish().0 != digest).then(|| "does not match its digest".into()))
    }
}
