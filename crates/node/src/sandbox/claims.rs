//! The sandboxes' side of [ownership](crate::ownership): a pause that another node has taken ends
//! here, and one that this node has taken gets its task.

use std::sync::Arc;

use super::Sandboxes;
use super::actor::{Actor, State};
use crate::cluster::Adoption;
use crate::error::{Error, Result};
use crate::events::{Event, EventKind};
use crate::ownership::{Claim, Purpose, Transfer, Transfers};

impl Sandboxes {
    /// Acts on each pause that comes to this node or leaves it.
    pub(crate) async fn follow_transfers(self: Arc<Self>, mut transfers: Transfers) {
        while let Some((transfer, done)) = transfers.recv().await {
            let (id, paused_at) = match transfer {
                Transfer::Left { id, paused_at } => (id, paused_at),
                Transfer::Arrived(arrived) => {
                    let (info, snapshot) = *arrived;
                    let state = State::Paused(Arc::new(snapshot));
                    Actor::spawn(&self.services, info.into(), state, false);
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
            && let Some(info) = self.services.table.peek(id).filter(|info| info.team == team)
        {
            ownership.check(&info).await;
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
    pub(super) async fn claim(&mut self, purpose: Purpose) -> Result<Option<Claim>> {
        let Some(ownership) = self.services.ownership.clone() else { return Ok(None) };
        // A claim that fails may have withdrawn the pause, which is then offered again.
        let claim = ownership.claim(&self.info, purpose).await.inspect_err(|_| self.show())?;
        if claim.is_none() {
            self.give_up().await;
            return Err(Error::no_sandbox(&self.info.id));
        }
        Ok(claim)
    }

    /// Publishes its pause, and gives whether another node has taken it.
    pub(super) async fn publish(&self) -> Result<bool> {
        let Some(ownership) = &self.services.ownership else { return Ok(false) };
        ownership.publish(&self.info.id).await
    }

    /// Ends this node's copy of a sandbox that another node has taken.
    pub(super) async fn give_up(&mut self) {
        // A gateway merges the events of both nodes, and the other has this one.
        let alone = self.services.cluster.get().is_none();
        self.end(alone.then(|| Event::asked(EventKind::Moved, "another node took it over"))).await;
    }
}
