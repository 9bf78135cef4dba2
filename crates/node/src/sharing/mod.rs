//! Keeps a node in step with a repository that other nodes may share.
//!
//! Every change is made and stored locally first, and published afterwards, so the repository is
//! on the path of nothing but the requests that promise it. Templates are mirrored both ways
//! (`templates::shared`), paused sandboxes are offered to other nodes (`sandbox::shared`), and the
//! build cache lives in the repository alone.

mod upkeep;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ortet_store::{Repository, SnapshotConfig};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore};

pub use self::upkeep::StorageUse;
use crate::Node;
use crate::db::Db;
use crate::error::{Error, Result, blocking, to_completion};
use crate::sandbox::Offers;
use crate::templates::Mirror;

/// How many templates and sandboxes are published at once, when nobody waits for them.
const BACKGROUND_TURNS: usize = 8;
/// How long a request for something unknown waits to hear whether the repository has it.
pub(crate) const LOOKUP_LIMIT: Duration = Duration::from_secs(20);
/// How long a stopping node goes on publishing. The next server does the rest.
const FAREWELL_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Sharing {
    repository: Arc<Repository>,
    config: SnapshotConfig,
    pub templates: Mirror,
    pub sandboxes: Offers,
    pub background: Semaphore,
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Sharing {
    pub(crate) fn new(repository: Repository, config: SnapshotConfig, db: &Db) -> Result<Self> {
        Ok(Self {
            repository: Arc::new(repository),
            config,
            templates: Mirror::default(),
            sandboxes: Offers::load(db)?,
            background: Semaphore::new(BACKGROUND_TURNS),
            locks: Mutex::default(),
        })
    }

    /// Uses the repository, off the async threads.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Repository) -> ortet_store::Result<T> + Send + 'static,
    ) -> Result<T> {
        let repository = self.repository.clone();
        blocking(move || work(&repository).map_err(|error| Error::Platform(error.to_string())))
            .await
    }

    /// The right to change the record of one template or sandbox.
    pub(crate) async fn lock(&self, id: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.to_owned(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

/// Waits for `work` for at most `limit`. It goes on to its end in any case.
pub(crate) async fn at_most<T: Send + 'static>(
    limit: Duration,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let late =
        || Error::Platform(format!("the repository did not answer in {} s", limit.as_secs()));
    tokio::time::timeout(limit, to_completion(work)).await.unwrap_or_else(|_| Err(late()))
}

impl Node {
    pub(crate) fn sharing(&self) -> Option<&Arc<Sharing>> {
        self.0.sharing.as_ref()
    }

    /// Learns the repository's templates, and from then on keeps in step with it.
    pub(crate) async fn start_sharing(&self) {
        let Some(sharing) = self.sharing().cloned() else { return };
        tracing::info!("using the repository {}", sharing.repository.place());
        self.look_for_templates().await;
        self.offer_all_sandboxes();

        let stopping = &self.0.stopping;
        let (node, interval) = (self.clone(), Duration::from_secs(sharing.config.refresh_seconds));
        tokio::spawn(stopping.clone().run_until_cancelled_owned(node.publish_template_changes()));
        let (node, refreshed) = (self.clone(), sharing.clone());
        tokio::spawn(stopping.clone().run_until_cancelled_owned(async move {
            loop {
                if let Err(error) = node.refresh_from(&refreshed).await {
                    tracing::warn!(%error);
                }
                tokio::time::sleep(interval).await;
            }
        }));
        let interval = Duration::from_secs(sharing.config.gc_interval_seconds);
        tokio::spawn(stopping.clone().run_until_cancelled_owned(async move {
            while !interval.is_zero() {
                tokio::time::sleep(interval).await;
                match sharing.call(|repository| repository.collect(false, false)).await {
                    Ok(collected) => tracing::info!(?collected, "collected garbage"),
                    Err(error) => tracing::warn!(%error),
                }
            }
        }));
    }

    async fn refresh_from(&self, sharing: &Sharing) -> Result<()> {
        sharing.call(Repository::refresh).await?;
        self.refresh_templates(sharing).await?;
        self.refresh_offers(sharing).await
    }

    /// Returns once the repository and this node have all of each other's changes.
    async fn settle(&self, sharing: &Sharing) -> Result<()> {
        tokio::try_join!(self.settle_templates(sharing), self.settle_offers(sharing)).map(drop)
    }

    /// Publishes what is still due. If no sandbox is left running, the node then pins no layer.
    pub(crate) async fn stop_sharing(&self) {
        let (node, Some(sharing)) = (self.clone(), self.sharing().cloned()) else { return };
        let farewell = async move {
            node.settle(&sharing).await?;
            let running = node.0.sandboxes.read().values().any(|s| s.info().paused.is_none());
            if running { Ok(()) } else { sharing.call(Repository::leave).await }
        };
        if let Err(error) = at_most(FAREWELL_LIMIT, farewell).await {
            tracing::warn!(%error, "stopping with changes that are not published yet");
        }
    }
}
