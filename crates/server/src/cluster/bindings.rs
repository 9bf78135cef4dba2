//! Tells the cluster which sandboxes this node has.
//!
//! One task sends every change, so they arrive in order. Between changes it has the scheduler
//! compare a digest, which repairs whatever an outage or a lost reply has left wrong.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ortet_cluster::protocol::{
    Audit, Bind, Binding, BindingState, Change, MAX_CHANGES, Refusal, VM,
};
use ortet_cluster::{CallError, Client, protocol};
use ortet_node::{Admitted, Error, Node, Quota, Result, SandboxSummary, Sandboxes, Summaries};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(250);
const ADMIT_TIMEOUT: Duration = Duration::from_secs(30);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The queue of changes that the [`BindingSender`] has yet to send.
#[derive(Default)]
pub(super) struct Bindings {
    pending: Mutex<Pending>,
    wake: Notify,
}

#[derive(Default)]
struct Pending {
    changed: HashSet<String>,
    /// Sandboxes that have been admitted and do not run yet.
    starting: HashMap<String, SandboxSummary>,
    admissions: VecDeque<AdmissionRequest>,
    flushes: Vec<oneshot::Sender<()>>,
}

/// A sandbox that is about to run, and waits to be counted against its team's quota.
struct AdmissionRequest {
    summary: SandboxSummary,
    quota: Quota,
    reply: oneshot::Sender<Result<Admitted>>,
}

/// Keeps a sandbox in [`Pending::starting`] until it is dropped.
struct StartingGuard(Arc<Bindings>, String);

impl Drop for StartingGuard {
    fn drop(&mut self) {
        self.0.pending.lock().starting.remove(&self.1);
        self.0.changed(&self.1);
    }
}

impl Bindings {
    pub fn changed(&self, id: &str) {
        self.pending.lock().changed.insert(id.to_owned());
        self.wake.notify_one();
    }

    pub async fn admit(&self, summary: SandboxSummary, quota: Quota) -> Result<Admitted> {
        let (reply, verdict) = oneshot::channel();
        {
            let admissions = &mut self.pending.lock().admissions;
            while admissions.pop_front_if(|first| first.reply.is_closed()).is_some() {}
            admissions.push_back(AdmissionRequest { summary, quota, reply });
        }
        self.wake.notify_one();
        let verdict = timeout(ADMIT_TIMEOUT, verdict).await.ok().and_then(Result::ok);
        verdict.unwrap_or_else(|| Err(Error::Unavailable("the node has no scheduler".into())))
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.pending.lock().flushes.push(done);
        self.wake.notify_one();
        let _ = timeout(FLUSH_TIMEOUT, flushed).await;
    }
}

/// The task that sends the pending changes to the scheduler.
pub(super) struct BindingSender {
    node_id: String,
    summaries: Summaries,
    sandboxes: Arc<Sandboxes>,
    client: Client,
    bindings: Arc<Bindings>,
    /// What the cluster has, as far as this node knows.
    sent: HashMap<String, Binding>,
    digest: u64,
}

impl BindingSender {
    pub fn new(node: &Node, client: Client, bindings: Arc<Bindings>) -> Self {
        bindings.pending.lock().changed.extend(node.summaries.ids());
        Self {
            node_id: node.id.clone(),
            summaries: node.summaries.clone(),
            sandboxes: node.sandboxes.clone(),
            client,
            bindings,
            sent: HashMap::new(),
            digest: 0,
        }
    }

