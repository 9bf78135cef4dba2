//! Keeps guests' writes out of the reserve of the host's disk.
//!
//! A write that finds no room is not failed. It is left unanswered, as a slow disk would leave it,
//! and is tried again until there is room. Disks that hold the most stop first: they stop at the
//! reserve, while one that has written little may use half of it.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};

use crate::Urgency;

/// The kernel has no event for space becoming free.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// How long one request to hurry lasts. It expires so that a server that dies cannot leave the
/// reserve open to writes.
const HURRY_TIME: Duration = Duration::from_secs(1);

/// Gives whether it is done.
type Attempt = Box<dyn FnMut() -> bool + Send>;

pub(crate) struct SpaceGate {
    /// A folder on the filesystem that takes the writes.
    folder: File,
    reserve_bytes: AtomicU64,
    hurried: Mutex<HashMap<String, (Instant, Urgency)>>,
    waiting: Mutex<Vec<Attempt>>,
    queued: Condvar,
}

impl SpaceGate {
    /// Starts the one thread that retries all waiting writes, so that they hold no other.
    pub fn start(folder: File) -> io::Result<Arc<Self>> {
        let (reserve_bytes, hurried, waiting, queued) = Default::default();
        let room = Arc::new(Self { folder, reserve_bytes, hurried, waiting, queued });
        let retrier = room.clone();
        thread::Builder::new().name("room".into()).spawn(move || retrier.retry_for_ever())?;
        Ok(room)
    }

    pub fn set_reserve(&self, bytes: u64) {
        self.reserve_bytes.store(bytes, Relaxed);
    }

    /// Whether a disk may write now. `held_bytes` gives what it has written and not yet sealed.
    pub fn admits(&self, held_bytes: impl FnOnce() -> u64) -> bool {
        let Ok(usage) = rustix::fs::fstatvfs(&self.folder) else { return true };
        let (free, reserve) = (usage.f_bavail * usage.f_frsize, self.reserve_bytes.load(Relaxed));
        free >= reserve || free >= reserve / 2 + held_bytes()
    }

    /// What a cache may still take. It stops at twice the reserve, and so gives way before any write waits.
    pub fn spare_bytes(&self) -> i64 {
        let Ok(usage) = rustix::fs::fstatvfs(&self.folder) else { return 0 };
        let kept = self.reserve_bytes.load(Relaxed).saturating_mul(2);
        (usage.f_bavail * usage.f_frsize).checked_signed_diff(kept).unwrap_or(i64::MIN)
    }

    pub fn hurry(&self, holder: String, urgency: Urgency) {
        let mut hurried = self.hurried.lock();
        hurried.retain(|_, (since, _)| since.elapsed() < HURRY_TIME);
        hurried.insert(holder, (Instant::now(), urgency));
    }

    pub fn urgency(&self, holder: &str) -> Option<Urgency> {
        let (since, urgency) = *self.hurried.lock().get(holder)?;
        (since.elapsed() < HURRY_TIME).then_some(urgency)
    }

    /// Repeats `attempt` until it gives true.
    pub fn retry(&self, attempt: impl FnMut() -> bool + Send + 'static) {
        self.waiting.lock().push(Box::new(attempt));
        self.queued.notify_one();
    }

    fn retry_for_ever(&self) {
        // Over ublk, the host's writeback waits for this thread.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        let mut attempts = Vec::new();
        loop {
            let mut waiting = self.waiting.lock();
            self.queued.wait_while(&mut waiting, |new| new.is_empty() && attempts.is_empty());
            attempts.append(&mut waiting);
            drop(waiting);
            attempts.retain_mut(|attempt| !attempt());
            if !attempts.is_empty() {
                thread::sleep(RETRY_INTERVAL);
            }
        }
    }
}
