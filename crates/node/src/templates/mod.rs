//! Templates and snapshots, which are one thing: a name, its builds, and tags that point at them.
//!
//! A build is a disk. The RAM snapshots that sandboxes start from are made from that disk on
//! demand, one for each size and VMM (see [`crate::builds`]). A snapshot of a sandbox is a build that
//! comes with its own RAM.
//!
//! This module answers requests about them. It reads and changes the node's [`Catalog`], and waits
//! for replication where a request needs what other nodes have done, or promises to tell them.

mod datasets;
mod labels;
mod snapshots;
mod teams;

use std::sync::Arc;

use ortet_store::Layers;

pub(crate) use self::snapshots::NewSnapshot;
pub use self::teams::Share;
use crate::RuntimeName;
use crate::catalog::{Catalog, Target, checked_tags, no_template};
use crate::error::{Error, Result};
use crate::model::snapshot::Snapshot;
use crate::model::{
    Build, BuildInfo, BuildState, DEFAULT_TAG, SourceSettings, TagInfo, Template, TemplateInfo,
};
use crate::replication::TemplateMirror;

/// Takes requests about templates and snapshots.
pub struct Templates {
    catalog: Arc<Catalog>,
    layers: Layers,
    /// Present if the node has a repository.
    mirror: Option<Arc<TemplateMirror>>,
}

impl Templates {
    pub(crate) fn new(
        catalog: &Arc<Catalog>,
        layers: &Layers,
        mirror: Option<Arc<TemplateMirror>>,
    ) -> Arc<Self> {
        Arc::new(Self { catalog: catalog.clone(), layers: layers.clone(), mirror })
    }

    /// Whether other nodes can use this node's templates.
    pub(crate) fn are_shared(&self) -> bool {
        self.mirror.is_some()
    }

