//! Puts layers into the repository, and frees the node's disk of those that are there.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ortet_overlaybd::zfile::{Algorithm, ZFileWriter};
use ortet_overlaybd::{FileSource, Image, to_usize, wrapper};

use super::{Repository, now};
use crate::bucket::{If, layer_key, tree_key};
use crate::config::gib_to_bytes;
use crate::layers::remove_file;
use crate::pointer::{FORMAT, Hashing, Pointer, Publication};
use crate::remote::hash_tree;
use crate::{Digest, Error, Layer, LayerId, Layers, Result, Stack, parallel};

/// Larger blocks compress better, and smaller ones waste less on a 4 KiB read.
pub(crate) const BLOCK_SIZE: u32 = 32 << 10;
const STEP: u64 = 1 << 20;
const LAYERS_AT_ONCE: usize = 4;

impl Repository {
    /// Returns once every layer of these stacks is durable in the repository. Layers that already
    /// are cost nothing, and so do those that live in a registry.
    pub fn publish(&self, stacks: &[Stack]) -> Result<()> {
        self.pin()?;
        let layers = stacks.iter().flat_map(|stack| &stack.layers);
        let due: Vec<_> = layers.filter(|layer| layer.pointer().is_none()).collect();
        if due.is_empty() {
            return Ok(());
        }
        parallel::try_map(&due, LAYERS_AT_ONCE, |layer| self.publish_layer(layer))?;
        self.evict_local_copies(0)
    }

    /// Uploads the copy of a registry's layer that `file` gives, unless it is there already.
    pub(crate) fn keep_copy(
        &self,
        pointer: &Pointer,
        file: impl FnOnce() -> Result<File>,
    ) -> Result<()> {
        self.pin()?;
        self.wait_for_collectors(&[pointer.name()].into())?;
        let key = layer_key(pointer.name());
        if self.request("find", &key, || self.bucket.size(&key))? == Some(pointer.size) {
            return Ok(());
        }
        let file = file()?;
        self.check_still_there()?;
        self.request("upload", &key, || self.bucket.upload(&key, &file))
    }

    fn publish_layer(&self, layer: &Layer) -> Result<()> {
        let _only_publisher = layer.0.publishing.lock();
        if layer.pointer().is_some() {
            return Ok(());
        }
        let (blob, digest, size) = self.layers.compress(layer.id(), false)?;
        *layer.0.publication.lock() = Publication::Intended(digest);
        self.pin()?;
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
        let pointer = Pointer { version: FORMAT, digest, size, bytes, registry: None, tree_v1 };
        layer.0.file_used.store(now(), Relaxed);
        self.layers.set_pointer(layer, pointer)?;
        self.layers.images.publish_trace(layer.id());
        Ok(())
    }

    /// Deletes the files of published layers, the longest unread first: those beyond
    /// `keep_local_gb`, and at least `bytes` of them. An image that has one open goes on reading it.
    pub fn evict_local_copies(&self, bytes: u64) -> Result<()> {
        let copy = |layer: Layer| {
            layer.pointer().filter(|_| !layer.0.resident.load(Relaxed))?;
            let file = fs::metadata(layer.id().path_in(self.layers.dir())).ok()?;
            Some((file.accessed().ok().max(file.modified().ok()), file.len(), layer))
        };
        let mut copies: Vec<_> = self.layers.live().into_iter().filter_map(copy).collect();
        copies.sort_by_key(|(used, ..)| std::cmp::Reverse(*used));
        let held: u64 = copies.iter().map(|(_, bytes, _)| bytes).sum();
        let mut room = gib_to_bytes(self.config.keep_local_gb).min(held.saturating_sub(bytes));
        for (_, bytes, layer) in copies {
            match room.checked_sub(bytes) {
                Some(left) => room = left,
                None => {
                    layer.0.file_used.store(0, Relaxed);
                    remove_file(&layer.id().path_in(self.layers.dir()))?;
                }
            }
        }
        Ok(())
    }
}

impl Layers {
    /// Writes a layer as registries carry it, compressed and in a tar archive, to a nameless file.
    /// Also gives that file's digest and size.
    pub fn export(&self, layer: &Layer) -> Result<(File, Digest, u64)> {
        self.compress(layer.id(), true)
    }

    fn compress(&self, id: LayerId, wrapped: bool) -> Result<(File, Digest, u64)> {
        let scratch =
            || tempfile::tempfile_in(self.dir()).map_err(Error::file("write in", self.dir()));
        let (image, blob) = (self.images.open(&[id])?, scratch()?);
        let compress = || {
            let mut out =
                ZFileWriter::new(Hashing::new(BufWriter::new(&blob)), Algorithm::Zstd, BLOCK_SIZE)?;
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
