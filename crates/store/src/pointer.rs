//! Where a layer is, apart from this node.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ortet_overlaybd::MAX_SIZE;
use ortet_overlaybd::zfile::Recipe;
use serde::{Deserialize, Serialize};

use crate::layers::{fsync, remove_file};
use crate::ledger::Need;
use crate::{Digest, Error, Layer, LayerId, Layers, Result};

/// The version of every JSON format of this crate.
pub(crate) const FORMAT: u32 = 1;

/// The size of a blob's compressed blocks, unless its pointer gives another.
pub(crate) const LARGE_BLOCK: u32 = 32 << 10;

/// Names the blob that holds a layer. It is kept as `<layer id>.remote`, and in records.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pointer {
    pub version: u32,
    pub digest: Digest,
    /// The blob's size.
    pub size: u64,
    /// The size of the file that it was made from.
    pub bytes: u64,
    /// What a [`Registry`](crate::Registry) needs to find it. Without this, it is in the repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registry: Option<String>,
    /// The root of its hash tree. Without this, it is never read from peers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree_v1: Option<Digest>,
    /// The size of its compressed blocks. Only a hint, since the blob says so too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_bytes: Option<NonZeroU32>,
}

/// A layer's pointer, which keeps its blob pinned.
pub(crate) struct Published {
    pub pointer: Pointer,
    _need: Need,
}

impl Pointer {
    /// What its blob is called in the cache and in the repository. A registry can claim any digest,
    /// and must neither see nor replace another's blob.
    pub fn name(&self) -> Digest {
        let claimed = |place| Digest::of(format!("{} {place}", self.digest));
        self.registry.as_ref().map_or(self.digest, claimed)
    }

    /// The length of its blob's jump table and trailer. For a registry's blob, that is a guess.
    pub fn tail_len(&self) -> u64 {
        Recipe::tail_len(self.bytes, self.block_bytes.map_or(LARGE_BLOCK, NonZeroU32::get))
    }

    pub fn path(dir: &Path, id: LayerId) -> PathBuf {
        id.path_in(dir).with_added_extension("remote")
    }

    fn draft_path(dir: &Path, id: LayerId) -> PathBuf {
        Self::path(dir, id).with_added_extension("new")
    }

    pub fn read(dir: &Path, id: LayerId) -> Result<Option<Self>> {
        let path = Self::path(dir, id);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => {
                read.and_then(|json| decode(&json)).map(Some).map_err(Error::file("read", &path))
            }
        }
    }

    pub fn remove(dir: &Path, id: LayerId) -> Result<()> {
        remove_file(&Self::draft_path(dir, id)).and_then(|()| remove_file(&Self::path(dir, id)))
    }
}

/// Reads JSON that has a `version`, which is checked first.
pub(crate) fn decode<T: serde::de::DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let invalid = |why: String| io::Error::new(ErrorKind::InvalidData, why);
    let damaged = |error: serde_json::Error| invalid(format!("it is damaged: {error}"));
    match serde_json::from_slice::<Versioned>(json).map_err(damaged)?.version {
        FORMAT => serde_json::from_slice(json).map_err(damaged),
        other => {
            Err(invalid(format!("it has format version {other}, and this ortet reads {FORMAT}")))
        }
    }
}

impl Layers {
    /// Makes a layer of a blob in an image registry, which is then read on demand. `place` is
    /// given back to the [`Registry`](crate::Registry). A blob without checksums gives `None`:
    /// only its digest can vouch for it, so it has to be downloaded whole.
    pub fn link(&self, place: String, digest: Digest, size: u64) -> Result<Option<(Layer, u64)>> {
        let layer = self.reserve();
        if size > MAX_SIZE {
            let why = format!("a blob of {size} bytes is over the limit of {MAX_SIZE}");
            return Err(Error::layer(layer.id())(ortet_overlaybd::Error::Unsupported(why)));
        }
        let pointer = Pointer {
            version: FORMAT,
            digest,
            size,
            bytes: size,
            registry: Some(place),
            tree_v1: None,
            block_bytes: None,
        };
        let opened = self.images.remote.open(pointer.clone(), layer.id().path_in(self.dir()));
        let opened = opened.map_err(Error::layer(layer.id()))?;
        if !opened.has_checksums() {
            return Ok(None);
        }
        layer.0.bytes.store(size, Relaxed);
        self.set_pointer(&layer, pointer)?;
        Ok(Some((layer, opened.size())))
    }

    /// Copies an untrusted layer that holds up to `most_bytes` of data, and gives it checksums. Also
    /// gives its image's size.
    pub fn convert(&self, blob: File, most_bytes: u64) -> Result<(Layer, u64)> {
        let (draft, out) = self.draft()?;
        let id = draft.layer.id();
        let copy = || {
            let blob = Arc::new(ortet_overlaybd::FileSource::new(blob)?);
            let image =
                ortet_overlaybd::Image::new([Arc::new(ortet_overlaybd::Layer::open(blob)?)])?;
            let bytes: u64 = image.data_ranges().map(|range| range.end - range.start).sum();
            if bytes > most_bytes {
                let why = format!("it unpacks to {bytes} bytes, and only {most_bytes} are allowed");
                return Err(ortet_overlaybd::Error::Unsupported(why));
            }
            image.merge(out, id.0).map(|out| (out, image.size()))
        };
        let (out, size) = copy().map_err(Error::layer(id))?;
        Ok((draft.finish(out.get_ref())?, size))
    }

    /// Stores a pointer durably, since it may come to be all that the node has of the layer.
    pub(crate) fn set_pointer(&self, layer: &Layer, pointer: Pointer) -> Result<()> {
        let draft = Pointer::draft_path(self.dir(), layer.id());
        let path = Pointer::path(self.dir(), layer.id());
        let mut published = layer.0.published.lock();
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&pointer)?)?;
            file.sync_data()?;
            fs::rename(&draft, &path)
        };
        write().map_err(Error::file("write", &path))?;
        fsync(self.dir())?;
        *published = Some(self.as_published(layer, pointer));
        Ok(())
    }

    /// Enters a layer's pointer, and its file if it has one, in the ledger.
    pub(crate) fn as_published(&self, layer: &Layer, pointer: Pointer) -> Published {
        self.count_copy(layer);
        Published { _need: self.ledger.need(pointer.name()), pointer }
    }

    pub(crate) fn count_copy(&self, layer: &Layer) {
        if !layer.0.resident.load(Relaxed) && self.images.has_file(layer.id()) {
            self.ledger.add_copy(layer);
        }
    }

    /// Makes a layer local again. `published` is the layer's own field, under its lock.
    pub(crate) fn remove_pointer(
        &self,
        layer: &Layer,
        published: &mut Option<Published>,
    ) -> Result<()> {
        *published = None;
        self.ledger.remove_copy(&layer.0);
        // A pointer without a file stays on disk, in case the config names the wrong repository.
        if self.images.has_file(layer.id()) {
            Pointer::remove(self.dir(), layer.id())?;
        }
        Ok(())
    }
}
