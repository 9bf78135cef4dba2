//! Sandboxes' histories, on their way from one node to another.
//!
//! Each is one object, which begins with the time when it expires. It is no record, since every
//! collection reads all of those whole.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;

use super::{REQUESTS_AT_ONCE, Repository, now};
use crate::bucket::{If, Listed};
use crate::{Kind, Result, parallel};

const HISTORIES: &str = "histories";
const EXPIRY_BYTES: usize = 8;

fn key(sandbox: &str) -> String {
    format!("{HISTORIES}/{}", Kind::listed_name(sandbox))
}

fn body(object: &Bytes) -> Bytes {
    object.slice(EXPIRY_BYTES.min(object.len())..)
}

fn add_strings<'a>(value: &'a Value, all: &mut HashSet<&'a str>) {
    match value {
        Value::String(text) => _ = all.insert(text),
        Value::Array(items) => items.iter().for_each(|item| add_strings(item, all)),
        Value::Object(fields) => fields.values().for_each(|field| add_strings(field, all)),
        _ => {}
    }
}

impl Repository {
    /// What [`Self::update_history`] has last stored for a sandbox.
    pub fn history(&self, sandbox: &str) -> Result<Option<Bytes>> {
        self.id()?;
        let key = key(sandbox);
        match self.request("read", &key, || self.bucket.get(&key))? {
            Some((object, _)) => Ok(Some(body(&object))),
            None => self.check_still_there().map(|()| None),
        }
    }

    /// Replaces a sandbox's history with what `merge` makes of the present one, which may be empty.
    /// It is kept for `retention`, and for as long as a record holds the sandbox's id.
    pub fn update_history(
        &self,
        sandbox: &str,
        retention: Duration,
        merge: impl Fn(&[u8]) -> io::Result<Vec<u8>>,
    ) -> Result<()> {
        self.id()?;
        let key = key(sandbox);
        self.request("write", &key, || {
            let found = self.bucket.get(&key)?;
            let present = found.as_ref().map(|(object, _)| body(object)).unwrap_or_default();
            let object =
                [&(now() + retention.as_secs()).to_be_bytes()[..], &merge(&present)?].concat();
            let condition =
                found.as_ref().map_or(If::Absent, |(_, version)| If::Unchanged(version));
            // If another node has written first, this is tried again.
            let written = self.bucket.put(&key, object.into(), condition)?;
            written.map(drop).ok_or_else(|| io::ErrorKind::Interrupted.into())
        })
    }

    /// Deletes the histories that have expired, unless one of these records' bodies holds their id.
    pub(super) fn collect_histories<'a>(
        &self,
        bodies: impl Iterator<Item = &'a Value>,
    ) -> Result<()> {
        let (mut unnamed, mut named) = (self.entries(HISTORIES)?, HashSet::new());
        bodies.for_each(|body| add_strings(body, &mut named));
        unnamed.retain(|object| !named.contains(object.name.as_str()));
        let collect = |Listed { name, .. }: &Listed| {
            let key = format!("{HISTORIES}/{name}");
            // One that cannot be read now is left for the next collection.
            let start = self.bucket.read(&key, 0..EXPIRY_BYTES as u64).unwrap_or_default();
            match start.first_chunk().map(|expiry| u64::from_be_bytes(*expiry)) {
                Some(expiry) if expiry <= now() => self.remove(&key),
                _ => Ok(()),
            }
        };
        parallel::try_map(&unnamed, REQUESTS_AT_ONCE, collect).map(drop)
    }
}
