//! From the name in a create request to a snapshot with RAM, making whatever is missing on the way.

use std::sync::Arc;

use ortet_image::{Recipe, Source};

use super::Builds;
use crate::catalog::{BASE, Reference, Target, no_template, shortened};
use crate::error::{Error, Result, to_completion};
use crate::model::snapshot::Snapshot;
use crate::model::{Build, DEFAULT_TAG, StartingPoint, Template};
use crate::{ADMIN_TEAM, BuildPlan, BuildState, RuntimeName, SizeRequest};

/// A ready build.
pub(crate) struct Ready {
    pub template: Arc<Template>,
    index: usize,
}

impl Ready {
    pub(crate) fn build(&self) -> &Build {
        &self.template.builds[self.index]
    }

    pub(crate) fn image(&self) -> &Snapshot {
        self.build().image.as_ref().expect("a ready build has an image")
    }
}

impl Builds {
    pub(crate) async fn starting_point(
        self: &Arc<Self>,
        team: &str,
        reference: &str,
        size: SizeRequest,
        runtime: Option<RuntimeName>,
    ) -> Result<StartingPoint> {
        // A bad size or runtime is refused before the long wait for a build, not after.
        self.services.capacity.size(size, self.services.capacity.default_size())?;
        runtime.map_or(Ok(()), |runtime| self.services.capacity.runtimes.check(team, runtime))?;
        let ready = self.await_ready(team, reference, None, runtime).await?;
        let runtime = self
            .services
            .capacity
            .runtimes
            .choose(team, runtime.or(ready.build().info.default_runtime()))?;
        ready.check_starts_on(reference, runtime)?;
        let image = ready.image();
        let size = self.services.capacity.size(size, image.layout.size)?;
        let snapshot = match &image.memory {
            None => self.ram_snapshots.get_or_make(team, &ready, size, runtime).await?,
            Some(_) if size == image.layout.size => Arc::new(image.clone()),
            Some(_) => {
                let had = image.layout.size;
                return Err(Error::Invalid(format!(
                    "snapshot {reference:?} holds the memory of a sandbox with {} vCPUs and {} MiB, \
                     and cannot start at another size; a snapshot with memory set to false can",
                    had.vcpus, had.memory_mib
                )));
            }
        };
        let head = &ready.template.head;
        self.services.catalog.count_spawn(&head.id);
        // A family never crosses teams, and begins anew at each plain template.
        let build = ready.build();
        let ancestors = match build.info.sandbox_id.is_some() && head.team == team {
            true => crate::model::family::below(&build.ancestors, &build.info.id.to_string()),
            false => Vec::new(),
        };
        Ok(StartingPoint {
            template_id: head.id.clone(),
            build_id: build.info.id,
            name: head.name.clone(),
            snapshot,
            ancestors,
            source: build.source_for(team, head),
        })
    }

    /// The build that `reference` names, once it is ready. `base` and images are built if they are
    /// missing.
    pub(crate) async fn ready_build(
        self: &Arc<Self>,
        team: &str,
        reference: &str,
    ) -> Result<Ready> {
        self.await_ready(team, reference, None, None).await
    }

    /// The same, and an image is pulled on `runtime` if that is given. A build of the template
    /// `asking` is not waited for, as it would wait for itself. Nor is one that is named by its id.
    async fn await_ready(
        self: &Arc<Self>,
        team: &str,
        reference: &str,
        asking: Option<&str>,
        runtime: Option<RuntimeName>,
    ) -> Result<Ready> {
        let looked = self.services.templates.look_for(team, reference).await;
        let was_here = self.services.catalog.resolves(team, reference);
        let is_base = Reference::parse(reference).name == BASE;
        if ortet_image::is_image_name(reference) {
            self.provide_image(
                team,
                reference,
                runtime.unwrap_or(self.services.capacity.runtimes.default),
            )
            .await?;
        } else if is_base && self.services.catalog.existing(team, reference).is_err() {
            self.provide_base().await?;
        }
        // An image or `base` that was missing may have been built here while the repository is away.
        if was_here || !self.services.catalog.resolves(team, reference) {
            looked?;
        }
        let mut changes = self.services.catalog.subscribe();
        loop {
            let (template, tag) = self.services.catalog.lookup(team, reference)?;
            let tag = tag.as_deref().unwrap_or(DEFAULT_TAG);
            let build = template.find(tag).ok_or_else(|| no_template(reference))?;
            match build.info.state {
                BuildState::Ready => {
                    let index = template.builds.element_offset(build).expect("it is in the list");
                    return Ok(Ready { template, index });
                }
                BuildState::Failed => {
                    self.services.lifetime.check_running()?;
                    let failure =
                        build.info.failure.as_ref().ok_or_else(|| no_template(reference))?;
                    let name = shortened(reference);
                    return Err(if is_base {
                        failure.error(name)
                    } else {
                        failure.lasting_error(name)
                    });
                }
                _ if asking == Some(&template.head.id) => return Err(no_template(reference)),
                // Harbor asks so, and takes this wording to mean that it should follow the build.
                // Waiting instead would outlast its request's 60 s, and fail the trial.
                _ if tag == build.info.id.to_string() => {
                    let reference = shortened(reference);
                    let message = format!("{reference:?} does not exist yet: it is still building");
                    return Err(Error::NotFound(message));
                }
                _ => {}
            }
            drop(template);
            let changed = self.services.lifetime.stopping.run_until_cancelled(changes.changed());
            changed.await.and_then(Result::ok).ok_or(Error::ShuttingDown)?;
        }
    }

    /// The same for a build of the template `asking`, which also waits for builds on other nodes.
    pub(super) async fn ready_parent(
        self: &Arc<Self>,
        team: &str,
        reference: &str,
        asking: &str,
        runtime: RuntimeName,
    ) -> Result<Ready> {
        let ready = || self.await_ready(team, reference, Some(asking), Some(runtime));
        let found = ready().await;
        match (&found, self.services.cluster.get()) {
            (Err(Error::NotFound(_)), Some(cluster))
                if cluster.await_build(team, reference).await? =>
            {
                ready().await
            }
            _ => found,
        }
    }

    /// Returns once other nodes can use the build that `reference` names.
    pub async fn await_published(self: &Arc<Self>, team: &str, reference: &str) -> Result<()> {
        self.services
            .templates
            .publish(&self.ready_build(team, reference).await?.template.head.id)
            .await
    }

    /// Begins to build `base`, unless it is there or the operator has said not to.
    pub(crate) async fn provide_base(self: &Arc<Self>) -> Result<()> {
        if !self.config.build_base || self.services.catalog.existing(ADMIN_TEAM, BASE).is_ok() {
            return Ok(());
        }
        let builds = self.clone();
        to_completion(async move {
            let add = |template: &mut Template| {
                if template.exists() {
                    return Ok(None);
                }
                template.builds.clear();
                template.head.public = true;
                let build = template
                    .add_build(vec![DEFAULT_TAG.into()], builds.services.capacity.default_size())?;
                build.set_state(BuildState::Building);
                Ok(Some(build.clone()))
            };
            let added =
                builds.services.catalog.change(Target::Named(ADMIN_TEAM, Some(BASE)), add).await?;
            if let Some(build) = added {
                tracing::info!(template = BASE, "building a template on first use");
                let recipe = Recipe::Pull(Source::Base);
                let plan = BuildPlan { recipe, start_cmd: None, ready_cmd: None };
                builds.run_build(
                    ADMIN_TEAM,
                    &build,
                    plan,
                    builds.services.capacity.runtimes.for_base(),
                );
            }
            Ok(())
        })
        .await
    }
}
