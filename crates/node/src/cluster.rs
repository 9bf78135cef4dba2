//! What a node needs from the cluster that it is in, and what it tells it.
//!
//! The cluster decides nothing about who may run a sandbox. That is settled by the sandbox's record
//! in the repository: see `sandbox::shared`.

use std::sync::Arc;
use std::time::Duration;

use crate::admission::{host_cpus, runnable_threads};
use crate::db::Kind;
use crate::records::SandboxRecord;
use crate::snapshot::{Snapshot, boot_class};
use crate::{Child, HostMemory, Node, Quota, Result, RuntimeName, SandboxInfo, Size};

/// Keeps a starting sandbox counted, until it is one of the node's or has failed.
pub type Admitted = Box<dyn Send + Sync>;

/// The rest of a cluster, as one node sees it.
#[async_trait::async_trait]
pub trait Cluster: Send + Sync {
    /// Makes a sandbox that is about to run findable, unless its team would pass `quota`.
    async fn admit(&self, tenant: Tenant, quota: Quota) -> Result<Admitted>;

    /// Says that [`Node::tenant`] may give something else for this id.
    fn changed(&self, id: &str);

    /// Waits a little for the cluster to have heard of all changes so far.
    async fn flush(&self);

    /// A number that changes with the cluster's templates, if it can be had. With `changed`, this
    /// node has just published such a change.
    async fn catalog(&self, changed: bool) -> Option<u64>;

    /// Has the node that builds a template [`Node::await_published`]. False if no other node does.
    async fn await_build(&self, team: &str, reference: &str) -> Result<bool>;

    /// Has another node [`Node::adopt`] a sandbox.
    async fn hand_over(&self, sandbox: Adoption, needs: Needs) -> Result<()>;

    /// Has `node` [`Node::adopt`] a sandbox that the repository says is its own. Gives the node
    /// that then has it, or nothing if `node` is away or does not want it.
    async fn leave_with(&self, node: &str, sandbox: Adoption) -> Option<String>;

    /// Has another node [`Node::grow`] one child of a fork.
    async fn spread(&self, seed: &str, needs: Needs) -> Result<Child>;
}

/// What a node must have in order to start a sandbox from a snapshot.
#[derive(Clone, Debug)]
pub struct Needs {
    /// The sandbox's owner.
    pub team: String,
    /// The runtime that the node must allow that team.
    pub runtime: RuntimeName,
    /// The class that the node must have, unless any will do.
    pub class: Option<String>,
}

impl Needs {
    pub(crate) fn of(team: &str, snapshot: &Snapshot) -> Self {
        Self { team: team.into(), runtime: snapshot.layout.runtime, class: snapshot.class() }
    }
}

/// As much of a sandbox as the cluster keeps.
#[derive(Clone, Debug)]
pub struct Tenant {
    /// Its id.
    pub id: String,
    /// Its owner.
    pub team: String,
    /// Whether it runs.
    pub running: bool,
    /// Its CPUs and RAM.
    pub size: Size,
    /// The class of node that can restore its RAM, if it has any.
    pub class: Option<String>,
    /// What it runs on.
    pub runtime: RuntimeName,
    /// See [`SandboxInfo::moves`].
    pub moves: u32,
}

/// A request to take over a published pause.
#[derive(Clone, Debug)]
pub struct Adoption {
    /// The sandbox's id.
    pub id: String,
    /// Its owner.
    pub team: String,
    /// The node that is to lose it. Any other that has it by now, and answers, keeps it.
    pub from: Option<String>,
    /// Resume it, with this long until its deadline. No other node then keeps it, since one that
    /// has it paused has failed to run it.
    pub run_for: Option<Duration>,
}

/// How much more a node can take.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    /// The host's CPUs.
    pub cpus: usize,
    /// Threads that want one.
    pub runnable: u32,
    /// The memory that sandboxes may use, and how much of that is free.
    pub memory: HostMemory,
    /// Whether it refuses to start sandboxes.
    pub draining: bool,
}

impl Node {
    /// Makes the node a member. It needs a repository, and must not have served a request yet.
    pub fn join(&self, cluster: Arc<dyn Cluster>) {
        self.0.cluster.get_or_init(|| cluster);
    }

