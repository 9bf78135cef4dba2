//! Writes this server's log.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use uuid::Uuid;

use super::{
    Entry, IN_FLIGHT_SECONDS, Log, RETENTION_SECONDS, SEGMENT_LEN, Segment, log_key, segment_key,
};
use crate::bucket::If;
use crate::pointer::FORMAT;
use crate::repository::{Repository, now};
use crate::{Kind, Result, Version};

/// A name that is still pending from an earlier write serves for another, if the log is this new.
const REUSE_SECONDS: u64 = 60;

#[derive(Default)]
pub(in crate::repository) struct LogWriter {
    /// Never held across a request.
    pending: Mutex<BTreeMap<Entry, Pending>>,
    /// Held by the one thread that writes the log. It writes for all who are waiting.
    log: Mutex<OwnLog>,
}

#[derive(Default)]
struct Pending {
    /// How many threads are about to write the record, or are writing it.
    writers: usize,
    /// When the log was last written with this name pending.
    logged_at: Option<u64>,
    /// Until when a write that failed may still take effect.
    in_flight_until: u64,
}

#[derive(Default)]
struct OwnLog {
    id: String,
    version: Option<Version>,
    written_at: u64,
    revision: u64,
    segments: usize,
    recent: Vec<Entry>,
    /// Whether `recent` has changed since the log was written.
    is_unwritten: bool,
}

impl Pending {
    fn is_over(&self) -> bool {
        self.writers == 0 && self.in_flight_until <= now()
    }
}

impl Repository {
    /// Calls `write`, which writes or deletes one record, in such a way that readers hear of it.
    pub(in crate::repository) fn with_log_entry<T>(
        &self,
        kind: Kind,
        name: &str,
        write: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !kind.is_in_the_feed() {
            return write();
        }
        let entry = (kind, Kind::listed_name(name));
        self.log.pending.lock().entry(entry.clone()).or_default().writers += 1;
        let outcome = self.log_as_pending(&entry).map(|()| write());
        if matches!(outcome, Ok(Err(_))) {
            self.expect_late_write(kind, name);
        }
        self.log.pending.lock().entry(entry).and_modify(|pending| pending.writers -= 1);
        outcome?
    }

    /// Keeps a record pending for a while, since a request to write it got no answer.
    pub(in crate::repository) fn expect_late_write(&self, kind: Kind, name: &str) {
        if let Some(pending) = self.log.pending.lock().get_mut(&(kind, Kind::listed_name(name))) {
            pending.in_flight_until = now() + IN_FLIGHT_SECONDS;
        }
    }

    fn log_as_pending(&self, entry: &Entry) -> Result<()> {
        let is_logged = || {
            let logged_at = self.log.pending.lock().get(entry).and_then(|it| it.logged_at);
            logged_at.is_some_and(|time| now() < time + REUSE_SECONDS)
        };
        if is_logged() {
            return Ok(());
        }
        let mut log = self.wait_for_turn(&self.log.log, "log a change")?;
        if is_logged() { Ok(()) } else { self.write_log(&mut log) }
    }

    /// Tells readers which writes are over, so that they stop checking those records.
    pub(in crate::repository) fn complete_log(&self) -> Result<()> {
        let mut log = self.wait_for_turn(&self.log.log, "log a change")?;
        let is_due = log.is_unwritten || self.log.pending.lock().values().any(Pending::is_over);
        if is_due { self.write_log(&mut log) } else { Ok(()) }
    }

    fn write_log(&self, log: &mut OwnLog) -> Result<()> {
        self.id()?;
        let mut pending = self.log.pending.lock();
        let over = pending.extract_if(.., |_, pending| pending.is_over());
        // A name that never reached the log had no write either.
        log.recent.extend(over.filter(|(_, it)| it.logged_at.is_some()).map(|(entry, _)| entry));
        let names: Vec<_> = pending.keys().cloned().collect();
        drop(pending);
        log.is_unwritten = true;

        if now().saturating_sub(log.written_at) > RETENTION_SECONDS / 2 {
            (log.id, log.written_at) = (Uuid::new_v4().simple().to_string(), now());
            (log.version, log.segments) = (None, 0);
        }
        while let Some(entries) = log.recent.get(..SEGMENT_LEN) {
            let segment = Segment { version: FORMAT, written_at: now(), entries: entries.into() };
            self.write(&segment_key(&log.id, log.segments), &segment, If::Always)?;
            log.recent.drain(..SEGMENT_LEN);
            log.segments += 1;
        }
        log.revision += 1;
        let content = Log {
            version: FORMAT,
            written_at: now(),
            revision: log.revision,
            segments: log.segments,
            recent: log.recent.clone(),
            pending: names,
        };
        // The condition stops an earlier request that arrives late from undoing this one.
        let key = log_key(&log.id);
        loop {
            let condition = log.version.as_ref().map_or(If::Absent, If::Unchanged);
            if let Some(version) = self.write(&key, &content, condition)? {
                log.version = Some(version);
                break;
            }
            // An earlier write that failed has taken effect after all.
            log.version = self.request("read", &key, || self.bucket.get(&key))?.map(|it| it.1);
        }
        (log.written_at, log.is_unwritten) = (content.written_at, false);
        let mut pending = self.log.pending.lock();
        for entry in &content.pending {
            if let Some(pending) = pending.get_mut(entry) {
                pending.logged_at = Some(content.written_at);
            }
        }
        Ok(())
    }
}
