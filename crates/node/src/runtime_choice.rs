//! The runtimes that a sandbox can be on, and which of them each team may choose.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::RuntimeName;
use crate::error::{Error, Result};

/// Which runtimes the operator allows.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeConfig {
    /// The runtime for a sandbox or build if neither its request nor its template chooses one.
    pub default: RuntimeName,
    /// The runtimes that teams may use. A request for another runtime gets a 403.
    pub allowed: Vec<RuntimeName>,
    /// The runtimes for the team `NAME`.
    pub teams: BTreeMap<String, TeamRuntimes>,
}

/// One team's runtimes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TeamRuntimes {
    /// The runtimes that this team may use, in place of `runtime.allowed`.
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

    /// What `base` is made on. It belongs to no user, and serves both runtimes.
    pub(crate) fn for_base(&self) -> RuntimeName {
        let held = [self.default, RuntimeName::Vm].into_iter().find(|it| self.allows_anywhere(*it));
        held.unwrap_or(RuntimeName::Process)
    }

    /// Refuses a runtime that `team` may not use, and names the setting that would allow it.
    pub(crate) fn check(&self, team: &str, runtime: RuntimeName) -> Result<()> {
        if self.allows(team, runtime) {
            return Ok(());
        }
        let keys = match self.teams.contains_key(team) {
            true => format!("runtime.teams.{team}.allowed"),
            false => format!("runtime.allowed, or to runtime.teams.{team}.allowed,"),
        };
        let message = format!(
            "team {team:?} may not use the {runtime} runtime; the operator must add \"{runtime}\" \
             to {keys} in the node's config"
        );
        Err(Error::NotAllowed { message, runtime })
    }

    /// The runtime that was `chosen`, or else the default, if `team` may use it.
    pub(crate) fn choose(&self, team: &str, chosen: Option<RuntimeName>) -> Result<RuntimeName> {
        let runtime = chosen.unwrap_or(self.default);
        self.check(team, runtime).map(|()| runtime)
    }

    /// Refuses a default that the node does not allow. Only a member of a cluster can have one,
    /// since it leaves such requests to other nodes.
    pub fn check_default_is_allowed(&self) -> Result<()> {
        let default = self.default;
        if !self.allowed.contains(&default) {
            return Err(Error::Invalid(format!(
                "runtime.default is \"{default}\", which is not in runtime.allowed; add it there, \
                 or choose another default"
            )));
        }
        Ok(())
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.allowed.is_empty() && self.teams.is_empty() {
            return Err(Error::Invalid("runtime.allowed is empty, so nothing could run".into()));
        }
        match self.teams.iter().find(|(_, team)| team.allowed.is_empty()) {
            Some((team, _)) => Err(Error::Invalid(format!(
                "runtime.teams.{team}.allowed is empty; list \"vm\", \"process\" or both"
            ))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RuntimeName::{Process, Vm};
    use super::*;

    #[test]
    fn a_teams_own_list_replaces_the_nodes_and_a_refusal_names_the_list_to_change() {
        let own = TeamRuntimes { allowed: vec![Process] };
        let config = RuntimeConfig { teams: [("rl".into(), own)].into(), ..Default::default() };
        assert!(
            config.allows_anywhere(Process) && !RuntimeConfig::default().allows_anywhere(Process)
        );
        assert!(config.check("rl", Process).is_ok() && config.check("web", Vm).is_ok());
        let refusal = |team, runtime| config.check(team, runtime).unwrap_err().to_string();
        assert!(refusal("rl", Vm).contains(r#"add "vm" to runtime.teams.rl.allowed in"#));
        assert!(refusal("web", Process).contains(r#"add "process" to runtime.allowed, or"#));
    }
}
