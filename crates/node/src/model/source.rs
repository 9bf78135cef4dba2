//! The settings of the sandbox that a snapshot was taken of.
//!
//! They are kept beside the snapshot's image and not in it, so that no push, build or other team
//! gets the variables, which often hold secrets.

use std::collections::BTreeMap;

use ortet_net::{Downloads, Policy};

use super::Head;
use super::template::Build;
use super::volume::VolumeMount;
use crate::{Create, Settings};

#[derive(Clone, Default)]
pub(crate) struct SourceSettings {
    pub env: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    pub egress: Policy,
    pub volumes: Vec<VolumeMount>,
}

impl SourceSettings {
    pub(crate) fn of(settings: &Settings) -> Self {
        let Settings { env, metadata, egress, volumes, .. } = settings.clone();
        Self { env, metadata, egress, volumes }
    }

    /// As they go into or come out of a file. Its maker's header rules could send the importing
    /// team's secrets anywhere, and a SOCKS login is not for its reader. Nor are its volumes.
    pub(crate) fn for_a_file(self) -> Self {
        Self { egress: self.egress.destinations(), volumes: Vec::new(), ..self }
    }

    /// A template has no source, but its build may name a default for its sandboxes' downloads.
    pub(crate) fn with_downloads(downloads: Downloads) -> Self {
        Self { egress: Policy { downloads, ..Policy::default() }, ..Self::default() }
    }

    /// Adds the source's variables, under those that `settings` has.
    pub(crate) fn pass_env_to(&self, settings: &mut Settings) {
        settings.env = self.env.clone().into_iter().chain(settings.env.clone()).collect();
    }

    /// Also gives the source's volumes and egress settings that the request leaves out. Where the sandbox may
    /// connect is one setting, which any rule of the request's own replaces.
    pub(crate) fn pass_on_to(&self, request: &mut Create) {
        self.pass_env_to(&mut request.settings);
        if request.volumes.is_none() {
            request.settings.volumes.clone_from(&self.volumes);
        }
        let (own, mut given) = (request.settings.egress.clone(), request.egress.clone());
        if own.clone().destinations() == Policy::default() {
            (given.allow_out, given.deny_out) = (None, None);
        } else {
            (given.allow_out, given.deny_out) = (Some(own.allow_out), Some(own.deny_out));
            given.allow_internet = Some(own.allow_internet);
        }
        request.settings.egress = self.egress.clone().with(&given);
    }
}

impl Build {
    /// What `team` inherits from it.
    pub(crate) fn source_for(&self, team: &str, head: &Head) -> SourceSettings {
        let source = self.source.clone().unwrap_or_default();
        match head.team == team {
            true => source,
            false => {
                SourceSettings { egress: source.egress.destinations(), ..SourceSettings::default() }
            }
        }
    }

    /// For a snapshot that was not imported: the history that leads to it.
    pub(crate) fn history_point(&self) -> Option<ortet_history::Point> {
        let sandbox = self.info.sandbox_id.clone().filter(|id| id != super::IMPORTED)?;
        Some(ortet_history::Point { sandbox, until: self.info.created_at })
    }

    /// The first release stored a snapshot's `envVars` among its image's variables.
    pub(crate) fn has_env_vars_in_its_image(&self) -> bool {
        self.info.sandbox_id.is_some() && self.source.is_none()
    }
}

#[cfg(test)]
mod tests {
    use ortet_net::{Downloads, PolicyChange};

    use super::*;

    fn source() -> SourceSettings {
        let egress = Policy {
            deny_out: vec!["a.test".into()],
            header_rules: [("b.test".into(), BTreeMap::new())].into(),
            downloads: Downloads::Cache,
            ..Policy::default()
        };
        SourceSettings { egress, ..SourceSettings::default() }
    }

    fn inherited(source: &SourceSettings, egress: PolicyChange) -> Policy {
        let settings = Settings { egress: Policy::default().with(&egress), ..Settings::default() };
        let mut request = Create { settings, egress, ..Create::default() };
        source.pass_on_to(&mut request);
        request.settings.egress
    }

    #[test]
    fn a_create_inherits_each_setting_that_it_leaves_out() {
        let direct = PolicyChange { downloads: Some(Downloads::Direct), ..PolicyChange::default() };
        let expected = Policy { downloads: Downloads::Direct, ..source().egress };
        assert_eq!(inherited(&source(), direct), expected);
        let offline = PolicyChange { allow_internet: Some(false), ..PolicyChange::default() };
        let expected = Policy { allow_internet: false, deny_out: vec![], ..source().egress };
        assert_eq!(inherited(&source(), offline), expected);
    }

    #[test]
    fn a_file_brings_only_where_its_sandbox_could_connect() {
        let expected = Policy { deny_out: vec!["a.test".into()], ..Policy::default() };
        assert_eq!(inherited(&source().for_a_file(), PolicyChange::default()), expected);
    }
}
