//! The files that guests map as their RAM. All holders of an equal stack, or of the same layer,
//! share one file. [`ram_plan`](crate::ram_plan) says which files a guest needs.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ortet_overlaybd::Image;
use ortet_store::{Images, LayerId, StackRecord};
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};

use crate::Result;
use crate::content::{Content, Ram};
use crate::files::{Files, MountedFile};
use crate::packing::Packing;
use crate::prefetch::{Fetching, Prefetcher};
use crate::protocol::{OpenedRam, RamLayout, RamRun, Sharing};
use crate::ram_plan::{Plan, Source};

/// How long a file without holders stays, for the sake of its page cache.
const LINGER: Duration = Duration::from_secs(600);

/// A layer up to this size is quickly read as a whole. So all of a new one is read ahead, and its
/// cache is not kept for a guest that may never come.
const SMALL_LAYER_BYTES: u64 = 32 << 20;

pub(crate) struct RamImages {
    images: Arc<Images>,
    prefetcher: Arc<Prefetcher>,
    files: Arc<Files>,
    open: Mutex<HashMap<Key, Entry>>,
}

/// What a file shows.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Stack(StackRecord),
    Layer(LayerId),
}

struct Entry {
    ram: Arc<Ram>,
    mounted_file: MountedFile,
    holders: usize,
    last_held: Instant,
    /// Whether a guest has started from this very stack.
    started: bool,
    /// Whether it is part of a stack from which more than one guest has started.
    popular: bool,
}

/// One holder's use of a file.
struct Hold {
    owner: Arc<RamImages>,
    key: Key,
    ram: Arc<Ram>,
    inode: u64,
    path: PathBuf,
}

/// One holder's use of a RAM image.
pub(crate) struct RamHandle {
    owner: Arc<RamImages>,
    stack: StackRecord,
    sharing: Option<Sharing>,
    /// The whole image. If it has layers above its base, then the base, and then those layers.
    files: Vec<Hold>,
}

impl Key {
    fn layers(&self) -> &[LayerId] {
        match self {
            Self::Stack(stack) => &stack.layers,
            Self::Layer(layer) => std::slice::from_ref(layer),
        }
    }
}

fn base_of(stack: &StackRecord, sharing: Sharing) -> StackRecord {
    let layers = stack.layers.iter().copied().take(sharing.base_layers.max(1)).collect();
    StackRecord { layers, size: stack.size }
}

impl RamImages {
    pub fn new(images: Arc<Images>, prefetcher: Arc<Prefetcher>, files: Arc<Files>) -> Self {
        Self { images, prefetcher, files, open: Mutex::default() }
    }

    /// `inodes` are the numbers that the last worker gave the files, if it had them open.
    pub fn open(
        self: &Arc<Self>,
        stack: StackRecord,
        sharing: Option<Sharing>,
        inodes: &[u64],
    ) -> Result<RamHandle> {
        let image = self.images.open(&stack.layers)?;
        let (plan, mut keys) = (self.plan(&stack, sharing)?, vec![Key::Stack(stack.clone())]);
        if let (Some(plan), Some(sharing)) = (&plan, sharing) {
            let base = base_of(&stack, sharing);
            keys.extend((base != stack).then_some(Key::Stack(base)));
            keys.extend(plan.layers().into_iter().map(|layer| Key::Layer(stack.layers[layer])));
        }
        let hold = |(number, key)| self.hold(key, inodes.get::<usize>(number).copied());
        let files = keys.into_iter().enumerate().map(hold).collect::<Result<_>>()?;
        let handle = RamHandle { owner: self.clone(), stack, sharing, files };
        self.note_start(&handle, &image, plan.as_ref());
        Ok(handle)
    }

    fn plan(&self, stack: &StackRecord, sharing: Option<Sharing>) -> Result<Option<Plan>> {
        let Some(sharing) = sharing else { return Ok(None) };
        let image = self.images.open(&stack.layers)?;
        let base = self.images.open(&base_of(stack, sharing).layers)?;
        Ok(Plan::new(&image, &base, stack.size, sharing.max_runs))
    }

    fn hold(self: &Arc<Self>, key: Key, inode: Option<u64>) -> Result<Hold> {
        let image = self.images.open(key.layers())?;
        let mut open = self.open.lock();
        let entry = open.entry(key.clone()).or_insert_with(|| {
            let ram = Arc::new(match &key {
                Key::Stack(stack) => Ram::whole(stack.size),
                Key::Layer(_) => Ram::packed(Packing::new(image.data_ranges())),
            });
            let inode = inode.unwrap_or_else(|| self.files.new_number());
            let mounted_file = self.files.add_file(inode, Content::Ram(ram.clone()));
            let last_held = Instant::now();
            Entry { ram, mounted_file, holders: 0, last_held, started: false, popular: false }
        });
        entry.holders += 1;
        *entry.ram.image.write() = Some(image);
        let (inode, path) = (entry.mounted_file.inode(), entry.mounted_file.path().to_owned());
        Ok(Hold { owner: self.clone(), key, ram: entry.ram.clone(), inode, path })
    }

