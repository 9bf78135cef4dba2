//! Making a layer of a guest's memory, as fast as the disk takes it.
//!
//! Pages move in batches. A thread reads a batch into a buffer that it uses again and again, so the
//! batch is still in the CPU's cache when it is checksummed and written.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use ortet_overlaybd::{BLOCK, PageWriter, to_usize};
use parking_lot::Mutex;

use crate::new_layer::Draft;
use crate::parallel::try_map;
use crate::{Error, Layer, Layers, Result};

/// Less than this is written by the calling thread alone, and left to the final sync.
const PARALLEL_FROM: u64 = 16 << 20;
/// A layer from this size on may bypass the page cache. A restore reads much of a smaller one.
const DIRECT_FROM: u64 = 256 << 20;
const THREADS: usize = 4;
const SMALL_BATCH: u64 = 256 << 10;
const LARGE_BATCH: u64 = 2 << 20;

/// What happens to a layer once it is written. That decides how it is best written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextUse {
    /// It is read, and may never be synced. It only goes to the page cache.
    Read,
    /// It is read in full, and synced. The disk starts on each batch at once.
    ReadAndSync,
    /// It is synced. A large one goes straight to the disk, which saves a copy and as much memory.
    Sync,
}

/// A layer that is being written, in whole 4 KiB pages. Dropping it removes it.
pub struct PageLayer {
    writer: PageWriter,
    file: File,
    path: PathBuf,
    next_use: NextUse,
    is_empty: bool,
    draft: Draft,
}

/// Memory that is aligned for direct I/O.
struct Buffer(Vec<u8>);

impl Layers {
    /// Starts a layer of a memory image of `size` bytes.
    pub fn create_for_pages(&self, size: u64, next_use: NextUse) -> Result<PageLayer> {
        let (draft, out) = self.draft()?;
        let (id, file) = (draft.layer.id(), out.into_parts().0);
        let writer = PageWriter::new(&file, id.0, size).map_err(Error::layer(id))?;
        Ok(PageLayer {
            writer,
            file,
            path: id.path_in(self.dir()),
            next_use,
            is_empty: true,
            draft,
        })
    }
}

impl PageLayer {
    /// Adds disjoint `ranges`, over what it holds of them. `read` fills a buffer from an offset
    /// of the image, and may be called from several threads. After an error, drop the layer.
    pub fn add(
        &mut self,
        ranges: &[Range<u64>],
        read: &(dyn Fn(u64, &mut [u8]) -> io::Result<()> + Sync),
    ) -> Result<()> {
        let bytes = total(ranges);
        let is_large = bytes >= PARALLEL_FROM;
        let (threads, batch_bytes) =
            if is_large { (THREADS, LARGE_BATCH) } else { (1, SMALL_BATCH.min(bytes)) };
        // Later calls overwrite single pages, and would wait for the disk for each.
        let is_first = std::mem::take(&mut self.is_empty);
        let bypass = is_first && self.next_use == NextUse::Sync && bytes >= DIRECT_FROM;
        let direct = bypass.then(|| self.open_direct().ok()).flatten();
        let write_behind = is_large && direct.is_none() && self.next_use != NextUse::Read;

        let buffers = Mutex::new(Vec::new());
        let store = |batch: &Vec<Range<u64>>| -> ortet_overlaybd::Result<()> {
            let spare = buffers.lock().pop();
            let mut buffer = spare.unwrap_or_else(|| Buffer::new(batch_bytes));
            let (data, mut filled) = (buffer.first(total(batch)), 0);
            for range in batch {
                let len = to_usize(range.end - range.start);
                read(range.start, &mut data[filled..][..len])?;
                filled += len;
            }
            let appended = self.writer.write(direct.as_ref().unwrap_or(&self.file), batch, data)?;
            buffers.lock().push(buffer);
            if write_behind && !appended.is_empty() {
                start_writeback(&self.file, appended);
            }
            Ok(())
        };
        let stored = try_map(&batches(ranges, batch_bytes), threads, store);
        stored.map(drop).map_err(Error::layer(self.draft.layer.id()))
    }

    /// Seals the layer. It is not durable until [`Layers::sync`].
    pub fn finish(self) -> Result<Layer> {
        self.writer.finish(&self.file).map_err(Error::layer(self.draft.layer.id()))?;
        self.draft.finish(&self.file)
    }

