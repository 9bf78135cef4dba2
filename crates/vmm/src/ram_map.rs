//! Other files that a VMM maps over its RAM image, before the guest runs.
//!
//! They change no byte of RAM. But the kernel shares cached pages only within one file, so guests
//! on different images share what they map from the same file.
//!
//! Neither VMM can be asked to do this. The shim does it inside QEMU, and Firecracker is made to do
//! it with `ptrace`. Both take the same [`Step`]s right after the VMM's own `mmap` of the image.

use std::ops::Range;
use std::path::PathBuf;

use crate::memory::PAGE;

/// A file's name has two digits.
const MAX_FILES: usize = 99;
/// The kernel reads this much around a fault, even outside the mapping.
const READ_AROUND_BYTES: u64 = 128 << 10;

/// What to map over a RAM image. The result must read the same as the image. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct RamMap {
    /// Regular files that everyone can read, numbered from 1. Number 0 is the image itself.
    pub files: Vec<PathBuf>,
    /// Up to [`RamMap::max_runs`]. A later one may cover part of an earlier one.
    pub runs: Vec<RamRun>,
}

/// Whole pages of RAM that are mapped in one piece.
#[derive(Clone, Copy, Debug)]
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

/// One system call. Its `start` counts from the start of the VMM's mapping.
pub(crate) enum Step {
    /// A private `mmap`, which must not fail.
    Map(RamRun),
    /// An `madvise`, which may.
    Advise { start: u64, len: u64, advice: i32 },
}

impl RamMap {
    /// The most runs for RAM of this size. Linux lets a process have 65,530 mappings. A run can add
    /// two, and the freed blocks of a large Firecracker guest can take 60,000.
    pub fn max_runs(memory_bytes: u64) -> usize {
        if memory_bytes <= 4 << 30 { 8192 } else { 2048 }
    }

    pub(crate) fn fits(&self, memory_bytes: u64) -> bool {
        self.files.len() <= MAX_FILES
            && self.runs.len() <= Self::max_runs(memory_bytes)
            && self.runs.iter().all(|run| run.file <= Some(self.files.len()))
    }

    /// What to do once the VMM has mapped `part` of the image. The first and the last page stay as
    /// they are, since a capture finds the guest's RAM by the image's name.
    pub(crate) fn steps(&self, part: &Range<u64>) -> Vec<Step> {
        let advise_all = |advice| Step::Advise { start: 0, len: part.end - part.start, advice };
        let mut steps = Vec::new();
        // What is read around a page of the image would be cached for this guest alone.
        steps.extend((!self.files.is_empty()).then(|| advise_all(libc::MADV_RANDOM)));
        for run in &self.runs {
            let from = run.start.max(part.start + PAGE);
            let to = (run.start + run.len).min(part.end - PAGE);
            if from >= to {
                continue;
            }
            let (start, len) = (from - part.start, to - from);
            let offset = run.file.map_or(0, |_| run.offset + (from - run.start));
            steps.push(Step::Map(RamRun { start, len, file: run.file, offset }));
            if run.file == Some(0) && len < READ_AROUND_BYTES {
                steps.push(Step::Advise { start, len, advice: libc::MADV_RANDOM });
            }
        }
        // A huge page would make one written page cost 2 MiB, in memory and in the next capture.
        steps.extend((!self.runs.is_empty()).then(|| advise_all(libc::MADV_NOHUGEPAGE)));
        steps
    }

    /// The steps for all of RAM, as the shim reads them: a start, a length, a file's number and an
    /// offset. The number -1 means zeros, and -2 that the offset is advice.
    pub(crate) fn for_shim(&self, memory_bytes: u64) -> Vec<u8> {
        let words = self.steps(&(0..memory_bytes)).into_iter().flat_map(|step| match step {
            Step::Map(RamRun { start, len, file, offset }) => {
                [start, len, file.map_or(u64::MAX, |file| file as u64), offset]
            }
            Step::Advise { start, len, advice } => {
                [start, len, u64::MAX - 1, advice.cast_unsigned().into()]
            }
        });
        words.flat_map(u64::to_ne_bytes).collect()
    }
}

/// The name in the jail of the file with this number.
pub(crate) fn ram_name(number: usize) -> String {
    if number == 0 { "ram".into() } else { format!("ram.{number:02}") }
}
