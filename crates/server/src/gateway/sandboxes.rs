//! API requests that make a sandbox, or are about one.

use http::StatusCode;
use ortet_cluster::protocol::{Binding, Located, MakeHome, Place, Standing};
use ortet_node::Adoption;
use ortet_node::records::{AdoptionRecord, Record, Versioned};

use super::call::{Call, no_node};
use super::directory::{Remote, Whereabouts};
use super::{Result, Shared};
use crate::cluster::runtimes::check_some_node_allows;
use crate::cluster::{Answer, Failure, NODES_TRIED, path, template_key};
use crate::error::ApiError;
use crate::idempotency;

/// How long a repeated create is led to the node that has its answer.
const IDEMPOTENCY_HOURS: u8 = 1;

pub(super) fn no_sandbox(id: &str) -> ApiError {
    let advice = "if it ended in the last day, `ortet events` says why";
    ApiError::new(StatusCode::NOT_FOUND, format!("sandbox {id:?} was not found; {advice}"))
}

pub(super) fn node_is_away(id: &str, binding: &Binding) -> ApiError {
    ApiError::unavailable(format!("Sandbox {id:?} is on node {}, which is away", binding.node))
}

impl Shared {
    pub(super) async fn create(&self, call: &Call) -> Result<Answer> {
        let (team, reference) = (&call.caller.team, call.text(&["templateID", "image"]));
        let template = reference.as_ref().map(|reference| template_key(team, reference));
        let repeatable = idempotency::key(&call.head.headers)?;
        let name = repeatable.map(|key| format!("create {team} {}", hex::encode(key.0)));
        let mut place = Place { template, ..call.place() };
        // A node that takes no more work may still have the first answer.
        let mut chosen = match &name {
            Some(name) => self.home(vec![name.clone()]).await?,
            None => None,
        };
        let (mut last, mut at_home) = (Err(no_node()), false);
        for _ in 0..NODES_TRIED {
            let seat = match (&name, chosen.take()) {
                (Some(name), chosen) if at_home || chosen.is_none() => {
                    let (name, place, hours) = (name.clone(), place.clone(), IDEMPOTENCY_HOURS);
                    let node = chosen.map(|remote| remote.seat.node);
                    self.scheduler.call(MakeHome { name, place, node, hours }).await?
                }
                (_, Some(remote)) => Some(remote.seat),
                (_, None) => self.scheduler.call(place.clone()).await?,
            };
            let Some(remote) = seat.map(|seat| self.directory.remote(seat)) else {
                check_some_node_allows(&self.scheduler, &place).await?;
                break;
            };
            match self.on_node(&remote, call).await {
                // Only this node forbids the runtime, which is no answer for the cluster.
                Ok(answer) if answer.sends_elsewhere(&remote.seat, &mut place) => {
                    last = if answer.status == StatusCode::FORBIDDEN { last } else { Ok(answer) };
                }
                Ok(answer) if answer.status == StatusCode::NOT_FOUND && !at_home => {
                    // Only one node knows a build that is under way, or has failed.
                    let home = self.template_home(team, reference.as_deref().unwrap_or(""), None);
                    (chosen, at_home) = (home.await?.filter(|home| home.seat != remote.seat), true);
                    last = Ok(answer);
                    if chosen.is_none() {
                        break;
                    }
                }
                Ok(answer) => return Ok(answer),
                Err(unsent @ Failure::Unsent(..)) if !at_home => {
                    place.except.push(remote.seat.node);
                    last = last.or(Err(unsent.into()));
                }
                Err(failure) => return Err(failure.into()),
            }
        }
        last
    }

