//! Sandboxes that count as running, and have no machine because they had nothing to do.
//!
//! ```text
//!           idle, and its memory is wanted
//!  Running ───────────────────────────────► Aside ── pause, the deadline ──► Paused
//!          ◄───────────────────────────────   │ ▲
//!             traffic, or a timer is near     └─┘ snapshot, fork
//! ```
//!
//! Nothing in an idle guest runs until traffic comes or a timer goes off. So its capture, with the
//! clocks advanced, is the state that it would be in at any moment before either. Whatever leaves
//! that in doubt keeps the sandbox where it is.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use ortet_net::NetMemory;
use ortet_store::{Layers, MappedStack};

use super::actor::{Actor, State, from_now};
use super::handle::Handle;
use crate::capacity::WakeCause;
use crate::error::{Context, Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::machine::{Afterwards, Capture, Freezing, Launch, Machine};
use crate::meters::Operation;
use crate::model::snapshot::Snapshot;
use crate::records::AsideRecord;
use crate::{RuntimeName, SandboxInfo};

/// A sandbox is back this long before a timer, and earlier still if its capture was slow.
const WAKE_LEAD: Duration = Duration::from_secs(2);

/// A timer that is nearer than this keeps a sandbox where it is.
const NEAR: Duration = Duration::from_secs(5);

/// A timer may go off this late on any busy machine.
const TOLERATED_DELAY: SignedDuration = SignedDuration::from_secs(1);

/// The time between attempts to bring a sandbox back for a timer: after one that has waited for room
/// in vain, after one that has failed, and after a failure when it is too late anyway.
const RETRY_FOR_ROOM: Duration = Duration::from_millis(10);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(1);
const RETRY_AFTER_EVENT: Duration = Duration::from_secs(30);

const CAPTURE: Capture = Capture {
    disk_only: false,
    freezing: Freezing::Required,
    afterwards: Afterwards::Hold,
    operation: Operation::SetAside,
};

pub(super) struct Aside {
    pub snapshot: Snapshot,
    stopped_at: Timestamp,
    /// When its first timer goes off, and when it is to be brought back for that.
    timer: Option<(Timestamp, Timestamp)>,
    pub net: NetMemory,
    /// Whether an event tells of a failure to bring it back.
    has_failed: bool,
    _reservation: Option<Box<dyn Any + Send + Sync>>,
    /// Keeps its relatives from merging the layers that it will share with them again.
    _mapped: Option<MappedStack>,
}

/// How an attempt to set a sandbox aside ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt {
    Done,
    Busy,
    /// It was captured, or that was tried, in vain.
    Wasted,
}

impl Aside {
    pub(super) fn record(&self) -> AsideRecord {
        AsideRecord {
            snapshot: self.snapshot.record(),
            stopped_at: self.stopped_at,
            timer: self.timer,
            boot_id: ortet_vmm::boot_id(),
        }
    }

    /// Like any running sandbox it does not outlive its host, since nothing of it was flushed.
    pub(super) fn recover(record: &AsideRecord, layers: &Layers) -> Result<Self> {
        if record.boot_id != ortet_vmm::boot_id() {
            return Err("the host has restarted").doing("find its VM");
        }
        let snapshot = record.snapshot.hold(layers);
        Ok(Self {
            _mapped: mapped(&snapshot),
            snapshot,
            stopped_at: record.stopped_at,
            timer: record.timer,
            net: NetMemory::default(),
            has_failed: false,
            _reservation: None,
        })
    }
}

fn mapped(snapshot: &Snapshot) -> Option<MappedStack> {
    snapshot.memory.as_ref().map(|memory| memory.ram.clone().into())
}

fn after(time: Timestamp, wait: Duration) -> Option<Timestamp> {
    time.checked_add(wait).ok()
}

