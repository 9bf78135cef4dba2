//! Requests about existing sandboxes. Each is handed to the sandbox's own task (see [`actor`]).

mod actor;
mod create;
mod crowd;
mod download;
mod failures;
mod flush;
mod fresh;
mod frozen;
mod handle;
mod launch;
mod moving;
mod pool;
mod receipts;
mod recover;
mod rollback;
mod shared;
mod spread;
mod starting;
mod takeover;
#[cfg(test)]
mod tests;
mod transitions;
mod types;
mod upkeep;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ortet_net::{Denials, Policy};
use ortet_store::Stack;

use self::actor::{Actor, from_now};
pub(crate) use self::create::{Descent, mounts};
pub use self::crowd::multiply_paused;
pub(crate) use self::handle::Handle;
pub(crate) use self::pool::Pool;
pub use self::receipts::{Receipt, Repeat, Reply};
pub(crate) use self::shared::Offers;
pub use self::starting::StartingState;
pub use self::types::*;
pub use self::upkeep::Drained;
use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::meters::Operation;
use crate::templates::NewSnapshot;
use crate::{Node, SnapshotInfo};

/// The least time that a sandbox woken by traffic runs for.
const AUTO_RESUME_TIME: Duration = Duration::from_secs(300);

impl Node {
    fn handle(&self, id: &str) -> Option<Arc<Handle>> {
        self.0.sandboxes.read().get(id).cloned()
    }

