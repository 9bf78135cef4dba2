//! Gathers the small pieces of a read, so that neighbours in a layer's file take one system call.
//!
//! A layer stores what a guest wrote without the gaps. So the scattered blocks that it gives to one
//! read tend to follow each other in its file.

use std::io::IoSliceMut;
use std::sync::Arc;

use crate::index::Extent;
use crate::{BLOCK, Layer, Result};

const MAX_PIECES: usize = 64;
/// Beside a larger piece, the cost of a system call is small.
const MAX_PIECE: u64 = 32 << 10;

pub(crate) struct Batch<'a> {
    layers: &'a [Arc<Layer>],
    /// Each one's layer, position in that layer's stream, and destination.
    pieces: [(u8, u64, &'a mut [u8]); MAX_PIECES],
    len: usize,
}

impl<'a> Batch<'a> {
    pub fn new(layers: &'a [Arc<Layer>]) -> Self {
        Self { layers, pieces: std::array::from_fn(|_| Default::default()), len: 0 }
    }

    /// Whether the extent is small, and made of whole blocks.
    pub fn takes(extent: &Extent) -> bool {
        extent.len <= MAX_PIECE && (extent.at | extent.len).is_multiple_of(BLOCK)
    }

    /// `buf` is filled by the next [`Batch::read`] at the latest.
    pub fn add(&mut self, extent: &Extent, buf: &'a mut [u8]) -> Result<()> {
        if self.len == MAX_PIECES {
            self.read()?;
        }
        self.pieces[self.len] = (extent.layer, extent.at, buf);
        self.len += 1;
        Ok(())
    }

    pub fn read(&mut self) -> Result<()> {
        let pieces = &mut self.pieces[..std::mem::take(&mut self.len)];
        pieces.sort_unstable_by_key(|&(layer, at, _)| (layer, at));
        for run in pieces.chunk_by_mut(|a, b| (a.0, a.1 + a.2.len() as u64) == (b.0, b.1)) {
            let (layer, at, len) = (&self.layers[usize::from(run[0].0)], run[0].1, run.len());
            if let [(_, _, buf)] = run {
                layer.read_data(at, buf)?;
                continue;
            }
            let mut bufs = run.iter_mut().map(|(_, _, buf)| &mut **buf);
            let mut bufs: [_; MAX_PIECES] =
                std::array::from_fn(|_| IoSliceMut::new(bufs.next().unwrap_or_default()));
            layer.read_blocks(at, &mut bufs[..len])?;
        }
        Ok(())
    }
}
