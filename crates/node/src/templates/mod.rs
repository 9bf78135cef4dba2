//! Templates and snapshots, which are one thing: a name, its builds, and tags that point at them.
//!
//! A build is a disk. The RAM snapshots that sandboxes start from are made from that disk on
//! demand, one for each size and VMM (see [`warm`]). A snapshot of a sandbox is a build that
//! comes with its own RAM.

mod build;
mod cache;
mod catalog;
mod export;
mod failure;
mod images;
mod import;
mod log;
mod merge;
mod names;
mod resolve;
mod shared;
mod snapshots;
mod source;
mod teams;
mod template;
mod trust;
mod turns;
mod types;
mod uploads;
mod waiting;
mod warm;
mod workshop;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use ortet_image::Builder;
use ortet_store::{Layers, Stack};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use uuid::Uuid;

use self::cache::DiskCache;
use self::catalog::{Catalog, Target, no_template};
pub use self::export::Export;
pub(crate) use self::failure::Setback;
pub use self::import::Arrival;
pub use self::names::DEFAULT_TAG;
use self::names::{OwnName, checked_tag};
pub(crate) use self::resolve::Startable;
pub(crate) use self::shared::Mirror;
pub(crate) use self::snapshots::NewSnapshot;
pub(crate) use self::source::SourceSettings;
pub use self::teams::Share;
use self::template::MAX_TAGS;
pub(crate) use self::template::{Build, Head, Startup, Template, Warm};
pub(crate) use self::trust::WHY_TRUST_MATTERS;
pub use self::types::*;
use self::uploads::Uploads;
use crate::db::Db;
use crate::error::{Doing, Error, Result};
use crate::sharing::Sharing;
use crate::{Config, Node, TemplatesConfig};

/// The node's state for all that is in this module.
pub(crate) struct Templates {
    config: TemplatesConfig,
    catalog: Catalog,
    pub cache: DiskCache,
    uploads: Uploads,
    builder: Builder,
    build_turns: Arc<Semaphore>,
    transfer_turns: turns::TransferTurns,
    jobs: build::Jobs,
    /// Builds under way.
    active: Mutex<HashMap<Uuid, build::Active>>,
    waiting: waiting::Waiting,
    warming: warm::Warming,
    /// When the node last dropped the RAM snapshots of other nodes' guests.
    last_purge: Mutex<Instant>,
    tags: images::ImageTags,
}

impl Templates {
    pub(crate) fn open(
        config: &Config,
        data_dir: &Path,
        db: &Db,
        layers: &Layers,
        sharing: Option<Arc<Sharing>>,
    ) -> Result<Self> {
        let builder = Builder::new(config.image.clone(), layers.clone(), data_dir.join("scratch"));
        Ok(Self {
            config: config.templates.clone(),
            catalog: Catalog::open(db.clone(), layers, sharing.is_some())?,
            cache: DiskCache::open(db.clone(), layers.clone(), sharing, &config.templates)?,
            uploads: Uploads::open(data_dir.join("uploads"))?,
            builder: builder.doing("set up template builds")?,
            build_turns: Arc::new(Semaphore::new(config.templates.max_concurrent_builds)),
            transfer_turns: turns::TransferTurns::new(),
            jobs: build::Jobs::default(),
            active: Mutex::default(),
            waiting: waiting::Waiting::default(),
            warming: warm::Warming::default(),
            last_purge: Mutex::new(Instant::now()),
            tags: images::ImageTags::default(),
        })
    }

    /// The stacks that count toward `team`'s storage quota.
    pub(crate) fn charged_stacks(&self, team: &str) -> Vec<Stack> {
        let all = self.catalog.all();
        let own = all.iter().filter(|template| template.head.team == team);
        own.flat_map(|template| template.charged_stacks()).cloned().collect()
    }

    /// The stacks of the templates that `counts`, given each one's team and whether it is public.
    pub(crate) fn stacks(&self, counts: impl Fn(&str, bool) -> bool) -> Vec<Stack> {
        let all = self.catalog.all();
        let chosen =
            all.iter().filter(|template| counts(&template.head.team, template.head.public));
        chosen.flat_map(|template| template.stacks()).cloned().collect()
    }
}

