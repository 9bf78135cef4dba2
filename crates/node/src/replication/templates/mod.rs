//! Mirrors templates between this node and the repository.
//!
//! A template's record there holds its ready builds. The node remembers the version that it last
//! agreed on, and applies its own changes since then to the repository's latest, in a conditional
//! write. So changes on different nodes add up, and a tag belongs to whoever wrote it last.

mod merge;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use ortet_store::Kind::Template as TEMPLATE;
use ortet_store::{Layers, Stack, Version};
use ortet_util::KeyedLock;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::merge::{Published, merge, ready_part};
use crate::catalog::{Catalog, Target};
use crate::cluster::Membership;
use crate::error::{Error, Result, to_completion};
use crate::model::snapshot::Snapshot;
use crate::model::{BuildState, DEFAULT_TAG, Template};
use crate::records::{Change, Kind, PublishedTemplateRecord, Records, Versioned};
use crate::repository::{LOOKUP_LIMIT, RepositoryClient, at_most};

/// How many templates are exchanged at once, when nobody waits for them.
const BACKGROUND_TURNS: usize = 8;
const TEMPLATES_AT_ONCE: usize = 16;
/// Less than a gateway waits for a node's part of a list.
const LIST_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct TemplateMirror {
    repository: RepositoryClient,
    catalog: Arc<Catalog>,
    records: Records,
    layers: Layers,
    cluster: Membership,
    /// The right to change the record of one template.
    locks: KeyedLock<String>,
    background: Semaphore,
    /// For each template, the two versions that were last found to agree.
    agreed: Mutex<HashMap<String, Agreed>>,
    /// Those that a background task is working on.
    busy: Mutex<HashSet<String>>,
    /// What [`Cluster::catalog`](crate::Cluster::catalog) gave before the node last looked.
    cluster_catalog: tokio::sync::Mutex<u64>,
}

type Agreed = (Weak<Template>, Option<Version>);
type Listing = BTreeMap<String, Version>;

impl TemplateMirror {
    pub(crate) fn new(
        repository: &RepositoryClient,
        catalog: &Arc<Catalog>,
        records: &Records,
        layers: &Layers,
        cluster: &Membership,
    ) -> Arc<Self> {
        Arc::new(Self {
            repository: repository.clone(),
            catalog: catalog.clone(),
            records: records.clone(),
            layers: layers.clone(),
            cluster: cluster.clone(),
            locks: KeyedLock::default(),
            background: Semaphore::new(BACKGROUND_TURNS),
            agreed: Mutex::default(),
            busy: Mutex::default(),
            cluster_catalog: tokio::sync::Mutex::default(),
        })
    }

    /// Returns once the template's changes are durable in the repository.
    pub(crate) async fn publish(self: &Arc<Self>, id: &str) -> Result<()> {
        let (mirror, id) = (self.clone(), id.to_owned());

        to_completion(async move { mirror.exchange(&id, None).await }).await
    }

    /// The same in a cluster, where the client's next request may go to another node.
    pub(crate) async fn publish_for_cluster(self: &Arc<Self>, id: &str) -> Result<()> {
        if self.cluster.get().is_some() { self.publish(id).await } else { Ok(()) }
    }

    /// The same, for a snapshot that was just filed.
    pub(crate) async fn publish_snapshot(
        self: &Arc<Self>,
        team: &str,
        reference: &str,
    ) -> Result<()> {
        let Ok((template, _)) = self.catalog.lookup(team, reference) else { return Ok(()) };
        self.publish(&template.head.id).await.map_err(|error| {
            let message = format!("snapshot {reference} is only on this node so far: {error}");
            Error::of_storage(&error, message)
        })
    }

    /// Uploads layers ahead of the record that will name them.
    pub(crate) async fn publish_layers(&self, snapshots: [&Snapshot; 2]) -> Result<()> {
        let stacks: Vec<_> = snapshots.into_iter().flat_map(Snapshot::stacks).cloned().collect();
        self.repository.call_bulk(move |repository| repository.publish(&stacks)).await
    }

