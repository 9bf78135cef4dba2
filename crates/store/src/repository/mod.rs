//! The store that nodes share.
//!
//! ```text
//! format                     its version and identity
//! layers/<sha256>            compressed layers
//! trees/v1/<sha256>          their hash trees: written after a layer, and deleted before it
//! records/<kind>/<name>      JSON that names layers; changed only by conditional writes
//! feed/                      which records have changed: see [`feed`]
//! nodes/<node id>[.page-<n>] pins: the layers that a node is using
//! collecting/<node id>       the layers that a collection is about to delete
//! traces/<layer id>          what to prefetch
//! recordings/                teams' downloads: see [`Recordings`]
//! histories/<sandbox id>     what was done in a sandbox that another node may go on from
//! ```
//!
//! A layer is garbage when no record and no pin names it. Nodes and collectors keep out of each
//! other's way without a lock, each writing its own object before it reads the other's:
//!
//! - A publisher pins a digest, makes sure that no collection has announced it, uploads it unless it
//!   is there, and then writes the record.
//! - A reader pins a record's layers, and then makes sure that the record is still there.
//! - A collector announces its candidates, reads pins, records and pins again, and deletes the
//!   candidates that none of them named.

mod check;
mod claims;
mod collect;
mod copies;
mod feed;
mod histories;
mod identity;
mod pins;
mod publish;
mod reading;
mod records;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use uuid::Uuid;

pub(crate) use self::check::check_blob;
pub use self::collect::Collected;
pub use self::feed::{Changes, Cursor};
pub use self::identity::{check_store, init_repository};
pub use self::reading::{Peeked, Record};
pub use self::records::{Kind, Version};
use crate::bucket::{Bucket, If, Listed, REQUESTS_AT_ONCE, retry};
use crate::layers::Handle;
use crate::pointer::decode;
use crate::{Config, Error, Layers, Recordings, Result, SnapshotConfig};

/// How long a request is tried, before its caller gets an error.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

/// One node's access to the repository.
pub struct Repository {
    pub(crate) bucket: Arc<dyn Bucket>,
    layers: Layers,
    node: String,
    config: SnapshotConfig,
    /// Its directory, if it is in one.
    folder: Option<PathBuf>,
    /// Whether the node has used a repository in this place before.
    was_used: bool,
    id: OnceLock<Uuid>,
    pins: pins::Pins,
    log: feed::LogWriter,
    collecting: Mutex<()>,
    evictions_to_check: Mutex<Vec<Weak<Handle>>>,
}

impl Repository {
    /// The configured repository, if there is one, for the node named `node`. It also becomes the
    /// source of those of `layers` that have no file. This sends no request, and none should be
    /// sent before the node holds all the layers that it uses.
    pub fn open(config: &Config, layers: &Layers, node: &str) -> Result<Option<Self>> {
        layers.images().configure(config)?;
        Ok(layers.images.remote.bucket().map(|bucket| Self {
            bucket,
            layers: layers.clone(),
            node: node.to_owned(),
            config: config.snapshot.clone(),
            folder: config.folder().cloned(),
            was_used: false,
            id: OnceLock::new(),
            pins: pins::Pins::default(),
            log: feed::LogWriter::default(),
            collecting: Mutex::default(),
            evictions_to_check: Mutex::default(),
        }))
    }

    /// Its folder or bucket.
    pub fn place(&self) -> String {
        self.bucket.place()
    }

    /// The recordings that it holds.
    pub fn recordings(&self) -> Recordings {
        Recordings { bucket: self.bucket.clone(), folder: self.folder.clone() }
    }

    /// Brings this node's pins in line with the layers that it holds, and completes its part of the
    /// feed. Call it regularly. It sends no request while nothing has changed, but to renew the pins each hour.
    pub fn refresh(&self) -> Result<()> {
        self.unpublish_resident_layers()?;
        self.update_pins()?;
        self.complete_log()?;
        self.finish_eviction()
    }

