//! The caller's side of a walk: checks what the confined process says, entry by entry.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::{Confined, Frame, damaged, is_plain_name, spend};
use crate::wire::{EntryLocation, Inode, Message, Task, WalkJob};
use crate::{Attributes, Disk, Entry, Error, Kind, Query, Result, TarWriter};

/// The longest path that Linux takes.
const MAX_PATH_BYTES: usize = 4095;
/// The pieces of one file that have holes between them.
const MAX_RANGES: usize = 100_000;
const MAX_FRAME_BYTES: usize = 8 << 20;
/// All paths, targets and extended attributes together. A caller may keep those in memory.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// One read of a disk, entry by entry. Dropping it ends the confined process.
pub struct Reader<'a> {
    process: Confined<'a>,
    query: &'a Query,
    /// The first of the query's paths that can still come.
    next_asked: usize,
    /// The folders above the next entry, each with the latest name in it.
    folders: Vec<(PathBuf, Vec<u8>)>,
    /// Where each file with several names came first.
    linked: HashMap<u32, PathBuf>,
    /// What is left of the current file's content.
    unread: u64,
    used: Usage,
}

#[derive(Default)]
struct Usage {
    entries: u64,
    content_bytes: u64,
    text_bytes: u64,
}

impl<'a> Reader<'a> {
    /// Runs `program`, which must call [`serve`](crate::serve), to read `disk`.
    pub fn start(program: Command, disk: &'a dyn Disk, query: &'a Query) -> Result<Self> {
        let names = |path: &PathBuf| path.iter().skip(1).map(|it| it.as_bytes().into()).collect();
        let walk = WalkJob {
            paths: query.paths.iter().map(names).collect(),
            recursive: query.recursive,
            content: query.content,
        };
        Ok(Self {
            process: Confined::start(program, disk, Task::Walk(walk), query.limits)?,
            query,
            next_asked: 0,
            folders: Vec::new(),
            linked: HashMap::new(),
            unread: 0,
            used: Usage::default(),
        })
    }

    /// The next entry, or `None` once. Content of the last one that was not copied is skipped.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        self.copy_content(&mut io::sink())?;
        match self.process.receive(MAX_FRAME_BYTES)? {
            Frame::Message(Message::Found(place, inode, attributes)) => {
                self.check(place, inode, attributes).map(Some)
            }
            Frame::Message(Message::Done) => Ok(None),
            _ => Err(damaged("a file is longer than it says")),
        }
    }

    /// Writes the content of the entry that came last, without its holes.
    pub fn copy_content(&mut self, to: &mut dyn Write) -> Result<()> {
        while self.unread > 0 {
            match self.process.receive(MAX_FRAME_BYTES)? {
                Frame::Content(bytes) if bytes.len() as u64 <= self.unread => {
                    self.unread -= bytes.len() as u64;
                    to.write_all(&bytes).map_err(Error::Output)?;
                }
                _ => return Err(damaged("a file is not as long as it says")),
            }
        }
        Ok(())
    }

    /// Writes all entries as a tar archive.
    pub fn into_tar<W: Write>(mut self, to: W) -> Result<W> {
        let mut tar = TarWriter::new(to);
        while let Some(entry) = self.next_entry()? {
            tar.append(&entry, |to| self.copy_content(to))?;
        }
        tar.finish()
    }

    fn check(
        &mut self,
        place: EntryLocation,
        inode: Inode,
        attributes: Attributes,
    ) -> Result<Entry> {
        spend(&mut self.used.entries, 1, self.query.limits.entries, "files and folders")?;
        let path = self.path_of(place)?;
        let kind = match inode {
            Inode::Folder => {
                self.folders.push((path.clone(), Vec::new()));
                Kind::Folder
            }
            Inode::File { size, data, number } => {
                self.unread = self.content_bytes(&path, size, &data)?;
                let most = self.query.limits.bytes;
                spend(&mut self.used.content_bytes, self.unread, most, "bytes")?;
                self.linked.extend(number.map(|number| (number, path.clone())));
                Kind::File { size, data }
            }
            Inode::SameAs(number) => {
                let first = self.linked.get(&number).cloned();
                Kind::HardLink(first.ok_or_else(|| damaged("a hard link leads nowhere"))?)
            }
            Inode::Symlink(target) => {
                if !(1..=MAX_PATH_BYTES).contains(&target.len()) || target.contains(&0) {
                    return Err(damaged(format_args!("the link {path:?} has no valid target")));
                }
                Kind::Symlink(OsString::from_vec(target).into())
            }
            Inode::Special(special) => Kind::Special(special),
        };
        if attributes.mode > 0o7777 || attributes.modified.1 >= 1_000_000_000 {
            return Err(damaged(format_args!("{path:?} has no valid mode or time")));
        }
        let xattrs = attributes.xattrs.iter().map(|(name, value)| name.len() + value.len());
        let target = if let Kind::Symlink(target) = &kind { target.as_os_str().len() } else { 0 };
        let text = (path.as_os_str().len() + target + xattrs.sum::<usize>()) as u64;
        spend(&mut self.used.text_bytes, text, MAX_TEXT_BYTES, "bytes of names and attributes")?;
        Ok(Entry { path, kind, attributes })
    }

    /// Names must rise within a folder, so no path comes twice, and none leads through a link.
    fn path_of(&mut self, place: EntryLocation) -> Result<PathBuf> {
        let misplaced = || damaged("a file is outside its folder");
        match place {
            EntryLocation::Asked(index) => {
                let path = self.query.paths.get(index).filter(|_| index >= self.next_asked);
                self.next_asked = index.saturating_add(1);
                self.folders.clear();
                path.cloned().ok_or_else(misplaced)
            }
            EntryLocation::Inside { depth, name } => {
                self.folders.truncate(depth.saturating_add(1));
                let (folder, latest) = self.folders.get_mut(depth).ok_or_else(misplaced)?;
                if !is_plain_name(&name) || name <= *latest {
                    return Err(damaged(format_args!("{folder:?} has a bad or repeated name")));
                }
                let path = folder.join(OsStr::from_bytes(&name));
                *latest = name;
                if path.as_os_str().len() > MAX_PATH_BYTES {
                    let top = &self.folders[0].0;
                    let why = format!("a path in {top:?} is longer than {MAX_PATH_BYTES} bytes");
                    return Err(Error::Disk(why));
                }
                Ok(path)
            }
        }
    }

    fn content_bytes(&self, path: &Path, size: u64, data: &[Range<u64>]) -> Result<u64> {
        let refuse = |why: &str| Err(Error::Disk(format!("the file {path:?} {why}")));
        if self.query.content && size > self.process.disk.size() {
            return refuse(&format!("has {size} bytes with its holes, more than its whole disk"));
        }
        if data.len() > MAX_RANGES {
            return refuse(&format!("has over {MAX_RANGES} holes"));
        }
        let edges = data.iter().flat_map(|range| [range.start, range.end]).chain([size]);
        if !edges.is_sorted() {
            return Err(damaged(format_args!("the parts of {path:?} overlap")));
        }
        Ok(data.iter().map(|range| range.end - range.start).sum())
    }
}
