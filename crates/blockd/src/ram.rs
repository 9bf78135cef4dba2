//! RAM images, which all holders of an equal stack share as one file.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ortet_store::{Images, StackRecord};
use parking_lot::Mutex;

use crate::Result;
use crate::content::{Content, Ram};
use crate::files::{Files, MountedFile};
use crate::prefetch::{Fetching, Prefetcher};
use crate::protocol::OpenedRam;

/// How long the file of an image without holders stays, for the sake of its page cache.
const LINGER: Duration = Duration::from_secs(600);

pub(crate) struct RamImages {
    images: Arc<Images>,
    prefetcher: Arc<Prefetcher>,
    files: Arc<Files>,
    open: Mutex<HashMap<StackRecord, Entry>>,
}

struct Entry {
    ram: Arc<Ram>,
    mounted_file: MountedFile,
    holders: usize,
    last_held: Instant,
}

/// One holder's use of a RAM image.
pub(crate) struct RamHandle {
    owner: Arc<RamImages>,
    stack: StackRecord,
    ram: Arc<Ram>,
    inode: u64,
    path: PathBuf,
}

impl RamImages {
    pub fn new(images: Arc<Images>, prefetcher: Arc<Prefetcher>, files: Arc<Files>) -> Self {
        Self { images, prefetcher, files, open: Mutex::default() }
    }

    /// `inode` is the number that the last worker gave the image, if it had it open.
    pub fn open(self: &Arc<Self>, stack: StackRecord, inode: Option<u64>) -> Result<RamHandle> {
        let image = self.images.open(&stack.layers)?;
        let mut open = self.open.lock();
        let is_new = !open.contains_key(&stack) && !image.is_remote();
        let mut ancestors = (1..stack.layers.len()).rev().take_while(|_| is_new);
        let likely = ancestors.find_map(|depth| {
            let ancestor = StackRecord { layers: stack.layers[..depth].into(), size: stack.size };
            Some(open.get(&ancestor)?.ram.first_reads.lock().clone())
        });
        let entry = open.entry(stack.clone()).or_insert_with(|| {
            // The trace starts here because the page cache is still empty, so the first read of
            // every page is seen.
            let trace = self.prefetcher.record(&stack.layers);
            let ram = Arc::new(Ram::new(stack.size, likely.unwrap_or_default(), trace));
            let inode = inode.unwrap_or_else(|| self.files.new_number());
            let mounted_file = self.files.add_file(inode, Content::Ram(ram.clone()));
            Entry { ram, mounted_file, holders: 0, last_held: Instant::now() }
        });
        entry.holders += 1;
        *entry.ram.image.write() = Some(image);
        let (inode, path) = (entry.mounted_file.inode(), entry.mounted_file.path().to_owned());
        Ok(RamHandle { owner: self.clone(), stack, ram: entry.ram.clone(), inode, path })
    }

    /// Frees page cache: that of images which will not be used again, and pages that are cached
    /// twice.
    pub fn tidy(&self) {
        let deleted = |stack: &StackRecord| {
            stack.layers.last().is_some_and(|top| !self.images.contains(*top))
        };
        let mut open = self.open.lock();
        let expired = open.extract_if(|stack, entry| {
            entry.holders == 0 && (entry.last_held.elapsed() > LINGER || deleted(stack))
        });
        let expired: Vec<_> = expired.collect();
        let live: Vec<_> = open.values().map(|entry| entry.ram.clone()).collect();
        drop(open);
        drop(expired);
        live.iter().for_each(|ram| ram.uncache());
    }
}

impl RamHandle {
    pub fn opened(&self) -> OpenedRam {
        let has_likely_reads = !self.ram.likely.lock().is_empty()
            || self.owner.prefetcher.has_fetching(&self.stack.layers);
        OpenedRam { path: self.path.clone(), has_likely_reads }
    }

    pub fn inode(&self) -> u64 {
        self.inode
    }

    /// What its guest is likely to touch, for the first who asks. The answer may have to wait for
    /// a prefetch, and so is given by a call that needs no lock.
    pub fn take_likely(&self) -> impl FnOnce() -> Vec<(u64, u64)> + use<> {
        let inherited = std::mem::take(&mut *self.ram.likely.lock());
        let fetching = self.owner.prefetcher.take_fetching(&self.stack.layers);
        move || {
            let Some(Ok(fetched)) = fetching.map(Fetching::join) else { return inherited };
            // Pieces of up to 128 KiB, as a fault reads them.
            let runs = fetched.chunk_by(|a, b| a.end == b.start).flat_map(|run| run.chunks(4));
            runs.map(|run| (run[0].start, run[run.len() - 1].end - run[0].start)).collect()
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.ram.is_waiting()
    }

    pub fn stack(&self) -> &StackRecord {
        &self.stack
    }
}

impl Drop for RamHandle {
    fn drop(&mut self) {
        let mut open = self.owner.open.lock();
        let Some(entry) = open.get_mut(&self.stack) else { return };
        entry.holders -= 1;
        entry.last_held = Instant::now();
        let unused = entry.ram.image.write().take_if(|_| entry.holders == 0);
        // Closing a deleted layer is slow, so it happens after the lock is released.
        drop(open);
        drop(unused);
    }
}
