//! The runtimes that a sandbox can be on, and which of them each team may choose.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// What keeps a sandbox apart from its host.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RuntimeName {
    /// A microVM, with a kernel of its own.
    #[default]
    Vm,
    /// Namespaces on the host's kernel.
    Process,
}

/// Which runtimes the operator allows.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeConfig {
    /// The runtime of a sandbox or a build if neither its request nor its template names one.
    pub default: RuntimeName,
    /// What a team without an entry in `teams` may use.
    pub allowed: Vec<RuntimeName>,
    /// By team name.
    pub teams: BTreeMap<String, TeamRuntimes>,
}

/// One team's runtimes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TeamRuntimes {
    /// Replaces [`RuntimeConfig::allowed`] for this team.
    pub allowed: Vec<RuntimeName>,
}

impl Default for RuntimeConfig {
    fn default() -> Self {
        Self { default: RuntimeName::Vm, allowed: vec![RuntimeName::Vm], teams: BTreeMap::new() }
    }
}

impl RuntimeConfig {
    /// Whether any team may use `runtime`, so that the node must hold it.
    pub fn allows_anywhere(&self, runtime: RuntimeName) -> bool {
        let teams = self.teams.values().flat_map(|team| &team.allowed);
        self.allowed.iter().chain(teams).any(|allowed| *allowed == runtime)
    }

    /// Whether `team` may use `runtime`.
    pub fn allows(&self, team: &str, runtime: RuntimeName) -> bool {
        self.teams.get(team).map_or(&self.allowed, |own| &own.allowed).contains(&runtime)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let default = self.default;
        if !self.allowed.contains(&default) {
            return Err(Error::Invalid(format!(
                "runtime.default is \"{default}\", which is not in runtime.allowed; add it there, \
                 or choose another default"
            )));
        }
        match self.teams.iter().find(|(_, team)| team.allowed.is_empty()) {
            Some((team, _)) => Err(Error::Invalid(format!(
                "runtime.teams.{team}.allowed is empty; list \"vm\", \"process\" or both"
            ))),
            None => Ok(()),
        }
    }
}