    /// Fails on a filesystem that has no direct I/O, or none in blocks of 4 KiB.
    fn open_direct(&self) -> io::Result<File> {
        let mut options = File::options();
        let file = options.read(true).write(true).custom_flags(libc::O_DIRECT).open(&self.path)?;
        file.read_exact_at(Buffer::new(BLOCK).first(BLOCK), 0)?;
        Ok(file)
    }
}

impl Buffer {
    fn new(bytes: u64) -> Self {
        Self(vec![0; to_usize(bytes + BLOCK)])
    }

    fn first(&mut self, bytes: u64) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(to_usize(BLOCK));
        &mut self.0[start..][..to_usize(bytes)]
    }
}

fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// Cuts `ranges` into groups of `bytes` each. The last may have less.
fn batches(ranges: &[Range<u64>], bytes: u64) -> Vec<Vec<Range<u64>>> {
    let (mut all, mut batch, mut room) = (Vec::new(), Vec::new(), bytes);
    for range in ranges {
        let mut start = range.start;
        while start < range.end {
            let end = range.end.min(start + room);
            batch.push(start..end);
            (start, room) = (end, room - (end - start));
            if room == 0 {
                all.push(std::mem::take(&mut batch));
                room = bytes;
            }
        }
    }
    all.extend((!batch.is_empty()).then_some(batch));
    all
}

/// This is only a hint. The sync reports any failure of the writes that it starts.
fn start_writeback(file: &File, part: Range<u64>) {
    let (offset, len) = (part.start.cast_signed(), (part.end - part.start).cast_signed());
    // SAFETY: the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset, len, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = to_usize(BLOCK);

    /// Each page starts with its offset and the round. A seventh of them are zeros.
    fn fill(round: u64, offset: u64, pages: &mut [u8]) -> io::Result<()> {
        for (offset, page) in (offset..).step_by(PAGE).zip(pages.chunks_mut(PAGE)) {
            let is_zeros = (offset / BLOCK + round).is_multiple_of(7);
            page.copy_from_slice(&[0; PAGE]);
            page[..8].copy_from_slice(&if is_zeros { 0 } else { offset + round }.to_le_bytes());
        }
        Ok(())
    }

    #[test]
    fn pages_read_back_as_last_added_in_each_way_of_writing() {
        let dir = tempfile::tempdir().unwrap();
        let layers = Layers::open(dir.path()).unwrap();
        for (size, next_use) in [
            (1 << 20, NextUse::Sync),
            (2 * PARALLEL_FROM, NextUse::Read),
            (2 * PARALLEL_FROM, NextUse::ReadAndSync),
            (DIRECT_FROM + 3 * BLOCK, NextUse::Sync),
        ] {
            let mut layer = layers.create_for_pages(size, next_use).unwrap();
            layer.add(&[0..BLOCK, 2 * BLOCK..size], &|at, to| fill(1, at, to)).unwrap();
            let again = [BLOCK..20 * BLOCK, size - 9 * BLOCK..size];
            layer.add(&again, &|at, to| fill(2, at, to)).unwrap();
            layer.add(&[], &|_, _| unreachable!()).unwrap();

            let layer = layer.finish().unwrap();
            assert!(layer.stored_bytes() < size, "its zeros were stored");
            let image = layers.images().open(&[layer.id()]).unwrap();
            let (mut found, mut expected) = ([0; PAGE], [0; PAGE]);
            for offset in (0..size).step_by(PAGE) {
                let round = if again.iter().any(|range| range.contains(&offset)) { 2 } else { 1 };
                fill(round, offset, &mut expected).unwrap();
                image.read(offset, &mut found).unwrap();
                assert!(found == expected, "at {offset} of {size}, for {next_use:?}");
            }
        }
    }

    #[test]
    fn a_failed_read_fails_the_layer_and_leaves_no_file() {
        let dir = tempfile::tempdir().unwrap();
        let layers = Layers::open(dir.path()).unwrap();
        let mut layer = layers.create_for_pages(PARALLEL_FROM, NextUse::Sync).unwrap();
        let read = |at, to: &mut [u8]| match at == LARGE_BATCH {
            true => Err(io::Error::other("it has ended")),
            false => fill(1, at, to),
        };
        let error = layer.add(&[0..LARGE_BATCH, LARGE_BATCH..PARALLEL_FROM], &read).unwrap_err();
        assert!(error.to_string().contains("it has ended"), "{error}");
        drop(layer);
        assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
