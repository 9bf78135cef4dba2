//! Offers paused sandboxes to other nodes, through the repository.
//!
//! A paused sandbox has a record there that names its node. Any node that is asked for the sandbox
//! takes it over by writing its own name, and its node withdraws the record before it resumes,
//! changes or deletes it.
//! Both are conditional writes, so only one of them succeeds.
//!
//! A node must never doubt whether a missing record is its own doing. So a record is first written,
//! and last written, as held, when nobody may take it. Between those two writes the node has a
//! [`Standing`] stored, and a record that is then missing or another's has been taken.
//!
//! Outside a cluster, a resume does not wait for a repository that is away. If another node can
//! still reach it and is asked for the same sandbox then, the sandbox runs twice.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use jiff::Timestamp;
use ortet_store::{Digest, Kind::Sandbox as SANDBOX, Stack, Version};
use parking_lot::Mutex;

use crate::db::{Change, Db, Kind};
use crate::error::{Doing, Result};
use crate::records::{Offer, Offered, Record, SandboxRecord, Standing, StateRecord, Versioned};
use crate::sharing::{Sharing, at_most};
use crate::{Node, SandboxInfo};

/// How long a request that can do without the repository waits for it.
pub(super) const WITHDRAWAL_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct Offers {
    by_id: Mutex<HashMap<String, Offer>>,
    /// Sandboxes whose task has not begun yet.
    queued: Mutex<HashSet<String>>,
    /// Sandboxes whose last attempt failed.
    failed: Mutex<HashSet<String>>,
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

    pub(super) fn has(&self, id: &str) -> bool {
        self.by_id.lock().contains_key(id)
    }

    /// The standing offer of the sandbox's present pause.
    pub(super) fn standing(&self, info: &SandboxInfo) -> Option<Standing> {
        let standing = self.by_id.lock().get(&info.id)?.standing.clone()?;
        (info.paused.is_some() && standing.paused_at == info.end_at).then_some(standing)
    }
}

fn content(record: &SandboxRecord) -> Result<Digest> {
    serde_json::to_vec(record).map(Digest::of).doing("encode a sandbox's record")
}

pub(super) async fn read(
    sharing: &Sharing,
    id: &str,
) -> Result<Option<ortet_store::Record<Offered>>> {
    let id = id.to_owned();
    let found = sharing.call(move |repository| repository.get(SANDBOX, &id)).await?;
    Ok(found.map(|record| record.map(|Versioned(body)| body)))
}

async fn delete(sharing: &Sharing, id: &str, version: Version) -> Result<bool> {
    let id = id.to_owned();
    sharing.call(move |repository| repository.delete(SANDBOX, &id, &version)).await
}

