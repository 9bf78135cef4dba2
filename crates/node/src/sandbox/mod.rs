//! The node's sandboxes. Each has a task of its own (see [`actor`]), and every request about a
//! sandbox is handed to that task.

mod actor;
mod aside;
mod claims;
mod download;
mod drain;
mod failures;
mod frozen;
mod handle;
mod idle_guard;
mod launch;
mod memory_guard;
mod moving;
mod reclaiming;
mod recording;
mod recover;
mod rollback;
mod storage_watch;
mod summaries;
mod table;
#[cfg(test)]
mod tests;
mod transitions;
mod volume_guard;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ortet_net::{ConnectionLog, Denials, PolicyChange};
use ortet_store::Layers;

use self::actor::{Actor, from_now};
pub use self::drain::{Drain, Drained};
use self::handle::Handle;
pub(crate) use self::idle_guard::IdleGuard;
pub(crate) use self::launch::NewSandboxes;
pub(crate) use self::memory_guard::MemoryGuard;
pub(crate) use self::storage_watch::watch_storage;
pub use self::summaries::Summaries;
pub use self::table::SandboxTable;
pub(crate) use self::volume_guard::VolumeGuard;
use crate::SandboxConfig;
use crate::capacity::Capacity;
use crate::cluster::Membership;
use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::history::HistoryLogs;
use crate::journal::Journal;
use crate::lifetime::Lifetime;
use crate::machine::Machines;
use crate::meters::{Meters, Operation};
use crate::model::snapshot::Snapshot;
use crate::model::{
    Pause, Retention, Route, Sample, SandboxInfo, SnapshotInfo, StartingPoint, Wake,
};
use crate::ownership::PauseSharing;
use crate::pool::Pool;

/// The least time that a sandbox woken by traffic runs for.
const AUTO_RESUME_TIME: Duration = Duration::from_secs(300);

/// What a sandbox's task uses.
pub(crate) struct Services {
    pub node_id: String,
    pub table: Arc<SandboxTable>,
    pub journal: Journal,
    pub history: Arc<HistoryLogs>,
    pub capacity: Arc<Capacity>,
    pub machines: Arc<Machines>,
    pub layers: Layers,
    pub config: SandboxConfig,
    pub meters: Meters,
    pub summaries: Summaries,
    pub cluster: Membership,
    /// Present if other nodes can take over pauses.
    pub ownership: Option<Arc<dyn PauseSharing>>,
    pub lifetime: Lifetime,
}

/// Takes requests about a node's sandboxes.
pub struct Sandboxes {
    services: Arc<Services>,
    pool: Arc<Pool>,
}

