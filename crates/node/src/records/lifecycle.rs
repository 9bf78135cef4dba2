//! Each team's log of lifecycle events.
//!
//! An event is written in the transaction of the change that it tells of, and a team's events are
//! numbered without gaps. So a webhook needs no queue, only the number that it has come to. All
//! reading is done on a connection of its own, and holds up no write.

use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, Transaction, params};
use serde_json::Value;
use uuid::Uuid;

use super::convert::record;
use super::database::{json, parse};
use super::event::{BlameRecord, EventKindRecord};
use super::snapshot::SizeRecord;
use super::{Change, Record, Records};
use crate::error::{Context, Result, blocking};
use crate::lifecycle::{LifecycleEvent, LifecycleType};

/// `bytes` is the length of this event and of all the team's earlier ones. A row without a `body`
/// only remembers the last number of a team whose events have all been forgotten.
pub(super) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS lifecycle (team TEXT NOT NULL, number INTEGER NOT NULL,
        bytes INTEGER NOT NULL, time INTEGER NOT NULL, sandbox TEXT, type TEXT, body TEXT);
    CREATE INDEX IF NOT EXISTS lifecycle_by_team ON lifecycle (team, number, type);
    CREATE INDEX IF NOT EXISTS lifecycle_by_sandbox ON lifecycle (sandbox, team, number, type);";

/// As on E2B.
pub(crate) const LIFECYCLE_KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// Beyond this, a team's oldest events make way.
pub(super) const TEAM_BYTES: i64 = if cfg!(test) { 1 << 20 } else { 256 << 20 };
/// No event is shorter.
const LEAST_BYTES: i64 = 256;
/// How many rows one step of pruning deletes.
const STEP_ROWS: usize = 64;

record! {
    struct LifecycleRecord for LifecycleEvent {
        id: Uuid,
        lifecycle_type: LifecycleTypeRecord,
        time: Timestamp,
        kind: Option<EventKindRecord>,
        blame: BlameRecord,
        detail: String,
        data: Value,
        sandbox_id: String,
        team: String,
        template_id: String,
        alias: Option<String>,
        build_id: Uuid,
        size: SizeRecord,
        disk_mib: u64,
        started_at: Timestamp,
        stopped_at: Option<Timestamp>,
    }
}

record! {
    pub(crate) enum LifecycleTypeRecord for LifecycleType {
        Created,
        Updated,
        Paused,
        Resumed,
        Checkpointed,
        Killed,
        PlatformFailure,
    }
}

/// An event that is ready to be written.
pub(crate) struct LifecycleRow {
    pub(super) team: String,
    sandbox: String,
    lifecycle_type: LifecycleType,
    time: Timestamp,
    pub(super) body: String,
}

impl From<LifecycleEvent> for Change {
    fn from(event: LifecycleEvent) -> Self {
        let body = json(&LifecycleRecord::of(&event));
        let LifecycleEvent { team, sandbox_id: sandbox, lifecycle_type, time, .. } = event;
        Self::Lifecycle(LifecycleRow { team, sandbox, lifecycle_type, time, body })
    }
}

impl LifecycleRow {
    pub(super) fn append(&self, rows: &Transaction<'_>) -> rusqlite::Result<usize> {
        let Self { team, sandbox, lifecycle_type, time, body } = self;
        let last = "SELECT number, bytes FROM lifecycle WHERE team = ?1 ORDER BY number DESC";
        let last = rows.prepare_cached(last)?.query_row([team], |it| Ok((it.get(0)?, it.get(1)?)));
        let (number, bytes): (i64, i64) = last.optional()?.unwrap_or_default();
        let length = i64::try_from(body.len()).unwrap_or(TEAM_BYTES);
        let (number, bytes, time) = (number + 1, bytes + length, time.as_microsecond());
        if bytes > TEAM_BYTES {
            let mut make_way = rows.prepare_cached(
                "DELETE FROM lifecycle WHERE bytes <= ?2 AND rowid IN (
                     SELECT rowid FROM lifecycle WHERE team = ?1 ORDER BY number LIMIT ?3)",
            )?;
            make_way.execute(params![team, bytes - TEAM_BYTES, 1 + length / LEAST_BYTES])?;
        }
        rows.prepare_cached("INSERT INTO lifecycle VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)")?
            .execute(params![team, number, bytes, time, sandbox, lifecycle_type.name(), body])
    }
}

