//! Which other teams may use a template.

use std::collections::BTreeSet;

use super::Templates;
use crate::TemplateInfo;
use crate::error::{Error, Result};
use crate::model::{Build, IMPORTED, Template};

/// A change to who may start from a template, by its id or as `<team>/<name>`.
#[derive(Clone, Debug, Default)]
pub struct Share {
    /// Whether every team may.
    pub public: Option<bool>,
    /// The teams that may, in place of those that could.
    pub teams: Option<BTreeSet<String>>,
    /// Whether that holds even for a snapshot's RAM and deleted files, which have its sandbox's secrets.
    pub with_memory: bool,
}

impl Build {
    /// Whether it holds more of a sandbox than its files. A disk that was imported alone does not.
    fn has_traces(&self) -> bool {
        let has_memory = self.image.as_ref().is_some_and(|image| image.memory.is_some());
        self.info.sandbox_id.as_ref().is_some_and(|id| has_memory || id != IMPORTED)
    }
}

impl Templates {
    /// Changes who may use one of the team's templates.
    pub async fn share(&self, team: &str, reference: &str, share: Share) -> Result<TemplateInfo> {
        let (template, tag) = self.changeable(team, reference).await?;
        if template.head.dataset_name().is_some() {
            return Err(Error::Invalid("a dataset cannot be shared with other teams".into()));
        }
        let Share { public, teams, with_memory } = share;
        let change = |template: &mut Template| {
            let head = &mut template.head;
            let opens = public == Some(true)
                || teams.as_ref().is_some_and(|teams| !teams.is_subset(&head.shared_with));
            if opens && tag.is_some() && template.builds.len() > 1 {
                return Err(Error::Conflict(format!(
                    "{reference:?} is one of {} builds or snapshots under its name, which are shared \
                     together. Give the name alone to share them all",
                    template.builds.len()
                )));
            }
            if opens && !with_memory && template.builds.iter().any(Build::has_traces) {
                return Err(Error::Conflict(format!(
                    "{reference:?} holds a sandbox's memory or deleted files, which other teams \
                     could read. To share its files alone, export it with --disk-only, import that, \
                     and share the copy. To share all, set shareMemory (--with-memory)"
                )));
            }
            head.public = public.unwrap_or(head.public);
            head.shared_with = teams.unwrap_or_else(|| head.shared_with.clone());
            Ok(self.catalog.describe(template))
        };
        self.amend(&template.head.id, change).await
    }
}
