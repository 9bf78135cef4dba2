//! Starts the sandboxes of one request, and makes them known all at once.
//!
//! A VM that is started and not yet recorded needs no note of intent: a server that finds one kills
//! it, and nobody was told of it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;

use super::actor::{Actor, State, from_now};
use super::{Descent, Repeat};
use crate::error::{Result, to_completion};
use crate::events::{Event, EventKind};
use crate::machine::Launch;
use crate::meters::Operation;
use crate::snapshot::Snapshot;
use crate::{Admitted, Child, Node, SandboxInfo, Settings, random};

/// What the sandboxes of one request have in common.
pub(super) struct Order {
    pub descent: Descent,
    pub from: Arc<Snapshot>,
    pub settings: Settings,
    pub timeout: Duration,
    pub repeat: Option<Repeat>,
}

/// A sandbox that runs, and that no record names yet.
struct Started {
    info: SandboxInfo,
    state: State,
    _admitted: Option<Admitted>,
}

impl Order {
    fn operation(&self) -> Operation {
        if self.descent.parent.is_some() { Operation::Fork } else { Operation::Create }
    }

    fn event(&self) -> Event {
        let Descent { parent, alias, template_id, .. } = &self.descent;
        let detail = match parent {
            Some(parent) => format!("as a fork of {parent}"),
            None => format!("from {}", alias.as_ref().unwrap_or(template_id)),
        };
        Event::asked(EventKind::Created, detail)
    }
}

impl Node {
    pub(super) async fn launch(&self, order: Order) -> Result<Arc<SandboxInfo>> {
        self.launch_many(Arc::new(order), 1).await?.remove(0).map(|child| child.info)
    }

    /// Each start succeeds or fails by itself. One transaction records all that succeeded.
    pub(super) async fn launch_many(
        &self,
        order: Arc<Order>,
        count: u32,
    ) -> Result<Vec<Result<Child>>> {
        let node = self.clone();
        to_completion(self.0.host.tasks.track_future(async move {
            let start = |_| to_completion(Box::pin(node.clone().start_new(order.clone())));
            let mut started = join_all((0..count).map(start)).await;
            let mut stopwatch = node.0.host.meters.stopwatch(order.operation());

            let (mut changes, mut children) = (Vec::new(), Vec::new());
            for outcome in &mut started {
                let child = |Started { info, state, .. }: &mut Started| {
                    (info.started_at, info.end_at) = (Timestamp::now(), from_now(order.timeout));
                    changes.extend(node.changes(info, state, Some(order.event())));
                    Child { info: Arc::new(info.clone()), node: node.0.id.clone() }
                };
                children.push(outcome.as_mut().map(child).map_err(|error| error.clone()));
            }
            if changes.is_empty() {
                return Ok(children);
            }
            if let Some(repeat) = &order.repeat {
                changes.push(repeat.receipt(&order.descent.team, children.iter().flatten()));
            }
            node.0.db.write(changes).await?;
            stopwatch.lap("record");
            for Started { info, state, _admitted } in started.into_iter().flatten() {
                Actor::spawn(&node, Arc::new(info), state, false);
            }
            Ok(children)
        }))
        .await
    }

    async fn start_new(self, order: Arc<Order>) -> Result<Started> {
        let (descent, settings, from) = (order.descent.clone(), &order.settings, &order.from);
        self.runtime_rules().check(&descent.team, from.layout.runtime)?;
        let private = settings.ingress.allow_public_traffic == Some(false);
        let mut info = SandboxInfo {
            id: format!("i{}", random::id()),
            team: descent.team,
            template_id: descent.template_id,
            alias: descent.alias,
            parent: descent.parent,
            ancestors: descent.ancestors,
            size: from.layout.size,
            disk_mib: from.disk_mib(),
            runtime: from.layout.runtime,
            started_at: Timestamp::now(),
            end_at: Timestamp::now(),
            access_token: (!settings.no_access_token).then(random::token),
            traffic_token: private.then(random::token),
            pauses_at_deadline: settings.auto_pause.unwrap_or(self.0.host.config.auto_pause),
            settings: settings.clone(),
            paused: None,
            frozen: false,
            moves: 0,
            start: descent.start,
        };
        let lease = self.lease(&info)?;
        let pooled = self.take_pooled(&mut info, from);
        let (admitted, pooled) = match (self.admit(&info).await, pooled) {
            (Err(error), Some(machine)) => {
                self.return_pooled(&info, from, machine).await;
                return Err(error);
            }
            (admitted, pooled) => (admitted?, pooled),
        };
        let launch = Launch::sandbox(&info, order.operation());
        let machine = self.start_pooled_or_new(pooled, from, &launch).await?;
        Ok(Started { info, state: State::Running(Box::new(machine), lease), _admitted: admitted })
    }
}