/// Which of a team's lifecycle events to list.
#[derive(Clone, Debug, Default)]
pub struct LifecycleQuery {
    /// Only this sandbox's.
    pub sandbox: Option<String>,
    /// Only those of these types, unless it is empty.
    pub types: Vec<LifecycleType>,
    /// Otherwise the newest comes first.
    pub oldest_first: bool,
    /// How many to skip.
    pub offset: u32,
    /// The most to give.
    pub limit: u32,
}

/// An SQL condition that holds for events of these types, or for all if there are none.
pub(super) fn is_one_of(types: &[LifecycleType]) -> String {
    let names: Vec<_> = types.iter().map(|it| format!("'{}'", it.name())).collect();
    if names.is_empty() { "type NOT NULL".into() } else { format!("type IN ({})", names.join(",")) }
}

pub(super) fn event_in(row: &Row<'_>) -> rusqlite::Result<LifecycleEvent> {
    let record: serde_json::Result<LifecycleRecord> = parse(&row.get::<_, String>("body")?);
    record.map(|record| record.value()).map_err(unreadable)
}

pub(super) fn unreadable(cause: serde_json::Error) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, cause.into())
}

impl Records {
    pub(crate) async fn lifecycle_events(
        &self,
        team: &str,
        query: LifecycleQuery,
    ) -> Result<Vec<LifecycleEvent>> {
        let LifecycleQuery { sandbox, types, oldest_first, offset, limit } = query;
        let (team, wanted) = (team.to_owned(), is_one_of(&types));
        let of_sandbox = if sandbox.is_some() { "sandbox = ?2" } else { "?2 IS NULL" };
        let order = if oldest_first { "ASC" } else { "DESC" };
        let select = format!(
            "SELECT body FROM lifecycle WHERE team = ?1 AND {of_sandbox} AND {wanted}
             ORDER BY number {order} LIMIT ?3 OFFSET ?4"
        );
        self.read(move |rows| {
            let values = params![team, sandbox, limit, offset];
            rows.prepare(&select)?.query_map(values, event_in)?.collect()
        })
        .await
    }

    /// The teams that have had an event.
    pub(crate) async fn lifecycle_teams(&self) -> Result<Vec<String>> {
        self.read(|rows| {
            let mut teams = rows.prepare("SELECT DISTINCT team FROM lifecycle")?;
            teams.query_map([], |row| row.get(0))?.collect()
        })
        .await
    }

    /// Waits until some teams have got events since the last call, and gives those. For one caller.
    pub(crate) async fn teams_with_new_events(&self) -> Vec<String> {
        self.0.lifecycle_written.notified().await;
        self.0.lifecycle_teams.lock().drain().collect()
    }

    /// Forgets the lifecycle events from before `cutoff`.
    pub(crate) async fn prune_lifecycle(&self, cutoff: Timestamp) -> Result<()> {
        for team in self.lifecycle_teams().await? {
            let forget = move |rows: &Transaction<'_>| forget(rows, &team, cutoff.as_microsecond());
            while self.step(forget.clone()).await? {}
        }
        Ok(())
    }

    pub(super) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        // Readers wait for their turn without a thread.
        let mut reader = self.0.reader.clone().lock_owned().await;
        blocking(move || {
            let read = reader.transaction().and_then(|one_moment| work(&one_moment));
            read.doing("read the lifecycle events")
        })
        .await
    }
}

/// Gives whether more may be left to forget.
fn forget(rows: &Transaction<'_>, team: &str, cutoff: i64) -> rusqlite::Result<bool> {
    const LAST: &str = "(SELECT max(number) FROM lifecycle WHERE team = ?1)";
    let oldest = format!(
        "DELETE FROM lifecycle WHERE time < ?2 AND number < {LAST} AND rowid IN (
             SELECT rowid FROM lifecycle WHERE team = ?1 ORDER BY number LIMIT {STEP_ROWS})"
    );
    let last = format!(
        "UPDATE lifecycle SET sandbox = NULL, type = NULL, body = NULL
         WHERE team = ?1 AND number = {LAST} AND time < ?2 AND type NOT NULL"
    );
    rows.execute(&last, params![team, cutoff])?;
    Ok(rows.execute(&oldest, params![team, cutoff])? == STEP_ROWS)
}
