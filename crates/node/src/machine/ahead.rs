//! Starting a machine before anyone has asked for it.

use std::sync::Arc;
use std::time::Duration;

use ortet_agent_client::{Command, Error as AgentError};
use ortet_net::Denials;

use super::start::new_holder;
use super::{Launch, Machine, Machines};
use crate::error::{Context, Result};
use crate::meters::Operation;
use crate::model::snapshot::Snapshot;

/// The shell that the agent makes of an SDK's command.
const REHEARSAL: [&str; 4] = ["/bin/bash", "--norc", "-c", include_str!("rehearsal.sh")];

/// What that shell reads first. It reads the image's profiles only if the agent has added it.
const LOGIN_SCRIPT: &str = "/dev/.ortet/command.sh";

/// Who runs each rehearsal: root, or the image's default user. A kernel cleans up after one command
/// during the next, so it takes a third to cover that too.
const REHEARSING_USERS: [Option<&str>; 3] = [Some("0"), None, None];

/// Lets the kernel finish its deferred work, which would otherwise fall to the claim.
const SETTLING_TIME: Duration = Duration::from_millis(50);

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
            machine.rehearse(Some("0")).await?;
        } else if !machine.suspended {
            // Its agent runs, and keeps the other processes frozen.
            for user in REHEARSING_USERS {
                if machine.ask("warm up", machine.agent().rehearse()).await? {
                    machine.mount_datasets().await?;
                    machine.rehearse(user).await?;
                }
            }
            // This ends the commands' connections, and leaves open the one that the claim uses.
            machine.ask("warm up", machine.agent().rehearse()).await?;
            tokio::time::sleep(SETTLING_TIME).await;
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

    async fn rehearse(&self, user: Option<&str>) -> Result<()> {
        let command = Command {
            argv: REHEARSAL.map(Into::into).into(),
            env: [("BASH_ENV".into(), LOGIN_SCRIPT.into())].into(),
            user: user.map(Into::into),
            cwd: Some("/".into()),
            // Finding a service may need Docker, which is held.
            on_host: true,
        };
        // An image may lack bash or its default user, so the result does not matter.
        let run = async {
            match self.agent().spawn(command).await {
                Err(AgentError::UnknownUser(_)) => Ok(()),
                running => running?.wait(|_, _| {}).await.map(drop),
            }
        };
        self.ask("warm up", run).await
    }

    /// Call this after a capture with [`Afterwards::Hold`](super::Afterwards::Hold). The machine is then
    /// what a restore of that capture would be, and can be claimed. One with volumes cannot, nor one
    /// whose programs have tried the network, since that would show in the sandbox's log.
    pub(crate) fn wait_for_claim(&mut self) -> bool {
        let net = &self.link.net;
        let is_untouched = net.denials() == Denials::default() && net.log().entries().is_empty();
        self.suspended = self.layout.volumes.is_empty() && is_untouched;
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
