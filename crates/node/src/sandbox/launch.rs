//! Starts the sandboxes of one request, and makes them known all at once.
//!
//! A VM that is started and not yet recorded needs no note of intent: a server that finds one kills
//! it, and nobody was told of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use jiff::Timestamp;

use super::Sandboxes;
use super::actor::{Actor, State, from_now};
use crate::activity::Activity;
use crate::error::{Error, Result, to_completion};
use crate::events::{Event, EventKind};
use crate::machine::Launch;
use crate::meters::Operation;
use crate::model::snapshot::{Mount, Snapshot};
use crate::model::{DatasetVersion, IdempotencyKey, Provenance, StartingState};
use crate::{Admitted, Child, SandboxInfo, Settings, random};

/// What the sandboxes of one request have in common.
pub(crate) struct NewSandboxes {
    pub provenance: Provenance,
    pub from: Arc<Snapshot>,
    pub settings: Settings,
    pub timeout: Duration,
    pub idempotency_key: Option<IdempotencyKey>,
}

/// A sandbox that runs, and that no record names yet.
struct Started {
    info: SandboxInfo,
    state: State,
    _admitted: Option<Admitted>,
}

impl NewSandboxes {
    fn operation(&self) -> Operation {
        if self.provenance.parent.is_some() { Operation::Fork } else { Operation::Create }
    }

    fn event(&self) -> Event {
        let Provenance { parent, alias, template_id, .. } = &self.provenance;
        let dataset = |mount: &Mount| {
            let DatasetVersion { name, version, .. } = mount.dataset.as_ref()?;
            Some(format!(", with the dataset {name}:{version} at {:?}", mount.path))
        };
        let datasets: String = self.from.layout.mounts.iter().filter_map(dataset).collect();
        let detail = match parent {
            Some(parent) => format!("as a fork of {parent}"),
            None => format!("from {}{datasets}", alias.as_ref().unwrap_or(template_id)),
        };
        Event::asked(EventKind::Created, detail)
    }

    fn count_failure(&self, activity: &Activity, error: &Error) {
        let Provenance { team, parent, .. } = &self.provenance;
        activity.count_refusal(team, error);
        // A fork's failure becomes an event of its parent, and is counted then.
        if let (None, Some((kind, blame))) = (parent, error.cause()) {
            let event = Event::now(kind, blame, format!("a create failed: {error}"));
            activity.count_event(team, None, &event);
        }
    }
}

impl Sandboxes {
    pub(crate) async fn launch(self: &Arc<Self>, new: NewSandboxes) -> Result<Arc<SandboxInfo>> {
        self.launch_many(Arc::new(new), 1).await?.remove(0).map(|child| child.info)
    }

    /// Each start succeeds or fails by itself. One transaction records all that succeeded.
    pub(crate) async fn launch_many(
        self: &Arc<Self>,
        new: Arc<NewSandboxes>,
        count: u32,
    ) -> Result<Vec<Result<Child>>> {
        let (sandboxes, services) = (self.clone(), self.services.clone());
        to_completion(self.services.lifetime.tasks.track_future(async move {
            let start = |_| to_completion(Box::pin(sandboxes.clone().start_new(new.clone())));
            let (began, activity) = (Instant::now(), &services.meters.activity);
            let mut started = join_all((0..count).map(start)).await;
            for error in started.iter().filter_map(|outcome| outcome.as_ref().err()) {
                new.count_failure(activity, error);
            }
            let mut stopwatch = services.meters.stopwatch(new.operation());

            let (mut changes, mut children) = (Vec::new(), Vec::new());
            for outcome in &mut started {
                let child = |Started { info, state, .. }: &mut Started| {
                    (info.started_at, info.end_at) = (Timestamp::now(), from_now(new.timeout));
                    changes.extend(services.journal.changes(
                        info,
                        state.record(),
                        Some(new.event()),
                    ));
                    Child { info: Arc::new(info.clone()), node: services.node_id.clone() }
                };
                children.push(outcome.as_mut().map(child).map_err(|error| error.clone()));
            }
            if changes.is_empty() {
                return Ok(children);
            }
            if let Some(idempotency_key) = &new.idempotency_key {
                changes
                    .push(idempotency_key.receipt(&new.provenance.team, children.iter().flatten()));
            }
            services.journal.records.write(changes).await?;
            stopwatch.lap("record");
            for Started { info, state, _admitted } in started.into_iter().flatten() {
                services.history.begin(&info, new.provenance.history.clone());
                activity.count_start(&info.team, began.elapsed());
                Actor::spawn(&services, Arc::new(info), state, false);
            }
            Ok(children)
        }))
        .await
    }

    async fn start_new(self: Arc<Self>, new: Arc<NewSandboxes>) -> Result<Started> {
        let (provenance, settings, from) = (new.provenance.clone(), &new.settings, &new.from);
        self.services.capacity.runtimes.check(&provenance.team, from.layout.runtime)?;
        let private = settings.ingress.allow_public_traffic == Some(false);
        let fork_point = provenance.parent.as_ref().map(|id| StartingState::of_fork(id, from));
        let mut info = SandboxInfo {
            id: format!("i{}", random::id()),
            team: provenance.team,
            template_id: provenance.template_id,
            alias: provenance.alias,
            parent: provenance.parent,
            ancestors: provenance.ancestors,
            size: from.layout.size,
            disk_mib: from.disk_mib(),
            runtime: from.layout.runtime,
            started_at: Timestamp::now(),
            end_at: Timestamp::now(),
            access_token: (!settings.no_access_token).then(random::token),
            traffic_token: private.then(random::token),
            pauses_at_deadline: settings.auto_pause.unwrap_or(self.services.config.auto_pause),
            settings: settings.clone(),
            paused: None,
            frozen: false,
            moves: 0,
            start: provenance.start,
            fork_point,
        };
        let lease = self.services.capacity.lease(&info.team, info.size)?;
        let mut launch = Launch::sandbox(&info, new.operation());
        let pooled = self.pool.take(&mut launch, from);
        info.id.clone_from(&launch.id);
        let (admitted, pooled) = match (self.services.summaries.admit(&info).await, pooled) {
            (Err(error), Some(machine)) => {
                self.pool.put_back(&launch, from, machine).await;
                return Err(error);
            }
            (admitted, pooled) => (admitted?, pooled),
        };

        let machine = self.pool.start(pooled, from, &launch).await?;
        self.services.meters.dataset_mounts.inc_by(from.datasets().count() as u64);
        Ok(Started { info, state: State::Running(Box::new(machine), lease), _admitted: admitted })
    }
}
