//! Templates that are named after an image: built on first use, and again when the tag has moved.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use ortet_image::{Fault, Recipe, Source};
use parking_lot::Mutex;
use tokio::time::timeout;
use uuid::Uuid;

use super::Builds;
use crate::catalog::{Target, shortened};
use crate::error::{Context, Error, Result, to_completion};
use crate::flights::Flights;
use crate::model::{DEFAULT_TAG, Template};
use crate::{BuildPlan, BuildState, RuntimeName};

/// How long a create waits for a registry when the node has an earlier image to fall back on.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct ImageTags {
    /// For each build, when its tag was last looked up.
    looked_up: Mutex<HashMap<Uuid, Instant>>,
    /// By team, image name and the runtime that pulls.
    updates: Flights<(String, String, RuntimeName), Result<()>>,
}

/// The ready build that an image's name stands for now.
struct Present {
    build: Uuid,
    digest: Option<String>,
    built_at: Timestamp,
}

impl Builds {
    /// Returns once the team's template `name` is ready and holds the image of that name, on a disk
    /// that `runtime` can use.
    pub(super) async fn provide_image(
        self: &Arc<Self>,
        team: &str,
        name: &str,
        runtime: RuntimeName,
    ) -> Result<()> {
        let is_pinned = name.contains('@');
        if self
            .present(team, name, runtime)
            .is_some_and(|present| is_pinned || self.is_fresh(&present))
        {
            return Ok(());
        }
        self.services.capacity.runtimes.check(team, runtime)?;
        let (builds, team, name) = (self.clone(), team.to_owned(), name.to_owned());
        let key = (team.clone(), name.clone(), runtime);
        let update = async move { builds.update_image(&team, &name, runtime).await };
        // A client that gives up on a slow pull finds the work done when it tries again.
        let updated = to_completion(self.image_tags.updates.join(key, |()| update).0);
        let updated = self.services.lifetime.stopping.run_until_cancelled(updated).await;
        self.services.lifetime.check_running()?;
        updated.ok_or(Error::ShuttingDown)?
    }

    fn present(&self, team: &str, name: &str, runtime: RuntimeName) -> Option<Present> {
        let (template, _) = self.services.catalog.existing(team, name).ok()?;
        let build = template.find(DEFAULT_TAG).filter(|it| it.info.state == BuildState::Ready)?;
        let serves = runtime == RuntimeName::Vm || build.image.as_ref()?.layout.trusted;
        let digest = build.image_digest.clone();
        serves.then_some(Present { build: build.info.id, digest, built_at: build.info.updated_at })
    }

    fn tag_ttl(&self) -> Duration {
        Duration::from_secs(self.config.image_tag_ttl_seconds)
    }

    fn is_fresh(&self, present: &Present) -> bool {
        let looked_up = self.image_tags.looked_up.lock().get(&present.build).copied();
        let since_built = Timestamp::now().duration_since(present.built_at).unsigned_abs();
        looked_up.map_or(since_built, |time| time.elapsed()) < self.tag_ttl()
    }

    async fn update_image(
        self: &Arc<Self>,
        team: &str,
        name: &str,
        runtime: RuntimeName,
    ) -> Result<()> {
        let lookup = self.builder.digest(team, name);
        let Some(present) = self.present(team, name, runtime) else {
            self.services.storage_quota.check(team)?;
            return self.build_image(team, name, lookup.await?, runtime).await;
        };
        let keep = |why: &dyn std::fmt::Display| {
            tracing::warn!(image = name, %why, "using the image that this tag named last");
        };
        match timeout(LOOKUP_PATIENCE, lookup).await {
            Ok(Ok(digest)) if digest == present.digest => {}
            Ok(Ok(digest)) => {
                self.services.storage_quota.check(team)?;
                return self.build_image(team, name, digest, runtime).await;
            }
            Ok(Err(error)) if matches!(error.fault(), Fault::Registry) => keep(&error),
            Ok(Err(error)) => return Err(error.into()),
            Err(_) => keep(&"its registry did not answer in time"),
        }
        let mut looked_up = self.image_tags.looked_up.lock();
        looked_up.retain(|_, time| time.elapsed() < self.tag_ttl());
        looked_up.insert(present.build, Instant::now());
        Ok(())
    }

    /// Pulls by `digest`, so that the build holds what is recorded even if the tag moves meanwhile.
    async fn build_image(
        self: &Arc<Self>,
        team: &str,
        name: &str,
        digest: Option<String>,
        runtime: RuntimeName,
    ) -> Result<()> {
        let reference = digest.as_ref().map_or(name.to_owned(), |it| format!("{name}@{it}"));
        tracing::info!(image = reference, "building a template of an image");
        let add = |template: &mut Template| {
            template.builds.retain(|build| build.info.state != BuildState::Failed);
            let build = template
                .add_build(vec![DEFAULT_TAG.into()], self.services.capacity.default_size())?;
            build.image_digest = digest;
            build.set_state(BuildState::Building);
            Ok(build.clone())
        };
        let build = self.services.catalog.change(Target::Named(team, Some(name)), add).await?;
        let recipe = Recipe::Pull(Source::Image { reference, credentials: None });
        let plan = BuildPlan::from(recipe);
        self.run_build(team, &build, plan, runtime).await.doing("finish a build")?;

        let conclude = |template: &mut Template| {
            // A pull on the other runtime may have replaced it already.
            let own = template.build(build.info.id).ok();
            if let Some(failure) = own.and_then(|own| own.info.failure.as_ref()) {
                return Err(failure.error(shortened(name)));
            }
            // Sandboxes and snapshots of an earlier image keep the layers that they use.
            template.builds.retain(|build| !build.info.tags.is_empty());
            Ok(())
        };
        self.services.catalog.change(Target::Id(&build.info.template_id), conclude).await
    }
}
