//! Decompression, in flat memory and within limits.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{ArchiveError, Blob};

const CHUNK: usize = 256 << 10;

/// A stream is a bomb if it unpacks to more than this, and also to more than [`BOMB_RATIO`] times
/// its size. The ratio alone would refuse an honest layer that holds one large blank file.
const BOMB_BYTES: u64 = 4 << 30;
const BOMB_RATIO: u64 = 100;

/// A stream's ratio says nothing before this much has come out.
const SAMPLE_BYTES: u64 = 16 << 20;

/// The largest window or dictionary, as a power of two. It is what `zstd -d` allows.
const WINDOW_LOG: u32 = 27;

/// How much some streams may unpack to in all. Clones draw on the same amount.
#[derive(Clone)]
pub(crate) struct UnpackBudget {
    most: u64,
    used: Arc<AtomicU64>,
}

impl UnpackBudget {
    pub(crate) fn new(most: u64) -> Self {
        Self { most, used: Arc::default() }
    }

    /// As much as is left now, to be drawn on apart from this.
    pub(crate) fn copy(&self) -> Self {
        Self { most: self.most, used: Arc::new(self.used.load(Ordering::Relaxed).into()) }
    }

    pub(crate) fn spend(&self, bytes: u64) -> Result<(), ArchiveError> {
        let add = |used: u64| used.checked_add(bytes).filter(|&used| used <= self.most);
        let spent = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add);
        spent.map(drop).map_err(|_| ArchiveError::TooLarge(self.most))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    /// By content, since media types and file names are often wrong.
    pub(super) fn of(blob: &Blob) -> io::Result<Self> {
        let mut magic = Vec::new();
        blob.clone().take(10).read_to_end(&mut magic)?;
        Ok(match magic[..] {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => Self::Bzip2,
            _ => Self::None,
        })
    }

    fn decoder<'a>(self, input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::None => Box::new(input),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(WINDOW_LOG)?;
                Box::new(decoder)
            }
            Self::Xz => {
                Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, 1 << (WINDOW_LOG - 10)))
            }
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        })
    }
}

struct Counted<'a> {
    blob: Blob,
    count: &'a Cell<u64>,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.blob.read(buffer)?;
        self.count.set(self.count.get() + count as u64);
        Ok(count)
    }
}

fn open<'a>(blob: &Blob, count: &'a Cell<u64>) -> io::Result<Box<dyn Read + 'a>> {
    let counted = Counted { blob: blob.clone(), count };
    Compression::of(blob)?.decoder(BufReader::with_capacity(64 << 10, counted))
}

/// Writes `blob` to `output`, decompressed if need be. `progress` hears how much of it is read.
pub(crate) fn unpack(
    blob: &Blob,
    budget: &UnpackBudget,
    output: &mut dyn Write,
    mut progress: impl FnMut(u64),
) -> Result<(), ArchiveError> {
    let packed = Cell::new(0);
    let mut input = open(blob, &packed).map_err(ArchiveError::Damaged)?;
    let mut buffer = vec![0; CHUNK];
    let (mut unpacked, mut measured) = (0, false);
    loop {
        let count = input.read(&mut buffer).map_err(ArchiveError::Damaged)?;
        if count == 0 {
            return Ok(());
        }
        budget.spend(count as u64)?;
        unpacked += count as u64;
        if !measured && unpacked > SAMPLE_BYTES.max(packed.get() * BOMB_RATIO) {
            refuse_bomb(blob)?;
            measured = true;
        }
        output.write_all(&buffer[..count]).map_err(ArchiveError::Output)?;
        progress(packed.get());
    }
}

/// Decompresses into nothing, which takes seconds where writing a bomb out would take minutes.
fn refuse_bomb(blob: &Blob) -> Result<(), ArchiveError> {
    let most = BOMB_BYTES.max(blob.len().saturating_mul(BOMB_RATIO));
    let packed = Cell::new(0);
    let input = open(blob, &packed).map_err(ArchiveError::Damaged)?;
    let mut input = BufReader::with_capacity(CHUNK, input.take(most.saturating_add(1)));
    if io::copy(&mut input, &mut io::sink()).map_err(ArchiveError::Damaged)? > most {
        return Err(ArchiveError::Bomb { packed: blob.len(), most });
    }
    Ok(())
}

/// Whether `blob`, decompressed if need be, starts with a tar header.
pub(crate) fn holds_tar(blob: &Blob) -> bool {
    let (packed, mut block) = (Cell::new(0), [0; 512]);
    if open(blob, &packed).and_then(|mut input| input.read_exact(&mut block)).is_err() {
        return false;
    }
    let mut header = tar::Header::from_byte_slice(&block).clone();
    let stated = header.cksum().ok();
    header.set_cksum();
    stated.is_some() && stated == header.cksum().ok()
}
