//! What the client and the daemon say: one line of JSON each way, on a connection of its own.
//!
//! The reply is a `Result<T, Failure>`, where `T` is what the client's method returns. Every request
//! can be repeated without harm, and the client repeats it if the worker dies before it answers.
//!
//! | Version | Change |
//! |---|---|
//! | 3 | Writes wait for room: `reserve_bytes`, `Hurry` and `Unsealed` |
//! | 4 | A [`Failure`] has a [`Fault`]. Only a `Seal` whose reply gets a [`RECEIPT`] hands layers over |

use std::path::PathBuf;

use ortet_store::{Fault, StackRecord};
use serde::{Deserialize, Serialize};

use crate::{Error, Frontend};

/// The version that this server prefers, and the only one that this daemon speaks.
pub(crate) const VERSION: u32 = 4;
/// The version of the first release. An upgrade leaves the old daemon running, because it serves the
/// disks of running sandboxes. So a server speaks every version from this one on, and sends a
/// daemon only what its version has.
pub(crate) const OLDEST_VERSION: u32 = 2;
pub(crate) const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// What the client sends when it has read the reply to [`Request::Seal`].
pub(crate) const RECEIPT: [u8; 1] = *b"\n";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// The connection stays open, and the daemon runs for at least as long.
    Hello {
        version: u32,
        frontend: Frontend,
        store: Box<ortet_store::Config>,
        /// From version 3 on.
        #[serde(skip_serializing_if = "Option::is_none")]
        reserve_bytes: Option<u64>,
    },
    OpenRam {
        holder: String,
        stack: StackRecord,
        /// A daemon that ignores it gives no layout, and the guest then shares only with siblings.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sharing: Option<Sharing>,
    },
    OpenDisk {
        holder: String,
        slot: u32,
        stack: StackRecord,
        read_only: bool,
        /// Whether nothing is fetched ahead of a read. A daemon that ignores it only fetches more.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        on_demand: bool,
    },
    Cut {
        holder: String,
    },
    Seal {
        holder: String,
    },
    Restack {
        holder: String,
        slot: u32,
        stack: StackRecord,
    },
    Release {
        holder: String,
    },
    Holders,
    LikelyReads {
        holder: String,
    },
    /// Only for a daemon that has given a [`RamLayout`].
    TrimRam {
        holder: String,
    },
    IsWaiting {
        holder: String,
    },
    Stats,
    Cached,
    /// The reply is a line for each [`Trouble`], for as long as the worker lives.
    Watch,
    /// From version 3 on.
    Hurry {
        holder: String,
        urgency: Urgency,
    },
    /// From version 3 on.
    Unsealed,
}

/// An error as the daemon sends it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Failure {
    Typed {
        fault: Fault,
        message: String,
    },
    /// The refusal of a version, which every server must be able to read, or any error of a daemon
    /// before version 4.
    Text(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Typed { fault: error.fault(), message: error.to_string() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Typed { fault, message } => Self::Daemon { fault: Some(fault), message },
            Failure::Text(message) => Self::Daemon { fault: None, message },
        }
    }
}

/// Why a holder's writes should not wait for room. A VMM neither stops nor ends while one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Urgency {
    /// The guest is being captured, so its writes may use the reserve.
    Capture,
    /// The guest has been killed, so a write that does not fit even there fails.
    End,
}

/// The reply to [`Request::OpenRam`].
#[derive(Serialize, Deserialize)]
pub(crate) struct OpenedRam {
    pub path: PathBuf,
    /// Whether [`Request::LikelyReads`] is worth sending.
    pub has_likely_reads: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<RamLayout>,
}

/// The limits within which a guest's RAM is shared with its relatives.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sharing {
    /// How many of the lowest layers are shown only together, so that what they have overwritten
    /// in each other stays hidden. It counts as at least one.
    pub base_layers: usize,
    /// The most runs that the layout may have. It must be at least two.
    pub max_runs: usize,
}

/// What to map over a RAM image, so that it reads the same and shares its pages with relatives.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RamLayout {
    /// Read-only files, numbered from 1. Number 0 is the image itself.
    pub files: Vec<PathBuf>,
    /// All must be mapped, in this order. If there are `files`, the first run covers the whole
    /// image. The others ascend, and do not overlap.
    pub runs: Vec<RamRun>,
}

/// Whole pages of a RAM image that are mapped in one piece.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RamRun {
    /// Where they are in the image, in bytes.
    pub start: u64,
    /// Their length in bytes.
    pub len: u64,
    /// The number of the file that has them, or `None` for zeros.
    pub file: Option<usize>,
    /// Where they are in that file.
    pub offset: u64,
}

/// A guest's read or write that failed, or that waits for room.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trouble {
    /// Whose it was.
    pub holder: String,
    /// What failed, and why.
    pub detail: String,
    /// Whether it only waits, so that nothing is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub waits: bool,
}

/// The daemon's counters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// How many workers have died and been replaced.
    pub restarts: u64,
    /// How many disks the present worker serves or has served over FUSE because ublk failed.
    /// A daemon of an earlier release does not count them.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub ublk_failures: u64,
    /// How many ublk devices are started and wait for a disk.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub ublk_spares: u64,
    /// How many disks the present worker has given such a device.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub ublk_pool_hits: u64,
    /// What the present worker has read on demand.
    pub reads: ortet_store::Reads,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// What one holder has open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    /// Its name.
    pub holder: String,
    /// Its RAM image.
    pub ram: Option<StackRecord>,
    /// The sealed layers of its disks, by slot.
    pub disks: Vec<(u32, StackRecord)>,
}

pub(crate) fn encode(message: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
