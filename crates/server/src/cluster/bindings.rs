//! Tells the cluster which sandboxes this node has.
//!
//! One task sends every change, so they arrive in order. Between changes it has the scheduler
//! compare a digest, which repairs whatever an outage or a lost reply has left wrong.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ortet_cluster::protocol::{Audit, Bind, Binding, Change, MAX_CHANGES, Refusal, Standing, VM};
use ortet_cluster::{CallError, Client, protocol};
use ortet_node::{Admitted, Error, Node, Quota, Result, Tenant};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(250);
const ADMIT_PATIENCE: Duration = Duration::from_secs(30);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Bindings {
    due: Mutex<Due>,
    wake: Notify,
}

#[derive(Default)]
struct Due {
    changed: HashSet<String>,
    /// Sandboxes that have been admitted and do not run yet.
    starting: HashMap<String, Tenant>,
    applicants: VecDeque<Applicant>,
    flushes: Vec<oneshot::Sender<()>>,
}

struct Applicant {
    tenant: Tenant,
    quota: Quota,
    reply: oneshot::Sender<Result<Admitted>>,
}

struct Starting(Arc<Bindings>, String);

impl Drop for Starting {
    fn drop(&mut self) {
        self.0.due.lock().starting.remove(&self.1);
        self.0.changed(&self.1);
    }
}

impl Bindings {
    pub fn changed(&self, id: &str) {
        self.due.lock().changed.insert(id.to_owned());
        self.wake.notify_one();
    }

    pub async fn admit(&self, tenant: Tenant, quota: Quota) -> Result<Admitted> {
        let (reply, verdict) = oneshot::channel();
        {
            let applicants = &mut self.due.lock().applicants;
            while applicants.pop_front_if(|first| first.reply.is_closed()).is_some() {}
            applicants.push_back(Applicant { tenant, quota, reply });
        }
        self.wake.notify_one();
        let verdict = timeout(ADMIT_PATIENCE, verdict).await.ok().and_then(Result::ok);
        verdict.unwrap_or_else(|| Err(Error::Unavailable("the node has no scheduler".into())))
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.due.lock().flushes.push(done);
        self.wake.notify_one();
        let _ = timeout(FLUSH_PATIENCE, flushed).await;
    }
}

/// The task that sends them.
pub(super) struct Clerk {
    node: Node,
    client: Client,
    bindings: Arc<Bindings>,
    /// What the cluster has, as far as this node knows.
    told: HashMap<String, Binding>,
    digest: u64,
}

