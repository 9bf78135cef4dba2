//! The log from which an upper's index is rebuilt.
//!
//! After the magic come records of 28 bytes: start, length and position in the data file (0 for a
//! zeroed range) as little-endian u64s, then their CRC-32C. Later records win.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::crc::crc32c;
use crate::error::{check_range, ensure_intact};
use crate::index::Extent;
use crate::runs::Runs;
use crate::{BLOCK, MAX_SIZE, Result, le32, le64};

const MAGIC: &[u8] = b"ortet upper log 1\n";
const RECORD: usize = 28;
/// How many stale records the file may hold in any case.
const SLACK: usize = 4096;

pub(crate) struct Log {
    path: PathBuf,
    file: File,
    records: usize,
    pending: Vec<u8>,
}

impl Log {
    /// Makes a log that holds `runs`, and atomically replaces any other at `path`.
    pub fn create(path: PathBuf, runs: &Runs) -> Result<Self> {
        let mut bytes = MAGIC.to_vec();
        runs.iter().for_each(|extent| encode(&mut bytes, extent));
        let fresh = path.with_added_extension("new");
        let file = File::create(&fresh)?;
        if let Err(error) = file.write_all_at(&bytes, 0).and_then(|()| fs::rename(&fresh, &path)) {
            let _ = fs::remove_file(&fresh);
            return Err(error.into());
        }
        Ok(Self { path, file, records: runs.len(), pending: Vec::new() })
    }

    /// Replays the log of an image of `size` bytes. A torn last record was never acknowledged.
    pub fn open(path: PathBuf, size: u64) -> Result<(Self, Runs)> {
        let bytes = fs::read(&path)?;
        ensure_intact!(bytes.starts_with(MAGIC), "{} is not an index log", path.display());
        let records = bytes[MAGIC.len()..].chunks_exact(RECORD);
        let count = records.len();
        let mut runs = Runs::default();
        for (number, record) in records.enumerate() {
            let extent = Extent::data(le64(record, 0), le64(record, 8), le64(record, 16));
            ensure_intact!(
                crc32c(&record[..24]) == le32(record, 24)
                    && extent.len > 0
                    && check_range(extent.start, extent.len, BLOCK, size).is_ok()
                    && check_range(extent.at, extent.len, BLOCK, MAX_SIZE).is_ok(),
                "record {number} of its index log is damaged"
            );
            runs.set(extent);
        }
        let file = File::options().write(true).open(&path)?;
        Ok((Self { path, file, records: count, pending: Vec::new() }, runs))
    }

    pub fn push(&mut self, extent: Extent) {
        encode(&mut self.pending, extent);
    }

    /// Writes out the waiting records, whose outcome is `runs`. They stay waiting if it fails.
    pub fn flush(&mut self, runs: &Runs) -> Result<()> {
        if self.records > 2 * runs.len() + SLACK {
            // A guest that writes and discards forever must not fill the host's disk.
            *self = Self::create(self.path.clone(), runs)?;
        }
        self.file.write_all_at(&self.pending, (MAGIC.len() + self.records * RECORD) as u64)?;
        self.records += self.pending.len() / RECORD;
        self.pending.clear();
        Ok(())
    }
}

fn encode(out: &mut Vec<u8>, extent: Extent) {
    let start = out.len();
    out.extend([extent.start, extent.len, extent.at].into_iter().flat_map(u64::to_le_bytes));
    out.extend(crc32c(&out[start..]).to_le_bytes());
}
