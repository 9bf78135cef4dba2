//! The caller's side: starts the confined process, reads the disk for it, and checks what it says.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader, ErrorKind, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::confine::{CPU_SECONDS, MEMORY_MIB};
use crate::wire::{self, BYTES, CHUNK_BYTES, EntryLocation, Inode, Job, Message};
use crate::{Attributes, Disk, Entry, Error, Kind, Query, Result, TarWriter};

/// The longest path that Linux takes.
const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;
/// The pieces of one file that have holes between them.
const MAX_RANGES: usize = 100_000;
const MAX_FRAME_BYTES: usize = 8 << 20;
/// All paths, targets and extended attributes together. A caller may keep those in memory.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// What may be read of the disk beside content: for its journal and tables, and for each entry.
const METADATA_BYTES: u64 = 1 << 30;
const ENTRY_METADATA_BYTES: u64 = 16 << 10;

/// The process's CPU time runs out long before this, unless it has stopped working.
const LONGEST_SILENCE: Duration = Duration::from_secs(10 * CPU_SECONDS);

/// One read of a disk, entry by entry. Dropping it ends the confined process.
pub struct Reader<'a> {
    process: Child,
    socket: BufReader<UnixStream>,
    disk: &'a dyn Disk,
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
    disk_bytes: u64,
}

enum Frame {
    Message(Message),
    Content(Vec<u8>),
}

fn damaged(why: impl std::fmt::Display) -> Error {
    Error::Disk(format!("the filesystem is damaged: {why}"))
}

/// Adds `more` to `used`, up to `limit` of `what`.
fn spend(used: &mut u64, more: u64, limit: u64, what: &str) -> Result<()> {
    *used = used.saturating_add(more);
    if *used > limit {
        return Err(Error::Disk(format!("the paths hold more than the limit of {limit} {what}")));
    }
    Ok(())
}

impl<'a> Reader<'a> {
    /// Runs `program`, which must call [`serve`](crate::serve), to read `disk`.
    pub fn start(mut program: Command, disk: &'a dyn Disk, query: &'a Query) -> Result<Self> {
        let failed = |error: io::Error| Error::Process(error.to_string());
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        ours.set_read_timeout(Some(LONGEST_SILENCE)).map_err(failed)?;
        ours.set_write_timeout(Some(LONGEST_SILENCE)).map_err(failed)?;
        program.env_clear().current_dir("/").process_group(0);
        program.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let process = program.spawn().map_err(failed)?;
        // It holds the other end of the socket, whose closing tells us that the process has ended.
        drop(program);
        let mut reader = Self {
            process,
            socket: BufReader::new(ours),
            disk,
            query,
            next_asked: 0,
            folders: Vec::new(),
            linked: HashMap::new(),
            unread: 0,
            used: Usage::default(),
        };
        let names = |path: &PathBuf| path.iter().skip(1).map(|it| it.as_bytes().into()).collect();
        let job = Job {
            disk_bytes: disk.size(),
            paths: query.paths.iter().map(names).collect(),
            recursive: query.recursive,
            content: query.content,
        };
        // If this fails, the process has ended, and its answer says why.
        let _ = wire::send_json(reader.socket.get_ref(), &job);
        // The process has not seen the disk yet, so no failure up to here is the disk's.
        let (_, answer) = wire::receive(&mut reader.socket, MAX_FRAME_BYTES).map_err(failed)?;
        match serde_json::from_slice(&answer) {
            Ok(Message::Ready) => Ok(reader),
            Ok(Message::Failed(why)) => Err(Error::Process(why)),
            _ => Err(Error::Process("it gave no greeting".into())),
        }
    }

    /// The next entry, or `None` once. Content of the last one that was not copied is skipped.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        self.copy_content(&mut io::sink())?;
        match self.receive()? {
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
            match self.receive()? {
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

    /// Answers the process's reads, until it has something else to say.
    fn receive(&mut self) -> Result<Frame> {
        loop {
            let frame = wire::receive(&mut self.socket, MAX_FRAME_BYTES);
            let (tag, bytes) = frame.map_err(|error| self.why_it_ended(&error))?;
            if tag == BYTES {
                return Ok(Frame::Content(bytes));
            }
            match serde_json::from_slice(&bytes).map_err(damaged)? {
                Message::Read { offset, length } => self.serve_read(offset, length)?,
                Message::Failed(why) => {
                    return Err(damaged(format!("{:.200}", why.escape_debug().to_string())));
                }
                message => return Ok(Frame::Message(message)),
            }
        }
    }

    fn serve_read(&mut self, offset: u64, length: usize) -> Result<()> {
        if length > CHUNK_BYTES || offset.saturating_add(length as u64) > self.disk.size() {
            return Err(damaged("it points beyond the end of the disk"));
        }
        let (limits, used) = (self.query.limits, &mut self.used.disk_bytes);
        let metadata = limits.entries.saturating_mul(ENTRY_METADATA_BYTES);
        let most = limits.bytes.saturating_add(metadata).saturating_add(METADATA_BYTES);
        spend(used, length.max(512) as u64, most, "bytes with their metadata")?;
        let mut bytes = vec![0; length];
        self.disk.read(offset, &mut bytes).map_err(Error::Layers)?;
        wire::send(self.socket.get_ref(), BYTES, &bytes).map_err(|error| self.why_it_ended(&error))
    }

    /// A disk can make the process crash or use up its limits, but cannot have it killed.
    fn why_it_ended(&mut self, error: &io::Error) -> Error {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {}
            ErrorKind::InvalidData => return damaged(error),
            _ => return Error::Process(error.to_string()),
        }
        match self.process.wait().map(|status| (status.signal(), status)) {
            Ok((Some(libc::SIGXCPU), _)) => {
                Error::Disk(format!("the filesystem takes over {CPU_SECONDS} s of CPU to read"))
            }
            Ok((None | Some(libc::SIGSYS | libc::SIGSEGV | libc::SIGABRT), _)) => damaged(
                format_args!("it crashed the reader, or needs over {MEMORY_MIB} MiB to be read"),
            ),
            Ok((_, status)) => Error::Process(status.to_string()),
            Err(error) => Error::Process(error.to_string()),
        }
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
                let is_plain = name.len() <= MAX_NAME_BYTES
                    && !matches!(&name[..], b"." | b"..")
                    && !name.iter().any(|byte| matches!(byte, b'/' | 0));
                if !is_plain || name <= *latest {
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
        if self.query.content && size > self.disk.size() {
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

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        // Neither can fail in a way that leaves the process running.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
