//! Forks: one capture of a sandbox, and children that start from it.

use std::sync::Arc;
use std::time::Duration;

use super::Launcher;
use super::fresh::FreshSource;
use crate::RuntimeName;
use crate::builds::WHY_TRUST_MATTERS;
use crate::error::{Error, Result, to_completion};
use crate::events::{Event, EventKind};
use crate::meters::Operation;
use crate::model::{Child, Fork, MAX_FORKS, Provenance, SandboxInfo, Settings, family};
use crate::sandbox::NewSandboxes;

/// The least time that a child inherits: E2B's default for a fork.
const LEAST_TIME: Duration = Duration::from_secs(15);
/// The same if its parent is paused or is being graded, which may be because its time ran out.
const LEAST_TIME_AFTERWARDS: Duration = Duration::from_secs(300);

impl Launcher {
    /// Captures a sandbox once and starts children from that. The parent goes on as it was, and
    /// each child succeeds or fails by itself. They have the parent's settings, as `adjust` leaves them.
    pub async fn fork(
        self: &Arc<Self>,
        team: &str,
        id: &str,
        request: Fork,
        adjust: impl Fn(&mut Settings),
    ) -> Result<Vec<Result<Child>>> {
        let Fork { count, timeout, disk_only, fresh, runtime, idempotency_key } = request;
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!("count is {count}; it must be 1 to {MAX_FORKS}")));
        }
        self.storage_quota.check(team)?;
        let is_fresh = fresh.is_some();
        let launcher = self.clone();
        let needs_capture = move |parent: &SandboxInfo| {
            launcher.check_fork_runtime(parent, runtime, disk_only, is_fresh).map(|()| !is_fresh)
        };
        let how = (disk_only, Operation::Fork);
        let (parent, captured) = self.sandboxes.capture_if((team, id), how, needs_capture).await?;
        let history = ortet_history::Point { sandbox: id.into(), until: jiff::Timestamp::now() };
        let mut settings = parent.settings.clone();
        adjust(&mut settings);
        self.check_new(team, &settings)?;
        let least =
            if is_fresh || parent.paused.is_some() { LEAST_TIME_AFTERWARDS } else { LEAST_TIME };
        let timeout = timeout.unwrap_or_else(|| parent.time_left().max(least));
        let runtime = runtime.unwrap_or(parent.runtime);
        let (snapshot, start, how, filled) = match captured {
            Some(mut snapshot) => {
                snapshot.layout.runtime = runtime;
                (snapshot, parent.start.clone(), String::new(), None)
            }
            None => {
                let source = self.fresh_source(parent.clone(), fresh.unwrap_or_default(), runtime);
                let FreshSource { snapshot, start, detail, filled } = Box::pin(source).await?;
                if let Some(build) = &start.build
                    && let Some(inherited) = self.templates.source_settings(team, build).await?
                {
                    inherited.pass_env_to(&mut settings);
                }
                (snapshot, Some(start), format!(", {detail}"), filled)
            }
        };
        let provenance = Provenance {
            team: parent.team.clone(),
            template_id: parent.template_id.clone(),
            alias: parent.alias.clone(),
            parent: Some(parent.id.clone()),
            ancestors: family::below(&parent.ancestors, &parent.id),
            history: Some(history),
            start,
        };
        let launcher = self.clone();
        let new = NewSandboxes {
            provenance,
            from: Arc::new(snapshot),
            settings,
            timeout,
            idempotency_key,
        };
        // The event says what became of the fork, even if nobody waits for it.
        to_completion(async move {
            let from = new.from.clone();
            if let Some((launch, machine)) = filled {
                launcher.pool.hand_over(&from, launch, machine);
            }
            let children = launcher.launch_children(new, count).await;
            launcher.pool.take_back(&from).await;
            let started = children.iter().flatten().count();
            if started > 0 {
                let detail = format!("into {started}{how}");
                launcher.journal.note(&parent, Event::asked(EventKind::Forked, detail)).await;
            }
            let mut errors = children.iter().filter_map(|child| child.as_ref().err());
            if let Some(error) = errors.find(|error| error.cause().is_some()) {
                let error = match error {
                    // A fresh child runs the starting state's kernel, and not its parent's.
                    Error::GuestUnresponsive(why) if is_fresh => super::fresh::unknown_cause(why),
                    error => error.clone(),
                };
                launcher.journal.note_failure(&parent, "a fork", &error).await;
            }
            Ok(children)
        })
        .await
    }

    /// Refuses, ahead of any capture, children that could not start on the runtime `chosen`.
    fn check_fork_runtime(
        &self,
        parent: &SandboxInfo,
        chosen: Option<RuntimeName>,
        disk_only: bool,
        is_fresh: bool,
    ) -> Result<()> {
        let (id, own, runtime) = (&parent.id, parent.runtime, chosen.unwrap_or(parent.runtime));
        // In a cluster, children go to a node that allows their runtime.
        if self.cluster.get().is_none() {
            self.capacity.runtimes.check(&parent.team, runtime)?;
        }
        if is_fresh || runtime == own {
            return Ok(());
        }
        if runtime == RuntimeName::Process {
            return Err(Error::Invalid(format!(
                "{WHY_TRUST_MATTERS}, and sandbox {id:?} has run in a VM. Fork it on the vm \
                 runtime, or take its files into a fresh fork"
            )));
        }
        if !disk_only && parent.paused.is_none_or(|paused| !paused.disk_only) {
            return Err(Error::Invalid(format!(
                "only the {own} runtime can restore the memory of sandbox {id:?}; a fork with \
                 memory set to false (--disk-only) can start on the {runtime} runtime"
            )));
        }
        Ok(())
    }

    async fn launch_children(&self, new: NewSandboxes, count: u32) -> Vec<Result<Child>> {
        let new = Arc::new(new);
        let launched = self.sandboxes.launch_many(new.clone(), count).await;
        let mut children = launched.unwrap_or_else(|error| vec![Err(error); count as usize]);
        self.spread(&new, &mut children).await;
        if let Some(idempotency_key) = &new.idempotency_key
            && children.iter().flatten().any(|child| child.node != self.node_id)
        {
            let receipt = idempotency_key.receipt(&new.provenance.team, children.iter().flatten());
            if let Err(error) = self.journal.records.write(vec![receipt]).await {
                tracing::warn!(%error, "a fork's receipt lacks the children on other nodes");
            }
        }
        children
    }
}