    /// Removes the pins of a node that is stopping, and needs no layer that records do not keep.
    pub fn leave(&self) -> Result<()> {
        self.remove_pins()?;
        self.complete_log()
    }

    fn error(&self, action: impl Into<String>, cause: io::Error) -> Error {
        Error::Repository { action: action.into(), place: self.place(), cause }
    }

    fn request<T>(
        &self,
        verb: &str,
        key: &str,
        attempt: impl FnMut() -> io::Result<T>,
    ) -> Result<T> {
        retry(PATIENCE, attempt).map_err(|cause| self.error(format!("{verb} {key}"), cause))
    }

    /// Takes a lock whose holder sends requests. It waits no longer than a request is tried, so
    /// that during an outage a queue of callers fails together, and not one after another.
    fn wait_for_turn<'a, T>(&self, lock: &'a Mutex<T>, action: &str) -> Result<MutexGuard<'a, T>> {
        lock.try_lock_for(PATIENCE).ok_or_else(|| {
            let why = format!("an earlier request has had no answer for {} s", PATIENCE.as_secs());
            self.error(action, io::Error::new(ErrorKind::TimedOut, why))
        })
    }

    /// Repeats `attempt` while it gives a reason to wait for another node.
    fn wait_for<T>(
        &self,
        action: &str,
        mut attempt: impl FnMut() -> Result<Result<T, String>>,
    ) -> Result<T> {
        let waited = retry(PATIENCE, || match attempt() {
            Ok(Err(reason)) => Err(io::Error::other(reason)),
            Ok(Ok(value)) => Ok(Ok(value)),
            Err(error) => Ok(Err(error)),
        });
        waited.map_err(|cause| self.error(action, cause))?
    }

    fn read<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<(T, Version)>> {
        self.request("read", key, || {
            self.bucket.get(key)?.map(|(json, version)| Ok((decode(&json)?, version))).transpose()
        })
    }

    /// Gives the new version, or `None` if the condition did not hold.
    fn write(&self, key: &str, value: &impl Serialize, condition: If) -> Result<Option<Version>> {
        self.write_attempts(key, condition, |_| serde_json::to_vec(value))
    }

    /// The same, where `encode` gives the content of each attempt, numbered from 0.
    fn write_attempts(
        &self,
        key: &str,
        condition: If,
        mut encode: impl FnMut(usize) -> serde_json::Result<Vec<u8>>,
    ) -> Result<Option<Version>> {
        let mut sent = Vec::new();
        self.request("write", key, || {
            let json = Bytes::from(encode(sent.len())?);
            sent.push(json.clone());
            let written = self.bucket.put(key, json, condition)?;
            if written.is_some() || sent.len() == 1 {
                return Ok(written);
            }
            // The write that this one lost to may be an earlier attempt, whose answer was lost.
            let found = self.bucket.get(key)?;
            Ok(found.filter(|(found, _)| sent.contains(found)).map(|(_, version)| version))
        })
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.request("delete", key, || self.bucket.delete(key))
    }

    fn entries(&self, folder: &str) -> Result<Vec<Listed>> {
        self.request("list", folder, || self.bucket.list(folder))
    }

    /// All objects of a folder, by name. One that goes while they are read is left out.
    fn read_all<T: serde::de::DeserializeOwned + Send>(
        &self,
        folder: &str,
    ) -> Result<Vec<(String, T, Version)>> {
        let read = |Listed { name, .. }: &Listed| {
            let found = self.read(&format!("{folder}/{name}"))?;
            Ok(found.map(|(value, version)| (name.clone(), value, version)))
        };
        let all = crate::parallel::try_map(&self.entries(folder)?, REQUESTS_AT_ONCE, read);
        all.map(|all| all.into_iter().flatten().collect())
    }
}

/// Seconds since 1970. Nodes' clocks only have to agree to within a few minutes.
pub(crate) fn now() -> u64 {
    seconds(SystemTime::now())
}

pub(crate) fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
