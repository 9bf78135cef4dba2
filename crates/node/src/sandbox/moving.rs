//! Sandboxes that go from one node of a cluster to another. A move is a pause, published, that the
//! other node takes over.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Sandboxes;
use super::actor::{Actor, State};
use super::drain::DRAINED;
use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::{Adoption, Needs, SandboxInfo, Wake};

/// What became of a sandbox that was to move.
pub(super) enum Outcome {
    /// Another node has it, in the state that it was in.
    Moved,
    /// It ran, and now is paused: no node had room.
    Paused,
    /// It is paused here, as before.
    Stayed,
}

impl Sandboxes {
    /// Takes over a sandbox that another node has paused and published. Gives the node that has it
    /// now, which is another if that was quicker.
    pub async fn adopt(&self, adoption: Adoption) -> Result<String> {
        let Adoption { id, team, run_for, .. } = adoption.clone();
        if self.services.capacity.is_draining() {
            return Err(Error::Draining);
        }
        self.drop_if_taken(&team, &id).await;
        if let Some(keeper) = self.take_from_repository(adoption).await? {
            return Ok(keeper);
        }
        self.owned(&team, &id)?;
        if let Some(timeout) = run_for {
            self.ask_unchecked(&team, &id, move |actor| Box::pin(actor.arrive(timeout))).await?;
        }
        if let Some(cluster) = self.services.cluster.get() {
            cluster.flush().await;
        }
        Ok(self.services.node_id.clone())
    }

    /// Ends this node's copy of a sandbox, if the repository confirms that another has taken it.
    pub async fn check_still_own(&self, id: &str) {
        if let Some(info) = self.services.table.peek(id) {
            self.drop_if_taken(&info.team, id).await;
        }
    }

    /// Ends a running sandbox whose client may have been told that it was lost.
    pub async fn end_lost(&self, id: &str) {
        let Some(sandbox) = self.services.table.handle(id) else { return };
        let ended = sandbox.ask(|actor| {
            Box::pin(async move {
                if actor.info.paused.is_none() {
                    let detail = "its node was cut off for so long that the cluster gave it up";
                    actor.end(Event::now(EventKind::NodeLost, Blame::Platform, detail)).await;
                }
                Ok(())
            })
        });
        ended.await;
    }
}

impl Actor {
    /// Like [`Self::wake`], but a sandbox that cannot run here goes to another node, where the
    /// gateway then finds it.
    pub(super) async fn wake_anywhere(&mut self, how: Wake) -> Result<(Arc<SandboxInfo>, bool)> {
        let woken = self.wake(how).await;
        if woken.as_ref().is_err_and(Error::is_about_this_node)
            && self.services.cluster.get().is_some()
            && matches!(self.move_away().await, Ok(Outcome::Moved))
        {
            return Err(Error::no_sandbox(&self.info.id));
        }
        woken
    }

    /// Runs on after a move.
    async fn arrive(&mut self, timeout: Duration) -> Result<()> {
        self.moving = true;
        let woken = self.wake(Wake { timeout, ..Wake::default() }).await;
        self.moving = false;
        self.show();
        if woken.is_err() {
            // The next node that is asked must find it on offer.
            self.publish().await?;
        }
        woken.map(drop)
    }

    /// Requests and traffic wait meanwhile, and never see the pause.
    pub(super) async fn move_away(&mut self) -> Result<Outcome> {
        self.moving = true;
        let outcome = self.try_move().await;
        self.moving = false;
        self.show();
        outcome
    }

    async fn try_move(&mut self) -> Result<Outcome> {
        let left = self.info.end_at.duration_since(Timestamp::now());
        let run_for =
            self.info.paused.is_none().then(|| Duration::try_from(left).unwrap_or_default());
        let mut _counted = None;
        if run_for.is_some() {
            // Without a scheduler it can still be paused and published.
            _counted = self.services.summaries.keep_counted(&self.info).await.ok();
            self.pause_for_node(DRAINED).await?;
        }
        self.hold_traffic();
        let (services, id, team) =
            (self.services.clone(), self.info.id.clone(), self.info.team.clone());
        let (State::Paused(snapshot), Some(cluster)) = (&self.state, services.cluster.get()) else {
            return Ok(Outcome::Stayed);
        };
        services.history.upload_before_move(&self.info).await;
        let needs = Needs::of(&team, snapshot);
        let mut handed = Ok(());
        if !self.publish().await? {
            let adoption =
                Adoption { id: id.clone(), team, from: Some(services.node_id.clone()), run_for };
            handed = cluster.hand_over(adoption, needs).await;
        }
        if let Err(error) = &handed {
            tracing::warn!(sandbox = id, %error, "no other node runs it");
        }
        // Whatever the answer was, the repository knows who has it.
        let taken = self.publish().await?;
        if taken {
            self.give_up().await;
        }
        Ok(match (run_for, handed) {
            (Some(_), Err(_)) => Outcome::Paused,
            _ if taken => Outcome::Moved,
            _ => Outcome::Stayed,
        })
    }
}
