//! The writable layer.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use uuid::Uuid;

use crate::crc::crc32c;
use crate::error::ensure_intact;
use crate::index::Extent;
use crate::lsmt::{self, Header, block_number};
use crate::runs::Runs;
use crate::source::read_file;
use crate::upper_log::Log;
use crate::{BLOCK, BLOCK_LEN, Result, is_zero_block, to_usize};

/// A layer that is being written, through a [`Volume`](crate::Volume).
///
/// Its data file is an LSMT stream that lacks only its tail. A block is appended when it is first
/// written and overwritten in place afterwards, and the places of zeroed blocks are used again,
/// so the file never outgrows the image. The index is logged beside it, in `<path>.log`.
pub struct Upper {
    path: PathBuf,
    header: Header,
    file: File,
    runs: Runs,
    log: Log,
    /// One checksum for each block of the data file, kept current so that sealing reads nothing.
    crcs: Vec<u32>,
    /// Places in the data file that can be used again.
    free: Vec<Range<u64>>,
    /// Places that the log on disk still points to, and which are free after the next flush.
    released: Vec<Range<u64>>,
}

impl Upper {
    /// Makes an empty upper for an image of `size` bytes.
    pub fn create(path: &Path, uuid: Uuid, size: u64) -> Result<Self> {
        let header = Header::new(uuid, size, false)?;
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        let runs = Runs::default();
        let log = file
            .write_all_at(&header.encode(), 0)
            .map_err(Into::into)
            .and_then(|()| Log::create(log_path(path), &runs))
            .inspect_err(|_| remove_files(path))?;
        Ok(Self::assemble(path, header, file, runs, log))
    }

    /// Opens an upper as it was at its last flush. This reads its data, to restore the checksums.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let mut block = [0; BLOCK_LEN];
        read_file(&file, 0, &mut block)?;
        let header = Header::decode_unsealed(&block)?;
        let (log, runs) = Log::open(log_path(path), header.size)?;
        let mut places: Vec<_> = runs.iter().filter_map(place).collect();
        places.sort_by_key(|place| place.start);

