//! Lists the logs of sandboxes that the node no longer has.
//!
//! It is a database of its own, so that a search among a week's sandboxes never holds up a create.
//! One thread does all its work, in the order asked. So nobody has to wait for a write, and a
//! later read still sees it. A row that a crash has lost is made again from its log.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use jiff::{SignedDuration, Timestamp};
use ortet_history::Summary;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, params};
use tokio::sync::oneshot;

use crate::error::{Context, Result};
use crate::model::LabelChange;

/// `summary` is null for a sandbox that lives or has ended on another node. `used_at` is when it
/// ended, or was last found to have a descendant. `bytes` is null until its log is complete.
const SCHEMA: &str = "
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 100;
    CREATE TABLE IF NOT EXISTS logs (id TEXT PRIMARY KEY, team TEXT NOT NULL, root TEXT NOT NULL,
        started_at INTEGER NOT NULL, used_at INTEGER NOT NULL, bytes INTEGER, summary TEXT);
    CREATE INDEX IF NOT EXISTS by_start ON logs (team, started_at, id);
    CREATE INDEX IF NOT EXISTS by_use ON logs (team, used_at, bytes);
    CREATE INDEX IF NOT EXISTS by_root ON logs (root);";

const ENDED: &str = "SELECT summary, used_at FROM logs WHERE summary IS NOT NULL AND team = ?1";
/// The most ended sandboxes in a list of families. It has the latest.
const MOST_IN_FAMILIES: u32 = 50_000;

type Job = Box<dyn FnOnce(rusqlite::Result<&Connection>) + Send>;
type Labels = BTreeMap<String, String>;

/// A sandbox that has ended.
#[derive(Clone, Debug)]
pub struct EndedSandbox {
    /// What is kept of it.
    pub summary: Summary,
    /// Its history is kept for the node's retention after this.
    pub(crate) used_at: Timestamp,
}

/// Which ended sandboxes to list.
#[derive(Clone, Debug, Default)]
pub struct EndedQuery {
    /// They have all of these.
    pub labels: Vec<(String, String)>,
    /// They come from this template.
    pub template_id: Option<String>,
    /// They started at this time or later.
    pub started_after: Option<Timestamp>,
    /// Whether the latest start comes first.
    pub is_descending: bool,
    /// They come after this start and id.
    pub after: Option<(Timestamp, String)>,
    /// The most to list.
    pub limit: usize,
}

pub(super) struct Index(mpsc::Sender<Job>);

fn nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().try_into().unwrap_or(if time.as_second() < 0 {
        i64::MIN
    } else {
        i64::MAX
    })
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("it has only strings, numbers and string-keyed maps")
}

fn ended(row: &Row<'_>) -> rusqlite::Result<EndedSandbox> {
    let summary = serde_json::from_str(&row.get::<_, String>(0)?).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, error.into())
    })?;
    let used_at = Timestamp::from_nanosecond(row.get::<_, i64>(1)?.into()).unwrap_or_default();
    Ok(EndedSandbox { summary, used_at })
}

fn find(db: &Connection, team: &str, id: &str) -> rusqlite::Result<Option<EndedSandbox>> {
    db.prepare_cached(&format!("{ENDED} AND id = ?2"))?.query_row([team, id], ended).optional()
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    // As for the node's records, so that a full disk cannot kill the process.
    let db = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-excl")?;
    db.execute_batch(SCHEMA).map(|()| db)
}

