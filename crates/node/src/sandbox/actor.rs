//! The task that owns one sandbox. It takes requests from a queue, one at a time, and finishes
//! each whether or not its caller still waits.
//!
//! ```text
//!            snapshot, fork
//!              ┌───────┐        pause, the deadline, VM exit
//!              ▼       │      ───────────────────────►
//!  create ─► Running ──┘                                 Paused ◄─ snapshot, fork
//!              │              ◄───────────────────────     │
//!              │                 connect, or traffic       │ kill, or the end of
//!              └──────── kill, the deadline ───► Gone ◄────┘ its retention
//! ```
//!
//! A running sandbox that cannot be paused at its deadline is [frozen](super::frozen) instead.
//! One that is idle may be [set aside](super::aside), and still counts as running.
//!
//! A transition is written to the records before it is shown, and before the state that it leaves
//! is destroyed. So a crash finds the sandbox in one state or the other, and a failure leaves it
//! where it was.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::sync::{mpsc, watch};

use super::Services;
use super::aside::Aside;
use super::handle::{Access, Handle, View};
use crate::Blame;
use crate::capacity::Lease;
use crate::error::{Error, Result};
use crate::events::{Event, EventKind};
use crate::lifecycle::LifecycleEvent;
use crate::machine::Machine;
use crate::model::snapshot::Snapshot;
use crate::records::{Change, StateRecord};
use crate::{Pause, Retention, SandboxInfo, Shutdown};

/// How long a sandbox runs on when the pause at its deadline fails.
pub(super) const PAUSE_RETRY: Duration = Duration::from_secs(60);

/// Requests that can wait in the queue. Further callers wait for room.
const QUEUE: usize = 32;

pub(super) type Request = Box<dyn for<'a> FnOnce(&'a mut Actor) -> BoxFuture<'a, ()> + Send>;

pub(super) enum State {
    /// A rollback's new machine shares the lease of the one that it replaces.
    Running(Box<Machine>, Arc<Lease>),
    Aside(Box<Aside>, Arc<Lease>),
    Paused(Arc<Snapshot>),
    Gone,
}

pub(super) struct Actor {
    pub services: Arc<Services>,
    pub info: Arc<SandboxInfo>,
    pub state: State,
    /// Whether it is on its way to or from another node, so that traffic waits.
    pub moving: bool,
    /// Its pause does not expire before this, since the repository was away at the last attempt.
    pub expiry_put_off_until: Timestamp,
    /// When the request that it is working on was made.
    pub asked_at: Instant,
    /// When the repository last failed to answer a claim, and how.
    pub unanswered_claim: Option<(Instant, Error)>,
    /// Whether it has been captured to be set aside since it last started.
    pub was_aside: bool,
    view: watch::Sender<View>,
}

impl State {
    pub(super) fn record(&self) -> Option<StateRecord> {
        match self {
            Self::Running(machine, _) => Some(StateRecord::Running(machine.record())),
            Self::Aside(aside, _) => Some(StateRecord::Aside(aside.record())),
            Self::Paused(snapshot) => Some(StateRecord::Paused(snapshot.record())),
            Self::Gone => None,
        }
    }

    fn view(&self, info: &Arc<SandboxInfo>, was_aside: bool) -> View {
        let (access, stacks) = match self {
            Self::Running(machine, _) => {
                let access = if info.frozen { Access::Frozen } else { Access::Open };
                (access(machine.link().clone()), machine.stacks().cloned().collect())
            }
            Self::Aside(aside, _) => {
                (Access::Aside(aside.net.denials), aside.snapshot.stacks().cloned().collect())
            }
            Self::Paused(snapshot) => (Access::Closed, snapshot.stacks().cloned().collect()),
            Self::Gone => (Access::Closed, Vec::new()),
        };
        let pause = if let Self::Paused(snapshot) = self { Some(snapshot.clone()) } else { None };
        let connections = match self {
            Self::Running(machine, _) => Some(machine.link().net.log().clone()),
            Self::Aside(..) | Self::Paused(_) | Self::Gone => None,
        };
        let uncharged = match self {
            Self::Running(machine, _) if was_aside => machine.ram().cloned(),
            Self::Aside(aside, _) => aside.snapshot.memory.as_ref().map(|it| it.ram.clone()),
            _ => None,
        };
        View { info: info.clone(), access, stacks, uncharged, pause, connections }
    }
}

