//! Fetches what a request needs from other nodes. Without an answer in time, the node goes by what
//! it has, but never takes the silence to mean that a template does not exist.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::TemplateMirror;
use crate::catalog::{Place, places};
use crate::error::{Error, Result};
use crate::model::DEFAULT_TAG;
use crate::repository::LOOKUP_LIMIT;

/// How long a request that can do without the repository waits for it, once for each name.
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);
/// Less than a gateway waits for a node's part of a list.
const LIST_PATIENCE: Duration = Duration::from_secs(5);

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
    /// repository is always asked, since another node may just have made it. This fails if
    /// the node has no such template, and the repository gave no answer.
    pub(crate) async fn look_for(&self, team: &str, reference: &str) -> Result<()> {
        self.look_for_changes_in_cluster().await;
        if !self.is_known(team, reference) {
            return self.read_again(team, reference, || self.is_known(team, reference)).await;
        }
        self.look_once(team, reference).await;
        Ok(())
    }

    /// The same, for a request that goes on just as well if there is no such template.
    pub(crate) async fn look_briefly_for(&self, team: &str, reference: &str) {
        self.look_for_changes_in_cluster().await;
        self.look_once(team, reference).await;
    }

    /// Takes in all that other nodes have done to the template `reference`.
    pub(crate) async fn look_for_latest(&self, team: &str, reference: &str) -> Result<()> {
        self.read_again(team, reference, || false).await
    }

    /// Lets the catalog list the templates and snapshots of all nodes. In a cluster, that includes
    /// every change which has been acknowledged.
    pub(crate) async fn prepare_list(&self) {
        let wanted_since = self.outlines.want();
        let deadline = match self.exchange.cluster.get() {
            Some(_) => Instant::now() + LIST_PATIENCE,
            None if self.outlines.are_complete() => return,
            None => wanted_since + LOOKUP_LIMIT,
        };
        wait_until(deadline, self.complete_outlines()).await;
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

    /// Reads the candidates that the node does not follow yet.
    async fn look_once(&self, team: &str, reference: &str) {
        let look = async |id: String| {
            if self.exchange.catalog.holds(&id) {
                return;
            }
            let deadline = self.follower.watch(&id) + BRIEF_PATIENCE;
            if self.exchange.changed_there.get(&id).is_some() && Instant::now() < deadline {
                wait_until(deadline, self.exchange.run(&id)).await;
            }
        };
        join_all(self.candidates(team, reference, true).into_iter().map(look)).await;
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
        let outcome = finish_by(Instant::now() + LOOKUP_LIMIT, look).await;
        if self.exchange.catalog.lookup(team, reference).is_ok() { Ok(()) } else { outcome }
    }

    /// In a cluster, takes in every acknowledged change to a template that this node follows.
    async fn look_for_changes_in_cluster(&self) {
        let Some(cluster) = self.exchange.cluster.get() else { return };
        let Some(catalog) = cluster.catalog(false).await else { return };
        if self.cluster_catalog.load(Relaxed) != catalog {
            wait_until(Instant::now() + LOOKUP_LIMIT, self.catch_up()).await;
            self.cluster_catalog.store(catalog, Relaxed);
        }
    }
}