impl Index {
    /// The file is opened by the first job, and again by each until that has worked.
    pub(super) fn open(path: PathBuf) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            let mut open = None;
            for job in queue {
                match open.take().map_or_else(|| connect(&path), Ok) {
                    Ok(db) => job(Ok(open.insert(db))),
                    Err(error) => job(Err(error)),
                }
            }
        });
        Self(jobs)
    }

    /// Queues `work` at once. It is done whether or not the result is awaited.
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> oneshot::Receiver<rusqlite::Result<T>> {
        let (reply, answer) = oneshot::channel();
        // If the thread has gone, the receiver says so.
        let _ = self.0.send(Box::new(move |db| {
            if let Err(Err(error)) = reply.send(db.and_then(work)) {
                tracing::warn!(%error, "cannot write the index of histories");
            }
        }));
        answer
    }

    async fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        const WHAT: &str = "use the index of histories";
        self.run(work).await.doing(WHAT)?.doing(WHAT)
    }

    /// Lists a log, or else only notes its size. Its ancestors' logs are then kept at least as long.
    pub(super) fn add(&self, summary: &Summary, has_ended_here: bool, bytes: Option<u64>) {
        let summary = summary.clone();
        drop(self.run(move |db| {
            let Summary { id, team, ancestors, started_at, ended_at, .. } = &summary;
            let used_at = nanos(ended_at.filter(|_| has_ended_here).unwrap_or_else(Timestamp::now));
            let (root, body) =
                (ancestors.first().unwrap_or(id), has_ended_here.then(|| json(&summary)));
            let (started_at, bytes) = (nanos(*started_at), bytes.map(u64::cast_signed));
            let transaction = db.unchecked_transaction()?;
            let add = "INSERT INTO logs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                ON CONFLICT (id) DO UPDATE SET bytes = ?6";
            db.prepare_cached(add)?
                .execute(params![id, team, root, started_at, used_at, bytes, body])?;
            let keep = "UPDATE logs SET used_at = ?1 + 1
                WHERE id IN (SELECT value FROM json_each(?2)) AND used_at <= ?1";
            db.prepare_cached(keep)?.execute(params![used_at, json(ancestors)])?;
            transaction.commit()
        }));
    }

    pub(super) fn remove(&self, id: &str) {
        let id = id.to_owned();
        drop(self.run(move |db| db.execute("DELETE FROM logs WHERE id = ?1", [id])));
    }

    pub(super) async fn ended(&self, team: &str, id: &str) -> Result<Option<EndedSandbox>> {
        let (team, id) = (team.to_owned(), id.to_owned());
        self.ask(move |db| find(db, &team, &id)).await
    }

    pub(super) async fn list(&self, team: &str, query: EndedQuery) -> Result<Vec<EndedSandbox>> {
        let team = team.to_owned();
        self.ask(move |db| {
            let EndedQuery { labels, template_id, started_after, is_descending, after, limit } =
                query;
            let (beyond, order, first) =
                if is_descending { ("<", "DESC", i64::MAX) } else { (">", "ASC", i64::MIN) };
            let (time, id) = after.map_or((first, String::new()), |(time, id)| (nanos(time), id));
            // This spares parsing most of the rows that do not match.
            let pair = labels.first().map(|(key, value)| format!("{}:{}", json(key), json(value)));
            let mut select = db.prepare_cached(&format!(
                "{ENDED} AND (started_at, id) {beyond} (?2, ?3) AND started_at >= ?4
                 AND (?5 IS NULL OR instr(summary, ?5)) ORDER BY started_at {order}, id {order}"
            ))?;
            let since = started_after.map_or(i64::MIN, nanos);
            let matches = |EndedSandbox { summary, .. }: &EndedSandbox| {
                template_id.as_ref().is_none_or(|id| *id == summary.template_id)
                    && labels.iter().all(|(key, value)| summary.metadata.get(key) == Some(value))
            };
            let rows = select.query_map(params![team, time, id, since, pair], ended)?;
            rows.filter(|row| row.as_ref().map_or(true, matches)).take(limit).collect()
        })
        .await
    }

    /// The ended members of the family whose first ancestor is `root`, or of all families.
    pub(super) async fn families(
        &self,
        team: &str,
        root: Option<&str>,
    ) -> Result<Vec<EndedSandbox>> {
        let (team, root) = (team.to_owned(), root.map(str::to_owned));
        self.ask(move |db| {
            // The sign keeps SQLite from walking all of the team's rows for their order.
            let rest = match root {
                Some(_) => "AND root = ?2 ORDER BY +started_at DESC",
                None => "AND ?2 IS NULL ORDER BY started_at DESC",
            };
            let mut select =
                db.prepare_cached(&format!("{ENDED} {rest} LIMIT {MOST_IN_FAMILIES}"))?;
            select.query_map(params![team, root], ended)?.collect()
        })
        .await
    }

    /// Changes an ended sandbox's labels, durably, and gives them.
    pub(super) async fn label(
        &self,
        team: &str,
        id: &str,
        change: LabelChange,
    ) -> Result<Option<Labels>> {
        let (team, id) = (team.to_owned(), id.to_owned());
        let labelled = self.ask(move |db| {
            let Some(EndedSandbox { mut summary, .. }) = find(db, &team, &id)? else {
                return Ok(Ok(None));
            };
            if let Err(refusal) = change.apply(&mut summary.metadata) {
                return Ok(Err(refusal));
            }
            db.execute_batch("PRAGMA synchronous = FULL")?;
            let written =
                db.execute("UPDATE logs SET summary = ?2 WHERE id = ?1", [id, json(&summary)]);
            db.execute_batch("PRAGMA synchronous = NORMAL").and(written)?;
            Ok(Ok(Some(summary.metadata)))
        });
        labelled.await?
    }

    /// The ids of the logs that are complete.
    pub(super) async fn complete(&self) -> Result<HashSet<String>> {
        self.ask(|db| {
            let mut select = db.prepare("SELECT id FROM logs WHERE bytes IS NOT NULL")?;
            select.query_map([], |row| row.get(0))?.collect()
        })
        .await
    }

    /// Deletes the logs in `folder` that have not been used for `retention`, and then the oldest of
    /// the team that has most, until all take at most `bytes`. Those that are `needed` count as used
    /// now. Gives what is left.
    pub(super) async fn sweep(
        &self,
        folder: PathBuf,
        (retention, bytes): (SignedDuration, u64),
        needed: HashSet<String>,
    ) -> Result<u64> {
        self.ask(move |db| {
            let (now, transaction) = (Timestamp::now(), db.unchecked_transaction()?);
            let (expired_before, now) = (nanos(now - retention), nanos(now));
            // Gives the bytes that it has freed, or nothing if it found no log.
            let delete_oldest = |team: &str, before: i64, count: i64| -> rusqlite::Result<_> {
                let oldest = "SELECT id, used_at, coalesce(bytes, 0) FROM logs
                    WHERE team = ?1 AND used_at < ?2 ORDER BY used_at LIMIT ?3";
                let mut select = db.prepare_cached(oldest)?;
                let rows = select.query_map(params![team, before, count], |row| row.try_into())?;
                let mut freed = None::<i64>;
                for (id, used_at, size) in rows.collect::<Result<Vec<(String, i64, i64)>, _>>()? {
                    let freed = freed.get_or_insert(0);
                    if used_at < now && needed.contains(&id) {
                        db.execute("UPDATE logs SET used_at = ?2 WHERE id = ?1", params![id, now])?;
                    } else {
                        // A file that stays gets a row again at the next start.
                        let _ = std::fs::remove_file(folder.join(&id));
                        db.prepare_cached("DELETE FROM logs WHERE id = ?1")?.execute([id])?;
                        *freed += size;
                    }
                }
                Ok(freed)
            };
            let mut select =
                db.prepare("SELECT team, coalesce(sum(bytes), 0) FROM logs GROUP BY team")?;
            let teams = select.query_map([], |row| row.try_into())?;
            let mut teams = teams.collect::<Result<Vec<(String, i64)>, _>>()?;
            for (team, size) in &mut teams {
                *size -= delete_oldest(team, expired_before, i64::MAX)?.unwrap_or(0);
            }
            let total =
                |teams: &[(String, i64)]| teams.iter().map(|it| it.1).sum::<i64>().cast_unsigned();
            while total(&teams) > bytes
                && let Some((team, size)) = teams.iter_mut().max_by_key(|(_, size)| *size)
            {
                *size -= delete_oldest(team, i64::MAX, 1)?.unwrap_or(*size);
            }
            transaction.commit().map(|()| total(&teams))
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn old_logs_go_but_not_an_ancestors_and_a_full_node_takes_from_the_largest_team() {
        let folder = tempfile::tempdir().unwrap();
        let index = Index::open(folder.path().join("index.db"));
        let day = SignedDuration::from_hours(24);
        for (id, team, days_ago, ancestors) in [
            ("expired", "a", 9, vec![]),
            ("needed", "a", 9, vec![]),
            ("parent", "a", 9, vec![]),
            ("small", "b", 4, vec![]),
            ("older", "a", 3, vec![]),
            ("child", "a", 2, vec!["parent".to_owned()]),
        ] {
            let ended_at = Some(Timestamp::now() - day * days_ago);
            let (id, team) = (id.to_owned(), team.to_owned());
            std::fs::write(folder.path().join(&id), "").unwrap();
            index.add(
                &Summary { id, team, ended_at, ancestors, ..Summary::default() },
                true,
                Some(10),
            );
        }
        for (bytes, left) in [(100, "child needed older parent small"), (30, "needed parent small")]
        {
            let needed = HashSet::from(["needed".into()]);
            let total = index.sweep(folder.path().into(), (day * 7, bytes), needed).await.unwrap();
            let mut ids = Vec::from_iter(index.complete().await.unwrap());
            ids.sort();
            assert_eq!((ids.join(" "), total), (left.into(), 10 * ids.len() as u64));
        }
        assert_eq!(["expired", "needed"].map(|id| folder.path().join(id).exists()), [false, true]);
    }
}
