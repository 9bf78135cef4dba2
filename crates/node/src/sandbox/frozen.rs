//! Sandboxes that had to be paused, and whose memory could not be captured.
//!
//! At its deadline such a sandbox is frozen where it is: deleting it would lose its work, and
//! letting it run would let a guest escape its deadline. To a client it is paused. But it keeps its
//! machine, and so its memory and its place in quotas, and only this node can resume it.

use jiff::Timestamp;

use super::actor::{Actor, State, from_now};
use crate::error::Result;
use crate::events::{Blame, Event, EventKind};
use crate::machine::Launch;
use crate::meters::Operation;
use crate::{SandboxInfo, Wake};

impl Actor {
    /// `blame` is that of the capture that has failed.
    pub(super) async fn freeze_in_place(&mut self, blame: Blame) -> Result<()> {
        let detail = "it reached its deadline and could not be captured, so it is frozen where it \
                      is; it still counts as running in quotas";
        self.freeze_with(Event::now(EventKind::Paused, blame, detail)).await
    }

    /// Freezes it, unless it is frozen already, or has no machine.
    pub(super) async fn freeze_with(&mut self, event: Event) -> Result<()> {
        if self.info.frozen || matches!(self.state, State::Aside(..)) {
            return Ok(());
        }
        self.hold_traffic();
        let info = SandboxInfo { frozen: true, end_at: Timestamp::now(), ..(*self.info).clone() };
        let frozen = async {
            self.machine()?.suspend().await?;
            let recorded =
                self.services.journal.record(&info, self.state.record(), Some(event)).await;
            let machine = self.machine()?;
            match recorded {
                // As after a pause, nobody is left waiting for its answers.
                Ok(()) => machine.agent().disconnect(),
                Err(_) => machine.resume().await?,
            }
            recorded
        };
        let frozen = frozen.await;
        if frozen.is_ok() {
            self.info = info.into();
        }
        self.show();
        self.with_blame(frozen, "a freeze").await
    }

    /// Resumes a frozen sandbox.
    pub(super) async fn thaw(&mut self, how: Wake) -> Result<()> {
        let mut info = SandboxInfo { frozen: false, ..(*self.info).clone() };
        info.restart_clock(&how);
        let event = Event::asked(EventKind::Resumed, "from where it was frozen");
        self.services.journal.record(&info, self.state.record(), Some(event)).await?;
        self.info = info.into();
        self.hold_traffic();
        let thawed = self.freeze_or_run().await;
        self.show();
        self.with_blame(thawed, "a resume").await
    }

    /// Brings the machine into line with the sandbox's record.
    pub(super) async fn freeze_or_run(&mut self) -> Result<()> {
        let (frozen, launch) = (self.info.frozen, Launch::sandbox(&self.info, Operation::Resume));
        let machine = self.machine()?;
        if frozen {
            return machine.suspend().await;
        }
        machine.resume().await?;
        machine.initialize_guest(&launch).await?;
        // The policy may have changed while it was frozen. It runs now, so it is too late to refuse.
        if let Err(error) = machine.trust_proxy(&launch.egress, launch.purpose).await {
            let (kind, blame) = error.cause().unwrap_or((EventKind::NetworkError, Blame::Client));
            machine.trust_failure = Some(Event::now(kind, blame, error.to_string()));
        }
        Ok(())
    }
}

impl SandboxInfo {
    /// Gives a sandbox that is being resumed its new deadline.
    pub(super) fn restart_clock(&mut self, how: &Wake) {
        if let Some(auto_pause) = how.auto_pause {
            self.settings.auto_pause = Some(auto_pause);
            self.pauses_at_deadline = auto_pause;
        }
        (self.started_at, self.end_at) = (Timestamp::now(), from_now(how.timeout));
    }
}
