//! What a node needs from the cluster that it is in, and what it tells it.
//!
//! The cluster decides nothing about who may run a sandbox. That is settled by the sandbox's record
//! in the repository: see [`crate::ownership`].

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::model::snapshot::Snapshot;
use crate::{Child, Quota, Result, RuntimeName, Size};

/// Keeps a starting sandbox counted, until it is one of the node's or has failed.
pub type Admitted = Box<dyn Send + Sync>;

/// The rest of a cluster, as one node sees it.
#[async_trait::async_trait]
pub trait Cluster: Send + Sync {
    /// Makes a sandbox that is about to run findable, unless its team would pass `quota`.
    async fn admit(&self, sandbox: SandboxSummary, quota: Quota) -> Result<Admitted>;

    /// Says that [`Summaries::get`](crate::Summaries::get) may give something else for this id.
    fn changed(&self, id: &str);

    /// Waits a little for the cluster to have heard of all changes so far.
    async fn flush(&self);

    /// A number that changes with the cluster's templates, if it can be had. With `changed`, this
    /// node has just published such a change.
    async fn catalog(&self, changed: bool) -> Option<u64>;

    /// Has the node that builds a template [wait until it is published](crate::Builds::await_published). False if no other node does.
    async fn await_build(&self, team: &str, reference: &str) -> Result<bool>;

    /// Has another node [adopt](crate::Sandboxes::adopt) a sandbox.
    async fn hand_over(&self, sandbox: Adoption, needs: Needs) -> Result<()>;

    /// Has `node` [adopt](crate::Sandboxes::adopt) a sandbox that the repository says is its own. Gives the node
    /// that then has it, or nothing if `node` is away or does not want it.
    async fn leave_with(&self, node: &str, sandbox: Adoption) -> Option<String>;

    /// Has another node [start](crate::Launcher::start_spread_child) one child of a fork.
    async fn spread(&self, capture: &str, needs: Needs) -> Result<Child>;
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
pub struct SandboxSummary {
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
    /// See [`SandboxInfo::moves`](crate::SandboxInfo::moves).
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

/// The cluster that the node is in, once it has joined one. Clones are handles to the same one.
#[derive(Clone, Default)]
pub struct Membership(Arc<OnceLock<Arc<dyn Cluster>>>);

impl Membership {
    /// Makes the node a member. It needs a repository, and must not have served a request yet.
    pub fn join(&self, cluster: Arc<dyn Cluster>) {
        self.0.get_or_init(|| cluster);
    }

    pub(crate) fn get(&self) -> Option<&Arc<dyn Cluster>> {
        self.0.get()
    }
}
