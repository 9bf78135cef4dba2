//! Finds one snapshot, and changes its labels.

use std::collections::BTreeMap;

use super::Templates;
use crate::error::{Error, Result};
use crate::model::{Build, DEFAULT_TAG, LabelChange, Template};

fn snapshot_in<'a>(
    (template, tag): (&'a Template, Option<&str>),
    team: &str,
    reference: &str,
) -> Result<&'a Build> {
    let build = template.find(tag.unwrap_or(DEFAULT_TAG));
    let own = build.filter(|it| it.info.sandbox_id.is_some() && template.head.team == team);
    own.ok_or_else(|| no_snapshot(reference))
}

fn no_snapshot(reference: &str) -> Error {
    Error::NotFound(format!("snapshot {:?} was not found", crate::catalog::shortened(reference)))
}

/// A template that is another team's, or is missing, is no snapshot of this team's.
fn as_snapshot(reference: &str) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::NotFound(_) | Error::Forbidden(_) => no_snapshot(reference),
        other => other,
    }
}

impl Templates {
    /// One of the team's own snapshots.
    pub(crate) async fn snapshot_build(&self, team: &str, reference: &str) -> Result<Build> {
        let (template, tag) = self.found(team, reference).await.map_err(as_snapshot(reference))?;
        snapshot_in((&template, tag.as_deref()), team, reference).cloned()
    }

    /// Changes a snapshot's labels, durably, and gives them all.
    pub async fn label_snapshot(
        &self,
        team: &str,
        reference: &str,
        change: LabelChange,
    ) -> Result<BTreeMap<String, String>> {
        let (template, tag) =
            self.changeable(team, reference).await.map_err(as_snapshot(reference))?;
        let id = snapshot_in((&template, tag.as_deref()), team, reference)?.info.id;
        let label = |template: &mut Template| {
            // To give it settings would say that its image is free of its sandbox's variables.
            let source = template.build_mut(id)?.source.as_mut().ok_or_else(|| {
                Error::Conflict(format!(
                    "snapshot {reference:?} was stored without settings, so it cannot have labels; \
                     start a sandbox from it, and take a snapshot of that"
                ))
            })?;
            change.apply(&mut source.metadata).map(|()| source.metadata.clone())
        };
        self.amend(&template.head.id, label).await
    }
}
