//! Restoring a machine before anyone has asked for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ortet_agent_client::Command;

use super::{Host, Launch, Machine};
use crate::error::{Doing, Result};
use crate::meters::Operation;
use crate::snapshot::Snapshot;

/// Takes the paths that a first command takes, and reads no profile, which could change something.
const REHEARSAL: [&str; 5] = ["/bin/bash", "--noprofile", "-l", "-c", "x=$(id -u)"];

impl Machine {
    /// Restores a guest and warms it up. Its processes stay frozen, it has no way out, and its CPUs
    /// are left stopped, so that none of its time passes until it is claimed.
    pub(crate) async fn ahead(host: &Arc<Host>, from: &Snapshot, id: &str) -> Result<Self> {
        let mut launch = Launch { id: id.into(), operation: Operation::Pool, ..Launch::default() };
        launch.egress.allow_internet = false;
        let mut stopwatch = host.meters.stopwatch(launch.operation);
        from.memory.as_ref().map_or(Ok(()), |memory| host.check_can_restore(memory))?;
        let mut machine = Self::spawn(host, from, &launch, &mut stopwatch).await?;
        stopwatch.lap("vmm");
        let rehearse = async {
            if !machine.agent().rehearse().await? {
                return Ok(());
            }
            let command = Command {
                argv: REHEARSAL.map(Into::into).into(),
                env: [("BASH_ENV".into(), String::new())].into(),
                user: Some("0".into()),
                cwd: Some("/".into()),
            };
            // An image may have no bash, so the exit code does not matter.
            machine.agent().spawn(command).await?.wait(|_, _| {}).await.map(drop)
        };
        machine.ask("warm up", rehearse).await?;
        machine.link.entry.held.store(true, Relaxed);
        machine.vm.pause().await.doing("stop the VM's CPUs")?;
        stopwatch.lap("agent");
        Ok(machine)
    }

    /// Makes such a machine what [`Self::start`] would have.
    pub(crate) async fn claim(&mut self, from: &Snapshot, launch: &Launch) -> Result<()> {
        let mut stopwatch = self.host.meters.stopwatch(launch.operation);
        self.layout = from.layout.clone();
        self.link.net.set_policy(&launch.egress).doing("set the sandbox's network policy")?;
        self.vm.resume().await.doing("resume the VM")?;
        self.link.entry.held.store(false, Relaxed);
        self.introduce(launch).await?;
        stopwatch.lap("claim");
        Ok(())
    }
}
