//! Takes histories to other nodes, by way of the repository.
//!
//! A node uploads the logs of a sandbox and of its ancestors whenever another node could go on from
//! it: at a pause, at a snapshot, and at a fork that is spread. A node that goes on from one fetches
//! them. Both merge what they have with what they find, so the order does not matter.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use ortet_history::Content;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::HistoryLogs;
use crate::error::{Context, Result, blocking};
use crate::model::SandboxInfo;
use crate::model::snapshot::MIB;
use crate::repository::at_most;

/// The least time between two rounds, in which changes add up.
const INTERVAL: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 4;
/// How long a move or a shutdown waits for its uploads.
const PATIENCE: Duration = Duration::from_secs(5);
/// A collection may delete an upload in time, so the node does not count on one for long.
const UPLOADS_REMEMBERED: Duration = Duration::from_secs(600);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Task {
    Upload { team: String, id: String },
    Fetch { id: String },
}

#[derive(Default)]
pub(super) struct Sharing {
    /// Each with the time when it was last asked for. It stays until it has been done since.
    due: Mutex<HashMap<Task, Instant>>,
    asked: Notify,
    /// The size that each log had when it was uploaded.
    uploaded: Mutex<HashMap<String, (Instant, u64)>>,
}

/// A sandbox and its ancestors, without the snapshots among those.
fn line_of(id: &str, ancestors: &[String]) -> Vec<String> {
    let sandboxes = ancestors.iter().filter(|it| uuid::Uuid::try_parse(it).is_err());
    sandboxes.cloned().chain([id.to_owned()]).collect()
}

fn unpacked(stored: &[u8]) -> Vec<u8> {
    // What is damaged is replaced by the next upload.
    zstd::decode_all(stored).unwrap_or_default()
}

impl HistoryLogs {
    fn ask_for(&self, tasks: impl Iterator<Item = Task>) {
        if self.services.repository.is_some() && self.services.config.enabled {
            self.sharing.due.lock().extend(tasks.map(|task| (task, Instant::now())));
            self.sharing.asked.notify_one();
        }
    }

    /// Uploads the history of the sandbox `id` in the background.
    pub(crate) fn upload_soon(&self, team: &str, id: &str, ancestors: &[String]) {
        let upload = |id| Task::Upload { team: team.into(), id };
        self.ask_for(line_of(id, ancestors).into_iter().map(upload));
    }

    /// The same, and waits a little for it, since the node may be about to go.
    pub(crate) async fn upload_before_move(self: &Arc<Self>, info: &SandboxInfo) {
        self.upload_soon(&info.team, &info.id, &info.ancestors);
        let line = line_of(&info.id, &info.ancestors);
        self.work_briefly(move |task| matches!(task, Task::Upload { id, .. } if line.contains(id)))
            .await;
    }

    /// Does the uploads that are due, as far as a node that is stopping can wait for them.
    pub(super) async fn upload_before_stop(self: &Arc<Self>) {
        self.work_briefly(|task| matches!(task, Task::Upload { .. })).await;
    }

    /// Fetches what other nodes have recorded, before the repository's copies expire.
    pub(super) fn fetch_soon(&self, info: &SandboxInfo) {
        let mut line = line_of(&info.id, &info.ancestors);
        line.retain(
            |id| if *id == info.id { info.moves > 0 } else { !self.folder.join(id).exists() },
        );
        self.ask_for(line.into_iter().map(|id| Task::Fetch { id }));
    }

    pub(crate) async fn keep_sharing(self: Arc<Self>) {
        loop {
            self.sharing.asked.notified().await;
            self.sharing.uploaded.lock().retain(|_, (time, _)| time.elapsed() < UPLOADS_REMEMBERED);
            if !self.work(|_| true).await {
                tokio::time::sleep(10 * INTERVAL).await;
                self.sharing.asked.notify_one();
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn work_briefly(self: &Arc<Self>, is_wanted: impl Fn(&Task) -> bool + Send + 'static) {
        let logs = self.clone();
        let _ = at_most(PATIENCE, async move { Ok(logs.work(is_wanted).await) }).await;
    }

    /// Gives whether all succeeded. It stops at the first failure.
    async fn work(self: &Arc<Self>, is_wanted: impl Fn(&Task) -> bool) -> bool {
        let due =
            Vec::from_iter(self.sharing.due.lock().keys().filter(|it| is_wanted(it)).cloned());
        let attempts = due.into_iter().map(|task| self.clone().attempt(task));
        let outcomes = stream::iter(Vec::from_iter(attempts)).buffer_unordered(AT_ONCE);
        outcomes.all(std::future::ready).await
    }

    async fn attempt(self: Arc<Self>, task: Task) -> bool {
        let began = Instant::now();
        let outcome = match &task {
            Task::Upload { team, id } => self.upload(team, id).await,
            Task::Fetch { id } => self.fetch(id).await,
        };
        let mut due = self.sharing.due.lock();
        match &outcome {
            Ok(()) if due.get(&task).is_some_and(|asked| *asked <= began) => _ = due.remove(&task),
            Ok(()) => {}
            Err(error) => tracing::warn!(%error, "cannot share a history with other nodes yet"),
        }
        outcome.is_ok()
    }

    async fn upload(self: &Arc<Self>, team: &str, id: &str) -> Result<()> {
        let Some(repository) = &self.services.repository else { return Ok(()) };
        let (logs, name, events) = (self.clone(), id.to_owned(), self.events(team, id).await?);
        let lines = blocking(move || {
            if let Some(open) = logs.get(&name) {
                open.collect();
                open.recorder.save_output();
                open.recorder.log.merge(events).doing("write a history")?;
            }
            logs.with_log(&name, |log| log.read()).doing("read a history")
        });
        let lines = lines.await?;
        let size = lines.len() as u64;
        if size == 0 || self.sharing.uploaded.lock().get(id).is_some_and(|it| it.1 == size) {
            return Ok(());
        }
        let limit = usize::try_from(self.services.config.sandbox_mb * MIB).unwrap_or(usize::MAX);
        let merged = move |stored: &[u8]| {
            let content = Content::parse(&[&unpacked(stored)[..], &lines].concat());
            zstd::encode_all(&content.shrunk(limit).into_bytes()[..], 0)
        };
        let (name, retention) = (id.to_owned(), self.retention().unsigned_abs());
        repository.call(move |to| to.update_history(&name, retention, merged)).await?;
        self.sharing.uploaded.lock().insert(id.into(), (Instant::now(), size));
        Ok(())
    }

    /// Adds what the repository has to the node's own log.
    pub(super) async fn fetch(self: &Arc<Self>, id: &str) -> Result<()> {
        let Some(repository) = &self.services.repository else { return Ok(()) };
        let (logs, id, name) = (self.clone(), id.to_owned(), id.to_owned());
        let Some(stored) = repository.call(move |from| from.history(&name)).await? else {
            return Ok(());
        };
        blocking(move || {
            let content = Content::parse(&unpacked(&stored));
            let Some(summary) = content.summary.clone() else { return Ok(()) };
            let bytes = logs.with_log(&id, |log| log.merge(content).map(|()| log.bytes()));
            let bytes = bytes.doing("write a history")?;
            let open = logs.open.read();
            if !open.contains_key(&id) {
                logs.list_closed(&summary, false, bytes);
            }
            Ok(())
        })
        .await
    }
}
