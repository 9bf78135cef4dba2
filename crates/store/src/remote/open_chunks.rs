//! Keeps the files of the cache's recently read chunks open.
//!
//! Opening a file costs more than reading a block from it. A read that finds its chunk here also
//! stays clear of the cache's index, and shares a lock only with readers of the three other chunks
//! of its set.

use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ortet_overlaybd::to_usize;
use parking_lot::RwLock;
use rustix::io::pread;
use rustix::process::{Resource, getrlimit};

use crate::Digest;

/// The most files that a cache keeps open. It also takes at most an eighth of the process's limit.
pub const MAX_OPEN_CHUNKS: u16 = 4096;
const WAYS: usize = 4;

/// A blob, and the number of a chunk in it.
pub(super) type Key = (Digest, u64);

/// The latest to be opened comes first.
type Set = RwLock<[Option<Chunk>; WAYS]>;

#[derive(Default)]
pub(super) struct OpenChunks {
    sets: OnceLock<Box<[Set]>>,
    /// The clock of the cache's index, for reads to note.
    pub clock: AtomicU64,
}

struct Chunk {
    key: Key,
    file: File,
    used: AtomicU64,
    /// It has been read since [`OpenChunks::take_read_blobs`].
    was_read: AtomicBool,
}

/// A chunk, and the clock at its last read.
pub(super) type Use = (Key, u64);

impl Chunk {
    /// A [`Digest`] is compared in constant time, which is slow, and this one is no secret.
    fn is(&self, (blob, number): Key) -> bool {
        self.key.1 == number && self.is_of(blob)
    }

    fn is_of(&self, blob: Digest) -> bool {
        self.key.0.0 == blob.0
    }

    fn last_use(&self) -> Use {
        (self.key, self.used.load(Relaxed))
    }
}

impl OpenChunks {
    /// Gives whether it has filled `buf`, or `None` if the chunk is not open.
    pub fn read(&self, key: Key, offset: u64, buf: &mut [u8]) -> Option<bool> {
        self.with(key, |chunk| {
            chunk.used.store(self.clock.load(Relaxed), Relaxed);
            chunk.was_read.store(true, Relaxed);
            pread(&chunk.file, &mut *buf, offset) == Ok(buf.len())
        })
    }

    pub fn last_use(&self, key: Key) -> Option<Use> {
        self.with(key, Chunk::last_use)
    }

    /// Keeps a file, unless that would have to wait. Gives the chunk that it closed to make room.
    pub fn keep(&self, key: Key, file: File) -> Option<Use> {
        self.sets.get_or_init(|| {
            let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8;
            let files = to_usize(allowed.min(MAX_OPEN_CHUNKS.into()));
            (0..(files / WAYS).max(1)).map(|_| Set::default()).collect()
        });
        let mut set = self.set(key)?.try_write()?;
        let same = set.iter().position(|way| way.as_ref().is_some_and(|it| it.is(key)));
        let way = same.or_else(|| set.iter().position(Option::is_none)).unwrap_or(WAYS - 1);
        set[..=way].rotate_right(1);
        let chunk = Chunk { key, file, used: 0.into(), was_read: false.into() };
        set[0].replace(chunk).map(|closed| closed.last_use())
    }

    pub fn close(&self, key: Key) {
        self.set(key).inspect(|set| close_in(set, |chunk| chunk.is(key), drop));
    }

    /// Closes all chunks of a blob, and gives them.
    pub fn close_blob(&self, blob: Digest) -> Vec<Use> {
        let mut closed = Vec::new();
        for set in self.sets.get().into_iter().flatten() {
            close_in(set, |chunk| chunk.is_of(blob), |last| closed.push(last));
        }
        closed
    }

    /// The blob of each chunk that has been read since the last call.
    pub fn take_read_blobs(&self) -> Vec<Digest> {
        let mut blobs = Vec::new();
        for set in self.sets.get().into_iter().flatten() {
            let set = set.read();
            let read = set.iter().flatten().filter(|chunk| chunk.was_read.swap(false, Relaxed));
            blobs.extend(read.map(|chunk| chunk.key.0));
        }
        blobs
    }

    fn with<T>(&self, key: Key, work: impl FnOnce(&Chunk) -> T) -> Option<T> {
        self.set(key)?.read().iter().flatten().find(|chunk| chunk.is(key)).map(work)
    }

    /// Neighbouring chunks get neighbouring sets, so those of one blob compete as late as can be.
    fn set(&self, (blob, number): Key) -> Option<&Set> {
        let sets = self.sets.get()?;
        Some(&sets[to_usize(blob.prefix().wrapping_add(number)) % sets.len()])
    }
}

/// It waits for the set's readers only if there is something to close.
fn close_in(set: &Set, is_due: impl Fn(&Chunk) -> bool, closed: impl FnMut(Use)) {
    if set.read().iter().flatten().any(&is_due) {
        let mut set = set.write();
        let due = set.iter_mut().filter_map(|way| way.take_if(|chunk| is_due(chunk)));
        due.map(|chunk| chunk.last_use()).for_each(closed);
    }
}
