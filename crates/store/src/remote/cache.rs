//! The bounded cache of fetched chunks, which evicts the least recently used.
//!
//! On disk a chunk is the file `v1/<first two digits>/<digest>-<number>`, holding the blob's bytes
//! as they came. Nothing is synced: a file that a crash has damaged fails the layer's own checksums
//! and is fetched again, and one that is missing is a miss.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use bytes::Bytes;
use ortet_overlaybd::{BLOCK, to_usize};
use parking_lot::{Mutex, MutexGuard};

use super::open_chunks::{Key, OpenChunks, Use};
use crate::Digest;
use crate::room::cache_allowance;

const MEMORY_BYTES: u64 = 32 << 20;

/// A full disk leaves the cache this much, or each small read would fetch a whole chunk again.
const LEAST_ROOM: u64 = 8 << 20;

pub(crate) struct Cache {
    /// Without one, chunks are kept in memory.
    dir: Option<PathBuf>,
    capacity: AtomicU64,
    /// What the disk has room for.
    room: AtomicU64,
    /// Read from the folder at the first use.
    index: Mutex<Option<Index>>,
    /// The index hears of reads of these only when it is about to evict or close one.
    open: OpenChunks,
}

#[derive(Default)]
struct Index {
    entries: BTreeMap<Key, Entry>,
    by_use: BTreeSet<(u64, Key)>,
    /// How many chunks each blob has here, and its last use in seconds since 1970.
    blobs: BTreeMap<Digest, (u64, u64)>,
    clock: u64,
    /// This counts chunks that are still being written, too.
    bytes: u64,
}

struct Entry {
    used: u64,
    bytes: u64,
    content: Option<Bytes>,
}

impl Index {
    fn insert(&mut self, key: Key, bytes: u64, content: Option<Bytes>) {
        self.remove(key);
        self.clock += 1;
        self.bytes += bytes;
        self.by_use.insert((self.clock, key));
        let blob = self.blobs.entry(key.0).or_default();
        *blob = (blob.0 + 1, crate::repository::now());
        self.entries.insert(key, Entry { used: self.clock, bytes, content });
    }

    /// Takes note of a use, and gives whether it was later than the one that was known.
    fn note(&mut self, (key, used): Use) -> bool {
        let Some(entry) = self.entries.get_mut(&key).filter(|it| it.used < used) else {
            return false;
        };
        self.by_use.remove(&(std::mem::replace(&mut entry.used, used), key));
        self.by_use.insert((used, key))
    }

    fn note_blob(&mut self, blob: Digest) {
        self.blobs.entry(blob).and_modify(|(_, used)| *used = crate::repository::now());
    }

    fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.by_use.remove(&(entry.used, key));
        self.bytes -= entry.bytes;
        match self.blobs.get_mut(&key.0) {
            Some((chunks @ 2.., _)) => *chunks -= 1,
            _ => drop(self.blobs.remove(&key.0)),
        }
        Some(entry)
    }
}

impl Cache {
    pub fn in_memory() -> Self {
        Self::new(None, MEMORY_BYTES)
    }

    pub fn in_folder(dir: &Path) -> Self {
        Self::new(Some(dir.join("v1")), u64::MAX)
    }

    fn new(dir: Option<PathBuf>, capacity: u64) -> Self {
        let (index, open) = Default::default();
        Self { dir, capacity: capacity.into(), room: u64::MAX.into(), index, open }
    }

    pub fn fit(&self, spare_bytes: i64) {
        let mut index = self.index();
        let share = self.dir.as_ref().map_or(u64::MAX, |dir| cache_allowance(dir, index.bytes));
        let room = index.bytes.saturating_add_signed(spare_bytes).min(share);
        self.room.store(room.max(LEAST_ROOM), Relaxed);
        self.make_room(&mut index, 0);
    }

