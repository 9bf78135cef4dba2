//! Shares paused sandboxes with other nodes, through the repository.
//!
//! Who owns a pause is decided by [`ortet_ownership`], and the [`driver`] carries out what that
//! says. This file decides only when: it answers the sandboxes' questions, publishes what their
//! feed reports, and looks at the records that the repository's feed reports.

mod calls;
mod driver;
mod states;
mod takeover;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use ortet_ownership::Goal;
use ortet_store::{Cursor, Kind, Layers, Repository};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::driver::{Driver, Outcome};
use self::states::State;
use crate::RuntimeConfig;
use crate::cluster::{Adoption, Membership};
use crate::error::{Result, to_completion};
use crate::feed::{Feed, Follower};
use crate::journal::Journal;
use crate::lifetime::Lifetime;
use crate::ownership::{Claim, HandoverSender, PauseSharing, SandboxView, Shown};
use crate::repository::{LOOKUP_LIMIT, RepositoryClient, at_most};

/// How many pauses are published at once, when nobody waits for them.
const BACKGROUND_WORKERS: usize = 8;
/// How long a request that can do without the repository waits for it.
const CHECK_LIMIT: Duration = Duration::from_secs(2);

/// What the replication of pauses is handed.
pub(crate) struct PauseServices {
    pub node_id: String,
    pub repository: RepositoryClient,
    pub sandboxes: Arc<dyn SandboxView>,
    pub handovers: HandoverSender,
    pub journal: Journal,
    pub layers: Layers,
    pub runtimes: RuntimeConfig,
    pub cluster: Membership,
    pub lifetime: Lifetime,
    /// The node's `auto_pause_retention_seconds`.
    pub default_retention: Option<u64>,
}

/// Clones are handles to the same one.
#[derive(Clone)]
pub(crate) struct Pauses {
    driver: Arc<Driver>,
    background: Arc<Background>,
}

/// The publishing that no request waits for.
struct Background {
    workers: Semaphore,
    /// Sandboxes that are waiting for a worker.
    queued: Mutex<HashSet<String>>,
    /// Sandboxes to look at in the next refresh.
    postponed: Mutex<HashSet<String>>,
    /// Sandboxes whose claim is over.
    released: Feed<String>,
    /// How far the repository's feed has been read.
    cursor: Mutex<Cursor>,
}

/// Has a pause offered again after a claim, in case it is still there. A claim may have withdrawn
/// the pause even if it failed.
struct OfferAgain(Arc<Background>, String);

impl Drop for OfferAgain {
    fn drop(&mut self) {
        self.0.released.send(&self.1);
    }
}

impl Pauses {
    pub(crate) fn open(services: PauseServices) -> Result<Self> {
        let background = Background {
            workers: Semaphore::new(BACKGROUND_WORKERS),
            queued: Mutex::default(),
            postponed: Mutex::default(),
            released: Feed::default(),
            cursor: Mutex::default(),
        };
        Ok(Self { driver: Arc::new(Driver::open(services)?), background: Arc::new(background) })
    }

    /// Has the repository follow all sandboxes, and never returns.
    pub(crate) async fn follow(self, changes: Arc<Follower<String>>) {
        let released = self.background.released.follow();
        self.driver.states.notice_changes_at_start(&*self.driver.services.sandboxes);
        let mut ids = self.all_ids();
        loop {
            ids.into_iter().filter(|id| self.is_due(id)).for_each(|id| self.publish_soon(id));
            ids = tokio::select! {
                ids = changes.next() => ids,
                ids = released.next() => ids,
            };
        }
    }

    /// Notices the pauses that other nodes have taken, and tries again what failed. While nothing
    /// changes this is one request, however many pauses there are.
    pub(crate) async fn refresh(&self) -> Result<()> {
        let (repository, states) = (&self.driver.services.repository, &self.driver.states);
        let cursor = self.background.cursor.lock().clone();
        let (changes, cursor) = repository.call(move |store| store.changes(&cursor)).await?;
        let mut ids = changes.names(Kind::Sandbox).unwrap_or_else(|| states.ids());
        ids.retain(|id| states.get(id).offer().is_some());
        let mut due = Vec::new();
        if !ids.is_empty() {
            let read = move |store: &Repository| Ok((store.versions(Kind::Sandbox, &ids)?, ids));
            let (versions, ids) = repository.call(read).await?;
            due.extend(ids.into_iter().filter(|id| {
                states.get(id).offer().is_some_and(|offer| versions.get(id) != Some(&offer.version))
            }));
        }
        *self.background.cursor.lock() = cursor;
        due.extend(self.background.postponed.lock().drain());
        due.into_iter().for_each(|id| self.publish_soon(id));
        Ok(())
    }