        let file_len = file.metadata()?.len();
        let mut upper = Self::assemble(path, header, file, runs, log);
        for place in places {
            let end = upper.data_end();
            ensure_intact!(
                end <= place.start && place.end <= file_len,
                "its index log points to {place:?}, which is used twice or missing"
            );
            upper.free.extend(Some(end..place.start).filter(|gap| !gap.is_empty()));
            upper.crcs.resize(block_number(place.end), 0);
            upper.reread_checksums(place)?;
        }
        Ok(upper)
    }

    /// Like [`Upper::open`], but `None` if none was ever finished at `path`.
    pub(crate) fn open_if_made(path: &Path) -> Result<Option<Self>> {
        if log_path(path).try_exists()? {
            return Self::open(path).map(Some);
        }
        remove_files(path);
        Ok(None)
    }

    fn assemble(path: &Path, header: Header, file: File, runs: Runs, log: Log) -> Self {
        let (crcs, free, released) = Default::default();
        Self { path: path.to_owned(), header, file, runs, log, crcs, free, released }
    }

    /// Where the data file was made or opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The identity that it was made with, and that the sealed layer keeps.
    pub fn uuid(&self) -> Uuid {
        self.header.uuid
    }

    /// Turns the data file into a sealed layer, where it is. No data is read or moved.
    /// It can be called again after a failure.
    pub fn seal(&self) -> Result<()> {
        let tail = self.header.tail(&self.crcs, self.runs.iter())?;
        self.file.write_all_at(&tail, self.data_end())?;
        // A write that failed half-way may have left the file longer.
        Ok(self.file.set_len(self.data_end() + tail.len() as u64)?)
    }

    /// Deletes the log, and the data file unless that has been moved away.
    pub(crate) fn remove(&self) {
        remove_files(&self.path);
    }

    /// The size of the blocks that it stores.
    pub(crate) fn stored_bytes(&self) -> u64 {
        let unused = self.free.iter().chain(&self.released).map(|place| place.end - place.start);
        (self.data_end() - BLOCK).saturating_sub(unused.sum())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.runs.len() == 0
    }

    /// The ranges that it covers.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs.iter().map(|extent| extent.start..extent.end())
    }

    /// The first part of `from..to` that it covers.
    pub(crate) fn first_within(&self, from: u64, to: u64) -> Option<Extent> {
        self.runs.within(from, to).next()
    }

    /// Fills `buf` with one of its extents, which is as long.
    pub(crate) fn read(&self, extent: &Extent, buf: &mut [u8]) -> Result<()> {
        if extent.is_zeroed() {
            buf.fill(0);
            return Ok(());
        }
        lsmt::read_aligned(extent.at, buf, |at, blocks| {
            read_file(&self.file, at, blocks)?;
            lsmt::verify_blocks(at, blocks, |number| Ok(self.crcs[number]))
        })
    }

    /// Writes whole blocks. After a failure, the range holds a mix of the old and the new.
    pub(crate) fn write(&mut self, mut offset: u64, mut data: &[u8]) -> Result<()> {
        while let Some(first) = data.get(..BLOCK_LEN) {
            let zero = is_zero_block(first);
            let alike = data.chunks(BLOCK_LEN).take_while(|block| is_zero_block(block) == zero);
            let (run, rest) = data.split_at(alike.count() * BLOCK_LEN);
            if zero {
                self.zero(offset, run.len() as u64);
            } else {
                self.store(offset, run)?;
            }
            (offset, data) = (offset + run.len() as u64, rest);
        }
        Ok(())
    }

    /// Zeroes whole blocks, and gives their space back to the host.
    pub(crate) fn zero(&mut self, offset: u64, len: u64) {
        for place in self.runs.within(offset, offset + len).filter_map(place) {
            // Without hole punching, the space is still used again by later writes.
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, punch, place.start, place.end - place.start);
            self.released.push(place);
        }
        self.record(Extent::zeroed(offset, len));
    }

    /// Writes out the index log, so that [`Upper::open`] finds all that was written.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.log.flush(&self.runs)?;
        self.free.append(&mut self.released);
        Ok(())
    }

    fn store(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let end = offset + data.len() as u64;
        let part = |from: u64, to: u64| &data[to_usize(from - offset)..to_usize(to - offset)];
        let held: Vec<_> = self.runs.within(offset, end).filter(|run| !run.is_zeroed()).collect();
        let mut done = offset;
        for extent in held {
            self.allocate(done, part(done, extent.start))?;
            done = extent.end();
            if let Err(error) = self.put(extent.at, part(extent.start, done)) {
                // Some blocks may have changed. The write's own error is the one to report.
                let _ = self.reread_checksums(extent.at..extent.at + extent.len);
                return Err(error);
            }
        }
        self.allocate(done, part(done, end))
    }

    /// Stores blocks that have no place yet. The index changes only once they are written.
    fn allocate(&mut self, mut offset: u64, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            if self.free.is_empty() && !self.released.is_empty() {
                self.flush()?;
            }
            let room = self.free.last().cloned().unwrap_or(self.data_end()..u64::MAX);
            let len = (room.end - room.start).min(data.len() as u64);
            let (now, later) = data.split_at(to_usize(len));
            self.put(room.start, now)?;
            if self.free.pop().is_some() && room.start + len < room.end {
                self.free.push(room.start + len..room.end);
            }
            self.record(Extent::data(offset, len, room.start));
            (offset, data) = (offset + len, later);
        }
        Ok(())
    }

    fn put(&mut self, at: u64, blocks: &[u8]) -> Result<()> {
        self.file.write_all_at(blocks, at)?;
        let first = block_number(at);
        self.crcs.resize(self.crcs.len().max(first + blocks.len() / BLOCK_LEN), 0);
        for (crc, block) in self.crcs[first..].iter_mut().zip(blocks.chunks(BLOCK_LEN)) {
            *crc = crc32c(block);
        }
        Ok(())
    }

    fn reread_checksums(&mut self, place: Range<u64>) -> Result<()> {
        let mut block = [0; BLOCK_LEN];
        for at in place.step_by(BLOCK_LEN) {
            read_file(&self.file, at, &mut block)?;
            self.crcs[block_number(at)] = crc32c(&block);
        }
        Ok(())
    }

    fn record(&mut self, extent: Extent) {
        self.runs.set(extent);
        self.log.push(extent);
    }

    fn data_end(&self) -> u64 {
        BLOCK + self.crcs.len() as u64 * BLOCK
    }
}

/// The part of the data file that an extent takes.
fn place(extent: Extent) -> Option<Range<u64>> {
    (!extent.is_zeroed()).then(|| extent.at..extent.at + extent.len)
}

fn log_path(path: &Path) -> PathBuf {
    path.with_added_extension("log")
}

pub(crate) fn remove_files(path: &Path) {
    // Either may be gone already, and a leftover only takes space.
    let _ = fs::remove_file(path);
    let _ = fs::remove_file(log_path(path));
}
