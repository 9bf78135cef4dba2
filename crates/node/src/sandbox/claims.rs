//! The sandboxes' side of [ownership](crate::ownership): a pause that another node has taken ends
//! here, and one that this node has taken gets its task.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Sandboxes;
use super::actor::{Actor, State, from_now};
use crate::capacity::Lease;
use crate::cluster::Adoption;
use crate::error::{Error, Result};
use crate::events::{Event, EventKind};
use crate::model::SandboxInfo;
use crate::model::snapshot::Snapshot;
use crate::ownership::{Claim, Handover, Handovers, PausedSandbox};

/// How long an expired pause stays when it cannot be withdrawn from the repository.
const EXPIRY_RETRY: Duration = Duration::from_secs(10);

impl Sandboxes {
    /// Acts on each pause that comes to this node or leaves it.
    pub(crate) async fn follow_handovers(self: Arc<Self>, mut handovers: Handovers) {
        while let Some((handover, done)) = handovers.recv().await {
            let (id, paused_at) = match handover {
                Handover::Left { id, paused_at } => (id, paused_at),
                Handover::Arrived(PausedSandbox { info, snapshot }) => {
                    Actor::spawn(&self.services, info, State::Paused(snapshot), false);
                    continue;
                }
            };
            let Some(sandbox) = self.services.table.handle(&id) else { continue };
            tokio::spawn(async move {
                let _done = done;
                let ended = sandbox.ask(move |actor| {
                    Box::pin(async move {
                        if actor.info.paused.is_some() && actor.info.end_at == paused_at {
                            actor.give_up().await;
                        }
                        Ok(())
                    })
                });
                ended.await;
            });
        }
    }

    /// Ends this node's copy of a published pause, if another node has taken the sandbox over.
    pub(super) async fn drop_if_taken(&self, team: &str, id: &str) {
        if let Some(ownership) = &self.services.ownership
            && self.services.table.peek(id).is_some_and(|info| info.team == team)
        {
            ownership.check(id).await;
        }
    }

    /// Takes over a sandbox that a client asks for. In a cluster the gateway knows who has it.
    pub(crate) async fn take_over(&self, team: &str, id: &str) -> Result<()> {
        if self.services.cluster.get().is_some() {
            return Ok(());
        }
        let adoption = Adoption { id: id.into(), team: team.into(), from: None, run_for: None };
        self.take_from_repository(adoption).await.map(drop)
    }

    /// Gives the node that keeps the sandbox instead, if one does.
    pub(super) async fn take_from_repository(&self, adoption: Adoption) -> Result<Option<String>> {
        match (&self.services.ownership, self.services.table.handle(&adoption.id)) {
            (Some(ownership), None) => ownership.take_over(adoption).await,
            _ => Ok(None),
        }
    }
}

impl Actor {
    /// Keeps other nodes from taking the sandbox. If one has taken it already, it ends here.
    pub(super) async fn claim(&mut self) -> Result<Option<Claim>> {
        let Some(ownership) = self.services.ownership.clone() else { return Ok(None) };
        // Requests that queued behind an outage fail together, and not one after another.
        if let Some((_, error)) = self.unanswered_claim.as_ref().filter(|it| self.asked_at < it.0) {
            return Err(error.clone());
        }
        let claim = ownership.claim(&self.info.id).await;
        let claim = claim.inspect_err(|error| self.note_failed_claim(error))?;
        if claim.is_none() {
            self.give_up().await;
            return Err(Error::no_sandbox(&self.info.id));
        }
        Ok(claim)
    }

    fn note_failed_claim(&mut self, error: &Error) {
        if matches!(error, Error::RepositoryAway(_)) {
            self.unanswered_claim = Some((Instant::now(), error.clone()));
        }
    }

    /// Refuses to withdraw a pause that lacks a layer here. It could not be published again, and
    /// the repository may have all of it for another node.
    pub(super) fn check_layers_before_claim(&self, disks_only: bool) -> Result<()> {
        let (Some(_), State::Paused(snapshot)) = (&self.services.ownership, &self.state) else {
            return Ok(());
        };
        let mut needed = Snapshot::clone(snapshot);
        needed.memory.take_if(|_| disks_only);
        needed.check_present(&self.services.layers)
    }

    /// Gets all that a paused sandbox needs in order to run as `info`.
    pub(super) async fn claim_to_run(&mut self, info: &SandboxInfo) -> Result<(Arc<Lease>, Claim)> {
        let services = self.services.clone();
        let lease = || services.capacity.lease(&info.team, info.size);
        // Refusals come first, so that they leave the pause published. This lease is not kept,
        // since local creates need the room while the claim waits for the repository.
        drop(lease()?);
        let admitted = match self.moving {
            true => services.summaries.keep_counted(info).await?,
            false => services.summaries.admit(info).await?,
        };
        let claim = self.claim().await?;
        Ok((lease()?, Box::new((claim, admitted))))
    }

    /// Ends a sandbox whose retention has run out. A published one waits for the repository, or
    /// another node could still resume it.
    pub(super) async fn end_retention(&mut self) {
        let claim = match &self.services.ownership {
            Some(ownership) => ownership.claim(&self.info.id).await,
            None => Ok(None),
        };
        match claim {
            // A collection deletes an expired record, so a missing one need not be a takeover.
            Ok(_claim) => self.end(Event::asked(EventKind::Expired, "its retention ran out")).await,
            Err(error) => {
                tracing::warn!(sandbox = self.info.id, %error, "cannot delete an expired pause yet");
                self.note_failed_claim(&error);
                self.expiry_put_off_until = from_now(EXPIRY_RETRY);
            }
        }
    }

    /// Publishes its pause, and gives whether another node has taken it.
    pub(super) async fn publish(&self) -> Result<bool> {
        let Some(ownership) = &self.services.ownership else { return Ok(false) };
        ownership.publish(&self.info.id).await
    }

    /// Ends this node's copy of a sandbox that another node has taken.
    pub(super) async fn give_up(&mut self) {
        self.services.history.leave(&self.info.id);
        // A gateway merges the events of both nodes, and the other has this one.
        let alone = self.services.cluster.get().is_none();
        self.end(alone.then(|| Event::asked(EventKind::Moved, "another node took it over"))).await;
    }
}
