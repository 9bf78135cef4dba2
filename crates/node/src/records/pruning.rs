//! Forgets old events and receipts.
//!
//! Requests share the one connection with this work. So it goes in steps that each touch a few
//! rows, and rests between them.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use jiff::Timestamp;
use rusqlite::{OptionalExtension, Transaction, params};

use super::{Kind, Records};
use crate::error::{Context, Result, blocking};

/// How many events of one sandbox are kept for each blame.
const EVENTS_KEPT: i64 = 1000;

/// How many rows one step reads or deletes.
const STEP_ROWS: u32 = 64;

/// How many times longer than a step the rest after it is.
const REST_FACTOR: u32 = 4;

impl Records {
    /// Forgets the events of sandboxes that ended before `cutoff`, and all but the latest of others.
    pub(crate) async fn prune_events(&self, cutoff: Timestamp) -> Result<()> {
        let cutoff = cutoff.as_second();
        while self.step(move |rows| forget_ended(rows, cutoff)).await? {}

        let changed = self.0.with_new_events.lock().replace(HashSet::new());
        let trimmed = async {
            let Some(changed) = changed else { return self.trim_all().await };
            for sandbox in changed {
                self.trim(sandbox).await?;
            }
            Ok(())
        };
        trimmed.await.inspect_err(|_| *self.0.with_new_events.lock() = None)
    }

    async fn trim_all(&self) -> Result<()> {
        let mut after = Some(String::new());
        while let Some(last) = after {
            let long;
            (long, after) = self.step(move |rows| find_long_logs(rows, last)).await?;
            for sandbox in long {
                self.trim(sandbox).await?;
            }
        }
        Ok(())
    }

    /// Each blame has its own count, so that no guest can push out an event of the platform's.
    async fn trim(&self, sandbox: String) -> Result<()> {
        let id = sandbox.clone();
        let is_long = self.step(move |rows| has_long_log(rows, &id)).await?;
        let mut walk = is_long.then(|| Walk { sandbox, before: i64::MAX, kept: HashMap::new() });
        while let Some(so_far) = walk {
            walk = self.step(move |rows| so_far.trim_older(rows)).await?;
        }
        Ok(())
    }

    /// Forgets the receipts that were made before `cutoff`.
    pub(crate) async fn prune_receipts(&self, cutoff: Timestamp) -> Result<()> {
        let mut after = Some(String::new());
        while let Some(last) = after {
            after = self.step(move |rows| forget_receipts(rows, &last, cutoff.as_second())).await?;
        }
        Ok(())
    }

    pub(super) async fn step<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.0.clone();
        let step = move || -> rusqlite::Result<T> {
            let mut connection = database.connection.lock();
            let (began, changes) = (Instant::now(), connection.total_changes());
            let transaction = connection.transaction()?;
            let outcome = work(&transaction)?;
            transaction.commit()?;
            let (took, changes) = (began.elapsed(), connection.total_changes() - changes);
            drop(connection);
            if database.checkpoints.count(changes.try_into().unwrap_or_default()) {
                database.checkpoint();
            }
            std::thread::sleep(took * REST_FACTOR);
            Ok(outcome)
        };
        blocking(move || step().doing("tidy the node's records")).await
    }
}

/// Gives whether more is left to forget.
fn forget_ended(rows: &Transaction<'_>, cutoff: i64) -> rusqlite::Result<bool> {
    let mut oldest = rows.prepare_cached("SELECT sandbox FROM ended WHERE time < ?1 LIMIT 1")?;
    let mut forget_events = rows.prepare_cached(
        "DELETE FROM events WHERE rowid IN (SELECT rowid FROM events WHERE sandbox = ?1 LIMIT ?2)",
    )?;
    let mut left = STEP_ROWS;
    while left > 0 {
        let sandbox: Option<String> = oldest.query_row([cutoff], |row| row.get(0)).optional()?;
        let Some(sandbox) = sandbox else { return Ok(false) };
        left -= u32::try_from(forget_events.execute(params![sandbox, left])?).unwrap_or(left);
        if left > 0 {
            rows.prepare_cached("DELETE FROM ended WHERE sandbox = ?1")?.execute([sandbox])?;
            left -= 1;
        }
    }
    Ok(true)
}

fn has_long_log(rows: &Transaction<'_>, sandbox: &str) -> rusqlite::Result<bool> {
    let query = "SELECT 1 FROM events WHERE sandbox = ?1 LIMIT 1 OFFSET ?2";
    rows.prepare_cached(query)?.exists(params![sandbox, EVENTS_KEPT])
}

/// Looks at the next few sandboxes. Gives those with long logs, and where to go on.
fn find_long_logs(
    rows: &Transaction<'_>,
    mut after: String,
) -> rusqlite::Result<(Vec<String>, Option<String>)> {
    let mut next = rows.prepare_cached("SELECT min(sandbox) FROM events WHERE sandbox > ?1")?;
    let mut long = Vec::new();
    for _ in 0..STEP_ROWS / 4 {
        let Some(sandbox) = next.query_row([&after], |row| row.get(0))? else {
            return Ok((long, None));
        };
        after = sandbox;
        long.extend(has_long_log(rows, &after)?.then(|| after.clone()));
    }
    Ok((long, Some(after)))
}

/// A walk through the events of one sandbox, from the newest to the oldest.
struct Walk {
    sandbox: String,
    /// The last row that it has seen.
    before: i64,
    /// How many events it has seen of each blame.
    kept: HashMap<Option<String>, i64>,
}

impl Walk {
    /// Gives itself back, unless it has reached the oldest event.
    fn trim_older(mut self, rows: &Transaction<'_>) -> rusqlite::Result<Option<Self>> {
        let mut older = rows.prepare_cached(
            "SELECT rowid, body ->> 'blame' FROM events WHERE sandbox = ?1 AND rowid < ?2
             ORDER BY rowid DESC LIMIT ?3",
        )?;
        let older = older.query_map(params![self.sandbox, self.before, STEP_ROWS], |row| {
            Ok((row.get(0)?, row.get(1)?))
        })?;
        let older: Vec<(i64, _)> = older.collect::<Result<_, _>>()?;
        let is_done = older.is_empty();
        for (row, blame) in older {
            let kept = self.kept.entry(blame).or_default();
            (*kept, self.before) = (*kept + 1, row);
            if *kept > EVENTS_KEPT {
                rows.prepare_cached("DELETE FROM events WHERE rowid = ?1")?.execute([row])?;
            }
        }
        Ok((!is_done).then_some(self))
    }
}

/// Looks at the next few receipts, and gives where to go on.
fn forget_receipts(
    rows: &Transaction<'_>,
    after: &str,
    cutoff: i64,
) -> rusqlite::Result<Option<String>> {
    let kind = Kind::Receipt.name();
    let mut last = rows.prepare_cached(
        "SELECT max(id) FROM (
             SELECT id FROM records WHERE kind = ?1 AND id > ?2 ORDER BY id LIMIT ?3)",
    )?;
    let last: Option<String> = last.query_row(params![kind, after, STEP_ROWS], |row| row.get(0))?;
    let mut forget = rows.prepare_cached(
        "DELETE FROM records WHERE kind = ?1 AND id > ?2 AND id <= ?3 AND body ->> 'made_at' < ?4",
    )?;
    forget.execute(params![kind, after, last, cutoff]).map(|_| last)
}
