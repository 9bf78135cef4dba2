//! Reads compressed streams and tars as data. Nothing here creates a file that an archive names.

mod blob;
mod feed;
mod fuzz;
mod member;
mod tarball;
#[cfg(test)]
mod tests;
mod unpack;

use std::io;
use std::path::PathBuf;

pub(crate) use blob::{Arrival, Blob};
pub(crate) use feed::feed;
pub use fuzz::fuzz_archive;
pub(crate) use member::{Member, write_members};
pub(crate) use tarball::Tarball;
pub(crate) use unpack::{Allowance, holds_tar, unpack};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ArchiveError {
    #[error("cannot open {}: {cause}", path.display())]
    Open { path: PathBuf, cause: io::Error },
    #[error("the archive is damaged, or is not a tar: {0}")]
    Damaged(io::Error),
    #[error("cannot pass the archive on: {0}")]
    Output(io::Error),
    #[error("it unpacks to more than {} GiB (the node's image.max_unpacked_gb)", .0 >> 30)]
    TooLarge(u64),
    #[error("refused as a decompression bomb: {packed} bytes unpack to more than {most}")]
    Bomb { packed: u64, most: u64 },
    #[error("the archive's entry {0:?} has a '..' in its path")]
    Escapes(PathBuf),
    #[error("the archive's entry {path:?} {problem}")]
    Entry { path: PathBuf, problem: &'static str },
    #[error("the archive has over {entries} entries or {} MiB of names", .bytes >> 20)]
    TooManyEntries { entries: usize, bytes: usize },
    #[error("wrong digest: expected {expected}, but the content has {actual}")]
    Digest { expected: String, actual: String },
}
