//! Counts what is read on demand.

use serde::{Deserialize, Serialize};

/// Reads of layers that are not on this node.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Reads {
    /// The size of the cache now.
    pub cached_bytes: u64,
    /// Reads that the cache answered.
    pub hits: u64,
    /// Reads that waited for a fetch.
    pub misses: u64,
    /// Requests to the repository and to registries.
    pub requests: u64,
    /// Those of them that failed.
    pub failures: u64,
    /// What the others brought.
    pub fetched_bytes: u64,
    /// What came from peers instead.
    pub peer_bytes: u64,
}

impl Reads {
    pub(super) fn count_request(&mut self, fetched: Option<usize>) {
        self.requests += 1;
        self.failures += u64::from(fetched.is_none());
        self.fetched_bytes += fetched.unwrap_or(0) as u64;
    }
}
