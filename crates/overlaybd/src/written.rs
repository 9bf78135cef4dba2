//! Which parts of a volume its uppers may cover, so that other reads need not take its lock.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::to_usize;

/// The bytes that one bit stands for.
const REGION: u64 = 64 << 10;
const WORDS: usize = 512;
/// In a larger volume, regions share bits.
const BITS: u64 = 64 * WORDS as u64;

/// It can say "maybe" of a range that was not written, but never "no" of one that was. Only one
/// thread at a time may change it.
#[derive(Default)]
pub(crate) struct Written(OnceLock<Box<[AtomicU64; WORDS]>>);

impl Written {
    pub fn may_overlap(&self, range: Range<u64>) -> bool {
        let Some(words) = self.0.get() else { return false };
        bits(range).any(|(word, bit)| words[word].load(Acquire) & bit != 0)
    }

    pub fn add(&self, range: Range<u64>) {
        for (word, bit) in bits(range) {
            self.words()[word].fetch_or(bit, Release);
        }
    }

    /// Forgets all but these ranges, none of which is missing at any moment in between.
    pub fn set(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let mut new = [0; WORDS];
        ranges.flat_map(bits).for_each(|(word, bit)| new[word] |= bit);
        self.words().iter().zip(new).for_each(|(word, new)| word.store(new, Release));
    }

    fn words(&self) -> &[AtomicU64; WORDS] {
        self.0.get_or_init(|| Box::new([const { AtomicU64::new(0) }; WORDS]))
    }
}

/// The word and the bit of each region that the range touches.
fn bits(range: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    let first = range.start / REGION;
    let regions = first..range.end.div_ceil(REGION).min(first + BITS);
    regions.map(|region| (to_usize(region % BITS / 64), 1 << (region % 64)))
}
