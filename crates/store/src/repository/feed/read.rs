//! Follows the logs of all servers.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Entry, IN_FLIGHT_SECONDS, LOGS, Log, RETENTION_SECONDS, SEGMENT_LEN, Segment, log_key,
    segment_key,
};
use crate::repository::{REQUESTS_AT_ONCE, Repository, now};
use crate::{Fault, Kind, Result, Version, parallel};

/// How far a reader has followed the feed. The default has read nothing.
#[derive(Clone, Debug, Default)]
pub struct Cursor {
    read_at: u64,
    logs: BTreeMap<String, Position>,
}

#[derive(Clone, Debug)]
struct Position {
    version: Version,
    written_at: u64,
    /// How many finished changes have been reported. `None` if the log could not be read.
    count: Option<usize>,
    pending: Vec<Entry>,
    pending_reported_at: u64,
}

/// The records that may have been written or deleted between two cursors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changes(Option<BTreeSet<Entry>>);

impl Changes {
    /// The names of those of one kind. `None` says that any record may have changed: the cursor was
    /// new, or fell too far behind.
    pub fn names(&self, kind: Kind) -> Option<Vec<String>> {
        let of_kind = self.0.as_ref()?.iter().filter(|entry| entry.0 == kind);
        Some(of_kind.map(|(_, name)| name.clone()).collect())
    }
}

/// Where the reader now stands in one log, and the log's new entries unless some are lost.
type Progress = (Option<Position>, Option<Vec<Entry>>);

impl Repository {
    /// What has changed since `cursor`, and the cursor for the next call. Every write of a template,
    /// name or sandbox that ended before this call began is covered by this call or an earlier one.
    /// While nothing changes, this is one request.
    pub fn changes(&self, cursor: &Cursor) -> Result<(Changes, Cursor)> {
        self.id()?;
        let read_at = now();
        // In half a day, a log can neither be deleted nor stop being written unnoticed.
        let is_behind = read_at.saturating_sub(cursor.read_at) > RETENTION_SECONDS / 2;
        let listed: BTreeMap<_, _> =
            self.entries(LOGS)?.into_iter().map(|log| (log.name, log.version)).collect();
        let (unchanged, changed): (BTreeSet<_>, BTreeSet<_>) =
            listed.keys().chain(cursor.logs.keys()).partition(|&id| {
                listed.get(id) == cursor.logs.get(id).map(|position| &position.version)
            });
        let changed = Vec::from_iter(changed);
        let follow = |id: &&String| self.follow_log(id, cursor.logs.get(*id), is_behind);
        let progress = parallel::try_map(&changed, REQUESTS_AT_ONCE, follow)?;

        let mut logs: BTreeMap<_, _> =
            unchanged.into_iter().map(|id| (id.clone(), cursor.logs[id].clone())).collect();
        let mut entries = (!is_behind).then(BTreeSet::new);
        for (id, (position, new)) in changed.into_iter().zip(progress) {
            logs.extend(position.map(|position| (id.clone(), position)));
            entries = entries.zip(new).map(|(mut entries, new)| {
                entries.extend(new);
                entries
            });
        }
        for position in logs.values_mut() {
            // The writer of an old log is most likely dead, but it may only be stalled.
            let is_recent = position.pending_reported_at < position.written_at + IN_FLIGHT_SECONDS;
            if is_recent || position.pending_reported_at + IN_FLIGHT_SECONDS < read_at {
                position.pending_reported_at = read_at;
                entries.iter_mut().for_each(|entries| entries.extend(position.pending.clone()));
            }
        }
        Ok((Changes(entries), Cursor { read_at, logs }))
    }

    /// Reads one log from `known` on. With `skip`, it only finds the log's end.
    fn follow_log(&self, id: &str, known: Option<&Position>, skip: bool) -> Result<Progress> {
        let key = log_key(id);
        let Some((json, version)) = self.request("read", &key, || self.bucket.get(&key))? else {
            self.check_still_there()?;
            let was_trimmed = |known: &&Position| known.written_at + RETENTION_SECONDS / 2 < now();
            let last_entries = match known {
                Some(_) => known.filter(was_trimmed).map(|known| known.pending.clone()),
                None => Some(Vec::new()),
            };
            return Ok((None, last_entries));
        };
        let mut position = Position {
            version,
            written_at: now(),
            count: None,
            pending: Vec::new(),
            pending_reported_at: 0,
        };
        let log = match crate::pointer::decode::<Log>(&json) {
            Ok(log) => log,
            Err(error) => {
                tracing::warn!("cannot read {key} in the repository: {error}");
                return Ok((Some(position), None));
            }
        };
        let count = log.segments.saturating_mul(SEGMENT_LEN).saturating_add(log.recent.len());
        (position.count, position.written_at) = (Some(count), log.written_at);
        position.pending = log.pending;
        let from = known.map_or(Some(0), |known| known.count).filter(|&from| from <= count);
        let Some(from) = from.filter(|_| !skip) else { return Ok((Some(position), None)) };

        let mut entries = Vec::new();
        for first in (from / SEGMENT_LEN..log.segments).step_by(REQUESTS_AT_ONCE) {
            let numbers: Vec<_> = (first..log.segments).take(REQUESTS_AT_ONCE).collect();
            let read = |&number: &usize| match self.read::<Segment>(&segment_key(id, number)) {
                Err(error) if error.fault() == Fault::Damaged => Ok(None),
                read => read,
            };
            for segment in parallel::try_map(&numbers, REQUESTS_AT_ONCE, read)? {
                let Some((segment, _)) = segment else { return Ok((Some(position), None)) };
                entries.extend(segment.entries);
            }
        }
        let new = entries.into_iter().chain(log.recent).skip(from % SEGMENT_LEN);
        Ok((Some(position), Some(new.collect())))
    }
}
