//! Offers paused sandboxes to other nodes, through the repository.
//!
//! A paused sandbox has a record there that names its node. Any node that is asked for the sandbox
//! takes it over by writing its own name, and its node withdraws the record before it resumes,
//! changes or deletes it.
//! Both are conditional writes, so only one of them succeeds.
//!
//! A resume does not wait for a repository that is away. If another node can still reach it and is
//! asked for the same sandbox then, the sandbox runs twice.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use jiff::Timestamp;
use ortet_store::{Digest, Kind::Sandbox as SANDBOX, Stack, Version};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;
use uuid::Uuid;

use super::actor::{Actor, Record, State, StateRecord};
use crate::db::{Change, Db, Kind};
use crate::error::{Doing, Error, Result};
use crate::events::{Event, EventKind};
use crate::sharing::{LOOKUP_LIMIT, Sharing, at_most};
use crate::{Node, SandboxInfo};

/// How long a request that can do without the repository waits for it.
const WITHDRAWAL_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct Offers {
    by_id: Mutex<HashMap<String, Offer>>,
    /// Sandboxes whose task has not begun yet.
    queued: Mutex<HashSet<String>>,
    /// Sandboxes whose last attempt failed.
    failed: Mutex<HashSet<String>>,
}

/// Says that the repository may hold a record of this node's. It is stored before the record is written.
#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    id: String,
    /// Set while the record is known to be there, unless another node has taken it.
    standing: Option<Standing>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Standing {
    repository: Uuid,
    version: Version,
    paused_at: Timestamp,
    content: Digest,
}

/// The record in the repository.
#[derive(Serialize, Deserialize)]
struct Offered {
    node: String,
    sandbox: Record,
}

impl Offers {
    pub(crate) fn load(db: &Db) -> Result<Self> {
        let all = db.all::<Offer>(Kind::Offer)?.into_iter().map(|offer| (offer.id.clone(), offer));
        Ok(Self {
            by_id: Mutex::new(all.collect()),
            queued: Mutex::default(),
            failed: Mutex::default(),
        })
    }

    fn has(&self, id: &str) -> bool {
        self.by_id.lock().contains_key(id)
    }

    /// The standing offer of the sandbox's present pause.
    fn standing(&self, info: &SandboxInfo) -> Option<Standing> {
        let standing = self.by_id.lock().get(&info.id)?.standing.clone()?;
        (info.paused.is_some() && standing.paused_at == info.end_at).then_some(standing)
    }
}

fn content(record: &Record) -> Result<Digest> {
    serde_json::to_vec(record).map(Digest::of).doing("encode a sandbox's record")
}

async fn read(sharing: &Sharing, id: &str) -> Result<Option<ortet_store::Record<Offered>>> {
    let id = id.to_owned();
    sharing.call(move |repository| repository.get(SANDBOX, &id)).await
}

async fn delete(sharing: &Sharing, id: &str, version: Version) -> Result<bool> {
    let id = id.to_owned();
    sharing.call(move |repository| repository.delete(SANDBOX, &id, &version)).await
}

impl Node {
    /// Whether a paused sandbox would outlive this node. `None` if it runs, or there is no repository.
    pub fn is_published(&self, info: &SandboxInfo) -> Option<bool> {
        info.paused.and(self.sharing()).map(|sharing| sharing.sandboxes.standing(info).is_some())
    }

    /// Has the repository follow a change of a sandbox, in the background.
    pub(super) fn offer_soon(&self, id: &str, paused: bool) {
        let Some(sharing) = self.sharing() else { return };
        if !(paused || sharing.sandboxes.has(id))
            || !sharing.sandboxes.queued.lock().insert(id.into())
        {
            return;
        }
        let (node, sharing, id) = (self.clone(), sharing.clone(), id.to_owned());
        tokio::spawn(async move {
            let _turn = sharing.background.acquire().await;
            sharing.sandboxes.queued.lock().remove(&id);
            if let Err(error) = node.reconcile(&sharing, &id).await {
                tracing::warn!(sandbox = id, %error, "cannot publish a pause or its end");
                sharing.sandboxes.failed.lock().insert(id);
            }
        });
    }

    /// The sandboxes that are paused or have an offer.
    fn offerable(&self, sharing: &Sharing) -> HashSet<String> {
        let mut ids: HashSet<_> = sharing.sandboxes.by_id.lock().keys().cloned().collect();
        let all = self.0.sandboxes.read();
        ids.extend(all.iter().filter(|(_, s)| s.info().paused.is_some()).map(|(id, _)| id.clone()));
        ids
    }

    pub(crate) fn offer_all_sandboxes(&self) {
        for id in self.sharing().into_iter().flat_map(|sharing| self.offerable(sharing)) {
            self.offer_soon(&id, true);
        }
    }

