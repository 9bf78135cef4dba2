//! The bytes of an LSMT stream.
//!
//! ```text
//! header | data | checksum table | index | trailer
//! ```
//!
//! The table is this crate's addition: one CRC-32C for each 4 KiB of data. No index entry points
//! into it, so other readers take it for unused data. The trailer's free text reads
//! `ortet/1 <table offset> <CRC-32C of header, index and trailer>`, in hex. The header's text is
//! the bare tag, so that damage to one of the two cannot make the layer pass for an unchecked one.

use std::ops::Range;

use uuid::Uuid;

use crate::crc::{crc32c, crc32c_append};
use crate::error::{ensure_intact, fits};
use crate::index::{self, Extent};
use crate::{BLOCK, BLOCK_LEN, Error, MAX_SIZE, ReadAt, Result, SECTOR, le64, put};

pub(crate) const MAGIC: &[u8; 24] =
    b"LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const STRUCT_SIZE: u32 = 390;

const FLAGS: usize = 28;
const INDEX_OFFSET: usize = 32;
const INDEX_ENTRIES: usize = 40;
const VIRTUAL_SIZE: usize = 48;
const UUID: Range<usize> = 56..92;
const PARENT_UUID: usize = 93;
const VERSION: usize = 132;
const TEXT: usize = 134;
const TEXT_TABLE: Range<usize> = TEXT + 8..TEXT + 24;
const TEXT_CRC: Range<usize> = TEXT + 25..TEXT + 33;
const TAG_FAMILY: &[u8] = b"ortet/";
const TAG: &[u8; 8] = b"ortet/1 ";

const IS_HEADER: u8 = 1;
const IS_DATA: u8 = 2;
const IS_SEALED: u8 = 4;

const ENTRY: u64 = 16;
const MAX_ENTRIES: u64 = 1 << 24;
/// The longest entry that keeps 4 KiB alignment.
const MAX_RUN: u64 = 16376 * SECTOR;
/// The position of an entry that only pads the index.
const PADDING: u64 = (1 << 50) - 1;
const ZEROED: u64 = 1 << 55;

/// What a header says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub uuid: Uuid,
    pub size: u64,
    /// False for a layer that began as an upper.
    pub sealed: bool,
}

impl Header {
    pub fn new(uuid: Uuid, size: u64, sealed: bool) -> Result<Self> {
        check_size(size)?;
        Ok(Self { uuid, size: size.next_multiple_of(BLOCK), sealed })
    }

    pub fn encode(&self) -> [u8; BLOCK_LEN] {
        let mut block = [0; BLOCK_LEN];
        put(&mut block, 0, MAGIC);
        put(&mut block, MAGIC.len(), &STRUCT_SIZE.to_le_bytes());
        block[FLAGS] = IS_HEADER | IS_DATA | if self.sealed { IS_SEALED } else { 0 };
        put(&mut block, VIRTUAL_SIZE, &self.size.to_le_bytes());
        put(&mut block, UUID.start, format!("{:X}", self.uuid).as_bytes());
        put(&mut block, PARENT_UUID, Uuid::nil().to_string().as_bytes());
        put(&mut block, VERSION, &[1, 1]);
        put(&mut block, TEXT, TAG);
        block
    }

    /// Reads back the header of an upper.
    pub fn decode_unsealed(block: &[u8; BLOCK_LEN]) -> Result<Self> {
        let uuid = Uuid::try_parse_ascii(&block[UUID]).unwrap_or_default();
        let header = Self::new(uuid, le64(block, VIRTUAL_SIZE), false)?;
        ensure_intact!(header.encode() == *block, "it does not start with the header of an upper");
        Ok(header)
    }