fn checked_tags<'a>(tags: impl IntoIterator<Item = &'a String>) -> Result<Vec<String>> {
    let mut checked = tags.into_iter().map(|tag| checked_tag(tag)).collect::<Result<Vec<_>>>()?;
    checked.sort();
    checked.dedup();
    if checked.len() > MAX_TAGS {
        let count = checked.len();
        return Err(Error::Invalid(format!("{count} tags; a build can have {MAX_TAGS}")));
    }
    Ok(checked)
}

impl Node {
    fn catalog(&self) -> &Catalog {
        &self.0.templates.catalog
    }

    fn existing(&self, team: &str, reference: &str) -> Result<(Arc<Template>, Option<String>)> {
        let found = self.catalog().lookup(team, reference)?;
        if found.0.exists() { Ok(found) } else { Err(no_template(reference)) }
    }

    /// Like [`Self::existing`], but asks the repository for what this node lacks.
    async fn found(&self, team: &str, reference: &str) -> Result<(Arc<Template>, Option<String>)> {
        self.look_for(team, reference).await;
        self.existing(team, reference)
    }

    /// A template of the team's, with all that other nodes have done to it.
    async fn changeable(
        &self,
        team: &str,
        reference: &str,
    ) -> Result<(Arc<Template>, Option<String>)> {
        self.look_for_templates().await;
        let found = self.existing(team, reference)?;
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
        let outcome = self.catalog().change(Target::Id(id), change).await?;
        self.publish_for_cluster(id).await.map(|()| outcome)
    }

    /// A template of the team's, or a public one, with a build that is ready or under way.
    pub async fn template(&self, team: &str, reference: &str) -> Result<TemplateInfo> {
        Ok(self.catalog().describe(&self.found(team, reference).await?.0))
    }

    /// The id of [`Self::template`], if this node knows it without asking the repository.
    pub fn template_id(&self, team: &str, reference: &str) -> Option<String> {
        Some(self.existing(team, reference).ok()?.0.head.id.clone())
    }

    /// Like [`Self::template`], but a tag that is asked for must be ready. A bare name holds from
    /// the start of its first build: Harbor needs the id to follow a build that another began.
    pub async fn named_template(&self, team: &str, reference: &str) -> Result<TemplateInfo> {
        let (template, tag) = self.found(team, reference).await?;
        let ready = |build: &Build| build.info.state == BuildState::Ready;
        if tag.is_some_and(|tag| !template.find(&tag).is_some_and(ready)) {
            return Err(no_template(reference));
        }
        Ok(self.catalog().describe(&template))
    }

    /// The team's templates and snapshots, and those that the operator shares with it, oldest first.
    pub fn templates(&self, team: &str) -> Vec<TemplateInfo> {
        let mut all = self.catalog().all();
        all.retain(|template| {
            let head = &template.head;
            template.exists()
                && (head.team == team || head.is_open_to(team) && head.team == crate::ADMIN_TEAM)
        });
        all.sort_by_key(|template| template.head.created_at);
        all.iter().map(|template| self.catalog().describe(template)).collect()
    }

    /// A template's tags, those of builds under way among them.
    pub async fn tags(&self, team: &str, reference: &str) -> Result<Vec<TagInfo>> {
        Ok(self.found(team, reference).await?.0.tags())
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
    pub async fn delete_template(&self, team: &str, reference: &str) -> Result<()> {
        let (template, tag) = self.changeable(team, reference).await?;
        let delete = |template: &mut Template| {
            let ids: Vec<_> = template.builds.iter().map(|build| build.info.id).collect();
            match tag {
                None => template.builds.clear(),
                Some(tag) => {
                    let id = template.find(&tag).ok_or_else(|| no_template(reference))?.info.id;
                    template.delete(id)?;
                }
            }
            Ok(ids.into_iter().filter(|id| template.build(*id).is_err()).collect::<Vec<_>>())
        };
        for id in self.catalog().change(Target::Id(&template.head.id), delete).await? {
            self.cancel_build(id);
        }
        self.publish_template(&template.head.id).await
    }

    /// The stacks of every template that is not a snapshot.
    pub(crate) fn plain_stacks(&self) -> Vec<Stack> {
        let all = self.catalog().all();
        let plain = all.iter().filter(|template| !template.head.is_snapshot);
        plain.flat_map(|template| template.stacks()).cloned().collect()
    }
}
