//! Builds: asked for, given a plan, run (once, however many ask for the same), and filed.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ortet_image::{Built, Credentials, DiskSize, Level, Log, Recipe, Source};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::catalog::{Target, no_template};
use super::log::BuildLog;
use super::template::{Build, Startup, Template, Warm};
use super::workshop::TeamWorkshop;
use super::{DEFAULT_TAG, OwnName, checked_tags};
use crate::db::{Change, Kind};
use crate::error::{Error, Result, to_completion};
use crate::flights::Flights;
use crate::records::{LogEntryRecord, Record};
use crate::snapshot::{MIB, Snapshot};
use crate::{
    BuildInfo, BuildPlan, BuildState, BuildStatus, Failure, NewBuild, Node, RuntimeName, Size,
    TemplateInfo,
};

/// How long a failed build's log can be read.
const FAILURE_KEPT: Duration = Duration::from_secs(24 * 3600);

const MAX_DISK_MIB: u64 = 1 << 24;

pub(super) type Jobs = Flights<Job, Result<Arc<Outcome>, Failure>, Arc<BuildLog>>;

/// All that decides what a build makes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Job {
    team: String,
    plan: BuildPlan,
    size: Size,
    min_free_disk_mib: Option<u64>,
    runtime: RuntimeName,
}

pub(super) struct Outcome {
    image: Snapshot,
    startup: Startup,
    warm: Option<Warm>,
}

/// A build under way.
pub(super) struct Active {
    log: Arc<BuildLog>,
    cancel: CancellationToken,
}

