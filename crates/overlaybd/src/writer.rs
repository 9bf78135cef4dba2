//! Streams out a layer whose content arrives in order.

use std::io::Write;

use uuid::Uuid;

use crate::crc::{crc32c, crc32c_append};
use crate::error::check_range;
use crate::index::{self, Extent};
use crate::lsmt::Header;
use crate::{BLOCK, BLOCK_LEN, Error, Result, SECTOR, is_zero_block, to_usize};

/// Writes a sealed layer in one pass. After an error the output is of no use.
///
/// Ranges are whole sectors, and come in ascending order.
pub struct LayerWriter<W> {
    out: W,
    header: Header,
    index: Vec<Extent>,
    /// The last checksum is a running one, until its block is full.
    crcs: Vec<u32>,
    position: u64,
}

impl<W: Write> LayerWriter<W> {
    /// Starts a layer of an image of `size` bytes.
    pub fn new(mut out: W, uuid: Uuid, size: u64) -> Result<Self> {
        let header = Header::new(uuid, size, true)?;
        out.write_all(&header.encode())?;
        Ok(Self { out, header, index: Vec::new(), crcs: Vec::new(), position: BLOCK })
    }

    /// Adds data. Each aligned 4 KiB of zeros becomes a zeroed range, and takes no space.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.check(offset, data.len() as u64)?;
        let mut stored = 0;
        let mut next = to_usize(offset.next_multiple_of(BLOCK) - offset);
        while let Some(block) = data.get(next..next + BLOCK_LEN) {
            if is_zero_block(block) {
                self.store(offset + stored as u64, &data[stored..next])?;
                index::push(&mut self.index, Extent::zeroed(offset + next as u64, BLOCK));
                stored = next + BLOCK_LEN;
            }
            next += BLOCK_LEN;
        }
        self.store(offset + stored as u64, &data[stored..])
    }

    /// Adds a range that reads as zeros, whatever the layers below hold.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<()> {
        self.check(offset, len)?;
        if len > 0 {
            index::push(&mut self.index, Extent::zeroed(offset, len));
        }
        Ok(())
    }

    /// Writes the checksums, the index and the trailer, and flushes the output.
    pub fn finish(mut self) -> Result<W> {
        let padding = self.position.next_multiple_of(BLOCK) - self.position;
        self.append(&[0; BLOCK_LEN][..to_usize(padding)])?;
        self.out.write_all(&self.header.tail(&self.crcs, self.index.into_iter())?)?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn check(&self, offset: u64, len: u64) -> Result<()> {
        if self.index.last().is_some_and(|last| offset < last.end()) {
            return Err(Error::BadRange { offset, len, problem: "are not in ascending order" });
        }
        check_range(offset, len, SECTOR, self.header.size)
    }

    fn store(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        if !data.is_empty() {
            index::push(&mut self.index, Extent::data(offset, data.len() as u64, self.position));
        }
        self.append(data)
    }

    fn append(&mut self, data: &[u8]) -> Result<()> {
        self.out.write_all(data)?;
        let room = to_usize(self.position.next_multiple_of(BLOCK) - self.position);
        let (rest_of_block, new_blocks) = data.split_at(room.min(data.len()));
        if let Some(last) = self.crcs.last_mut() {
            *last = crc32c_append(*last, rest_of_block);
        }
        self.crcs.extend(new_blocks.chunks(BLOCK_LEN).map(crc32c));
        self.position += data.len() as u64;
        Ok(())
    }
}
