//! Pausing, resuming and capturing, as a sandbox's own task does them.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use ortet_net::PolicyChange;

use super::actor::{Actor, State, from_now};
use crate::capacity::Lease;
use crate::error::{Error, Result};
use crate::events::{Event, EventKind};
use crate::machine::{Afterwards, Capture, Captured, Freezing, Launch, Machine, Purpose};
use crate::meters::Operation;
use crate::model::snapshot::{Snapshot, sync_stacks};
use crate::{CaptureCost, Pause, Paused, Retention, RuntimeName, SandboxInfo, Wake};

/// How a pause counts the connections that it ends.
#[derive(PartialEq)]
enum Cuts {
    /// Its own event explains them.
    Expected,
    /// They are the platform's failure.
    Blamed,
}

impl Actor {
    /// Returns once the pause is durable and the machine is gone. After a failure the guest runs on.
    pub(super) async fn pause(&mut self, how: Pause, keep: Retention, event: Event) -> Result<()> {
        self.collect_incidents().await;
        let freezing = if how.require_healthy_guest { Freezing::Required } else { Freezing::Tried };
        if how.disk_only {
            let flushed =
                self.pause_with(true, Freezing::Required, keep, event.clone(), Cuts::Expected);
            match flushed.await {
                // Its unsynced files are only in its RAM, so that is kept.
                Err(Error::GuestUnresponsive(_)) if !how.require_healthy_guest => {}
                paused => return paused,
            }
        }
        self.pause_with(false, freezing, keep, event, Cuts::Expected).await
    }

    /// Pauses it because the node is stopping or being drained, which `why` says.
    pub(super) async fn pause_for_node(&mut self, why: &str) -> Result<()> {
        self.collect_incidents().await;
        let (keep, event) = (self.info.settings.retention, Event::asked(EventKind::Paused, why));
        self.pause_with(false, Freezing::Tried, keep, event, Cuts::Blamed).await
    }

    /// Pauses it because the node is stopping, and the host may be next. If its memory cannot be
    /// captured, its disks still are.
    pub(super) async fn pause_for_shutdown(&mut self) -> Result<()> {
        let paused = self.pause_for_node("the node stopped").await;
        let Err(Error::NotCapturable { blame, .. }) = paused else { return paused };
        let why = "the node stopped and its memory could not be captured, so only its disk is kept";
        let (keep, event) =
            (self.info.settings.retention, Event::now(EventKind::Paused, blame, why));
        self.pause_with(true, Freezing::Required, keep, event, Cuts::Blamed).await
    }

    /// Pauses a guest without asking anything of it.
    pub(super) async fn pause_as_it_is(&mut self, keep: Retention, event: Event) -> Result<()> {
        self.pause_with(false, Freezing::Skipped, keep, event, Cuts::Expected).await
    }

    async fn pause_with(
        &mut self,
        disk_only: bool,
        freezing: Freezing,
        keep: Retention,
        event: Event,
        cuts: Cuts,
    ) -> Result<()> {
        if !matches!(self.state, State::Aside(..)) {
            self.machine()?;
        }
        self.hold_traffic();
        let (afterwards, operation) = (Afterwards::Hold, Operation::Pause);
        let how = Capture { disk_only, freezing, afterwards, operation };
        let paused = self.try_pause(how, keep, event, cuts).await;
        self.show();
        self.with_blame(paused, "a pause").await
    }

