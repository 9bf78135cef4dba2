//! Puts layers into the repository.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ortet_overlaybd::zfile::{Algorithm, ZFileWriter};
use ortet_overlaybd::{FileSource, Image, to_usize, wrapper};

use super::{REQUESTS_AT_ONCE, Repository, now};
use crate::bucket::{If, layer_key, tree_key};
use crate::pointer::{FORMAT, LARGE_BLOCK, Pointer};
use crate::remote::hash_tree;
use crate::{Digest, Error, Fault, Hashing, Layer, LayerId, Layers, Result, Stack, parallel};

const SMALL_BLOCK: u32 = 4 << 10;
/// Opening a layer fetches 4 bytes for each of its blocks, which is 4 MiB at this size.
const MAX_BYTES_IN_SMALL_BLOCKS: u64 = 4 << 30;
const STEP: u64 = 1 << 20;
const LAYERS_AT_ONCE: usize = 4;

/// A guest reads its disk by the page, and a read decompresses whole blocks. But larger blocks
/// compress better, and memory is read in long runs.
fn block_size(layer: &Layer) -> u32 {
    let is_large = layer.stored_bytes() > MAX_BYTES_IN_SMALL_BLOCKS;
    if is_large || layer.0.is_memory.load(Relaxed) { LARGE_BLOCK } else { SMALL_BLOCK }
}

impl Repository {
    /// Returns once every layer of these stacks is durable in the repository. Layers that already
    /// are cost nothing, and so do those that live in a registry.
    pub fn publish(&self, stacks: &[Stack]) -> Result<()> {
        self.id()?;
        let layers: Vec<_> = stacks.iter().flat_map(|stack| &stack.layers).collect();
        self.check_pointers(&layers)?;
        let due: Vec<_> = layers.into_iter().filter(|layer| layer.pointer().is_none()).collect();
        if due.is_empty() {
            return Ok(());
        }
        parallel::try_map(&due, LAYERS_AT_ONCE, |layer| self.publish_layer(layer))?;
        self.evict_local_copies(0)
    }

    /// Pins the blobs that these layers point to, and takes the pointer from each layer whose blob
    /// is gone. While the node was away, blobs may have been collected, or the repository exchanged.
    /// A blob is only looked for once, and never if this server has published or read it.
    pub(super) fn check_pointers(&self, layers: &[&Layer]) -> Result<()> {
        let pointed = layers.iter().filter_map(|&layer| Some((layer, layer.pointer()?)));
        let (mut unsure, mut digests) = (Vec::new(), BTreeSet::new());
        for (layer, pointer) in pointed.filter(|(_, it)| !self.is_confirmed(it.name())) {
            digests.insert(pointer.name());
            if pointer.registry.is_none() {
                unsure.push((layer, pointer.digest));
            }
        }
        let _needs: Vec<_> = digests.iter().map(|&it| self.layers.ledger.need(it)).collect();
        self.pin(&digests)?;
        if unsure.is_empty() {
            return Ok(());
        }
        self.wait_for_collectors(&digests)?;
        let exists = |&(_, digest): &(_, Digest)| {
            let key = layer_key(digest);
            Ok(self.request("find", &key, || self.bucket.size(&key))?.is_some())
        };
        let found = parallel::try_map(&unsure, REQUESTS_AT_ONCE, exists)?;
        self.check_still_there()?;
        for ((layer, digest), exists) in unsure.into_iter().zip(found) {
            if exists {
                self.confirm([digest]);
                continue;
            }
            let mut published = layer.0.published.lock();
            // Another thread may have uploaded it again since it was looked for.
            if !self.is_confirmed(digest) {
                self.layers.remove_pointer(layer, &mut published)?;
            }
        }
        Ok(())
    }

    /// Uploads the copy of a registry's layer that `file` gives, unless it is there already.
    pub(crate) fn keep_copy(
        &self,
        pointer: &Pointer,
        file: impl FnOnce() -> Result<File>,
    ) -> Result<()> {
        let digests = [pointer.name()].into();
        self.pin(&digests)?;
        self.wait_for_collectors(&digests)?;
        let key = layer_key(pointer.name());
        if self.request("find", &key, || self.bucket.size(&key))? == Some(pointer.size) {
            return Ok(());
        }
        let file = file()?;
        self.check_still_there()?;
        self.request("upload", &key, || self.bucket.upload(&key, &file))
    }

