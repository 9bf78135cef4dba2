//! What a front end serves: a volume, with its failures and its waits made known.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ortet_overlaybd::{Error, Result, Volume};
use ortet_store::Trace;
use parking_lot::Mutex;

use crate::Trouble;
use crate::troubles::Troubles;

/// One failure tends to come with thousands like it.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Drive {
    pub volume: Volume,
    /// Whether a read may have to wait for a network.
    pub is_remote: bool,
    pub readers: Readers,
    trace: Option<Arc<Trace>>,
    holder: String,
    troubles: Arc<Troubles>,
    reported: Mutex<Option<Instant>>,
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
        troubles: Arc<Troubles>,
    ) -> Self {
        let (is_remote, (readers, reported)) = (volume.base().is_remote(), Default::default());
        Self { volume, is_remote, readers, trace, holder: holder.into(), troubles, reported }
    }

    pub fn read(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        self.trace.as_ref().inspect(|trace| trace.note(offset, buf.len() as u64));
        self.readers
            .during(|| self.volume.read(offset, buf))
            .inspect_err(|e| self.report("read", e))
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.volume.write(offset, data).inspect_err(|error| self.report("write", error))
    }

    pub fn zero(&self, offset: u64, len: u64) -> Result<()> {
        self.volume.zero(offset, len).inspect_err(|error| self.report("write", error))
    }

    fn report(&self, what: &str, error: &Error) {
        // A guest can ask for a bad range at will, and must not be able to blame the platform.
        if matches!(error, Error::BadRange { .. } | Error::Closed) {
            return;
        }
        let mut reported = self.reported.lock();
        if reported.is_none_or(|time| time.elapsed() >= REPORT_INTERVAL) {
            *reported = Some(Instant::now());
            let detail = format!("a {what} of the guest's disk failed: {error}");
            tracing::warn!(holder = self.holder, detail);
            self.troubles.report(Trouble { holder: self.holder.clone(), detail });
        }
    }
}
