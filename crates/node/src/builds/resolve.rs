//! From the name in a create request to a snapshot with RAM, making whatever is missing on the way.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Builds;
use super::ready_made::ReadyMade;
use crate::catalog::{no_template, shortened};
use crate::error::{Error, Result};
use crate::model::snapshot::Snapshot;
use crate::model::{Build, DEFAULT_TAG, StartingPoint, Template};
use crate::{BuildState, RuntimeName, SizeRequest};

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
        Box::pin(self.check_interpreter_is_built(team, reference)).await?;
        let ready = self.await_ready(team, reference, None, runtime).await?;
        let runtime = self
            .services
            .capacity
            .runtimes
            .choose(team, runtime.or(ready.build().info.default_runtime()))?;
        ready.check_starts_on(reference, runtime)?;
        let image = ready.image();
        let size = self.services.capacity.size(size, image.layout.size)?;
        ready.build().info.ceiling.check(size)?;
        let snapshot = match &image.memory {
            None => self.ram_snapshots.get_or_make(team, &ready, size, runtime).await?,
            Some(_) if size == image.layout.size => match ready.template.head.team == team {
                true => Arc::new(image.clone()),
                false => Arc::new(image.for_other_team()),
            },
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
            history: build.history_point().filter(|_| head.team == team),
            ceiling: build.info.ceiling,
        })
    }

    /// What to try once more, after `error` has kept a guest from starting from `failed`. That is
    /// another RAM snapshot of `build`, if `failed` may be at fault and was made by booting it.
    /// Otherwise this gives `error` back.
    pub(crate) async fn replace_failed(
        self: &Arc<Self>,
        team: &str,
        build: &str,
        failed: &Arc<Snapshot>,
        error: Error,
    ) -> Result<Arc<Snapshot>> {
        if !error.may_be_the_snapshots() || !self.ram_snapshots.is_replaceable(failed) {
            return Err(error);
        }
        let ready = Box::pin(self.ready_build(team, build)).await.ok();
        let Some(ready) = ready.filter(|ready| ready.image().memory.is_none()) else {
            return Err(error);
        };
        tracing::warn!(build, %error, "a template's RAM snapshot did not start, and is replaced");
        let replaced = Box::pin(self.ram_snapshots.replace(team, &ready, failed)).await;
        let replacement = replaced.map_err(|cause| {
            tracing::warn!(build, error = %cause, "cannot replace a template's RAM snapshot");
            error
        });
        replacement?.with_missing_datasets(failed.datasets())
    }

    /// What a create from `template` starts from: the image that its metadata names, if the node
    /// looks there and the create names no template of its own.
    pub(crate) fn reference_for(
        &self,
        template: &str,
        metadata: &BTreeMap<String, String>,
    ) -> Result<String> {
        let image = self.config.image_metadata_key.as_ref().and_then(|key| metadata.get(key));
        match image.filter(|_| ReadyMade::named(template) == Some(ReadyMade::Base)) {
            Some(image) => Ok(ortet_image::full_image_name(image.trim())?),
            None => Ok(template.into()),
        }
    }

    /// The build that `reference` names, once it is ready. Ready-made templates and images are
    /// built if they are missing.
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
        let ready_made = ReadyMade::named(reference);
        if ortet_image::is_image_name(reference) {
            self.provide_image(
                team,
                reference,
                runtime.unwrap_or(self.services.capacity.runtimes.default),
            )
            .await?;
        } else if let Some(ready_made) = ready_made
            && self.services.catalog.existing(team, reference).is_err()
        {
            self.provide(ready_made).await?;
        }
        // An image or `base` that was missing may have been built here while the repository is away.
        if was_here || !self.services.catalog.resolves(team, reference) {
            looked?;
        }
        let mut changes = self.services.catalog.subscribe();
        loop {
            let (template, tag) = self.services.catalog.lookup(team, reference)?;
            if template.head.dataset_name().is_some() {
                return Err(no_template(reference));
            }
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
                    return Err(if ready_made.is_some() {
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
}
