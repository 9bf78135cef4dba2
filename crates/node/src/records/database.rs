//! The node's records: JSON rows and sandbox events in one SQLite file.
//!
//! A write survives the death of the process at once, and a power cut after [`Records::sync`]. Keeping
//! the two apart keeps disk flushes off the start path, and out from under the connection's lock.
//! For the same reason, [checkpoints](super::checkpoints) and [pruning](super::pruning) run in the
//! background.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use rusqlite::ErrorCode::DiskFull;
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::checkpoints::Checkpoints;
use super::lifecycle::LifecycleRow;
use super::{EventRecord, Record, Versioned};
use crate::error::{Context, Error, Result, blocking};
use crate::events::Event;

const FORMAT_VERSION: i64 = 1;

/// Disk space set aside for each of the two files, so that a full disk leaves room to record that,
/// and to delete sandboxes.
const SPARE_BYTES: u64 = 8 << 20;

const SCHEMA: &str = "
    CREATE TABLE records (kind TEXT, id TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, id));
    CREATE TABLE events (sandbox TEXT NOT NULL, team TEXT NOT NULL, body TEXT NOT NULL);
    CREATE INDEX events_by_sandbox ON events (sandbox);
    CREATE TABLE ended (sandbox TEXT PRIMARY KEY, time INTEGER NOT NULL);";

/// The first release made its databases without this.
const LATER_INDEXES: &str = "CREATE INDEX IF NOT EXISTS ended_by_time ON ended (time)";

/// What a row describes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Sandbox,
    Template,
    BuildLog,
    CachedDisk,
    Setting,
    PublishedTemplate,
    Offer,
    Receipt,
    Secrets,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Template => "template",
            Self::BuildLog => "build_log",
            Self::CachedDisk => "cached_disk",
            Self::Setting => "setting",
            Self::PublishedTemplate => "published_template",
            Self::Offer => "offer",
            Self::Receipt => "receipt",
            Self::Secrets => "secrets",
        }
    }
}

/// One part of a transaction.
pub(crate) enum Change {
    Put(Kind, String, String),
    Delete(Kind, String),
    Event {
        sandbox: String,
        team: String,
        event: Event,
    },
    /// Removes a sandbox's record and starts the countdown on its events.
    End(String),
    Lifecycle(LifecycleRow),
}

impl Change {
    pub(crate) fn put(kind: Kind, id: &str, value: &impl Serialize) -> Self {
        Self::Put(kind, id.to_owned(), json(value))
    }

    fn sandbox_of_event(&self) -> Option<&String> {
        if let Self::Event { sandbox, .. } = self { Some(sandbox) } else { None }
    }

    /// About how many pages it adds to the log: one for the row, one for its index, and its text.
    fn pages(&self) -> usize {
        match self {
            Self::Put(.., body) => 2 + body.len() / 4096,
            Self::Lifecycle(row) => 3 + row.body.len() / 4096,
            _ => 2,
        }
    }
}

pub(super) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(&Versioned(value))
        .expect("records hold only strings, numbers and string-keyed maps")
}

pub(super) fn parse<T: DeserializeOwned>(body: &str) -> serde_json::Result<T> {
    serde_json::from_str(body).map(|Versioned(record)| record)
}

#[derive(Clone)]
pub(crate) struct Records(pub(super) Arc<Database>);

pub(super) struct Database {
    pub connection: Mutex<Connection>,
    pub checkpoints: Checkpoints,
    /// The sandboxes that have got events since the last pruning. `None` until the first pruning,
    /// which looks at all sandboxes.
    pub with_new_events: Mutex<Option<HashSet<String>>>,
    /// For reads that may take long.
    pub reader: Arc<tokio::sync::Mutex<Connection>>,
    /// The teams that have got lifecycle events since the webhooks were last told.
    pub lifecycle_teams: Mutex<HashSet<String>>,
    pub lifecycle_written: tokio::sync::Notify,
    /// SQLite's write-ahead log. It takes no locks on this file, so a second descriptor is safe.
    log: File,
    /// The database itself. Closing this would drop SQLite's lock, so it is closed last.
    pub file: File,
}

