//! Calls about the cluster's API keys.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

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
#[derive(Clone, Debug)]
pub struct FindKey(pub String);

/// Asks for all keys, oldest first.
#[derive(Clone, Debug)]
pub struct ListKeys;

/// Stores a key.
#[derive(Clone, Debug)]
pub struct AddKey(pub Key);

/// Removes the key with this id. The reply is whether there was one.
#[derive(Clone, Debug)]
pub struct RevokeKey(pub String);
