//! Reads compressed streams and tars as data. Nothing here creates a file that an archive names.

mod blob;
mod feed;
mod fuzz;
mod member;
mod tarball;
#[cfg(test)]
mod tests;
mod unpack;

pub(crate) use blob::{Blob, DownloadProgress};
pub(crate) use feed::feed;
pub use fuzz::fuzz_archive;
pub(crate) use member::{Member, write_members};
pub(crate) use tarball::{IndexSize, Tarball};
pub(crate) use unpack::{UnpackBudget, holds_tar, unpack};

use crate::error::ArchiveError;
