//! From the name in a create request to a snapshot with RAM, making whatever is missing on the way.

use std::sync::Arc;

use ortet_image::{Recipe, Source};
use ortet_store::Stack;

use super::SourceSettings;
use super::catalog::{Target, no_template};
use super::names::{BASE, DEFAULT_TAG, Reference, shortened};
use super::template::{Build, Template};
use crate::error::{Error, Result, to_completion};
use crate::snapshot::Snapshot;
use crate::{ADMIN_TEAM, BuildPlan, BuildState, Node, RuntimeName, SizeRequest};

/// What a sandbox starts from.
pub(crate) struct Startable {
    pub template_id: String,
    pub build_id: uuid::Uuid,
    pub name: Option<String>,
    pub snapshot: Arc<Snapshot>,
    /// Those of a sandbox that starts from it.
    pub ancestors: Vec<String>,
    pub source: SourceSettings,
}

/// A ready build.
pub(super) struct Ready {
    pub template: Arc<Template>,
    index: usize,
}

impl Ready {
    pub(super) fn build(&self) -> &Build {
        &self.template.builds[self.index]
    }

    pub(super) fn image(&self) -> &Snapshot {
        self.build().image.as_ref().expect("a ready build has an image")
    }
}

impl Node {
    pub(crate) async fn startable(
        &self,
        team: &str,
        reference: &str,
        size: SizeRequest,
        runtime: Option<RuntimeName>,
    ) -> Result<Startable> {
        // A bad size or runtime is refused before the long wait for a build, not after.
        self.size(size, self.default_size())?;
        runtime.map_or(Ok(()), |runtime| self.runtime_rules().check(team, runtime))?;
        let ready = self.await_ready(team, reference, None, runtime).await?;
        let runtime = self.runtime_for(team, runtime.or(ready.build().info.default_runtime()))?;
        ready.check_starts_on(reference, runtime)?;
        let image = ready.image();
        let size = self.size(size, image.layout.size)?;
        let snapshot = match &image.memory {
            None => self.warm_snapshot(team, &ready, size, runtime).await?,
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
        self.catalog().count_spawn(&head.id);
        // A family never crosses teams, and begins anew at each plain template.
        let build = ready.build();
        let ancestors = match build.info.sandbox_id.is_some() && head.team == team {
            true => crate::lineage::below(&build.ancestors, &build.info.id.to_string()),
            false => Vec::new(),
        };
        Ok(Startable {
            template_id: head.id.clone(),
            build_id: build.info.id,
            name: head.name.clone(),
            snapshot,
            ancestors,
            source: build.source_for(team, head),
        })
    }

    /// The default runtime of the template `reference`, if there is such a template and it has one.
    pub(crate) async fn template_runtime(
        &self,
        team: &str,
        reference: &str,
    ) -> Option<RuntimeName> {
        let (template, tag) = self.found(team, reference).await.ok()?;
        template.find(tag.as_deref().unwrap_or(DEFAULT_TAG))?.info.default_runtime()
    }

    /// Whether the template still has this snapshot.
    pub(crate) fn still_offers(&self, template_id: &str, snapshot: &Snapshot) -> bool {
        let Ok(template) = self.catalog().get(template_id) else { return false };
        let held: Vec<_> = template.stacks().map(Stack::record).collect();
        snapshot.stacks().all(|stack| held.contains(&stack.record()))
    }

    /// The build that `reference` names, once it is ready. `base` and images are built if they are
    /// missing.
    pub(super) async fn ready_build(&self, team: &str, reference: &str) -> Result<Ready> {
        self.await_ready(team, reference, None, None).await
    }

    /// The same, and an image is pulled on `runtime` if that is given. A build of the template
    /// `asking` is not waited for, as it would wait for itself. Nor is one that is named by its id.
    async fn await_ready(
        &self,
        team: &str,
        reference: &str,
        asking: Option<&str>,
        runtime: Option<RuntimeName>,
    ) -> Result<Ready> {
        self.look_for(team, reference).await;
        let is_base = Reference::parse(reference).name == BASE;
        if ortet_image::is_image_name(reference) {
            self.provide_image(team, reference, runtime.unwrap_or(self.runtime_rules().default))
                .await?;
        } else if is_base && self.existing(team, reference).is_err() {
            self.provide_base().await?;
        }
        let mut changes = self.catalog().subscribe();
        loop {
            let (template, tag) = self.catalog().lookup(team, reference)?;
            let tag = tag.as_deref().unwrap_or(DEFAULT_TAG);
            let build = template.find(tag).ok_or_else(|| no_template(reference))?;
            match build.info.state {
                BuildState::Ready => {
                    let index = template.builds.element_offset(build).expect("it is in the list");
                    return Ok(Ready { template, index });
                }
                BuildState::Failed => {
                    self.check_running()?;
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
            let changed = self.0.stopping.run_until_cancelled(changes.changed());
            changed.await.and_then(Result::ok).ok_or(Error::ShuttingDown)?;
        }
    }

    /// The same for a build of the template `asking`, which also waits for builds on other nodes.
    pub(super) async fn ready_parent(
        &self,
        team: &str,
        reference: &str,
        asking: &str,
        runtime: RuntimeName,
    ) -> Result<Ready> {
        let ready = || self.await_ready(team, reference, Some(asking), Some(runtime));
        let found = ready().await;
        match (&found, self.cluster()) {
            (Err(Error::NotFound(_)), Some(cluster))
                if cluster.await_build(team, reference).await? =>
            {
                ready().await
            }
            _ => found,
        }
    }

    /// Returns once other nodes can use the build that `reference` names.
    pub async fn await_published(&self, team: &str, reference: &str) -> Result<()> {
        self.publish_template(&self.ready_build(team, reference).await?.template.head.id).await
    }

    /// Begins to build `base`, unless it is there or the operator has said not to.
    pub(crate) async fn provide_base(&self) -> Result<()> {
        if !self.0.templates.config.build_base || self.existing(ADMIN_TEAM, BASE).is_ok() {
            return Ok(());
        }
        let node = self.clone();
        to_completion(async move {
            let add = |template: &mut Template| {
                if template.exists() {
                    return Ok(None);
                }
                template.builds.clear();
                template.head.public = true;
                let build = template.add_build(vec![DEFAULT_TAG.into()], node.default_size())?;
                build.set_state(BuildState::Building);
                Ok(Some(build.clone()))
            };
            let added = node.catalog().change(Target::Named(ADMIN_TEAM, Some(BASE)), add).await?;
            if let Some(build) = added {
                tracing::info!(template = BASE, "building a template on first use");
                let recipe = Recipe::Pull(Source::Base);
                let plan = BuildPlan { recipe, start_cmd: None, ready_cmd: None };
                node.run_build(ADMIN_TEAM, &build, plan, node.runtime_rules().for_base());
            }
            Ok(())
        })
        .await
    }
}
