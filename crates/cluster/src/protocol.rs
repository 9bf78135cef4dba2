//! The scheduler's calls. Each is a unary gRPC method of `ortet.Scheduler` whose messages are JSON,
//! and each can safely be sent twice.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::short_hash;

/// The most changes in one [`Bind`]. With their quotas they fit one of etcd's transactions.
pub const MAX_CHANGES: usize = 60;
/// The most entries in each list of [`Holdings`].
pub const MAX_HOLDINGS: usize = 16_384;

/// The runtime of nodes and bindings that name none, as those of the first releases do.
pub const VM: &str = "vm";

/// A request, and what answers it.
pub trait Call: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The method's path.
    const PATH: &'static str;
    /// The answer.
    type Reply: Serialize + DeserializeOwned + Send + Sync + 'static;
}

macro_rules! calls {
    ($($call:ident => $reply:ty,)*) => {$(
        impl Call for $call {
            const PATH: &'static str = concat!("/ortet.Scheduler/", stringify!($call));
            type Reply = $reply;
        }
    )*};
}

calls! {
    Heartbeat => Beat,
    Bind => Vec<(String, Refusal)>,
    Audit => Option<Vec<(String, Binding)>>,
    Place => Option<Seat>,
    IsAllowed => bool,
    Locate => Option<Located>,
    FindHome => Home,
    MakeHome => Option<Seat>,
    ListNodes => Vec<Seat>,
    Catalog => u64,
    FindHolders => Vec<(String, Vec<u64>)>,
    FindKey => Option<Key>,
    ListKeys => Vec<Key>,
    AddKey => (),
    RevokeKey => bool,
}

/// A node says that it is alive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The node.
    pub seat: Seat,
    /// The class of the VMM that it boots guests on. RAM is restored only on a VMM of its class.
    pub class: String,
    /// The classes of the other VMMs that it has.
    #[serde(default)]
    pub other_classes: Vec<String>,
    /// Which runtimes it has for whom.
    #[serde(default)]
    pub runtimes: Runtimes,
    /// Its repository's identity, once it knows that.
    pub repository: Option<String>,
    /// How busy it is.
    pub load: Load,
    /// Sent only when the last [`Beat`] knew others.
    pub holdings: Option<Holdings>,
}

/// The runtimes that a node allows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Runtimes {
    /// What it takes if neither a request nor its template names one.
    pub default: String,
    /// Those of a team that is not in `teams`.
    pub allowed: Vec<String>,
    /// By team name.
    pub teams: BTreeMap<String, Vec<String>>,
}

impl Default for Runtimes {
    fn default() -> Self {
        Self { default: VM.into(), allowed: vec![VM.into()], teams: BTreeMap::new() }
    }
}

impl Runtimes {
    /// Whether `team` may use `runtime` there.
    pub fn allows(&self, team: &str, runtime: &str) -> bool {
        self.teams.get(team).unwrap_or(&self.allowed).iter().any(|allowed| allowed == runtime)
    }
}

/// The answer to a [`Heartbeat`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Beat {
    /// When the next one is due.
    pub interval_ms: u64,
    /// The [`Holdings::digest`] that the cluster has.
    pub holdings: u64,
    /// Paused sandboxes of nodes that are away, by id, for this one to take over. Another scheduler
    /// may give the same ones to another node.
    pub orphans: Vec<(String, Binding)>,
}

/// A node, and where it serves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// Its id.
    pub node: String,
    /// Its API and proxy.
    pub address: SocketAddr,
}

/// What a node's host is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// Its CPUs.
    pub cpus: u32,
    /// Threads that want one.
    pub runnable: u32,
    /// The memory that sandboxes may use.
    pub memory_mib: u32,
    /// How much of that is still free.
    pub available_mib: u32,
    /// Whether it starts no sandbox.
    pub draining: bool,
}

/// What a node has at hand. Each list is sorted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holdings {
    /// The [`Place::template`] of what it has lately started or made.
    pub templates: Vec<u64>,
    /// Those of them that only nodes of its class can restore.
    pub class_bound: Vec<u64>,
    /// Where it serves layers to other nodes.
    pub peer_address: Option<String>,
    /// The first bytes of those layers' digests.
    pub layers: Vec<u64>,
}

