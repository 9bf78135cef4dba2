//! Garbage collection.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::records::Envelope;
use super::{REQUESTS_AT_ONCE, Repository, now};
use crate::bucket::{If, LAYERS, layer_key, tree_key};
use crate::pointer::{FORMAT, Pointer};
use crate::remote::TRACES;
use crate::{Digest, Kind, LayerId, Result, Version, parallel};

const COLLECTING: &str = "collecting";
/// After this long an announcement is void.
const ANNOUNCEMENT_SECONDS: u64 = 1800;
/// A collection stops deleting after this long, which leaves a margin for clocks that disagree.
const DELETING_TIME: Duration = Duration::from_secs(ANNOUNCEMENT_SECONDS / 2);
/// The claim of the node that does the periodic collections.
const PERIODIC_CLAIM: &str = "periodic collection";

/// The layers that a collector is about to delete.
#[derive(Serialize, Deserialize)]
struct Announcement {
    version: u32,
    written_at: u64,
    digests: BTreeSet<Digest>,
}

/// What a collection removed, or would remove.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    /// Layers.
    pub layers: u64,
    /// Their size in the repository, and that of what deleted recordings had left behind.
    pub bytes: u64,
    /// Records that had expired, and cached build steps.
    pub records: u64,
    /// Layers that no record names, and that stay because some node is using them.
    pub layers_in_use: u64,
}

pub(super) struct Found {
    pub kind: Kind,
    name: String,
    version: Version,
    record: Envelope,
}

pub(super) fn digests<'a>(records: impl IntoIterator<Item = &'a Found>) -> HashSet<Digest> {
    records.into_iter().flat_map(|found| found.record.layers.values()).map(Pointer::name).collect()
}

impl Repository {
    /// Collects, unless another node has begun to within the last `interval`. Every node calls this
    /// once in each `interval`, and only one of them reads the whole repository.
    pub fn collect_if_due(&self, interval: Duration) -> Result<Option<Collected>> {
        let claim = self.claim(PERIODIC_CLAIM, interval)?;
        claim.map(|_| self.collect(false, false)).transpose()
    }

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
            self.collect_histories(kept.iter().filter_map(|found| found.record.body.as_ref()))?;
            self.trim_feed()?;
            self.request("tidy", "drafts", || self.bucket.tidy())?;
        }
        let recorded_bytes = self.recordings().collect(dry_run)?;
        Ok(Collected {
            layers: garbage.len() as u64,
            bytes: garbage.iter().map(|digest| blobs[digest]).sum::<u64>() + recorded_bytes,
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
        let announcement = Announcement { version: FORMAT, written_at: now(), digests: candidates };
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

    /// Returns once no collection has announced any of these digests, which must be pinned.
    pub(super) fn wait_for_collectors(&self, digests: &BTreeSet<Digest>) -> Result<()> {
        self.wait_for("keep layers", || {
            let announced = self.read_all::<Announcement>(COLLECTING)?;
            let clash = announced.iter().find(|(_, announcement, _)| {
                now() < announcement.written_at + ANNOUNCEMENT_SECONDS
                    && !announcement.digests.is_disjoint(digests)
            });
            Ok(clash
                .map_or(Ok(()), |(node, ..)| Err(format!("node {node} is still collecting them"))))
        })
    }

    /// This node's last server may have died while it collected.
    pub(super) fn withdraw_old_announcement(&self) -> Result<()> {
        let Some(_idle) = self.collecting.try_lock() else { return Ok(()) };
        self.remove(&format!("{COLLECTING}/{}", self.node))
    }

    /// The size of each layer.
    pub(super) fn blobs(&self) -> Result<BTreeMap<Digest, u64>> {
        let blobs = self.entries(LAYERS)?.into_iter();
        Ok(blobs.filter_map(|blob| Some((blob.name.parse().ok()?, blob.size))).collect())
    }

    /// One record that cannot be read fails them all: nobody knows which layers it needs.
    pub(super) fn records(&self) -> Result<Vec<Found>> {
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
}
