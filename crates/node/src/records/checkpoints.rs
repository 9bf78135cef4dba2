//! Copies SQLite's log into the database file, on a connection of its own.
//!
//! A checkpoint flushes both files to disk. SQLite would do that in whichever write fills the log,
//! and every other request would wait behind that write.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rusqlite::Connection;

use super::database::{Database, set_aside};

/// A checkpoint begins after this many pages. They fit in the disk space set aside for the log.
const DUE_PAGES: usize = 500;

/// SQLite starts its log again only if no write has come since the last checkpoint began. A log of
/// this length has found no such moment, so writes wait while its last few pages are copied.
const LONGEST_LOG_PAGES: i64 = 16_384;

pub(super) struct Checkpoints {
    connection: Mutex<Connection>,
    /// About how many pages were written since the last checkpoint began.
    pages: AtomicUsize,
}

impl Checkpoints {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection: Mutex::new(connection), pages: AtomicUsize::new(0) }
    }

    /// Counts written pages. Gives true to the one caller that should now start a checkpoint.
    pub(super) fn count(&self, pages: usize) -> bool {
        let before = self.pages.fetch_add(pages, Relaxed);
        before < DUE_PAGES && before + pages >= DUE_PAGES
    }

    /// Looks to others like a checkpoint that takes long.
    #[cfg(test)]
    pub(super) fn hold(&self) -> impl Drop {
        self.connection.lock()
    }
}

impl Database {
    /// Takes a checkpoint while writes go on. This blocks.
    pub(super) fn checkpoint(&self) {
        let own = self.checkpoints.connection.lock();
        self.checkpoints.pages.store(0, Relaxed);
        if self.copy_log(&own) > LONGEST_LOG_PAGES {
            let _no_writes = self.connection.lock();
            self.copy_log(&own);
        }
    }

    /// Takes a checkpoint of the whole log, while writes wait.
    pub(super) fn checkpoint_alone(&self) {
        let own = self.checkpoints.connection.lock();
        let _no_writes = self.connection.lock();
        self.copy_log(&own);
    }

    /// Gives the length of the log in pages.
    fn copy_log(&self, own: &Connection) -> i64 {
        let pages = own.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.get(1));
        // A checkpoint truncates the file, which frees what was set aside.
        set_aside(&self.file);
        pages.inspect_err(|error| tracing::warn!(%error, "a checkpoint failed")).unwrap_or(0)
    }
}
