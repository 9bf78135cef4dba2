//! Runtimes as the scheduler knows them: which a node allows, and which a sandbox needs.

use ortet_cluster::Client;
use ortet_cluster::protocol::{IsAllowed, Place, Runtimes};
use ortet_node::{Error, Needs, Result, RuntimeConfig, RuntimeName};

/// What a node with this config tells the scheduler.
pub(super) fn advertised(config: &RuntimeConfig) -> Runtimes {
    let names = |list: &[RuntimeName]| list.iter().map(ToString::to_string).collect();
    let teams = config.teams.iter().map(|(team, own)| (team.clone(), names(&own.allowed)));
    Runtimes {
        default: config.default.to_string(),
        allowed: names(&config.allowed),
        teams: teams.collect(),
    }
}

pub(super) fn place(Needs { team, runtime, class }: Needs) -> Place {
    Place { team: Some(team), runtime: Some(runtime.to_string()), class, ..Place::default() }
}

/// For a request that has found no node: refuses it for good if no node allows its runtime.
pub(crate) async fn check_some_node_allows(scheduler: &Client, place: &Place) -> Result<()> {
    let (Some(team), Some(runtime)) = (&place.team, &place.runtime) else { return Ok(()) };
    match scheduler.call(IsAllowed { team: team.clone(), runtime: runtime.clone() }).await {
        Ok(false) => Err(Error::Forbidden(format!(
            "no node of the cluster lets team {team:?} use the {runtime} runtime; the operator must \
             add \"{runtime}\" to runtime.allowed, or to runtime.teams.{team}.allowed, in a node's \
             config"
        ))),
        Ok(true) | Err(_) => Ok(()),
    }
}