/// `duration` from now, or the end of time if that is sooner.
pub(super) fn from_now(duration: Duration) -> Timestamp {
    Timestamp::now().checked_add(duration).unwrap_or(Timestamp::MAX)
}

impl Actor {
    /// Makes a stored sandbox visible and gives it its task. An `adopted` guest may have been
    /// left frozen, and is initialized again before anything else reaches it.
    pub(super) fn spawn(
        services: &Arc<Services>,
        info: Arc<SandboxInfo>,
        state: State,
        adopted: bool,
    ) {
        let (requests, queue) = mpsc::channel(QUEUE);
        let (view, watcher) = watch::channel(state.view(&info, false));
        let handle = Arc::new(Handle::new(requests, watcher));
        let actor = Self {
            services: services.clone(),
            info,
            state,
            moving: false,
            expiry_put_off_until: Timestamp::MIN,
            asked_at: Instant::now(),
            unanswered_claim: None,
            was_aside: false,
            view,
        };
        if adopted {
            actor.hold_traffic();
        }
        services.history.take_up(&actor.info);
        actor.record_machine(adopted);
        services.table.insert(handle);
        services.summaries.report_change(&actor.info.id);
        services.lifetime.tasks.spawn(actor.run(queue, adopted));
    }

    async fn run(mut self, mut queue: mpsc::Receiver<Request>, adopted: bool) {
        if adopted {
            Box::pin(self.continue_adopted()).await;
        }
        self.watch_guest();
        let stopping = self.services.lifetime.stopping.clone();
        while !matches!(self.state, State::Gone) {
            Box::pin(self.note_init_failure()).await;
            let exited = self.exited();
            // Boxed, so that the thousands of sandboxes at rest do not each hold room for these.
            tokio::select! {
                biased;
                event = exited => Box::pin(self.keep_last_disk(event)).await,
                () = stopping.cancelled() => return Box::pin(self.shut_down()).await,
                () = until(self.deadline()) => Box::pin(self.expire()).await,
                () = until(self.wake_time()) => Box::pin(self.wake_for_timer()).await,
                Some(request) = queue.recv() => request(&mut self).await,
            }
        }
    }

    /// Has an adopted guest run on, or stay frozen.
    async fn continue_adopted(&mut self) {
        let State::Running(machine, _) = &self.state else { return };
        let cut = machine.link().net.connections_cut_by_restart();
        self.note_cut(cut, "the node restarted").await;
        if let Err(error) = self.freeze_or_run().await {
            tracing::warn!(sandbox = self.info.id, %error, "an adopted guest does not answer");
        }
        self.show();
    }

