//! The caller's side of questions about single inodes. It checks every answer.

use std::ffi::OsString;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use crate::process::{Confined, Frame, damaged, is_plain_name, spend};
use crate::wire::{CHUNK_BYTES, Geometry, Message, Request, Stat, Task};
use crate::{Disk, Error, FileInfo, FileKind, Limits, Result};

pub(crate) const ROOT: u32 = 2;

/// How many inodes one request asks about.
pub(crate) const BATCH: usize = 256;

/// The entries of all folders that are listed.
const MAX_ENTRIES: u64 = 4_000_000;
/// All names, targets, attributes and lists of pieces together. A caller may keep those in memory.
const MAX_TEXT_BYTES: u64 = 512 << 20;
const MAX_FRAME_BYTES: usize = 64 << 20;
/// What may be read of files beside twice the disk's size, since a patch reads holes too.
const SPARE_CONTENT_BYTES: u64 = 4 << 30;

/// A name in a folder, with the number of its inode.
pub(crate) type Link = (Vec<u8>, u32);

/// The files on a disk, to be read in any order. Dropping it ends the confined process.
pub struct Tree<'a> {
    process: Confined<'a>,
    pub(crate) geometry: Geometry,
    entries: u64,
    text_bytes: u64,
    content_bytes: u64,
}

/// What is at a path.
#[derive(Debug)]
pub struct Listing {
    /// The thing itself.
    pub info: FileInfo,
    /// How many entries it has, if it is a folder.
    pub total: usize,
    /// The first of those, by name.
    pub entries: Vec<(OsString, FileInfo)>,
}

fn out_of_turn() -> Error {
    damaged("the reader gave an answer that was not asked for")
}

fn most_content_bytes(disk: &dyn Disk) -> u64 {
    disk.size().saturating_mul(2).saturating_add(SPARE_CONTENT_BYTES)
}

impl<'a> Tree<'a> {
    /// Runs `program`, which must call [`serve`](crate::serve), to read `disk`.
    pub fn open(program: Command, disk: &'a dyn Disk) -> Result<Self> {
        let limits = Limits { entries: MAX_ENTRIES, bytes: most_content_bytes(disk) };
        let mut process = Confined::start(program, disk, Task::Answer, limits)?;
        let Frame::Message(Message::Mounted(geometry)) = process.receive(MAX_FRAME_BYTES)? else {
            return Err(out_of_turn());
        };
        Ok(Self { process, geometry, entries: 0, text_bytes: 0, content_bytes: 0 })
    }

    /// What is at an absolute path, with at most `most` of its entries. A path that leads through
    /// anything but folders gives nothing.
    pub fn list(&mut self, path: &Path, most: usize) -> Result<Option<Listing>> {
        let Some((number, info)) = self.find(path)? else { return Ok(None) };
        let mut links = if info.kind == FileKind::Folder { self.links(number)? } else { vec![] };
        let (total, mut entries) = (links.len(), Vec::new());
        links.truncate(most);
        for batch in links.chunks(BATCH) {
            let stats = self.stat(batch.iter().map(|(_, number)| *number).collect())?;
            let names = batch.iter().map(|(name, _)| OsString::from_vec(name.clone()));
            entries.extend(names.zip(stats.into_iter().map(|stat| stat.info)));
        }
        Ok(Some(Listing { info, total, entries }))
    }

    /// Says what is at `path`. If that is a regular file, it writes at most `most` of its bytes.
    pub fn copy(&mut self, path: &Path, most: u64, to: &mut dyn Write) -> Result<Option<FileInfo>> {
        let Some((number, info)) = self.find(path)? else { return Ok(None) };
        if info.kind == FileKind::File {
            let length = info.size.min(most);
            if length > self.process.disk.size() {
                let why =
                    format!("has {} bytes with its holes, more than its whole disk", info.size);
                return Err(Error::Disk(format!("the file {path:?} {why}")));
            }
            for chunk in chunks(0..length) {
                to.write_all(&self.read(number, chunk)?).map_err(Error::Output)?;
            }
        }
        Ok(Some(info))
    }