impl Clerk {
    pub fn new(node: Node, client: Client, bindings: Arc<Bindings>) -> Self {
        bindings.due.lock().changed.extend(node.tenants());
        Self { node, client, bindings, told: HashMap::new(), digest: 0 }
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
            match self.send_some().await {
                Ok(true) => {}
                Ok(false) => drop(timeout_at(audit_at, self.bindings.wake.notified()).await),
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    fn binding(&self, tenant: Tenant) -> Binding {
        Binding {
            node: self.node.id().into(),
            team: tenant.team,
            state: if tenant.running { Standing::Running } else { Standing::Paused },
            vcpus: tenant.size.vcpus.into(),
            memory_mib: tenant.size.memory_mib.into(),
            class: tenant.class,
            runtime: Some(tenant.runtime.to_string()).filter(|runtime| runtime != VM),
            moves: tenant.moves,
        }
    }

    fn note_told(&mut self, id: &str, binding: Option<Binding>) {
        let before = self.told.remove(id);
        self.digest ^= before.iter().chain(&binding).fold(0, |all, it| all ^ it.digest(id));
        self.told.extend(binding.map(|binding| (id.to_owned(), binding)));
    }

    async fn audit(&mut self) -> Result<(), CallError> {
        let audit = Audit { node: self.node.id().into(), digest: self.digest };
        if let Some(theirs) = self.client.call(audit).await? {
            (self.told, self.digest) = (HashMap::new(), 0);
            theirs.into_iter().for_each(|(id, binding)| self.note_told(&id, Some(binding)));
            let all = self.told.keys().cloned().chain(self.node.tenants());
            let due = &mut *self.bindings.due.lock();
            due.changed.extend(all.chain(due.starting.keys().cloned()));
        }
        Ok(())
    }

    /// Takes one call's worth of what is due. Ends come first, as they make room in a quota.
    fn take_due(&self) -> (Vec<Change>, Vec<Applicant>, Vec<oneshot::Sender<()>>) {
        let due = &mut *self.bindings.due.lock();
        due.applicants.retain(|applicant| !applicant.reply.is_closed());
        let count = due.applicants.len().min(MAX_CHANGES / 2);
        let applicants: Vec<_> = due.applicants.drain(..count).collect();
        let applies = |id: &String| applicants.iter().any(|it| it.tenant.id == *id);
        let change = |id: String| {
            let tenant = due.starting.get(&id).cloned().or_else(|| self.node.tenant(&id));
            let binding = tenant.map(|tenant| self.binding(tenant));
            (binding.as_ref() != self.told.get(&id)).then_some(Change { id, binding, quota: None })
        };
        let changes = due.changed.extract_if(|id| !applies(id)).filter_map(change);
        let mut changes: Vec<_> = changes.take(MAX_CHANGES - count).collect();
        changes.extend(applicants.iter().map(|Applicant { tenant, quota, .. }| Change {
            id: tenant.id.clone(),
            binding: Some(self.binding(tenant.clone())),
            quota: quota.limits_running().then_some(protocol::Quota {
                sandboxes: quota.sandboxes,
                vcpus: quota.vcpus,
                memory_mib: quota.memory_mb,
            }),
        }));
        let flushes =
            if due.changed.is_empty() { std::mem::take(&mut due.flushes) } else { vec![] };
        (changes, applicants, flushes)
    }

    /// Gives whether there was anything to send.
    async fn send_some(&mut self) -> Result<bool, CallError> {
        // Dropping these wakes those who wait.
        let (changes, applicants, _flushes) = self.take_due();
        if changes.is_empty() {
            return Ok(false);
        }
        let bind = Bind { node: self.node.id().into(), changes: changes.clone() };
        let refusals: HashMap<_, _> = match self.client.call(bind).await {
            Ok(refusals) => refusals.into_iter().collect(),
            Err(error) => {
                let waiting = {
                    let mut due = self.bindings.due.lock();
                    due.changed.extend(changes.into_iter().map(|change| change.id));
                    due.flushes.clear();
                    std::mem::take(&mut due.applicants)
                };
                for applicant in applicants.into_iter().chain(waiting) {
                    let _ = applicant.reply.send(Err(super::unavailable(&error)));
                }
                return Err(error);
            }
        };
        for Change { id, binding, .. } in changes {
            let node = self.node.clone();
            match refusals.get(&id) {
                None => self.note_told(&id, binding),
                Some(Refusal::Moved) => {
                    drop(tokio::spawn(async move { node.check_still_own(&id).await }));
                }
                Some(Refusal::Lost) => drop(tokio::spawn(async move { node.end_lost(&id).await })),
                Some(Refusal::Quota(..)) => {}
            }
        }
        for Applicant { tenant, reply, .. } in applicants {
            let id = tenant.id.clone();
            let _ = reply.send(match refusals.get(&id) {
                None => {
                    self.bindings.due.lock().starting.insert(id.clone(), tenant);
                    Ok(Box::new(Starting(self.bindings.clone(), id)))
                }
                Some(Refusal::Quota(limit, what)) => {
                    Err(Error::at_quota(&tenant.team, what, *limit))
                }
                Some(Refusal::Moved | Refusal::Lost) => {
                    Err(Error::NotFound(format!("sandbox {id:?} was not found on this node")))
                }
            });
        }
        Ok(true)
    }
}
