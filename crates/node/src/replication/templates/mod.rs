//! Shares templates and snapshots with other nodes, through the repository.
//!
//! A node holds only the templates that it has made or been asked for, so its cost does not grow
//! with what other nodes store.
//!
//! ```text
//! the catalog's feed ───── marks `changed_here` ──┐
//! the repository's feed ┐                         ├─► exchange: merges one template both ways
//! a request's lookup ───┴─ marks `changed_there` ─┘
//! ```
//!
//! Lists and storage quotas also count the templates that the node does not hold: see [`outlines`].

mod absent;
mod exchange;
mod follower;
mod lookup;
mod merge;
mod names;
mod outlines;
mod rounds;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use futures_util::{FutureExt, StreamExt, stream};
use ortet_store::{LayerId, Layers};
use tokio::time::Instant;

use self::absent::AbsentTemplates;
use self::exchange::Exchange;
use self::follower::RepositoryFollower;
use self::lookup::wait_until;
use self::merge::Published;
use self::names::NameIndex;
use self::outlines::Outlines;
use crate::ADMIN_TEAM;
use crate::catalog::{BASE, Catalog};
use crate::cluster::Membership;
use crate::error::Result;
use crate::feed::{Feed, Follower};
use crate::model::snapshot::Snapshot;
use crate::records::{Records, Versioned};
use crate::repository::{LOOKUP_LIMIT, RepositoryClient};

/// How many templates are exchanged at once, when nobody waits for them.
const BACKGROUND_TURNS: usize = 8;

pub(crate) struct TemplateMirror {
    exchange: Arc<Exchange>,
    follower: Arc<RepositoryFollower>,
    outlines: Arc<Outlines>,
    local_changes: Arc<Follower<String>>,
    /// The templates that are to be exchanged in the background.
    backlog: Feed<String>,
    /// What [`Cluster::catalog`](crate::Cluster::catalog) gave before the node last caught up.
    cluster_catalog: AtomicU64,
}

impl TemplateMirror {
    pub(crate) fn new(
        repository: &RepositoryClient,
        catalog: &Arc<Catalog>,
        records: &Records,
        layers: &Layers,
        cluster: &Membership,
    ) -> Result<Arc<Self>> {
        let exchange = Arc::new(Exchange {
            repository: repository.clone(),
            catalog: catalog.clone(),
            records: records.clone(),
            layers: layers.clone(),
            cluster: cluster.clone(),
            names: NameIndex::new(repository, catalog),
            changed_here: Default::default(),
            changed_there: Default::default(),
            rounds: Default::default(),
        });
        let outlines = Outlines::new(repository, catalog);
        Ok(Arc::new(Self {
            follower: RepositoryFollower::new(
                &exchange,
                &outlines,
                AbsentTemplates::load(records)?,
            ),
            exchange,
            outlines,
            local_changes: catalog.changes.follow(),
            backlog: Feed::default(),
            cluster_catalog: AtomicU64::default(),
        }))
    }

    /// Learns what has happened to the node's templates while it was stopped, and whether another
    /// node has built `base`. A node that counts storage quotas learns of all other templates too.
    pub(crate) async fn start(&self, counts_storage: bool) {
        if counts_storage {
            self.outlines.want();
        }
        let learn = async {
            self.catch_up().await?;
            let ids = self.exchange.names.ids_of(ADMIN_TEAM, BASE);
            ids.iter().for_each(|id| _ = self.follower.watch(id));
            self.exchange.run_all(ids).await?;
            self.outlines.update().await
        };
        wait_until(Instant::now() + LOOKUP_LIMIT, learn).await;
    }

    /// Returns once the template's changes are durable in the repository.
    pub(crate) async fn publish(&self, id: &str) -> Result<()> {
        self.exchange.changed_here.set(id);
        self.exchange.run(id).await
    }

    /// The same in a cluster, where the client's next request may go to another node.
    pub(crate) async fn publish_for_cluster(&self, id: &str) -> Result<()> {
        if self.exchange.cluster.get().is_some() { self.publish(id).await } else { Ok(()) }
    }

    /// Uploads layers ahead of the record that will name them.
    pub(crate) async fn publish_layers(&self, snapshots: [&Snapshot; 2]) -> Result<()> {
        snapshots.into_iter().for_each(Snapshot::mark_memory);
        let stacks: Vec<_> = snapshots.into_iter().flat_map(Snapshot::stacks).cloned().collect();
        self.exchange.repository.call_bulk(move |repository| repository.publish(&stacks)).await
    }

    /// The layers of all nodes' snapshots that are read from a registry, and have no copy yet.
    pub(crate) async fn uncopied_layers(&self) -> Result<Vec<LayerId>> {
        let of_snapshots = |Versioned(template): Versioned<Published>| {
            let snapshots = template.builds.iter().filter(|it| it.info.sandbox_id.is_some());
            snapshots.flat_map(|build| build.layers()).map(|(id, _)| id).collect()
        };
        self.exchange.repository.call_bulk(move |it| it.uncopied_layers(of_snapshots)).await
    }

    /// Returns once the catalog lists all templates of all nodes, however long that takes.
    pub(crate) async fn complete_outlines(&self) -> Result<()> {
        self.outlines.want();
        self.catch_up().await?;
        self.outlines.update().await
    }

    /// Takes in all that other nodes have done so far to the templates that this node follows.
    async fn catch_up(&self) -> Result<()> {
        self.follower.read_feed().await?;
        let changed = self.exchange.run_all(self.exchange.changed_there.ids());
        let (names, changed) = tokio::join!(self.exchange.names.update(), changed);
        names.and(changed)
    }

    /// Returns once the repository and this node have all of each other's changes.
    pub(crate) async fn settle(&self) -> Result<()> {
        self.follower.read_feed().await?;
        let unseen = self.local_changes.next().now_or_never().unwrap_or_default();
        unseen.iter().for_each(|id| self.exchange.changed_here.set(id));
        self.exchange.run_all(self.exchange.marked()).await
    }

    /// Looks for other nodes' changes, and sets going whatever is due or has failed before. While
    /// nothing changes, this is one request.
    pub(crate) async fn refresh(&self) -> Result<()> {
        self.follower.read_feed().await?;
        self.exchange.marked().iter().for_each(|id| self.backlog.send(id));
        let warn = |outcome: Result<()>| outcome.unwrap_or_else(|error| tracing::warn!(%error));
        tokio::spawn(self.exchange.names.update().map(warn));
        tokio::spawn(self.outlines.update().map(warn));
        Ok(())
    }

    /// Publishes local changes as they happen, works off the backlog, and never returns.
    pub(crate) fn work_in_background(self: Arc<Self>) -> impl Future<Output = ()> {
        let backlog = self.backlog.follow();
        async move {
            let follow_catalog = async {
                loop {
                    for id in self.local_changes.next().await {
                        self.exchange.changed_here.set(&id);
                        self.backlog.send(&id);
                    }
                }
            };
            let due = stream::repeat(()).then(|()| backlog.next()).flat_map(stream::iter).boxed();
            let work = due.for_each_concurrent(BACKGROUND_TURNS, |id| self.take_turn(id)).boxed();
            tokio::join!(follow_catalog, work);
        }
    }

    async fn take_turn(&self, id: String) {
        // A template that is busy gets one more round, and leaves the turn to others meanwhile.
        let is_busy = self.exchange.rounds.is_busy(&id);
        let round = self.exchange.run(&id);
        if !is_busy && let Err(error) = round.await {
            tracing::warn!(template = id, %error);
        }
    }
}
