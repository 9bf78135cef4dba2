//! How paused sandboxes are offered to other nodes and taken over. See `sandbox::shared`.

use std::time::Duration;

use jiff::Timestamp;
use ortet_store::{Digest, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::SandboxRecord;
use super::convert::record;
use crate::Adoption;

/// Says that the repository may hold a record of this node's. It is stored before the record is written.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub id: String,
    /// Set while the record is known to be there, unless another node has taken it.
    pub standing: Option<Standing>,
}

/// What this node last wrote to the repository about a pause.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub repository: Uuid,
    pub version: Version,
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
