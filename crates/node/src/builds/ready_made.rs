//! The operator's public templates that a node builds by itself when one is first wanted.

use std::sync::Arc;

use ortet_image::{DOCKER_TEMPLATE, Recipe, Source};

use super::Builds;
use crate::catalog::{BASE, Reference, Target};
use crate::error::{Result, to_completion};
use crate::model::snapshot::needs_vm;
use crate::model::{DEFAULT_TAG, Template};
use crate::{ADMIN_TEAM, BuildState, RuntimeName};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReadyMade {
    Base,
    Docker,
}

impl ReadyMade {
    pub(super) fn named(reference: &str) -> Option<Self> {
        let name = Reference::parse(reference).name;
        [Self::Base, Self::Docker].into_iter().find(|it| it.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Base => BASE,
            Self::Docker => DOCKER_TEMPLATE,
        }
    }
}

impl Builds {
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
        };
        let (builds, runtime) = (self.clone(), own_runtime.unwrap_or(runtimes.for_base()));
        to_completion(async move {
            let add = |template: &mut Template| {
                if template.exists() {
                    return Ok(None);
                }
                template.builds.clear();
                template.head.public = true;
                let size = builds.services.capacity.default_size();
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
