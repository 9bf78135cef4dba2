//! Reads files from a guest's ext4 disk, without trusting the disk and without running the guest.
//!
//! ```text
//!  caller ─ Reader ◄── entries, content ── confined process (serve): parses ext4
//!             │    ─── ranges of bytes ──►
//!           Disk
//! ```
//!
//! Root in a guest can write any bytes to its disk, so the filesystem is parsed by a process that
//! has one socket and can do nothing else. [`Reader`] does not trust that process either: it builds
//! every path itself, and counts everything against the [`Limits`].
//!
//! No symbolic link is ever followed. A journal that was not checkpointed is replayed in memory.
//! All calls block.
//!
//! A [`Reader`] streams whole trees. A [`Tree`] asks the same process about single inodes, and a
//! [`Comparison`] of two of those finds what changed.

mod answer;
mod archive;
mod compare;
mod confine;
mod content;
mod git;
mod index;
mod inodes;
mod patch;
mod process;
mod ranges;
mod reader;
mod serve;
mod tree;
mod walk;
mod wire;

use std::io;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::archive::TarWriter;
pub use self::compare::{Aspect, Change, Comparison, MAX_CHANGES};
pub use self::index::Index;
pub use self::patch::Patch;
pub use self::reader::Reader;
pub use self::serve::serve;
pub use self::tree::{Listing, Tree};

/// The bytes of a disk that no longer changes.
pub trait Disk {
    /// Its size in bytes.
    fn size(&self) -> u64;
    /// Fills `buffer` from `offset`. The range is within the disk.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
}

/// What to read.
#[derive(Clone, Debug)]
pub struct Query {
    /// Absolute paths without `..`, counted from the disk's own root. One that does not exist, or
    /// that leads through anything but folders, gives no entry.
    pub paths: Vec<PathBuf>,
    /// Whether what is inside folders is read too.
    pub recursive: bool,
    /// Whether files come with their content. Without it, each looks like one large hole.
    pub content: bool,
    /// When to give up.
    pub limits: Limits,
}

/// How much one [`Query`] may give. More is an [`Error::Disk`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Files, folders and links.
    pub entries: u64,
    /// Bytes of content, not counting holes.
    pub bytes: u64,
}

/// A file, folder or link. Each comes after its folder, and those of one folder come by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// One of the query's paths, or a path below one.
    pub path: PathBuf,
    /// What it is.
    pub kind: Kind,
    /// Its owner, permissions and so on.
    pub attributes: Attributes,
}

/// What an [`Entry`] is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A folder.
    Folder,
    /// A regular file.
    File {
        /// Its length in bytes.
        size: u64,
        /// The ranges that are not holes, in order. Its content is these, one after another.
        data: Vec<Range<u64>>,
    },
    /// Another name of the regular file that came earlier at this path.
    HardLink(PathBuf),
    /// A symbolic link, with its target.
    Symlink(PathBuf),
    /// Something that has no content on the disk.
    Special(Special),
}

/// A file, folder or link, without its name and its content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    /// What it is.
    pub kind: FileKind,
    /// The length of a file, or of a link's target. For all else it is 0.
    pub size: u64,
    /// Its owner, permissions and so on.
    pub attributes: Attributes,
}

/// What a [`FileInfo`] describes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    /// A folder.
    Folder,
    /// A regular file.
    File,
    /// A symbolic link, with its target.
    Symlink(Vec<u8>),
    /// Something that has no content on the disk.
    Special(Special),
}

/// The kinds of special files. Devices have their major and minor numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Special {
    /// A character device.
    Character(u32, u32),
    /// A block device.
    Block(u32, u32),
    /// A named pipe.
    Fifo,
    /// A Unix socket.
    Socket,
}

/// What an inode says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// Permission bits, with the set-id and sticky bits.
    pub mode: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The last change of content: seconds since 1970, and nanoseconds after that second.
    pub modified: (i64, u32),
    /// Extended attributes and ACLs, as `getxattr` gives them.
    pub xattrs: Vec<(String, Vec<u8>)>,
}

/// Why a read failed. Only [`Error::Disk`] can be the guest's doing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What is on the disk is damaged, or is over a limit.
    #[error("{0}")]
    Disk(String),
    /// The bytes of the disk could not be had.
    #[error("cannot read the disk's layers: {0}")]
    Layers(io::Error),
    /// The confined process did not start, or was killed from outside.
    #[error("the disk reader failed: {0}")]
    Process(String),
    /// The caller's own writer failed.
    #[error("cannot store what was read: {0}")]
    Output(io::Error),
}

/// The result of a read.
pub type Result<T, E = Error> = std::result::Result<T, E>;