    /// All that follows the data: `crcs` has one checksum for each of its blocks.
    pub fn tail(&self, crcs: &[u32], extents: impl Iterator<Item = Extent>) -> Result<Vec<u8>> {
        let table_at = BLOCK + crcs.len() as u64 * BLOCK;
        let mut tail: Vec<u8> = crcs.iter().flat_map(|crc| crc.to_le_bytes()).collect();
        tail.resize(tail.len().next_multiple_of(BLOCK_LEN), 0);

        let index_start = tail.len();
        for extent in extents {
            for start in (extent.start..extent.end()).step_by(crate::to_usize(MAX_RUN)) {
                let run = extent.clip(start, start + MAX_RUN);
                // Other readers want even a zeroed entry to point into the data.
                let high =
                    if run.is_zeroed() { ZEROED | (BLOCK / SECTOR) } else { run.at / SECTOR };
                tail.extend(((run.start / SECTOR) | ((run.len / SECTOR) << 50)).to_le_bytes());
                tail.extend(high.to_le_bytes());
            }
        }
        while !tail.len().is_multiple_of(BLOCK_LEN) {
            tail.extend(u128::from(PADDING).to_le_bytes());
        }
        let entries = (tail.len() - index_start) as u64 / ENTRY;
        check_entries(entries)?;

        let header = self.encode();
        let mut trailer = header;
        trailer[FLAGS] = IS_DATA | IS_SEALED;
        put(&mut trailer, INDEX_OFFSET, &(table_at + index_start as u64).to_le_bytes());
        put(&mut trailer, INDEX_ENTRIES, &entries.to_le_bytes());
        put(&mut trailer, TEXT_TABLE.start, format!("{table_at:016x} ").as_bytes());
        let checksum = metadata_checksum(&header, &tail[index_start..], &trailer);
        put(&mut trailer, TEXT_CRC.start, checksum.as_bytes());
        tail.extend(trailer);
        Ok(tail)
    }
}

/// What a sealed stream says about itself.
pub(crate) struct Metadata {
    pub size: u64,
    pub index: Vec<Extent>,
    /// Where the data ends and the checksum table starts, if there is one.
    pub table_at: Option<u64>,
}

impl Metadata {
    pub fn read(stream: &dyn ReadAt) -> Result<Self> {
        let len = stream.size();
        check_size(len)?;
        ensure_intact!(len >= 2 * BLOCK, "{len} bytes cannot hold a header and a trailer");
        let header = stream.read_vec(0, BLOCK)?;
        let trailer = stream.read_vec(len - BLOCK, BLOCK)?;
        let is =
            |block: &[u8], mask, flags| block.starts_with(MAGIC) && block[FLAGS] & mask == flags;
        ensure_intact!(is(&header, IS_HEADER, IS_HEADER), "it has no LSMT header");
        ensure_intact!(
            is(&trailer, IS_HEADER | IS_DATA | IS_SEALED, IS_DATA | IS_SEALED),
            "it does not end with the trailer of a sealed layer"
        );

        let (index_at, entries) = (le64(&trailer, INDEX_OFFSET), le64(&trailer, INDEX_ENTRIES));
        check_entries(entries)?;
        ensure_intact!(
            index_at >= BLOCK && fits(index_at, entries * ENTRY, len - BLOCK),
            "an index of {entries} entries at {index_at} does not fit its {len} bytes"
        );
        let index = stream.read_vec(index_at, entries * ENTRY)?;
        let table_at = verify(&header, &index, &trailer, index_at)?;
        let size = le64(&trailer, VIRTUAL_SIZE);
        check_size(size)?;
        Ok(Self { size, index: decode_index(&index, table_at.unwrap_or(index_at))?, table_at })
    }
}

fn check_size(size: u64) -> Result<()> {
    if size > MAX_SIZE {
        return Err(Error::Unsupported(format!("{size} bytes is over the limit of {MAX_SIZE}")));
    }
    Ok(())
}

fn check_entries(entries: u64) -> Result<()> {
    if entries > MAX_ENTRIES {
        let message = format!("{entries} index entries is over the limit of {MAX_ENTRIES}");
        return Err(Error::Unsupported(message));
    }
    Ok(())
}

