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
    let first = index.partition_point(|extent| extent.end() <= from);
    let overlapping = index[first..].iter().take_while(move |extent| extent.start.max(from) < to);
    overlapping.map(move |extent| extent.clip(from, to))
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
