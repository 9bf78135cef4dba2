//! Reads layers that are not on this node, by byte range.

mod blob;
mod cache;
mod open_chunks;
mod provider;
mod reads;
mod trace;
mod tree;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use ortet_overlaybd::{Error, Layer, ReadAt};
use parking_lot::{Mutex, RwLock};

use self::blob::Blob;
pub(crate) use self::cache::Cache;
pub use self::open_chunks::MAX_OPEN_CHUNKS;
pub use self::provider::{Offer, Provider};
pub use self::reads::Reads;
pub use self::trace::Trace;
pub(crate) use self::trace::{TRACES, waiting_trace};
pub(crate) use self::tree::hash_tree;
pub use self::tree::{Peers, SharedBlob};
use crate::bucket::{self, Bucket, layer_key};
use crate::config::gib_to_bytes;
use crate::pointer::Pointer;
use crate::{Config, Digest, Result};

/// How often a layer whose metadata arrives damaged is fetched again.
const REOPENS: usize = 3;

/// Reads blobs from image registries.
pub trait Registry: Send + Sync {
    /// One attempt at reading a range of a blob. `place` is what [`Layers::link`](crate::Layers::link)
    /// was given. The caller tries again unless the error's kind says that this is of no use.
    fn read(&self, place: &str, digest: Digest, range: Range<u64>) -> io::Result<Bytes>;
}

pub(crate) struct Remote {
    pub cache: Cache,
    sources: RwLock<Sources>,
    reads: Mutex<Reads>,
    /// Counted apart, so that a hit takes no lock.
    hits: AtomicU64,
}

#[derive(Default)]
struct Sources {
    config: Config,
    bucket: Option<Arc<dyn Bucket>>,
    registry: Option<Arc<dyn Registry>>,
    peers: Option<Arc<dyn Peers>>,
}

impl Remote {
    pub fn new(cache: Cache) -> Self {
        Self { cache, sources: RwLock::default(), reads: Mutex::default(), hits: 0.into() }
    }

    pub fn reads(&self) -> Reads {
        let cached_bytes = self.cache.bytes();
        Reads { cached_bytes, hits: self.hits.load(Relaxed), ..*self.reads.lock() }
    }

    pub fn configure(&self, config: &Config) -> Result<()> {
        // Even with the same config, a key file that it names may have been replaced.
        let bucket = bucket::open(config)?;
        let mut sources = self.sources.write();
        (sources.bucket, sources.config) = (bucket, config.clone());
        drop(sources);
        self.cache.set_capacity(gib_to_bytes(config.cache.remote_blocks.max_size_gb));
        Ok(())
    }

    pub fn set_registry(&self, registry: Arc<dyn Registry>) {
        self.sources.write().registry = Some(registry);
    }

    pub fn set_peers(&self, peers: Arc<dyn Peers>) {
        self.sources.write().peers = Some(peers);
    }

    pub fn cached(&self) -> Vec<(u64, u64)> {
        self.cache.blobs()
    }

    #[cfg(test)]
    pub fn set_bucket(&self, bucket: Arc<dyn Bucket>) {
        self.sources.write().bucket = Some(bucket);
    }

    pub fn bucket(&self) -> Option<Arc<dyn Bucket>> {
        self.sources.read().bucket.clone()
    }

    /// `path` is where the layer's file would be.
    pub fn open(self: &Arc<Self>, pointer: Pointer, path: PathBuf) -> Result<Layer, Error> {
        let blob = Arc::new(Blob::new(self.clone(), pointer, path));
        let mut reopens = 0..REOPENS;
        loop {
            blob.prefetch_ends();
            match Layer::open(blob.clone()) {
                Err(Error::Corrupt(_) | Error::Unsupported(_))
                    if blob.distrust(0..blob.size()) && reopens.next().is_some() => {}
                opened => return opened,
            }
        }
    }

    /// What peers have of a run of chunks. It may be shorter than the run.
    fn ask_peers(&self, pointer: &Pointer, chunks: Range<u64>) -> Vec<Option<Bytes>> {
        let peers = self.sources.read().peers.clone();
        let Some((peers, blob)) = peers.zip(pointer.shared()) else { return Vec::new() };
        let found = peers.read(blob, chunks);
        let bytes: usize = found.iter().flatten().map(Bytes::len).sum();
        self.reads.lock().peer_bytes += bytes as u64;
        found
    }

    /// One attempt at reading a range.
    pub fn fetch(&self, pointer: &Pointer, range: Range<u64>) -> io::Result<Bytes> {
        let fetched = self.request(pointer, range);
        self.reads.lock().count_request(fetched.as_ref().ok().map(Bytes::len));
        fetched
    }

    fn request(&self, pointer: &Pointer, range: Range<u64>) -> io::Result<Bytes> {
        let unset = |what| {
            io::Error::new(
                ErrorKind::Unsupported,
                format!("it is in {what}, and this node has none set"),
            )
        };
        let wanted = range.end - range.start;
        let bytes = match &pointer.registry {
            Some(place) => {
                let registry = self.sources.read().registry.clone();
                let registry = registry.ok_or_else(|| unset("a registry"))?;
                let copy = || self.bucket()?.read(&layer_key(pointer.name()), range.clone()).ok();
                registry.read(place, pointer.digest, range.clone()).or_else(|e| copy().ok_or(e))
            }
            None => self
                .bucket()
                .ok_or_else(|| unset("a repository"))?
                .read(&layer_key(pointer.digest), range),
        }?;
        if bytes.len() as u64 != wanted {
            return Err(io::Error::other(format!("{} bytes came, of {wanted}", bytes.len())));
        }
        Ok(bytes)
    }
}
