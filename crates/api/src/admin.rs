//! Keys and nodes, which only the admin key manages.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The body of `POST /keys`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NewKey {
    /// The team that the key acts for. It exists from its first key on.
    pub team: String,
    /// A note on what the key is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// An API key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Key {
    /// The id to revoke it by.
    #[serde(rename = "keyID")]
    pub key_id: String,
    /// The key itself. Only the reply that makes it has this: nodes store a hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The team that it acts for.
    pub team: String,
    /// A note on what it is for.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub name: Option<String>,
    /// When it was made.
    pub created_at: Timestamp,
}

/// A node, in the reply to `GET /nodes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    /// Its id: the `clientID` of its sandboxes.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// Its version of ortet.
    pub version: String,
    /// The VMM that it runs sandboxes with.
    pub vmm: String,
    /// `kvm`, `pvm` or `emulated`.
    pub accelerator: String,
    /// What its host has. Sandboxes may be given more, since they pay only for what they touch.
    pub capacity: NodeCapacity,
    /// What its running sandboxes have been given.
    pub used: Resources,
    /// How many of its running sandboxes are idle, and set aside until they are needed.
    #[serde(default)]
    pub set_aside_sandboxes: u64,
    /// How many paused sandboxes it holds.
    pub paused_sandboxes: u64,
    /// Whether it has been drained, and starts no sandbox.
    pub draining: bool,
}

/// Tells a gateway which node a request is for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
pub struct NodeQuery {
    /// The node's id. A gateway needs it for a drain and for metrics, and else picks any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

/// The reply to `POST /drain`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DrainReport {
    /// The ids of the sandboxes that were paused.
    pub paused: Vec<String>,
    /// The ids of those that are now on other nodes of the cluster, running or paused as they were.
    pub moved: Vec<String>,
    /// Why each of the others could not be paused or published, by its id.
    pub failed: std::collections::BTreeMap<String, String>,
}

/// What a node's host has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NodeCapacity {
    /// CPUs.
    pub cpu_count: u64,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    /// RAM in MiB that is free or can be reclaimed. New sandboxes are admitted by this.
    #[serde(rename = "availableMemoryMB")]
    pub available_memory_mb: u64,
}

/// An amount of a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Resources {
    /// Running sandboxes.
    pub sandboxes: u64,
    /// vCPUs.
    pub cpu_count: u64,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
}
