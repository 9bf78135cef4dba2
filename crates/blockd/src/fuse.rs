//! Answers the kernel's FUSE requests: one flat folder of files whose sizes never change.
//!
//! RAM images live in the page cache, where the VMMs that map them share them. Disks bypass it,
//! so a write has reached its volume by the time it returns, and a cut cannot miss it.

use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, ReplyXattr, Request, WriteFlags,
};
use ortet_overlaybd::{BLOCK, to_usize};

use crate::content::{Content, Table};
use crate::drive::Drive;
use crate::error::guest_errno;
use crate::workers::{Workers, with_buffer};

/// Nothing about a file changes, and the kernel is told when one goes.
const TTL: Duration = Duration::from_secs(365 * 24 * 3600);
const MAX_WRITE: u32 = 1 << 20;
/// Page faults read ahead in the background, and the default of 16 would make guests queue.
const MAX_BACKGROUND: u16 = 1024;

pub(crate) struct ImageFs {
    table: Table,
    /// Runs the requests that may wait for a network, so that they do not block the few FUSE
    /// threads that all guests share.
    workers: Workers,
}

impl ImageFs {
    pub fn new(table: Table, workers: Workers) -> Self {
        Self { table, workers }
    }

    fn content(&self, inode: INodeNo) -> Result<Content, Errno> {
        self.table.read().get(&inode.0).cloned().ok_or(Errno::ENOENT)
    }

    /// Whether changing this range copies part of a block up from a remote layer.
    fn may_wait(&self, inode: INodeNo, offset: u64, len: u64) -> bool {
        !(offset | len).is_multiple_of(BLOCK)
            && self.content(inode).is_ok_and(|file| file.is_remote())
    }
}

fn writable(file: Result<Content, Errno>) -> Result<Arc<Drive>, Errno> {
    file?.writable().cloned().ok_or(Errno::EROFS)
}

fn answer_write(file: Result<Content, Errno>, offset: u64, data: &[u8], reply: ReplyWrite) {
    let drive = match writable(file) {
        Ok(drive) => drive,
        Err(errno) => return reply.error(errno),
    };
    let length = u32::try_from(data.len()).unwrap_or(MAX_WRITE);
    let answer = move |outcome: ortet_overlaybd::Result<()>| match outcome {
        Ok(()) => reply.written(length),
        Err(error) => reply.error(errno(error)),
    };
    match drive.write(offset, data) {
        Some(outcome) => answer(outcome),
        None => {
            let data = data.to_vec();
            drive.wait_for_room(move |drive| drive.write(offset, &data), answer);
        }
    }
}

fn errno(error: ortet_overlaybd::Error) -> Errno {
    Errno::from_i32(guest_errno(&error))
}

/// The attributes of a file, or without content those of the root.
fn attributes(ino: INodeNo, content: Option<&Content>) -> FileAttr {
    let (kind, perm, size) = match content {
        None => (FileType::Directory, 0o700, 0),
        Some(file) if file.writable().is_some() => (FileType::RegularFile, 0o666, file.size()),
        Some(file) => (FileType::RegularFile, 0o444, file.size()),
    };
    let time = SystemTime::UNIX_EPOCH;
    FileAttr {
        ino,
        size,
        // The space is taken by the layers, and `du` must not count it twice.
        blocks: 0,
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind,
        perm,
        nlink: 1,
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

fn answer_read(content: &Content, offset: u64, size: u32, reply: ReplyData) {
    let len = to_usize(content.size().saturating_sub(offset).min(size.into()));
    with_buffer(len, |buffer| match content.read(offset.min(content.size()), buffer) {
        Ok(()) => reply.data(buffer),
        Err(error) => reply.error(errno(error)),
    });
}

impl Filesystem for ImageFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Each of these only makes things faster, so a kernel may refuse it.
        let _ = config.set_max_write(MAX_WRITE);
        let _ = config.set_max_background(MAX_BACKGROUND);
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        // Without this, a loop device would have one request under way at a time.
        let _ = config.add_capabilities(InitFlags::FUSE_ASYNC_DIO);
        Ok(())
    }

    fn lookup(&self, _: &Request, _parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = || {
            let inode = INodeNo(name.to_str()?.split_once('-')?.1.parse().ok()?);
            let content = self.content(inode).ok()?;
            (*name == *content.name(inode.0)).then(|| attributes(inode, Some(&content)))
        };
        match found() {
            Some(attributes) => reply.entry(&TTL, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.content(inode) {
            Ok(content) => reply.attr(&TTL, &attributes(inode, Some(&content))),
            Err(_) if inode == INodeNo::ROOT => reply.attr(&TTL, &attributes(inode, None)),
            Err(errno) => reply.error(errno),
        }
    }

    /// Lists the images that are held.
    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        for (&inode, content) in self.table.read().range(offset..) {
            let lingering = matches!(content, Content::Ram(ram) if ram.image().is_none());
            if !lingering
                && reply.add(INodeNo(inode), inode + 1, FileType::RegularFile, content.name(inode))
            {
                break;
            }
        }
        reply.ok();
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let caching = match self.content(inode) {
            Err(errno) => return reply.error(errno),
            Ok(file) if file.writable().is_none() && flags.acc_mode() != OpenAccMode::O_RDONLY => {
                return reply.error(Errno::EROFS);
            }
            Ok(Content::Ram(_)) => FopenFlags::FOPEN_KEEP_CACHE,
            Ok(Content::Disk { .. }) => {
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
            }
        };
        reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.content(inode) {
            Ok(content) if content.is_remote() => {
                self.workers.run(move || answer_read(&content, offset, size, reply));
            }
            Ok(content) => answer_read(&content, offset, size, reply),
            Err(_) => reply.error(Errno::EIO),
        }
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let file = self.content(inode);
        if !self.may_wait(inode, offset, data.len() as u64) {
            return answer_write(file, offset, data, reply);
        }
        let data = data.to_vec();
        self.workers.run(move || answer_write(file, offset, &data, reply));
    }

    /// There is nothing to sync: a write has reached its volume when it returns.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let zeroing = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE;
        // Disks are thin, so space cannot be set aside.
        if mode & zeroing.bits() == 0 {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let keep_size = mode & FallocateFlags::FALLOC_FL_KEEP_SIZE.bits() != 0;
        let zero = move |drive: &Drive| match drive.volume.size().saturating_sub(offset) {
            0 if keep_size => Some(Ok(())),
            room if keep_size => drive.zero(offset, len.min(room)),
            _ => drive.zero(offset, len),
        };
        let drive = match writable(self.content(inode)) {
            Ok(drive) => drive,
            Err(errno) => return reply.error(errno),
        };
        let finish = move |outcome: ortet_overlaybd::Result<()>| match outcome {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        };
        let answer = move || match zero(&drive) {
            Some(outcome) => finish(outcome),
            None => drive.wait_for_room(zero, finish),
        };
        if self.may_wait(inode, offset, len) { self.workers.run(answer) } else { answer() }
    }

    /// The kernel asks before a write, until it is told that there are none.
    fn getxattr(&self, _: &Request, _: INodeNo, _: &OsStr, _: u32, reply: ReplyXattr) {
        reply.error(Errno::ENOSYS);
    }
}
