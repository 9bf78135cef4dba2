//! Making layers.

use std::fs::{self, File};
use std::io::BufWriter;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use ortet_overlaybd::{BLOCK, LayerWriter, SECTOR, to_usize};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::{Error, Layer, Layers, Result, Stack};

const BUFFER: u64 = 256 << 10;

/// A layer that is being written. Dropping it removes it.
///
/// Ranges are whole 512-byte sectors, and come in ascending order.
pub struct NewLayer {
    writer: LayerWriter<BufWriter<File>>,
    draft: Draft,
}

/// Removes a layer's file, unless it is finished.
pub(crate) struct Draft {
    pub layer: Layer,
    unfinished: Option<PathBuf>,
}

impl Layers {
    /// Starts a layer of an image of `size` bytes.
    pub fn create(&self, size: u64) -> Result<NewLayer> {
        let (draft, out) = self.draft()?;
        let id = draft.layer.id();
        Ok(NewLayer { writer: LayerWriter::new(out, id.0, size).map_err(Error::layer(id))?, draft })
    }

    pub(crate) fn draft(&self) -> Result<(Draft, BufWriter<File>)> {
        let layer = self.reserve();
        let path = layer.id().path_in(self.dir());
        let file = File::create_new(&path).map_err(Error::file("create", &path))?;
        let out = BufWriter::with_capacity(to_usize(BUFFER), file);
        Ok((Draft { layer, unfinished: Some(path) }, out))
    }

    /// Copies a raw image into a stack of one layer. Its holes are not read.
    pub fn import(&self, raw: &Path) -> Result<Stack> {
        let file = File::open(raw).map_err(Error::file("open", raw))?;
        let len = file.metadata().map_err(Error::file("read", raw))?.len();
        let mut layer = self.create(len)?;
        let mut buf = vec![0; to_usize(BUFFER)];
        let mut offset = 0;
        while offset < len {
            offset = match seek(&file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                found => found.map_err(Error::file("read", raw))? / BLOCK * BLOCK,
            };
            let hole = seek(&file, SeekFrom::Hole(offset)).map_err(Error::file("read", raw))?;
            let end = hole.max(offset + 1).next_multiple_of(BLOCK).min(offset + BUFFER);
            let (data, padding) = buf.split_at_mut(to_usize(end.min(len) - offset));
            file.read_exact_at(data, offset).map_err(Error::file("read", raw))?;
            let padded = to_usize(end - offset);
            padding[..padded - data.len()].fill(0);
            layer.write(offset, &buf[..padded])?;
            offset = end;
        }
        Ok(Stack { layers: vec![layer.finish()?], size: len.next_multiple_of(SECTOR) })
    }
}

impl NewLayer {
    /// Adds data. Each aligned 4 KiB of zeros becomes a zeroed range, and takes no space.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.writer.write(offset, data).map_err(Error::layer(self.draft.layer.id()))
    }

    /// Adds a range that reads as zeros, whatever the layers below hold.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<()> {
        self.writer.zero(offset, len).map_err(Error::layer(self.draft.layer.id()))
    }

    /// Seals the layer. It is not durable until [`Layers::sync`].
    pub fn finish(self) -> Result<Layer> {
        let out = self.writer.finish().map_err(Error::layer(self.draft.layer.id()))?;
        self.draft.finish(out.get_ref())
    }
}

impl Draft {
    pub fn finish(mut self, file: &File) -> Result<Layer> {
        let bytes = file.metadata().map_err(Error::layer(self.layer.id()))?.len();
        self.layer.0.bytes.store(bytes, Relaxed);
        self.unfinished = None;
        Ok(self.layer.clone())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // At once, since a full disk is the usual reason. The next sweep gets any that is left.
        if let Some(path) = &self.unfinished {
            let _ = fs::remove_file(path);
        }
    }
}
