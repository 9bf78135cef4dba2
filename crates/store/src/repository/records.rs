//! Named JSON documents, each of which keeps its layers in the repository.
//!
//! Stores have no conditional delete. So a record is deleted by winning a conditional write of a
//! tombstone, which is then removed, and nobody writes over a tombstone until its writer is surely done.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{REQUESTS_AT_ONCE, Repository, now, seconds};
use crate::bucket::If;
use crate::pointer::{FORMAT, Pointer};
use crate::{Digest, Error, Fault, Layer, LayerId, Result, Stack, parallel};

/// How long a tombstone's writer may still be removing it.
const TOMBSTONE_SECONDS: u64 = 60;
/// How many names one request of a listing brings.
const NAMES_PER_LISTING: usize = 1000;

/// What a record describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A template or a snapshot.
    Template,
    /// The ids of templates that cannot be found from their name alone.
    Name,
    /// A paused sandbox.
    Sandbox,
    /// A converted image layer or a build step, which a collection may drop.
    Cached,
    /// Work that a node has under way: a [`Repository::claim`], or a fork that it is spreading.
    Claim,
}

impl Kind {
    pub(super) const ALL: [Self; 5] =
        [Self::Template, Self::Name, Self::Sandbox, Self::Cached, Self::Claim];

    pub(super) fn folder(self) -> &'static str {
        match self {
            Self::Template => "records/templates",
            Self::Name => "records/names",
            Self::Sandbox => "records/sandboxes",
            Self::Cached => "records/cached",
            Self::Claim => "records/claims",
        }
    }

    /// No node keeps a copy of the other kinds, so their changes are not worth a request.
    pub(super) fn is_in_the_feed(self) -> bool {
        matches!(self, Self::Template | Self::Name | Self::Sandbox)
    }

    /// A name that is not safe as a file's is hashed.
    pub(super) fn listed_name(name: &str) -> String {
        let plain =
            (1..=64).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric());
        if plain { name.to_owned() } else { Digest::of(name).to_string() }
    }

    pub(super) fn key(self, name: &str) -> String {
        format!("{}/{}", self.folder(), Self::listed_name(name))
    }
}

/// Changes with every write of a record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version(pub(crate) String);

/// A record as it was read.
pub struct Record<T> {
    /// What its writer gave.
    pub body: T,
    /// What a write must name to replace it.
    pub version: Version,
    /// Its layers. While they are held, [`Layers::load`](crate::Layers::load) finds them.
    pub layers: Vec<Layer>,
}

impl<T> Record<T> {
    /// The same record, with its body converted.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Record<U> {
        Record { body: convert(self.body), version: self.version, layers: self.layers }
    }
}

/// A record that was read without its layers. A collection may delete those at any time.
pub struct Peeked<T> {
    /// What its writer gave.
    pub body: T,
    /// What a write must name to replace it.
    pub version: Version,
    /// The [stored size](Layer::stored_bytes) of each of its layers.
    pub layer_sizes: HashMap<LayerId, u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    version: u32,
    /// Makes the content, and so the store's tag, differ from that of every other write.
    nonce: Uuid,
    /// When a collection may delete it.
    pub expires_at: Option<u64>,
    pub layers: BTreeMap<LayerId, Pointer>,
    /// A tombstone has none.
    pub body: Option<Value>,
}

impl Envelope {
    fn new(
        body: Option<Value>,
        layers: BTreeMap<LayerId, Pointer>,
        expires_at: Option<u64>,
    ) -> Self {
        Self { version: FORMAT, nonce: Uuid::new_v4(), expires_at, layers, body }
    }

    pub fn is_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| time <= now())
    }

    /// The blobs that it keeps in the repository.
    pub fn blobs(&self) -> impl Iterator<Item = &Pointer> {
        self.layers.values().filter(|pointer| pointer.registry.is_none())
    }
}

impl Repository {
    /// The names and versions of the records of one kind. Some may be on their way out.
    pub fn list(&self, kind: Kind) -> Result<BTreeMap<String, Version>> {
        self.id()?;
        let entries = self.entries(kind.folder())?;
        self.check_still_there()?;
        Ok(entries.into_iter().map(|entry| (entry.name, entry.version)).collect())
    }

    /// The same for these names only. It lists the folder only if that is likely to be cheaper.
    pub fn versions(&self, kind: Kind, names: &[String]) -> Result<BTreeMap<String, Version>> {
        let found = if names.len() > NAMES_PER_LISTING {
            let mut all = self.list(kind)?;
            names.iter().map(|name| all.remove(&Kind::listed_name(name))).collect()
        } else {
            self.id()?;
            let version = |name: &String| {
                let key = kind.key(name);
                Ok(self.request("read", &key, || self.bucket.get(&key))?.map(|found| found.1))
            };
            let found = parallel::try_map(names, REQUESTS_AT_ONCE, version)?;
            if found.contains(&None) {
                self.check_still_there()?;
            }
            found
        };
        Ok(names.iter().zip(found).filter_map(|(name, it)| Some((name.clone(), it?))).collect())
    }

    /// Reads a record, and neither holds nor pins its layers.
    pub fn peek<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<Option<Peeked<T>>> {
        self.id()?;
        let found = self.peek_key(&kind.key(name))?;
        if found.is_none() {
            self.check_still_there()?;
        }
        Ok(found)
    }

