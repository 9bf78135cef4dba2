//! A volume as FUSE and ublk serve it. It reports failed I/O and writes that wait for room.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ortet_overlaybd::{Error, Result, Volume};
use ortet_store::Trace;
use parking_lot::Mutex;

use crate::room::SpaceGate;
use crate::troubles::TroubleFeed;
use crate::{Trouble, Urgency};

/// The least time between two reports for one disk. One failure tends to come with thousands like
/// it.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Drive {
    pub volume: Volume,
    /// Whether a read may have to wait for a network.
    pub is_remote: bool,
    readers: Readers,
    room: Arc<SpaceGate>,
    /// Writes that wait for room.
    writers: AtomicUsize,
    closing: AtomicBool,
    trace: Option<Arc<Trace>>,
    holder: String,
    troubles: Arc<TroubleFeed>,
    /// When a failure was last reported, and when a wait was.
    reported: Mutex<[Option<Instant>; 2]>,
}

/// Counts the reads that are under way.
#[derive(Default)]
pub(crate) struct Readers(AtomicUsize);

impl Readers {
    pub fn during<T>(&self, read: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Relaxed);
        let outcome = read();
        self.0.fetch_sub(1, Relaxed);
        outcome
    }

    pub fn any(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl Drive {
    pub fn new(
        volume: Volume,
        trace: Option<Arc<Trace>>,
        holder: &str,
        troubles: Arc<TroubleFeed>,
        room: Arc<SpaceGate>,
    ) -> Self {
        let (is_remote, holder) = (volume.base().is_remote(), holder.into());
        let (readers, writers, closing, reported) = Default::default();
        Self {
            volume,
            is_remote,
            readers,
            room,
            writers,
            closing,
            trace,
            holder,
            troubles,
            reported,
        }
    }

    /// Whether a read may be waiting for a network, or a write for room.
    pub fn is_waiting(&self) -> bool {
        self.is_remote && self.readers.any() || self.writers.load(Relaxed) > 0
    }

    pub fn read(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        self.trace.as_ref().inspect(|trace| trace.note(offset, buf.len() as u64));
        self.readers
            .during(|| self.volume.read(offset, buf))
            .inspect_err(|e| self.report("read", e))
    }

    /// Gives `None` if there is no room now. The caller then retries with [`Self::wait_for_room`].
    pub fn write(&self, offset: u64, data: &[u8]) -> Option<Result<()>> {
        if !self.room.admits(|| self.volume.unsealed_bytes()) && self.urgency().is_none() {
            return None;
        }
        self.unless_full(self.volume.write(offset, data))
    }

    /// Like [`Self::write`], but it may use the reserve, since it is how a guest gives space back.
    pub fn zero(&self, offset: u64, len: u64) -> Option<Result<()>> {
        self.unless_full(self.volume.zero(offset, len))
    }

    fn unless_full(&self, outcome: Result<()>) -> Option<Result<()>> {
        match outcome {
            Err(Error::Io(cause))
                if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                (self.urgency() == Some(Urgency::End)).then_some(Err(Error::Closed))
            }
            outcome => Some(outcome.inspect_err(|error| self.report("write", error))),
        }
    }

    fn urgency(&self) -> Option<Urgency> {
        if self.closing.load(Relaxed) {
            Some(Urgency::End)
        } else {
            self.room.urgency(&self.holder)
        }
    }

    /// Repeats `attempt` on another thread until it has an outcome, and gives that to `answer`.
    pub fn wait_for_room<T>(
        self: &Arc<Self>,
        attempt: impl Fn(&Self) -> Option<T> + Send + 'static,
        answer: impl FnOnce(T) + Send + 'static,
    ) {
        self.tell(true, "the node is short of disk space, and its writes wait for room".into());
        self.writers.fetch_add(1, Relaxed);
        let (drive, mut answer) = (self.clone(), Some(answer));
        self.room.retry(move || {
            let Some(outcome) = attempt(&drive) else { return false };
            drive.writers.fetch_sub(1, Relaxed);
            answer.take().map(|answer| answer(outcome)).is_some()
        });
    }

    /// From now on no write waits for room, so that the disk can be closed.
    pub fn stop_waiting(&self) {
        self.closing.store(true, Relaxed);
    }

    fn report(&self, what: &str, error: &Error) {
        // A guest can ask for a bad range at will, and must not be able to blame the platform.
        if !matches!(error, Error::BadRange { .. } | Error::Closed) {
            self.tell(false, format!("a {what} of the guest's disk failed: {error}"));
        }
    }

    fn tell(&self, waits: bool, detail: String) {
        let reported = &mut self.reported.lock()[usize::from(waits)];
        if reported.is_none_or(|time| time.elapsed() >= REPORT_INTERVAL) {
            *reported = Some(Instant::now());
            tracing::warn!(holder = self.holder, detail);
            self.troubles.report(Trouble { holder: self.holder.clone(), detail, waits });
        }
    }
}