    pub(super) fn exited(&self) -> BoxFuture<'static, Event> {
        match &self.state {
            State::Running(machine, _) => machine.exited(),
            _ => Box::pin(std::future::pending()),
        }
    }

    fn deadline(&self) -> Option<Timestamp> {
        match &self.info.paused {
            Some(paused) => paused.expires_at.map(|time| time.max(self.expiry_put_off_until)),
            None if self.info.frozen => self.unasked_retention().expiry(self.info.end_at),
            None => Some(self.info.end_at),
        }
    }

    /// Tells readers the present state.
    pub(super) fn show(&self) {
        let mut view = self.state.view(&self.info, self.was_aside);
        if self.moving {
            view.access = Access::Changing;
        }
        let earlier = self.view.borrow().connections.clone();
        match (&view.connections, earlier) {
            (Some(log), Some(earlier)) if !Arc::ptr_eq(log, &earlier) => {
                log.continue_from(&earlier)
            }
            (None, earlier) => view.connections = earlier,
            _ => {}
        }
        self.view.send_replace(view);
        self.services.summaries.report_change(&self.info.id);
        self.services.table.changes.send(&self.info.id);
    }

    /// Has new traffic wait until the next [`Self::show`].
    pub(super) fn hold_traffic(&self) {
        self.view.send_modify(|view| view.access = Access::Changing);
    }

    /// Stores and shows a change that leaves the state as it is.
    pub(super) async fn update(&mut self, change: impl FnOnce(&mut SandboxInfo)) -> Result<()> {
        let mut info = SandboxInfo::clone(&self.info);
        change(&mut info);
        let mut changes = self.services.journal.changes(&info, self.state.record(), None);
        changes.extend(LifecycleEvent::for_update(&self.info, &info).map(Change::from));
        self.services.journal.records.write(changes).await?;
        self.info = Arc::new(info);
        self.show();
        Ok(())
    }

    /// Enters a state that is already stored, and stops the VM of the one it leaves.
    pub(super) async fn enter(&mut self, info: SandboxInfo, state: State) {
        self.was_aside &= info.paused.is_none();
        self.info = Arc::new(info);
        let left = std::mem::replace(&mut self.state, state);
        if matches!(self.state, State::Gone) {
            self.services.table.remove(&self.info.id);
        }
        self.show();
        self.record_machine(false);
        if matches!(self.state, State::Paused(_)) {
            self.share_history();
        }
        self.watch_guest();
        if let State::Running(machine, _lease) = left {
            machine.stop().await;
        }
    }

    async fn note_init_failure(&mut self) {
        if let Some(event) = self.machine().ok().and_then(|machine| machine.trust_failure.take()) {
            self.note(event).await;
        }
        if let Some(why) = self.machine().ok().and_then(|machine| machine.init_failure.take()) {
            self.note(Event::now(
                EventKind::GuestError,
                Blame::Guest,
                format!("at its boot, {why}"),
            ))
            .await;
        }
    }

    pub(super) async fn note(&self, event: Event) {
        self.services.journal.note(&self.info, event).await;
    }

    /// Ends the sandbox. This works on a full disk too, since it is how room is made.
    pub(super) async fn end(&mut self, event: impl Into<Option<Event>>) {
        let stored = self.services.journal.record(&self.info, None, event.into()).await;
        if !matches!(self.state, State::Gone) {
            self.services.history.end(&self.info);
        }
        self.enter(SandboxInfo::clone(&self.info), State::Gone).await;
        if stored.is_err()
            && let Err(error) =
                self.services.journal.records.write(vec![Change::End(self.info.id.clone())]).await
        {
            tracing::warn!(sandbox = self.info.id, %error, "cannot record a sandbox's end");
        }
    }

    async fn expire(&mut self) {
        self.asked_at = Instant::now();
        if self.info.is_at_rest() {
            return self.end_retention().await;
        }
        if !self.info.pauses_at_deadline {
            self.collect_incidents().await;
            return self.end(Event::asked(EventKind::Expired, "it reached its deadline")).await;
        }
        let how = Pause { disk_only: self.info.settings.auto_pause_disk_only, ..Pause::default() };
        let event = Event::asked(EventKind::Paused, "it reached its deadline");
        let at_rest = match self.pause(how, self.unasked_retention(), event).await {
            Err(Error::NotCapturable { blame, .. }) => self.freeze_in_place(blame).await,
            paused => paused,
        };
        if at_rest.is_err() {
            Arc::make_mut(&mut self.info).end_at = from_now(PAUSE_RETRY);
            self.show();
        }
    }

    /// How long it is kept after a pause that no request asked for.
    pub(super) fn unasked_retention(&self) -> Retention {
        let configured = self.services.config.auto_pause_retention_seconds;
        match (self.info.settings.retention, self.info.settings.auto_pause, configured) {
            (Retention::Default, None, Some(seconds)) => Retention::Seconds(seconds),
            (retention, ..) => retention,
        }
    }

    async fn shut_down(mut self) {
        if self.services.lifetime.shutdown() == Some(Shutdown::PauseSandboxes)
            && self.info.paused.is_none()
            && let Err(error) = self.pause_for_shutdown().await
        {
            tracing::warn!(sandbox = self.info.id, %error, "left running: it cannot be paused");
        }
        self.view.send_modify(|view| view.access = Access::Closed);
        if let State::Running(machine, _) = self.state {
            machine.detach();
        }
    }

    pub(super) fn machine(&mut self) -> Result<&mut Machine> {
        match &mut self.state {
            State::Running(machine, _) => Ok(machine),
            _ => Err(Error::Conflict(format!("sandbox {:?} is already paused", self.info.id))),
        }
    }
}

async fn until(time: Option<Timestamp>) {
    // Short enough for any timer, and to follow a change of the host's clock.
    const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
    let Some(time) = time else { return std::future::pending().await };
    while let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
        tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
    }
}
