//! What a restored guest reads first, recorded once and fetched ahead on every cold restore.
//!
//! A trace is filed under the top layer of its stack. Its ranges are those of the image and not of
//! any layer, so it also serves the stack's descendants until they have one of their own.
//!
//! A stack's first guest often runs before the stack is published. Its trace then waits beside the
//! layer, as `<layer id>.trace`, and follows it into the repository.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bucket::If;
use crate::pointer::{FORMAT, Pointer, decode};
use crate::{Images, LayerId, parallel};

pub(crate) const TRACES: &str = "traces";
const UNIT: u64 = 32 << 10;
/// A page fault reads up to this far from its page, and no two guests fault on quite the same ones.
const MARGIN: u64 = 192 << 10;
/// A guest that reads more than this is no longer starting up.
const MAX_UNITS: usize = 4096;
/// How many layers down a trace is looked for.
const MAX_DEPTH: usize = 64;

/// A recording under way.
pub struct Trace {
    top: LayerId,
    until: Instant,
    /// Spares a disk's later reads the look at the clock.
    is_over: AtomicBool,
    /// With how many were read before each.
    units: Mutex<HashMap<u64, usize>>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Which 32 KiB units of the image were read, in the order of their first reads.
    units: Vec<u64>,
}

impl Trace {
    /// Notes a read of the image.
    pub fn note(&self, offset: u64, len: u64) {
        if self.is_over.load(Relaxed) {
            return;
        }
        if Instant::now() >= self.until {
            self.is_over.store(true, Relaxed);
        } else {
            let mut units = self.units.lock();
            let room = MAX_UNITS - units.len();
            for unit in (offset / UNIT..(offset + len).div_ceil(UNIT)).take(room) {
                let earlier = units.len();
                units.entry(unit).or_insert(earlier);
            }
        }
    }

    /// When it stops taking notes.
    pub fn until(&self) -> Instant {
        self.until
    }
}

fn key(id: LayerId) -> String {
    format!("{TRACES}/{id}")
}

/// Where a trace waits for its layer to be published.
pub(crate) fn waiting_trace(dir: &Path, id: LayerId) -> PathBuf {
    id.path_in(dir).with_added_extension("trace")
}

impl Images {
    fn trace_time(&self) -> Option<Duration> {
        let sources = self.remote.sources.read();
        let seconds = sources.config.snapshot.prefetch_seconds;
        (sources.bucket.is_some() && seconds > 0).then(|| Duration::from_secs(seconds))
    }

    /// Begins to record a stack's first reads, if there is a repository and prefetching is on.
    pub fn start_trace(&self, ids: &[LayerId]) -> Option<Trace> {
        let (top, time) = (*ids.last()?, self.trace_time()?);
        Some(Trace {
            top,
            until: Instant::now() + time,
            is_over: false.into(),
            units: Mutex::default(),
        })
    }

    /// Stores a trace, unless its stack has one. It is only a hint, so a failure is only logged.
    pub fn save_trace(&self, trace: &Trace) {
        let mut units = Vec::from_iter(trace.units.lock().clone());
        units.sort_by_key(|(_, earlier)| *earlier);
        let stored =
            Stored { version: FORMAT, units: units.iter().map(|(unit, _)| *unit).collect() };
        let path = waiting_trace(self.dir(), trace.top);
        if let Err(error) =
            serde_json::to_vec(&stored).map_err(Into::into).and_then(|json| fs::write(&path, json))
        {
            tracing::debug!("cannot keep a prefetch trace: {error}");
        }
        // A publisher writes the pointer and then looks for the trace, so one of the two sees both.
        if Pointer::path(self.dir(), trace.top).exists() {
            self.publish_trace(trace.top);
        } else if !self.has_file(trace.top) {
            let _ = fs::remove_file(path);
        }
    }

    /// Moves the trace that waits for a published layer, if there is one, to the repository.
    pub(crate) fn publish_trace(&self, top: LayerId) {
        let path = waiting_trace(self.dir(), top);
        let whole = fs::read(&path).ok().filter(|json| decode::<Stored>(json).is_ok());
        let (Some(json), Some(bucket)) = (whole, self.remote.bucket()) else { return };
        if let Err(error) = bucket.put(&key(top), json.into(), If::Absent) {
            tracing::debug!("cannot store a prefetch trace: {error}");
        }
        let _ = fs::remove_file(path);
    }

    /// Whether [`Images::prefetch`] may have something to do for this stack.
    pub fn can_prefetch(&self, ids: &[LayerId]) -> bool {
        self.trace_time().is_some() && !ids.iter().all(|&id| self.has_file(id))
    }

    /// Fetches what the stack's trace names, or else that of its nearest ancestor, and gives those
    /// ranges of the image in the order in which they were read.
    pub fn prefetch(&self, ids: &[LayerId]) -> Vec<Range<u64>> {
        let Some(bucket) = self.remote.bucket() else { return Vec::new() };
        let nearest: Vec<_> = ids.iter().rev().take(MAX_DEPTH).collect();
        // The search ends with the nearest trace as its "error".
        let found = parallel::try_map(&nearest, 16, |&&id| {
            let json = bucket.get(&key(id)).ok().flatten();
            json.and_then(|(json, _)| decode::<Stored>(&json).ok()).map_or(Ok(()), Err)
        });
        let (Err(Stored { units, .. }), Ok(image)) = (found, self.open(ids)) else {
            return Vec::new();
        };
        let range =
            |unit: u64| Some(unit.checked_mul(UNIT)?..unit.checked_add(1)?.checked_mul(UNIT)?);
        let ranges: Vec<_> = units.into_iter().take(MAX_UNITS).filter_map(range).collect();
        let widen =
            |it: &Range<u64>| it.start.saturating_sub(MARGIN)..it.end.saturating_add(MARGIN);
        image.prefetch(&ranges.iter().map(widen).collect::<Vec<_>>());
        ranges
    }
}
