//! What each file of the FUSE mount shows: a RAM image or a disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use ortet_overlaybd::Image;
use ortet_store::Trace;
use parking_lot::{Mutex, RwLock};

use crate::drive::{Drive, Readers};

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

/// What the file of a RAM image reads from.
pub(crate) struct Ram {
    pub size: u64,
    /// `None` while the image has no holder. A file that stays for its page cache then keeps no
    /// layer open, so deleting a layer frees its space.
    pub image: RwLock<Option<Arc<Image>>>,
    /// Offsets and lengths that the kernel now caches as part of this file.
    served: Mutex<Vec<(u64, u64)>>,
    pub first_reads: Mutex<Vec<(u64, u64)>>,
    /// The first reads of its nearest ancestor, until someone has asked for them.
    pub likely: Mutex<Vec<(u64, u64)>>,
    readers: Readers,
    trace: Option<Arc<Trace>>,
}

impl Ram {
    pub fn new(size: u64, likely: Vec<(u64, u64)>, trace: Option<Arc<Trace>>) -> Self {
        let (image, served, first_reads, readers) = Default::default();
        Self { size, image, served, first_reads, likely: Mutex::new(likely), readers, trace }
    }

    /// Whether a read may be waiting for a network.
    pub fn is_waiting(&self) -> bool {
        self.readers.any() && self.image().is_some_and(|image| image.is_remote())
    }

    pub fn image(&self) -> Option<Arc<Image>> {
        self.image.read().clone()
    }

    pub fn read(&self, offset: u64, buf: &mut [u8]) -> ortet_overlaybd::Result<()> {
        self.trace.as_ref().inspect(|trace| trace.note(offset, buf.len() as u64));
        let image = self.image().ok_or(ortet_overlaybd::Error::Closed)?;
        let read = self.readers.during(|| image.read(offset, buf));
        read.inspect_err(|error| tracing::warn!("a read of a guest's RAM failed: {error}"))?;
        for (list, most) in [(&self.served, MAX_SERVED), (&self.first_reads, MAX_FIRST_READS)] {
            let mut list = list.lock();
            if list.len() < most {
                list.push((offset, buf.len() as u64));
            }
        }
        Ok(())
    }

    /// Data that this file has served is cached twice: for this file, and for the layer's file.
    /// This drops the layer's copy, but only from a top layer that no other open image uses. Lower
    /// layers stay cached, since every new descendant reads them. It is not done during the read
    /// because it starts writeback, which a page fault must not wait for.
    pub fn uncache(&self) {
        let served = std::mem::take(&mut *self.served.lock());
        let Some(image) = self.image() else { return };
        if matches!(image.layers(), [_, .., top] if Arc::strong_count(top) == 1) {
            served.into_iter().for_each(|(offset, len)| image.uncache_top(offset, len));
        }
    }
}
