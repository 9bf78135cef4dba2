//! A stack of sealed layers.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use uuid::Uuid;

use crate::batch::Batch;
use crate::error::check_range;
use crate::index::{self, Directory, Extent};
use crate::{Error, Layer, LayerWriter, MAX_LAYERS, Result, to_usize};

/// How much a merge copies at a time.
const MERGE_CHUNK: u64 = 1 << 20;

/// Sealed layers under one merged index, so that a read costs the same at any depth.
///
/// The topmost layer that covers a byte gives it, and all else reads as zero, at any offset.
#[derive(Default)]
pub struct Image {
    layers: Vec<Arc<Layer>>,
    index: Vec<Extent>,
    directory: Directory,
}

impl Image {
    /// Stacks layers, bottom first.
    pub fn new(layers: impl IntoIterator<Item = Arc<Layer>>) -> Result<Self> {
        Self::default().with(layers)
    }

    /// This image with more layers on top. The layers already in it are shared, and not read.
    pub fn with(&self, added: impl IntoIterator<Item = Arc<Layer>>) -> Result<Self> {
        let mut layers = self.layers.clone();
        layers.extend(added);
        if layers.len() > MAX_LAYERS {
            return Err(Error::TooDeep);
        }
        // The oldest layers tend to have the largest indexes. Merging from the top down
        // copies those once, and not once for each layer above them.
        let numbered = layers.iter().zip(0..=u8::MAX).skip(self.layers.len());
        let top = numbered.rev().fold(Vec::new(), |above, (layer, number)| {
            let own = layer.index().iter().map(|extent| Extent { layer: number, ..*extent });
            index::overlay(&own.collect::<Vec<_>>(), &above)
        });
        let index = index::overlay(&self.index, &top);
        Ok(Self { directory: Directory::new(&index), index, layers })
    }

    /// The layers, bottom first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// The largest size that any of its layers states.
    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.size()).max().unwrap_or(0)
    }

    /// Fills `buf` from `offset`.
    pub fn read(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        check_range(offset, buf.len() as u64, 1, u64::MAX)?;
        let len = buf.len() as u64;
        let (mut rest, mut done, mut batch) = (buf, offset, None);
        for extent in self.data_within(offset, len) {
            let (zeros, data) = rest.split_at_mut(to_usize(extent.start - done));
            zeros.fill(0);
            let (part, later) = data.split_at_mut(to_usize(extent.len));
            if extent.len < len && Batch::takes(&extent) {
                batch.get_or_insert_with(|| Batch::new(&self.layers)).add(&extent, part)?;
            } else {
                self.layers[usize::from(extent.layer)].read_data(extent.at, part)?;
            }
            (rest, done) = (later, extent.end());
        }
        rest.fill(0);
        batch.as_mut().map_or(Ok(()), Batch::read)
    }

    /// Whether a read may have to wait for a network.
    pub fn is_remote(&self) -> bool {
        self.layers.iter().any(|layer| layer.stream().is_remote())
    }

    /// Fetches what reading these ranges would, from all remote layers at once.
    pub fn prefetch(&self, ranges: &[Range<u64>]) {
        let mut wanted = vec![Vec::new(); self.layers.len()];
        for range in ranges {
            for extent in self.data_within(range.start, range.end.saturating_sub(range.start)) {
                wanted[usize::from(extent.layer)].push(extent.at..extent.at + extent.len);
            }
        }
        thread::scope(|scope| {
            for (layer, ranges) in self.layers.iter().zip(wanted) {
                if layer.stream().is_remote() && !ranges.is_empty() {
                    // Without a thread, the ranges are fetched when they are read.
                    let _ = thread::Builder::new().spawn_scoped(scope, || layer.prefetch(ranges));
                }
            }
        });
    }

    /// Lets the page cache drop what the top layer holds of a range.
    pub fn uncache_top(&self, offset: u64, len: u64) {
        let Some(top) = self.layers.last() else { return };
        for extent in self.data_within(offset, len) {
            if usize::from(extent.layer) + 1 == self.layers.len() {
                top.stream().uncache(extent.at, extent.len);
            }
        }
    }

    /// The ranges that may hold something other than zeros, in order.
    pub fn data_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.data_within(0, u64::MAX).map(|extent| extent.start..extent.end())
    }

    /// The same below `end`, each with the layer that gives it, counted from the bottom.
    pub fn data_by_layer(&self, end: u64) -> impl Iterator<Item = (usize, Range<u64>)> {
        self.data_within(0, end).map(|extent| (extent.layer.into(), extent.start..extent.end()))
    }

    /// The ranges in which it may differ from the image of its lowest `count` layers. They may
    /// overlap, and are in no order.
    pub fn ranges_above(&self, count: usize) -> impl Iterator<Item = Range<u64>> {
        let extents = self.layers.iter().skip(count).flat_map(|layer| layer.index());
        extents.map(|extent| extent.start..extent.end())
    }

    fn data_within(&self, offset: u64, len: u64) -> impl Iterator<Item = Extent> {
        let extents = self.directory.within(&self.index, offset, offset.saturating_add(len));
        extents.filter(|extent| !extent.is_zeroed())
    }

    /// Writes one layer that can stand in for all of these, in any stack.
    pub fn merge<W: Write>(&self, out: W, uuid: Uuid) -> Result<W> {
        let mut writer = LayerWriter::new(out, uuid, self.size())?;
        let mut buf = vec![0; to_usize(MERGE_CHUNK)];
        for extent in index::within(&self.index, 0, self.size()) {
            if extent.is_zeroed() {
                writer.zero(extent.start, extent.len)?;
                continue;
            }
            for start in (extent.start..extent.end()).step_by(buf.len()) {
                let chunk = &mut buf[..to_usize(MERGE_CHUNK.min(extent.end() - start))];
                self.read(start, chunk)?;
                writer.write(start, chunk)?;
            }
        }
        writer.finish()
    }
}
