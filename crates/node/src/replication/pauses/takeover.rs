//! Which of the pauses on offer this node takes over, and what it changes in them.

use std::sync::Arc;

use ortet_ownership::Goal;

use super::PauseServices;
use super::driver::{Arrival, Driver};
use crate::cluster::Adoption;
use crate::error::{Error, Result};
use crate::events::{Event, EventKind};
use crate::ownership::PausedSandbox;
use crate::records::{Offered, Record, SandboxRecord, StateRecord};
use crate::repository::LOOKUP_LIMIT;

/// Makes a sandbox this node's, if the repository has it paused for this team. Gives the node that
/// keeps it instead, if one does.
pub(super) async fn take_over(driver: &Driver, adoption: Adoption) -> Result<Option<String>> {
    let Adoption { id, team, mut from, run_for } = adoption;
    let services = &*driver.services;
    let cluster = services.cluster.get().filter(|_| run_for.is_none());
    loop {
        let mut owner_to_ask = None;
        let accept = |offered: Offered| {
            if offered.sandbox.info.team != team {
                return Ok(None);
            }
            let is_to_lose_it =
                offered.node == services.node_id || from.as_ref() == Some(&offered.node);
            if cluster.is_some() && !is_to_lose_it {
                owner_to_ask = Some(offered.node);
                return Ok(None);
            }
            arrival(services, offered).map(Some)
        };
        driver.pursue_with(&id, Goal::TakeOver, LOOKUP_LIMIT, accept).await?;
        let Some((cluster, owner)) = cluster.zip(owner_to_ask) else { return Ok(None) };
        // No lock is held now, since the owner may ask this node in turn.
        let request = Adoption { id: id.clone(), team: team.clone(), from: None, run_for: None };
        if let Some(keeper) = cluster.leave_with(&owner, request).await {
            return Ok(Some(keeper));
        }
        from = Some(owner);
    }
}

fn arrival(services: &PauseServices, Offered { node, sandbox, .. }: Offered) -> Result<Arrival> {
    let SandboxRecord { mut info, state } = sandbox;
    services.lifetime.check_running()?;
    services.runtimes.check(&info.team, info.runtime)?;
    let StateRecord::Paused(snapshot) = state else { return Err(Error::no_sandbox(&info.id)) };
    info.moves += 1;
    info.lift_default_expiry(services.default_retention);
    let pause = PausedSandbox {
        snapshot: Arc::new(snapshot.load(&services.layers)?),
        info: Arc::new(info.value().holding_start(&services.layers)),
    };
    let event = Event::asked(EventKind::Moved, format!("taken over from node {node}"));
    Ok(Arrival { pause, event })
}
