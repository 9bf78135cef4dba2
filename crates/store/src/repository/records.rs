//! Named JSON documents, each of which keeps its layers in the repository.
//!
//! Stores have no conditional delete. So a record is deleted by winning a conditional write of a
//! tombstone, which is then removed, and nobody writes over a tombstone until its writer is surely done.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{REQUESTS_AT_ONCE, Repository, now, seconds};
use crate::bucket::If;
use crate::pointer::{FORMAT, Pointer, Publication};
use crate::{Digest, Error, Layer, LayerId, Result, Stack, parallel};

/// How long a tombstone's writer may still be removing it.
const TOMBSTONE_SECONDS: u64 = 60;

/// What a record describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A template or a snapshot.
    Template,
    /// A paused sandbox.
    Sandbox,
    /// A converted image layer or a build step, which a collection may drop.
    Cached,
    /// Work that a node has under way: a [`Repository::claim`], or a fork that it is spreading.
    Claim,
}

impl Kind {
    pub(super) const ALL: [Self; 4] = [Self::Template, Self::Sandbox, Self::Cached, Self::Claim];

    pub(super) fn folder(self) -> &'static str {
        match self {
            Self::Template => "records/templates",
            Self::Sandbox => "records/sandboxes",
            Self::Cached => "records/cached",
            Self::Claim => "records/claims",
        }
    }

    /// A name that is not safe as a file's is hashed.
    pub(super) fn key(self, name: &str) -> String {
        let plain =
            (1..=64).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric());
        let name = if plain { name.to_owned() } else { Digest::of(name).to_string() };
        format!("{}/{name}", self.folder())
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
        Ok(self
            .entries(kind.folder())?
            .into_iter()
            .map(|entry| (entry.name, entry.version))
            .collect())
    }

    /// Reads a record, and makes its layers usable on this node without fetching them.
    pub fn get<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<Option<Record<T>>> {
        let key = kind.key(name);
        self.pin()?;
        let mut found = self.read::<Envelope>(&key)?;
        loop {
            let Some((Envelope { body: Some(body), layers: pointers, .. }, version)) = found else {
                return self.check_still_there().map(|()| None);
            };
            let layers =
                pointers.iter().map(|(&id, pointer)| self.layers.get_or_reserve(id, pointer.bytes));
            let layers: Vec<_> = layers.collect();
            let new =
                layers.iter().zip(pointers.values()).filter(|(layer, _)| layer.pointer().is_none());
            let new: Vec<_> = new.collect();
            if !new.is_empty() {
                for (layer, pointer) in &new {
                    let mut publication = layer.0.publication.lock();
                    if matches!(*publication, Publication::Local) {
                        *publication = Publication::Intended(pointer.digest);
                    }
                }
                self.pin()?;
                found = self.read(&key)?;
                if found.as_ref().is_none_or(|(_, now)| *now != version) {
                    continue;
                }
                let point = |&(layer, pointer): &(_, &Pointer)| {
                    self.layers.set_pointer(layer, pointer.clone())
                };
                parallel::try_map(&new, REQUESTS_AT_ONCE, point)?;
            }
            let body = serde_json::from_value(body)
                .map_err(|error| self.error(format!("read {key}"), error.into()))?;
            return Ok(Some(Record { body, version, layers }));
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
        let key = kind.key(name);
        let pointer =
            |layer: &Layer| Ok((layer.id(), layer.pointer().ok_or(Error::Missing(layer.id()))?));
        let layers =
            stacks.iter().flat_map(|stack| &stack.layers).map(pointer).collect::<Result<_>>()?;
        let body = serde_json::to_value(body)
            .map_err(|error| self.error("encode a record", error.into()))?;
        let record = Envelope::new(Some(body), layers, expires_at.map(seconds));
        if let Some(version) = expected {
            return self.write(&key, &record, If::Unchanged(version));
        }
        self.wait_for(&format!("write {key}"), || {
            if let Some(version) = self.write(&key, &record, If::Absent)? {
                return Ok(Ok(Some(version)));
            }
            Ok(match self.read::<Envelope>(&key)? {
                Some((Envelope { body: Some(_), .. }, _)) => Ok(None),
                Some((tombstone, version)) if tombstone.is_expired() => {
                    Ok(self.write(&key, &record, If::Unchanged(&version))?)
                }
                _ => Err("an earlier record of this name is still being deleted".into()),
            })
        })
    }

    /// Deletes a record if it is still `expected`, and gives whether it was.
    pub fn delete(&self, kind: Kind, name: &str, expected: &Version) -> Result<bool> {
        let (key, expires_at) = (kind.key(name), now() + TOMBSTONE_SECONDS);
        let tombstone = Envelope::new(None, BTreeMap::new(), Some(expires_at));
        let won = self.write(&key, &tombstone, If::Unchanged(expected))?.is_some();
        // Only once, and only in good time: a late request could hit a successor.
        if won
            && now() + TOMBSTONE_SECONDS / 2 < expires_at
            && let Err(error) = self.bucket.delete(&key)
        {
            tracing::debug!("the tombstone {key} is left for a collection: {error}");
        }
        Ok(won)
    }
}
