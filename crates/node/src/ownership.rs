//! What the sandboxes need to know about who owns a paused one.
//!
//! A pause that is published in the repository can be taken over by another node. The sandboxes
//! ask through [`PauseSharing`] before they act on a pause, and hear through a feed of
//! [`Handover`]s which pauses have come and gone. Replication answers, and knows the sandboxes only
//! from a [`SandboxView`] and their feed of changes. The protocol is in [`ortet_ownership`].

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use ortet_ownership::{PauseId, Sandbox};
use ortet_store::{Layers, Stack};
use tokio::sync::{mpsc, oneshot};

use crate::cluster::Adoption;
use crate::error::Result;
use crate::model::SandboxInfo;
use crate::model::snapshot::Snapshot;
use crate::records::{Record, SandboxRecord, StateRecord};

/// Keeps a pause from being offered to other nodes, until it is dropped.
pub(crate) type Claim = Box<dyn Send + Sync>;

/// What the sandboxes can ask of replication.
#[async_trait]
pub(crate) trait PauseSharing: Send + Sync {
    /// Makes sure that no other node can take the sandbox, before it runs, changes or ends. Gives
    /// `None` if one has taken it already. For a published pause this needs the repository.
    async fn claim(&self, id: &str) -> Result<Option<Claim>>;

    /// Asks whether another node has taken the sandbox, and waits until that [`Handover`] is done.
    /// Without an answer it returns soon. A sandbox's own task must not call this.
    async fn check(&self, id: &str);

    /// Publishes a pause, and gives whether another node has taken it. The caller must not hold
    /// the sandbox's [`Claim`].
    async fn publish(&self, id: &str) -> Result<bool>;

    /// Takes over a pause that the repository has for this team, and waits until that [`Handover`]
    /// is done. Gives the node that keeps the sandbox instead, if one does.
    async fn take_over(&self, adoption: Adoption) -> Result<Option<String>>;

    /// Whether the sandbox's present pause would outlive this node.
    fn is_published(&self, id: &str) -> bool;
}

/// What replication can see of the sandboxes. It cannot change them.
pub(crate) trait SandboxView: Send + Sync {
    fn ids(&self) -> Vec<String>;

    /// The state that clients see. A pause is shown only once it is durable.
    fn shown(&self, id: &str) -> Shown;
}

#[derive(Clone)]
pub(crate) enum Shown {
    Absent,
    Running,
    Paused(PausedSandbox),
}

impl Shown {
    pub(crate) fn pause(&self) -> Option<&PausedSandbox> {
        if let Self::Paused(pause) = self { Some(pause) } else { None }
    }

    /// As much of it as the protocol needs.
    pub(crate) fn sandbox(&self) -> Sandbox {
        match self {
            Self::Absent => Sandbox::Absent,
            Self::Running => Sandbox::Running,
            Self::Paused(pause) => Sandbox::Paused(pause.pause_id()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct PausedSandbox {
    pub info: Arc<SandboxInfo>,
    pub snapshot: Arc<Snapshot>,
}

impl PausedSandbox {
    pub(crate) fn pause_id(&self) -> PauseId {
        PauseId(self.info.end_at.as_nanosecond())
    }

    pub(crate) fn record(&self) -> SandboxRecord {
        let state = StateRecord::Paused(self.snapshot.record());
        SandboxRecord { info: Record::of(&*self.info), state }
    }

    /// What another node needs of it.
    pub(crate) fn stacks(&self, layers: &Layers) -> Vec<Stack> {
        self.snapshot.stacks().chain(self.info.whole_start_stacks(layers)).cloned().collect()
    }
}

/// A paused sandbox that has changed its node.
pub(crate) enum Handover {
    /// It is this node's now, and is in its records already.
    Arrived(PausedSandbox),
    /// Another node has taken over the pause of this time.
    Left { id: String, paused_at: Timestamp },
}

/// The follower drops the second part once it has acted on the first.
pub(crate) type Handovers = mpsc::UnboundedReceiver<(Handover, oneshot::Sender<()>)>;

pub(crate) struct HandoverSender(mpsc::UnboundedSender<(Handover, oneshot::Sender<()>)>);

/// Lets a sender wait for the follower.
pub(crate) struct HandoverDone(oneshot::Receiver<()>);

pub(crate) fn handovers() -> (HandoverSender, Handovers) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (HandoverSender(sender), receiver)
}

impl HandoverSender {
    /// The follower gets handovers in the order of these calls.
    pub(crate) fn send(&self, handover: Handover) -> HandoverDone {
        let (done, acted) = oneshot::channel();
        let _ = self.0.send((handover, done));
        HandoverDone(acted)
    }
}

impl HandoverDone {
    /// Returns once the follower has acted on the handover, or has gone.
    pub(crate) async fn wait(self) {
        let _ = self.0.await;
    }
}
