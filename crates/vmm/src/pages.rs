//! The guest memory in a capture.

use std::io;
use std::time::Duration;

use crate::memory::{Copied, Memory, Runs};

/// Receives a run of whole pages and its offset in the RAM image.
pub(crate) type Visit<'a> = dyn FnMut(u64, &[u8]) -> io::Result<()> + 'a;

/// Where a capture's pages are kept until they are stored.
pub(crate) trait Source: Send + Sync + Sync + 'static {
    fn for_each(&self, visit: &mut Visit<'_>) -> io::Result<()>;
    fn bytes_read(&self) -> u64;
}

/// The pages that were copied for a capture while its guest still ran. The default has none.
#[derive(Default)]
pub struct HeadStart {
    pub(crate) copied: Copied,
    /// Written pages that were not copied, or not since they were written.
    pub(crate) lacking: Runs,
    /// The number of the search for written pages that filled the two fields above. They are out of
    /// date after any later search.
    pub(crate) search: u64,
    /// How long the guest stood still for it.
    pub stopped: Duration,
}

impl HeadStart {
    /// Copies what it lacks.
    pub(crate) fn catch_up(self, memory: &Memory) -> io::Result<Self> {
        let copied = self.copied.update(memory, &self.lacking)?;
        Ok(Self { copied, lacking: Runs::default(), ..self })
    }
}

/// A copy of the pages that a guest wrote. It stays valid while the guest runs on, and after its
/// VMM is gone.
pub struct Pages(Box<dyn Source>);

impl Pages {
    pub(crate) fn new(source: impl Source) -> Self {
        Self(Box::new(source))
    }

    /// Visits runs of whole 4 KiB pages, by ascending offset in the RAM image. Pages of zeros are
    /// visited too. This blocks.
    pub fn for_each(&self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.0.for_each(&mut visit)
    }

    /// How much guest memory was copied. A page that was copied twice counts twice.
    pub fn bytes_read(&self) -> u64 {
        self.0.bytes_read()
    }
}

/// Runs of pages by ascending offset, for other implementations of [`Vm`](crate::Vm).
impl From<Vec<(u64, Vec<u8>)>> for Pages {
    fn from(runs: Vec<(u64, Vec<u8>)>) -> Self {
        Self::new(runs)
    }
}

impl Source for Vec<(u64, Vec<u8>)> {
    fn for_each(&self, visit: &mut Visit<'_>) -> io::Result<()> {
        self.iter().try_for_each(|(offset, bytes)| visit(*offset, bytes))
    }

    fn bytes_read(&self) -> u64 {
        self.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }
}
