//! The overlaybd layer format: read, write, seal and merge.
//!
//! ```text
//! [tar wrapper] > [ZFile] > LSMT > the blocks of a disk or of RAM
//! ```
//!
//! A [`Layer`] is one sealed file, and an [`Image`] is a stack of them under one merged index.
//! A [`Volume`] makes an image writable by putting an [`Upper`] on it, which is later sealed in
//! place into one more layer. A [`LayerWriter`] streams out a layer whose content is known,
//! and a [`PageWriter`] takes the blocks of one from many threads.
//!
//! LSMT has no checksums, so the layers written here carry their own, in places that other
//! readers ignore. Every read of such a layer is verified.

mod batch;
mod crc;
mod error;
mod image;
mod index;
mod layer;
mod lsmt;
mod page_writer;
mod runs;
mod source;
#[cfg(test)]
mod tests;
mod upper;
mod upper_log;
mod volume;
pub mod wrapper;
mod writer;
mod written;
pub mod zfile;

pub use error::{Error, Result};
pub use image::Image;
pub use layer::Layer;
pub use page_writer::PageWriter;
pub use source::{FileSource, ReadAt};
pub use upper::Upper;
pub use volume::{Progress, Volume};
pub use writer::LayerWriter;

/// The unit of an LSMT index, in bytes.
pub const SECTOR: u64 = 512;
/// The unit of checksums, of zero detection and of an upper's allocation, in bytes.
pub const BLOCK: u64 = 4096;
/// The deepest stack that the format allows.
pub const MAX_LAYERS: usize = 255;
/// The largest image, and the largest layer before compression, in bytes.
pub const MAX_SIZE: u64 = 1 << 42;

const BLOCK_LEN: usize = to_usize(BLOCK);

/// Converts a size or an offset for use as an index.
#[expect(clippy::cast_possible_truncation, reason = "only 64-bit targets compile")]
pub const fn to_usize(value: u64) -> usize {
    const { assert!(usize::BITS == 64) };
    value as usize
}

fn is_zero_block(bytes: &[u8]) -> bool {
    bytes == [0; BLOCK_LEN]
}

fn le32(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]))
}

fn le64(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]))
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}