    fn owned(&self, team: &str, id: &str) -> Result<Arc<Handle>> {
        let own = self.handle(id).filter(|sandbox| sandbox.info().team == team);
        own.ok_or_else(|| match self.0.db.last_event(team, id) {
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
        self.check_running().err().unwrap_or_else(|| Error::no_sandbox(id))
    }

    /// One of the team's sandboxes, running or paused.
    pub fn sandbox(&self, team: &str, id: &str) -> Result<Arc<SandboxInfo>> {
        Ok(self.owned(team, id)?.info())
    }

    /// All of the team's sandboxes, in no order.
    pub fn sandboxes(&self, team: &str) -> Vec<Arc<SandboxInfo>> {
        let all = self.0.sandboxes.read();
        all.values().map(|sandbox| sandbox.info()).filter(|info| info.team == team).collect()
    }

    /// The stacks of all paused sandboxes, or of all running ones.
    pub(crate) fn sandbox_stacks(&self, paused: bool) -> Vec<Stack> {
        let all = self.0.sandboxes.read();
        let chosen = all.values().filter(|sandbox| sandbox.info().paused.is_some() == paused);
        chosen.flat_map(|sandbox| sandbox.stacks()).collect()
    }

    /// Why a sandbox cannot be resumed or captured at present, if one of its layers is missing.
    pub fn unavailable(&self, id: &str) -> Option<String> {
        self.handle(id)?.missing_layer(&self.0.host.layers)
    }

    /// Any team's sandbox, for a caller that will check its tokens.
    pub fn peek(&self, id: &str) -> Option<Arc<SandboxInfo>> {
        self.handle(id).map(|sandbox| sandbox.info())
    }

    /// Some sandbox, of any team, that `matches`.
    pub fn find(&self, mut matches: impl FnMut(&SandboxInfo) -> bool) -> Option<Arc<SandboxInfo>> {
        let all: Vec<_> = self.0.sandboxes.read().values().map(|sandbox| sandbox.info()).collect();
        all.into_iter().find(|info| matches(info))
    }

    /// The way into a sandbox. A paused one is resumed if it asked for that, and else not found.
    pub async fn route(&self, id: &str) -> Result<Route> {
        let sandbox = self.handle(id).ok_or_else(|| Error::no_sandbox(id))?;
        let mut link = sandbox.link().await;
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
                actor.hear_last_words().await;
                actor.end(Event::asked(EventKind::Killed, "it was deleted")).await;
                Ok(())
            })
        })
        .await?;
        self.report_room(team).await;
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
        self.report_room(team).await;
        Ok(())
    }

    /// Has a sandbox running, and tells whether that took a resume.
    pub async fn wake(&self, team: &str, id: &str, how: Wake) -> Result<(Arc<SandboxInfo>, bool)> {
        let was_here = self.handle(id).is_some();
        let wake = || self.ask_unchecked(team, id, move |actor| Box::pin(actor.wake_anywhere(how)));
        match wake().await {
            // The copy here was stale, and the node that took it over may have paused it again.
            Err(Error::NotFound(_)) if was_here => wake().await,
            woken => woken,
        }
    }

    /// Stores a sandbox's present state as a template, durably. The sandbox goes on as it was.
    pub async fn snapshot(
        &self,
        team: &str,
        id: &str,
        name: Option<&str>,
        disk_only: bool,
        repeat: Option<Repeat>,
    ) -> Result<SnapshotInfo> {
        let new = NewSnapshot::parse(team, name, repeat.as_ref())?;
        if let Some(earlier) = self.made_earlier(&new).await? {
            return Ok(earlier);
        }
        self.check_storage(team)?;
        let stored = self
            .ask(team, id, move |actor| {
                Box::pin(async move {
                    let (snapshot, cost) =
                        actor.clone_source(disk_only, Operation::Snapshot).await?;
                    let mut stopwatch = actor.node.0.host.meters.stopwatch(Operation::Snapshot);
                    let stored = actor.node.keep_snapshot_of(&actor.info, new, snapshot).await;
                    let stored = actor.account_for(stored, "a snapshot").await?;
                    stopwatch.lap("flush");
                    actor.note(Event::asked(EventKind::Snapshotted, &stored.id)).await;
                    Ok(SnapshotInfo { cost: Some(cost), ..stored })
                })
            })
            .await?;
        // Outside the sandbox's task, which is free for forks and pauses meanwhile.
        let mut stopwatch = self.0.host.meters.stopwatch(Operation::Snapshot);
        self.publish_snapshot(team, &stored.id).await?;
        stopwatch.lap("publish");
        Ok(stored)
    }

    /// Has a sandbox run on from a snapshot, with its own id, tokens and settings. One that was
    /// paused then has `timeout` to run. After a failure it is as it was.
    pub async fn rollback(
        &self,
        team: &str,
        id: &str,
        reference: &str,
        timeout: Duration,
    ) -> Result<Arc<SandboxInfo>> {
        self.take_over(team, id).await?;
        let runtime = self.owned(team, id)?.info().runtime;
        self.look_for(team, reference).await;
        if self.snapshots(team, None, Some(reference)).is_empty() {
            return Err(Error::NotFound(format!("snapshot {reference:?} was not found")));
        }
        let to = self.startable(team, reference, SizeRequest::default(), Some(runtime)).await?;
        let event = Event::asked(EventKind::RolledBack, format!("to {reference}"));
        self.ask(team, id, move |actor| Box::pin(actor.roll_back(to, event, timeout))).await
    }

    /// Replaces what a sandbox may reach. It holds from the return, and after a resume or fork.
    pub async fn set_egress(&self, team: &str, id: &str, policy: Policy) -> Result<()> {
        policy.validate().map_err(|error| Error::Invalid(error.to_string()))?;
        self.ask(team, id, move |actor| Box::pin(actor.set_egress(policy))).await
    }

    /// Changes how long a sandbox is kept once paused, counted from the pause.
    pub async fn set_retention(&self, team: &str, id: &str, retention: Retention) -> Result<()> {
        self.ask(team, id, move |actor| Box::pin(actor.set_retention(retention))).await
    }

    /// What has happened to a sandbox, oldest first. This works for a day after it has ended.
    pub async fn events(&self, team: &str, id: &str) -> Result<Vec<Event>> {
        if let Ok(sandbox) = self.owned(team, id) {
            self.catch_up(&sandbox).await;
        }
        let events = self.0.db.events(team, id).await?;
        if events.is_empty() { Err(Error::no_sandbox(id)) } else { Ok(events) }
    }

    /// What the network policy has refused since the sandbox last started; `None` while paused.
    pub async fn denials(&self, team: &str, id: &str) -> Result<Option<Denials>> {
        Ok(self.owned(team, id)?.link().await.map(|link| link.net.denials()))
    }
}
