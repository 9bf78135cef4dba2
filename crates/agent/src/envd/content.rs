//! Gives a file new content, or leaves it as it was.
//!
//! The file is written in place, so that its links, mode and open descriptors carry on. What it
//! holds is therefore touched only once all of the new content has arrived, and is known to fit.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Cursor, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::write_lock::{WriteLock, WriteLocks};
use crate::web::CHUNK_BYTES;

/// Larger content is buffered in an unnamed temporary file.
const MAX_BYTES_IN_MEMORY: u64 = 1 << 20;

/// A file that no other upload is writing.
pub struct Target<'a> {
    pub file: File,
    path: &'a Path,
    is_new: bool,
    _turn: WriteLock<'a>,
}

impl<'a> Target<'a> {
    /// Opens or creates the file, and waits for its turn.
    pub fn open(path: &'a Path, locks: &'a WriteLocks) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        // Should it turn into a FIFO just now, opening must not wait for a reader.
        options.write(true).mode(0o644).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        loop {
            let (file, is_new) = match options.clone().create_new(true).open(path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    (options.clone().create(true).truncate(false).open(path)?, false)
                }
                created => (created?, true),
            };
            let turn = locks.lock(&file)?;
            // The upload before this one may have failed, and removed the file that it had made.
            if file.metadata()?.nlink() > 0 || path.exists() {
                return Ok(Self { file, path, is_new, _turn: turn });
            }
        }
    }

    /// `prepare` runs just before the first write.
    pub fn replace(
        &self,
        content: &mut dyn Read,
        prepare: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let old_length = self.file.metadata()?.len();
        if old_length == 0 {
            let written = prepare().and_then(|()| copy(content, &self.file));
            return written.map(drop).inspect_err(|_| self.undo());
        }
        let (mut staged, length) = self.stage(content)?;
        if length > 0 {
            match fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, length) {
                // The file is written without reserving space only if the filesystem does not
                // support reserving.
                Ok(()) | Err(Errno::OPNOTSUPP) => {}
                Err(error) => {
                    // This frees whatever space was reserved.
                    self.file.set_len(old_length)?;
                    return Err(error.into());
                }
            }
        }
        prepare()?;
        copy(&mut staged, &self.file)?;
        if length < old_length { self.file.set_len(length) } else { Ok(()) }
    }

    /// Reads `content` to its end, and gives it back with its length.
    fn stage(&self, content: &mut dyn Read) -> io::Result<(Box<dyn Read>, u64)> {
        let mut head = Vec::new();
        let length = content.take(MAX_BYTES_IN_MEMORY).read_to_end(&mut head)? as u64;
        if length < MAX_BYTES_IN_MEMORY {
            return Ok((Box::new(Cursor::new(head)), length));
        }
        // The temporary file is not put in the target's folder, because watchers of that folder
        // would see it.
        let mut spool = crate::spool::file()?;
        let length = copy(&mut Cursor::new(head).chain(content), &spool)?;
        spool.rewind()?;
        Ok((Box::new(spool), length))
    }

    /// The upload's own error is the one to report.
    fn undo(&self) {
        let _ = if self.is_new { fs::remove_file(self.path) } else { self.file.set_len(0) };
    }
}

fn copy(content: &mut dyn Read, file: &File) -> io::Result<u64> {
    let mut writer = BufWriter::with_capacity(CHUNK_BYTES, file);
    let length = io::copy(content, &mut writer)?;
    writer.flush().map(|()| length)
}
