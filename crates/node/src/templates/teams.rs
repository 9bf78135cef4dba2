//! Which other teams may use a template.

use std::collections::BTreeSet;

use super::{Build, Head, Template};
use crate::error::{Error, Result};
use crate::{Node, TemplateInfo};

/// A change to who may start from a template, by its id or as `<team>/<name>`.
#[derive(Clone, Debug, Default)]
pub struct Share {
    /// Whether every team may.
    pub public: Option<bool>,
    /// The teams that may, in place of those that could.
    pub teams: Option<BTreeSet<String>>,
    /// Whether that holds even for a snapshot's RAM, which has the secrets of its sandbox.
    pub with_memory: bool,
}

impl Head {
    pub(super) fn is_open_to(&self, team: &str) -> bool {
        self.team == team || self.public || self.shared_with.contains(team)
    }
}

impl Node {
    /// Changes who may use one of the team's templates.
    pub async fn share(&self, team: &str, reference: &str, share: Share) -> Result<TemplateInfo> {
        let (template, _) = self.changeable(team, reference).await?;
        let Share { public, teams, with_memory } = share;
        let change = |template: &mut Template| {
            let has_secrets = |build: &Build| {
                build.has_env_vars_in_its_image()
                    || build.image.as_ref().is_some_and(|image| image.memory.is_some())
            };
            let head = &mut template.head;
            let opens = public == Some(true)
                || teams.as_ref().is_some_and(|teams| !teams.is_subset(&head.shared_with));
            if opens && !with_memory && template.builds.iter().any(has_secrets) {
                return Err(Error::Conflict(format!(
                    "{reference:?} holds a sandbox's memory or envVars, which other teams could \
                     read. Take a disk-only snapshot, or set shareMemory (--with-memory)"
                )));
            }
            head.public = public.unwrap_or(head.public);
            head.shared_with = teams.unwrap_or_else(|| head.shared_with.clone());
            Ok(self.catalog().describe(template))
        };
        self.amend(&template.head.id, change).await
    }
}
