//! A sandbox's events.

use jiff::Timestamp;

use super::convert::record;
use crate::{Blame, Event, EventKind};

record! {
    pub(crate) struct EventRecord for Event {
        time: Timestamp,
        kind: EventKindRecord,
        blame: BlameRecord,
        detail: String,
    }
}

record! {
    pub(crate) enum EventKindRecord for EventKind {
        Created,
        Paused,
        Resumed,
        Forked,
        Snapshotted,
        RolledBack,
        Moved,
        Killed,
        Expired,
        OomKill,
        PidLimit,
        DiskFull,
        DiskWait,
        GuestFrozen,
        GuestPanic,
        GuestError,
        CaptureRefused,
        VmmExit,
        VmmError,
        NetworkError,
        ConnectionsCut,
        SecretMissing,
        ReplayMiss,
        NotRecorded,
        StorageError,
        NodeLost,
        WakeFailed,
    }
}

record! {
    pub(crate) enum BlameRecord for Blame {
        Client,
        Guest,
        Platform,
        Unknown,
    }
}
