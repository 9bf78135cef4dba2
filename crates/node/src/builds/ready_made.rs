//! The operator's public templates that a node builds by itself when one is first wanted.

use std::sync::Arc;

use ortet_image::{DOCKER_TEMPLATE, INTERPRETER_TEMPLATE, Recipe, Source};

use super::Builds;
use crate::catalog::{BASE, Reference, Target};
use crate::error::{Error, Result, to_completion};
use crate::model::snapshot::needs_vm;
use crate::model::{DEFAULT_TAG, Template};
use crate::{ADMIN_TEAM, BuildState, RuntimeName, SizeRequest};

/// As on E2B. `ortet template install` has the same default.
const INTERPRETER_SIZE: SizeRequest = SizeRequest { vcpus: Some(2), memory_mib: Some(2048) };

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReadyMade {
    Base,
    Docker,
    Interpreter,
}

impl ReadyMade {
    pub(super) fn named(reference: &str) -> Option<Self> {
        let name = Reference::parse(reference).name;
        [Self::Base, Self::Docker, Self::Interpreter].into_iter().find(|it| it.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Base => BASE,
            Self::Docker => DOCKER_TEMPLATE,
            Self::Interpreter => INTERPRETER_TEMPLATE,
        }
    }
}

impl Builds {
    /// Refuses a create from the code interpreter's template until that is built, and begins the
    /// build. It takes longer than the SDKs wait for an answer.
    pub(super) async fn check_interpreter_is_built(
        self: &Arc<Self>,
        team: &str,
        reference: &str,
    ) -> Result<()> {
        if ReadyMade::named(reference) != Some(ReadyMade::Interpreter) {
            return Ok(());
        }
        let catalog = &self.services.catalog;
        let looked = self.services.templates.look_for(team, reference).await;
        let failure = catalog
            .lookup(ADMIN_TEAM, INTERPRETER_TEMPLATE)
            .ok()
            .and_then(|(it, _)| Some(it.find(DEFAULT_TAG)?.info.failure.as_ref()?.message.clone()));
        if catalog.existing(team, reference).is_err() {
            looked?;
            self.provide(ReadyMade::Interpreter).await?;
        }
        let (template, _) = catalog.lookup(team, reference)?;
        let is_built = template.builds.iter().any(|it| it.info.state == BuildState::Ready);
        if is_built || template.head.team != ADMIN_TEAM {
            return Ok(());
        }
        let follow = match team {
            ADMIN_TEAM => format!("`ortet template logs {INTERPRETER_TEMPLATE}` follows the build"),
            _ => format!(
                "`ortet template ls` shows its status, and the operator can follow it with \
                 `ortet template logs {INTERPRETER_TEMPLATE}`"
            ),
        };
        let again = failure.map(|why| format!(". The build before it failed: {why}"));
        Err(Error::Conflict(format!(
            "the template {INTERPRETER_TEMPLATE} is being built, which takes a few minutes and \
             happens once; {follow}. Create the sandbox again when it is ready{}",
            again.unwrap_or_default()
        )))
    }

    /// Begins to build it, unless it is there or the operator has said not to.
    pub(crate) async fn provide(self: &Arc<Self>, which: ReadyMade) -> Result<()> {
        let (runtimes, name) = (&self.services.capacity.runtimes, which.name());
        if which == ReadyMade::Base && !self.config.build_base
            || self.services.catalog.existing(ADMIN_TEAM, name).is_ok()
        {
            return Ok(());
        }
        let (recipe, own_runtime) = match which {
            ReadyMade::Base => (Recipe::Pull(Source::Base), None),
            ReadyMade::Docker if runtimes.allows_anywhere(RuntimeName::Vm) => {
                (Recipe::Docker, Some(RuntimeName::Vm))
            }
            ReadyMade::Docker => return Err(needs_vm("Docker")),
            ReadyMade::Interpreter => (Recipe::Interpreter, None),
        };
        let (capacity, mut size) = (&self.services.capacity, self.services.capacity.default_size());
        if which == ReadyMade::Interpreter {
            size = capacity.size(INTERPRETER_SIZE, size).unwrap_or(size);
        }
        let (builds, runtime) = (self.clone(), own_runtime.unwrap_or(runtimes.for_base()));
        to_completion(async move {
            let add = |template: &mut Template| {
                if template.exists() {
                    return Ok(None);
                }
                template.builds.clear();
                template.head.public = true;
                let build = template.add_build(vec![DEFAULT_TAG.into()], size)?;
                build.info.runtime = own_runtime;
                build.set_state(BuildState::Building);
                Ok(Some(build.clone()))
            };
            if let Some(build) =
                builds.services.catalog.change(Target::Named(ADMIN_TEAM, Some(name)), add).await?
            {
                tracing::info!(template = name, "building a template on first use");
                builds.run_build(ADMIN_TEAM, &build, recipe.into(), runtime);
            }
            Ok(())
        })
        .await
    }
}
