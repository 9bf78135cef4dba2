//! The file of one RAM layer: the layer's pages side by side, in the order of the image.
//!
//! The kernel reads 128 KiB around each fault. A layer's pages are scattered, so in a file with the
//! image's offsets it would mostly cache the gaps between them.

use std::ops::Range;

/// Where each of a layer's ranges is in its file.
pub(crate) struct Packing {
    /// A range of the image, and its offset in the file. Both ascend.
    pieces: Vec<(Range<u64>, u64)>,
    size: u64,
}

impl Packing {
    /// Packs ascending ranges of an image.
    pub fn new(ranges: impl Iterator<Item = Range<u64>>) -> Self {
        let (mut pieces, mut size) = (Vec::<(Range<u64>, u64)>::new(), 0);
        for range in ranges {
            let offset = size;
            size += range.end - range.start;
            match pieces.last_mut() {
                Some((last, _)) if last.end == range.start => last.end = range.end,
                _ => pieces.push((range, offset)),
            }
        }
        Self { pieces, size }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The offset in the file of a byte of the image, which the layer must hold.
    pub fn offset_of(&self, byte: u64) -> u64 {
        let (range, offset) = &self.pieces[self.pieces.partition_point(|(it, _)| it.end <= byte)];
        offset + (byte - range.start)
    }

    /// The ranges of the image that make up a part of the file.
    pub fn ranges(&self, part: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.pieces.partition_point(|(_, at)| *at <= part.start).saturating_sub(1);
        let Range { start, end } = part;
        let pieces = self.pieces[first..].iter().take_while(move |(_, at)| *at < end);
        let clipped = pieces.map(move |(range, at)| {
            range.start + start.saturating_sub(*at)..range.end.min(range.start + (end - at))
        });
        clipped.filter(|range| !range.is_empty())
    }
}
