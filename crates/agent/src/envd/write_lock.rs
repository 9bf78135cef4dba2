//! Has uploads to one file take turns, under whichever names they reach it.
//!
//! The kernel's own file locks would not do: a user's program may hold one on the file.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Condvar, Mutex, PoisonError};

/// A device and an inode.
type FileId = (u64, u64);

#[derive(Default)]
pub struct WriteLocks {
    held: Mutex<BTreeSet<FileId>>,
    released: Condvar,
}

pub struct WriteLock<'a>(&'a WriteLocks, FileId);

impl WriteLocks {
    /// Blocks until no other upload writes `file`.
    pub fn lock(&self, file: &File) -> io::Result<WriteLock<'_>> {
        let id = file.metadata().map(|found| (found.dev(), found.ino()))?;
        let held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.released.wait_while(held, |held| !held.insert(id)));
        Ok(WriteLock(self, id))
    }
}

impl Drop for WriteLock<'_> {
    fn drop(&mut self) {
        let Self(locks, id) = self;
        locks.held.lock().unwrap_or_else(PoisonError::into_inner).remove(id);
        locks.released.notify_all();
    }
}
