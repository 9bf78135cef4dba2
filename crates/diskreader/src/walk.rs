//! The confined process: walks the filesystem, and says what it finds.

use std::collections::HashSet;
use std::error::Error;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::FromRawFd;
use std::process::ExitCode;
use std::sync::Arc;

use fs_ext4::block_io::BlockDevice;
use fs_ext4::inode::{self, Inode as RawInode};
use fs_ext4::path::EXT4_ROOT_INODE;
use fs_ext4::{Filesystem, acl, extent, file_io, xattr};

use crate::wire::{self, BYTES, CHUNK_BYTES, EntryLocation, Inode, Job, Message};
use crate::{Attributes, Special, confine};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Blocks of metadata that are kept in memory.
const CACHED_BLOCKS: usize = 1024;

/// The socket to the reader, which is standard input.
fn socket() -> ManuallyDrop<File> {
    // SAFETY: descriptor 0 is open for the whole life of the process, and this never closes it.
    ManuallyDrop::new(unsafe { File::from_raw_fd(0) })
}

fn send_message(message: &Message) -> io::Result<()> {
    wire::send_json(&*socket(), message)
}

/// The whole of the process that [`Reader::start`](crate::Reader::start) runs. Call it first thing
/// in `main`, before any thread is started.
pub fn serve() -> ExitCode {
    let work = || -> Result<()> {
        confine::confine().map_err(|error| format!("cannot give up its privileges: {error}"))?;
        let job: Job = serde_json::from_slice(&wire::receive(&*socket(), usize::MAX)?.1)?;
        send_message(&Message::Ready)?;
        let disk = Arc::new(RemoteDisk(job.disk_bytes));
        let fs = Filesystem::mount_with_cache(disk, CACHED_BLOCKS)?;
        let mut walk = Walk { fs, job: &job, linked: HashSet::new() };
        (0..job.paths.len()).try_for_each(|index| walk.tree(index))
    };
    let last = work().map_or_else(|error| Message::Failed(error.to_string()), |()| Message::Done);
    send_message(&last).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A disk of this size, which the reader reads for us.
struct RemoteDisk(u64);

impl BlockDevice for RemoteDisk {
    fn read_at(&self, mut offset: u64, buffer: &mut [u8]) -> fs_ext4::Result<()> {
        for chunk in buffer.chunks_mut(CHUNK_BYTES) {
            send_message(&Message::Read { offset, length: chunk.len() })?;
            chunk.copy_from_slice(&wire::receive(&*socket(), CHUNK_BYTES)?.1);
            offset += chunk.len() as u64;
        }
        Ok(())
    }

    fn size_bytes(&self) -> u64 {
        self.0
    }
}

/// A range of a file, and where on the disk it starts if it is in one piece there.
type Piece = (Range<u64>, Option<u64>);

struct Walk<'a> {
    fs: Filesystem,
    job: &'a Job,
    /// The files with several names whose content has been sent.
    linked: HashSet<u32>,
}