    /// Asks the repository about a reference that means nothing here: another node may just have made it.
    pub(crate) async fn look_for(self: &Arc<Self>, team: &str, reference: &str) {
        self.look_for_changes().await;
        let known = self.catalog.existing(team, reference).is_ok_and(|(template, tag)| {
            template.find(tag.as_deref().unwrap_or(DEFAULT_TAG)).is_some()
        });
        if !known {
            self.look_for_templates().await;
        }
    }

    /// In a cluster, takes in every change to a named or known template that has been acknowledged.
    async fn look_for_changes(self: &Arc<Self>) {
        let Some(cluster) = self.cluster.get() else { return };
        let Some(catalog) = cluster.catalog(false).await else { return };
        let mut seen = self.cluster_catalog.lock().await;
        if *seen != catalog {
            self.look_for_templates().await;
            *seen = catalog;
        }
    }

    /// In a cluster, takes in all templates and snapshots of other nodes, ahead of listing them.
    pub(crate) async fn catch_up_with_cluster(self: &Arc<Self>) {
        if self.cluster.get().is_some() {
            let _ = tokio::time::timeout(LIST_PATIENCE, self.look_for_templates()).await;
        }
    }

    /// Takes in what other nodes have published. Without an answer, the node goes by what it has.
    pub(crate) async fn look_for_templates(self: &Arc<Self>) {
        let mirror = self.clone();
        let look = async move {
            let listing = mirror.repository.call(|repository| repository.list(TEMPLATE)).await?;
            mirror.exchange_all(mirror.changed_there(&listing), &listing).await
        };
        if let Err(error) = at_most(LOOKUP_LIMIT, look).await {
            tracing::warn!(%error, "cannot look for templates in the repository");
        }
    }

    pub(crate) async fn settle(&self) -> Result<()> {
        let listing = self.repository.call(|repository| repository.list(TEMPLATE)).await?;
        let ids = &self.changed_there(&listing) | &self.changed_here();
        self.exchange_all(ids, &listing).await
    }

    pub(crate) async fn refresh(self: &Arc<Self>) -> Result<()> {
        let listing = Arc::new(self.repository.call(|repository| repository.list(TEMPLATE)).await?);
        for id in &self.changed_there(&listing) | &self.changed_here() {
            self.exchange_soon(id, Some(listing.clone()));
        }
        Ok(())
    }

    /// Publishes local changes as they happen, and never returns.
    pub(crate) async fn follow_catalog(self: Arc<Self>) {
        let changes = self.catalog.changes.follow();
        loop {
            changes.next().await.into_iter().for_each(|id| self.exchange_soon(id, None));
        }
    }

    fn changed_here(&self) -> BTreeSet<String> {
        let all = self.catalog.all();
        let all: HashMap<_, _> =
            all.iter().map(|template| (&template.head.id, Arc::downgrade(template))).collect();
        let agreed = self.agreed.lock();
        let differs = |id: &&String| match (all.get(id), agreed.get(*id)) {
            (Some(now), Some((then, _))) => !now.ptr_eq(then),
            (None, Some((then, _))) => !then.ptr_eq(&Weak::new()),
            (_, None) => true,
        };
        all.keys().copied().chain(agreed.keys()).filter(differs).cloned().collect()
    }

    /// One that is busy is left to the next refresh.
    fn exchange_soon(self: &Arc<Self>, id: String, listing: Option<Arc<Listing>>) {
        let mirror = self.clone();
        if self.busy.lock().insert(id.clone()) {
            tokio::spawn(async move {
                let _turn = mirror.background.acquire().await;
                if let Err(error) = mirror.exchange(&id, listing.as_deref()).await {
                    tracing::warn!(template = id, %error);
                }
                mirror.busy.lock().remove(&id);
            });
        }
    }

