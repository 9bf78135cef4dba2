//! The tar archive of one member in which registries carry a layer.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use tar::{EntryType, Header, PaxExtensions};

use crate::error::ensure_intact;
use crate::source::check_inside;
use crate::{Error, ReadAt, Result, to_usize};

const RECORD: u64 = 512;
const MAX_PAX_BYTES: u64 = 64 << 10;

/// What goes before a payload of `len` bytes. Other readers expect exactly this shape.
pub fn prefix(len: u64) -> io::Result<Vec<u8>> {
    let field = format!(" size={len}\n");
    // A PAX record starts with its own length, digits included.
    let digits = if field.len() < 9 { 1 } else { 2 };
    let mut pax = format!("{}{field}", field.len() + digits).into_bytes();

    let mut bytes = header("overlaybd.pax", EntryType::XHeader, pax.len() as u64)?;
    pax.resize(to_usize(RECORD), 0);
    bytes.extend(pax);
    bytes.extend(header("overlaybd.commit", EntryType::Regular, 0)?);
    Ok(bytes)
}

/// What goes after a payload of `len` bytes.
pub fn suffix(len: u64) -> Vec<u8> {
    vec![0; to_usize(len.next_multiple_of(RECORD) - len + 2 * RECORD)]
}

fn header(name: &str, kind: EntryType, size: u64) -> io::Result<Vec<u8>> {
    let mut header = Header::new_ustar();
    header.set_path(name)?;
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    Ok(header.as_bytes().to_vec())
}

/// The archive's member.
pub(crate) fn payload(archive: Arc<dyn ReadAt>) -> Result<Arc<dyn ReadAt>> {
    let (kind, mut size) = read_header(&*archive, 0)?;
    let mut start = RECORD;
    if kind == EntryType::XHeader {
        ensure_intact!(size <= MAX_PAX_BYTES, "its PAX header claims {size} bytes");
        let pax = archive.read_vec(start, size)?;
        start += size.next_multiple_of(RECORD);
        (_, size) = read_header(&*archive, start)?;
        start += RECORD;
        for field in PaxExtensions::new(&pax) {
            let field = field.map_err(damaged)?;
            if field.key_bytes() == b"size" {
                size = field.value().map_err(damaged)?.parse().map_err(damaged)?;
            }
        }
    }
    check_inside(start, size, archive.size())?;
    Ok(Arc::new(Member { archive, start, size }))
}

fn read_header(archive: &dyn ReadAt, at: u64) -> Result<(EntryType, u64)> {
    let bytes = archive.read_vec(at, RECORD)?;
    ensure_intact!(bytes[257..].starts_with(b"ustar"), "it is not LSMT, a ZFile or a tar archive");
    let header = Header::from_byte_slice(&bytes);
    Ok((header.entry_type(), header.entry_size().map_err(damaged)?))
}

fn damaged(error: impl std::fmt::Display) -> Error {
    Error::Corrupt(format!("its tar wrapper is damaged: {error}"))
}

struct Member {
    archive: Arc<dyn ReadAt>,
    start: u64,
    size: u64,
}

impl Member {
    fn outer(&self, range: &Range<u64>) -> Range<u64> {
        self.start + range.start.min(self.size)..self.start + range.end.min(self.size)
    }
}

impl ReadAt for Member {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        check_inside(offset, buf.len() as u64, self.size)?;
        self.archive.read_at(self.start + offset, buf)
    }

    fn is_remote(&self) -> bool {
        self.archive.is_remote()
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        self.archive.prefetch(&ranges.iter().map(|range| self.outer(range)).collect::<Vec<_>>());
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.archive.distrust(self.outer(&range))
    }
}