    /// Threads that need the same layer share one upload, and its failure if the repository is away.
    fn publish_layer(&self, layer: &Layer) -> Result<()> {
        let began = Instant::now();
        let mut failed_at = layer.0.uploading.lock();
        if layer.pointer().is_some() {
            return Ok(());
        }
        if failed_at.is_some_and(|time| time > began) {
            let why = io::Error::other("an upload of it has just had no answer");
            return Err(self.error(format!("upload layer {}", layer.id()), why));
        }
        let is_away = |error: &Error| error.fault() == Fault::RepositoryAway;
        self.upload_layer(layer).inspect_err(|error| *failed_at = is_away(error).then(Instant::now))
    }

    fn upload_layer(&self, layer: &Layer) -> Result<()> {
        let block_size = block_size(layer);
        let (blob, digest, size) = self.layers.compress(layer.id(), block_size, false)?;
        let _need = self.layers.ledger.need(digest);
        self.pin(&[digest].into())?;
        self.wait_for_collectors(&[digest].into())?;
        let key = layer_key(digest);
        self.check_still_there()?;
        self.request("upload", &key, || match self.bucket.size(&key)? {
            Some(stored) if stored == size => Ok(()),
            _ => self.bucket.upload(&key, &blob),
        })?;
        let bytes = layer.stored_bytes();
        let tree = hash_tree(&blob, size, bytes).map_err(Error::layer(layer.id()))?;
        if let Some((_, nodes)) = tree.as_ref().filter(|(_, nodes)| !nodes.is_empty()) {
            let key = tree_key(digest);
            self.request("write", &key, || self.bucket.put(&key, nodes.clone(), If::Always))?;
        }
        self.check_still_there()?;
        let tree_v1 = tree.map(|(root, _)| root);
        let block_bytes = NonZeroU32::new(block_size).filter(|_| block_size != LARGE_BLOCK);
        let pointer =
            Pointer { version: FORMAT, digest, size, bytes, registry: None, tree_v1, block_bytes };
        layer.0.file_used.store(now(), Relaxed);
        self.confirm([digest]);
        self.layers.set_pointer(layer, pointer)?;
        self.layers.images.publish_trace(layer.id());
        Ok(())
    }
}

impl Layers {
    /// Writes a layer as registries carry it, compressed and in a tar archive, to a nameless file.
    /// Also gives that file's digest and size.
    pub fn export(&self, layer: &Layer) -> Result<(File, Digest, u64)> {
        self.compress(layer.id(), LARGE_BLOCK, true)
    }

    fn compress(&self, id: LayerId, block_size: u32, wrapped: bool) -> Result<(File, Digest, u64)> {
        let scratch =
            || tempfile::tempfile_in(self.dir()).map_err(Error::file("write in", self.dir()));
        let (image, blob) = (self.images.open(&[id])?, scratch()?);
        let compress = || {
            let mut out =
                ZFileWriter::new(Hashing::new(BufWriter::new(&blob)), Algorithm::Zstd, block_size)?;
            let mut buf = vec![0; to_usize(STEP)];
            for stream in image.layers().iter().map(|layer| layer.stream()) {
                for offset in (0..stream.size()).step_by(buf.len()) {
                    let part = &mut buf[..to_usize(STEP.min(stream.size() - offset))];
                    stream.read_at(offset, part)?;
                    out.write_all(part)?;
                }
            }
            let written = out.finish().map(Hashing::finish)?;
            // Damage that left the node would outlast the mending of its file.
            let copy = ortet_overlaybd::Layer::open(Arc::new(FileSource::new(blob.try_clone()?)?))?;
            Image::new([Arc::new(copy)])?.merge(std::io::sink(), id.0).map(|_| written)
        };
        let (digest, size) = compress().map_err(Error::layer(id))?;
        if !wrapped {
            return Ok((blob, digest, size));
        }
        // The archive starts with the size, so it takes a second pass.
        let archive = scratch()?;
        let wrap = || -> std::io::Result<_> {
            let mut out = Hashing::new(&archive);
            out.write_all(&wrapper::prefix(size)?)?;
            std::io::Seek::rewind(&mut &blob)?;
            std::io::copy(&mut std::io::BufReader::with_capacity(to_usize(STEP), &blob), &mut out)?;
            out.write_all(&wrapper::suffix(size))?;
            Ok(out.finish())
        };
        let (digest, size) = wrap().map_err(Error::layer(id))?;
        Ok((archive, digest, size))
    }
}
