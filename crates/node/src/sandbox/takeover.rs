//! The two sides of the race for a published pause: another node takes it over, or its own node
//! withdraws it. See [`super::shared`].

use std::time::Duration;

use tokio::sync::OwnedMutexGuard;

use super::actor::{Actor, State};
use super::shared::{WITHDRAWAL_LIMIT, read};
use crate::error::{Error, Result};
use crate::events::{Event, EventKind};
use crate::records::{Offered, Record, StateRecord};
use crate::sharing::{LOOKUP_LIMIT, Sharing, at_most};
use crate::{Adoption, Node};

impl Node {
    /// Takes over a sandbox that a client asks for. In a cluster the gateway knows who has it.
    pub(super) async fn take_over(&self, team: &str, id: &str) -> Result<()> {
        if self.cluster().is_some() {
            return Ok(());
        }
        let adoption = Adoption { id: id.into(), team: team.into(), from: None, run_for: None };
        self.take_from_repository(adoption).await.map(drop)
    }

    /// Makes a sandbox this node's, if the repository has it paused for this team. Gives the
    /// node that keeps it instead, if one does.
    pub(super) async fn take_from_repository(
        &self,
        Adoption { id, team, mut from, run_for }: Adoption,
    ) -> Result<Option<String>> {
        let Some(sharing) = self.sharing().filter(|_| self.handle(&id).is_none()).cloned() else {
            return Ok(None);
        };
        let node = self.clone();
        at_most(LOOKUP_LIMIT, async move {
            if sharing.sandboxes.has(&id) {
                // It has just ended here, and its record may be on its way out.
                node.reconcile(&sharing, &id).await?;
            }
            let mut lock = sharing.lock(&id).await;
            while node.handle(&id).is_none() {
                node.check_running()?;
                let on_offer = |it: &Offered| !it.held && it.sandbox.info.team == team;
                let found = read(&sharing, &id).await?.filter(|found| on_offer(&found.body));
                let Some(ortet_store::Record { mut body, version, layers: _layers }) = found else {
                    break;
                };
                if let Some(cluster) = node.cluster()
                    && run_for.is_none()
                    && body.node != node.0.id
                    && from.as_ref() != Some(&body.node)
                {
                    // That node may ask this one in turn.
                    drop(lock);
                    let (id, team) = (id.clone(), team.clone());
                    let adoption = Adoption { id, team, from: None, run_for: None };
                    if let Some(keeper) = cluster.leave_with(&body.node, adoption).await {
                        return Ok(Some(keeper));
                    }
                    (from, lock) = (Some(body.node), sharing.lock(&body.sandbox.info.id).await);
                    continue;
                }
                node.runtime_rules().check(&team, body.sandbox.info.runtime)?;
                body.sandbox.info.moves += 1;
                node.lift_default_expiry(&mut body.sandbox.info);
                let StateRecord::Paused(snapshot) = &body.sandbox.state else { break };
                let snapshot = snapshot.load(&node.0.host.layers)?;
                let info = body.sandbox.info.value().holding_start(&node.0.host.layers);
                let start = info.whole_start_stacks(&node.0.host.layers);
                let stacks = snapshot.stacks().chain(start).cloned().collect();
                let standing =
                    node.offer(&sharing, body.sandbox, stacks, Some(version), false).await?;
                if standing.is_some() {
                    let state = State::Paused(Box::new(snapshot));
                    let event = Event::asked(
                        EventKind::Moved,
                        format!("taken over from node {}", body.node),
                    );
                    node.store_offer(
                        &sharing,
                        &id,
                        standing,
                        node.changes(&info, &state, Some(event)),
                    )
                    .await?;
                    Actor::spawn(&node, info.into(), state, false);
                }
            }
            Ok(None)
        })
        .await
    }

    /// Withdraws this node's offer of a paused sandbox. False if another node has taken it.
    async fn take_back(&self, sharing: &Sharing, id: &str) -> Result<bool> {
        let repository = sharing.call(|repository| repository.id()).await?;
        let mut version = None;
        while let Some((record, stacks)) = self.paused(id)?
            && version.is_none()
            && sharing
                .sandboxes
                .standing(&record.info.value())
                .is_some_and(|it| it.repository == repository)
        {
            let Some(there) = read(sharing, id).await?.filter(|it| it.body.node == self.0.id)
            else {
                return Ok(false);
            };
            let held = self.offer(sharing, record, stacks, Some(there.version), true).await?;
            version = held.map(|held| held.version);
        }
        // Stored first, or after a crash the missing record would look like another node's doing.
        self.store_offer(sharing, id, None, Vec::new()).await?;
        self.withdraw(sharing, id, version).await?;
        self.forget_offer(sharing, id).await.map(|()| true)
    }
}

impl Actor {
    /// Withdraws the sandbox's offer ahead of a resume or a kill, and gives a lock that keeps it
    /// withdrawn. If another node has taken the sandbox, it ends here.
    pub(super) async fn claim(&mut self) -> Result<Option<OwnedMutexGuard<()>>> {
        if self.node.cluster().is_some() && self.info.paused.is_some() {
            // Going on without an answer could run it twice.
            return self.claim_within(LOOKUP_LIMIT).await.inspect_err(|_| self.show());
        }
        match self.claim_within(WITHDRAWAL_LIMIT).await {
            Err(error) if !matches!(error, Error::NotFound(_)) => {
                tracing::warn!(sandbox = self.info.id, %error, "going on with its record still published");
                Ok(None)
            }
            claimed => claimed,
        }
    }

    /// The same ahead of a change to a pause's settings, but a repository that is away is an error:
    /// another node could resume the sandbox with the old ones. The pause is then offered anew.
    pub(super) async fn claim_for_change(&mut self) -> Result<Option<OwnedMutexGuard<()>>> {
        if self.info.paused.is_none() {
            return Ok(None);
        }
        let claimed = self.claim_within(LOOKUP_LIMIT).await;
        self.node.offer_soon(&self.info.id, true);
        claimed
    }

    async fn claim_within(&mut self, limit: Duration) -> Result<Option<OwnedMutexGuard<()>>> {
        let Some(sharing) = self.node.sharing().cloned() else { return Ok(None) };
        let (node, info) = (self.node.clone(), self.info.clone());
        let claim = async move {
            let (id, lock) = (&info.id, sharing.lock(&info.id).await);
            let own = !sharing.sandboxes.has(id) || node.take_back(&sharing, id).await?;
            Ok(own.then_some(lock))
        };
        let Some(lock) = at_most(limit, claim).await? else {
            self.give_up().await;
            return Err(Error::no_sandbox(&self.info.id));
        };
        Ok(Some(lock))
    }

    pub(super) async fn give_up(&mut self) {
        // A gateway merges the events of both nodes, and the other has this one.
        let alone = self.node.cluster().is_none();
        self.end(alone.then(|| Event::asked(EventKind::Moved, "another node took it over"))).await;
    }
}
