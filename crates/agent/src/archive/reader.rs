//! Reads a tar stream, entry by entry, in bounded memory.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{FileType, Timespec, Timestamps};
use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, PaxExtensions};

use super::{BLOCK_BYTES, Xattr};
use crate::error::{Context, Result, invalid};
use crate::users::Owner;
use crate::web::CHUNK_BYTES;

/// The most that may precede an entry's content: names, attributes and the map of a sparse file.
const MAX_HEADER_BYTES: usize = 8 << 20;
const MAX_EXTENTS: usize = 200_000;

pub enum Kind {
    /// A file of `size` bytes, of which the archive holds these ranges, in order.
    File {
        size: u64,
        extents: Vec<Range<u64>>,
    },
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Node(FileType, u64),
}

pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub owner: Owner,
    pub times: Timestamps,
    pub xattrs: Vec<Xattr>,
}

pub struct Reader<'a> {
    source: &'a mut dyn Read,
    parser: Parser,
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// What is left of the current entry's content, and the padding after it.
    content: u64,
    padding: u64,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a mut dyn Read) -> Self {
        let mut parser =
            Parser::new(Limits { max_sparse_entries: MAX_EXTENTS, ..Limits::default() });
        // The parser would refuse times before 1970, and this module parses times itself anyway.
        parser.set_ignore_pax_errors(true);
        Self { source, parser, buffer: vec![0; CHUNK_BYTES], unread: 0..0, content: 0, padding: 0 }
    }

    /// Adds to the unread bytes, unless the stream has ended.
    fn read_more(&mut self) -> io::Result<bool> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if self.unread.end == self.buffer.len() {
            if self.buffer.len() >= MAX_HEADER_BYTES {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "an entry has over 8 MiB of headers",
                ));
            }
            self.buffer.resize(2 * self.buffer.len(), 0);
        }
        let length = self.source.read(&mut self.buffer[self.unread.end..])?;
        self.unread.end += length;
        Ok(length > 0)
    }

    /// Takes up to `most` bytes, and none only at the end of the stream.
    fn take(&mut self, most: u64) -> io::Result<Range<usize>> {
        if self.unread.is_empty() {
            self.read_more()?;
        }
        let start = self.unread.start;
        self.unread.start += self.unread.len().min(usize::try_from(most).unwrap_or(usize::MAX));
        Ok(start..self.unread.start)
    }

    /// Between one and `most` bytes of the current entry's content.
    pub fn content(&mut self, most: u64) -> io::Result<&[u8]> {
        let range = self.take(most.min(self.content))?;
        if range.is_empty() {
            return Err(io::Error::new(
                ErrorKind::UnexpectedEof,
                "the archive ends in the middle of a file",
            ));
        }
        self.content -= range.len() as u64;
        Ok(&self.buffer[range])
    }

    /// Moves to the next header. As Docker does, this accepts a stream that ends in the padding.
    fn skip_content(&mut self) -> io::Result<()> {
        while self.content > 0 {
            self.content(u64::MAX)?;
        }
        while self.padding > 0 {
            match self.take(self.padding)?.len() {
                0 => self.padding = 0,
                length => self.padding -= length as u64,
            }
        }
        Ok(())
    }

    /// The next entry. Before it reports the end, it reads the stream to its end too, since that is
    /// where the sender reports a wrong digest.
    pub fn next(&mut self) -> Result<Option<Entry>> {
        const READING: &str = "read the archive";
        self.skip_content().doing(READING)?;
        loop {
            let event = self.parser.parse(&self.buffer[self.unread.clone()]);
            let (consumed, parsed, sparse) = match event
                .map_err(|error| invalid(format!("not a valid tar archive: {error}")))?
            {
                ParseEvent::Entry { consumed, entry } => (consumed, entry, None),
                ParseEvent::SparseEntry { consumed, entry, sparse_map, real_size } => {
                    let extents = sparse_map
                        .iter()
                        .map(|extent| extent.offset..extent.offset.saturating_add(extent.length));
                    (consumed, entry, Some((real_size, extents.collect())))
                }
                ParseEvent::GlobalExtensions { consumed, .. } => {
                    self.unread.start += consumed;
                    continue;
                }
                ParseEvent::End { .. } => {
                    return io::copy(self.source, &mut io::sink()).map(|_| None).doing(READING);
                }
                ParseEvent::NeedData { .. } => {
                    if self.read_more().doing(READING)? {
                        continue;
                    }
                    // Docker also accepts an archive without the blocks that mark its end.
                    let ended = self.buffer[self.unread.clone()].iter().all(|byte| *byte == 0);
                    return if ended {
                        Ok(None)
                    } else {
                        Err(invalid("the archive ends in the middle of a header"))
                    };
                }
            };
            let entry = convert(&parsed, sparse).map_err(|why| {
                invalid(format!("the archive's entry '{}' {why}", parsed.path_lossy()))
            })?;
            self.content = if matches!(entry.kind, Kind::File { .. }) { parsed.size } else { 0 };
            self.padding = self.content.wrapping_neg() % BLOCK_BYTES;
            self.unread.start += consumed;
            return Ok(Some(entry));
        }
    }
}

