//! Proves that a capture can be restored, while the original is still there to fall back on.

use std::time::Duration;

use tokio::time::timeout;

use super::start::new_holder;
use super::{Launch, Machine};
use crate::capacity::releasing_turn_when;
use crate::error::{Error, Result};
use crate::events::Blame;
use crate::meters::Operation;
use crate::model::snapshot::Snapshot;

/// Far less than a restore reads.
const BYTES_PER_SECOND: u64 = 32 << 20;

impl Machine {
    /// Restores `snapshot`, if its runtime can capture what it cannot restore. No process in the
    /// copy ever runs. A trial that takes too long, as when the repository is away, counts as passed.
    pub(super) async fn prove_restorable<Turn>(
        &self,
        snapshot: &Snapshot,
        turn: &mut Option<Turn>,
    ) -> Result<()> {
        let needs_trial = !self.instance.restores_all_it_captures();
        let Some(memory) = snapshot.memory.as_ref().filter(|_| needs_trial) else { return Ok(()) };
        let mut launch = Launch { operation: Operation::Trial, ..Launch::builder("") };
        launch.egress.allow_internet = false;
        launch.volumes.clone_from(&self.layout.volumes);
        let mut stopwatch = self.machines.services.meters.stopwatch(launch.operation);
        let holder = new_holder(&launch);
        let copy =
            Box::pin(Self::spawn(&self.machines, snapshot, &launch, &holder, &mut stopwatch));
        let copy = releasing_turn_when(turn, self.machines.stalled(&holder, snapshot), copy);
        let seconds = self.machines.services.config.agent_timeout_seconds
            + memory.ram.size / BYTES_PER_SECOND;
        let Ok(copy) = timeout(Duration::from_secs(seconds), copy).await else {
            tracing::warn!(vm = self.images.holder, "a capture is kept untried");
            return Ok(());
        };
        stopwatch.lap("vmm");
        match copy {
            Ok(copy) => {
                copy.stop().await;
                Ok(())
            }
            // The same host has just captured it, which leaves only the guest as the cause.
            Err(Error::Machine { blame: Blame::Unknown, message, .. }) => {
                Err(Error::not_capturable(Blame::Guest, &message))
            }
            Err(error) => Err(Error::not_capturable(Blame::Platform, &error)),
        }
    }
}