impl Records {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let what = format!("open the node's records in {}", path.display());
        // It holds tokens, and the folder may be one that others can read. SQLite copies this mode to
        // its other files.
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        let file = file.doing(&what)?;
        set_aside(&file);
        let connection = connect(path).doing(&what)?;
        match connection.query_row("PRAGMA user_version", [], |row| row.get(0)).doing(&what)? {
            0 => connection
                .execute_batch(&format!(
                    "BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
                ))
                .doing(&what)?,
            FORMAT_VERSION => {}
            other => {
                return Err(Error::Platform(format!(
                    "{} has format version {other}, and this ortet reads only version \
                     {FORMAT_VERSION}; run the newer ortet that wrote it",
                    path.display()
                )));
            }
        }
        let checkpoints = Checkpoints::new(connect(path).doing(&what)?);
        let mut log = path.as_os_str().to_owned();
        log.push("-wal");
        let log = File::options().write(true).open(log).doing(&what)?;
        // A full disk must not keep the node from starting, and only pruning is slower without it.
        if let Err(error) = connection.execute_batch(LATER_INDEXES) {
            tracing::warn!(%error, "cannot add an index to the node's records");
        }
        set_aside(&log);
        let later_tables = [super::lifecycle::SCHEMA, super::webhook::SCHEMA].concat();
        connection.execute_batch(&format!("BEGIN; {later_tables} COMMIT;")).doing(&what)?;
        let (connection, with_new_events) = (Mutex::new(connection), Mutex::default());
        let reader = Arc::new(connect(path).doing(&what)?.into());
        let (lifecycle_teams, lifecycle_written) = Default::default();
        Ok(Self(Arc::new(Database {
            connection,
            checkpoints,
            with_new_events,
            reader,
            lifecycle_teams,
            lifecycle_written,
            log,
            file,
        })))
    }

    /// Applies all of `changes` or none.
    pub(crate) async fn write(&self, changes: Vec<Change>) -> Result<()> {
        let db = self.0.clone();
        blocking(move || {
            tracing::trace!("writing records");
            let mut applied = apply(&mut db.connection.lock(), &changes);
            if applied.as_ref().is_err_and(|it| it.sqlite_error_code() == Some(DiskFull)) {
                // After a whole checkpoint, SQLite writes over the old log.
                db.checkpoint_alone();
                applied = apply(&mut db.connection.lock(), &changes);
            }
            tracing::trace!("wrote records");
            if let Some(sandboxes) = &mut *db.with_new_events.lock() {
                sandboxes.extend(changes.iter().filter_map(Change::sandbox_of_event).cloned());
            }
            for change in &changes {
                if let Change::Lifecycle(row) = change {
                    db.lifecycle_teams.lock().insert(row.team.clone());
                    db.lifecycle_written.notify_one();
                }
            }
            if db.checkpoints.count(changes.iter().map(Change::pages).sum()) {
                tokio::task::spawn_blocking(move || db.checkpoint());
            }
            applied.doing("write the node's records")
        })
        .await
    }

    /// Makes every earlier write durable.
    pub(crate) async fn sync(&self) -> Result<()> {
        let db = self.0.clone();
        blocking(move || db.log.sync_data().doing("flush the node's records")).await
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, kind: Kind, id: &str) -> Result<Option<T>> {
        let what = format!("read the {} record {id}", kind.name());
        let query = "SELECT body FROM records WHERE kind = ?1 AND id = ?2";
        let body: Option<String> = (self.0.connection.lock())
            .query_row(query, [kind.name(), id], |row| row.get(0))
            .optional()
            .doing(&what)?;
        body.map(|body| parse(&body).doing(&what)).transpose()
    }

    pub(crate) fn all<T: DeserializeOwned>(&self, kind: Kind) -> Result<Vec<T>> {
        self.select("SELECT body FROM records WHERE kind = ?1", &[kind.name()])
            .doing(format!("read the {} records", kind.name()))
    }

    /// A sandbox's events, oldest first.
    pub(crate) async fn events(&self, team: &str, sandbox: &str) -> Result<Vec<Event>> {
        let (db, team, sandbox) = (self.clone(), team.to_owned(), sandbox.to_owned());
        let query = "SELECT body FROM events WHERE sandbox = ?1 AND team = ?2 ORDER BY rowid";
        let select = move || db.select(query, &[&sandbox, &team]).doing("read a sandbox's events");
        blocking(select).await.map(|events: Vec<EventRecord>| events.value())
    }

    /// The last that is known of a sandbox.
    pub(crate) fn last_event(&self, team: &str, sandbox: &str) -> Option<Event> {
        let query =
            "SELECT body FROM events WHERE sandbox = ?1 AND team = ?2 ORDER BY rowid DESC LIMIT 1";
        self.select::<EventRecord>(query, &[sandbox, team]).ok()?.pop().map(|event| event.value())
    }

    fn select<T: DeserializeOwned>(
        &self,
        query: &str,
        values: &[&str],
    ) -> Result<Vec<T>, Box<dyn std::error::Error>> {
        let connection = self.0.connection.lock();
        let mut statement = connection.prepare_cached(query)?;
        let bodies = statement
            .query_map(rusqlite::params_from_iter(values), |row| row.get::<_, String>(0))?;
        bodies.map(|body| Ok(parse(&body?)?)).collect()
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    // This VFS locks the file against other processes, and keeps the log's index in memory. SQLite
    // would otherwise map a file for that index, which can kill the process on a full disk.
    let connection = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-excl")?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;",
    )?;
    Ok(connection)
}