impl Node {
    /// Whether a paused sandbox would outlive this node. `None` if it runs, or there is no repository.
    pub fn is_published(&self, info: &SandboxInfo) -> Option<bool> {
        info.paused
            .and(self.sharing())
            .map(|sharing| sharing.sandboxes.standing(info).is_some_and(|it| !it.held))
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
            sharing
                .sandboxes
                .standing(&record.info.value())
                .filter(|it| !it.held)
                .map(|it| it.content)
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
    pub(super) fn paused(&self, id: &str) -> Result<Option<(SandboxRecord, Vec<Stack>)>> {
        let Some(record) = self.0.db.get::<SandboxRecord>(Kind::Sandbox, id)? else {
            return Ok(None);
        };
        let StateRecord::Paused(snapshot) = &record.state else { return Ok(None) };
        let layers = &self.0.host.layers;
        let (snapshot, info) = (snapshot.hold(layers), record.info.value().holding_start(layers));
        let stacks = snapshot.stacks().chain(info.whole_start_stacks(layers)).cloned().collect();
        Ok(Some((record, stacks)))
    }

    pub(super) async fn store_offer(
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
    pub(super) async fn offer(
        &self,
        sharing: &Sharing,
        sandbox: SandboxRecord,
        stacks: Vec<Stack>,
        expected: Option<Version>,
        held: bool,
    ) -> Result<Option<Standing>> {
        let (content, paused_at) = (content(&sandbox)?, sandbox.info.end_at);
        let expires_at = sandbox.info.paused.as_ref().and_then(|paused| paused.expires_at);
        let expires_at = expires_at.map(|time| UNIX_EPOCH + time.as_duration().unsigned_abs());
        let body = Offered { node: self.0.id.clone(), sandbox, held };
        sharing
            .call(move |to| {
                let written = to.put(
                    SANDBOX,
                    &body.sandbox.info.id,
                    expected.as_ref(),
                    &Versioned(&body),
                    &stacks,
                    expires_at,
                )?;
                let repository = to.id()?;
                Ok(written.map(|version| Standing {
                    repository,
                    version,
                    held,
                    paused_at,
                    content,
                }))
            })
            .await
    }

    /// Deletes this node's record of a sandbox, if there is one.
    pub(super) async fn withdraw(
        &self,
        sharing: &Sharing,
        id: &str,
        mut version: Option<Version>,
    ) -> Result<()> {
        // After a power cut, the offer without its record would look like another node's takeover.
        self.0.db.sync().await?;
        loop {
            if let Some(version) = version
                && delete(sharing, id, version).await?
            {
                return Ok(());
            }
            match read(sharing, id).await?.filter(|record| record.body.node == self.0.id) {
                Some(record) => version = Some(record.version),
                None => return Ok(()),
            }
        }
    }

    pub(super) async fn forget_offer(&self, sharing: &Sharing, id: &str) -> Result<()> {
        self.0.db.write(vec![Change::Delete(Kind::Offer, id.to_owned())]).await?;
        sharing.sandboxes.by_id.lock().remove(id);
        Ok(())
    }

    /// Makes the repository's record say what this node's does. If another node has taken the
    /// sandbox, it ends here.
    pub(super) async fn reconcile(&self, sharing: &Sharing, id: &str) -> Result<()> {
        let (Some(paused_at), Some(sandbox)) = (self.mirror(sharing, id).await?, self.handle(id))
        else {
            return Ok(());
        };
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

    /// For a sandbox's own task: publishes its pause, and gives whether another node has taken it.
    pub(super) async fn offer_now(&self, id: &str) -> Result<bool> {
        let Some(sharing) = self.sharing() else { return Ok(false) };
        Ok(self.mirror(sharing, id).await?.is_some())
    }

    /// Writes or withdraws the record. If another node has taken the sandbox, gives which pause.
    async fn mirror(&self, sharing: &Sharing, id: &str) -> Result<Option<Timestamp>> {
        let offers = &sharing.sandboxes;
        // The long part comes before the lock, which a resume needs.
        if let Some((_, stacks)) =
            self.paused(id)?.filter(|(record, _)| offers.standing(&record.info.value()).is_none())
        {
            sharing.call(move |repository| repository.publish(&stacks)).await?;
        }
        let repository = sharing.call(|repository| repository.id()).await?;
        let _lock = sharing.lock(id).await;
        while let Some((record, stacks)) = self.paused(id)? {
            let there = read(sharing, id).await?;
            let ours = there.as_ref().filter(|there| there.body.node == self.0.id);
            let standing =
                offers.standing(&record.info.value()).filter(|it| it.repository == repository);
            match (&standing, ours) {
                (Some(standing), None) => return Ok(Some(standing.paused_at)),
                (Some(standing), Some(ours))
                    if standing.version == ours.version
                        && standing.content == content(&record)?
                        && !standing.held =>
                {
                    return Ok(None);
                }
                (Some(_), Some(_)) => {}
                (None, _) => self.store_offer(sharing, id, None, Vec::new()).await?,
            }
            let (expected, held) = (there.map(|there| there.version), standing.is_none());
            let written = self.offer(sharing, record, stacks, expected, held).await?;
            if written.is_some() {
                self.store_offer(sharing, id, written, Vec::new()).await?;
                if !held {
                    return Ok(None);
                }
                self.0.db.sync().await?;
            }
        }
        if offers.has(id) {
            self.withdraw(sharing, id, None).await?;
            self.forget_offer(sharing, id).await?;
        }
        Ok(None)
    }
}