impl Actor {
    /// Gives up the machine, if the sandbox is idle and nobody has used it since `unused_since`.
    pub(super) async fn set_aside(
        &mut self,
        sandbox: &Arc<Handle>,
        unused_since: Instant,
    ) -> Attempt {
        let State::Running(machine, _) = &mut self.state else { return Attempt::Busy };
        let link = machine.link().clone();
        let had_no_traffic = || link.net.last_used().is_none_or(|at| at <= unused_since);
        // In this order, since a request is counted as a connection before it stops wanting.
        let is_unused = || !sandbox.is_wanted() && had_no_traffic();
        let asked_at = Timestamp::now();
        let idle = if self.info.frozen || !is_unused() { None } else { machine.idleness().await };
        let Some(idle) = idle.filter(|idle| idle.next_timer.is_none_or(|left| left > NEAR)) else {
            return Attempt::Busy;
        };
        // The history takes no programs from before the present machine's start.
        if !self.services.watcher().catch_up(sandbox).await && idle.has_programs {
            return Attempt::Busy;
        }
        // A request either finds the traffic held, or is seen by the check that follows.
        self.hold_traffic();
        let due = idle.next_timer.and_then(|left| after(asked_at, left));
        let outcome = match is_unused() {
            true => self.try_set_aside(due, had_no_traffic).await,
            false => Ok(Attempt::Busy),
        };
        self.show();
        outcome.unwrap_or_else(|error| {
            tracing::debug!(sandbox = self.info.id, %error, "it cannot be set aside");
            Attempt::Wasted
        })
    }

    /// A request that comes meanwhile waits, and then brings it back. That advances the guest's
    /// clocks by the time that it was held, which letting a VM run on would not.
    async fn try_set_aside(
        &mut self,
        due: Option<Timestamp>,
        had_no_traffic: impl Fn() -> bool,
    ) -> Result<Attempt> {
        let State::Running(machine, lease) = &mut self.state else { return Ok(Attempt::Busy) };
        let (services, began, clock) = (self.services.clone(), Timestamp::now(), Instant::now());
        let snapshot = machine.capture(CAPTURE).await?.snapshot;
        self.was_aside = true;
        let mut stopwatch = services.meters.stopwatch(CAPTURE.operation);
        let stored = async {
            let Some(copy) = machine.idle_copy().await else { return Ok(Err(Attempt::Wasted)) };
            let due = due.into_iter().chain(copy.next_timer.and_then(|it| after(began, it))).min();
            let lead = WAKE_LEAD + 2 * clock.elapsed();
            if due.is_some_and(|due| due < from_now(lead)) {
                return Ok(Err(Attempt::Wasted));
            }
            // This proves that it can be done.
            services.machines.caught_up(&snapshot, copy.stopped_at).await?;
            if !had_no_traffic() {
                return Ok(Err(Attempt::Busy));
            }
            let aside = Aside {
                _mapped: mapped(&snapshot),
                snapshot,
                stopped_at: copy.stopped_at,
                timer: due.map(|due| (due, due - lead)),
                net: machine.link().net.memory(),
                has_failed: false,
                _reservation: copy.reservation,
            };
            let state = State::Aside(Box::new(aside), lease.clone());
            services.journal.record(&self.info, state.record(), None).await.map(|()| Ok(state))
        };
        let outcome = match stored.await {
            Ok(Ok(state)) => {
                stopwatch.lap("record");
                self.enter(SandboxInfo::clone(&self.info), state).await;
                stopwatch.lap("stop");
                return Ok(Attempt::Done);
            }
            Ok(Err(attempt)) => Ok(attempt),
            Err(error) => Err(error),
        };
        let launch = Launch::sandbox(&self.info, CAPTURE.operation);
        self.machine()?.resume_after_capture(CAPTURE).await?;
        // This sets a VM's wall clock.
        self.machine()?.initialize_guest(&launch).await.and(outcome)
    }

    /// When it is to be brought back for a timer.
    pub(super) fn wake_time(&self) -> Option<Timestamp> {
        let State::Aside(aside, _) = &self.state else { return None };
        aside.timer.map(|(_, wake_at)| wake_at)
    }