/// A disk that is full already, or cannot do this, is no reason not to start.
pub(super) fn set_aside(file: &File) {
    let end = file.metadata().map_or(0, |metadata| metadata.len());
    let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, end, SPARE_BYTES);
}

fn apply(connection: &mut Connection, changes: &[Change]) -> rusqlite::Result<()> {
    const DELETE: &str = "DELETE FROM records WHERE kind = ?1 AND id = ?2";
    let transaction = connection.transaction()?;
    let run = |query: &str, values: &[&dyn rusqlite::ToSql]| {
        transaction.prepare_cached(query)?.execute(values)
    };
    for change in changes {
        match change {
            Change::Put(kind, id, body) => {
                run("REPLACE INTO records VALUES (?1, ?2, ?3)", params![kind.name(), id, body])
            }
            Change::Delete(kind, id) => run(DELETE, params![kind.name(), id]),
            Change::Event { sandbox, team, event } => {
                let body = json(&EventRecord::of(event));
                run("INSERT INTO events VALUES (?1, ?2, ?3)", params![sandbox, team, body])
            }
            Change::Lifecycle(row) => row.append(&transaction),
            Change::End(id) => {
                run(DELETE, params![Kind::Sandbox.name(), id])?;
                run("REPLACE INTO ended VALUES (?1, ?2)", params![id, Timestamp::now().as_second()])
            }
        }?;
    }
    transaction.commit()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::{Blame, EventKind};
    use crate::records::ReceiptRecord;

    fn event(sandbox: &str) -> Change {
        let event = Event::asked(EventKind::Created, "");
        Change::Event { sandbox: sandbox.into(), team: "a".into(), event }
    }

    #[tokio::test]
    async fn records_survive_reopening() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("node.db");
        for round in 0..3 {
            let db = Records::open(&path).unwrap();
            assert_eq!(db.all::<usize>(Kind::Setting).unwrap().len(), round);
            db.write(vec![Change::put(Kind::Setting, &round.to_string(), &round)]).await.unwrap();
            db.sync().await.unwrap();
        }
    }

    #[tokio::test]
    async fn no_number_of_a_guests_events_pushes_out_the_platforms() {
        let dir = tempfile::tempdir().unwrap();
        let db = Records::open(&dir.path().join("node.db")).unwrap();
        let flood = std::iter::repeat_n((EventKind::PidLimit, Blame::Guest), 1500);
        let all = [(EventKind::StorageError, Blame::Platform)].into_iter().chain(flood);
        let change = |(kind, blame)| {
            let event = Event::now(kind, blame, "");
            Change::Event { sandbox: "one".into(), team: "a".into(), event }
        };
        db.write(all.map(change).collect()).await.unwrap();
        db.prune_events(Timestamp::UNIX_EPOCH).await.unwrap();
        let kept = db.events("a", "one").await.unwrap();
        assert_eq!((kept[0].blame, kept.len()), (Blame::Platform, 1001));
    }

    #[tokio::test]
    async fn space_is_still_set_aside_after_a_checkpoint() {
        use std::os::unix::fs::MetadataExt;
        let dir = tempfile::tempdir().unwrap();
        let db = Records::open(&dir.path().join("node.db")).unwrap();
        db.write(vec![Change::put(Kind::Setting, "a", &"x".repeat(5 << 20))]).await.unwrap();
        db.0.checkpoint();
        let file = db.0.file.metadata().unwrap();
        assert!(file.len() > 5 << 20 && file.blocks() * 512 >= file.len() + SPARE_BYTES);
    }

    #[tokio::test]
    async fn writes_go_on_during_a_checkpoint_and_the_log_does_not_grow_for_ever() {
        let dir = tempfile::tempdir().unwrap();
        let db = Records::open(&dir.path().join("node.db")).unwrap();
        let write =
            || db.write(vec![Change::put(Kind::Setting, "a", &crate::random::id().repeat(50_000))]);
        let checkpoint = db.0.checkpoints.hold();
        for _ in 0..8 {
            write().await.unwrap();
        }
        drop(checkpoint);
        db.0.checkpoint();
        let size = db.0.log.metadata().unwrap().len();
        write().await.unwrap();
        assert_eq!(db.0.log.metadata().unwrap().len(), size);
    }

    #[tokio::test]
    async fn later_prunings_look_at_the_sandboxes_that_have_new_events() {
        let dir = tempfile::tempdir().unwrap();
        let db = Records::open(&dir.path().join("node.db")).unwrap();
        for _ in 0..2 {
            db.write((0..1200).map(|_| event("one")).collect()).await.unwrap();
            db.prune_events(Timestamp::UNIX_EPOCH).await.unwrap();
            assert_eq!(db.events("a", "one").await.unwrap().len(), 1000);
        }
    }

    #[tokio::test]
    async fn only_old_receipts_are_pruned() {
        let dir = tempfile::tempdir().unwrap();
        let db = Records::open(&dir.path().join("node.db")).unwrap();
        let put = |made_at: i64| {
            let (request, sandboxes, reply) = Default::default();
            let receipt = ReceiptRecord { request, sandboxes, reply, made_at };
            Change::put(Kind::Receipt, &made_at.to_string(), &receipt)
        };
        db.write(vec![put(10), put(30)]).await.unwrap();
        db.prune_receipts(Timestamp::from_second(20).unwrap()).await.unwrap();
        let kept = db.all::<ReceiptRecord>(Kind::Receipt).unwrap();
        assert_eq!(kept.iter().map(|receipt| receipt.made_at).collect::<Vec<_>>(), [30]);
    }

    #[test]
    fn a_newer_format_is_refused_by_number() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("node.db");
        Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
        let error = Records::open(&path).err().unwrap().to_string();
        assert!(error.contains("format version 99"), "{error}");
    }

    #[tokio::test]
    async fn events_belong_to_their_team_and_outlive_their_sandbox_for_a_while() {
        let dir = tempfile::tempdir().unwrap();
        let db = Records::open(&dir.path().join("node.db")).unwrap();
        db.write(vec![event("gone"), event("alive"), Change::End("gone".into())]).await.unwrap();
        assert!(db.events("b", "gone").await.unwrap().is_empty());

        db.prune_events(Timestamp::UNIX_EPOCH).await.unwrap();
        assert_eq!(db.events("a", "gone").await.unwrap().len(), 1);
        db.prune_events(Timestamp::MAX).await.unwrap();
        assert!(db.events("a", "gone").await.unwrap().is_empty());
        assert_eq!(db.events("a", "alive").await.unwrap().len(), 1);
    }
}
