//! From a snapshot with memory to disks that have all of its files.

use std::sync::Arc;

use super::{Afterwards, Capture, Freezing, Launch, Machine, Machines};
use crate::error::{Error, Result};
use crate::events::{Blame, EventKind};
use crate::meters::Operation;
use crate::model::snapshot::Snapshot;
use crate::runtime::Scope;

impl Machine {
    /// Has a guest write what its disks are still owed. Otherwise each clone of its memory would do
    /// that again a few seconds after its start, and store its own copy of the result.
    pub(crate) async fn write_back(&self) -> Result<()> {
        let (instance, agent) = (&self.instance, self.agent());
        // A guest that cannot do this is only slower.
        let _ = self.ask("flush its disks", instance.freeze(agent, Scope::Disks)).await;
        self.ask("thaw", instance.thaw(agent, Scope::Disks)).await
    }
}

impl Machines {
    /// A snapshot's disks. Files that a VM had not synced are still in its RAM, so it is run
    /// once more, without its processes or a network, to flush them. A guest that cannot do that
    /// gives its disks as a power cut would leave them, unless a reward depends on them.
    pub(crate) async fn without_memory(
        self: &Arc<Self>,
        snapshot: Snapshot,
        who: Launch,
    ) -> Result<Snapshot> {
        Ok(self.flush_disks(snapshot, who).await?.0)
    }

    /// The same, and whether the disks have all of the guest's files.
    pub(crate) async fn flush_disks(
        self: &Arc<Self>,
        snapshot: Snapshot,
        who: Launch,
    ) -> Result<(Snapshot, bool)> {
        let snapshot = snapshot.files_only();
        if snapshot.memory.as_ref().is_some_and(|memory| memory.frozen) {
            let launch = who.inert(&snapshot);
            let is_graded = matches!(launch.operation, Operation::Fresh);
            let flush = async {
                let mut machine = Machine::start(self, &snapshot, &launch).await?;
                let how = Capture {
                    disk_only: true,
                    freezing: if is_graded { Freezing::Required } else { Freezing::Tried },
                    operation: launch.operation,
                    afterwards: Afterwards::Hold,
                };
                let captured = machine.capture(how).await;
                machine.stop().await;
                captured
            };
            match flush.await {
                Ok(captured) => return Ok((captured.snapshot, captured.frozen)),
                Err(Error::Unfit { message, .. }) if is_graded => {
                    let (kind, blame) = (EventKind::VmmError, Blame::Platform);
                    return Err(Error::Machine { kind, blame, message });
                }
                Err(error) if is_graded => return Err(error),
                Err(
                    error @ (Error::GuestUnresponsive(_)
                    | Error::Conflict(_)
                    | Error::Unfit { .. }
                    | Error::Machine {
                        kind: EventKind::VmmError,
                        blame: Blame::Unknown,
                        ..
                    }),
                ) => {
                    tracing::warn!(sandbox = launch.id, %error, "taking a disk unflushed");
                }
                Err(error) => return Err(error),
            }
        }
        let is_whole = snapshot.memory.is_none();
        Ok((Snapshot { memory: None, ..snapshot }, is_whole))
    }
}
