//! One sealed layer.

use std::io::IoSliceMut;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::index::Extent;
use crate::lsmt::{self, Metadata};
use crate::zfile::{self, ZFile};
use crate::{BLOCK, BLOCK_LEN, FileSource, ReadAt, Result, le32, to_usize, wrapper};

const CRCS_PER_PAGE: usize = BLOCK_LEN / 4;

/// A sealed layer, open for reading. Its content is read through an [`Image`](crate::Image).
pub struct Layer {
    stream: Arc<dyn ReadAt>,
    size: u64,
    index: Vec<Extent>,
    table: Option<Table>,
    checked: bool,
}

/// The checksum table, read a page at a time so that opening costs nothing per byte of data.
struct Table {
    at: u64,
    pages: Vec<OnceLock<Vec<u8>>>,
}

impl Layer {
    /// Opens a layer, through its tar wrapper and its compression if it has them.
    pub fn open(source: Arc<dyn ReadAt>) -> Result<Self> {
        let (stream, checked) = Self::decode(source)?;
        let Metadata { size, index, table_at } = Metadata::read(&*stream)?;
        let table = table_at.map(|at| {
            let pages = to_usize(at / BLOCK).div_ceil(CRCS_PER_PAGE);
            Table { at, pages: vec![OnceLock::new(); pages] }
        });
        Ok(Self { stream, size, index, checked: checked || table.is_some(), table })
    }

    /// Opens a layer in a local file.
    pub fn open_file(path: &Path) -> Result<Self> {
        Self::open(Arc::new(FileSource::open(path)?))
    }

    /// Gives the LSMT stream, and whether its compression has checksums.
    fn decode(mut source: Arc<dyn ReadAt>) -> Result<(Arc<dyn ReadAt>, bool)> {
        let magic = |source: &dyn ReadAt| source.read_vec(0, lsmt::MAGIC.len() as u64);
        let mut found = magic(&*source)?;
        if found != lsmt::MAGIC && found != zfile::MAGIC {
            source = wrapper::payload(source)?;
            found = magic(&*source)?;
        }
        if found != zfile::MAGIC {
            return Ok((source, false));
        }
        let zfile = ZFile::open(source)?;
        let checked = zfile.has_checksums();
        Ok((Arc::new(zfile), checked))
    }

    /// Whether damage to its data would be noticed. Another tool's layer may have no checksums.
    pub fn has_checksums(&self) -> bool {
        self.checked
    }

    /// The size of the image that it is a layer of.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The LSMT stream, without wrapper or compression.
    pub fn stream(&self) -> &Arc<dyn ReadAt> {
        &self.stream
    }

    pub(crate) fn index(&self) -> &[Extent] {
        &self.index
    }

    /// Has these ranges of the stream at hand, with their checksums.
    pub(crate) fn prefetch(&self, mut ranges: Vec<Range<u64>>) {
        if let Some(table) = &self.table {
            let entry = |at: u64| table.at + (at / BLOCK - 1) * 4;
            let entries: Vec<_> =
                ranges.iter().map(|range| entry(range.start)..entry(range.end)).collect();
            ranges.extend(entries);
        }
        self.stream.prefetch(&ranges);
    }

    /// Reads data from a position in the stream that the index gave.
    pub(crate) fn read_data(&self, at: u64, buf: &mut [u8]) -> Result<()> {
        let Some(table) = &self.table else { return self.stream.read_at(at, buf) };
        lsmt::read_aligned(at, buf, |at, blocks| {
            table.preload(at);
            self.stream.read_at(at, blocks)?;
            table.verify(&*self.stream, at, blocks)
        })
    }

    /// The same, for whole blocks that go to several places.
    pub(crate) fn read_blocks(&self, mut at: u64, bufs: &mut [IoSliceMut]) -> Result<()> {
        self.stream.read_vectored_at(at, bufs)?;
        let Some(table) = &self.table else { return Ok(()) };
        for blocks in bufs {
            table.verify(&*self.stream, at, blocks)?;
            at += blocks.len() as u64;
        }
        Ok(())
    }
}

impl Table {
    /// Has the CPU fetch a block's checksum while the kernel copies the block.
    #[cfg(target_arch = "x86_64")]
    fn preload(&self, at: u64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

        let number = lsmt::block_number(at);
        if let Some(page) = self.pages[number / CRCS_PER_PAGE].get() {
            let entry = &raw const page[number % CRCS_PER_PAGE * 4];
            // SAFETY: every x86-64 CPU has this instruction, and it changes nothing.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(entry.cast()) };
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn preload(&self, _at: u64) {}

    fn verify(&self, stream: &dyn ReadAt, at: u64, blocks: &[u8]) -> Result<()> {
        lsmt::verify_blocks(at, blocks, |number| self.checksum(stream, number))
            // The damage may have been in the table, and the file mended since that was read.
            .or_else(|_| lsmt::verify_blocks(at, blocks, |it| self.stored_checksum(stream, it)))
    }

    fn stored_checksum(&self, stream: &dyn ReadAt, number: usize) -> Result<u32> {
        Ok(le32(&stream.read_vec(self.at + number as u64 * 4, 4)?, 0))
    }

    fn checksum(&self, stream: &dyn ReadAt, number: usize) -> Result<u32> {
        let page = number / CRCS_PER_PAGE;
        let bytes = match self.pages[page].get() {
            Some(bytes) => bytes,
            None => {
                let bytes = stream.read_vec(self.at + page as u64 * BLOCK, BLOCK)?;
                self.pages[page].get_or_init(|| bytes)
            }
        };
        Ok(le32(bytes, number % CRCS_PER_PAGE * 4))
    }
}
