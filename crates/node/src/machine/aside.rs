//! Stopping an idle machine, and starting it again as if it had run meanwhile.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ortet_agent_client::Idle;
use ortet_store::Stack;

use super::start::new_holder;
use super::{Launch, Machine, Machines};
use crate::RuntimeName;
use crate::capacity::{WakeCause, releasing_turn_when};
use crate::error::{Context, Result, blocking};
use crate::model::snapshot::{DeviceState, MIB, Snapshot};
use crate::runtime::IdleCopy;

impl Machines {
    /// The capture that an idle guest would give now, from the one that it gave at `stopped_at`.
    pub(crate) async fn caught_up(
        &self,
        snapshot: &Snapshot,
        stopped_at: Timestamp,
    ) -> Result<Snapshot> {
        const WHAT: &str = "advance the sandbox's clocks";
        let runtime = self.runtimes.get(snapshot.layout.runtime)?.clone();
        let mut snapshot = snapshot.clone();
        blocking(move || {
            let memory = snapshot.memory.as_mut().ok_or("it has no memory").doing(WHAT)?;
            let time = Duration::try_from(Timestamp::now().duration_since(stopped_at));
            let guest = (&memory.origin.capturer, snapshot.layout.size);
            let state =
                runtime.advance_clocks(guest, memory.devices.unpack()?, time.unwrap_or_default());
            let state = state.ok_or("they are not where they should be").doing(WHAT)?;
            memory.devices = DeviceState::pack(&state)?;
            Ok(snapshot)
        })
        .await
    }
}

impl Machine {
    /// `None` if the guest is at work, or if this machine could not come back unnoticed.
    pub(crate) async fn idleness(&mut self) -> Option<Idle> {
        let runtime = self.machines.runtimes.get(self.layout.runtime).ok()?;
        if !runtime.can_advance_clocks(&self.origin.capturer) {
            return None;
        }
        // Others can change a volume's files, and wait for its locks.
        let has_volumes = !self.layout.volumes.is_empty();
        let idle = self.instance.idleness(&self.link.agent).await;
        idle.filter(|idle| idle.is_vacant || !has_volumes)
    }

    /// The RAM image that it was started on or last captured into.
    pub(crate) fn ram(&self) -> Option<&Stack> {
        self.own.ram.as_ref()
    }

    /// Call this while a capture of its memory still holds it. `None` if that found it at work.
    pub(crate) async fn idle_copy(&mut self) -> Option<IdleCopy> {
        self.instance.idle_copy().await
    }

    /// Like [`Self::start`], for a guest whose clocks have stood still since `stopped_at`.
    pub(crate) async fn bring_back(
        machines: &Arc<Machines>,
        (from, stopped_at): (&Snapshot, Timestamp),
        launch: &Launch,
        cause: WakeCause,
    ) -> Result<Self> {
        let mut stopwatch = machines.services.meters.stopwatch(launch.operation);
        from.check_present(&machines.services.layers)?;
        // A VM takes its memory as it touches it, and a container all at once, from an unpacked dump.
        let dump = from.memory.as_ref().filter(|_| from.layout.runtime == RuntimeName::Process);
        let mib = dump.map_or(0, |dump| 2 * dump.ram.size / MIB);
        let (_tickets, turn) = machines.services.capacity.admit_wake(mib, cause).await?;
        let (from, holder) = (machines.caught_up(from, stopped_at).await?, new_holder(launch));
        stopwatch.lap("admission");
        let start = Box::pin(Self::start_admitted(machines, &from, launch, &holder, stopwatch));
        releasing_turn_when(&mut Some(turn), machines.stalled(&holder, &from), start).await
    }
}