impl Holdings {
    /// Differs whenever they do.
    pub fn digest(&self) -> u64 {
        short_hash(serde_json::to_vec(self).expect("it is plain data"))
    }
}

/// Which node has a sandbox, and what it counts for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// The node's id.
    pub node: String,
    /// Its owner.
    pub team: String,
    /// Where it stands.
    pub state: Standing,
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

/// Where a sandbox stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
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
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bind {
    /// The node's id.
    pub node: String,
    /// Applied in order, each by itself.
    pub changes: Vec<Change>,
}

/// One sandbox's part of a [`Bind`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// The sandbox's id.
    pub id: String,
    /// `None` if the node no longer has it.
    pub binding: Option<Binding>,
    /// For a sandbox that is about to run: what its team's running sandboxes may add up to.
    pub quota: Option<Quota>,
}

/// A team's limits, across the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// Running sandboxes.
    pub sandboxes: Option<u64>,
    /// Their vCPUs.
    pub vcpus: Option<u64>,
    /// Their RAM.
    pub memory_mib: Option<u64>,
}

/// Why a [`Change`] was not made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// Another node has taken the sandbox over.
    Moved,
    /// Clients have been told that it is lost, so it must not run.
    Lost,
    /// The team is at this limit of these things.
    Quota(u64, String),
}

/// A node asks whether the cluster has its bindings right. If not, the reply is what it has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Audit {
    /// The node's id.
    pub node: String,
    /// See [`Binding::digest`].
    pub digest: u64,
}

/// Asks for a node to start a sandbox on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    /// A hash of what it starts from.
    pub template: Option<u64>,
    /// The class that the node must have.
    pub class: Option<String>,
    /// Whose sandbox it is, if it takes a runtime.
    pub team: Option<String>,
    /// The runtime that the node must allow that team. Without one, a node that allows the team its
    /// default runtime is preferred.
    pub runtime: Option<String>,
    /// Nodes that have refused.
    pub except: Vec<String>,
}

/// Asks whether any node allows a team a runtime, even one that is drained or away.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IsAllowed {
    /// The team.
    pub team: String,
    /// The runtime.
    pub runtime: String,
}

/// Asks where a sandbox is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Locate {
    /// The sandbox's id.
    pub id: String,
    /// Ask etcd, since an earlier answer has proved wrong.
    pub fresh: bool,
}

/// The answer to a [`Locate`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Located {
    /// What its node last said.
    pub binding: Binding,
    /// `None` while that node is away.
    pub seat: Option<Seat>,
}

/// Asks which node holds the state that goes by the first known of these names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindHome(pub Vec<String>);

/// The answer to a [`FindHome`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Home {
    /// The node.
    At(Seat),
    /// The id of a node that is away, and may yet come back.
    Away(String),
    /// There is none, or it is lost.
    Unknown,
}

/// Gives a name a node, unless it has one that takes work. Builds and idempotency keys are kept by
/// one node, so all requests about one must meet there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MakeHome {
    /// The name.
    pub name: String,
    /// How a node is chosen. A home on a node that it excepts is replaced.
    pub place: Place,
    /// The node, if it is chosen already.
    pub node: Option<String>,
    /// For how many hours, at least, it is remembered: 1 to 48.
    pub hours: u8,
}

/// Asks for all nodes that are not away.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListNodes;

/// Asks for a number that changes whenever a template that nodes may know already does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Catalog {
    /// One has just changed.
    pub changed: bool,
}

/// Asks which other nodes serve these layers. The reply has each one's peer address and layers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindHolders {
    /// Who asks.
    pub node: String,
    /// As in [`Holdings::layers`].
    pub layers: Vec<u64>,
}

/// All that is kept of a team's API key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// What it is revoked by.
    pub id: String,
    /// The team that it acts for.
    pub team: String,
    /// What it is for.
    pub name: Option<String>,
    /// When it was made.
    pub created_at: Timestamp,
    /// Its hash, in hex.
    pub sha256: String,
}

/// The most team keys that a node or a cluster has.
pub const MAX_KEYS: usize = 10_000;

/// Asks for the key with this hash.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindKey(pub String);

/// Asks for all keys, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListKeys;

/// Stores a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddKey(pub Key);

/// Removes the key with this id. The reply is whether there was one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RevokeKey(pub String);
