//! Keeps a node in step with a repository that other nodes may share.
//!
//! Every change is made and stored locally first, and published afterwards, so the repository is
//! on the path of nothing but the requests that promise it. [`TemplateMirror`] follows the catalog's
//! feed of changes, and [`Pauses`] follows that of the sandboxes. The build cache lives in the
//! repository alone.

mod pauses;
mod templates;

use std::sync::Arc;
use std::time::Duration;

use ortet_store::Repository;

pub(crate) use self::pauses::{PauseServices, Pauses};
pub(crate) use self::templates::TemplateMirror;
use crate::Config;
use crate::error::Result;
use crate::feed::Follower;
use crate::lifetime::Lifetime;
use crate::repository::{RepositoryClient, at_most};

/// How long a stopping node goes on publishing. The next server does the rest.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(60);

/// Clones are handles to the same one.
#[derive(Clone)]
pub(crate) struct Replication {
    pub repository: RepositoryClient,
    pub templates: Arc<TemplateMirror>,
    pub pauses: Pauses,
}

impl Replication {
    /// Catches up with the repository, and from then on keeps in step with it.
    pub(crate) async fn start(
        &self,
        config: &Config,
        sandbox_changes: Arc<Follower<String>>,
        lifetime: &Lifetime,
    ) {
        tracing::info!("using the repository {}", self.repository.place());
        self.templates.start(config.quotas.limit_storage()).await;
        lifetime.spawn_until_stopped(self.pauses.clone().follow(sandbox_changes));
        lifetime.spawn_until_stopped(self.templates.clone().work_in_background());

        let (replication, interval) =
            (self.clone(), Duration::from_secs(config.snapshot.refresh_seconds));
        lifetime.spawn_until_stopped(async move {
            loop {
                if let Err(error) = replication.refresh().await {
                    tracing::warn!(%error);
                }
                tokio::time::sleep(interval).await;
            }
        });
        let (repository, interval) =
            (self.repository.clone(), Duration::from_secs(config.snapshot.gc_interval_seconds));
        lifetime.spawn_until_stopped(async move {
            while !interval.is_zero() {
                tokio::time::sleep(interval).await;
                match repository.call_bulk(move |it| it.collect_if_due(interval)).await {
                    Ok(Some(collected)) => tracing::info!(?collected, "collected garbage"),
                    Ok(None) => {}
                    Err(error) => tracing::warn!(%error),
                }
            }
        });
    }

    async fn refresh(&self) -> Result<()> {
        self.repository.call(Repository::refresh).await?;
        self.templates.refresh().await?;
        self.pauses.refresh().await
    }

    /// Returns once the repository and this node have all of each other's changes.
    pub(crate) async fn settle(&self) -> Result<()> {
        tokio::try_join!(self.templates.settle(), self.pauses.settle()).map(drop)
    }

    /// Publishes what is still due. If no sandbox is left running, the node then pins no layer.
    pub(crate) async fn stop(&self) {
        let replication = self.clone();
        let last_changes = async move {
            replication.settle().await?;
            match replication.pauses.any_running() {
                true => Ok(()),
                false => replication.repository.call(Repository::leave).await,
            }
        };
        if let Err(error) = at_most(SHUTDOWN_LIMIT, last_changes).await {
            tracing::warn!(%error, "stopping with changes that are not published yet");
        }
    }
}
