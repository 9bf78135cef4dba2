use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use zstd::bulk::Decompressor;

use super::{Algorithm, BLOCK_SEED, FRAME, Frame, checksum};
use crate::error::ensure_intact;
use crate::source::check_inside;
use crate::{Error, ReadAt, Result, le32, to_usize};

const MAX_BLOCKS: u64 = 1 << 26;
/// How often damaged blocks are read again, from a source that can do better.
const REREADS: usize = 3;

/// How many blocks share one entry of [`Starts::groups`].
const GROUP: usize = 1024;
/// A thread does not keep a buffer that has grown beyond this.
const MAX_KEPT_BYTES: usize = 2 << 20;

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// What a thread keeps from one read to the next.
#[derive(Default)]
struct Scratch {
    /// Making a context costs more than decompressing a block.
    zstd: Decompressor<'static>,
    stored: Vec<u8>,
    /// For a block of which only a part is wanted.
    block: Vec<u8>,
}

/// Where each block starts, and where the last one ends, in little more than 4 bytes for each.
struct Starts {
    groups: Vec<u64>,
    /// The low half of each start.
    blocks: Vec<u32>,
}

#[expect(clippy::cast_possible_truncation, reason = "a group is far smaller than 4 GiB")]
impl Starts {
    fn push(&mut self, at: u64) {
        if self.blocks.len().is_multiple_of(GROUP) {
            self.groups.push(at);
        }
        self.blocks.push(at as u32);
    }

    fn get(&self, number: usize) -> u64 {
        let group = self.groups[number / GROUP];
        group + u64::from(self.blocks[number].wrapping_sub(group as u32))
    }
}

/// The first `len` bytes of a buffer, with whatever they held before.
fn room(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    buffer.resize(buffer.len().max(len), 0);
    &mut buffer[..len]
}

/// The decompressed content of a ZFile.
pub struct ZFile {
    source: Arc<dyn ReadAt>,
    frame: Frame,
    starts: Starts,
}

impl ZFile {
    /// Reads and checks the trailer and the jump table.
    pub fn open(source: Arc<dyn ReadAt>) -> Result<Self> {
        let frame =
            Frame::decode_trailer(source.read_vec(source.size().saturating_sub(FRAME), FRAME)?)?;
        let Frame { blocks, size, table_at, .. } = frame;
        let block_size = u64::from(frame.block_size);
        if blocks > MAX_BLOCKS {
            let message = format!("{blocks} ZFile blocks is over the limit of {MAX_BLOCKS}");
            return Err(Error::Unsupported(message));
        }
        ensure_intact!(
            size.div_ceil(block_size) == blocks,
            "{blocks} blocks cannot be {size} bytes"
        );

        let table = source.read_vec(table_at, blocks * 4)?;
        ensure_intact!(
            frame.table_checksum.is_none_or(|stated| stated == checksum(0, &table)),
            "its jump table fails its checksum"
        );
        let plausible = if frame.verify { 5 } else { 1 }..2 * block_size + 128;
        let mut starts =
            Starts { groups: Vec::new(), blocks: Vec::with_capacity(to_usize(blocks) + 1) };
        let mut at = FRAME;
        for entry in table.chunks_exact(4) {
            let stored = u64::from(le32(entry, 0));
            ensure_intact!(plausible.contains(&stored), "the block at {at} claims {stored} bytes");
            starts.push(at);
            at += stored;
        }
        ensure_intact!(at <= table_at, "its blocks end at {at}, past the jump table at {table_at}");
        starts.push(at);
        Ok(Self { source, frame, starts })
    }

    fn decompress(
        &self,
        zstd: &mut Decompressor,
        number: usize,
        mut stored: &[u8],
        out: &mut [u8],
    ) -> Result<()> {
        if self.frame.verify {
            let (body, sum) = stored.split_at(stored.len() - 4);
            ensure_intact!(
                checksum(BLOCK_SEED, body) == le32(sum, 0),
                "compressed block {number} fails its checksum"
            );
            stored = body;
        }
        let len = match self.frame.algorithm {
            Algorithm::Lz4 => lz4_flex::block::decompress_into(stored, out).ok(),
            Algorithm::Zstd => zstd.decompress_to_buffer(stored, out).ok(),
        };
        ensure_intact!(len == Some(out.len()), "block {number} does not decompress");
        Ok(())
    }

    /// Whether each block carries a checksum.
    pub(crate) fn has_checksums(&self) -> bool {
        self.frame.verify
    }

    /// Where the blocks that hold a range of the content are stored.
    fn stored(&self, range: &Range<u64>) -> Range<u64> {
        let block_size = u64::from(self.frame.block_size);
        let at = |number: u64| self.starts.get(to_usize(number.min(self.frame.blocks)));
        at(range.start / block_size)..at(range.end.div_ceil(block_size))
    }

    fn read_once(&self, scratch: &mut Scratch, offset: u64, buf: &mut [u8]) -> Result<()> {
        let block_size = to_usize(self.frame.block_size.into());
        let (from, to) = (to_usize(offset), to_usize(offset) + buf.len());
        let (first, end) = (from / block_size, to.div_ceil(block_size));
        let origin = self.starts.get(first);
        let stored = room(&mut scratch.stored, to_usize(self.starts.get(end) - origin));
        self.source.read_at(origin, stored)?;

        for number in first..end {
            let [a, b] = [number, number + 1].map(|n| to_usize(self.starts.get(n) - origin));
            let start = number * block_size;
            let stop = (start + block_size).min(to_usize(self.size()));
            let wanted = start.max(from)..stop.min(to);
            let out = &mut buf[wanted.start - from..wanted.end - from];
            if wanted == (start..stop) {
                self.decompress(&mut scratch.zstd, number, &stored[a..b], out)?;
            } else {
                let block = room(&mut scratch.block, stop - start);
                self.decompress(&mut scratch.zstd, number, &stored[a..b], block)?;
                out.copy_from_slice(&block[wanted.start - start..wanted.end - start]);
            }
        }
        Ok(())
    }
}

impl ReadAt for ZFile {
    fn size(&self) -> u64 {
        self.frame.size
    }

    fn read_at(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        check_inside(offset, buf.len() as u64, self.size())?;
        let range = offset..offset + buf.len() as u64;
        let (mut scratch, mut rereads) = (SCRATCH.take().unwrap_or_default(), 0..REREADS);
        let outcome = loop {
            match self.read_once(&mut scratch, offset, buf) {
                Err(Error::Corrupt(_))
                    if self.distrust(range.clone()) && rereads.next().is_some() => {}
                outcome => break outcome,
            }
        };
        if scratch.stored.len() > MAX_KEPT_BYTES {
            scratch.stored = Vec::new();
        }
        SCRATCH.set(Some(scratch));
        outcome
    }

    fn is_remote(&self) -> bool {
        self.source.is_remote()
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        self.source.prefetch(&ranges.iter().map(|range| self.stored(range)).collect::<Vec<_>>());
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.source.distrust(self.stored(&range))
    }
}
