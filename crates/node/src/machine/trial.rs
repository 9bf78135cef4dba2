//! Proves that a capture can be restored, while the original is still there to fall back on.

use super::{Launch, Machine};
use crate::error::{Error, Result};
use crate::events::Blame;
use crate::meters::Operation;
use crate::snapshot::Snapshot;

impl Machine {
    /// Restores `snapshot`, if its runtime can capture what it cannot restore. No process in the
    /// copy ever runs.
    pub(super) async fn prove_restorable(&self, snapshot: &Snapshot) -> Result<()> {
        if snapshot.memory.is_none() || self.instance.restores_all_it_captures() {
            return Ok(());
        }
        let mut launch = Launch { operation: Operation::Trial, ..Launch::builder("") };
        launch.egress.allow_internet = false;
        let mut stopwatch = self.host.meters.stopwatch(launch.operation);
        let copy = Box::pin(Self::spawn(&self.host, snapshot, &launch, &mut stopwatch)).await;
        stopwatch.lap("vmm");
        match copy {
            Ok(copy) => {
                self.host.tasks.spawn(copy.stop());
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
