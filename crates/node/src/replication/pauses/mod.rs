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

mod takeover;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use jiff::Timestamp;
use ortet_store::Kind::Sandbox as SANDBOX;
use ortet_store::{Digest, Layers, Stack, Version};
use ortet_util::KeyedLock;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::SandboxInfo;
use crate::capacity::Capacity;
use crate::cluster::Membership;
use crate::error::{Context, Result};
use crate::feed::Follower;
use crate::journal::Journal;
use crate::lifetime::Lifetime;
use crate::ownership::{SandboxView, Shown, Transfer, TransferSender};
use crate::records::{
    Change, Kind, Offer, Offered, Record, SandboxRecord, Standing, StateRecord, Versioned,
};
use crate::repository::RepositoryClient;

/// How many pauses are published at once, when nobody waits for them.
const BACKGROUND_TURNS: usize = 8;

/// What the replication of pauses is handed.
pub(crate) struct PauseServices {
    pub node_id: String,
    pub repository: RepositoryClient,
    pub sandboxes: Arc<dyn SandboxView>,
    pub transfers: TransferSender,
    pub journal: Journal,
    pub layers: Layers,
    pub capacity: Arc<Capacity>,
    pub cluster: Membership,
    pub lifetime: Lifetime,
    /// The node's `auto_pause_retention_seconds`.
    pub default_retention: Option<u64>,
}

/// Clones are handles to the same one.
#[derive(Clone)]
pub(crate) struct Pauses {
    services: Arc<PauseServices>,
    offers: Arc<Offers>,
    locks: KeyedLock<String>,
    background: Arc<Semaphore>,
}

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
    pub(crate) fn load(records: &crate::records::Records) -> Result<Self> {
        let all =
            records.all::<Offer>(Kind::Offer)?.into_iter().map(|offer| (offer.id.clone(), offer));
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
    repository: &RepositoryClient,
    id: &str,
) -> Result<Option<ortet_store::Record<Offered>>> {
    let id = id.to_owned();
    let found = repository.call(move |repository| repository.get(SANDBOX, &id)).await?;
    Ok(found.map(|record| record.map(|Versioned(body)| body)))
}

async fn delete(repository: &RepositoryClient, id: &str, version: Version) -> Result<bool> {
    let id = id.to_owned();
    repository.call(move |repository| repository.delete(SANDBOX, &id, &version)).await
}

impl Pauses {
    pub(crate) fn open(services: PauseServices) -> Result<Self> {
        let offers = Arc::new(Offers::load(&services.journal.records)?);
        let background = Arc::new(Semaphore::new(BACKGROUND_TURNS));
        Ok(Self { services: Arc::new(services), offers, locks: KeyedLock::default(), background })
    }

    /// Has the repository follow a change of a sandbox, in the background.
    pub(super) fn offer_soon(&self, id: &str, paused: bool) {
        if !(paused || self.offers.has(id)) || !self.offers.queued.lock().insert(id.into()) {
            return;
        }
        let (node, id) = (self.clone(), id.to_owned());
        tokio::spawn(async move {
            let _turn = node.background.acquire().await;
            node.offers.queued.lock().remove(&id);
            if let Err(error) = node.reconcile(&id).await {
                tracing::warn!(sandbox = id, %error, "cannot publish a pause or its end");
                node.offers.failed.lock().insert(id);
            }
        });
    }

    /// The sandboxes that are paused or have an offer.
    fn offerable(&self) -> HashSet<String> {
        let mut ids: HashSet<_> = self.offers.by_id.lock().keys().cloned().collect();
        let sandboxes = &self.services.sandboxes;
        ids.extend(
            sandboxes
                .ids()
                .into_iter()
                .filter(|id| matches!(sandboxes.shown(id), Shown::Paused(..))),
        );
        ids
    }

    pub(crate) fn any_running(&self) -> bool {
        let sandboxes = &self.services.sandboxes;
        sandboxes.ids().iter().any(|id| matches!(sandboxes.shown(id), Shown::Running))
    }

    /// Has the repository follow all sandboxes, and never returns.
    pub(crate) async fn follow(self, changes: Arc<Follower<(String, bool)>>) {
        self.offerable().iter().for_each(|id| self.offer_soon(id, true));
        loop {
            changes.next().await.iter().for_each(|(id, paused)| self.offer_soon(id, *paused));
        }
    }

    /// Tries again what failed, and notices the sandboxes that other nodes have taken.
    pub(crate) async fn refresh(&self) -> Result<()> {
        let listing = self.services.repository.call(|repository| repository.list(SANDBOX)).await?;
        let mut due = std::mem::take(&mut *self.offers.failed.lock());
        for Offer { id, standing } in self.offers.by_id.lock().values() {
            if standing.as_ref().is_some_and(|ours| listing.get(id) != Some(&ours.version)) {
                due.insert(id.clone());
            }
        }
        due.iter().for_each(|id| self.offer_soon(id, true));
        Ok(())
    }

