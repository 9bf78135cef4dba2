//! Tells nodes which records have changed, so that none of them has to list the records.
//!
//! ```text
//! feed/logs/<log id>              a log's latest changes, and the changes that are under way
//! feed/segments/<log id>-<n>      its earlier changes, 64 in each; written before the log counts them
//! ```
//!
//! Each server writes a log of its own, so writers never wait for each other. A reader lists the
//! logs, which is one request, and reads those whose version has changed.
//!
//! ```text
//! writer:  add the name to `pending` ── write the record ── move the name to `recent`, later
//! reader:  report each new name in `recent` once, and each name in `pending` at every call
//! ```
//!
//! A record's name is in the log before the record is written, and stays pending until the write is
//! over. So a reader hears of the record after it has changed, wherever its writer dies.
//!
//! A collection deletes the logs and segments that have not been written for a day. A server begins
//! a new log well before its old one can be deleted. A reader that may have missed something is
//! told so, and then checks the records that it cares about by itself.

mod read;
mod write;

use serde::{Deserialize, Serialize};

pub use self::read::{Changes, Cursor};
pub(super) use self::write::LogWriter;
use super::{REQUESTS_AT_ONCE, Repository, now};
use crate::bucket::Listed;
use crate::{Fault, Kind, Result, parallel};

const LOGS: &str = "feed/logs";
const SEGMENTS: &str = "feed/segments";
const SEGMENT_LEN: usize = 64;
/// How long a log or a segment is kept after it was last written.
const RETENTION_SECONDS: u64 = 24 * 3600;
/// After this long, a request that got no answer is no longer expected to take effect.
const IN_FLIGHT_SECONDS: u64 = 600;

/// A record, by its kind and its name in a listing.
type Entry = (Kind, String);

#[derive(Serialize, Deserialize)]
struct Log {
    version: u32,
    written_at: u64,
    /// Counts the writes, so that no two have the same content and so the same version.
    revision: u64,
    /// How many segments come before `recent`.
    segments: usize,
    recent: Vec<Entry>,
    pending: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Segment {
    version: u32,
    written_at: u64,
    entries: Vec<Entry>,
}

fn log_key(log: &str) -> String {
    format!("{LOGS}/{log}")
}

fn segment_key(log: &str, number: usize) -> String {
    format!("{SEGMENTS}/{log}-{number}")
}

impl Repository {
    /// Deletes the logs and segments that are older than readers may rely on.
    pub(super) fn trim_feed(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Dated {
            written_at: u64,
        }
        for folder in [LOGS, SEGMENTS] {
            let trim = |Listed { name, .. }: &Listed| {
                let key = format!("{folder}/{name}");
                match self.read::<Dated>(&key) {
                    Ok(Some((dated, _))) if dated.written_at + RETENTION_SECONDS < now() => {
                        self.remove(&key)
                    }
                    Err(error) if error.fault() != Fault::Damaged => Err(error),
                    _ => Ok(()),
                }
            };
            parallel::try_map(&self.entries(folder)?, REQUESTS_AT_ONCE, trim)?;
        }
        Ok(())
    }
}