impl Node {
    /// Adds a build that waits for [`Self::start_build`].
    pub async fn new_build(&self, team: &str, new: NewBuild) -> Result<(TemplateInfo, BuildInfo)> {
        let own = OwnName::parse(team, &new.name)?;
        let mut tags = checked_tags(own.tag.iter().chain(&new.tags))?;
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.into());
        }
        let size = self.size(new.size, self.default_size())?;
        self.runtime_for(team, new.runtime)?;
        self.disk_size(None, new.min_free_disk_mib)?;
        self.check_storage(team)?;
        let (node, team) = (self.clone(), team.to_owned());
        to_completion(async move {
            let add = |template: &mut Template| {
                let build = template.add_build(tags, size)?;
                build.min_free_disk_mib = new.min_free_disk_mib;
                build.info.runtime = new.runtime;
                let info = build.info.clone();
                Ok((node.catalog().describe(template), info))
            };
            let added = node.catalog().change(Target::Named(&team, Some(&own.name)), add).await?;
            node.await_start(&team, &added.1);
            Ok(added)
        })
        .await
    }

    /// Sets a waiting build going, and returns at once.
    pub async fn start_build(
        &self,
        team: &str,
        template_id: &str,
        build_id: Uuid,
        plan: BuildPlan,
    ) -> Result<()> {
        self.check_running()?;
        let (node, template) = (self.clone(), self.with_builds(team, template_id)?);
        to_completion(async move {
            let start = |template: &mut Template| {
                let build = template.build_mut(build_id)?;
                if let Some(Failure { message, .. }) = &build.info.failure {
                    return Err(Error::Invalid(format!("build {build_id} has failed: {message}")));
                }
                if build.info.state != BuildState::Waiting {
                    return Err(Error::Invalid(format!("build {build_id} was already started")));
                }
                build.set_state(BuildState::Building);
                Ok(build.clone())
            };
            let build = node.catalog().change(Target::Id(&template.head.id), start).await?;
            node.0.templates.waiting.forget(build_id);
            let runtime = build.info.runtime.unwrap_or(node.runtime_rules().default);
            node.run_build(&template.head.team, &build, plan, runtime);
            Ok(())
        })
        .await
    }

    /// A build with up to `limit` lines of its log, from line `offset`.
    pub fn build_status(
        &self,
        team: &str,
        template_id: &str,
        build_id: Uuid,
        offset: usize,
        limit: usize,
    ) -> Result<BuildStatus> {
        // Read before the log, so that a final state comes with every line.
        let mut build = self.with_builds(team, template_id)?.build(build_id)?.info.clone();
        let active = self.0.templates.active.lock().get(&build_id).map(|active| active.log.clone());
        if active.is_some() && self.sharing().is_some() && build.state == BuildState::Ready {
            // Other nodes cannot start from it yet.
            build.state = BuildState::Building;
        }
        let (log, progress) = match active {
            Some(log) => (log.lines(offset, limit), log.current_progress()),
            None => {
                let stored =
                    self.0.db.get::<Vec<LogEntryRecord>>(Kind::BuildLog, &build_id.to_string())?;
                (
                    stored.iter().flatten().skip(offset).take(limit).map(Record::value).collect(),
                    None,
                )
            }
        };
        Ok(BuildStatus { build, log, progress })
    }

    /// One of the team's own templates, even if all its builds have failed.
    pub(super) fn with_builds(&self, team: &str, reference: &str) -> Result<Arc<Template>> {
        let (template, _) = self.catalog().lookup(team, reference)?;
        if template.head.team == team { Ok(template) } else { Err(no_template(reference)) }
    }

    pub(super) fn cancel_build(&self, id: Uuid) {
        if let Some(active) = self.0.templates.active.lock().get(&id) {
            active.cancel.cancel();
        }
    }

    /// Gives a task that ends once the build's outcome is recorded.
    pub(super) fn run_build(
        &self,
        team: &str,
        build: &Build,
        plan: BuildPlan,
        runtime: RuntimeName,
    ) -> JoinHandle<()> {
        let BuildInfo { id, template_id, size, .. } = build.info.clone();
        let min_free_disk_mib = build.min_free_disk_mib;
        let job = Job { team: team.to_owned(), plan, size, min_free_disk_mib, runtime };
        let (run, log) = self
            .0
            .templates
            .jobs
            .join(job.clone(), |log| self.clone().run_job(job, template_id.clone(), log));
        let cancel = self.0.stopping.child_token();
        let active = Active { log: log.clone(), cancel: cancel.clone() };
        self.0.templates.active.lock().insert(id, active);

        let node = self.clone();
        self.0.host.tasks.spawn(async move {
            let result = cancel.run_until_cancelled(run).await;
            let result = result.unwrap_or_else(|| Err(Failure::of(&Error::ShuttingDown, None)));
            if let Err(error) = node.file_build(&template_id, id, result, &log).await {
                tracing::warn!(build = %id, %error, "cannot record a build's end");
                let fail =
                    |t: &mut Template| t.build_mut(id).map(|b| b.fail(Failure::of(&error, None)));
                let _ = node.catalog().change(Target::Id(&template_id), fail).await;
            }
            node.0.templates.active.lock().remove(&id);
        })
    }

    async fn run_job(
        self,
        job: Job,
        template_id: String,
        log: Arc<BuildLog>,
    ) -> Result<Arc<Outcome>, Failure> {
        let Job { team, plan, size, min_free_disk_mib, runtime } = job;
        let BuildPlan { recipe, start_cmd, ready_cmd } = plan;
        let own = Startup { start_cmd, ready_cmd, ..Startup::default() };
        tracing::info!(template = template_id, "a build began");
        let work = async {
            let finalize = |error: Error| Failure::of(&error, Some("finalize"));
            let disk_size = self.disk_size(None, min_free_disk_mib).map_err(finalize)?;
            let workshop = TeamWorkshop::new(&self, &team, &template_id, size, runtime);
            // A RAM snapshot outweighs the few layers in which images often differ, and users pull
            // whole benchmarks ahead of time. So a plain image gets it from its first sandbox.
            let is_plain = own.is_empty()
                && matches!(recipe, Recipe::Pull(Source::Image { .. } | Source::Archive { .. }));
            let inherits =
                own.is_empty() && matches!(recipe, Recipe::Steps { from: Source::Template(_), .. });
            let builder = &self.0.templates.builder;
            let built =
                builder.build(&team, recipe, disk_size, workshop.clone(), log.clone()).await;
            let built = built.map_err(|error| {
                let step = error.step();
                Failure::of(&workshop.explain(error), step.as_deref())
            })?;
            let image = Snapshot::of_disk(built, size, runtime);
            let startup = if inherits { workshop.parents_startup.lock().clone() } else { own };
            let warm = if is_plain {
                None
            } else {
                let _turn = self.0.templates.build_turns.acquire().await;
                self.warm_up(&template_id, &image, &startup, &*log).await.map_err(finalize)?
            };
            image.sync(&self.0.host.layers).await.map_err(finalize)?;
            let booted = warm.as_ref().map_or(&image, |warm| &warm.snapshot);
            self.publish_layers([&image, booted]).await.map_err(finalize)?;
            Ok(Arc::new(Outcome { image, startup, warm }))
        };
        let seconds = self.0.templates.config.build_timeout_seconds;
        let result = tokio::time::timeout(Duration::from_secs(seconds), work).await;
        let result = result.unwrap_or_else(|_| {
            let key = "templates.build_timeout_seconds";
            let message = format!("not finished after {seconds} s (the node's {key})");
            Err(Failure::of(&Error::Invalid(message), None))
        });
        match &result {
            Ok(_) => log.line(Level::Info, Some("finalize"), "the template is ready"),
            // The rest of the message is output that the log has, or that the failure gives.
            Err(Failure { message, step, .. }) => {
                log.line(Level::Error, step.as_deref(), message.lines().next().unwrap_or_default());
            }
        }
        result
    }

    async fn file_build(
        &self,
        template_id: &str,
        id: Uuid,
        result: Result<Arc<Outcome>, Failure>,
        log: &BuildLog,
    ) -> Result<()> {
        let deleted = self.catalog().get(template_id).map_or(true, |t| t.build(id).is_err());
        if deleted {
            return Ok(());
        }
        let failure = result.as_ref().err().map(|failure| &failure.message);
        tracing::info!(template = template_id, build = %id, failure, "a build ended");
        let lines = Vec::<LogEntryRecord>::of(&log.lines(0, usize::MAX));
        self.0.db.write(vec![Change::put(Kind::BuildLog, &id.to_string(), &lines)]).await?;
        let file = |template: &mut Template| {
            let build = template.build_mut(id)?;
            match result {
                Ok(outcome) => {
                    build.startup = outcome.startup.clone();
                    if let Some(warm) = &outcome.warm {
                        build.add_warm(warm.clone());
                    }
                    template.finish(id, outcome.image.clone())?;
                }
                Err(failure) => build.fail(failure),
            }
            Ok(())
        };
        self.catalog().change(Target::Id(template_id), file).await?;
        // The build is sound, and its record is tried again until it is published.
        self.publish_template(template_id).await.unwrap_or_else(|error| tracing::warn!(%error));
        Ok(())
    }

    /// The disk of a ready template, or else of an image, without making a template of it.
    pub(crate) async fn pull(
        &self,
        team: &str,
        image: &str,
        credentials: Option<Credentials>,
        size: DiskSize,
        runtime: RuntimeName,
    ) -> Result<Built> {
        let recipe = Recipe::Pull(match self.named_template(team, image).await {
            Ok(_) if !ortet_image::is_image_name(image) => Source::Template(image.to_owned()),
            _ => Source::Image { reference: image.to_owned(), credentials },
        });
        let workshop = TeamWorkshop::new(self, team, "", self.default_size(), runtime);
        let log = Arc::new(BuildLog::default());
        let build = self.0.templates.builder.build(team, recipe, size, workshop.clone(), log);
        let built = self.0.stopping.run_until_cancelled(build).await.ok_or(Error::ShuttingDown)?;
        built.map_err(|error| workshop.explain(error))
    }

    pub(crate) fn disk_size(&self, total: Option<u64>, free: Option<u64>) -> Result<DiskSize> {
        let free = free.unwrap_or(self.0.templates.config.min_free_disk_mb);
        let most = free.max(total.unwrap_or(0));
        if most > MAX_DISK_MIB {
            let message = format!("a disk of {most} MiB is over the limit of {MAX_DISK_MIB} MiB");
            return Err(Error::Invalid(message));
        }
        Ok(DiskSize { total: total.map(|mib| mib * MIB), min_free: free * MIB })
    }

    /// Fails builds that will never end, and forgets old failures, uploads, cached steps and RAM
    /// snapshots. At the node's start, `restarted`, no build is under way whatever its record says.
    pub(crate) async fn tidy_templates(&self, restarted: bool) -> Result<()> {
        let now = Timestamp::now();
        let older = |build: &Build, age| build.info.updated_at + age < now;
        let stuck = |build: &Build| {
            restarted && matches!(build.info.state, BuildState::Waiting | BuildState::Building)
        };
        let stale = |b: &Build| b.info.state == BuildState::Failed && older(b, FAILURE_KEPT);
        for template in self.catalog().all() {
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
            self.catalog().change(Target::Id(&template.head.id), tidy).await?;
        }
        self.drop_stale_warm().await?;
        let days = self.0.templates.config.cache_retention_days;
        let unused = Duration::from_secs(days.saturating_mul(24 * 3600));
        self.0.templates.cache.forget_unused(unused).await?;
        self.0.templates.uploads.forget_unused(unused.max(FAILURE_KEPT)).await
    }
}
