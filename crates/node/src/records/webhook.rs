//! Webhooks, and how far this node has come with the deliveries to each.

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::database::{json, parse};
use super::lifecycle::{LifecycleTypeRecord, event_in, is_one_of, unreadable};
use super::{Record, Records, SealedRecord};
use crate::error::Result;
use crate::lifecycle::{LifecycleEvent, LifecycleType};

/// A retry names an event of its webhook's team by its number. `due` is in milliseconds.
pub(super) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS webhook_progress (
        webhook TEXT PRIMARY KEY, team TEXT NOT NULL, body TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS webhook_retries (webhook TEXT, number INTEGER,
        attempts INTEGER NOT NULL, due INTEGER NOT NULL, PRIMARY KEY (webhook, number))
        WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS webhook_retries_by_due ON webhook_retries (webhook, due);";

/// The most new events in one round, and the most retries.
const ROUND_EVENTS: u32 = 64;
/// How many retries one step deletes.
const STEP_ROWS: usize = 256;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct WebhookRecord {
    pub id: Uuid,
    pub name: String,
    pub url: String,
    pub types: Vec<LifecycleTypeRecord>,
    pub created_at: Timestamp,
    /// While it is enabled: since when. It gets the events from then on.
    pub enabled_at: Option<Timestamp>,
    /// What its deliveries are signed with.
    pub secret: SealedRecord,
}

impl WebhookRecord {
    /// `None` while it is disabled.
    pub(crate) fn subscription(&self, team: &str) -> Option<Subscription> {
        let since = self.enabled_at?;
        let key = format!("{} {}", self.id, since.as_microsecond());
        Some(Subscription { key, team: team.into(), since, types: self.types.value() })
    }
}

/// The events that a webhook is to get. It has another key each time that it is enabled.
#[derive(Clone)]
pub(crate) struct Subscription {
    pub key: String,
    pub team: String,
    pub since: Timestamp,
    pub types: Vec<LifecycleType>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ProgressRecord {
    /// Each event up to this number is delivered, dropped, not wanted, or among the retries.
    pub reached: i64,
    pub delivered: u64,
    pub dropped: u64,
    pub last_delivery_at: Option<Timestamp>,
    pub last_failure: Option<(Timestamp, String)>,
}

/// An event to deliver.
pub(crate) struct Delivery {
    pub number: i64,
    /// How many have failed.
    pub attempts: u32,
    pub event: LifecycleEvent,
}

/// What a webhook has to do now.
pub(crate) struct Round {
    pub retries: Vec<Delivery>,
    /// The events that follow `reached`, of all types.
    pub new: Vec<Delivery>,
    /// When the first retry is due.
    pub next_due: Option<Timestamp>,
}

/// What is left to do for an event after a round: its failed attempts, and when the next is due.
pub(crate) type Retry = Option<(u32, Timestamp)>;

/// Events that a webhook has not got yet.
#[derive(Clone, Copy)]
pub(crate) struct Backlog {
    pub untried: u64,
    pub retries: u64,
}

fn progress_of(rows: &Connection, of: &Subscription) -> rusqlite::Result<ProgressRecord> {
    let stored = "SELECT body FROM webhook_progress WHERE webhook = ?1";
    if let Some(body) = rows.query_row(stored, [&of.key], |it| it.get::<_, String>(0)).optional()? {
        return parse(&body).map_err(unreadable);
    }
    // A node may learn of a webhook long after it was made. Events that the log has forgotten by
    // then are taken to be older than the webhook.
    let before = "SELECT coalesce(
        (SELECT number FROM lifecycle WHERE team = ?1 AND time < ?2 ORDER BY number DESC LIMIT 1),
        (SELECT min(number) - 1 FROM lifecycle WHERE team = ?1), 0)";
    let values = params![of.team, of.since.as_microsecond()];
    Ok(ProgressRecord {
        reached: rows.query_row(before, values, |row| row.get(0))?,
        ..ProgressRecord::default()
    })
}

fn delivery_in(row: &Row<'_>) -> rusqlite::Result<Delivery> {
    Ok(Delivery { number: row.get(0)?, attempts: row.get(1)?, event: event_in(row)? })
}

impl Records {
    pub(crate) async fn webhook_progress(&self, of: &Subscription) -> Result<ProgressRecord> {
        let of = of.clone();
        self.read(move |rows| progress_of(rows, &of)).await
    }

    pub(crate) async fn webhook_backlog(&self, of: &Subscription) -> Result<Backlog> {
        let of = of.clone();
        self.read(move |rows| {
            let wanted = is_one_of(&of.types);
            let counts = format!(
                "SELECT (SELECT count(*) FROM lifecycle WHERE team = ?1 AND number > ?2 AND {wanted}),
                        (SELECT count(*) FROM webhook_retries WHERE webhook = ?3)"
            );
            let values = params![of.team, progress_of(rows, &of)?.reached, of.key];
            rows.query_row(&counts, values, |row| {
                let count = |index: usize| row.get(index).map(i64::unsigned_abs);
                Ok(Backlog { untried: count(0)?, retries: count(1)? })
            })
        })
        .await
    }

    pub(crate) async fn webhook_round(&self, of: &Subscription, reached: i64) -> Result<Round> {
        let Subscription { key, team, .. } = of.clone();
        self.read(move |rows| {
            let mut retries = rows.prepare_cached(
                "SELECT retry.number, attempts, body FROM webhook_retries AS retry
                 CROSS JOIN lifecycle ON team = ?2 AND lifecycle.number = retry.number
                 WHERE webhook = ?1 AND due <= ?3 AND type NOT NULL ORDER BY due LIMIT ?4",
            )?;
            let mut new = rows.prepare_cached(
                "SELECT number, 0, body FROM lifecycle
                 WHERE team = ?1 AND number > ?2 AND type NOT NULL ORDER BY number LIMIT ?3",
            )?;
            let mut due =
                rows.prepare_cached("SELECT min(due) FROM webhook_retries WHERE webhook = ?1")?;
            let due: Option<i64> = due.query_row([&key], |row| row.get(0))?;
            let now = Timestamp::now().as_millisecond();
            let retries = retries.query_map(params![key, team, now, ROUND_EVENTS], delivery_in)?;
            let new = new.query_map(params![team, reached, ROUND_EVENTS], delivery_in)?;
            Ok(Round {
                retries: retries.collect::<Result<_, _>>()?,
                new: new.collect::<Result<_, _>>()?,
                next_due: due.and_then(|due| Timestamp::from_millisecond(due).ok()),
            })
        })
        .await
    }

    /// Stores what a round has done, all at once. It drops some of the retries whose events the log
    /// has forgotten, and gives `progress` with those counted.
    pub(crate) async fn finish_webhook_round(
        &self,
        of: &Subscription,
        mut progress: ProgressRecord,
        outcomes: Vec<(i64, Retry)>,
    ) -> Result<ProgressRecord> {
        let Subscription { key, team, .. } = of.clone();
        self.step(move |rows| {
            let mut put =
                rows.prepare_cached("REPLACE INTO webhook_retries VALUES (?1, ?2, ?3, ?4)")?;
            let mut remove = rows
                .prepare_cached("DELETE FROM webhook_retries WHERE webhook = ?1 AND number = ?2")?;
            for (number, retry) in outcomes {
                match retry {
                    Some((attempts, due)) => {
                        put.execute(params![key, number, attempts, due.as_millisecond()])?
                    }
                    None => remove.execute(params![key, number])?,
                };
            }
            let mut forgotten = rows.prepare_cached(&format!(
                "DELETE FROM webhook_retries WHERE webhook = ?1 AND number IN (
                     SELECT number FROM webhook_retries WHERE webhook = ?1 AND number < (
                         SELECT number + (type IS NULL) FROM lifecycle WHERE team = ?2
                         ORDER BY number LIMIT 1)
                     LIMIT {STEP_ROWS})"
            ))?;
            progress.dropped += forgotten.execute([&key, &team])? as u64;
            rows.prepare_cached("REPLACE INTO webhook_progress VALUES (?1, ?2, ?3)")?.execute([
                &key,
                &team,
                &json(&progress),
            ])?;
            Ok(progress)
        })
        .await
    }

    /// Forgets the progress of a team's subscriptions, apart from those with these keys.
    pub(crate) async fn forget_webhooks(&self, team: &str, kept: &[String]) -> Result<()> {
        let team = team.to_owned();
        let stored = self.read(move |rows| {
            let mut keys = rows.prepare("SELECT webhook FROM webhook_progress WHERE team = ?1")?;
            keys.query_map([team], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()
        });
        for key in stored.await?.into_iter().filter(|key| !kept.contains(key)) {
            let forget = move |rows: &rusqlite::Transaction<'_>| {
                let some = format!(
                    "DELETE FROM webhook_retries WHERE webhook = ?1 AND number IN (
                         SELECT number FROM webhook_retries WHERE webhook = ?1 LIMIT {STEP_ROWS})"
                );
                let has_more = rows.execute(&some, [&key])? == STEP_ROWS;
                if !has_more {
                    rows.execute("DELETE FROM webhook_progress WHERE webhook = ?1", [&key])?;
                }
                Ok(has_more)
            };
            while self.step(forget.clone()).await? {}
        }
        Ok(())
    }
}