    /// Asks the repository about a reference, unless the node is sure to know it.
    pub(crate) async fn look_for(&self, team: &str, reference: &str) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        mirror.look_for(team, reference).await
    }

    /// The same, for a request that goes on just as well if there is no such template.
    pub(crate) async fn look_briefly_for(&self, team: &str, reference: &str) {
        if let Some(mirror) = &self.mirror {
            mirror.look_briefly_for(team, reference).await;
        }
    }

    /// Has the catalog list the templates and snapshots of other nodes too.
    pub(crate) async fn prepare_list(&self) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        mirror.prepare_list().await
    }

    /// Returns once the template's changes are durable in the repository, if there is one.
    pub(crate) async fn publish(&self, id: &str) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        mirror.publish(id).await
    }

    /// Uploads layers ahead of the record that will name them.
    pub(crate) async fn publish_layers(&self, snapshots: [&Snapshot; 2]) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        mirror.publish_layers(snapshots).await
    }

    /// What `team` inherits from the snapshot `reference`, if that still exists.
    pub(crate) async fn source_settings(
        &self,
        team: &str,
        reference: &str,
    ) -> Result<Option<SourceSettings>> {
        self.look_for(team, reference).await?;
        let Ok((template, tag)) = self.catalog.existing(team, reference) else { return Ok(None) };
        let build = template.find(tag.as_deref().unwrap_or(DEFAULT_TAG));
        Ok(build.map(|build| build.source_for(team, &template.head)))
    }

    /// The default runtime of the template `reference`, if there is such a template and it has one.
    pub(crate) async fn default_runtime(&self, team: &str, reference: &str) -> Option<RuntimeName> {
        let (template, tag) = self.found(team, reference).await.ok()?;
        template.find(tag.as_deref().unwrap_or(DEFAULT_TAG))?.info.default_runtime()
    }

    /// Like [`Catalog::existing`], but asks the repository for what this node lacks.
    pub(crate) async fn found(
        &self,
        team: &str,
        reference: &str,
    ) -> Result<(Arc<Template>, Option<String>)> {
        self.look_for(team, reference).await?;
        self.catalog.existing(team, reference)
    }

    /// A template of the team's, with all that other nodes have done to it.
    pub(crate) async fn changeable(
        &self,
        team: &str,
        reference: &str,
    ) -> Result<(Arc<Template>, Option<String>)> {
        if let Some(mirror) = &self.mirror {
            mirror.look_for_latest(team, reference).await?;
        }
        let found = self.catalog.existing(team, reference)?;
        if found.0.head.team != team {
            return Err(Error::Forbidden(format!(
                "template {reference:?} belongs to another team"
            )));
        }
        Ok(found)
    }

    async fn amend<T>(
        &self,
        id: &str,
        change: impl FnOnce(&mut Template) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.catalog.change(Target::Id(id), change).await?;
        if let Some(mirror) = &self.mirror {
            mirror.publish_for_cluster(id).await?;
        }
        Ok(outcome)
    }

    /// A template of the team's, or a public one, with a build that is ready or under way.
    pub async fn get(&self, team: &str, reference: &str) -> Result<TemplateInfo> {
        Ok(self.catalog.describe(&self.found(team, reference).await?.0))
    }

    /// The same, or else a template of the team's whose builds have all failed.
    pub async fn get_with_failed(&self, team: &str, reference: &str) -> Result<TemplateInfo> {
        let failed = |error| self.catalog.with_builds(team, reference).or(Err(error));
        let template = self.found(team, reference).await.map(|found| found.0).or_else(failed)?;
        Ok(self.catalog.describe(&template))
    }

    /// The id of [`Self::get`], if the repository need not be waited for long.
    pub async fn id_of(&self, team: &str, reference: &str) -> Option<String> {
        self.look_briefly_for(team, reference).await;
        Some(self.catalog.existing(team, reference).ok()?.0.head.id.clone())
    }

    /// Like [`Self::get`], but a tag that is asked for must be ready. A bare name holds from
    /// the start of its first build: Harbor needs the id to follow a build that another began.
    pub async fn get_named(&self, team: &str, reference: &str) -> Result<TemplateInfo> {
        let (template, tag) = self.found(team, reference).await?;
        let ready = |build: &Build| build.info.state == BuildState::Ready;
        if tag.is_some_and(|tag| !template.find(&tag).is_some_and(ready)) {
            return Err(no_template(reference));
        }
        Ok(self.catalog.describe(&template))
    }

    /// The team's templates and snapshots, and those that the operator shares with it, oldest first.
    pub async fn list(&self, team: &str) -> Result<Vec<TemplateInfo>> {
        self.prepare_list().await?;
        let mut all = self.catalog.listed(|owner| owner == team || owner == crate::ADMIN_TEAM);
        all.retain(|template| template.exists() && template.head.is_open_to(team));
        all.retain(|template| template.head.dataset_name().is_none());
        all.sort_by_key(|template| template.head.created_at);
        Ok(all.iter().map(|template| self.catalog.describe(template)).collect())
    }

    /// A template's tags, those of builds under way among them.
    pub async fn tags(&self, team: &str, reference: &str) -> Result<Vec<TagInfo>> {
        Ok(self.found(team, reference).await?.0.tags())
    }

    /// The form in which a tag is stored.
    pub fn normalized_tag(tag: &str) -> Result<String> {
        crate::catalog::checked_tag(tag)
    }

    /// Points `tags` at the ready build that `target` names.
    pub async fn assign_tags(
        &self,
        team: &str,
        target: &str,
        tags: &[String],
    ) -> Result<BuildInfo> {
        let tags = checked_tags(tags)?;
        let (template, tag) = self.changeable(team, target).await?;
        let assign = |template: &mut Template| {
            let build = template.find(tag.as_deref().unwrap_or(DEFAULT_TAG));
            let build = build.filter(|build| build.info.state == BuildState::Ready);
            let id = build.ok_or_else(|| no_template(target))?.info.id;
            template.untag(&tags);
            let info = &mut template.build_mut(id)?.info;
            info.tags = checked_tags(info.tags.iter().chain(&tags))?;
            Ok(info.clone())
        };
        self.amend(&template.head.id, assign).await
    }

    /// Removes tags. Their builds stay, and can be named by id.
    pub async fn remove_tags(&self, team: &str, name: &str, tags: &[String]) -> Result<()> {
        let tags = checked_tags(tags)?;
        if tags.iter().any(|tag| tag == DEFAULT_TAG) {
            return Err(Error::Invalid(format!("the tag {DEFAULT_TAG:?} cannot be removed")));
        }
        let (template, _) = self.changeable(team, name).await?;
        let remove = |template: &mut Template| Ok(template.untag(&tags));
        self.amend(&template.head.id, remove).await.map(drop)
    }

    /// Deletes a template or snapshot, and cancels its builds. With a tag or a build id, it
    /// spares other snapshots, and builds that other tags still name. Sandboxes that came from it
    /// keep the layers that they use.
    pub async fn delete(&self, team: &str, reference: &str) -> Result<()> {
        let (template, tag) = self.changeable(team, reference).await?;
        let delete = |template: &mut Template| {
            match tag {
                None => template.builds.clear(),
                Some(tag) => {
                    let id = template.find(&tag).ok_or_else(|| no_template(reference))?.info.id;
                    template.delete(id)?;
                }
            }
            Ok(())
        };
        self.catalog.change(Target::Id(&template.head.id), delete).await?;
        self.publish(&template.head.id).await
    }
}
