//! Templates and snapshots, which are one thing: a name, its builds, and tags that point at them.
//!
//! A build is a disk. The RAM snapshots that sandboxes start from are made from that disk on
//! demand, one for each size and VMM (see [`warm`]). A snapshot of a sandbox is a build that
//! comes with its own RAM.

mod build;
mod cache;
mod catalog;
mod failure;
mod images;
mod log;
mod merge;
mod names;
mod resolve;
mod shared;
mod source;
mod template;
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
pub(crate) use self::failure::Setback;
pub use self::names::DEFAULT_TAG;
pub(crate) use self::names::OwnName;
use self::names::{BASE, checked_tag};
pub(crate) use self::resolve::Startable;
pub(crate) use self::shared::Mirror;
pub(crate) use self::source::SourceSettings;
use self::template::MAX_TAGS;
pub(crate) use self::template::{Build, Head, Startup, Template, Warm};
pub use self::types::*;
use self::uploads::Uploads;
use crate::db::Db;
use crate::error::{Doing, Error, Result};
use crate::sharing::Sharing;
use crate::snapshot::Snapshot;
use crate::{Config, Node, SandboxInfo, Standing, TemplatesConfig, lineage};

/// The node's state for all that is in this module.
pub(crate) struct Templates {
    config: TemplatesConfig,
    catalog: Catalog,
    pub cache: DiskCache,
    uploads: Uploads,
    builder: Builder,
    build_turns: Arc<Semaphore>,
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

fn describe_snapshot(template: &Template, build: &Build) -> Option<SnapshotInfo> {
    let head = &template.head;
    let tags = &build.info.tags;
    let names: Vec<_> = (head.name.iter())
        .flat_map(|name| tags.iter().map(move |tag| format!("{}/{name}:{tag}", head.team)))
        .collect();
    let id = match &head.name {
        Some(name) => format!("{}/{name}:{}", head.team, build.info.id),
        // A template without a name can get no second build.
        None => format!("{}:{DEFAULT_TAG}", head.id),
    };
    Some(SnapshotInfo {
        id,
        names,
        sandbox_id: build.info.sandbox_id.clone()?,
        created_at: build.info.created_at,
        cost: None,
    })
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

    /// The team's templates and snapshots, and the operator's public ones, oldest first.
    pub fn templates(&self, team: &str) -> Vec<TemplateInfo> {
        let mut all = self.catalog().all();
        all.retain(|template| {
            let head = &template.head;
            template.exists()
                && (head.team == team || head.public && head.team == crate::ADMIN_TEAM)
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

    /// Lets other teams start from a template, by its id or as `<team>/<name>`, or stops them.
    /// A snapshot's RAM holds the secrets of its sandbox, so it is shared only `with_memory`.
    pub async fn set_public(
        &self,
        team: &str,
        reference: &str,
        public: bool,
        with_memory: bool,
    ) -> Result<TemplateInfo> {
        let (template, _) = self.changeable(team, reference).await?;
        let publish = |template: &mut Template| {
            let has_secrets = |build: &Build| {
                build.has_env_vars_in_its_image()
                    || build.image.as_ref().is_some_and(|image| image.memory.is_some())
            };
            if public && !with_memory && template.builds.iter().any(has_secrets) {
                return Err(Error::Conflict(format!(
                    "{reference:?} holds a sandbox's memory or envVars, which other teams could \
                     read. Take a snapshot with memory set to false, or set shareMemory"
                )));
            }
            template.head.public = public;
            Ok(self.catalog().describe(template))
        };
        self.amend(&template.head.id, publish).await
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

    /// The team's snapshots, newest first; only those of one sandbox, name or id if that is given.
    pub fn snapshots(
        &self,
        team: &str,
        sandbox_id: Option<&str>,
        name: Option<&str>,
    ) -> Vec<SnapshotInfo> {
        let (templates, tag) = match name.map(|name| self.catalog().lookup(team, name)) {
            None => (self.catalog().all(), None),
            Some(Ok((template, tag))) => (vec![template], tag),
            Some(Err(_)) => return Vec::new(),
        };
        let mut found = Vec::new();
        for template in templates.iter().filter(|template| template.head.team == team) {
            let builds = match &tag {
                Some(tag) => template.find(tag).map(std::slice::from_ref).unwrap_or_default(),
                None => &template.builds,
            };
            found.extend(builds.iter().filter_map(|build| describe_snapshot(template, build)));
        }
        found.retain(|snapshot| sandbox_id.is_none_or(|id| snapshot.sandbox_id == id));
        found.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.created_at));
        found
    }

    /// The team's snapshots, as members of their families.
    pub(crate) fn snapshot_members(&self, team: &str) -> Vec<lineage::Member> {
        let all = self.catalog().all();
        let own = all.iter().filter(|template| template.head.team == team);
        let member = |template: &Template, build: &Build| {
            Some(lineage::Member {
                key: build.info.id.to_string(),
                id: describe_snapshot(template, build)?.id,
                standing: Standing::Stored,
                since: build.info.created_at,
                ancestors: build.ancestors.clone(),
                metadata: build.source_for(team, &template.head).metadata,
                stacks: build.stacks().cloned().collect(),
            })
        };
        own.flat_map(|it| it.builds.iter().filter_map(|build| member(it, build))).collect()
    }

    /// The stacks of every template that is not a snapshot.
    pub(crate) fn plain_stacks(&self) -> Vec<Stack> {
        let all = self.catalog().all();
        let plain = all.iter().filter(|template| !template.head.is_snapshot);
        plain.flat_map(|template| template.stacks()).cloned().collect()
    }

    /// Makes a capture of `source` durable and files it as a ready build.
    pub(crate) async fn keep_snapshot(
        &self,
        source: &SandboxInfo,
        name: Option<OwnName>,
        snapshot: Snapshot,
    ) -> Result<SnapshotInfo> {
        snapshot.sync(&self.0.host.layers).await?;
        let (name, tag) = name.map_or((None, None), |own| (Some(own.name), own.tag));
        let add = |template: &mut Template| {
            let Head { team, name, public, .. } = &template.head;
            let is_base = team == crate::ADMIN_TEAM && name.as_deref() == Some(BASE);
            // A `base` that is not built yet will be public.
            if *public || is_base && !template.exists() {
                return Err(Error::Conflict(format!(
                    "{:?} is a public template, and every team would get this sandbox's files and \
                     memory from it. Use another name, or make the template private first",
                    name.as_deref().unwrap_or_default()
                )));
            }
            template.head.is_snapshot |= template.builds.is_empty();
            let tags = vec![tag.unwrap_or_else(|| DEFAULT_TAG.into())];
            let build = template.add_build(tags, snapshot.layout.size)?;
            build.info.sandbox_id = Some(source.id.clone());
            build.ancestors = lineage::below(&source.ancestors, &source.id);
            build.source = Some(SourceSettings::of(&source.settings));
            let id = build.info.id;
            template.finish(id, snapshot)?;
            let described = describe_snapshot(template, template.build(id)?);
            Ok(described.expect("the build is a snapshot"))
        };
        self.catalog().change(Target::Named(&source.team, name.as_deref()), add).await
    }
}
