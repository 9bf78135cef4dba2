//! What each file of the FUSE mount shows: a RAM image or a disk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use ortet_overlaybd::{Image, to_usize};
use ortet_store::Trace;
use parking_lot::{Mutex, RwLock};

use crate::drive::{Drive, Readers};
use crate::packing::Packing;

/// How many reads are remembered between two tidyings.
const MAX_SERVED: usize = 1 << 16;

/// How many of an image's first reads, of up to 128 KiB each, are kept to predict the reads of
/// images that are built on it.
const MAX_FIRST_READS: usize = 512;

/// The files by inode number. A number is never used twice, so no cached page can outlive its image.
pub(crate) type Table = Arc<RwLock<BTreeMap<u64, Content>>>;

#[derive(Clone)]
pub(crate) enum Content {
    Ram(Arc<Ram>),
    Disk { drive: Arc<Drive>, read_only: bool },
}

impl Content {
    pub fn name(&self, inode: u64) -> String {
        match self {
            Self::Ram(_) => format!("ram-{inode}"),
            Self::Disk { .. } => format!("disk-{inode}"),
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Ram(ram) => ram.size,
            Self::Disk { drive, .. } => drive.volume.size(),
        }
    }

    pub fn writable(&self) -> Option<&Arc<Drive>> {
        match self {
            Self::Disk { drive, read_only: false } => Some(drive),
            _ => None,
        }
    }

    pub fn read(&self, offset: u64, buf: &mut [u8]) -> ortet_overlaybd::Result<()> {
        match self {
            Self::Ram(ram) => ram.read(offset, buf),
            Self::Disk { drive, .. } => drive.read(offset, buf),
        }
    }

    /// Whether a read may have to wait for a network.
    pub fn is_remote(&self) -> bool {
        match self {
            Self::Ram(ram) => ram.image().is_some_and(|image| image.is_remote()),
            Self::Disk { drive, .. } => drive.is_remote,
        }
    }
}

/// What a RAM file reads from. It shows a whole image, or the packed pages of one layer.
#[derive(Default)]
pub(crate) struct Ram {
    pub size: u64,
    /// `None` while the file has no holder. A file that stays for its page cache then keeps no
    /// layer open, so deleting a layer frees its space.
    pub image: RwLock<Option<Arc<Image>>>,
    packing: Option<Packing>,
    /// The parts that the kernel now caches as part of this file.
    served: Mutex<Vec<Range<u64>>>,
    first_reads: Mutex<Vec<Range<u64>>>,
    /// Offsets and lengths that its first guest may touch, until someone has asked for them.
    pub likely: Mutex<Vec<(u64, u64)>>,
    readers: Readers,
    traces: Mutex<Vec<Weak<Trace>>>,
}

impl Ram {
    pub fn whole(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    pub fn packed(packing: Packing) -> Self {
        Self { size: packing.size(), packing: Some(packing), ..Self::default() }
    }

    /// Whether a read may be waiting for a network.
    pub fn is_waiting(&self) -> bool {
        self.readers.any() && self.image().is_some_and(|image| image.is_remote())
    }

    pub fn image(&self) -> Option<Arc<Image>> {
        self.image.read().clone()
    }

    /// Where the file has a byte of the image, which it must hold.
    pub fn offset_of(&self, byte: u64) -> u64 {
        self.packing.as_ref().map_or(byte, |packing| packing.offset_of(byte))
    }

    /// The ranges of the image that make up a part of the file.
    pub fn ranges(&self, part: Range<u64>) -> Vec<Range<u64>> {
        match &self.packing {
            Some(packing) => packing.ranges(part).collect(),
            None => vec![part],
        }
    }

    /// The ranges of the image that were read first.
    pub fn first_reads(&self) -> Vec<Range<u64>> {
        self.first_reads.lock().iter().flat_map(|part| self.ranges(part.clone())).collect()
    }

    /// Notes its reads in `trace`, for as long as that lives. The daemon does not see a read of what
    /// relatives have brought into the page cache, so their first reads are noted too.
    pub fn add_trace(&self, trace: &Arc<Trace>) {
        self.first_reads().into_iter().for_each(|it| trace.note(it.start, it.end - it.start));
        let mut traces = self.traces.lock();
        traces.retain(|trace| trace.strong_count() > 0);
        traces.push(Arc::downgrade(trace));
    }

    pub fn read(&self, offset: u64, buf: &mut [u8]) -> ortet_overlaybd::Result<()> {
        let part = offset..offset + buf.len() as u64;
        let ranges = self.ranges(part.clone());
        for trace in self.traces.lock().iter().filter_map(Weak::upgrade) {
            ranges.iter().for_each(|range| trace.note(range.start, range.end - range.start));
        }
        let image = self.image().ok_or(ortet_overlaybd::Error::Closed)?;
        let mut done = 0;
        let read = self.readers.during(|| {
            ranges.into_iter().try_for_each(|range| {
                let from = done;
                done += to_usize(range.end - range.start);
                image.read(range.start, &mut buf[from..done])
            })
        });
        read.inspect_err(|error| tracing::warn!("a read of a guest's RAM failed: {error}"))?;
        for (list, most) in [(&self.served, MAX_SERVED), (&self.first_reads, MAX_FIRST_READS)] {
            let mut list = list.lock();
            if list.len() < most {
                list.push(part.clone());
            }
        }
        Ok(())
    }

    /// Data that this file has served is cached twice: for this file, and for the layer's own file.
    /// This drops the layer's copy, if this file packs that layer, or if it is a top layer that no
    /// other open image uses. It is not done during the read because it starts writeback, which a
    /// page fault must not wait for.
    pub fn uncache(&self) {
        let served = std::mem::take(&mut *self.served.lock());
        let Some(image) = self.image() else { return };
        let has_own_top = matches!(image.layers(), [_, .., top] if Arc::strong_count(top) == 1);
        if self.packing.is_some() || has_own_top {
            let ranges = served.into_iter().flat_map(|part| self.ranges(part));
            ranges.for_each(|range| image.uncache_top(range.start, range.end - range.start));
        }
    }
}
