//! What the sandboxes need to know about who owns a paused one.
//!
//! A pause that is published in the repository can be taken over by another node. The sandboxes
//! ask through [`Ownership`] before they act on a pause, and hear through a feed of [`Transfer`]s
//! which pauses have come and gone. Replication answers, and knows the sandboxes only from a
//! [`SandboxView`] and their feed of changes.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use crate::cluster::Adoption;
use crate::error::Result;
use crate::model::SandboxInfo;
use crate::model::snapshot::Snapshot;

/// Keeps a pause from being offered to other nodes, until it is dropped.
pub(crate) type Claim = Box<dyn Send + Sync>;

/// Why a sandbox's task wants a pause to itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To resume it, or to roll it back.
    Run,
    /// To change its settings.
    Change,
    Delete,
}

#[async_trait]
pub(crate) trait Ownership: Send + Sync {
    /// Makes sure that no other node can take the sandbox. `None` if one has taken it already.
    async fn claim(&self, sandbox: &SandboxInfo, purpose: Purpose) -> Result<Option<Claim>>;

    /// Asks whether another node has taken the sandbox, and waits until that [`Transfer`] is done.
    /// Without an answer it returns soon. A sandbox's own task must not call this.
    async fn check(&self, sandbox: &SandboxInfo);

    /// Publishes a pause, and gives whether another node has taken it.
    async fn publish(&self, id: &str) -> Result<bool>;

    /// Takes over a pause that the repository has for this team, and waits until that [`Transfer`]
    /// is done. Gives the node that keeps the sandbox instead, if one does.
    async fn take_over(&self, adoption: Adoption) -> Result<Option<String>>;

    /// Whether the sandbox's present pause would outlive this node.
    fn is_published(&self, sandbox: &SandboxInfo) -> bool;
}

/// What replication can see of the sandboxes. It cannot change them.
pub(crate) trait SandboxView: Send + Sync {
    fn ids(&self) -> Vec<String>;

    /// The state that clients see. A pause is shown only once it is durable.
    fn shown(&self, id: &str) -> Shown;
}

pub(crate) enum Shown {
    Absent,
    Running,
    #[expect(dead_code, reason = "replication does not read a pause from here yet")]
    Paused(Arc<SandboxInfo>, Arc<Snapshot>),
}

/// A paused sandbox that has changed its node.
pub(crate) enum Transfer {
    /// It is this node's now, and is in its records already.
    Arrived(Box<(SandboxInfo, Snapshot)>),
    /// Another node has taken over the pause of this time.
    Left { id: String, paused_at: Timestamp },
}

/// The follower drops the second part once it has acted on the first.
pub(crate) type Transfers = mpsc::UnboundedReceiver<(Transfer, oneshot::Sender<()>)>;

pub(crate) struct TransferSender(mpsc::UnboundedSender<(Transfer, oneshot::Sender<()>)>);

pub(crate) fn transfers() -> (TransferSender, Transfers) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (TransferSender(sender), receiver)
}

impl TransferSender {
    /// Returns once the follower has acted on it, or has gone.
    pub(crate) async fn send(&self, transfer: Transfer) {
        let (done, acted) = oneshot::channel();
        if self.0.send((transfer, done)).is_ok() {
            let _ = acted.await;
        }
    }
}
