//! Sorted, non-overlapping extents: the index of a layer, or of a whole stack.

/// A range of the image, and where its content is. All units are bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub start: u64,
    pub len: u64,
    /// The position in the layer's LSMT stream. 0, the header's place, means a zeroed range.
    pub at: u64,
    /// In a merged index, the layer that holds it, counted from the bottom.
    pub layer: u8,
}

impl Extent {
    pub fn data(start: u64, len: u64, at: u64) -> Self {
        Self { start, len, at, layer: 0 }
    }

    pub fn zeroed(start: u64, len: u64) -> Self {
        Self::data(start, len, 0)
    }

    pub fn is_zeroed(&self) -> bool {
        self.at == 0
    }

    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// The part inside `from..to`, which must overlap it.
    pub fn clip(&self, from: u64, to: u64) -> Self {
        let start = self.start.max(from);
        let at = if self.is_zeroed() { 0 } else { self.at + (start - self.start) };
        Self { start, len: self.end().min(to) - start, at, layer: self.layer }
    }

    /// Grows by `next` if that carries on where this ends, both in the image and in the stream.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let at = if self.is_zeroed() { 0 } else { self.at + self.len };
        let continues = (next.start, next.at, next.layer) == (self.end(), at, self.layer);
        if continues {
            self.len += next.len;
        }
        continues
    }
}

/// Appends an extent, joined to the last one where possible.
pub(crate) fn push(index: &mut Vec<Extent>, extent: Extent) {
    if !index.last_mut().is_some_and(|last| last.absorb(&extent)) {
        index.push(extent);
    }
}

/// The parts of `index` inside `from..to`.
pub(crate) fn within(index: &[Extent], from: u64, to: u64) -> impl Iterator<Item = Extent> {
    clipped(&index[index.partition_point(|extent| extent.end() <= from)..], from, to)
}

/// The same, for extents that all end after `from`.
fn clipped(extents: &[Extent], from: u64, to: u64) -> impl Iterator<Item = Extent> {
    let overlapping = extents.iter().take_while(move |extent| extent.start.max(from) < to);
    overlapping.map(move |extent| extent.clip(from, to))
}

/// Says where in an index to look for an offset. A search of a whole index would miss the CPU's
/// caches at most of its steps.
#[derive(Default)]
pub(crate) struct Directory {
    /// The image is cut into slices of `1 << shift` bytes, about as many as there are extents.
    shift: u32,
    /// For each slice, how many extents end at or before its start.
    before: Vec<usize>,
}

impl Directory {
    pub fn new(index: &[Extent]) -> Self {
        let Some(last) = index.last() else { return Self::default() };
        let shift = (last.end() / index.len() as u64).max(1).ilog2() + 1;
        let mut before = Vec::with_capacity(crate::to_usize(last.end() >> shift) + 1);
        for (number, extent) in index.iter().enumerate() {
            before.resize(crate::to_usize(extent.end().div_ceil(1 << shift)), number);
        }
        Self { shift, before }
    }

    /// The same as [`within`], for the index that it was made from.
    pub fn within(&self, index: &[Extent], from: u64, to: u64) -> impl Iterator<Item = Extent> {
        let before = |slice: usize| self.before.get(slice).copied().unwrap_or(index.len());
        let slice = crate::to_usize(from >> self.shift);
        let near = before(slice)..before(slice.saturating_add(1));
        let first = near.start + index[near].partition_point(|extent| extent.end() <= from);
        clipped(&index[first..], from, to)
    }
}

/// Lays `top` over `below`.
pub(crate) fn overlay(below: &[Extent], top: &[Extent]) -> Vec<Extent> {
    let mut merged = Vec::with_capacity(below.len() + top.len());
    let mut done = 0;
    for extent in top {
        merged.extend(within(below, done, extent.start));
        merged.push(*extent);
        done = extent.end();
    }
    merged.extend(within(below, done, u64::MAX));
    merged
}
