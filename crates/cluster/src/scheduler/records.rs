//! What is stored in etcd. Each value is JSON, and each key begins with the prefix and [`FORMAT`].
//!
//! ```text
//! members/<node>    its address, abilities and holdings  ends a day after its last heartbeat
//! sandboxes/<id>    a binding                            likewise
//! alive/<node>      its load                             ends when it has been silent too long
//! homes/<hash>      the node of a build or of a request  ends after some hours
//! keys/<sha256>     an API key
//! teams/<team>      written with each start under a quota, so that two cannot pass it together
//! catalog           written when a template changes
//! ```

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::protocol::{Binding, Holdings, Key, Load, Runtimes};
use crate::short_hash;

pub(super) const FORMAT: &str = "v1/";
pub(super) const CATALOG: &str = "catalog";
pub(super) const KEYS: &str = "keys/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    Member(Box<Member>),
    Alive(Load),
    Sandbox(Binding),
    Home(String),
    Key(Key),
    /// Only its changing matters.
    Mark(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    pub address: SocketAddr,
    pub class: String,
    #[serde(default)]
    pub other_classes: Vec<String>,
    #[serde(default)]
    pub runtimes: Runtimes,
    pub repository: Option<String>,
    pub holdings: Holdings,
    pub holdings_digest: u64,
}

pub(super) fn member(node: &str) -> String {
    format!("members/{node}")
}

pub(super) fn alive(node: &str) -> String {
    format!("alive/{node}")
}

pub(super) fn sandbox(id: &str) -> String {
    format!("sandboxes/{id}")
}

/// Two names with one hash only share a node.
pub(super) fn home(name: &str) -> String {
    format!("homes/{:016x}", short_hash(name))
}

pub(super) fn key(sha256: &str) -> String {
    format!("{KEYS}{sha256}")
}

pub(super) fn team(team: &str) -> String {
    format!("teams/{team}")
}

/// What a key names, without its folder.
pub(super) fn name(key: &str) -> &str {
    key.split_once('/').map_or(key, |(_, name)| name)
}
