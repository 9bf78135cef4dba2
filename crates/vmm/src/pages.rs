//! The guest memory in a capture.

use std::io;

/// Receives a run of whole pages and its offset in the RAM image.
pub(crate) type Visit<'a> = dyn FnMut(u64, &[u8]) -> io::Result<()> + 'a;

/// Where a capture's pages are kept until they are stored.
pub(crate) trait Source: Send + Sync + 'static {
    fn for_each(&self, visit: &mut Visit<'_>) -> io::Result<()>;
    fn bytes_read(&self) -> u64;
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

    /// How much guest memory was copied while the guest was stopped.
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