    pub(crate) async fn settle(&self) -> Result<()> {
        let mut ids = self.offerable();
        ids.retain(|id| {
            let Ok(Some((record, _))) = self.paused(id) else { return true };
            self.offers.standing(&record.info.value()).filter(|it| !it.held).map(|it| it.content)
                != content(&record).ok()
        });
        let settle = async |id: &String| {
            let _turn = self.background.acquire().await;
            self.reconcile(id).await
        };
        join_all(ids.iter().map(settle).collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// The stored record of a sandbox, and its stacks, if it is paused.
    pub(super) fn paused(&self, id: &str) -> Result<Option<(SandboxRecord, Vec<Stack>)>> {
        let Some(record) = self.services.journal.records.get::<SandboxRecord>(Kind::Sandbox, id)?
        else {
            return Ok(None);
        };
        let StateRecord::Paused(snapshot) = &record.state else { return Ok(None) };
        let layers = &self.services.layers;
        let (snapshot, info) = (snapshot.hold(layers), record.info.value().holding_start(layers));
        let stacks = snapshot.stacks().chain(info.whole_start_stacks(layers)).cloned().collect();
        Ok(Some((record, stacks)))
    }

    pub(super) async fn store_offer(
        &self,
        id: &str,
        standing: Option<Standing>,
        mut with: Vec<Change>,
    ) -> Result<()> {
        let offer = Offer { id: id.to_owned(), standing };
        with.push(Change::put(Kind::Offer, id, &offer));
        self.services.journal.records.write(with).await?;
        self.offers.by_id.lock().insert(id.to_owned(), offer);
        Ok(())
    }

    /// Writes a record with this node's name, if the present one is still `expected`.
    pub(super) async fn offer(
        &self,
        sandbox: SandboxRecord,
        stacks: Vec<Stack>,
        expected: Option<Version>,
        held: bool,
    ) -> Result<Option<Standing>> {
        let (content, paused_at) = (content(&sandbox)?, sandbox.info.end_at);
        let expires_at = sandbox.info.paused.as_ref().and_then(|paused| paused.expires_at);
        let expires_at = expires_at.map(|time| UNIX_EPOCH + time.as_duration().unsigned_abs());
        let body = Offered { node: self.services.node_id.clone(), sandbox, held };
        self.services
            .repository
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
    pub(super) async fn withdraw(&self, id: &str, mut version: Option<Version>) -> Result<()> {
        // After a power cut, the offer without its record would look like another node's takeover.
        self.services.journal.records.sync().await?;
        loop {
            if let Some(version) = version
                && delete(&self.services.repository, id, version).await?
            {
                return Ok(());
            }
            match read(&self.services.repository, id)
                .await?
                .filter(|record| record.body.node == self.services.node_id)
            {
                Some(record) => version = Some(record.version),
                None => return Ok(()),
            }
        }
    }

    pub(super) async fn forget_offer(&self, id: &str) -> Result<()> {
        self.services
            .journal
            .records
            .write(vec![Change::Delete(Kind::Offer, id.to_owned())])
            .await?;
        self.offers.by_id.lock().remove(id);
        Ok(())
    }

    /// Makes the repository's record say what this node's does. If another node has taken the
    /// sandbox, it ends here.
    pub(super) async fn reconcile(&self, id: &str) -> Result<()> {
        if let Some(paused_at) = self.mirror(id).await? {
            self.services.transfers.send(Transfer::Left { id: id.into(), paused_at }).await;
        }
        Ok(())
    }

    /// Writes or withdraws the record. If another node has taken the sandbox, gives which pause.
    async fn mirror(&self, id: &str) -> Result<Option<Timestamp>> {
        let offers = &self.offers;
        // The long part comes before the lock, which a resume needs.
        if let Some((_, stacks)) =
            self.paused(id)?.filter(|(record, _)| offers.standing(&record.info.value()).is_none())
        {
            self.services
                .repository
                .call_bulk(move |repository| repository.publish(&stacks))
                .await?;
        }
        let repository = self.services.repository.call(|repository| repository.id()).await?;
        let _lock = self.locks.lock(id.to_owned()).await;
        while let Some((record, stacks)) = self.paused(id)? {
            let there = read(&self.services.repository, id).await?;
            let ours = there.as_ref().filter(|there| there.body.node == self.services.node_id);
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
                (None, _) => self.store_offer(id, None, Vec::new()).await?,
            }
            let (expected, held) = (there.map(|there| there.version), standing.is_none());
            let written = self.offer(record, stacks, expected, held).await?;
            if written.is_some() {
                self.store_offer(id, written, Vec::new()).await?;
                if !held {
                    return Ok(None);
                }
                self.services.journal.records.sync().await?;
            }
        }
        if offers.has(id) {
            self.withdraw(id, None).await?;
            self.forget_offer(id).await?;
        }
        Ok(None)
    }
}