    async fn try_pause(
        &mut self,
        how: Capture,
        keep: Retention,
        event: Event,
        cuts: Cuts,
    ) -> Result<()> {
        let (snapshot, frozen) = match self.capture_while_aside(how.disk_only).await? {
            Some(snapshot) => (snapshot, true),
            None => {
                // It may just have been brought back.
                self.hold_traffic();
                self.machine()?.capture(how).await.map(|it| (it.snapshot, it.frozen))?
            }
        };
        let why = event.detail.clone();
        let (disk_only, services) = (how.disk_only, self.services.clone());
        let mut stopwatch = services.meters.stopwatch(how.operation);

        let now = Timestamp::now();
        let (expires_at, time_left) = (keep.expiry(now), self.info.time_left());
        let paused =
            Paused { disk_only, unresponsive: !frozen, crashed: false, expires_at, time_left };
        let info = SandboxInfo {
            end_at: now,
            paused: Some(paused),
            frozen: false,
            ..(*self.info).clone()
        };
        let state = State::Paused(Arc::new(snapshot.clone()));
        let stored = async {
            // A fork does not wait for the flush of its capture, which the child keeps for diffs.
            let kept = snapshot.stacks().chain(info.whole_start_stacks(&services.layers));
            let kept = kept.cloned().collect();
            sync_stacks(&services.layers, kept).await?;
            services
                .journal
                .record(&info, state.record(), Some(Event { time: Timestamp::now(), ..event }))
                .await?;
            services.journal.records.sync().await
        };
        if let Err(error) = stored.await {
            if let Ok(machine) = self.machine() {
                machine.resume_after_capture(how).await?;
            }
            // The record may say "paused" without being durable.
            let _ = self.update(|_| {}).await;
            return Err(error);
        }
        if cuts == Cuts::Blamed {
            let open = self.machine().map_or(0, |it| it.link().net.open_connections());
            self.note_cut(open, &why).await;
        }
        stopwatch.lap("flush");
        self.enter(info, state).await;
        stopwatch.lap("stop");
        Ok(())
    }

    /// Gives the running sandbox, and whether it had to be resumed.
    pub(super) async fn wake(&mut self, how: Wake) -> Result<(Arc<SandboxInfo>, bool)> {
        let (size, has_memory) = match &self.state {
            // As on E2B, a sandbox that runs ignores the size, and its answer says which it has.
            _ if !self.info.is_at_rest() => (self.info.size, true),
            state => (
                self.services.capacity.size(how.size, self.info.size)?,
                !matches!(state, State::Paused(snapshot) if snapshot.memory.is_none()),
            ),
        };
        self.info.settings.ceiling.check(size)?;
        if size != self.info.size && has_memory && !how.disk_only {
            return Err(self.cannot_resize());
        }
        if self.info.frozen && how.disk_only {
            let event = Event::asked(EventKind::Paused, "to be resumed from its disk");
            let disks = Pause { disk_only: true, ..Pause::default() };
            self.pause(disks, self.unasked_retention(), event).await?;
        } else if self.info.frozen {
            return self.thaw(how).await.map(|()| (self.info.clone(), true));
        }
        let id = &self.info.id;
        let State::Paused(snapshot) = &self.state else {
            if how.must_be_paused {
                return Err(Error::Conflict(format!("sandbox {id:?} is already running")));
            }
            self.set_deadline(from_now(how.timeout).max(self.info.end_at)).await?;
            return Ok((self.info.clone(), false));
        };
        self.services.capacity.runtimes.check(&self.info.team, self.info.runtime)?;
        if !how.disk_only {
            self.info.check_not_crashed()?;
        }
        let snapshot = Snapshot::clone(snapshot);
        let info = SandboxInfo { size, paused: None, ..(*self.info).clone() };
        self.with_blame(self.check_layers_before_claim(how.disk_only), "a resume").await?;
        let (began, activity) = (Instant::now(), self.services.meters.activity.clone());
        let claimed = self.claim_to_run(&info).await;
        let (lease, _claim) = claimed.inspect_err(|it| activity.count_refusal(&info.team, it))?;
        self.hold_traffic();
        let resumed = self.resume(snapshot, info, lease, how).await;
        match &resumed {
            Ok(()) => activity.count_start(&self.info.team, began.elapsed()),
            Err(error) => activity.count_refusal(&self.info.team, error),
        }
        self.show();
        self.with_blame(resumed, "a resume").await.map(|()| (self.info.clone(), true))
    }

    fn cannot_resize(&self) -> Error {
        let why = match self.info.runtime {
            RuntimeName::Vm => "its VM has no device that adds CPUs or RAM to a running guest",
            RuntimeName::Process => "its processes would go on seeing their old CPUs and RAM",
        };
        Error::Invalid(format!(
            "sandbox {:?} was paused with its memory, so it keeps its size: {why}. Resume it with \
             memory set to false to boot its disk at another size",
            self.info.id
        ))
    }

