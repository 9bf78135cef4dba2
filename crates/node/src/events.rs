//! What happened to a sandbox, and whose doing it was.

use jiff::Timestamp;

/// One thing that happened to a sandbox.
#[derive(Clone, Debug)]
pub struct Event {
    /// When.
    pub time: Timestamp,
    /// What.
    pub kind: EventKind,
    /// Whose doing.
    pub blame: Blame,
    /// The particulars, for a person to read.
    pub detail: String,
}

/// What can happen to a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum EventKind {
    /// It started, from a template or as a fork.
    Created,
    /// Its state was stored and its VM stopped.
    Paused,
    /// It runs again.
    Resumed,
    /// Children were made from it.
    Forked,
    /// A snapshot was made of it.
    Snapshotted,
    /// It was put back to the state in a snapshot.
    RolledBack,
    /// Another node took it over.
    Moved,
    /// It was deleted.
    Killed,
    /// It reached its deadline, or the end of its retention.
    Expired,
    /// Processes were killed for lack of memory: some of its own, or its VMM.
    OomKill,
    /// Its processes ran out of pids.
    PidLimit,
    /// Its root disk became full.
    DiskFull,
    /// Its writes wait, because the node is short of disk space.
    DiskWait,
    /// It stopped answering.
    GuestFrozen,
    /// Its kernel panicked, rebooted or powered off.
    GuestPanic,
    /// A request failed because it did not answer, or did not boot, or its files could not be read.
    GuestError,
    /// A request failed because one of its processes holds something that cannot be captured.
    CaptureRefused,
    /// Its VMM, or its container's first process, crashed or was killed.
    VmmExit,
    /// A request failed because a VMM or CRIU refused it, or could not be started.
    VmmError,
    /// A request failed because its network could not be set up or reached.
    NetworkError,
    /// The node stopped, restarted or was drained, and so ended connections into or out of it.
    ConnectionsCut,
    /// One of its requests failed, because a header rule names a secret that does not exist.
    SecretMissing,
    /// One of its requests failed, because the recording that it replays has no reply to it.
    ReplayMiss,
    /// A reply to one of its requests was left out of the recording that it makes.
    NotRecorded,
    /// Its disk or RAM could not be stored or read.
    StorageError,
    /// The node came back and found its VM gone, or the cluster gave the node up.
    NodeLost,
    /// It was set aside while idle, and could not be brought back, or not in time for a timer.
    WakeFailed,
}

/// Whose doing an event was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Blame {
    /// A caller asked for it.
    Client,
    /// Code in the guest caused it.
    Guest,
    /// Nothing in the guest could have caused it.
    Platform,
    /// The guest or the platform caused it, and the node cannot tell which.
    Unknown,
}

impl Event {
    pub(crate) fn now(kind: EventKind, blame: Blame, detail: impl Into<String>) -> Self {
        Self { time: Timestamp::now(), kind, blame, detail: detail.into() }
    }

    pub(crate) fn asked(kind: EventKind, detail: impl Into<String>) -> Self {
        Self::now(kind, Blame::Client, detail)
    }
}