    async fn exchange_all(&self, ids: BTreeSet<String>, listing: &Listing) -> Result<()> {
        let each =
            stream::iter(ids).map(|id| async move { self.exchange(&id, Some(listing)).await });
        each.buffer_unordered(TEMPLATES_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Brings one template to the same state here and in the repository.
    async fn exchange(&self, id: &str, listing: Option<&Listing>) -> Result<()> {
        let _lock = self.locks.lock(id.to_owned()).await;
        let repository = self.repository.call(|repository| repository.id()).await?;
        // Against a base from another repository, every template would look deleted.
        let base = self.records.get::<PublishedTemplateRecord>(Kind::PublishedTemplate, id)?;
        let (known, base) = base
            .filter(|base| base.repository == repository)
            .map(|base| (base.version, base.template))
            .unzip();
        let local = self.catalog.get(id).ok();
        let ours = local.as_deref().and_then(ready_part);
        let mut seen = local.as_ref().map(Arc::downgrade).unwrap_or_default();
        if ours == base && listing.is_none_or(|listing| listing.get(id) == known.as_ref()) {
            self.agree(id, seen, known);
            return Ok(());
        }

        let (merged, version, _layers) = self.write_merged(id, &base, &ours).await?;
        if merged != ours {
            let take = |template: &mut Template| {
                // What has changed here meanwhile stays, and is published next time.
                let now = merge(&ours, &ready_part(template), &merged);
                let now = now.map(|now| now.hold(&self.layers));
                template.builds.retain(|build| build.info.state != BuildState::Ready);
                if let Some(now) = now {
                    template.head = now.head;
                    template.builds.extend(now.builds);
                    template.builds.sort_by_key(|build| build.info.created_at);
                }
                Ok(())
            };
            self.catalog.change(Target::IdOrNew(id), take).await?;
            seen = Weak::new();
        }
        let change = match merged.zip(version.clone()) {
            Some((template, version)) => Change::put(
                Kind::PublishedTemplate,
                id,
                &PublishedTemplateRecord { repository, version, template },
            ),
            None => Change::Delete(Kind::PublishedTemplate, id.to_owned()),
        };
        self.records.write(vec![change]).await?;
        self.agree(id, seen, version);
        Ok(())
    }

    /// Applies this node's changes to the repository's record. Gives the outcome, and its layers.
    async fn write_merged(
        &self,
        id: &str,
        base: &Option<Published>,
        ours: &Option<Published>,
    ) -> Result<(Option<Published>, Option<Version>, Vec<Stack>)> {
        loop {
            let name = id.to_owned();
            let record = self
                .repository
                .call(move |repository| repository.get::<Versioned<Published>>(TEMPLATE, &name))
                .await?;
            let (theirs, held) =
                record.map(|record| (record.body.0, (record.version, record.layers))).unzip();
            let (version, _layers) = held.unzip();
            let merged = merge(base, ours, &theirs);
            let loaded = merged.as_ref().map(|merged| merged.hold(&self.layers));
            let stacks: Vec<_> = loaded.iter().flat_map(Template::stacks).cloned().collect();
            if merged == theirs {
                return Ok((merged, version, stacks));
            }
            // A node looks by itself for an id that it does not know.
            let is_news = theirs.is_some() || merged.iter().any(|it| it.head.name.is_some());
            let (name, body, needed) = (id.to_owned(), merged.clone(), stacks.clone());
            let written = self.repository.call_bulk(move |repository| match (body, version) {
                (None, Some(version)) => {
                    Ok(repository.delete(TEMPLATE, &name, &version)?.then_some(None))
                }
                (body, version) => Ok(repository
                    .put(TEMPLATE, &name, version.as_ref(), &Versioned(body), &needed, None)?
                    .map(Some)),
            });
            if let Some(version) = written.await? {
                if let Some(cluster) = self.cluster.get().filter(|_| is_news) {
                    cluster.catalog(true).await;
                }
                return Ok((merged, version, stacks));
            }
        }
    }
}

impl TemplateMirror {
    fn agree(&self, id: &str, local: Weak<Template>, version: Option<Version>) {
        let mut agreed = self.agreed.lock();
        if version.is_none() && local.ptr_eq(&Weak::new()) {
            agreed.remove(id);
        } else {
            agreed.insert(id.to_owned(), (local, version));
        }
    }

    fn changed_there(&self, listing: &Listing) -> BTreeSet<String> {
        let agreed = self.agreed.lock();
        let differs = |id: &&String| {
            listing.get(*id) != agreed.get(*id).and_then(|(_, version)| version.as_ref())
        };
        listing.keys().chain(agreed.keys()).filter(differs).cloned().collect()
    }
}
