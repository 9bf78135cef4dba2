//! Empties a node of running sandboxes, so that its host can be stopped.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::SandboxTable;
use super::handle::Handle;
use super::moving::Outcome;
use crate::capacity::Capacity;
use crate::cluster::Membership;
use crate::error::Error;
use crate::pool::Pool;

/// A sandbox stands still from its pause until it is published, so few move at once.
const MOVES_AT_ONCE: usize = 8;
const START_WAIT: Duration = Duration::from_millis(50);

pub(super) const DRAINED: &str = "the node was drained";

/// What a drain did.
#[derive(Clone, Debug, Default)]
pub struct Drained {
    /// The sandboxes that it paused.
    pub paused: Vec<String>,
    /// Those that are now on other nodes, as they were here.
    pub moved: Vec<String>,
    /// Those that it could not pause, which run on, or could not publish.
    pub failed: Vec<(String, Error)>,
}

/// Drains a node, and undoes that.
pub struct Drain {
    pub(crate) table: Arc<SandboxTable>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) cluster: Membership,
}

impl Drain {
    /// Stops starting sandboxes, and pauses all that run, of every team. In a cluster, they and
    /// the paused ones move to other nodes.
    pub async fn run(&self) -> Drained {
        self.capacity.set_draining(true);
        self.pool.empty().await;
        let mut drained = Drained::default();
        while self.capacity.is_draining() {
            match self.cluster.get() {
                Some(_) => self.move_all_away(&mut drained).await,
                None => self.pause_all(&mut drained).await,
            }
            // A start that was under way holds a lease before it is a sandbox.
            let leases = || self.capacity.leased().sandboxes;
            if !drained.failed.is_empty() || leases() == 0 {
                break;
            }
            sleep(START_WAIT).await;
            while self.capacity.is_draining() && leases() > 0 && self.table.running().is_empty() {
                sleep(START_WAIT).await;
            }
        }
        drained
    }

    async fn pause_all(&self, drained: &mut Drained) {
        let pause = async |sandbox: Arc<Handle>| {
            let paused =
                sandbox.pause_if_running(|actor| Box::pin(actor.pause_for_node(DRAINED))).await;
            (sandbox.info().id.clone(), paused)
        };
        for (id, outcome) in join_all(self.table.running().into_iter().map(pause)).await {
            match outcome {
                Ok(paused) => drained.paused.extend(paused.then_some(id)),
                Err(error) => drained.failed.push((id, error)),
            }
        }
    }

    /// Starts sandboxes again. Those that were paused stay so until someone resumes them.
    pub fn undo(&self) {
        self.capacity.set_draining(false);
    }

    /// One pass over all sandboxes of a node that is draining.
    async fn move_all_away(&self, drained: &mut Drained) {
        let mut all = self.table.handles();
        all.sort_by_cached_key(|sandbox| sandbox.info().paused.is_some());
        let mut moves = Vec::new();
        for sandbox in all {
            moves.push(async move {
                let outcome = match self.capacity.is_draining() {
                    true => sandbox.ask(|actor| Box::pin(actor.move_away())).await,
                    false => None,
                };
                (sandbox.info().id.clone(), outcome)
            });
        }
        let outcomes: Vec<_> = stream::iter(moves).buffer_unordered(MOVES_AT_ONCE).collect().await;
        for (id, outcome) in outcomes {
            match outcome {
                Some(Ok(Outcome::Moved)) => drained.moved.push(id),
                Some(Ok(Outcome::Paused)) => drained.paused.push(id),
                Some(Err(error)) => drained.failed.push((id, error)),
                Some(Ok(Outcome::Stayed)) | None => {}
            }
        }
    }
}
