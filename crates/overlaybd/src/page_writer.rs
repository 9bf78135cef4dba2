//! Writes a layer whose blocks arrive in any order, from many threads, and perhaps more than once.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use uuid::Uuid;

use crate::crc::crc32c;
use crate::error::check_range;
use crate::index::{self, Extent};
use crate::lsmt::{Header, block_number};
use crate::runs::Runs;
use crate::{BLOCK, BLOCK_LEN, Result, is_zero_block, to_usize};

/// Writes a sealed layer of whole 4 KiB blocks to a file. After an error the file is of no use.
///
/// As in an [`Upper`](crate::Upper), a block is appended when it first comes and overwritten in
/// place afterwards. Only the choice of places takes a lock, and not the checksums or the writes.
pub struct PageWriter {
    header: Header,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    runs: Runs,
    /// One checksum for each block of data.
    crcs: Vec<u32>,
}

/// Where the blocks of one batch go. Each extent starts at an offset in the batch.
#[derive(Default)]
struct Places {
    rewritten: Vec<Extent>,
    /// These lie end to end in the file.
    appended: Vec<Extent>,
}

impl PageWriter {
    /// Starts a layer of an image of `size` bytes, in an empty file.
    pub fn new(file: &File, uuid: Uuid, size: u64) -> Result<Self> {
        let header = Header::new(uuid, size, true)?;
        file.write_all_at(&header.encode(), 0)?;
        Ok(Self { header, table: Mutex::default() })
    }

    /// Adds a batch of disjoint `ranges`, whose content lies end to end in `data`, and gives the
    /// part of the file that it appended. New blocks of zeros take no space. Calls that overlap in
    /// time must not share a block.
    ///
    /// `data` is scrambled. If it is aligned to 4 KiB, `file` may be open for direct I/O.
    pub fn write(&self, file: &File, ranges: &[Range<u64>], data: &mut [u8]) -> Result<Range<u64>> {
        let mut bytes = 0;
        for range in ranges {
            check_range(range.start, range.end - range.start, BLOCK, self.header.size)?;
            bytes += range.end - range.start;
        }
        assert_eq!(bytes, data.len() as u64, "the ranges do not match their data");
        let checksum = |block| (!is_zero_block(block)).then(|| crc32c(block));
        let crcs: Vec<_> = data.chunks(BLOCK_LEN).map(checksum).collect();
        let Places { rewritten, appended } = self.table.lock().place(ranges, &crcs);

        let part = |extent: &Extent| to_usize(extent.start)..to_usize(extent.end());
        for extent in &rewritten {
            file.write_all_at(&data[part(extent)], extent.at)?;
        }
        // Closing the gaps makes the rest one write. A batch that is all new data has none.
        let mut len = 0;
        for part in appended.iter().map(part) {
            if part.start != len {
                data.copy_within(part.clone(), len);
            }
            len += part.len();
        }
        let at = appended.first().map_or(0, |first| first.at);
        file.write_all_at(&data[..len], at)?;
        Ok(at..at + len as u64)
    }

    /// Writes the checksums, the index and the trailer.
    pub fn finish(self, file: &File) -> Result<()> {
        let Table { runs, crcs } = self.table.into_inner();
        Ok(file.write_all_at(&self.header.tail(&crcs, runs.iter())?, data_end(&crcs))?)
    }
}

impl Table {
    /// Enters a batch. It has a checksum for each of its blocks, or `None` for a block of zeros.
    fn place(&mut self, ranges: &[Range<u64>], crcs: &[Option<u32>]) -> Places {
        let (mut places, mut new) = (Places::default(), Vec::new());
        let mut blocks = (0..).step_by(BLOCK_LEN).zip(crcs);
        for range in ranges {
            let held = self.runs.within(range.start, range.end).filter(|run| !run.is_zeroed());
            let mut held = held.peekable();
            for (offset, (source, crc)) in range.clone().step_by(BLOCK_LEN).zip(&mut blocks) {
                held.next_if(|run| run.end() <= offset);
                match (held.peek().filter(|run| run.start <= offset), crc) {
                    // Zeros too, so that the file keeps nothing of what they replace.
                    (Some(run), _) => {
                        let at = run.at + (offset - run.start);
                        self.crcs[block_number(at)] =
                            crc.unwrap_or_else(|| crc32c(&[0; BLOCK_LEN]));
                        index::push(&mut places.rewritten, Extent::data(source, BLOCK, at));
                    }
                    (None, Some(crc)) => {
                        let at = data_end(&self.crcs);
                        self.crcs.push(*crc);
                        index::push(&mut places.appended, Extent::data(source, BLOCK, at));
                        index::push(&mut new, Extent::data(offset, BLOCK, at));
                    }
                    (None, None) => index::push(&mut new, Extent::zeroed(offset, BLOCK)),
                }
            }
        }
        new.into_iter().for_each(|extent| self.runs.set(extent));
        places
    }
}

fn data_end(crcs: &[u32]) -> u64 {
    BLOCK + crcs.len() as u64 * BLOCK
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Image, Layer, LayerWriter};

    const BLOCKS: u64 = 24;
    const BELOW: u8 = 9;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_block_reads_as_it_was_last_written_and_is_stored_once(
            batches in prop::collection::vec(prop::collection::btree_map(0..BLOCKS, 0..4u8, 0..24), 0..6),
        ) {
            let file = tempfile::NamedTempFile::new().unwrap();
            let writer = PageWriter::new(file.as_file(), Uuid::nil(), BLOCKS * BLOCK).unwrap();
            let mut expected = vec![BELOW; to_usize(BLOCKS * BLOCK)];
            let mut below = LayerWriter::new(Vec::new(), Uuid::nil(), BLOCKS * BLOCK).unwrap();
            below.write(0, &expected).unwrap();
            let mut ever_data = BTreeSet::new();
            for batch in batches {
                let (mut ranges, mut data) = (Vec::<Range<u64>>::new(), Vec::new());
                for (number, kind) in batch {
                    let block = [kind * u8::try_from(number + 1).unwrap(); BLOCK_LEN];
                    match ranges.last_mut() {
                        Some(last) if last.end == number * BLOCK => last.end += BLOCK,
                        _ => ranges.push(number * BLOCK..(number + 1) * BLOCK),
                    }
                    data.extend(block);
                    expected[to_usize(number * BLOCK)..][..BLOCK_LEN].copy_from_slice(&block);
                    ever_data.extend((kind != 0).then_some(number));
                }
                writer.write(file.as_file(), &ranges, &mut data).unwrap();
            }
            prop_assert_eq!(writer.table.lock().crcs.len(), ever_data.len());
            writer.finish(file.as_file()).unwrap();

            let below = Layer::open(Arc::new(below.finish().unwrap()));
            let layers = [below, Layer::open_file(file.path())].map(|it| Arc::new(it.unwrap()));
            let mut found = vec![1; expected.len()];
            Image::new(layers).unwrap().read(0, &mut found).unwrap();
            prop_assert!(found == expected);
        }
    }
}
