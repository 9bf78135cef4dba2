//! Where a layer's bytes come from.

use std::fs::File;
use std::io::{ErrorKind, IoSliceMut};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Advice, fadvise};
use rustix::io::{pread, preadv};

use crate::error::{ensure_intact, fits};
use crate::{Error, Result, to_usize};

/// Immutable bytes that many threads can read at any offset.
pub trait ReadAt: Send + Sync {
    /// The number of bytes.
    fn size(&self) -> u64;

    /// Fills all of `buf` from `offset`. A range that goes past the end is an error.
    fn read_at(&self, offset: u64, buf: &mut [u8]) -> Result<()>;

    /// Fills all of `bufs`, one after the other, from `offset`.
    fn read_vectored_at(&self, offset: u64, bufs: &mut [IoSliceMut]) -> Result<()> {
        read_each(self, offset, bufs)
    }

    /// A hint that the range is now held elsewhere, and need not stay in the page cache.
    fn uncache(&self, _offset: u64, _len: u64) {}

    /// Whether a read may have to wait for a network.
    fn is_remote(&self) -> bool {
        false
    }

    /// A hint that these ranges will be read soon. It returns when they are at hand.
    fn prefetch(&self, _ranges: &[Range<u64>]) {}

    /// Says that the range failed a check, and gives whether reading it again may help.
    fn distrust(&self, _range: Range<u64>) -> bool {
        false
    }

    /// Reads `len` bytes into a new buffer.
    fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        check_inside(offset, len, self.size())?;
        let mut bytes = vec![0; to_usize(len)];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }
}

pub(crate) fn check_inside(offset: u64, len: u64, size: u64) -> Result<()> {
    ensure_intact!(fits(offset, len, size), "{len} bytes at {offset} lie outside its {size} bytes");
    Ok(())
}

fn read_each(source: &(impl ReadAt + ?Sized), mut at: u64, bufs: &mut [IoSliceMut]) -> Result<()> {
    for buf in bufs {
        source.read_at(at, buf)?;
        at += buf.len() as u64;
    }
    Ok(())
}

pub(crate) fn read_file(file: &File, offset: u64, buf: &mut [u8]) -> Result<()> {
    // The bare system call is cheaper than the C library's, and nearly always does it all.
    if pread(file, &mut *buf, offset) == Ok(buf.len()) {
        return Ok(());
    }
    file.read_exact_at(buf, offset).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => {
            Error::Corrupt(format!("its file ends within {} bytes of offset {offset}", buf.len()))
        }
        _ => error.into(),
    })
}

/// A local file.
#[derive(Debug)]
pub struct FileSource {
    file: File,
    size: u64,
}

impl FileSource {
    /// Opens the file for reading.
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(File::open(path)?)
    }

    /// Reads a file that is open already.
    pub fn new(file: File) -> Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file })
    }
}

impl ReadAt for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        read_file(&self.file, offset, buf)
    }

    fn read_vectored_at(&self, offset: u64, bufs: &mut [IoSliceMut]) -> Result<()> {
        let len = bufs.iter().map(|buf| buf.len()).sum();
        // After a short read or an error, the slow way finishes the work or names the cause.
        if preadv(&self.file, bufs, offset) == Ok(len) {
            Ok(())
        } else {
            read_each(self, offset, bufs)
        }
    }

    fn uncache(&self, offset: u64, len: u64) {
        if let Some(len) = NonZeroU64::new(len) {
            // If the kernel declines, the pages merely stay cached.
            let _ = fadvise(&self.file, offset, Some(len), Advice::DontNeed);
        }
    }
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        check_inside(offset, buf.len() as u64, self.size())?;
        buf.copy_from_slice(&self[to_usize(offset)..][..buf.len()]);
        Ok(())
    }
}