    pub(super) async fn wake_for_timer(&mut self) {
        if let Err(error) = self.bring_back_for(WakeCause::Timer).await
            && let State::Aside(aside, _) = &mut self.state
        {
            let retry = match error {
                Error::NoRoom(_) => RETRY_FOR_ROOM,
                _ if aside.has_failed => RETRY_AFTER_EVENT,
                _ => RETRY_AFTER_FAILURE,
            };
            aside.timer = aside.timer.map(|(due, _)| (due, from_now(retry)));
        }
    }

    /// Gives it a machine again, if it is set aside. After a failure it still is.
    pub(super) async fn bring_back(&mut self) -> Result<()> {
        Box::pin(self.bring_back_for(WakeCause::Request(self.asked_at))).await
    }

    async fn bring_back_for(&mut self, cause: WakeCause) -> Result<()> {
        let State::Aside(aside, lease) = &mut self.state else { return Ok(()) };
        let (services, due) = (self.services.clone(), aside.timer.map(|(due, _)| due));
        let launch = Launch::sandbox(&self.info, Operation::Wake);
        let mut answering = Duration::ZERO;
        let started = async {
            let from = (&aside.snapshot, aside.stopped_at);
            let machine = Machine::bring_back(&services.machines, from, &launch, cause).await?;
            let mut stopwatch = services.meters.stopwatch(launch.operation);
            machine.link().net.recall(&aside.net);
            // A guest can be slow to answer, so only the node's own part counts as delay.
            answering = machine.link().made_at.elapsed();
            let state = State::Running(Box::new(machine), lease.clone());
            services.journal.record(&self.info, state.record(), None).await?;
            stopwatch.lap("record");
            Ok(state)
        };
        let started = started.await.map_err(not_the_guests);
        let delay = due.map(|due| (Timestamp::now() - answering).duration_since(due));
        let delay = delay.filter(|delay| *delay > TOLERATED_DELAY);
        let (blame, what) = match (&started, delay) {
            (Ok(_), Some(delay)) => {
                (Blame::Platform, format!("came back {} s late for a timer", delay.as_secs()))
            }
            (Err(error), _) if cause != WakeCause::Timer || delay.is_some() => {
                let blame = error.cause().map_or(Blame::Platform, |(_, blame)| blame);
                (blame, format!("cannot be brought back: {error}"))
            }
            // It may yet be in time.
            _ => return self.come_back(started).await,
        };
        if !std::mem::replace(&mut aside.has_failed, true) {
            let detail = format!("it was set aside while idle, and {what}");
            self.note(Event::now(EventKind::WakeFailed, blame, detail)).await;
        }
        self.come_back(started).await
    }

    async fn come_back(&mut self, started: Result<State>) -> Result<()> {
        let state = started?;
        if let Some(sandbox) = self.services.table.handle(&self.info.id) {
            self.services.watcher().repeat_last_sample(&sandbox);
        }
        self.was_aside = true;
        self.enter(SandboxInfo::clone(&self.info), state).await;
        Ok(())
    }

    /// What a capture would give now, if the sandbox is set aside. A VM's unsynced files are only in
    /// its RAM, so for its disks it is brought back instead.
    pub(super) async fn capture_while_aside(
        &mut self,
        disk_only: bool,
    ) -> Result<Option<Snapshot>> {
        if disk_only && self.info.runtime == RuntimeName::Vm {
            self.bring_back().await?;
        }
        let State::Aside(aside, _) = &self.state else { return Ok(None) };
        Ok(Some(match disk_only {
            true => aside.snapshot.clone().files_only(),
            false => self.services.machines.caught_up(&aside.snapshot, aside.stopped_at).await?,
        }))
    }
}

/// The guest did not ask to be set aside, and answered just before.
fn not_the_guests(error: Error) -> Error {
    match error.cause() {
        Some((_, Blame::Guest)) => {
            let (kind, message) = (EventKind::WakeFailed, error.to_string());
            Error::Machine { kind, blame: Blame::Unknown, message }
        }
        _ => error,
    }
}
