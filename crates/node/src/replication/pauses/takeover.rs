//! The two sides of the race for a published pause: another node takes it over, or its own node
//! withdraws it.

use async_trait::async_trait;

use super::{Pauses, WITHDRAWAL_LIMIT, read};
use crate::error::Result;
use crate::events::{Event, EventKind};
use crate::ownership::{Claim, Ownership, Purpose, Shown, Transfer};
use crate::records::{Offered, Record, StateRecord};
use crate::repository::{LOOKUP_LIMIT, at_most};
use crate::{Adoption, SandboxInfo};

#[async_trait]
impl Ownership for Pauses {
    async fn claim(&self, sandbox: &SandboxInfo, purpose: Purpose) -> Result<Option<Claim>> {
        if sandbox.paused.is_none() && purpose == Purpose::Change {
            return Ok(Some(Box::new(())));
        }
        let (pauses, id) = (self.clone(), sandbox.id.clone());
        let claim = async move {
            let lock = pauses.locks.lock(id.clone()).await;
            let own = !pauses.offers.has(&id) || pauses.take_back(&id).await?;
            Ok(own.then(|| Box::new(lock) as Claim))
        };
        let in_cluster = self.services.cluster.get().is_some();
        if sandbox.paused.is_some() && (in_cluster || purpose == Purpose::Change) {
            return at_most(LOOKUP_LIMIT, claim).await;
        }
        Ok(at_most(WITHDRAWAL_LIMIT, claim).await.unwrap_or_else(|error| {
            tracing::warn!(sandbox = sandbox.id, %error, "going on with its record still published");
            Some(Box::new(()))
        }))
    }

    async fn check(&self, sandbox: &SandboxInfo) {
        if self.offers.standing(sandbox).is_some() {
            let (pauses, id) = (self.clone(), sandbox.id.clone());
            let check = async move { pauses.reconcile(&id).await };
            if let Err(error) = at_most(WITHDRAWAL_LIMIT, check).await {
                tracing::warn!(sandbox = sandbox.id, %error, "cannot tell whether another node has taken it");
            }
        }
    }

    async fn publish(&self, id: &str) -> Result<bool> {
        Ok(self.mirror(id).await?.is_some())
    }

    async fn take_over(&self, adoption: Adoption) -> Result<Option<String>> {
        self.take_from_repository(adoption).await
    }

    fn is_published(&self, sandbox: &SandboxInfo) -> bool {
        self.offers.standing(sandbox).is_some_and(|it| !it.held)
    }
}

impl Pauses {
    /// Makes a sandbox this node's, if the repository has it paused for this team. Gives the
    /// node that keeps it instead, if one does.
    pub(super) async fn take_from_repository(
        &self,
        Adoption { id, team, mut from, run_for }: Adoption,
    ) -> Result<Option<String>> {
        let node = self.clone();
        at_most(LOOKUP_LIMIT, async move {
            if node.offers.has(&id) {
                // It has just ended here, and its record may be on its way out.
                node.reconcile(&id).await?;
            }
            let mut lock = node.locks.lock(id.clone()).await;
            while matches!(node.services.sandboxes.shown(&id), Shown::Absent) {
                node.services.lifetime.check_running()?;
                let on_offer = |it: &Offered| !it.held && it.sandbox.info.team == team;
                let found = read(&node.services.repository, &id)
                    .await?
                    .filter(|found| on_offer(&found.body));
                let Some(ortet_store::Record { mut body, version, layers: _layers }) = found else {
                    break;
                };
                if let Some(cluster) = node.services.cluster.get()
                    && run_for.is_none()
                    && body.node != node.services.node_id
                    && from.as_ref() != Some(&body.node)
                {
                    // That node may ask this one in turn.
                    drop(lock);
                    let (id, team) = (id.clone(), team.clone());
                    let adoption = Adoption { id, team, from: None, run_for: None };
                    if let Some(keeper) = cluster.leave_with(&body.node, adoption).await {
                        return Ok(Some(keeper));
                    }
                    (from, lock) = (Some(body.node), node.locks.lock(body.sandbox.info.id).await);
                    continue;
                }
                node.services.capacity.runtimes.check(&team, body.sandbox.info.runtime)?;
                body.sandbox.info.moves += 1;
                body.sandbox.info.lift_default_expiry(node.services.default_retention);
                let StateRecord::Paused(snapshot) = &body.sandbox.state else { break };
                let snapshot = snapshot.load(&node.services.layers)?;
                let info = body.sandbox.info.value().holding_start(&node.services.layers);
                let start = info.whole_start_stacks(&node.services.layers);
                let stacks = snapshot.stacks().chain(start).cloned().collect();
                let standing = node.offer(body.sandbox, stacks, Some(version), false).await?;
                if standing.is_some() {
                    let state = Some(StateRecord::Paused(snapshot.record()));
                    let event = Event::asked(
                        EventKind::Moved,
                        format!("taken over from node {}", body.node),
                    );
                    node.store_offer(
                        &id,
                        standing,
                        node.services.journal.changes(&info, state, Some(event)),
                    )
                    .await?;
                    node.services
                        .transfers
                        .send(Transfer::Arrived(Box::new((info, snapshot))))
                        .await;
                }
            }
            Ok(None)
        })
        .await
    }

    /// Withdraws this node's offer of a paused sandbox. False if another node has taken it.
    async fn take_back(&self, id: &str) -> Result<bool> {
        let repository = self.services.repository.call(|repository| repository.id()).await?;
        let mut version = None;
        while let Some((record, stacks)) = self.paused(id)?
            && version.is_none()
            && self
                .offers
                .standing(&record.info.value())
                .is_some_and(|it| it.repository == repository)
        {
            let Some(there) = read(&self.services.repository, id)
                .await?
                .filter(|it| it.body.node == self.services.node_id)
            else {
                return Ok(false);
            };
            let held = self.offer(record, stacks, Some(there.version), true).await?;
            version = held.map(|held| held.version);
        }
        // Stored first, or after a crash the missing record would look like another node's doing.
        self.store_offer(id, None, Vec::new()).await?;
        self.withdraw(id, version).await?;
        self.forget_offer(id).await.map(|()| true)
    }
}
