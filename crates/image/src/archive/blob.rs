//! A stretch of a file, which can be read while it is still being downloaded.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::ArchiveError;

/// How far a download has come. One that fails drops its sender.
#[derive(Clone, Copy, Default)]
pub(crate) struct DownloadProgress {
    pub(crate) bytes: u64,
    pub(crate) verified: bool,
}

/// Clones read independently. Reading blocks.
#[derive(Clone)]
pub(crate) struct Blob {
    file: Arc<File>,
    start: u64,
    len: u64,
    position: u64,
    download_progress: Option<watch::Receiver<DownloadProgress>>,
}

impl Blob {
    pub(crate) fn open(path: &Path) -> Result<Self, ArchiveError> {
        let blob = File::open(path).and_then(Self::whole);
        blob.map_err(|cause| ArchiveError::Open { path: path.into(), cause })
    }

    pub(crate) fn whole(file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        Ok(Self { file: Arc::new(file), start: 0, len, position: 0, download_progress: None })
    }

    /// A file that will hold `len` bytes. Its end is not reached before they are verified.
    pub(crate) fn arriving(
        file: Arc<File>,
        len: u64,
        download_progress: watch::Receiver<DownloadProgress>,
    ) -> Self {
        Self { file, start: 0, len, position: 0, download_progress: Some(download_progress) }
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Up to `len` bytes from `offset`.
    pub(crate) fn slice(&self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        let len = len.min(self.len - offset);
        Self { start: self.start + offset, len, position: 0, ..self.clone() }
    }

    /// Waits until the download has succeeded or failed.
    pub(crate) async fn settled(&mut self) {
        if let Some(download_progress) = &mut self.download_progress {
            // The downloader reports its own failure.
            let _ =
                download_progress.wait_for(|download_progress| download_progress.verified).await;
        }
    }

    /// Where the bytes that can be read now end.
    fn available(&mut self) -> io::Result<u64> {
        let Some(download_progress) = &mut self.download_progress else { return Ok(self.len) };
        let next = self.start + self.position;
        let ready = download_progress.wait_for(|download_progress| {
            download_progress.verified || download_progress.bytes > next
        });
        let arrived =
            Handle::current().block_on(ready).map(|download_progress| download_progress.bytes);
        let arrived = arrived.map_err(|_| io::Error::other("the download failed"))?;
        Ok(arrived.saturating_sub(self.start).min(self.len))
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.available()?.saturating_sub(self.position);
        let wanted = buffer.len().min(usize::try_from(left).unwrap_or(usize::MAX));
        if wanted == 0 {
            return Ok(0);
        }
        let count = self.file.read_at(&mut buffer[..wanted], self.start + self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}
