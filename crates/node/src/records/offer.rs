//! How paused sandboxes are offered to other nodes and taken over. See [`ortet_ownership`].

use std::time::Duration;

use jiff::Timestamp;
use ortet_store::{Digest, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::SandboxRecord;
use super::convert::record;
use crate::Adoption;

/// The stored form of an [`Ownership`](ortet_ownership::Ownership). `Local` has no row.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OwnershipRecord {
    pub id: String,
    /// Without it, the state is `Recorded`.
    #[serde(rename = "standing")]
    pub offer: Option<OfferRecord>,
}

/// What this node last wrote to the repository about a pause.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OfferRecord {
    pub repository: Uuid,
    pub version: Version,
    /// Whether the state is `Offering`, and not `Offered`.
    pub held: bool,
    pub paused_at: Timestamp,
    /// The digest of the [`SandboxRecord`].
    pub content: Digest,
}

/// A paused sandbox in the repository.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offered {
    pub node: String,
    pub sandbox: SandboxRecord,
    /// No other node may take it.
    pub held: bool,
    /// It is held because it is about to be offered, and not because it was withdrawn.
    #[serde(default)]
    pub reserved: bool,
}

record! {
    /// An [`Adoption`] as it is sent to a node.
    pub struct AdoptionRecord for Adoption {
        id: String,
        team: String,
        from: Option<String>,
        run_for: Option<Duration>,
    }
}
