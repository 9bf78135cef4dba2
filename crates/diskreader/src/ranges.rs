//! A set of bytes on a disk.

use std::ops::Range;

use crate::wire::Piece;

/// Ranges in order, none of which is empty or touches another.
pub(crate) struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn new(mut all: Vec<Range<u64>>) -> Self {
        all.retain(|range| !range.is_empty());
        all.sort_unstable_by_key(|range| range.start);
        all.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
        Self(all)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Range<u64>> {
        self.0.iter()
    }

    /// Its parts inside `range`.
    pub fn within(&self, Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.partition_point(|own| own.end <= start);
        let overlapping = self.0[first..].iter().take_while(move |own| own.start < end);
        overlapping.map(move |own| own.start.max(start)..own.end.min(end))
    }

    /// Whether a piece is known to lie outside it.
    pub fn spares(&self, piece: &Piece) -> bool {
        on_disk(piece).is_some_and(|range| self.within(range).next().is_none())
    }
}

/// Where a piece is, if that is known.
pub(crate) fn on_disk((range, start): &Piece) -> Option<Range<u64>> {
    start.map(|start| start..start.saturating_add(range.end - range.start))
}
