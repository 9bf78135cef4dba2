//! Calls about bindings, which say which node has each sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{NodeEndpoint, VM};
use crate::short_hash;

/// The most changes in one [`Bind`]. With their quotas they fit one of etcd's transactions.
pub const MAX_CHANGES: usize = 60;

/// Which node has a sandbox, and what it counts for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// The node's id.
    pub node: String,
    /// Its owner.
    pub team: String,
    /// Whether it runs.
    pub state: BindingState,
    /// Its vCPUs.
    pub vcpus: u64,
    /// Its RAM.
    pub memory_mib: u64,
    /// The class of node that can resume it, unless any can.
    pub class: Option<String>,
    /// Its runtime, unless that is [`VM`]. A VM's binding so keeps its [digest](Self::digest).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    /// How often another node has taken it over. Of two claims, the higher wins.
    pub moves: u32,
}

/// Whether a sandbox runs, as far as the cluster knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BindingState {
    /// It runs, or is starting.
    Running,
    /// It is paused.
    Paused,
    /// Its node was given up at this time, while it ran.
    Lost(Timestamp),
}

impl Binding {
    /// The runtime that a node must allow its team.
    pub fn runtime(&self) -> &str {
        self.runtime.as_deref().unwrap_or(VM)
    }

    /// The digest of a set of bindings is the exclusive or of each one's.
    pub fn digest(&self, id: &str) -> u64 {
        short_hash(serde_json::to_vec(&(id, self)).expect("it is plain data"))
    }
}

/// A node says what has become of some of its sandboxes. The reply lists those that were refused.
#[derive(Clone, Debug)]
pub struct Bind {
    /// The node's id.
    pub node: String,
    /// Applied in order, each by itself.
    pub changes: Vec<Change>,
}

/// One sandbox's part of a [`Bind`].
#[derive(Clone, Debug)]
pub struct Change {
    /// The sandbox's id.
    pub id: String,
    /// `None` if the node no longer has it.
    pub binding: Option<Binding>,
    /// For a sandbox that is about to run: what its team's running sandboxes may add up to.
    pub quota: Option<Quota>,
}

/// A team's limits, across the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    /// Running sandboxes.
    pub sandboxes: Option<u64>,
    /// Their vCPUs.
    pub vcpus: Option<u64>,
    /// Their RAM.
    pub memory_mib: Option<u64>,
}

/// Why a [`Change`] was not made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Another node has taken the sandbox over.
    Moved,
    /// Clients have been told that it is lost, so it must not run.
    Lost,
    /// The team has reached a limit.
    Quota {
        /// How much the team may have.
        limit: u64,
        /// Of what.
        resource: Resource,
    },
}

/// What a [`Quota`] limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Running sandboxes.
    Sandboxes,
    /// Their vCPUs.
    Vcpus,
    /// Their RAM.
    MemoryMib,
}

impl Resource {
    /// The words that follow an amount of it in a message.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Sandboxes => "sandboxes",
            Self::Vcpus => "vCPUs",
            Self::MemoryMib => "MiB of RAM",
        }
    }
}

/// A node asks whether the cluster has its bindings right. If not, the reply is what it has.
#[derive(Clone, Debug)]
pub struct Audit {
    /// The node's id.
    pub node: String,
    /// See [`Binding::digest`].
    pub digest: u64,
}

/// Asks where a sandbox is.
#[derive(Clone, Debug)]
pub struct Locate {
    /// The sandbox's id.
    pub id: String,
    /// Ask etcd, since an earlier answer has proved wrong.
    pub fresh: bool,
}

/// The answer to a [`Locate`].
#[derive(Clone, Debug)]
pub struct Located {
    /// What its node last said.
    pub binding: Binding,
    /// `None` while that node is away.
    pub endpoint: Option<NodeEndpoint>,
}