fn metadata_checksum(header: &[u8], index: &[u8], trailer: &[u8]) -> String {
    let parts = [index, &trailer[..TEXT_CRC.start], &trailer[TEXT_CRC.end..]];
    format!("{:08x}", parts.into_iter().fold(crc32c(header), crc32c_append))
}

/// Checks the metadata of a layer that has checksums, and gives the position of its table.
fn verify(header: &[u8], index: &[u8], trailer: &[u8], index_at: u64) -> Result<Option<u64>> {
    let texts = [&header[TEXT..], &trailer[TEXT..]];
    if !texts.iter().any(|text| text.starts_with(TAG_FAMILY)) {
        return Ok(None);
    }
    if !texts.iter().any(|text| text.starts_with(TAG)) {
        return Err(Error::Unsupported("its checksums were written by a newer version".into()));
    }
    ensure_intact!(
        metadata_checksum(header, index, trailer).as_bytes() == &trailer[TEXT_CRC],
        "its header, index and trailer do not match their checksum"
    );
    let digits = String::from_utf8_lossy(&trailer[TEXT_TABLE]);
    let table_at = u64::from_str_radix(&digits, 16).unwrap_or(0);
    ensure_intact!(
        table_at >= BLOCK
            && table_at.is_multiple_of(BLOCK)
            && fits(table_at, (table_at / BLOCK - 1) * 4, index_at),
        "its checksum table cannot be at {digits:?}"
    );
    Ok(Some(table_at))
}

fn decode_index(bytes: &[u8], data_end: u64) -> Result<Vec<Extent>> {
    let mut index = Vec::new();
    let mut previous_end = 0;
    for entry in bytes.chunks_exact(crate::to_usize(ENTRY)) {
        let (low, high) = (le64(entry, 0), le64(entry, 8));
        let (start, len) = ((low & PADDING) * SECTOR, (low >> 50) * SECTOR);
        if low & PADDING == PADDING || len == 0 {
            continue;
        }
        ensure_intact!(start >= previous_end, "its index is out of order at offset {start}");
        previous_end = start + len;
        let at = (high & (ZEROED - 1)) * SECTOR;
        if high & ZEROED != 0 {
            index::push(&mut index, Extent::zeroed(start, len));
        } else {
            ensure_intact!(
                at >= BLOCK && fits(at, len, data_end),
                "its index maps offset {start} to {at}, outside its data"
            );
            index::push(&mut index, Extent::data(start, len, at));
        }
    }
    Ok(index)
}

/// Checks whole blocks read from position `at` of a stream against their checksums.
pub(crate) fn verify_blocks(
    at: u64,
    blocks: &[u8],
    mut expected: impl FnMut(usize) -> Result<u32>,
) -> Result<()> {
    for (number, block) in (block_number(at)..).zip(blocks.chunks(BLOCK_LEN)) {
        ensure_intact!(
            crc32c(block) == expected(number)?,
            "data block {number} fails its checksum"
        );
    }
    Ok(())
}

/// The place in the checksum table of the block at position `at` of a stream.
pub(crate) fn block_number(at: u64) -> usize {
    crate::to_usize(at / BLOCK - 1)
}

/// Fills `buf` from position `at` through `read`, which only takes whole blocks.
pub(crate) fn read_aligned(
    mut at: u64,
    mut buf: &mut [u8],
    read: impl Fn(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    while !buf.is_empty() {
        let skip = crate::to_usize(at % BLOCK);
        let len = if skip == 0 && buf.len() >= BLOCK_LEN {
            let len = buf.len() - buf.len() % BLOCK_LEN;
            read(at, &mut buf[..len]).map(|()| len)?
        } else {
            // Two, so that a read of one block's length is one read, wherever it starts.
            let mut blocks = [0; 2 * BLOCK_LEN];
            let len = buf.len().min(blocks.len() - skip);
            read(at - at % BLOCK, &mut blocks[..(skip + len).next_multiple_of(BLOCK_LEN)])?;
            buf[..len].copy_from_slice(&blocks[skip..][..len]);
            len
        };
        (at, buf) = (at + len as u64, &mut buf[len..]);
    }
    Ok(())
}
