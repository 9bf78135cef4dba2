//! Fetches what a request needs from other nodes. Without an answer in time, the node goes by what
//! it has, but never takes the silence to mean that a template does not exist.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::TemplateMirror;
use super::exchange::Exchange;
use crate::catalog::{Place, places};
use crate::error::{Error, Result};
use crate::model::DEFAULT_TAG;
use crate::repository::LOOKUP_LIMIT;

/// How long a request that can do without the repository waits for it, once for each name.
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);
/// How long a request waits for changes that the cluster has acknowledged. It is less than a gateway
/// waits for a node's part of a list.
const CLUSTER_PATIENCE: Duration = Duration::from_secs(5);

async fn finish_by(deadline: Instant, work: impl Future<Output = Result<()>>) -> Result<()> {
    let late = |_| Err(Error::RepositoryAway("the repository did not answer in time".into()));
    let outcome = timeout_at(deadline, work).await.unwrap_or_else(late);
    outcome.inspect_err(|error| tracing::warn!(%error, "cannot look for templates"))
}

/// The same, for a caller that goes on in any case.
pub(super) async fn wait_until(deadline: Instant, work: impl Future<Output = Result<()>>) {
    let _ = finish_by(deadline, work).await;
}

impl TemplateMirror {
    /// Makes `reference` mean here what it means on other nodes. If it means nothing here, the
    /// repository is always asked, since another node may just have made it. This fails if the node
    /// cannot tell without the repository, and that gave no answer.
    pub(crate) async fn look_for(&self, team: &str, reference: &str) -> Result<()> {
        self.read_feed_for_cluster().await;
        if self.is_known(team, reference) {
            return self.look_once(team, reference, true).await;
        }
        let outcome = self.read_again(team, reference, || self.is_known(team, reference)).await;
        if self.is_known(team, reference) {
            // Another candidate, whose record could not be read, may still outrank this one.
            return self.look_once(team, reference, true).await;
        }
        if self.exchange.catalog.resolves(team, reference) { Ok(()) } else { outcome }
    }

    /// The same, for a request that goes on just as well if there is no such template.
    pub(crate) async fn look_briefly_for(&self, team: &str, reference: &str) {
        self.read_feed_for_cluster().await;
        let _ = self.look_once(team, reference, false).await;
    }

    /// Takes in all that other nodes have done to the team's template `reference`.
    pub(crate) async fn look_for_latest(&self, team: &str, reference: &str) -> Result<()> {
        let outcome = self.read_again(team, reference, || false).await;
        let catalog = &self.exchange.catalog;
        let is_own = catalog.with_builds(team, reference).is_ok();
        if is_own && catalog.resolves(team, reference) { Ok(()) } else { outcome }
    }

    /// Lets the catalog list the templates and snapshots of all nodes. In a cluster, that includes
    /// every change which has been acknowledged. This fails until all records have been read once.
    pub(crate) async fn prepare_list(&self) -> Result<()> {
        let patience = match self.exchange.cluster.get() {
            Some(_) => CLUSTER_PATIENCE,
            None if self.outlines.are_complete() => return Ok(()),
            None => LOOKUP_LIMIT,
        };
        let outcome = finish_by(Instant::now() + patience, self.complete_outlines()).await;
        if self.outlines.are_complete() { Ok(()) } else { outcome }
    }

    fn is_known(&self, team: &str, reference: &str) -> bool {
        self.exchange.catalog.existing(team, reference).is_ok_and(|(template, tag)| {
            template.find(tag.as_deref().unwrap_or(DEFAULT_TAG)).is_some()
        })
    }

    /// The ids that `reference` may stand for, without those that could not win against the
    /// template that it means here.
    fn candidates(&self, team: &str, reference: &str, stop_at_known: bool) -> Vec<String> {
        let known = self.exchange.catalog.existing(team, reference).ok().filter(|_| stop_at_known);
        let mut ids = Vec::new();
        for place in places(team, reference) {
            match place {
                Place::Id(id) => ids.push(id),
                Place::Name { team, name } => ids.extend(self.exchange.names.ids_of(&team, &name)),
            }
            if known.as_ref().is_some_and(|(template, _)| ids.contains(&template.head.id)) {
                break;
            }
        }
        ids
    }

    /// Reads the candidates that the node does not follow yet, and in a cluster those that changed.
    /// With `must_know`, it fails unless the repository has answered about each, now or earlier.
    async fn look_once(&self, team: &str, reference: &str, must_know: bool) -> Result<()> {
        let each = self
            .candidates(team, reference, true)
            .into_iter()
            .map(|id| self.look_at(id, must_know));
        join_all(each).await.into_iter().collect()
    }

    async fn look_at(&self, id: String, must_know: bool) -> Result<()> {
        let Exchange { catalog, cluster, changed_there, .. } = &*self.exchange;
        if catalog.holds(&id) {
            if cluster.get().is_some() && changed_there.get(&id).is_some() {
                wait_until(Instant::now() + CLUSTER_PATIENCE, self.exchange.run(&id)).await;
            }
            return Ok(());
        }
        let (absent, asked_at) = (&self.follower.absent, self.follower.watch(&id));
        let is_unknown = must_know && !absent.contains(&id);
        if let Some(mark) = changed_there.get(&id) {
            // Only the question whether it exists, which is one request, may be given up this soon.
            let deadline =
                if is_unknown { Instant::now() + LOOKUP_LIMIT } else { asked_at + BRIEF_PATIENCE };
            let answer = match Instant::now() < deadline {
                true => Some(finish_by(deadline, self.outlines.read_one(&id)).await),
                false => None,
            };
            if catalog.has_outline(&id) {
                return finish_by(Instant::now() + LOOKUP_LIMIT, self.exchange.run(&id)).await;
            }
            match answer {
                Some(Ok(())) if !catalog.holds(&id) => changed_there.clear(&id, Some(mark)),
                Some(Err(error)) if is_unknown => return Err(error),
                _ => return Ok(()),
            }
        }
        if is_unknown && !catalog.holds(&id) {
            absent.add(&id).await;
        }
        Ok(())
    }

    /// Reads all candidates. Unless that was enough, it looks for more in the index of names.
    async fn read_again(
        &self,
        team: &str,
        reference: &str,
        is_enough: impl Fn() -> bool,
    ) -> Result<()> {
        let read = |ids: Vec<String>| {
            for id in &ids {
                self.follower.watch(id);
                self.exchange.changed_there.set(id);
            }
            self.exchange.run_all(ids)
        };
        let look = async {
            let first = self.candidates(team, reference, false);
            read(first.clone()).await?;
            if is_enough() {
                return Ok(());
            }
            self.follower.read_feed().await?;
            self.exchange.names.update().await?;
            let mut more = self.candidates(team, reference, false);
            more.retain(|id| !first.contains(id));
            read(more).await
        };
        finish_by(Instant::now() + LOOKUP_LIMIT, look).await
    }

    /// In a cluster, marks every acknowledged change to a template that this node follows.
    async fn read_feed_for_cluster(&self) {
        let Some(cluster) = self.exchange.cluster.get() else { return };
        let Some(catalog) = cluster.catalog(false).await else { return };
        if self.cluster_catalog.load(Relaxed) != catalog {
            let read = async {
                self.follower.read_feed().await?;
                self.exchange.names.update().await
            };
            wait_until(Instant::now() + CLUSTER_PATIENCE, read).await;
            self.cluster_catalog.store(catalog, Relaxed);
        }
    }
}
