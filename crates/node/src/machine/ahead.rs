//! Starting a machine before anyone has asked for it.

use std::sync::Arc;

use ortet_agent_client::Command;

use super::start::new_holder;
use super::{Launch, Machine, Machines};
use crate::error::{Context, Result};
use crate::meters::Operation;
use crate::model::snapshot::Snapshot;

const REHEARSAL: [&str; 5] = ["/bin/bash", "--noprofile", "-l", "-c", include_str!("rehearsal.sh")];

/// The second begins by ending the first one's connections, as a claim will.
const REHEARSALS: usize = 2;

impl Machine {
    /// Starts a guest and warms it up. It has no way out. One that has processes from a snapshot is
    /// left suspended, so that none of their time passes until it is claimed.
    pub(crate) async fn ahead(machines: &Arc<Machines>, from: &Snapshot, id: &str) -> Result<Self> {
        let mut launch = Launch { id: id.into(), operation: Operation::Pool, ..Launch::default() };
        launch.egress.allow_internet = false;
        let mut stopwatch = machines.services.meters.stopwatch(launch.operation);
        let holder = new_holder(&launch);
        let mut machine = Self::spawn(machines, from, &launch, &holder, &mut stopwatch).await?;
        stopwatch.lap("vmm");
        if from.memory.is_none() {
            machine.await_boot().await?;
            machine.initialize_guest(&launch).await?;
            machine.rehearse().await?;
        } else if !machine.suspended {
            // Its agent runs, and keeps the other processes frozen.
            for _ in 0..REHEARSALS {
                if machine.ask("warm up", machine.agent().rehearse()).await? {
                    machine.mount_datasets().await?;
                    machine.rehearse().await?;
                }
            }
            machine.suspend().await?;
        }
        stopwatch.lap("agent");
        Ok(machine)
    }

    /// Spares the claim that work. Only an agent that has spare drives knows the call.
    async fn mount_datasets(&self) -> Result<()> {
        if self.origin.unused_spare_drives(&self.layout) == self.origin.spare_drives.len() {
            return Ok(());
        }
        self.ask("mount its datasets", self.agent().mount_ahead(&self.drives())).await
    }

    async fn rehearse(&self) -> Result<()> {
        let command = Command {
            argv: REHEARSAL.map(Into::into).into(),
            env: [("BASH_ENV".into(), String::new())].into(),
            user: Some("0".into()),
            cwd: Some("/".into()),
            // Finding a service may need Docker, which is held.
            on_host: true,
        };
        // An image may have no bash, so the exit code does not matter.
        let run = async { self.agent().spawn(command).await?.wait(|_, _| {}).await.map(drop) };
        self.ask("warm up", run).await
    }

    /// Call this after a capture with [`Afterwards::Hold`](super::Afterwards::Hold). The machine is then
    /// what a restore of that capture would be, and can be claimed. One with volumes cannot.
    pub(crate) fn wait_for_claim(&mut self) -> bool {
        self.suspended = self.layout.volumes.is_empty();
        self.suspended
    }

    /// Makes such a machine what [`Self::start`] would have.
    pub(crate) async fn claim(&mut self, from: &Snapshot, launch: &Launch) -> Result<()> {
        let mut stopwatch = self.machines.services.meters.stopwatch(launch.operation);
        self.layout = from.layout.clone();
        self.link.net.set_policy(&launch.egress).doing("set the sandbox's network policy")?;
        from.check_volumes(&launch.volumes)?;
        self.serve_volumes(&launch.volumes, launch.purpose)?;
        self.resume().await?;
        self.initialize_guest(launch).await?;
        self.mount_volumes(launch).await?;
        self.trust_proxy(&launch.egress, launch.purpose).await?;
        stopwatch.lap("claim");
        // The guest accepts the first command's connection while the sandbox is being recorded.
        let (agent, closed) = (self.agent().clone(), self.link.closed.clone());
        tokio::spawn(async move { closed.run_until_cancelled(agent.connect_ahead()).await });
        Ok(())
    }
}
