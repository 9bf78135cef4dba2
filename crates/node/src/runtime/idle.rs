//! What runtimes tell about an instance that does nothing.

use std::any::Any;
use std::time::Duration;

use jiff::Timestamp;
use ortet_agent_client::{Agent, Idle};

/// An agent that takes longer is not idle.
const PATIENCE: Duration = Duration::from_secs(3);

/// The copy of an idle instance, beyond its snapshot.
pub(crate) struct IdleCopy {
    /// When its clocks were read, or a little later.
    pub stopped_at: Timestamp,
    /// From the start of the capture to the first timer that the copy itself shows, at least.
    pub next_timer: Option<Duration>,
    /// Keeps what its restore should find unchanged on the host.
    pub reservation: Option<Box<dyn Any + Send + Sync>>,
}

/// `None` if the guest is at work, or its agent is too old to say.
pub(super) async fn ask(agent: &Agent) -> Option<Idle> {
    tokio::time::timeout(PATIENCE, agent.idleness()).await.ok()?.ok()?
}
