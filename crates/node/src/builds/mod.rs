//! Makes templates: from the request for a build to its ready disk, and from the name in a create
//! request to a snapshot that a sandbox can start from.

mod cache;
mod datasets;
mod images;
mod init;
mod jobs;
mod log;
mod ready_made;
mod resolve;
#[cfg(test)]
mod tests;
mod trust;
mod waiting;
mod warm;
mod workshop;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ortet_image::{Builder, Built, Credentials, DiskSize, Recipe, Source};
use ortet_store::Layers;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use uuid::Uuid;

pub(crate) use self::cache::DiskCache;
use self::log::BuildLog;
pub(crate) use self::ready_made::ReadyMade;
pub(crate) use self::resolve::Ready;
pub(crate) use self::trust::WHY_TRUST_MATTERS;
use self::warm::RamSnapshots;
pub(crate) use self::workshop::TeamWorkshop;
use crate::capacity::{Capacity, StorageQuota};
use crate::catalog::{Catalog, OwnName, Target, checked_tags};
use crate::cluster::Membership;
use crate::downloads::Recordings;
use crate::egress::EgressEvents;
use crate::error::{Context, Error, Result, to_completion};
use crate::lifetime::Lifetime;
use crate::machine::Machines;
use crate::model::snapshot::MIB;
use crate::model::{
    Build, BuildInfo, BuildPlan, BuildState, BuildStatus, DEFAULT_TAG, Failure, NewBuild,
    SourceSettings, Template, TemplateInfo,
};
use crate::records::{Kind, LogEntryRecord, Record, Records};
use crate::templates::Templates;
use crate::{Config, RuntimeName, TemplatesConfig};

/// How long a failed build's log can be read.
const FAILURE_KEPT: Duration = Duration::from_secs(24 * 3600);

const MAX_DISK_MIB: u64 = 1 << 24;

/// What builds are handed.
pub(crate) struct BuildServices {
    pub catalog: Arc<Catalog>,
    pub templates: Arc<Templates>,
    pub cache: Arc<DiskCache>,
    pub records: Records,
    pub capacity: Arc<Capacity>,
    pub storage_quota: Arc<StorageQuota>,
    pub recordings: Recordings,
    pub egress_events: EgressEvents,
    pub machines: Arc<Machines>,
    pub layers: Layers,
    pub cluster: Membership,
    pub lifetime: Lifetime,
}

/// Runs a node's builds.
pub struct Builds {
    services: BuildServices,
    config: TemplatesConfig,
    pub(crate) builder: Builder,
    /// Each machine that works on a template holds one.
    pub(crate) turns: Arc<Semaphore>,
    jobs: jobs::Jobs,
    /// The log of each build under way.
    active: Mutex<HashMap<Uuid, Arc<BuildLog>>>,
    waiting: waiting::Waiting,
    ram_snapshots: Arc<RamSnapshots>,
    image_tags: images::ImageTags,
}

impl Builds {
    pub(crate) fn open(
        config: &Config,
        data_dir: &Path,
        services: BuildServices,
    ) -> Result<Arc<Self>> {
        let builder =
            Builder::new(config.image.clone(), services.layers.clone(), data_dir.join("scratch"));
        Ok(Arc::new(Self {
            config: config.templates.clone(),
            builder: builder.doing("set up template builds")?,
            turns: Arc::new(Semaphore::new(config.templates.max_concurrent_builds)),
            jobs: jobs::Jobs::default(),
            active: Mutex::default(),
            waiting: waiting::Waiting::default(),
            ram_snapshots: RamSnapshots::new(&services),
            image_tags: images::ImageTags::default(),
            services,
        }))
    }

    /// Adds a build that waits for [`Self::start_build`].
    pub async fn new_build(
        self: &Arc<Self>,
        team: &str,
        new: NewBuild,
    ) -> Result<(TemplateInfo, BuildInfo)> {
        self.add_build(team, OwnName::parse(team, &new.name)?, new).await
    }

