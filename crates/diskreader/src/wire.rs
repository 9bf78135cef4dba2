//! What the reader and its confined process say to each other: frames of a tag, a length and bytes.

use std::io::{self, Read, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Attributes, FileInfo, Special};

/// The most bytes of the disk, or of a file, in one frame.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// A frame that holds JSON: a [`Job`] or a [`Request`] one way, and a [`Message`] the other.
pub(crate) const JSON: u8 = 0;
/// A frame that holds bytes: of the disk one way, and of a file the other.
pub(crate) const BYTES: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub disk_bytes: u64,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    Walk(WalkJob),
    /// Send the [`Geometry`], and then answer each [`Request`].
    Answer,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WalkJob {
    /// Each path as the names that lead to it.
    pub paths: Vec<Vec<Vec<u8>>>,
    pub recursive: bool,
    pub content: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// The process is confined, and has not seen the disk yet.
    Ready,
    /// It asks for a range of the disk.
    Read {
        offset: u64,
        length: usize,
    },
    Found(EntryLocation, Inode, Attributes),
    Mounted(Geometry),
    Number(Option<u32>),
    Stats(Vec<Stat>),
    Failed(String),
    Done,
}

/// A question about inodes, which are named by their numbers.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// The [`Message::Number`] of what these names lead to.
    Find(Vec<Vec<u8>>),
    /// The [`Message::Stats`] of these.
    Stat(Vec<u32>),
    /// A folder's entries in frames of bytes, and then [`Message::Done`]. An entry is its inode's
    /// number, the length of its name in one byte, and its name.
    List(u32),
    /// One frame with a range of a file.
    Read { number: u32, offset: u64, length: usize },
}

/// What decides where on the disk an inode is, and how it is read.
#[derive(Serialize, Deserialize)]
pub(crate) struct Geometry {
    /// The sizes of a block, an inode and a group, and the features that a reader must know.
    pub format: [u32; 4],
    /// The first block of each group's inodes.
    pub inode_tables: Vec<u64>,
    /// The ranges whose bytes come from the journal, and not from their own place on the disk.
    pub replayed: Vec<Range<u64>>,
}

/// A range of a file, and where on the disk it starts if it is in one piece there.
pub(crate) type Piece = (Range<u64>, Option<u64>);

/// An inode, with all that it was read from.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stat {
    pub info: FileInfo,
    /// Its content, without the holes, in order.
    pub pieces: Vec<Piece>,
    /// Where the rest of it is on the disk, if that is known.
    pub metadata: Option<Vec<Range<u64>>>,
}

/// Where an entry is. The process never sends a whole path, so it cannot name one that was not
/// asked for.
#[derive(Serialize, Deserialize)]
pub(crate) enum EntryLocation {
    /// At the job's path with this index.
    Asked(usize),
    /// In the latest folder that is `depth` levels below the latest of the job's paths.
    Inside { depth: usize, name: Vec<u8> },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Inode {
    Folder,
    /// Its content follows. It has a `number` if it has other names.
    File {
        size: u64,
        data: Vec<Range<u64>>,
        number: Option<u32>,
    },
    SameAs(u32),
    Symlink(Vec<u8>),
    Special(Special),
}

pub(crate) fn send(mut to: impl Write, tag: u8, bytes: &[u8]) -> io::Result<()> {
    let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
    to.write_all(&[&[tag][..], &length.to_le_bytes(), bytes].concat())
}

pub(crate) fn send_json(to: impl Write, value: &impl Serialize) -> io::Result<()> {
    send(to, JSON, &serde_json::to_vec(value)?)
}

pub(crate) fn receive(mut from: impl Read, most_bytes: usize) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 5];
    from.read_exact(&mut head)?;
    let [tag, length @ ..] = head;
    let length = u32::from_le_bytes(length) as usize;
    if length > most_bytes {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "an entry is too large"));
    }
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes).map(|()| (tag, bytes))
}