    /// The same for many records at once. One that is damaged gives an error in its own place.
    pub fn peek_all<T: DeserializeOwned + Send>(
        &self,
        kind: Kind,
        names: &[String],
    ) -> Result<Vec<Result<Option<Peeked<T>>>>> {
        self.id()?;
        let peek = |name: &String| match self.peek_key(&kind.key(name)) {
            Err(error) if error.fault() != Fault::Damaged => Err(error),
            peeked => Ok(peeked),
        };
        let found = parallel::try_map(names, REQUESTS_AT_ONCE, peek)?;
        if found.iter().any(|record| matches!(record, Ok(None))) {
            self.check_still_there()?;
        }
        Ok(found)
    }

    fn peek_key<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Peeked<T>>> {
        let Some((Envelope { body: Some(body), layers, .. }, version)) = self.read(key)? else {
            return Ok(None);
        };
        let layer_sizes = layers.into_iter().map(|(id, pointer)| (id, pointer.bytes)).collect();
        Ok(Some(Peeked { body: self.decode_body(key, body)?, version, layer_sizes }))
    }

    fn decode_body<T: DeserializeOwned>(&self, key: &str, body: Value) -> Result<T> {
        serde_json::from_value(body).map_err(|error| {
            self.error(format!("read {key}"), io::Error::new(io::ErrorKind::InvalidData, error))
        })
    }

    /// Reads a record, and makes its layers usable on this node without fetching them.
    pub fn get<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<Option<Record<T>>> {
        self.id()?;
        let key = kind.key(name);
        let mut found = self.read::<Envelope>(&key)?;
        loop {
            let Some((Envelope { body: Some(body), layers: pointers, .. }, version)) = found else {
                return self.check_still_there().map(|()| None);
            };
            let digests: BTreeSet<_> = pointers.values().map(Pointer::name).collect();
            let _needs: Vec<_> = digests.iter().map(|&it| self.layers.ledger.need(it)).collect();
            if !digests.iter().all(|&digest| self.is_confirmed(digest)) {
                self.pin(&digests)?;
                found = self.read(&key)?;
                if found.as_ref().is_none_or(|(_, now)| *now != version) {
                    continue;
                }
                self.confirm(digests);
            }
            let layers =
                pointers.iter().map(|(&id, pointer)| self.layers.get_or_reserve(id, pointer.bytes));
            let layers: Vec<_> = layers.collect();
            let new =
                layers.iter().zip(pointers.values()).filter(|(layer, _)| layer.pointer().is_none());
            let point =
                |&(layer, pointer): &(_, &Pointer)| self.layers.set_pointer(layer, pointer.clone());
            parallel::try_map(&new.collect::<Vec<_>>(), REQUESTS_AT_ONCE, point)?;
            return Ok(Some(Record { body: self.decode_body(&key, body)?, version, layers }));
        }
    }

    /// Publishes `stacks`, and then writes a record that keeps them, if the present one is still
    /// `expected`. Gives the new version, or `None` if another writer came first.
    pub fn put(
        &self,
        kind: Kind,
        name: &str,
        expected: Option<&Version>,
        body: &impl Serialize,
        stacks: &[Stack],
        expires_at: Option<SystemTime>,
    ) -> Result<Option<Version>> {
        self.publish(stacks)?;
        let pointer =
            |layer: &Layer| Ok((layer.id(), layer.pointer().ok_or(Error::Missing(layer.id()))?));
        let layers =
            stacks.iter().flat_map(|stack| &stack.layers).map(pointer).collect::<Result<_>>()?;
        let body = serde_json::to_value(body)
            .map_err(|error| self.error("encode a record", error.into()))?;
        let record = Envelope::new(Some(body), layers, expires_at.map(seconds));
        let key = kind.key(name);
        self.with_log_entry(kind, name, || match expected {
            Some(version) => self.write(&key, &record, If::Unchanged(version)),
            None => self.create(&key, &record),
        })
    }

    fn create(&self, key: &str, record: &Envelope) -> Result<Option<Version>> {
        self.wait_for(&format!("write {key}"), || {
            if let Some(version) = self.write(key, record, If::Absent)? {
                return Ok(Ok(Some(version)));
            }
            Ok(match self.read::<Envelope>(key)? {
                Some((Envelope { body: Some(_), .. }, _)) => Ok(None),
                Some((tombstone, version)) if tombstone.is_expired() => {
                    Ok(self.write(key, record, If::Unchanged(&version))?)
                }
                _ => Err("an earlier record of this name is still being deleted".into()),
            })
        })
    }

    /// Deletes a record if it is still `expected`, and gives whether it was.
    pub fn delete(&self, kind: Kind, name: &str, expected: &Version) -> Result<bool> {
        self.with_log_entry(kind, name, || self.delete_key(&kind.key(name), expected))
    }

    fn delete_key(&self, key: &str, expected: &Version) -> Result<bool> {
        let expires_at = now() + TOMBSTONE_SECONDS;
        let tombstone = Envelope::new(None, BTreeMap::new(), Some(expires_at));
        let won = self.write(key, &tombstone, If::Unchanged(expected))?.is_some();
        // Only once, and only in good time: a late request could hit a successor.
        if won
            && now() + TOMBSTONE_SECONDS / 2 < expires_at
            && let Err(error) = self.bucket.delete(key)
        {
            tracing::debug!("the tombstone {key} is left for a collection: {error}");
        }
        Ok(won)
    }
}