    /// Tries again what failed, and notices the sandboxes that other nodes have taken.
    pub(crate) async fn refresh_offers(&self, sharing: &Sharing) -> Result<()> {
        let listing = sharing.call(|repository| repository.list(SANDBOX)).await?;
        let mut due = std::mem::take(&mut *sharing.sandboxes.failed.lock());
        for Offer { id, standing } in sharing.sandboxes.by_id.lock().values() {
            if standing.as_ref().is_some_and(|ours| listing.get(id) != Some(&ours.version)) {
                due.insert(id.clone());
            }
        }
        due.iter().for_each(|id| self.offer_soon(id, true));
        Ok(())
    }

    pub(crate) async fn settle_offers(&self, sharing: &Sharing) -> Result<()> {
        let mut ids = self.offerable(sharing);
        ids.retain(|id| {
            let Ok(Some((record, _))) = self.paused(id) else { return true };
            sharing.sandboxes.standing(&record.info).map(|standing| standing.content)
                != content(&record).ok()
        });
        let settle = async |id: &String| {
            let _turn = sharing.background.acquire().await;
            self.reconcile(sharing, id).await
        };
        join_all(ids.iter().map(settle).collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// Ends this node's copy of a published pause, if another node has taken the sandbox over.
    /// Without an answer, the node goes by what it has.
    pub(super) async fn drop_if_taken(&self, team: &str, id: &str) {
        let (Some(sharing), Ok(info)) = (self.sharing().cloned(), self.sandbox(team, id)) else {
            return;
        };
        if sharing.sandboxes.standing(&info).is_some() {
            let node = self.clone();
            let check = async move { node.reconcile(&sharing, &info.id).await };
            if let Err(error) = at_most(WITHDRAWAL_LIMIT, check).await {
                tracing::warn!(sandbox = id, %error, "cannot tell whether another node has taken it");
            }
        }
    }

    /// The stored record of a sandbox, and its stacks, if it is paused.
    fn paused(&self, id: &str) -> Result<Option<(Record, Vec<Stack>)>> {
        let Some(record) = self.0.db.get::<Record>(Kind::Sandbox, id)? else { return Ok(None) };
        let StateRecord::Paused(snapshot) = &record.state else { return Ok(None) };
        let stacks = snapshot.load(&self.0.host.layers)?.stacks().cloned().collect();
        Ok(Some((record, stacks)))
    }

    async fn store_offer(
        &self,
        sharing: &Sharing,
        id: &str,
        standing: Option<Standing>,
        mut with: Vec<Change>,
    ) -> Result<()> {
        let offer = Offer { id: id.to_owned(), standing };
        with.push(Change::put(Kind::Offer, id, &offer));
        self.0.db.write(with).await?;
        sharing.sandboxes.by_id.lock().insert(id.to_owned(), offer);
        Ok(())
    }

    /// Writes a record with this node's name, if the present one is still `expected`.
    async fn offer(
        &self,
        sharing: &Sharing,
        sandbox: Record,
        stacks: Vec<Stack>,
        expected: Option<Version>,
    ) -> Result<Option<Standing>> {
        let (content, paused_at) = (content(&sandbox)?, sandbox.info.end_at);
        let expires_at = sandbox.info.paused.and_then(|paused| paused.expires_at);
        let expires_at = expires_at.map(|time| UNIX_EPOCH + time.as_duration().unsigned_abs());
        let body = Offered { node: self.0.id.clone(), sandbox };
        sharing
            .call(move |to| {
                let written = to.put(
                    SANDBOX,
                    &body.sandbox.info.id,
                    expected.as_ref(),
                    &body,
                    &stacks,
                    expires_at,
                )?;
                let repository = to.id()?;
                Ok(written.map(|version| Standing { repository, version, paused_at, content }))
            })
            .await
    }

    /// Deletes this node's record of a sandbox, and gives whether there was one.
    async fn withdraw(
        &self,
        sharing: &Sharing,
        id: &str,
        mut version: Option<Version>,
    ) -> Result<bool> {
        loop {
            if let Some(version) = version
                && delete(sharing, id, version).await?
            {
                return Ok(true);
            }
            match read(sharing, id).await?.filter(|record| record.body.node == self.0.id) {
                Some(record) => version = Some(record.version),
                None => return Ok(false),
            }
        }
    }

    async fn forget_offer(&self, sharing: &Sharing, id: &str) -> Result<()> {
        self.0.db.write(vec![Change::Delete(Kind::Offer, id.to_owned())]).await?;
        sharing.sandboxes.by_id.lock().remove(id);
        Ok(())
    }

    /// Makes the repository's record say what this node's does, unless another node has taken it.
    async fn reconcile(&self, sharing: &Sharing, id: &str) -> Result<()> {
        let offers = &sharing.sandboxes;
        // The long part comes before the lock, which a resume needs.
        if let Some((_, stacks)) =
            self.paused(id)?.filter(|(record, _)| offers.standing(&record.info).is_none())
        {
            sharing.call(move |repository| repository.publish(&stacks)).await?;
        }
        let repository = sharing.call(|repository| repository.id()).await?;
        let lock = sharing.lock(id).await;
        let paused_at = loop {
            let Some((record, stacks)) = self.paused(id)? else {
                if offers.has(id) {
                    self.withdraw(sharing, id, None).await?;
                    self.forget_offer(sharing, id).await?;
                }
                return Ok(());
            };
            let there = read(sharing, id).await?;
            let ours = there.as_ref().filter(|there| there.body.node == self.0.id);
            match (
                offers.standing(&record.info).filter(|standing| standing.repository == repository),
                ours,
            ) {
                (Some(standing), None) => break standing.paused_at,
                (Some(standing), Some(ours))
                    if standing.version == ours.version
                        && standing.content == content(&record)? =>
                {
                    return Ok(());
                }
                (Some(_), Some(_)) => {}
                (None, _) => self.store_offer(sharing, id, None, Vec::new()).await?,
            }
            let written =
                self.offer(sharing, record, stacks, there.map(|there| there.version)).await?;
            if written.is_some() {
                return self.store_offer(sharing, id, written, Vec::new()).await;
            }
        };
        drop(lock);
        let Some(sandbox) = self.handle(id) else { return Ok(()) };
        let ended = sandbox.ask(move |actor| {
            Box::pin(async move {
                if actor.info.paused.is_some() && actor.info.end_at == paused_at {
                    actor.give_up().await;
                }
                Ok(())
            })
        });
        ended.await.unwrap_or(Ok(()))
    }

    /// Makes a sandbox this node's, if the repository has it paused for this team.
    pub(super) async fn take_over(&self, team: &str, id: &str) -> Result<()> {
        let Some(sharing) = self.sharing().filter(|_| self.handle(id).is_none()).cloned() else {
            return Ok(());
        };
        let (node, team, id) = (self.clone(), team.to_owned(), id.to_owned());
        at_most(LOOKUP_LIMIT, async move {
            if sharing.sandboxes.has(&id) {
                // It has just ended here, and its record may be on its way out.
                node.reconcile(&sharing, &id).await?;
            }
            let _lock = sharing.lock(&id).await;
            while node.handle(&id).is_none() {
                node.check_running()?;
                let found =
                    read(&sharing, &id).await?.filter(|found| found.body.sandbox.info.team == team);
                let Some(ortet_store::Record { body, version, layers: _layers }) = found else {
                    break;
                };
                let StateRecord::Paused(snapshot) = &body.sandbox.state else { break };
                let (info, snapshot) =
                    (body.sandbox.info.clone(), snapshot.load(&node.0.host.layers)?);
                let stacks = snapshot.stacks().cloned().collect();
                let standing = node.offer(&sharing, body.sandbox, stacks, Some(version)).await?;
                if standing.is_some() {
                    let state = State::Paused(Box::new(snapshot));
                    let event = Event::asked(
                        EventKind::Paused,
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
            Ok(())
        })
        .await
    }
}

impl Actor {
    /// Withdraws the sandbox's offer ahead of a resume or a kill, and gives a lock that keeps it
    /// withdrawn. If another node has taken the sandbox, it ends here.
    pub(super) async fn claim(&mut self) -> Result<Option<OwnedMutexGuard<()>>> {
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
            if !sharing.sandboxes.has(id) {
                return Ok(Some(lock));
            }
            let repository = sharing.call(|repository| repository.id()).await?;
            let standing = sharing.sandboxes.standing(&info).filter(|s| s.repository == repository);
            // Read first, so that a repository that is away leaves the offer standing.
            if standing.is_some()
                && read(&sharing, id).await?.is_none_or(|there| there.body.node != node.0.id)
            {
                return Ok(None);
            }
            // Stored first, or after a crash the missing record would look like another node's doing.
            node.store_offer(&sharing, id, None, Vec::new()).await?;
            let version = standing.as_ref().map(|standing| standing.version.clone());
            if !node.withdraw(&sharing, id, version).await? && standing.is_some() {
                return node.store_offer(&sharing, id, standing, Vec::new()).await.map(|()| None);
            }
            node.forget_offer(&sharing, id).await.map(|()| Some(lock))
        };
        let Some(lock) = at_most(limit, claim).await? else {
            self.give_up().await;
            return Err(Error::no_sandbox(&self.info.id));
        };
        Ok(Some(lock))
    }

    async fn give_up(&mut self) {
        self.end(Event::asked(EventKind::Killed, "another node took it over")).await;
    }
}