impl Sandboxes {
    pub(crate) fn new(services: Services, pool: &Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { services: Arc::new(services), pool: pool.clone() })
    }

    fn owned(&self, team: &str, id: &str) -> Result<Arc<Handle>> {
        let own = self.services.table.handle(id).filter(|sandbox| sandbox.info().team == team);
        own.ok_or_else(|| match self.services.journal.records.last_event(team, id) {
            Some(Event { time, detail, .. }) => Error::NotFound(format!(
                "{}: it ended here at {time:.0} ({}); `ortet events {id}` has its history",
                Error::no_sandbox(id),
                detail.lines().next().unwrap_or_default(),
            )),
            None => Error::no_sandbox(id),
        })
    }

    async fn ask<T: Send + 'static>(
        &self,
        team: &str,
        id: &str,
        work: impl for<'a> FnOnce(&'a mut Actor) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.drop_if_taken(team, id).await;
        self.ask_unchecked(team, id, work).await
    }

    /// For work that finds out by itself whether another node has taken the sandbox.
    async fn ask_unchecked<T: Send + 'static>(
        &self,
        team: &str,
        id: &str,
        work: impl for<'a> FnOnce(&'a mut Actor) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.take_over(team, id).await?;
        self.owned(team, id)?.ask(work).await.unwrap_or_else(|| Err(self.unreachable(id)))
    }

    /// A stopping node must not say that a sandbox is gone.
    fn unreachable(&self, id: &str) -> Error {
        self.services.lifetime.check_running().err().unwrap_or_else(|| Error::no_sandbox(id))
    }

    /// One of the team's sandboxes, running or paused.
    pub fn get(&self, team: &str, id: &str) -> Result<Arc<SandboxInfo>> {
        Ok(self.owned(team, id)?.info())
    }

    /// Why a sandbox cannot be resumed or captured at present, if one of its layers is missing.
    pub fn unavailable(&self, id: &str) -> Option<String> {
        self.services.table.handle(id)?.missing_layer(&self.services.layers)
    }

    /// Whether a running sandbox has been set aside, until it is needed.
    pub fn is_set_aside(&self, id: &str) -> bool {
        self.services.table.handle(id).is_some_and(|sandbox| sandbox.is_aside())
    }

    /// The way into a sandbox. A paused one is resumed if it asked for that, and else not found.
    pub async fn route(&self, id: &str) -> Result<Route> {
        let sandbox = self.services.table.handle(id).ok_or_else(|| Error::no_sandbox(id))?;
        let _wanted = sandbox.want();
        let mut link = sandbox.link().await;
        if link.is_none() && !sandbox.info().is_at_rest() {
            sandbox.ask(|actor| Box::pin(actor.bring_back())).await.transpose()?;
            link = sandbox.link().await;
        }
        let info = sandbox.info();
        if link.is_none()
            && info.settings.auto_resume
            && (info.frozen || info.paused.is_some_and(|p| !p.disk_only && !p.unresponsive))
        {
            let wake = Wake { timeout: AUTO_RESUME_TIME, ..Wake::default() };
            self.wake(&info.team, id, wake).await?;
            link = sandbox.link().await;
        }
        let link = link.ok_or_else(|| self.unreachable(id))?;
        let (agent, closed) = (link.agent.clone(), link.closed.clone());
        Ok(Route { info: sandbox.info(), agent, closed, open: link.net.count_connection().into() })
    }

    /// Deletes a sandbox, running or paused. Returns once its VMM is gone.
    pub async fn kill(&self, team: &str, id: &str) -> Result<()> {
        self.ask(team, id, |actor| {
            Box::pin(async move {
                let _claim = actor.claim().await?;
                actor.collect_incidents().await;
                actor.end(Event::asked(EventKind::Killed, "it was deleted")).await;
                Ok(())
            })
        })
        .await?;
        self.services.summaries.report_room(team).await;
        Ok(())
    }

    /// Puts the deadline `timeout` from now, even if that is sooner than it was.
    pub async fn set_timeout(&self, team: &str, id: &str, timeout: Duration) -> Result<()> {
        self.ask(team, id, move |actor| Box::pin(actor.set_deadline(from_now(timeout)))).await
    }

    /// Puts the deadline at least `duration` from now.
    pub async fn refresh(&self, team: &str, id: &str, duration: Duration) -> Result<()> {
        self.ask(team, id, move |actor| {
            let end_at = from_now(duration).max(actor.info.end_at);
            Box::pin(actor.set_deadline(end_at))
        })
        .await
    }

    /// Stores a sandbox durably and stops its VMM. After a failure it runs on.
    pub async fn pause(&self, team: &str, id: &str, how: Pause) -> Result<()> {
        self.ask(team, id, move |actor| {
            Box::pin(async move {
                let not_paused = |error: Error| Error::NotPaused(error.to_string());
                actor.info.check_not_crashed().map_err(not_paused)?;
                let event = Event::asked(EventKind::Paused, "on request");
                match actor.pause(how, actor.info.settings.retention, event).await {
                    Err(
                        error @ (Error::GuestUnresponsive(_)
                        | Error::NotCapturable { blame: Blame::Guest, .. }),
                    ) => Err(not_paused(error)),
                    paused => paused,
                }
            })
        })
        .await?;
        self.services.summaries.report_room(team).await;
        Ok(())
    }

    /// Has a sandbox running, and tells whether that took a resume.
    pub async fn wake(&self, team: &str, id: &str, how: Wake) -> Result<(Arc<SandboxInfo>, bool)> {
        let was_here = self.services.table.handle(id).is_some();
        let wake = || self.ask_unchecked(team, id, move |actor| Box::pin(actor.wake_anywhere(how)));
        match wake().await {
            // The copy here was stale, and the node that took it over may have paused it again.
            Err(Error::NotFound(_)) if was_here => wake().await,
            woken => woken,
        }
    }

    /// Describes a sandbox, and captures it if `wanted` says so. The sandbox goes on as it was.
    pub(crate) async fn capture_if(
        &self,
        (team, id): (&str, &str),
        (disk_only, operation): (bool, Operation),
        wanted: impl FnOnce(&SandboxInfo) -> Result<bool> + Send + 'static,
    ) -> Result<(Arc<SandboxInfo>, Option<Snapshot>)> {
        self.ask(team, id, move |actor| {
            Box::pin(async move {
                let captured = match wanted(&actor.info)? {
                    true => Some(actor.clone_source(disk_only, operation).await?.0),
                    false => None,
                };
                Ok((actor.info.clone(), captured))
            })
        })
        .await
    }

    /// A sandbox's disks as they are now. The sandbox goes on as it was.
    pub(crate) async fn capture_disks(
        &self,
        team: &str,
        id: &str,
        why: Operation,
    ) -> Result<Snapshot> {
        Ok(self.ask(team, id, move |actor| Box::pin(actor.clone_source(true, why))).await?.0)
    }

    /// A sandbox's pause, or else its disks as they are now. The sandbox goes on as it was.
    pub(crate) async fn files(
        &self,
        team: &str,
        id: &str,
        why: Operation,
    ) -> Result<(Arc<SandboxInfo>, Snapshot)> {
        self.ask(team, id, move |actor| {
            Box::pin(async move {
                let snapshot = match &actor.state {
                    actor::State::Paused(snapshot) => Snapshot::clone(snapshot),
                    _ => actor.clone_source(true, why).await?.0,
                };
                Ok((actor.info.clone(), snapshot))
            })
        })
        .await
    }

    /// Captures a sandbox and has `keep` store that, even if the caller stops waiting.
    pub(crate) async fn snapshot<Kept: Future<Output = Result<SnapshotInfo>> + Send + 'static>(
        &self,
        team: &str,
        id: &str,
        disk_only: bool,
        keep: impl FnOnce(Arc<SandboxInfo>, Snapshot) -> Kept + Send + 'static,
    ) -> Result<SnapshotInfo> {
        self.ask(team, id, move |actor| {
            Box::pin(async move {
                let (snapshot, cost) = actor.clone_source(disk_only, Operation::Snapshot).await?;
                let mut stopwatch = actor.services.meters.stopwatch(Operation::Snapshot);
                let stored = keep(actor.info.clone(), snapshot).await;
                let stored = actor.with_blame(stored, "a snapshot").await?;
                stopwatch.lap("flush");
                actor.note(Event::asked(EventKind::Snapshotted, &stored.id)).await;
                actor.share_history();
                Ok(SnapshotInfo { cost: Some(cost), ..stored })
            })
        })
        .await
    }

    /// See [`Snapshots::roll_back`](crate::Snapshots::roll_back). `name` is what the caller called `to`.
    pub(crate) async fn roll_back(
        &self,
        (team, id): (&str, &str),
        (name, to): (&str, StartingPoint),
        timeout: Duration,
    ) -> Result<Arc<SandboxInfo>> {
        let event = Event::asked(EventKind::RolledBack, format!("to {name}"));
        self.ask(team, id, move |actor| Box::pin(actor.roll_back(to, event, timeout))).await
    }

    /// Changes what a sandbox may reach. It holds from the return, and after a resume or fork.
    pub async fn set_egress(&self, team: &str, id: &str, change: PolicyChange) -> Result<()> {
        self.ask(team, id, move |actor| Box::pin(actor.set_egress(change))).await
    }

    /// Changes how long a sandbox is kept once paused, counted from the pause.
    pub async fn set_retention(&self, team: &str, id: &str, retention: Retention) -> Result<()> {
        self.ask(team, id, move |actor| Box::pin(actor.set_retention(retention))).await
    }

    /// What has happened to a sandbox, oldest first. This works for a day after it has ended.
    pub async fn events(&self, team: &str, id: &str) -> Result<Vec<Event>> {
        if let Ok(sandbox) = self.owned(team, id) {
            self.services.watcher().catch_up(&sandbox).await;
        }
        let events = self.services.journal.records.events(team, id).await?;
        if events.is_empty() { Err(Error::no_sandbox(id)) } else { Ok(events) }
    }

    /// The sandbox's recent samples, oldest first. They are kept in memory only.
    pub async fn metrics(&self, team: &str, id: &str) -> Result<Vec<Sample>> {
        let sandbox = self.owned(team, id)?;
        if sandbox.is_aside() {
            self.services.watcher().repeat_last_sample(&sandbox);
        } else if sandbox.samples.lock().is_empty() {
            self.services.watcher().catch_up(&sandbox).await;
        }
        Ok(sandbox.samples.lock().iter().cloned().collect())
    }

    /// Whether a paused sandbox would outlive this node. `None` if it runs, or there is no repository.
    pub fn is_published(&self, info: &SandboxInfo) -> Option<bool> {
        info.paused.and(self.services.ownership.as_ref()).map(|it| it.is_published(&info.id))
    }

    /// Where the sandbox has connected while it has been on this server.
    pub fn connections(&self, team: &str, id: &str) -> Result<Arc<ConnectionLog>> {
        Ok(self.owned(team, id)?.connections())
    }

    /// What the network policy has refused since the sandbox last started; `None` while paused.
    pub async fn denials(&self, team: &str, id: &str) -> Result<Option<Denials>> {
        Ok(self.owned(team, id)?.denials().await)
    }
}
