//! Brings one template to the same state on this node and in the repository.
//!
//! A template's record there holds its ready builds. The node remembers the version that it last
//! agreed on, and applies its own changes since then to the repository's latest, in a conditional
//! write. So changes on different nodes add up, and a tag belongs to whoever wrote it last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use ortet_store::Kind::Template as TEMPLATE;
use ortet_store::{Layers, Repository, Stack, Version};

use super::merge::{Published, merge, ready_part};
use super::names::NameIndex;
use super::rounds::{Marks, Rounds};
use crate::catalog::{Catalog, Target};
use crate::cluster::Membership;
use crate::error::{Result, blocking};
use crate::model::{BuildState, Template};
use crate::records::{Change, Kind, PublishedTemplateRecord, Records, Versioned};
use crate::repository::RepositoryClient;

const TEMPLATES_AT_ONCE: usize = 16;

pub(super) struct Exchange {
    pub repository: RepositoryClient,
    pub catalog: Arc<Catalog>,
    pub records: Records,
    pub layers: Layers,
    pub cluster: Membership,
    pub names: Arc<NameIndex>,
    /// Templates that may have changes which the repository lacks.
    pub changed_here: Marks,
    /// Templates whose record may have changes which this node lacks.
    pub changed_there: Marks,
    pub rounds: Rounds<String>,
}

impl Exchange {
    /// Deals with the template's marks. After a failure they stay, for a later try.
    pub(super) fn run(self: &Arc<Self>, id: &str) -> impl Future<Output = Result<()>> + use<> {
        let (exchange, id) = (self.clone(), id.to_owned());
        self.rounds.ask(id.clone(), move || exchange.clone().round(id.clone()))
    }

    /// One failure does not stop the others.
    pub(super) async fn run_all(self: &Arc<Self>, ids: Vec<String>) -> Result<()> {
        let each = stream::iter(ids).map(|id| self.run(&id));
        each.buffer_unordered(TEMPLATES_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }

    pub(super) fn marked(&self) -> Vec<String> {
        let all = [self.changed_here.ids(), self.changed_there.ids()].concat();
        BTreeSet::from_iter(all).into_iter().collect()
    }

    /// Marks each of the node's templates that differs from the repository's, without the help of
    /// any feed. It asks the repository about no other template.
    pub(super) async fn mark_differences(&self) -> Result<()> {
        let repository = self.repository.call(Repository::id).await?;
        let records = self.records.clone();
        let bases: Vec<PublishedTemplateRecord> =
            blocking(move || records.all(Kind::PublishedTemplate)).await?;
        let bases = bases.into_iter().filter(|base| base.repository == repository);
        let bases: BTreeMap<_, _> = bases.map(|it| (it.template.head.id.clone(), it)).collect();
        let held = self.catalog.all().into_iter().map(|template| template.head.id.clone());
        let ids = Vec::from_iter(BTreeSet::from_iter(held.chain(bases.keys().cloned())));

        let asked = ids.clone();
        let versions = self.repository.call(move |it| it.versions(TEMPLATE, &asked)).await?;
        for id in &ids {
            let base = bases.get(id);
            if versions.get(id) != base.map(|base| &base.version) {
                self.changed_there.set(id);
            }
            let ours = self.catalog.get(id).ok().as_deref().and_then(ready_part);
            if ours.as_ref() != base.map(|base| &base.template) {
                self.changed_here.set(id);
            }
        }
        Ok(())
    }

    async fn round(self: Arc<Self>, id: String) -> Result<()> {
        let (here, there) = (self.changed_here.get(&id), self.changed_there.get(&id));
        if here.or(there).is_some() {
            self.exchange(&id, there.is_some()).await?;
        }
        self.changed_here.clear(&id, here);
        self.changed_there.clear(&id, there);
        Ok(())
    }

    async fn exchange(&self, id: &str, must_read: bool) -> Result<()> {
        let repository = self.repository.call(Repository::id).await?;
        // Against a base from another repository, every template would look deleted.
        let base = self.records.get::<PublishedTemplateRecord>(Kind::PublishedTemplate, id)?;
        let (known, base) = base
            .filter(|base| base.repository == repository)
            .map(|base| (base.version, base.template))
            .unzip();
        // Held to the end, so that its layers stay while they are published.
        let local = self.catalog.get(id).ok();
        let ours = local.as_deref().and_then(ready_part);
        if ours == base && !must_read {
            return Ok(());
        }
        if let Some(ours) = &ours {
            self.names.add(&ours.head).await?;
        }

        let (merged, version, _layers) = self.write_merged(id, &base, &ours).await?;
        if merged.is_none() {
            self.catalog.remove_outline(id);
        }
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
        }
        if (&merged, &version) == (&base, &known) {
            return Ok(());
        }
        let change = match merged.zip(version) {
            Some((template, version)) => Change::put(
                Kind::PublishedTemplate,
                id,
                &PublishedTemplateRecord { repository, version, template },
            ),
            None => Change::Delete(Kind::PublishedTemplate, id.to_owned()),
        };
        self.records.write(vec![change]).await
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
            loaded.iter().for_each(Template::mark_memory);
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
