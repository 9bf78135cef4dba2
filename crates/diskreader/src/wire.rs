//! What the reader and its confined process say to each other: frames of a tag, a length and bytes.

use std::io::{self, Read, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Attributes, Special};

/// The most bytes of the disk, or of a file, in one frame.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// A frame that holds JSON: a [`Job`] one way, and a [`Message`] the other.
pub(crate) const JSON: u8 = 0;
/// A frame that holds bytes: of the disk one way, and of a file the other.
pub(crate) const BYTES: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub disk_bytes: u64,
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
    Failed(String),
    Done,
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