fn convert(
    parsed: &ParsedEntry<'_>,
    sparse: Option<(u64, Vec<Range<u64>>)>,
) -> Result<Entry, &'static str> {
    let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
    let target = || parsed.link_target.as_deref().map(path).ok_or("is a link without a target");
    let device = rustix::fs::makedev(parsed.dev_major.unwrap_or(0), parsed.dev_minor.unwrap_or(0));
    let kind = match parsed.entry_type {
        // The oldest format had no type for folders.
        EntryType::Regular if parsed.path.ends_with(b"/") && parsed.size == 0 => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GnuSparse => {
            let (size, extents) =
                sparse.unwrap_or_else(|| (parsed.size, std::iter::once(0..parsed.size).collect()));
            let stored = extents.iter().try_fold(0u64, |sum, extent| {
                sum.checked_add(extent.end - extent.start).filter(|_| extent.end <= size)
            });
            if stored != Some(parsed.size) {
                return Err("has a sparse map that does not match its content");
            }
            Kind::File { size, extents }
        }
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink => Kind::Symlink(target()?),
        EntryType::Link => Kind::HardLink(target()?),
        EntryType::Char => Kind::Node(FileType::CharacterDevice, device),
        EntryType::Block => Kind::Node(FileType::BlockDevice, device),
        EntryType::Fifo => Kind::Node(FileType::Fifo, 0),
        _ => return Err("has an unknown type"),
    };
    let id = |id: u64| {
        u32::try_from(id)
            .ok()
            .filter(|id| *id != u32::MAX)
            .ok_or("has an owner that is out of range")
    };
    let time = |key: &str| {
        let mut records = PaxExtensions::new(parsed.pax?).map_while(Result::ok);
        parse_time(records.find(|record| record.key() == Ok(key))?.value().ok()?)
    };
    let modified =
        time("mtime").unwrap_or(Timespec { tv_sec: parsed.mtime.cast_signed(), tv_nsec: 0 });
    Ok(Entry {
        path: path(&parsed.path),
        kind,
        mode: parsed.mode & 0o7777,
        owner: Owner { uid: id(parsed.uid)?, gid: id(parsed.gid)? },
        times: Timestamps {
            last_access: time("atime").unwrap_or(modified),
            last_modification: modified,
        },
        xattrs: parsed.xattrs.iter().map(|(name, value)| (name.to_vec(), value.to_vec())).collect(),
    })
}

/// Parses seconds with an optional sign and fraction.
pub(super) fn parse_time(text: &str) -> Option<Timespec> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let (seconds, nanoseconds): (i64, u32) =
        (whole.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    Some(match i64::from(nanoseconds) {
        tv_nsec @ 1.. if whole.starts_with('-') => {
            Timespec { tv_sec: seconds.checked_sub(1)?, tv_nsec: 1_000_000_000 - tv_nsec }
        }
        tv_nsec => Timespec { tv_sec: seconds, tv_nsec },
    })
}
