//! Runs a build and records its outcome. Builds with the same plan share one run.

use std::sync::Arc;
use std::time::Duration;

use ortet_image::{Init, Level, Log, Recipe, Source};
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::log::BuildLog;
use super::workshop::TeamWorkshop;
use super::{BuildServices, Builds};
use crate::catalog::Target;
use crate::error::{Error, Result};
use crate::flights::Flights;
use crate::model::snapshot::Snapshot;
use crate::model::{Build, Startup, Template, Warm};
use crate::records::{Change, Kind, LogEntryRecord, Record};
use crate::{BuildInfo, BuildPlan, Failure, RuntimeName, Size};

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

impl Builds {
    /// Gives a task that ends once the build's outcome is recorded.
    pub(super) fn run_build(
        self: &Arc<Self>,
        team: &str,
        build: &Build,
        plan: BuildPlan,
        runtime: RuntimeName,
    ) -> JoinHandle<()> {
        let BuildInfo { id, template_id, size, .. } = build.info.clone();
        let min_free_disk_mib = build.min_free_disk_mib;
        let job = Job { team: team.to_owned(), plan, size, min_free_disk_mib, runtime };
        let (run, log) =
            self.jobs.join(job.clone(), |log| self.clone().run_job(job, template_id.clone(), log));
        self.active.lock().insert(id, log.clone());

        let builds = self.clone();
        self.services.lifetime.tasks.spawn(async move {
            let result = tokio::select! {
                result = run => result,
                () = builds.until_unwanted(&template_id, id) => Err(Failure::of(&Error::ShuttingDown, None)),
            };
            if let Err(error) = builds.record_outcome(&template_id, id, result, &log).await {
                tracing::warn!(build = %id, %error, "cannot record a build's end");
                let fail =
                    |t: &mut Template| t.build_mut(id).map(|b| b.fail(Failure::of(&error, None)));
                let _ = builds.services.catalog.change(Target::Id(&template_id), fail).await;
            }
            builds.active.lock().remove(&id);
        })
    }

    /// Completes when a build is deleted, or the node stops.
    async fn until_unwanted(&self, template_id: &str, id: Uuid) {
        let BuildServices { catalog, lifetime, .. } = &self.services;
        let mut changes = catalog.subscribe();
        let deleted = changes.wait_for(|()| !catalog.has_build(template_id, id));
        lifetime.stopping.run_until_cancelled(deleted).await;
    }

    async fn run_job(
        self: Arc<Self>,
        job: Job,
        template_id: String,
        log: Arc<BuildLog>,
    ) -> Result<Arc<Outcome>, Failure> {
        let Job { team, plan, size, min_free_disk_mib, runtime } = job;
        let BuildPlan { recipe, start_cmd, ready_cmd, init, downloads, default_downloads: _ } =
            plan;
        let what = if matches!(recipe, Recipe::Dataset(_)) { "dataset" } else { "template" };
        let own = Startup { start_cmd, ready_cmd, ..Startup::default() };
        tracing::info!(template = template_id, "a build began");
        let work = async {
            let finalize = |error: Error| Failure::of(&error, Some("finalize"));
            let disk_size = self.disk_size(None, min_free_disk_mib).map_err(finalize)?;
            let recording = self.services.recordings.prepare(&team, &downloads).await;
            let recording = recording.map_err(|error| Failure::of(&error, None))?;
            let workshop = TeamWorkshop::new(&self, &team, &template_id, size, runtime);
            let workshop = Arc::new(workshop.downloading(downloads, recording, log.clone()));
            // A RAM snapshot outweighs the few layers in which images often differ, and users pull
            // whole benchmarks ahead of time. So a plain image gets it from its first sandbox.
            let is_plain = own.is_empty()
                && matches!(recipe, Recipe::Pull(Source::Image { .. } | Source::Archive { .. }));
            let is_dataset = matches!(recipe, Recipe::Dataset(_));
            let inherits =
                own.is_empty() && matches!(recipe, Recipe::Steps { from: Source::Template(_), .. });
            let builder = &self.builder;
            let built =
                builder.build(&team, recipe, disk_size, workshop.clone(), log.clone()).await;
            let mut built = built.map_err(|error| {
                let step = error.step();
                Failure::of(&workshop.explain(error), step.as_deref())
            })?;
            super::init::choose(&mut built.config, init, &*log).map_err(finalize)?;
            let image = Snapshot::of_disk(built, size, runtime);
            let startup = if inherits { workshop.parents_startup.lock().clone() } else { own };
            let warm = if is_dataset || is_plain && image.layout.config.init == Init::None {
                None
            } else {
                let _turn = self.turns.acquire().await;
                self.ram_snapshots
                    .make(&template_id, &image, &startup, false, &*log)
                    .await
                    .map_err(finalize)?
            };
            image.sync(&self.services.layers).await.map_err(finalize)?;
            let booted = warm.as_ref().map_or(&image, |warm| &warm.snapshot);
            self.services.templates.publish_layers([&image, booted]).await.map_err(finalize)?;
            Ok(Arc::new(Outcome { image, startup, warm }))
        };
        let seconds = self.config.build_timeout_seconds;
        let result = tokio::time::timeout(Duration::from_secs(seconds), work).await;
        let result = result.unwrap_or_else(|_| {
            let key = "templates.build_timeout_seconds";
            let message = format!("not finished after {seconds} s (the node's {key})");
            Err(Failure::of(&Error::Invalid(message), None))
        });
        match &result {
            Ok(_) => log.line(Level::Info, Some("finalize"), &format!("the {what} is ready")),
            // The rest of the message is output that the log has, or that the failure gives.
            Err(Failure { message, step, .. }) => {
                log.line(Level::Error, step.as_deref(), message.lines().next().unwrap_or_default());
            }
        }
        result
    }

    async fn record_outcome(
        &self,
        template_id: &str,
        id: Uuid,
        result: Result<Arc<Outcome>, Failure>,
        log: &BuildLog,
    ) -> Result<()> {
        if !self.services.catalog.has_build(template_id, id) {
            return Ok(());
        }
        let failure = result.as_ref().err().map(|failure| &failure.message);
        tracing::info!(template = template_id, build = %id, failure, "a build ended");
        let lines = Vec::<LogEntryRecord>::of(&log.lines(0, usize::MAX));
        self.services
            .records
            .write(vec![Change::put(Kind::BuildLog, &id.to_string(), &lines)])
            .await?;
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
        self.services.catalog.change(Target::Id(template_id), file).await?;
        // The build is sound, and its record is tried again until it is published.
        self.services
            .templates
            .publish(template_id)
            .await
            .unwrap_or_else(|error| tracing::warn!(%error));
        Ok(())
    }
}