    pub fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed).min(self.room.load(Relaxed))
    }

    pub fn bytes(&self) -> u64 {
        self.index().bytes
    }

    /// The prefix and the last use of each blob that has a chunk here.
    pub fn blobs(&self) -> Vec<(u64, u64)> {
        let (read, mut index) = (self.open.take_read_blobs(), self.index());
        read.into_iter().for_each(|blob| index.note_blob(blob));
        index.blobs.iter().map(|(digest, &(_, used))| (digest.prefix(), used)).collect()
    }

    /// Bounds a cache on disk, and shrinks it if need be.
    pub fn set_capacity(&self, bytes: u64) {
        if self.dir.is_some() {
            self.capacity.store(bytes, Relaxed);
            self.make_room(&mut self.index(), 0);
        }
    }

    pub(super) fn contains(&self, key: Key) -> bool {
        self.index().entries.contains_key(&key)
    }

    /// Fills `buf` from `offset` in a chunk, and gives whether the chunk was there.
    pub(super) fn read(&self, key: Key, offset: u64, buf: &mut [u8]) -> bool {
        match self.open.read(key, offset, buf) {
            Some(true) => return true,
            Some(false) => self.open.close(key),
            None => {}
        }
        let mut index = self.index();
        let Some(Entry { bytes, content, .. }) = index.remove(key) else { return false };
        let used = self.insert(&mut index, key, bytes, content.clone());
        drop(index);
        if let Some(content) = content {
            let part = content.get(to_usize(offset)..to_usize(offset) + buf.len());
            return part.map(|part| buf.copy_from_slice(part)).is_some();
        }
        let file = self.path(key).and_then(|path| File::open(path).ok());
        let file = file.filter(|file| file.read_exact_at(buf, offset).is_ok());
        let mut index = self.index();
        let Some(file) = file else {
            self.evict(&mut index, key);
            return false;
        };
        // Otherwise the file may have been evicted meanwhile.
        if index.entries.get(&key).is_some_and(|entry| entry.used == used)
            && let Some(closed) = self.open.keep(key, file)
        {
            index.note(closed);
        }
        true
    }

    /// Closes the files of a blob that is no longer read.
    pub(super) fn close(&self, blob: Digest) {
        for closed in self.open.close_blob(blob) {
            let mut index = self.index();
            if index.note(closed) {
                index.note_blob(blob);
            }
        }
    }

    /// Gives the clock.
    fn insert(&self, index: &mut Index, key: Key, bytes: u64, content: Option<Bytes>) -> u64 {
        index.insert(key, bytes, content);
        // A read that follows is later than this.
        index.clock += 1;
        self.open.clock.store(index.clock, Relaxed);
        index.clock - 1
    }

    /// Keeps a chunk if it can. A full disk costs a later fetch, and nothing else.
    pub(super) fn put(&self, key: Key, content: &[u8]) {
        let bytes = (content.len() as u64).next_multiple_of(BLOCK);
        let mut index = self.index();
        if !self.make_room(&mut index, bytes) {
            return;
        }
        let Some(path) = self.path(key) else {
            self.insert(&mut index, key, bytes, Some(Bytes::copy_from_slice(content)));
            return;
        };
        index.bytes += bytes;
        drop(index);
        let written = write(&path, content);
        let mut index = self.index();
        index.bytes -= bytes;
        match written {
            Ok(()) => _ = self.insert(&mut index, key, bytes, None),
            Err(error) => {
                tracing::debug!("cannot cache {}: {error}", path.display());
                self.evict(&mut index, key);
            }
        }
    }

    /// This takes time by the chunks that are here, since a blob's size is only its registry's word.
    pub(super) fn forget(&self, blob: Digest, chunks: Range<u64>) {
        let mut index = self.index();
        let held = index.entries.range((blob, chunks.start)..(blob, chunks.end.max(chunks.start)));
        for key in held.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.evict(&mut index, key);
        }
    }

    fn make_room(&self, index: &mut Index, bytes: u64) -> bool {
        while index.bytes + bytes > self.capacity() {
            let Some(&(_, coldest)) = index.by_use.first() else { return false };
            if !self.open.last_use(coldest).is_some_and(|last| index.note(last)) {
                self.evict(index, coldest);
            }
        }
        true
    }

    /// The file goes under the lock, so that the folder is never larger than the index says.
    fn evict(&self, index: &mut Index, key: Key) {
        index.remove(key);
        self.open.close(key);
        self.path(key).inspect(|path| drop(fs::remove_file(path)));
    }

    pub(super) fn path(&self, (digest, number): Key) -> Option<PathBuf> {
        Some(self.dir.as_ref()?.join(format!("{:02x}/{digest}-{number}", digest.0[0])))
    }

    fn index(&self) -> parking_lot::MappedMutexGuard<'_, Index> {
        MutexGuard::map(self.index.lock(), |index| {
            index.get_or_insert_with(|| self.dir.as_deref().map(scan).unwrap_or_default())
        })
    }
}

fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let create = || File::create(path);
    let mut file = create().or_else(|_| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        create()
    })?;
    file.write_all(content)
}

fn scan(dir: &Path) -> Index {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let chunk = |file: fs::DirEntry| {
        let (name, metadata) = (file.file_name(), file.metadata().ok()?);
        let (digest, number) = name.to_str()?.split_once('-')?;
        let used = metadata.accessed().unwrap_or(SystemTime::UNIX_EPOCH);
        Some((used, (digest.parse().ok()?, number.parse().ok()?), metadata.len()))
    };
    let mut found: Vec<_> =
        entries(dir).flat_map(|folder| entries(&folder.path())).filter_map(chunk).collect();
    found.sort_unstable();
    let mut index = Index::default();
    for (_, key, len) in found {
        index.insert(key, len.next_multiple_of(BLOCK), None);
    }
    index
}
