//! The part of a capture that can be done while the guest runs.
//!
//! Firecracker snapshots only a paused guest. It then syncs each disk, and writes each dirty page
//! to a file. Nothing else reads or clears its record of those pages, so an earlier snapshot would
//! only stop the guest twice, and a page that we copied ahead would be written all the same. What
//! can move out of the pause is the syncing, and the allocation of the file's pages.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};

use super::{CAPTURED_PAGES, find_memory};
use crate::jail::disk_name;
use crate::memory::Runs;
use crate::pages::Live;
use crate::process::{Handle, reopen_path};
use crate::{MAX_DISKS, Pages};

/// Looking for new pages takes time in proportion to RAM. It pays from this many on.
const MIN_GROWTH_BYTES: u64 = 8 << 20;
/// After a sync that took longer than this, the guest may have written much again.
const QUICK_SYNC: Duration = Duration::from_millis(5);
const MAX_SYNCS: usize = 3;

/// Prepares one Firecracker for its captures. The methods block.
pub(super) struct Preparer {
    vmm: Arc<Handle>,
    memory_bytes: u64,
    /// The pages that were the VMM's own at the last look, and the size of all its own memory then.
    seen: Runs,
    seen_bytes: u64,
}

/// A file that holds only allocated pages. Dropping this frees them, since a capture that is given
/// up must not leave a second copy of the guest's RAM behind.
pub(crate) struct Reserved(Option<File>);

impl Reserved {
    /// Leaves the file to the diff that is about to be written.
    pub(super) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(|file| file.set_len(0));
    }
}

impl Preparer {
    pub(super) fn new(vmm: Arc<Handle>, memory_bytes: u64) -> Self {
        Self { vmm, memory_bytes, seen: Runs::default(), seen_bytes: 0 }
    }

    /// Allocates the pages of the file that the next diff is likely to write: those that the guest
    /// has written for the first time. An allocated page of a tmpfs counts as a hole until it is
    /// written, so a wrong guess adds nothing to the capture.
    pub(super) fn reserve_pages(&mut self) -> io::Result<Option<Reserved>> {
        let own_bytes = self.own_bytes()?;
        if own_bytes.abs_diff(self.seen_bytes) < MIN_GROWTH_BYTES {
            return Ok(None);
        }
        self.seen_bytes = own_bytes;
        // On its way to swap, such a page would become a page of zeros.
        if !root_is_never_swapped(&self.vmm.read_proc("mounts")?) {
            return Ok(None);
        }
        let Some(memory) = find_memory(&self.vmm, self.memory_bytes)? else { return Ok(None) };
        let own = memory.anonymous()?;
        let new = own.without(&self.seen);
        self.seen = own;
        // Otherwise it has the diff of a capture that was not stored.
        if self.vmm.open_shared(CAPTURED_PAGES)?.metadata()?.len() > 0 {
            return Ok(None);
        }
        let file = self.pages_file()?;
        let reserved = Reserved(Some(file.try_clone()?));
        reserve(&file, &new).map(|()| Some(reserved))
    }

    /// Puts every page that differs from the RAM image in the file. The next diff overwrites those
    /// that the guest writes meanwhile. Gives false for a machine that booted, and so maps no image.
    pub(super) fn copy_all_written(&mut self) -> io::Result<bool> {
        let Some(memory) = find_memory(&self.vmm, self.memory_bytes)? else { return Ok(false) };
        (self.seen_bytes, self.seen) = (self.own_bytes()?, memory.anonymous()?);
        let (pages, file) = (Live { memory, runs: self.seen.clone() }, self.pages_file()?);
        Pages::new(pages).for_each(|offset, pages| file.write_all_at(pages, offset))?;
        Ok(true)
    }

    /// Firecracker writes to a device through the host's page cache, which can hold gigabytes.
    pub(super) fn sync_devices(&self) -> io::Result<()> {
        for _ in 0..MAX_SYNCS {
            let began = Instant::now();
            for slot in 0..MAX_DISKS {
                let disk = match self.vmm.locate(&disk_name(slot)) {
                    Err(error) if error.kind() == ErrorKind::NotFound => break,
                    disk => disk?,
                };
                if disk.metadata()?.file_type().is_block_device() {
                    File::open(reopen_path(&disk))?.sync_data()?;
                }
            }
            if began.elapsed() < QUICK_SYNC {
                break;
            }
        }
        Ok(())
    }

    /// Firecracker keeps what is in a file that has the size of RAM.
    fn pages_file(&self) -> io::Result<File> {
        let file = self.vmm.open_shared(CAPTURED_PAGES)?;
        file.set_len(self.memory_bytes)?;
        Ok(file)
    }

    fn own_bytes(&self) -> io::Result<u64> {
        let status = self.vmm.read_proc("status")?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
        Ok(kib.ok_or(ErrorKind::InvalidData)? << 10)
    }
}

pub(super) fn reserve(file: &File, runs: &Runs) -> io::Result<()> {
    for run in &runs.0 {
        fallocate(file, FallocateFlags::KEEP_SIZE, run.start, run.end - run.start)?;
    }
    Ok(())
}

/// Reads that from a process's list of mounts.
fn root_is_never_swapped(mounts: &str) -> bool {
    mounts.lines().any(|line| match Vec::from_iter(line.split(' '))[..] {
        [_, "/", "tmpfs", options, ..] => options.split(',').any(|option| option == "noswap"),
        _ => false,
    })
}
