//! An index that can change: the one of an upper.

use std::collections::BTreeMap;

use crate::index::Extent;

/// Non-overlapping extents by their start, with neighbours joined.
#[derive(Default)]
pub(crate) struct Runs(BTreeMap<u64, Extent>);

impl Runs {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Extent> {
        self.0.values().copied()
    }

    /// The parts inside `from..to`.
    pub fn within(&self, from: u64, to: u64) -> impl Iterator<Item = Extent> {
        self.overlapping(from, to).map(move |extent| extent.clip(from, to))
    }

    fn overlapping(&self, from: u64, to: u64) -> impl Iterator<Item = Extent> {
        let before = self.0.range(..from).next_back();
        let straddling = before.filter(|(_, extent)| from < extent.end().min(to));
        straddling.into_iter().chain(self.0.range(from..to)).map(|(_, extent)| *extent)
    }

    /// Puts in an extent, over whatever was there.
    pub fn set(&mut self, mut new: Extent) {
        for old in self.overlapping(new.start, new.end()).collect::<Vec<_>>() {
            self.0.remove(&old.start);
            if old.start < new.start {
                self.0.insert(old.start, old.clip(0, new.start));
            }
            if old.end() > new.end() {
                self.0.insert(new.end(), old.clip(new.end(), u64::MAX));
            }
        }
        let end = new.end();
        if self.0.get(&end).is_some_and(|next| new.absorb(next)) {
            self.0.remove(&end);
        }
        let before = self.0.range_mut(..new.start).next_back();
        if !before.is_some_and(|(_, previous)| previous.absorb(&new)) {
            self.0.insert(new.start, new);
        }
    }
}
