//! What a node can give its peers, without a copy of anything.
//!
//! A chunk comes from the cache of fetched chunks, which is only read here. Or else the node has
//! the layer's own file, which is not compressed, and compresses that part of it again.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io};

use bytes::Bytes;
use ortet_overlaybd::FileSource;
use ortet_overlaybd::zfile::Recipe;
use parking_lot::Mutex;

use super::{Cache, SharedBlob};
use crate::bucket::{layer_key, tree_key};
use crate::{Digest, Layer, Layers};

/// How many layers stay ready to be served, in how much memory, and for how long.
const MAX_READY: usize = 1024;
const MAX_READY_BYTES: u64 = 128 << 20;
const READY_TIME: Duration = Duration::from_secs(600);

/// Serves chunks of the layers that a node holds.
pub struct Provider {
    layers: Layers,
    cache: Arc<Cache>,
    /// The oldest first.
    ready: Mutex<VecDeque<Ready>>,
}

struct Ready {
    digest: Digest,
    since: Instant,
    bytes: u64,
    /// Filled by the first who asks.
    offer: Arc<Mutex<Option<Arc<Offer>>>>,
}

/// One layer, ready to be served.
pub struct Offer {
    blob: SharedBlob,
    nodes: Bytes,
    cache: Arc<Cache>,
    /// The file is not kept open, or deleting it would free no space.
    file: Option<(PathBuf, Recipe)>,
}

impl Provider {
    /// Serves from `layers`, and from the folder `cache`, which another process may own.
    pub fn new(layers: Layers, cache: &Path) -> Self {
        Self { layers, cache: Arc::new(Cache::in_folder(cache)), ready: Mutex::default() }
    }

    /// The [prefixes](Digest::prefix) of the layers that it can serve at least a part of, the most
    /// recently used first. `cached` is from [`Images::cached`](crate::Images::cached). This reads
    /// no file.
    pub fn inventory(&self, cached: &[(u64, u64)]) -> Vec<u64> {
        let cached: HashMap<_, _> = cached.iter().copied().collect();
        let held = |layer: &Layer| {
            let prefix = layer.pointer()?.shared()?.digest.prefix();
            let file = Some(layer.0.file_used.load(Relaxed)).filter(|&used| used > 0);
            Some((Reverse(file.max(cached.get(&prefix).copied())?), prefix))
        };
        let mut all: Vec<_> = self.layers.live().iter().filter_map(held).collect();
        all.sort_unstable();
        all.into_iter().map(|(_, prefix)| prefix).collect()
    }

    /// Makes a layer ready to be served, which at first takes up to two reads of the repository.
    pub fn offer(&self, digest: Digest) -> Option<Arc<Offer>> {
        let known = find(&mut self.ready.lock(), digest);
        if let Some(offer) = known.and_then(|slot| slot.lock().clone()) {
            return Some(offer);
        }
        let (layer, blob) = self.layers.live().into_iter().find_map(|layer| {
            let blob = layer.pointer()?.shared().filter(|blob| blob.digest == digest)?;
            Some((layer, blob))
        })?;
        let slot = self.slot(digest, blob.nodes_len() + 3 * tail_len(&layer));
        let mut offer = slot.lock();
        if offer.is_none() {
            match self.prepare(&layer, blob) {
                Ok(prepared) => *offer = Some(Arc::new(prepared)),
                Err(error) => tracing::debug!("cannot serve blob {digest}: {error}"),
            }
        }
        offer.clone()
    }

    fn slot(&self, digest: Digest, bytes: u64) -> Arc<Mutex<Option<Arc<Offer>>>> {
        let mut ready = self.ready.lock();
        find(&mut ready, digest).unwrap_or_else(|| {
            let offer = Arc::<Mutex<_>>::default();
            ready.push_back(Ready { digest, since: Instant::now(), bytes, offer: offer.clone() });
            while ready.len() > MAX_READY
                || ready.iter().map(|ready| ready.bytes).sum::<u64>() > MAX_READY_BYTES
            {
                ready.pop_front();
            }
            offer
        })
    }

    fn prepare(&self, layer: &Layer, blob: SharedBlob) -> io::Result<Offer> {
        let images = &self.layers.images;
        let bucket = images.remote.bucket().ok_or(io::ErrorKind::Unsupported)?;
        let read = |key: String, range: std::ops::Range<u64>| {
            let bytes =
                if range.is_empty() { Bytes::new() } else { bucket.read(&key, range.clone())? };
            let whole = bytes.len() as u64 == range.end - range.start;
            whole.then_some(bytes).ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))
        };
        let nodes = read(tree_key(blob.digest), 0..blob.nodes_len())?;
        let mut file = None;
        if images.has_file(layer.id()) {
            layer.0.file_used.store(crate::repository::now(), Relaxed);
            let end = blob.bytes(0..u64::MAX).end;
            let tail = read(layer_key(blob.digest), end.saturating_sub(tail_len(layer))..end)?;
            let recipe = Recipe::new(tail.into()).map_err(io::Error::other)?;
            file = Some((layer.id().path_in(images.dir()), recipe));
        }
        Ok(Offer { blob, nodes, cache: self.cache.clone(), file })
    }
}

fn tail_len(layer: &Layer) -> u64 {
    layer.pointer().map_or(0, |pointer| pointer.tail_len())
}

fn find(ready: &mut VecDeque<Ready>, digest: Digest) -> Option<Arc<Mutex<Option<Arc<Offer>>>>> {
    ready.retain(|ready| ready.since.elapsed() < READY_TIME);
    ready.iter().find(|ready| ready.digest == digest).map(|ready| ready.offer.clone())
}

impl Offer {
    /// A chunk with its proof, for [`SharedBlob::verify`], if the node has it undamaged.
    pub fn chunk(&self, chunk: u64) -> Option<Vec<u8>> {
        let prove = |content: Vec<u8>| self.blob.prove(chunk, &content, &self.nodes);
        let cached = fs::read(self.cache.path((self.blob.digest, chunk))?);
        cached.ok().and_then(prove).or_else(|| {
            let (path, recipe) = self.file.as_ref()?;
            let bytes = self.blob.bytes(chunk..chunk.saturating_add(1));
            prove(recipe.make(&FileSource::open(path).ok()?, bytes).ok()?)
        })
    }
}
