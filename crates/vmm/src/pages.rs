//! The guest memory in a capture.

use std::io;
use std::ops::Range;
use std::time::Duration;

use crate::firecracker::Reserved;
use crate::memory::{Copied, Memory, Runs, length};

const CHUNK_BYTES: usize = 1 << 20;

/// Where a capture's pages are kept until they are stored. The methods are those of [`Pages`].
pub(crate) trait Source: Send + Sync + 'static {
    fn runs(&self) -> io::Result<Runs>;
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    fn bytes_read(&self) -> u64;
}

/// The pages that were copied for a capture while its guest still ran. The default has none.
#[derive(Default)]
pub struct HeadStart {
    pub(crate) copied: Copied,
    /// Written pages that were not copied, or not since they were written.
    pub(crate) lacking: Runs,
    /// Where those can be read, if the caller may take them.
    pub(crate) offered: Option<Memory>,
    /// The number of the search for written pages that filled the fields above. They are out of
    /// date after any later search.
    pub(crate) search: u64,
    /// The memory that was allocated for Firecracker's diff.
    pub(crate) reserved: Option<Reserved>,
    /// How long the guest stood still for it.
    pub stopped: Duration,
}

impl HeadStart {
    /// Takes the written pages, if they are too many to be worth holding in memory. They are read
    /// straight from the running guest, so store them first, and then go on
    /// [copying ahead](crate::Vm::copy_ahead).
    ///
    /// The capture is to be laid over them: of these pages, it has only those that the guest
    /// writes from now on. If it is not committed, the next one has all of them again.
    pub fn take_bulk(&mut self) -> Option<Pages> {
        let memory = self.offered.take()?;
        Some(Pages::new(Live { memory, runs: std::mem::take(&mut self.lacking) }))
    }

    /// Copies what it lacks.
    pub(crate) fn catch_up(self, memory: &Memory) -> io::Result<Self> {
        let copied = self.copied.update(memory, &self.lacking)?;
        Ok(Self { copied, lacking: Runs::default(), ..self })
    }
}

/// The pages that a guest wrote. Those of a capture stay valid while the guest runs on, and after
/// its VMM is gone.
pub struct Pages(Box<dyn Source>);

impl Pages {
    pub(crate) fn new(source: impl Source) -> Self {
        Self(Box::new(source))
    }

    /// Where they are in the RAM image: ascending, disjoint ranges of whole 4 KiB pages. Pages of
    /// zeros are among them. This blocks.
    pub fn ranges(&self) -> io::Result<Vec<Range<u64>>> {
        Ok(self.0.runs()?.0)
    }

    /// Reads whole pages from one of those ranges. This blocks.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, into)
    }

    /// Visits all of them in order, with their offsets. This blocks.
    pub fn for_each(&self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        for range in self.ranges()? {
            for offset in range.clone().step_by(CHUNK_BYTES) {
                let chunk = &mut buffer[..length(&(offset..range.end)).min(CHUNK_BYTES)];
                self.read_at(offset, chunk)?;
                visit(offset, chunk)?;
            }
        }
        Ok(())
    }

    /// How much guest memory was copied, once all of them have been read. A page that was copied
    /// twice counts twice.
    pub fn bytes_read(&self) -> u64 {
        self.0.bytes_read()
    }
}

/// Pages that are still in a running VMM.
pub(crate) struct Live {
    pub(crate) memory: Memory,
    pub(crate) runs: Runs,
}

impl Source for Live {
    fn runs(&self) -> io::Result<Runs> {
        Ok(self.runs.clone())
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.memory.read_at(offset, into)
    }

    fn bytes_read(&self) -> u64 {
        self.runs.bytes()
    }
}