    /// For a stack's first guest, begins a trace, and guesses what the guest will touch.
    fn note_start(&self, handle: &RamHandle, image: &Image, plan: Option<&Plan>) {
        let (stack, whole) = (&handle.stack, &handle.files[0]);
        let mut open = self.open.lock();
        if open.get_mut(&whole.key).is_some_and(|it| std::mem::replace(&mut it.started, true)) {
            for file in &handle.files {
                open.entry(file.key.clone()).and_modify(|entry| entry.popular = true);
            }
            return;
        }
        let ancestor = (1..stack.layers.len()).rev().find_map(|depth| {
            let ancestor = StackRecord { layers: stack.layers[..depth].into(), size: stack.size };
            Some(open.get(&Key::Stack(ancestor))?.ram.clone())
        });
        drop(open);
        if let Some(trace) = self.prefetcher.record(&stack.layers) {
            handle.files.iter().for_each(|file| file.ram.add_trace(&trace));
        }
        if image.is_remote() {
            return;
        }
        let likely = match (plan, &handle.files[1..]) {
            // The base is cached already. What its guests touched first is a guide to the rest.
            (Some(plan), [base, .., top]) => {
                let mut ranges = base.ram.first_reads();
                if top.ram.size <= SMALL_LAYER_BYTES {
                    ranges.extend(top.ram.ranges(0..top.ram.size));
                }
                ranges.into_iter().flat_map(|range| plan.above_base(range)).collect()
            }
            _ => ancestor.map(|ram| ram.first_reads()).unwrap_or_default(),
        };
        *whole.ram.likely.lock() = likely.iter().map(|it| (it.start, it.end - it.start)).collect();
    }

    /// Frees page cache: that of files which will not be used again, and pages that are cached
    /// twice.
    pub fn tidy(&self) {
        let deleted =
            |key: &Key| key.layers().last().is_some_and(|top| !self.images.contains(*top));
        let mut open = self.open.lock();
        let expired = open.extract_if(|key, entry| {
            entry.holders == 0 && (entry.last_held.elapsed() > LINGER || deleted(key))
        });
        let expired: Vec<_> = expired.collect();
        let live: Vec<_> = open.values().map(|entry| entry.ram.clone()).collect();
        drop(open);
        drop(expired);
        live.iter().for_each(|ram| ram.uncache());
    }
}

impl RamHandle {
    pub fn opened(&self) -> Result<OpenedRam> {
        let whole = &self.files[0];
        let has_likely_reads = !whole.ram.likely.lock().is_empty()
            || self.owner.prefetcher.has_fetching(&self.stack.layers);
        let layout = self.owner.plan(&self.stack, self.sharing)?.map(|plan| self.layout(&plan));
        Ok(OpenedRam { path: whole.path.clone(), has_likely_reads, layout })
    }

    fn layout(&self, plan: &Plan) -> RamLayout {
        let (layers, mut runs) = (plan.layers(), Vec::new());
        if self.files.len() > 1 {
            runs.push(RamRun { start: 0, len: self.stack.size, file: Some(1), offset: 0 });
        }
        runs.extend(plan.runs().map(|(range, source)| {
            let file = match source {
                Source::Layer(layer) => Some(2 + layers.partition_point(|it| *it < layer)),
                Source::Whole | Source::Base => Some(0),
                Source::Zeros => None,
            };
            let offset = file.map_or(0, |file| self.files[file].ram.offset_of(range.start));
            RamRun { start: range.start, len: range.end - range.start, file, offset }
        }));
        RamLayout { files: self.files[1..].iter().map(|file| file.path.clone()).collect(), runs }
    }

    pub fn inodes(&self) -> Vec<u64> {
        self.files.iter().map(|file| file.inode).collect()
    }

    /// What its guest is likely to touch, for the first who asks. The answer may have to wait for
    /// a prefetch, and so is given by a call that needs no lock.
    pub fn take_likely(&self) -> impl FnOnce() -> Vec<(u64, u64)> + use<> {
        let inherited = std::mem::take(&mut *self.files[0].ram.likely.lock());
        let fetching = self.owner.prefetcher.take_fetching(&self.stack.layers);
        move || {
            let Some(Ok(fetched)) = fetching.map(Fetching::join) else { return inherited };
            // Pieces of up to 128 KiB, as a fault reads them.
            let runs = fetched.chunk_by(|a, b| a.end == b.start).flat_map(|run| run.chunks(4));
            runs.map(|run| (run[0].start, run[run.len() - 1].end - run[0].start)).collect()
        }
    }

    /// Drops the cache of the small layers that serve this holder alone, and gives their files on
    /// the mount. That waits for the disk, and so is done by a call that needs no lock.
    pub fn trim(&self) -> impl FnOnce() -> Vec<PathBuf> + use<> {
        let open = self.owner.open.lock();
        let own = self.files.iter().filter_map(|file| {
            let (Key::Layer(layer), entry) = (&file.key, open.get(&file.key)?) else { return None };
            let is_own = entry.holders == 1 && !entry.popular && file.ram.size <= SMALL_LAYER_BYTES;
            is_own.then(|| (layer.path_in(self.owner.images.dir()), file.path.clone()))
        });
        let (stored, mounted): (Vec<_>, Vec<_>) = own.unzip();
        move || {
            stored.iter().for_each(|path| uncache(path));
            mounted
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.files.iter().any(|file| file.ram.is_waiting())
    }

    pub fn stack(&self) -> &StackRecord {
        &self.stack
    }
}

/// Drops a file from the page cache. After a failure it merely stays cached.
fn uncache(path: &Path) {
    let Ok(file) = File::open(path) else { return };
    // Only clean pages can be dropped. Unlike a sync, this commits no journal.
    let write_and_wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, write_and_wait) };
    let _ = fadvise(&file, 0, None, Advice::DontNeed);
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut open = self.owner.open.lock();
        let Some(entry) = open.get_mut(&self.key) else { return };
        entry.holders -= 1;
        entry.last_held = Instant::now();
        let unused = entry.ram.image.write().take_if(|_| entry.holders == 0);
        // Closing a deleted layer is slow, so it happens after the lock is released.
        drop(open);
        drop(unused);
    }
}
