//! Replaces a sandbox's state with a snapshot's, under the same id.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::actor::{Actor, State, from_now};
use crate::SandboxInfo;
use crate::error::{Error, Result};
use crate::events::Event;
use crate::machine::{Launch, Machine};
use crate::meters::Operation;
use crate::model::StartingPoint;

impl Actor {
    /// The old machine is stopped only once the new one answers and is recorded.
    pub(super) async fn roll_back(
        &mut self,
        StartingPoint { snapshot: to, source, history, .. }: StartingPoint,
        event: Event,
        timeout: Duration,
    ) -> Result<Arc<SandboxInfo>> {
        let (had, size) = (to.layout.size, self.info.size);
        if had != size {
            return Err(Error::Invalid(format!(
                "the snapshot has {} vCPUs and {} MiB, and the sandbox {} and {}; create a new \
                 sandbox from it instead",
                had.vcpus, had.memory_mib, size.vcpus, size.memory_mib
            )));
        }
        let mut info = SandboxInfo {
            paused: None,
            frozen: false,
            disk_mib: to.disk_mib(),
            ..(*self.info).clone()
        };
        source.pass_env_to(&mut info.settings);
        if self.info.is_at_rest() {
            (info.started_at, info.end_at) = (Timestamp::now(), from_now(timeout));
        }
        let (lease, _claim) = match &self.state {
            State::Running(_, lease) | State::Aside(_, lease) => (lease.clone(), None),
            _ => self.claim_to_run(&info).await.map(|(lease, claim)| (lease, Some(claim)))?,
        };
        self.collect_incidents().await;
        self.hold_traffic();
        let launch = Launch::sandbox(&info, Operation::Rollback);
        let replaced = async {
            let machine = Machine::start(&self.services.machines, &to, &launch).await?;
            let state = State::Running(Box::new(machine), lease);
            let time = Timestamp::now();
            let event = Some(Event { time, ..event });
            self.services.journal.record(&info, state.record(), event).await?;
            self.services.history.roll_back(&info.id, time, history);
            Ok(state)
        };
        let replaced = replaced.await.inspect_err(|_| self.show());
        let state = self.with_blame(replaced, "a rollback").await?;
        self.enter(info, state).await;
        Ok(self.info.clone())
    }
}