    pub(crate) fn cluster(&self) -> Option<&Arc<dyn Cluster>> {
        self.0.cluster.get()
    }

    /// The class of the VMM that it boots guests on, or `process` if it has no VMs.
    pub fn class(&self) -> String {
        self.0.host.runtimes.class()
    }

    /// The classes beside [`Self::class`] whose RAM it can restore, and the names of its runtimes.
    pub fn other_classes(&self) -> Vec<String> {
        let default = self.class();
        self.0.host.runtimes.classes().filter(|class| *class != default).collect()
    }

    /// The class of node that can run a sandbox. One that is still starting has no record yet.
    fn class_of(&self, info: &SandboxInfo) -> Option<String> {
        if info.paused.is_some_and(|paused| paused.disk_only) {
            return boot_class(info.runtime);
        }
        let known = self.0.sandboxes.read().contains_key(&info.id);
        let record = known.then(|| self.0.db.get(Kind::Sandbox, &info.id).ok()?).flatten();
        let maker = match record.as_ref().and_then(SandboxRecord::origin) {
            Some(origin) => origin.maker,
            None => self.0.host.runtimes.get(info.runtime).ok()?.maker(),
        };
        Some(maker.class())
    }

    /// The identity of its repository.
    pub async fn repository_id(&self) -> Result<Option<String>> {
        let Some(sharing) = self.sharing() else { return Ok(None) };
        sharing.call(|repository| repository.id()).await.map(|id| Some(id.to_string()))
    }

    /// How much more it can take now. Blocks.
    pub fn headroom(&self) -> Result<Headroom> {
        let (host, mut memory) = (&self.0.host, HostMemory::read()?);
        let reserve = host.reserve_mib(memory);
        memory.total_mib = memory.total_mib.saturating_sub(reserve);
        memory.available_mib = memory.available_mib.saturating_sub(reserve);
        if let Some((used, budget)) = host.budget_mib() {
            memory.total_mib = memory.total_mib.min(budget);
            memory.available_mib = memory.available_mib.min(budget.saturating_sub(used));
        }
        // This thread is one of them.
        let runnable = runnable_threads().unwrap_or(1).saturating_sub(1);
        Ok(Headroom { cpus: host_cpus(), runnable, memory, draining: self.is_draining() })
    }

    /// The ids of all of its sandboxes.
    pub fn tenants(&self) -> Vec<String> {
        self.0.sandboxes.read().keys().cloned().collect()
    }

    /// What the cluster should have on a sandbox, if that is here.
    pub fn tenant(&self, id: &str) -> Option<Tenant> {
        self.peek(id).map(|info| self.tenant_of(&info))
    }

    fn tenant_of(&self, info: &SandboxInfo) -> Tenant {
        Tenant {
            id: info.id.clone(),
            team: info.team.clone(),
            running: info.paused.is_none(),
            size: info.size,
            class: self.class_of(info),
            runtime: info.runtime,
            moves: info.moves,
        }
    }

    /// Counts a sandbox that is about to run against its team's quota in the whole cluster.
    pub(crate) async fn admit(&self, info: &SandboxInfo) -> Result<Option<Admitted>> {
        let Some(cluster) = self.cluster() else { return Ok(None) };
        cluster.admit(self.tenant_of(info), self.0.quotas.of(&info.team)).await.map(Some)
    }

    /// The same for one that is moving, and so keeps the share that it has.
    pub(crate) async fn keep_counted(&self, info: &SandboxInfo) -> Result<Option<Admitted>> {
        let Some(cluster) = self.cluster() else { return Ok(None) };
        cluster.admit(self.tenant_of(info), Quota::default()).await.map(Some)
    }

    pub(crate) fn report_change(&self, id: &str) {
        self.cluster().inspect(|cluster| cluster.changed(id));
    }

    /// A client that has made room in its quota may use it at once, on any node.
    pub(crate) async fn report_room(&self, team: &str) {
        if let Some(cluster) = self.cluster()
            && self.0.quotas.of(team).limits_running()
        {
            cluster.flush().await;
        }
    }
}
