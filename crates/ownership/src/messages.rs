//! What goes into [`Ownership::step`], and what comes out. `V` is the version of a record in the
//! repository: every write gives a new one, and a conditional write names the one that it replaces.

use crate::Ownership;

/// Tells one pause of a sandbox from its others: the time of the pause, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PauseId(pub i128);

/// Tells a repository from all others, even from one that is made later in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepositoryId(pub u128);

/// What this node has of the sandbox at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sandbox {
    /// It has ended, or was never here.
    Absent,
    /// It runs here.
    Running,
    /// It is paused here, durably. Another node may have taken it since.
    Paused(PauseId),
}

/// What the node wants to achieve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Make the repository match this node: offer a pause, or delete a record that has no pause.
    Publish,
    /// Make sure that no other node has the pause or can take it, before it runs, changes or ends.
    Claim,
    /// Get a pause that another node offers.
    TakeOver,
}

/// How far the record in the repository is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its node is about to offer the pause. No other node may take it yet.
    Reserved,
    /// Any node may take the pause.
    Open,
    /// Its node has taken the offer back. No other node may take the pause.
    Withdrawn,
}

/// A sandbox's record in the repository, as it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<V> {
    /// Whether it names this node as the owner.
    pub names_this_node: bool,
    /// Whether it may be taken.
    pub stage: Stage,
    /// The pause that it holds.
    pub pause: PauseId,
    /// What a write must name to replace it.
    pub version: V,
}

/// A write of this node's that the repository has confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer<V> {
    /// Where it was written.
    pub repository: RepositoryId,
    /// The pause that was written.
    pub pause: PauseId,
    /// The version that the record got.
    pub version: V,
}

/// A request to the repository about the sandbox's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call<V> {
    /// Read it.
    Read,
    /// Upload the local pause's layers, and write the pause under this node's name. The record must
    /// still have this version, or with `None` must not exist.
    Write(Stage, Option<V>),
    /// Write the pause that was just read under this node's name, as [`Stage::Open`], if the record
    /// still has this version.
    Take(V),
    /// Delete it, if it still has this version.
    Delete(V),
}

/// What the repository said to a [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer<V> {
    /// What a read found, and in which repository.
    Read(RepositoryId, Option<Record<V>>),
    /// A [`Call::Write`] or a [`Call::Take`] succeeded.
    Written(Stage, Offer<V>),
    /// A [`Call::Delete`] succeeded.
    Deleted,
    /// The record did not have the version that the call named.
    Refused,
}

/// Something to do to the node's own records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect<V> {
    /// Store this state, with which the node starts after a crash.
    Store(Ownership<V>),
    /// The same if the disk allows it. The step goes on in any case.
    TryStore(Ownership<V>),
    /// Store this state and the pause that was taken, both or neither. The sandbox is then here.
    Adopt(Ownership<V>),
    /// Make all earlier writes survive a power cut, those of the sandbox itself too.
    Sync,
}

/// What follows a step's effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next<V> {
    /// Make this call, and give its answer to the next step.
    Call(Call<V>),
    /// The goal is reached. For [`Goal::TakeOver`], it may be that nothing was on offer.
    Done,
    /// Another node has taken the pause, so the copy on this node must end.
    Taken,
}

/// The result of one transition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step<V> {
    /// To be done in order. If one fails, the state stays as it was, and the goal is not reached.
    pub effects: Vec<Effect<V>>,
    /// The state after the effects.
    pub state: Ownership<V>,
    /// What to do then.
    pub next: Next<V>,
}