    /// Returns once the repository has every pause of this node, and no record that is left over.
    pub(crate) async fn settle(&self) -> Result<()> {
        let publish = async |id: String| {
            let _worker = self.background.workers.acquire().await;
            self.publish(&id).await.map(drop)
        };
        let due: Vec<_> = self.all_ids().into_iter().filter(|id| self.is_due(id)).collect();
        join_all(due.into_iter().map(publish).collect::<Vec<_>>()).await.into_iter().collect()
    }

    pub(crate) fn any_running(&self) -> bool {
        let sandboxes = &self.driver.services.sandboxes;
        sandboxes.ids().iter().any(|id| matches!(sandboxes.shown(id), Shown::Running))
    }

    /// The sandboxes that are here, or that may have a record of this node's.
    fn all_ids(&self) -> HashSet<String> {
        self.driver.services.sandboxes.ids().into_iter().chain(self.driver.states.ids()).collect()
    }

    /// Whether the repository has yet to hear of a change of this sandbox.
    fn is_due(&self, id: &str) -> bool {
        match self.driver.services.sandboxes.shown(id) {
            Shown::Paused(_) => !self.is_published(id),
            Shown::Running | Shown::Absent => self.driver.states.get(id) != State::Local,
        }
    }

    fn publish_soon(&self, id: String) {
        if !self.background.queued.lock().insert(id.clone()) {
            return;
        }
        let pauses = self.clone();
        tokio::spawn(async move {
            let _worker = pauses.background.workers.acquire().await;
            pauses.background.queued.lock().remove(&id);
            if let Err(error) = pauses.publish(&id).await {
                tracing::warn!(sandbox = id, %error, "cannot publish a pause or its end");
            }
        });
    }

    fn postpone(&self, id: &str) {
        self.background.postponed.lock().insert(id.to_owned());
    }
}

#[async_trait]
impl PauseSharing for Pauses {
    async fn claim(&self, id: &str) -> Result<Option<Claim>> {
        let (driver, again) = (self.driver.clone(), OfferAgain(self.background.clone(), id.into()));
        at_most(LOOKUP_LIMIT, async move {
            Ok(match driver.pursue(&again.1, Goal::Claim, LOOKUP_LIMIT).await? {
                Outcome::Reached(no_steps) => Some(Box::new((no_steps, again)) as Claim),
                Outcome::Taken(_) | Outcome::Declined => None,
            })
        })
        .await
    }

    async fn check(&self, id: &str) {
        if !self.driver.has_offer(id) {
            return;
        }
        let (pauses, own_id) = (self.clone(), id.to_owned());
        let check = async move {
            let outcome = pauses.driver.pursue(&own_id, Goal::Publish, CHECK_LIMIT).await;
            if let Outcome::Taken(ended) = outcome.inspect_err(|_| pauses.postpone(&own_id))? {
                ended.wait().await;
            }
            Ok(())
        };
        if let Err(error) = at_most(CHECK_LIMIT, check).await {
            tracing::warn!(sandbox = id, %error, "cannot tell whether another node has taken it");
        }
    }

    async fn publish(&self, id: &str) -> Result<bool> {
        let (driver, own_id) = (self.driver.clone(), id.to_owned());
        let publish = async move {
            driver.upload(&own_id).await?;
            let outcome = driver.pursue(&own_id, Goal::Publish, Duration::MAX).await?;
            Ok(matches!(outcome, Outcome::Taken(_)))
        };
        to_completion(publish).await.inspect_err(|_| self.postpone(id))
    }

    async fn take_over(&self, adoption: Adoption) -> Result<Option<String>> {
        let pauses = self.clone();
        at_most(LOOKUP_LIMIT, async move {
            let id = adoption.id.clone();
            let keeper = takeover::take_over(&pauses.driver, adoption).await;
            // A refresh may have passed over a later takeover, before this node had stored its own.
            if pauses.driver.has_offer(&id) {
                pauses.postpone(&id);
            }
            keeper
        })
        .await
    }

    fn is_published(&self, id: &str) -> bool {
        let sandbox = self.driver.services.sandboxes.shown(id).sandbox();
        let state = self.driver.states.get(id);
        matches!(state, State::Offered(_)) && state.offer_of(sandbox).is_some()
    }
}
