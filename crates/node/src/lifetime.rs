//! Tells every component that the node is stopping, and knows which work a shutdown waits for.

use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::{Error, Result};

/// What becomes of running sandboxes when the node stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// They run on, and the next server adopts them.
    LeaveSandboxes,
    /// They are paused, so that no process of the node's is left.
    PauseSandboxes,
}

/// Clones are handles to the same one.
#[derive(Clone, Default)]
pub(crate) struct Lifetime {
    /// Cancelled when the node begins to stop.
    pub stopping: CancellationToken,
    /// Work that a shutdown waits for.
    pub tasks: TaskTracker,
    /// Set before `stopping` is cancelled.
    shutdown: Arc<OnceLock<Shutdown>>,
}

impl Lifetime {
    pub(crate) fn check_running(&self) -> Result<()> {
        if self.stopping.is_cancelled() { Err(Error::ShuttingDown) } else { Ok(()) }
    }

    /// Runs `work` in the background, and drops it when the node begins to stop.
    pub(crate) fn spawn_until_stopped(&self, work: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    /// How the node is stopping, if it is.
    pub(crate) fn shutdown(&self) -> Option<Shutdown> {
        self.shutdown.get().copied()
    }

    /// Tells all components to stop, and returns once the work under way has ended.
    pub(crate) async fn stop(&self, how: Shutdown) {
        self.shutdown.get_or_init(|| how);
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