    /// Never returns. It is silent unless the cluster has `accepted` this node.
    pub async fn run(mut self, mut accepted: watch::Receiver<bool>) {
        let mut audit_at = Instant::now();
        while accepted.wait_for(|accepted| *accepted).await.is_ok() {
            if audit_at <= Instant::now() {
                // The heartbeat reports an outage, and the next audit makes up for this one.
                let _ = self.audit().await;
                audit_at = Instant::now() + AUDIT_INTERVAL;
            }
            match self.send_batch().await {
                Ok(true) => {}
                Ok(false) => drop(timeout_at(audit_at, self.bindings.wake.notified()).await),
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    fn binding(&self, summary: SandboxSummary) -> Binding {
        Binding {
            node: self.node_id.clone(),
            team: summary.team,
            state: if summary.running { BindingState::Running } else { BindingState::Paused },
            vcpus: summary.size.vcpus.into(),
            memory_mib: summary.size.memory_mib.into(),
            class: summary.class,
            runtime: Some(summary.runtime.to_string()).filter(|runtime| runtime != VM),
            moves: summary.moves,
        }
    }

    fn record_sent(&mut self, id: &str, binding: Option<Binding>) {
        let before = self.sent.remove(id);
        self.digest ^= before.iter().chain(&binding).fold(0, |all, it| all ^ it.digest(id));
        self.sent.extend(binding.map(|binding| (id.to_owned(), binding)));
    }

    async fn audit(&mut self) -> Result<(), CallError> {
        let audit = Audit { node: self.node_id.clone(), digest: self.digest };
        if let Some(theirs) = self.client.call(audit).await? {
            (self.sent, self.digest) = (HashMap::new(), 0);
            theirs.into_iter().for_each(|(id, binding)| self.record_sent(&id, Some(binding)));
            let all = self.sent.keys().cloned().chain(self.summaries.ids());
            let pending = &mut *self.bindings.pending.lock();
            pending.changed.extend(all.chain(pending.starting.keys().cloned()));
        }
        Ok(())
    }

    /// Takes one call's worth of what is pending. Sandboxes that have ended come first, as they make room in a quota.
    fn take_pending(&self) -> (Vec<Change>, Vec<AdmissionRequest>, Vec<oneshot::Sender<()>>) {
        let pending = &mut *self.bindings.pending.lock();
        pending.admissions.retain(|admission| !admission.reply.is_closed());
        let count = pending.admissions.len().min(MAX_CHANGES / 2);
        let admissions: Vec<_> = pending.admissions.drain(..count).collect();
        let is_being_admitted = |id: &String| admissions.iter().any(|it| it.summary.id == *id);
        let change = |id: String| {
            let summary = pending.starting.get(&id).cloned().or_else(|| self.summaries.get(&id));
            let binding = summary.map(|summary| self.binding(summary));
            (binding.as_ref() != self.sent.get(&id)).then_some(Change { id, binding, quota: None })
        };
        let changes = pending.changed.extract_if(|id| !is_being_admitted(id)).filter_map(change);
        let mut changes: Vec<_> = changes.take(MAX_CHANGES - count).collect();
        changes.extend(admissions.iter().map(|AdmissionRequest { summary, quota, .. }| Change {
            id: summary.id.clone(),
            binding: Some(self.binding(summary.clone())),
            quota: quota.limits_running().then_some(protocol::Quota {
                sandboxes: quota.sandboxes,
                vcpus: quota.vcpus,
                memory_mib: quota.memory_mb,
            }),
        }));
        let flushes =
            if pending.changed.is_empty() { std::mem::take(&mut pending.flushes) } else { vec![] };
        (changes, admissions, flushes)
    }

    /// Gives whether there was anything to send.
    async fn send_batch(&mut self) -> Result<bool, CallError> {
        // Dropping these wakes those who wait.
        let (changes, admissions, _flushes) = self.take_pending();
        if changes.is_empty() {
            return Ok(false);
        }
        let bind = Bind { node: self.node_id.clone(), changes: changes.clone() };
        let refusals: HashMap<_, _> = match self.client.call(bind).await {
            Ok(refusals) => refusals.into_iter().collect(),
            Err(error) => {
                let waiting = {
                    let mut pending = self.bindings.pending.lock();
                    pending.changed.extend(changes.into_iter().map(|change| change.id));
                    pending.flushes.clear();
                    std::mem::take(&mut pending.admissions)
                };
                for admission in admissions.into_iter().chain(waiting) {
                    let _ = admission.reply.send(Err(super::unavailable(&error)));
                }
                return Err(error);
            }
        };
        for Change { id, binding, .. } in changes {
            let sandboxes = self.sandboxes.clone();
            match refusals.get(&id) {
                None => self.record_sent(&id, binding),
                Some(Refusal::Moved) => {
                    drop(tokio::spawn(async move { sandboxes.check_still_own(&id).await }));
                }
                Some(Refusal::Lost) => {
                    drop(tokio::spawn(async move { sandboxes.end_lost(&id).await }))
                }
                Some(Refusal::Quota { .. }) => {}
            }
        }
        for AdmissionRequest { summary, reply, .. } in admissions {
            let id = summary.id.clone();
            let _ = reply.send(match refusals.get(&id) {
                None => {
                    self.bindings.pending.lock().starting.insert(id.clone(), summary);
                    Ok(Box::new(StartingGuard(self.bindings.clone(), id)))
                }
                Some(Refusal::Quota { limit, resource }) => {
                    Err(Error::at_quota(&summary.team, resource.unit(), *limit))
                }
                Some(Refusal::Moved | Refusal::Lost) => {
                    Err(Error::NotFound(format!("sandbox {id:?} was not found on this node")))
                }
            });
        }
        Ok(true)
    }
}
