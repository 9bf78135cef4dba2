//! Files that leave the node, or arrive: spooled to its disk, and sent as a tar.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use ortet_store::{Digest, Hashing};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::ReaderStream;

use crate::capacity::Capacity;
use crate::error::{Context, Error, Result};

const BUFFER_BYTES: usize = 256 << 10;
const TAR_BLOCK: u64 = 512;

/// How much is written between two looks at the disk's free space.
const ROOM_STEP_BYTES: usize = 4 << 20;

/// A tar or a file on its way to a client. If it cannot be finished, it ends with an error.
pub struct Download {
    /// Its length, if that is known.
    pub bytes: Option<u64>,
    /// Its content.
    pub body: BoxStream<'static, io::Result<Bytes>>,
}

/// A file without a name, which is gone once it is closed.
pub(crate) struct Spooled {
    /// It is read from its start.
    pub file: File,
    pub digest: Digest,
    pub bytes: u64,
}

/// Writes a [`Spooled`] file, and stops at the disk's reserve.
pub(crate) struct Spool {
    capacity: Arc<Capacity>,
    file: File,
    out: BufWriter<Hashing<File>>,
    unchecked_bytes: usize,
}

impl Spool {
    pub(crate) fn new(capacity: &Arc<Capacity>, data_dir: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(data_dir.join("scratch")).map_err(Self::error)?;
        let out = Hashing::new(file.try_clone().map_err(Self::error)?);
        let out = BufWriter::with_capacity(BUFFER_BYTES, out);
        Ok(Self { capacity: capacity.clone(), file, out, unchecked_bytes: ROOM_STEP_BYTES })
    }

    pub(crate) fn finish(mut self) -> Result<Spooled> {
        let out = self.out.into_inner().map_err(|error| Self::error(error.into_error()))?;
        let (digest, bytes) = out.finish();
        self.file.rewind().map_err(Self::error)?;
        Ok(Spooled { file: self.file, digest, bytes })
    }

    /// The cause of a write that failed.
    pub(crate) fn error(error: io::Error) -> Error {
        error.downcast().unwrap_or_else(|it| Error::Platform(format!("cannot spool a file: {it}")))
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unchecked_bytes >= ROOM_STEP_BYTES {
            self.unchecked_bytes = 0;
            self.capacity.disk.check_room(ROOM_STEP_BYTES as u64).map_err(io::Error::other)?;
        }
        self.out.write(bytes).inspect(|written| self.unchecked_bytes += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Download {
    /// One file as it is.
    pub(crate) fn file(Spooled { file, bytes, .. }: Spooled) -> Self {
        let body = ReaderStream::with_capacity(tokio::fs::File::from_std(file), BUFFER_BYTES);
        Self { bytes: Some(bytes), body: body.boxed() }
    }

    /// A tar of these texts and then these files, each with its name.
    pub(crate) fn tar(texts: Vec<(String, String)>, files: Vec<(String, Spooled)>) -> Result<Self> {
        type Reader = Box<dyn AsyncRead + Send + Unpin>;
        let texts = texts
            .into_iter()
            .map(|(name, text)| (name, text.len() as u64, Box::new(Cursor::new(text)) as Reader));
        let files = files.into_iter().map(|(name, Spooled { file, bytes, .. })| {
            (name, bytes, Box::new(tokio::fs::File::from_std(file)) as Reader)
        });
        let zeros = |count| tokio::io::repeat(0).take(count);
        let (mut parts, mut total) = (Vec::<Reader>::new(), 2 * TAR_BLOCK);
        for (name, bytes, content) in texts.chain(files) {
            let mut header = tar::Header::new_ustar();
            header.set_path(name).doing("name a file in an archive")?;
            header.set_size(bytes);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_cksum();
            let padding = bytes.wrapping_neg() % TAR_BLOCK;
            total += TAR_BLOCK + bytes + padding;
            let header = Cursor::new(*header.as_bytes());
            parts.push(Box::new(header.chain(content).chain(zeros(padding))));
        }
        parts.push(Box::new(zeros(2 * TAR_BLOCK)));
        let body = stream::iter(parts).flat_map(|it| ReaderStream::with_capacity(it, BUFFER_BYTES));
        Ok(Self { bytes: Some(total), body: body.boxed() })
    }
}
