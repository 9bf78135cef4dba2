//! Decides from which file a VMM maps each part of its RAM, so that relatives share their pages.
//!
//! The kernel shares cached pages only within one file. So a page is mapped from a file that all who
//! have inherited it use:
//!
//! | The page comes from | It is mapped from |
//! |---|---|
//! | The stack's base, which is usually a template's one layer | The image of the base alone |
//! | A layer above the base | That layer's [packed](crate::packing) file |
//! | No layer, or a zeroed range | Anonymous memory |
//!
//! The stack's own image is right for any page, and takes whatever is beyond a limit.

use std::cmp::Reverse;
use std::ops::Range;

use ortet_overlaybd::{BLOCK, Image};

/// The most layers of one stack that get a file. Each costs a start a mount and an open.
const MAX_LAYER_FILES: usize = 32;
/// Fewer zeros than this are not worth a mapping, if the base has them too.
const MIN_ZEROS_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Base,
    /// By its place in the stack.
    Layer(usize),
    Zeros,
    Whole,
}

/// Whole pages, in order and without gaps, and where each comes from.
#[derive(Default)]
pub(crate) struct Plan(Vec<(Range<u64>, Source)>);

impl Plan {
    /// Plans the first `size` bytes of `image`, whose lowest layers are `base`, with fewer than
    /// `max_runs` runs that are not the base's. Layers that split a page cannot be mapped.
    pub fn new(image: &Image, base: &Image, size: u64, max_runs: usize) -> Option<Self> {
        let is_aligned = |range: Range<u64>| (range.start | range.end).is_multiple_of(BLOCK);
        if !is_aligned(0..size) || !image.ranges_above(0).all(is_aligned) {
            return None;
        }
        let mut plan = Self::exact(image, base, size);
        let kept = plan.largest_layers(image.layers().len());
        plan = plan.giving_up(|_, source| matches!(source, Source::Layer(it) if !kept[it]));
        let mut shortest = BLOCK;
        while plan.runs().count() >= max_runs && shortest <= size {
            shortest *= 2;
            plan = plan.giving_up(|bytes, _| bytes < shortest);
        }
        Some(plan)
    }

    fn exact(image: &Image, base: &Image, size: u64) -> Self {
        let in_base = Vec::from_iter(base.data_ranges());
        let of_zeros = |gap: &Range<u64>| {
            let next = in_base.get(in_base.partition_point(|data| data.end <= gap.start));
            let differs = next.is_some_and(|data| data.start < gap.end);
            let is_long = gap.end - gap.start >= MIN_ZEROS_BYTES;
            if differs || is_long { Source::Zeros } else { Source::Base }
        };
        let (mut plan, mut done) = (Self::default(), 0);
        for (layer, range) in image.data_by_layer(size) {
            let source =
                if layer < base.layers().len() { Source::Base } else { Source::Layer(layer) };
            plan.push(done..range.start, of_zeros(&(done..range.start)));
            done = range.end;
            plan.push(range, source);
        }
        plan.push(done..size, of_zeros(&(done..size)));
        plan
    }

    fn push(&mut self, range: Range<u64>, source: Source) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some((last, same)) if *same == source => last.end = range.end,
            _ => self.0.push((range, source)),
        }
    }

    /// For each of `count` layers, whether it is among those that give the most bytes.
    fn largest_layers(&self, count: usize) -> Vec<bool> {
        let mut bytes = vec![0; count];
        for (range, source) in &self.0 {
            if let Source::Layer(layer) = source {
                bytes[*layer] += range.end - range.start;
            }
        }
        let (mut ranked, mut kept) = (Vec::from_iter(0..count), vec![false; count]);
        ranked.sort_by_key(|layer| Reverse(bytes[*layer]));
        ranked.into_iter().take(MAX_LAYER_FILES).for_each(|layer| kept[layer] = true);
        kept
    }

    /// Leaves to the whole image each run that `picks` picks, by its length and source.
    fn giving_up(self, picks: impl Fn(u64, Source) -> bool) -> Self {
        let mut plan = Self::default();
        for (range, source) in self.0 {
            let source =
                if picks(range.end - range.start, source) { Source::Whole } else { source };
            plan.push(range, source);
        }
        plan
    }

    /// What has to be mapped over the base.
    pub fn runs(&self) -> impl Iterator<Item = (Range<u64>, Source)> {
        self.0.iter().filter(|(_, source)| *source != Source::Base).cloned()
    }

    /// The layers that need a file, from the bottom up.
    pub fn layers(&self) -> Vec<usize> {
        let layer = |(_, source)| if let Source::Layer(it) = source { Some(it) } else { None };
        let mut layers = Vec::from_iter(self.runs().filter_map(layer));
        layers.sort_unstable();
        layers.dedup();
        layers
    }

    /// The parts of `range` that come from layers above the base.
    pub fn above_base(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = range;
        let runs = self.0[self.0.partition_point(|(run, _)| run.end <= start)..].iter();
        runs.take_while(move |(run, _)| run.start < end)
            .filter(|(_, source)| matches!(source, Source::Layer(_)))
            .map(move |(run, _)| run.start.max(start)..run.end.min(end))
    }
}