    async fn resume(
        &mut self,
        mut from: Snapshot,
        mut info: SandboxInfo,
        lease: Arc<Lease>,
        how: Wake,
    ) -> Result<()> {
        let launch = Launch::sandbox(&info, Operation::Resume);
        if how.disk_only {
            let (disks, is_whole) =
                self.services.machines.flush_disks(from, launch.clone()).await?;
            if !is_whole && !how.accept_loss {
                return Err(Error::Conflict(format!(
                    "sandbox {:?} cannot flush its disk, so files that it had not synced would be \
                     lost with its memory. Fork it with memory set to false, which leaves it as it \
                     is, or set acceptLoss",
                    info.id
                )));
            }
            from = disks;
        }
        from.layout.size = info.size;
        let machine = Machine::start(&self.services.machines, &from, &launch).await?;
        let mut stopwatch = self.services.meters.stopwatch(launch.operation);
        info.restart_clock(&how);
        let state = State::Running(Box::new(machine), lease);
        let detail = if from.memory.is_some() { "with its memory" } else { "from its disk" };
        let event = Event::asked(EventKind::Resumed, detail);
        self.services.journal.record(&info, state.record(), Some(event)).await?;
        stopwatch.lap("record");
        self.enter(info, state).await;
        Ok(())
    }

    /// The sandbox as it is now, fit to be cloned. It stays in the state it was in.
    pub(super) async fn clone_source(
        &mut self,
        disk_only: bool,
        operation: Operation,
    ) -> Result<(Snapshot, CaptureCost)> {
        if let State::Paused(snapshot) = &self.state {
            let snapshot = Snapshot::clone(snapshot);
            if disk_only {
                let who = Launch::sandbox(&self.info, operation);
                let disks = self.services.machines.without_memory(snapshot, who).await;
                return Ok((self.with_blame(disks, "a flush").await?, CaptureCost::default()));
            }
            self.info.check_not_crashed()?;
            if snapshot.memory.as_ref().is_some_and(|memory| !memory.frozen) {
                return Err(Error::GuestUnresponsive(format!(
                    "sandbox {:?} did not freeze when it was paused, so its clones could not be \
                     made distinct; resume it first",
                    self.info.id
                )));
            }
            return Ok((snapshot, CaptureCost::default()));
        }
        if let Some(snapshot) = self.capture_while_aside(disk_only).await? {
            return Ok((snapshot, CaptureCost::default()));
        }
        let (freezing, afterwards) = (Freezing::Required, Afterwards::Run);
        let captured =
            self.machine()?.capture(Capture { disk_only, freezing, afterwards, operation }).await;
        let Captured { snapshot, cost, .. } = self.with_blame(captured, "a capture").await?;
        self.show();
        Ok((snapshot, cost))
    }

    pub(super) async fn set_deadline(&mut self, end_at: Timestamp) -> Result<()> {
        if self.info.is_at_rest() {
            let id = &self.info.id;
            return Err(Error::Conflict(format!("sandbox {id:?} is paused; resume it first")));
        }
        if end_at == self.info.end_at {
            return Ok(());
        }
        self.update(|info| info.end_at = end_at).await
    }

    pub(super) async fn set_retention(&mut self, retention: Retention) -> Result<()> {
        self.check_layers_before_claim(false)?;
        let _claim = self.claim().await?;
        self.update(|info| {
            info.settings.retention = retention;
            if let Some(paused) = &mut info.paused {
                paused.expires_at = retention.expiry(info.end_at);
            }
        })
        .await?;
        self.services.journal.records.sync().await
    }

    /// Stored first: if the server dies in between, the next one applies it.
    pub(super) async fn set_egress(&mut self, change: PolicyChange) -> Result<()> {
        self.check_layers_before_claim(false)?;
        let _claim = self.claim().await?;
        let before = self.info.settings.egress.clone();
        let policy = before.clone().with(&change);
        policy.validate().map_err(|error| Error::Invalid(error.to_string()))?;
        if let State::Running(machine, _) = &mut self.state
            && !self.info.frozen
        {
            machine.trust_proxy(&policy, Purpose::Sandbox).await?;
        }
        self.update(|info| info.settings.egress = policy).await?;
        let State::Running(machine, _) = &self.state else {
            return self.services.journal.records.sync().await;
        };
        let applied = machine.link().net.set_policy(&self.info.settings.egress);
        if applied.is_err() {
            self.update(|info| info.settings.egress = before).await?;
        }
        applied.map_err(Error::of_network("change the sandbox's network policy"))
    }
}