    fn find(&mut self, path: &Path) -> Result<Option<(u32, FileInfo)>> {
        let names = path.iter().skip(1).map(|name| name.as_bytes().into()).collect();
        match self.ask(&Request::Find(names))? {
            Frame::Message(Message::Number(None)) => Ok(None),
            Frame::Message(Message::Number(Some(number))) => {
                Ok(self.stat(vec![number])?.pop().map(|stat| (number, stat.info)))
            }
            _ => Err(out_of_turn()),
        }
    }

    fn ask(&mut self, request: &Request) -> Result<Frame> {
        self.process.send(request)?;
        self.process.receive(MAX_FRAME_BYTES)
    }

    /// Counts bytes that the caller may keep.
    pub(crate) fn spend_text(&mut self, bytes: usize) -> Result<()> {
        spend(&mut self.text_bytes, bytes as u64, MAX_TEXT_BYTES, "bytes of names and attributes")
    }

    /// One for each of `numbers`, in their order.
    pub(crate) fn stat(&mut self, numbers: Vec<u32>) -> Result<Vec<Stat>> {
        let count = numbers.len();
        if count == 0 {
            return Ok(Vec::new());
        }
        let stats = match self.ask(&Request::Stat(numbers))? {
            Frame::Message(Message::Stats(stats)) if stats.len() == count => stats,
            _ => return Err(out_of_turn()),
        };
        for Stat { info, pieces, metadata } in &stats {
            if !pieces.iter().flat_map(|(range, _)| [range.start, range.end]).is_sorted() {
                return Err(damaged("the parts of a file overlap"));
            }
            let target = if let FileKind::Symlink(target) = &info.kind { target.len() } else { 0 };
            let xattrs = &info.attributes.xattrs;
            let values: usize = xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
            let ranges = metadata.as_deref().map_or(0, size_of_val) + size_of_val(&pieces[..]);
            self.spend_text(target + size_of_val(&xattrs[..]) + values + ranges)?;
        }
        Ok(stats)
    }

    /// A folder's entries, by name.
    pub(crate) fn links(&mut self, folder: u32) -> Result<Vec<Link>> {
        let (mut frame, mut links) = (self.ask(&Request::List(folder))?, Vec::new());
        while let Frame::Content(bytes) = &frame {
            self.spend_text(bytes.len())?;
            let mut rest = &bytes[..];
            while let Some(([number @ .., length], after)) = rest.split_first_chunk::<5>() {
                let name;
                (name, rest) = after.split_at_checked((*length).into()).ok_or_else(out_of_turn)?;
                spend(&mut self.entries, 1, MAX_ENTRIES, "files and folders")?;
                links.push((name.to_vec(), u32::from_le_bytes(*number)));
            }
            frame = self.process.receive(MAX_FRAME_BYTES)?;
        }
        if !matches!(frame, Frame::Message(Message::Done)) {
            return Err(out_of_turn());
        }
        links.sort_unstable();
        let is_repeated = links.windows(2).any(|pair| pair[0].0 == pair[1].0);
        if is_repeated || !links.iter().all(|(name, _)| is_plain_name(name)) {
            return Err(damaged("a folder has a bad or repeated name"));
        }
        Ok(links)
    }

    /// One of the [`chunks`] of a file.
    pub(crate) fn read(&mut self, number: u32, range: Range<u64>) -> Result<Vec<u8>> {
        let (bytes, most) = (range.end - range.start, most_content_bytes(self.process.disk));
        spend(&mut self.content_bytes, bytes, most, "bytes")?;
        let length = usize::try_from(bytes).unwrap_or(CHUNK_BYTES);
        match self.ask(&Request::Read { number, offset: range.start, length })? {
            Frame::Content(bytes) if bytes.len() == length => Ok(bytes),
            _ => Err(out_of_turn()),
        }
    }
}

/// `range`, in parts that are small enough for one read.
pub(crate) fn chunks(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range.step_by(CHUNK_BYTES).map(move |at| at..end.min(at.saturating_add(CHUNK_BYTES as u64)))
}
