//! Makes a restored container continue its pids from the last pid of the original.
//!
//! CRIU leaves the count at the last pid that it restored. Pids that clients still hold, of
//! commands that have ended, would then soon be given to others.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const LAST_PID: &str = "/proc/sys/kernel/ns_last_pid";

#[derive(Default)]
pub struct Pids(AtomicU32);

fn last_pid() -> Option<u32> {
    fs::read_to_string(LAST_PID).ok()?.trim().parse().ok()
}

impl Pids {
    pub fn note(&self) {
        self.0.fetch_max(last_pid().unwrap_or(0), Relaxed);
    }

    /// The container also works without this, so a failure is ignored.
    pub fn continue_numbering(&self) {
        let noted = self.0.load(Relaxed);
        if last_pid().is_some_and(|last| last < noted) {
            let _ = fs::write(LAST_PID, noted.to_string());
        }
    }
}