    async fn add_build(
        self: &Arc<Self>,
        team: &str,
        own: OwnName,
        new: NewBuild,
    ) -> Result<(TemplateInfo, BuildInfo)> {
        let mut tags = checked_tags(own.tag.iter().chain(&new.tags))?;
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.into());
        }
        let size = self.services.capacity.size(new.size, self.services.capacity.default_size())?;
        new.ceiling.check(size)?;
        self.services.capacity.runtimes.choose(team, new.runtime)?;
        self.disk_size(None, new.min_free_disk_mib)?;
        self.services.storage_quota.check(team)?;
        self.services.templates.look_briefly_for(team, &format!("{team}/{}", own.name)).await;
        let (builds, team) = (self.clone(), team.to_owned());
        to_completion(async move {
            let add = |template: &mut Template| {
                let build = template.add_build(tags, size)?;
                build.min_free_disk_mib = new.min_free_disk_mib;
                build.info.runtime = new.runtime;
                build.info.ceiling = new.ceiling;
                let info = build.info.clone();
                Ok((builds.services.catalog.describe(template), info))
            };
            let added =
                builds.services.catalog.change(Target::Named(&team, Some(&own.name)), add).await?;
            builds.await_start(&team, &added.1);
            Ok(added)
        })
        .await
    }

    /// Sets a waiting build going, and returns at once.
    pub async fn start_build(
        self: &Arc<Self>,
        team: &str,
        template_id: &str,
        build_id: Uuid,
        plan: BuildPlan,
    ) -> Result<()> {
        self.services.lifetime.check_running()?;
        let (builds, template) =
            (self.clone(), self.services.catalog.with_builds(team, template_id)?);
        let plan = datasets::plan_for(&template.head, plan)?;
        to_completion(async move {
            let start = |template: &mut Template| {
                // A ready-made template is for all teams, but earlier builds under its name are not.
                template.head.public |= matches!(plan.recipe, Recipe::Docker | Recipe::Interpreter)
                    && template.builds.iter().all(|it| it.image.is_none());
                let build = template.build_mut(build_id)?;
                if let Some(Failure { message, .. }) = &build.info.failure {
                    return Err(Error::Invalid(format!("build {build_id} has failed: {message}")));
                }
                if build.info.state != BuildState::Waiting {
                    return Err(Error::Invalid(format!("build {build_id} was already started")));
                }
                build.source = plan.default_downloads.clone().map(SourceSettings::with_downloads);
                build.set_state(BuildState::Building);
                Ok(build.clone())
            };
            let build =
                builds.services.catalog.change(Target::Id(&template.head.id), start).await?;
            builds.waiting.forget(build_id);
            let runtime = build.info.runtime.unwrap_or(builds.services.capacity.runtimes.default);
            builds.run_build(&template.head.team, &build, plan, runtime);
            Ok(())
        })
        .await
    }

    /// A build with up to `limit` lines of its log, from line `offset`.
    pub async fn build_status(
        &self,
        team: &str,
        template_id: &str,
        build_id: Uuid,
        offset: usize,
        limit: usize,
    ) -> Result<BuildStatus> {
        if !self.services.catalog.has_build(template_id, build_id) {
            self.services.templates.look_briefly_for(team, template_id).await;
        }
        // Read before the log, so that a final state comes with every line.
        let mut build =
            self.services.catalog.with_builds(team, template_id)?.build(build_id)?.info.clone();
        let active = self.active.lock().get(&build_id).cloned();
        if active.is_some()
            && self.services.templates.are_shared()
            && build.state == BuildState::Ready
        {
            // Other nodes cannot start from it yet.
            build.state = BuildState::Building;
        }
        let (log, progress) = match active {
            Some(log) => (log.lines(offset, limit), log.current_progress()),
            None => {
                let stored = self
                    .services
                    .records
                    .get::<Vec<LogEntryRecord>>(Kind::BuildLog, &build_id.to_string())?;
                (
                    stored.iter().flatten().skip(offset).take(limit).map(Record::value).collect(),
                    None,
                )
            }
        };
        Ok(BuildStatus { build, log, progress })
    }

    /// The disk of a ready template, or else of an image, without making a template of it.
    pub(crate) async fn pull(
        self: &Arc<Self>,
        team: &str,
        image: &str,
        credentials: Option<Credentials>,
        size: DiskSize,
        runtime: RuntimeName,
    ) -> Result<Built> {
        let recipe = Recipe::Pull(match self.services.templates.get_named(team, image).await {
            Ok(_) if !ortet_image::is_image_name(image) => Source::Template(image.to_owned()),
            // The name may be a template's, and must not be taken for an image's then.
            Err(away @ Error::RepositoryAway(_)) if !ortet_image::is_image_name(image) => {
                return Err(away);
            }
            _ => Source::Image { reference: image.to_owned(), credentials },
        });
        let workshop = Arc::new(TeamWorkshop::new(
            self,
            team,
            "",
            self.services.capacity.default_size(),
            runtime,
        ));
        let log = Arc::new(BuildLog::default());
        let build = self.builder.build(team, recipe, size, workshop.clone(), log);
        let built = self
            .services
            .lifetime
            .stopping
            .run_until_cancelled(build)
            .await
            .ok_or(Error::ShuttingDown)?;
        built.map_err(|error| workshop.explain(error))
    }

    pub(crate) fn disk_size(&self, total: Option<u64>, free: Option<u64>) -> Result<DiskSize> {
        let free = free.unwrap_or(self.config.min_free_disk_mb);
        let most = free.max(total.unwrap_or(0));
        if most > MAX_DISK_MIB {
            let message = format!("a disk of {most} MiB is over the limit of {MAX_DISK_MIB} MiB");
            return Err(Error::Invalid(message));
        }
        Ok(DiskSize { total: total.map(|mib| mib * MIB), min_free: free * MIB })
    }

    /// Fails builds that will never end, and forgets old failures, cached steps and RAM
    /// snapshots. At the node's start, `restarted`, no build is under way whatever its record says.
    pub(crate) async fn tidy(&self, restarted: bool) -> Result<()> {
        let now = Timestamp::now();
        let older = |build: &Build, age| build.info.updated_at + age < now;
        let stuck = |build: &Build| {
            restarted && matches!(build.info.state, BuildState::Waiting | BuildState::Building)
        };
        let stale = |b: &Build| b.info.state == BuildState::Failed && older(b, FAILURE_KEPT);
        for template in self.services.catalog.all() {
            if !template.builds.iter().any(|build| stuck(build) || stale(build)) {
                continue;
            }
            let tidy = |template: &mut Template| {
                template.builds.retain(|build| !stale(build));
                for build in template.builds.iter_mut().filter(|build| stuck(build)) {
                    let stopped = Error::Platform("the node stopped during the build".into());
                    build.fail(Failure::of(&stopped, None));
                }
                Ok(())
            };
            self.services.catalog.change(Target::Id(&template.head.id), tidy).await?;
        }
        self.ram_snapshots.drop_stale().await?;
        self.services.cache.forget_unused(self.cache_retention()).await
    }

    /// How long a cached step is kept after its last use.
    fn cache_retention(&self) -> Duration {
        Duration::from_secs(self.config.cache_retention_days.saturating_mul(24 * 3600))
    }

    /// The same for an upload.
    pub(crate) fn upload_retention(&self) -> Duration {
        self.cache_retention().max(FAILURE_KEPT)
    }
}
