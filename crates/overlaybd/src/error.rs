use std::io;

use crate::MAX_LAYERS;

/// What can go wrong with a layer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file or other source beneath the layer failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The bytes are not what the format or a checksum requires.
    #[error("the layer is truncated or corrupt: {0}")]
    Corrupt(String),
    /// The layer may be sound, but uses something that this version cannot handle.
    #[error("the layer is not supported: {0}")]
    Unsupported(String),
    /// The caller named a range that the operation does not allow.
    #[error("{len} bytes at offset {offset} {problem}")]
    BadRange {
        /// Where the range starts.
        offset: u64,
        /// Its length.
        len: u64,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A stack would be deeper than the format allows.
    #[error("a stack holds at most {MAX_LAYERS} layers")]
    TooDeep,
    /// The volume was discarded.
    #[error("the volume is closed")]
    Closed,
}

/// The result of an operation on layers.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Fails with [`Error::Corrupt`] and a formatted message, unless the condition holds.
macro_rules! ensure_intact {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Corrupt(format!($($message)+)));
        }
    };
}
pub(crate) use ensure_intact;

/// Whether `len` bytes at `offset` end at or before `size`.
pub(crate) fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset.checked_add(len).is_some_and(|end| end <= size)
}

/// Refuses a range that is not made of whole `unit`s inside `size`.
pub(crate) fn check_range(offset: u64, len: u64, unit: u64, size: u64) -> Result<()> {
    let problem = if !fits(offset, len, size) {
        "go past the end of the image"
    } else if !offset.is_multiple_of(unit) || !len.is_multiple_of(unit) {
        "are not aligned"
    } else {
        return Ok(());
    };
    Err(Error::BadRange { offset, len, problem })
}