    /// Follows a sandbox from node to node, and finds it a new one if its own is away.
    pub(super) async fn on_sandbox(&self, call: &Call, id: &str) -> Result<Answer> {
        let mut last: Option<(Remote, Result<Answer, Failure>)> = None;
        for _ in 0..NODES_TRIED {
            let remote = match (self.locate(id, last.is_some()).await?, last.take()) {
                (Whereabouts::At(now), Some((then, outcome))) if now.seat == then.seat => {
                    let Err(unsent) = outcome else { return Ok(outcome?) };
                    match self.look_up(id, false).await? {
                        // Another request has found it a node since the first look.
                        Some(Located { seat: Some(seat), .. }) if seat != then.seat => {
                            self.directory.remote(seat)
                        }
                        // It is not known to be away yet, and a published pause need not wait.
                        Some(Located { binding, .. }) => self.rescue(call, id, &binding).await?,
                        None => return Err(unsent.into()),
                    }
                }
                (Whereabouts::At(remote), _) => remote,
                (Whereabouts::Stranded(binding), _) => self.rescue(call, id, &binding).await?,
                (Whereabouts::Unknown, Some((_, Ok(answer)))) => return Ok(answer),
                // The repository may have a pause that is older than the cluster's records.
                (Whereabouts::Unknown, _) => {
                    self.adopt(call, id, None).await?.ok_or_else(|| no_sandbox(id))?
                }
            };
            match self.on_node(&remote, call).await {
                Ok(answer) if answer.status != StatusCode::NOT_FOUND => return Ok(answer),
                Err(broken @ Failure::Broken(..)) => return Err(broken.into()),
                outcome => last = Some((remote, outcome)),
            }
        }
        // Each node has passed it on to the next.
        let full = "The cluster has reached its maximum number of concurrent sandboxes";
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, full))
    }

    async fn rescue(&self, call: &Call, id: &str, binding: &Binding) -> Result<Remote> {
        if binding.team != *call.caller.team {
            return Err(no_sandbox(id));
        }
        // Even one that was last known to run may have been paused and published since.
        self.adopt(call, id, Some(binding)).await?.ok_or_else(|| match binding.state {
            Standing::Lost(_) => {
                let message = format!("sandbox {id:?} was not found: it was lost with its node");
                ApiError::new(StatusCode::NOT_FOUND, message)
            }
            _ => node_is_away(id, binding),
        })
    }

    /// The node that has taken over a published pause, if there is one.
    async fn adopt(&self, call: &Call, id: &str, last: Option<&Binding>) -> Result<Option<Remote>> {
        let from = last.map(|binding| binding.node.clone());
        let class = last.and_then(|binding| binding.class.clone());
        let runtime = last.map(|binding| binding.runtime().to_owned());
        let (team, except) = (Some(call.caller.team.to_string()), from.iter().cloned().collect());
        let mut place = Place { template: None, class, team, runtime, except };
        let adoption =
            Adoption { id: id.into(), team: call.caller.team.to_string(), from, run_for: None };
        let request = Versioned(AdoptionRecord::of(&adoption));
        for _ in 0..NODES_TRIED {
            let Some(seat) = self.scheduler.call(place.clone()).await? else {
                check_some_node_allows(&self.scheduler, &place).await?;
                return Ok(None);
            };
            let remote = self.directory.remote(seat);
            match remote.attend(self.calls.ask(&remote.seat, path::ADOPT, &request)).await {
                Ok(answer) if answer.status.is_success() => {
                    // It names the node that has it, whose binding may not have reached etcd yet.
                    let keeper = answer.json::<String>();
                    let has_it = |remote: &Remote| keeper.as_ref() == Some(&remote.seat.node);
                    let nodes = if has_it(&remote) { vec![remote] } else { self.nodes().await? };
                    return nodes.into_iter().find(has_it).ok_or_else(no_node).map(Some);
                }
                Ok(answer) if answer.status == StatusCode::NOT_FOUND => {
                    // Another node may have taken and resumed it, and then bound it first.
                    let Whereabouts::At(now) = self.locate(id, true).await? else {
                        return Ok(None);
                    };
                    return Ok((adoption.from.as_ref() != Some(&now.seat.node)).then_some(now));
                }
                Ok(answer) if answer.sends_elsewhere(&remote.seat, &mut place) => {}
                Ok(answer) => return Err(ApiError::unavailable(answer.message())),
                Err(_) => place.except.push(remote.seat.node),
            }
        }
        Err(no_node())
    }
}
