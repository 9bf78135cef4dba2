//! ZFile: compression that keeps random access.
//!
//! ```text
//! header | blocks, each compressed alone and followed by its checksum | jump table | trailer
//! ```

mod reader;
mod recipe;
mod writer;

pub use reader::ZFile;
pub use recipe::Recipe;
pub use writer::ZFileWriter;

use crate::error::ensure_intact;
use crate::{Error, Result, le32, le64, put};

pub(crate) const MAGIC: &[u8; 24] = b"ZFile\x00\x01\x00tuji.yyf@Alibaba";
const STRUCT_SIZE: u32 = 96;
const FRAME_LEN: usize = 512;
const FRAME: u64 = FRAME_LEN as u64;
const MAX_BLOCK_SIZE: u32 = 65536;
/// Where the checksum of a block starts from. The other checksums start from 0.
const BLOCK_SEED: u32 = 100_007;

const CHECKSUM: usize = 28;
const FLAGS: usize = 32;
const TABLE_OFFSET: usize = 40;
const TABLE_ENTRIES: usize = 48;
const SIZE: usize = 56;
const TABLE_CHECKSUM: usize = 64;
const BLOCK_SIZE: usize = 72;
const ALGORITHM: usize = 76;
const USE_DICTIONARY: usize = 78;
const DICTIONARY_SIZE: usize = 84;
const VERIFY: usize = 88;

const IS_HEADER: u8 = 1;
const IS_DATA: u8 = 2;
const IS_SEALED: u8 = 4;
const HAS_CHECKSUMS: u8 = 16;

/// How blocks are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Bare LZ4 blocks.
    Lz4 = 1,
    /// One zstd frame for each block.
    Zstd = 2,
}

/// The content of a header or a trailer.
#[derive(Clone, Copy)]
struct Frame {
    table_at: u64,
    blocks: u64,
    size: u64,
    /// Old files have none.
    table_checksum: Option<u32>,
    block_size: u32,
    algorithm: Algorithm,
    /// Whether each block is followed by a checksum.
    verify: bool,
}

impl Frame {
    fn encode(&self, role: u8) -> [u8; FRAME_LEN] {
        let mut bytes = [0; FRAME_LEN];
        put(&mut bytes, 0, MAGIC);
        put(&mut bytes, MAGIC.len(), &STRUCT_SIZE.to_le_bytes());
        bytes[FLAGS] = role | IS_DATA | HAS_CHECKSUMS;
        put(&mut bytes, TABLE_OFFSET, &self.table_at.to_le_bytes());
        put(&mut bytes, TABLE_ENTRIES, &self.blocks.to_le_bytes());
        put(&mut bytes, SIZE, &self.size.to_le_bytes());
        put(&mut bytes, TABLE_CHECKSUM, &self.table_checksum.unwrap_or(0).to_le_bytes());
        put(&mut bytes, BLOCK_SIZE, &self.block_size.to_le_bytes());
        bytes[ALGORITHM] = self.algorithm as u8;
        bytes[VERIFY] = self.verify.into();
        let sum = checksum(0, &bytes);
        put(&mut bytes, CHECKSUM, &sum.to_le_bytes());
        bytes
    }

    fn decode_trailer(mut bytes: Vec<u8>) -> Result<Self> {
        let flags = bytes[FLAGS];
        ensure_intact!(
            bytes.starts_with(MAGIC) && flags & (IS_HEADER | IS_SEALED) == IS_SEALED,
            "it does not end with a ZFile trailer"
        );
        let checked = flags & HAS_CHECKSUMS != 0;
        let stated = le32(&bytes, CHECKSUM);
        put(&mut bytes, CHECKSUM, &[0; 4]);
        ensure_intact!(
            !checked || checksum(0, &bytes) == stated,
            "its ZFile trailer fails its checksum"
        );
        if bytes[USE_DICTIONARY] != 0 || le32(&bytes, DICTIONARY_SIZE) != 0 {
            return Err(Error::Unsupported("it is compressed with a dictionary".into()));
        }
        let algorithm = match bytes[ALGORITHM] {
            1 => Algorithm::Lz4,
            2 => Algorithm::Zstd,
            other => return Err(Error::Unsupported(format!("compression algorithm {other}"))),
        };
        Ok(Self {
            table_at: le64(&bytes, TABLE_OFFSET),
            blocks: le64(&bytes, TABLE_ENTRIES),
            size: le64(&bytes, SIZE),
            table_checksum: checked.then(|| le32(&bytes, TABLE_CHECKSUM)),
            block_size: check_block_size(le32(&bytes, BLOCK_SIZE))?,
            algorithm,
            verify: bytes[VERIFY] != 0,
        })
    }
}

fn check_block_size(size: u32) -> Result<u32> {
    if !size.is_power_of_two() || size > MAX_BLOCK_SIZE {
        let message = format!("ZFile blocks of {size} bytes, not a power of two up to 64 KiB");
        return Err(Error::Unsupported(message));
    }
    Ok(size)
}

/// CRC-32C without its initial and final inversion.
pub(crate) fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    !crate::crc::crc32c_append(!seed, bytes)
}