impl Walk<'_> {
    fn tree(&mut self, index: usize) -> Result<()> {
        let Some(top) = self.find(&self.job.paths[index])? else { return Ok(()) };
        let (mut pending, mut folders) =
            (vec![(EntryLocation::Asked(index), 0, top)], HashSet::new());
        while let Some((place, depth, number)) = pending.pop() {
            if !self.report(place, number)? || !self.job.recursive {
                continue;
            }
            if !folders.insert(number) {
                return Err("a folder is inside itself, or has two names".into());
            }
            let mut inside = self.fs.read_dir_ino(number)?;
            inside.retain(|entry| entry.name != b"." && entry.name != b"..");
            inside.sort_unstable_by(|a, b| b.name.cmp(&a.name));
            let place = |name| EntryLocation::Inside { depth, name };
            pending.extend(inside.into_iter().map(|it| (place(it.name), depth + 1, it.inode)));
        }
        Ok(())
    }

    fn find(&self, names: &[Vec<u8>]) -> Result<Option<u32>> {
        let mut number = EXT4_ROOT_INODE;
        for name in names {
            number = match self.fs.lookup_at(number, name) {
                Err(fs_ext4::Error::NotFound | fs_ext4::Error::NotADirectory) => return Ok(None),
                found => found?,
            };
        }
        Ok(Some(number))
    }

    /// Sends one entry with its content, and gives whether it is a folder.
    fn report(&mut self, place: EntryLocation, number: u32) -> Result<bool> {
        let (found, raw) = self.fs.read_inode_verified(number)?;
        if found.links_count == 0 {
            return Err("a folder lists a file that was deleted".into());
        }
        let (has_other_names, mut pieces) = (found.links_count > 1, Vec::new());
        let (major, minor) = device(&found);
        let kind = match found.file_type() {
            inode::S_IFDIR => Inode::Folder,
            inode::S_IFREG if has_other_names && !self.linked.insert(number) => {
                Inode::SameAs(number)
            }
            inode::S_IFREG => {
                if self.job.content {
                    pieces = self.pieces(&found)?;
                }
                let (data, number) = (joined(&pieces), has_other_names.then_some(number));
                Inode::File { size: found.size, data, number }
            }
            inode::S_IFLNK => Inode::Symlink(self.fs.read_link(number)?),
            inode::S_IFCHR => Inode::Special(Special::Character(major, minor)),
            inode::S_IFBLK => Inode::Special(Special::Block(major, minor)),
            inode::S_IFIFO => Inode::Special(Special::Fifo),
            inode::S_IFSOCK => Inode::Special(Special::Socket),
            _ => return Err("a file is of no known type".into()),
        };
        let xattrs = xattr::read_all_resolved(&self.fs, &found, &raw)?.into_iter();
        let xattrs = xattrs.filter_map(|it| match &*it.name {
            "system.posix_acl_access" | "system.posix_acl_default" => {
                Some(portable_acl(&it.value).map(|acl| (it.name, acl)))
            }
            // These are the filesystem's own.
            name if name.starts_with("system.") => None,
            _ => Some(Ok((it.name, it.value))),
        });
        let attributes = Attributes {
            mode: u32::from(found.mode) & 0o7777,
            uid: found.uid,
            gid: found.gid,
            modified: (found.mtime, found.mtime_nsec),
            xattrs: xattrs.collect::<Result<_>>()?,
        };
        send_message(&Message::Found(place, kind, attributes))?;
        pieces.into_iter().try_for_each(|piece| self.send_content(number, piece))?;
        Ok(found.is_dir())
    }

    /// The parts of a file that are not holes. Space that was allocated and never written is one.
    fn pieces(&self, file: &RawInode) -> Result<Vec<Piece>> {
        file_io::refuse_encrypted(file)?;
        let mut pieces = vec![(0..file.size, None)];
        if file.has_extents() && !file.has_inline_data() {
            let block_size = self.fs.sb.block_size();
            let bytes = |blocks: u64| blocks.saturating_mul(block_size.into());
            let extents = extent::collect_all(&file.block, &*self.fs.dev, block_size)?;
            let written = extents.into_iter().filter(|extent| !extent.uninitialized);
            let piece = |extent: extent::Extent| {
                let start = bytes(extent.logical_block.into());
                let end = file.size.min(start + bytes(extent.length.into()));
                (start..end, Some(bytes(extent.physical_block)))
            };
            pieces = written.map(piece).collect();
        }
        pieces.retain(|(range, _)| !range.is_empty());
        Ok(pieces)
    }

    fn send_content(&self, number: u32, (range, on_disk): Piece) -> Result<()> {
        for start in range.clone().step_by(CHUNK_BYTES) {
            let mut chunk = vec![0; usize::try_from(range.end - start)?.min(CHUNK_BYTES)];
            match on_disk {
                Some(at) => {
                    self.fs.dev.read_at(at.saturating_add(start - range.start), &mut chunk)?;
                }
                None if self.fs.read_ino(number, start, &mut chunk)? == chunk.len() => {}
                None => return Err("a file is shorter than it says".into()),
            }
            wire::send(&*socket(), BYTES, &chunk)?;
        }
        Ok(())
    }
}

/// An ACL as `setxattr` takes it. ext4 stores a shorter form.
fn portable_acl(stored: &[u8]) -> Result<Vec<u8>> {
    const VERSION: u32 = 2;
    let mut bytes = VERSION.to_le_bytes().to_vec();
    for entry in acl::decode(stored)? {
        bytes.extend([entry.tag as u16, entry.perm].map(u16::to_le_bytes).as_flattened());
        bytes.extend(entry.id.unwrap_or(u32::MAX).to_le_bytes());
    }
    Ok(bytes)
}

fn joined(pieces: &[Piece]) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for (range, _) in pieces {
        match ranges.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => ranges.push(range.clone()),
        }
    }
    ranges
}

/// A device's numbers are in the first word of its block map if both fit a byte, else in the second.
fn device(found: &RawInode) -> (u32, u32) {
    let words = found.block.as_chunks::<4>().0;
    match [words[0], words[1]].map(u32::from_le_bytes) {
        [0, wide] => ((wide >> 8) & 0xfff, (wide & 0xff) | ((wide >> 12) & 0xf_ff00)),
        [narrow, _] => ((narrow >> 8) & 0xff, narrow & 0xff),
    }
}
