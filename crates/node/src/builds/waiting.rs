//! Builds that wait for their uploads and their plan. Creates wait for them, so one whose client
//! was refused or has gone must fail.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::Builds;
use crate::catalog::Target;
use crate::model::Template;
use crate::{BuildInfo, BuildState, Failure};

/// How long a client may be silent before it starts its build. It packs its files in this time.
const PATIENCE: Duration = Duration::from_secs(300);

/// Each waiting build's template, and when its client counts as gone.
#[derive(Default)]
pub(super) struct Waiting(Mutex<HashMap<Uuid, (String, Instant)>>);

impl Waiting {
    pub(super) fn forget(&self, id: Uuid) {
        self.0.lock().remove(&id);
    }

    fn deadline(&self, id: Uuid) -> Option<Instant> {
        self.0.lock().get(&id).map(|(_, deadline)| *deadline)
    }
}

impl Builds {
    /// Fails `build` if its client falls silent before starting it.
    pub(super) fn await_start(self: &Arc<Self>, team: &str, build: &BuildInfo) {
        let (id, template_id) = (build.id, build.template_id.clone());
        let entry = (template_id.clone(), Instant::now() + PATIENCE);
        self.waiting.0.lock().insert(id, entry);
        let (builds, team) = (self.clone(), team.to_owned());
        let watch = async move {
            let waiting = &builds.waiting;
            while let Some(deadline) = waiting.deadline(id) {
                if deadline <= Instant::now() {
                    builds
                        .refuse_build(&team, &template_id, id, "the build was never started")
                        .await;
                    waiting.forget(id);
                }
                sleep_until(deadline).await;
            }
        };
        tokio::spawn(self.services.lifetime.stopping.clone().run_until_cancelled_owned(watch));
    }

    /// Notes that a client is still at work on the uploads for one of a template's builds.
    pub fn keep_waiting(&self, template_id: &str) {
        for (template, deadline) in self.waiting.0.lock().values_mut() {
            if template == template_id {
                *deadline = Instant::now() + PATIENCE;
            }
        }
    }

    /// Fails a build of the team's, if it is still waiting.
    pub async fn refuse_build(&self, team: &str, template_id: &str, id: Uuid, why: &str) {
        let Ok(template) = self.services.catalog.with_builds(team, template_id) else { return };
        let fail = |template: &mut Template| {
            let build = template.build_mut(id)?;
            if build.info.state == BuildState::Waiting {
                build.fail(Failure { message: why.into(), step: None, platform_cause: None });
            }
            Ok(())
        };
        if self.services.catalog.change(Target::Id(&template.head.id), fail).await.is_ok() {
            self.waiting.forget(id);
        }
    }

    /// Fails the build that a refused upload was for. An upload names only its template, so where
    /// several builds wait, they are left to their deadlines.
    pub async fn refuse_upload(&self, team: &str, template_id: &str, why: &str) {
        let Ok(template) = self.services.catalog.with_builds(team, template_id) else { return };
        let mut waiting = template.builds.iter().filter(|b| b.info.state == BuildState::Waiting);
        if let (Some(only), None) = (waiting.next(), waiting.next()) {
            self.refuse_build(team, template_id, only.info.id, why).await;
        }
    }
}
