//! A copy of some of a guest's pages, which can be brought up to date.

use std::io;
use std::ops::Range;

use super::{Memory, Runs, length};
use crate::pages::Source;

/// Pages in the server's own memory. Each is held once, however often it was copied.
#[derive(Default)]
pub(crate) struct Copied {
    /// Ascending and disjoint.
    parts: Vec<Part>,
    buffers: Vec<Vec<u8>>,
    bytes_read: u64,
}

/// A range of the RAM image, and where in the buffers it is.
#[derive(Clone)]
struct Part {
    image: Range<u64>,
    buffer: usize,
    at: usize,
}

impl Copied {
    /// Copies `runs` out of the VMM, over what this already holds of them.
    pub(crate) fn update(self, memory: &Memory, runs: &Runs) -> io::Result<Self> {
        // SAFETY: the destinations lie in our buffers, and `read` fills each of them or fails.
        unsafe { self.update_with(runs, |wanted| memory.read(wanted)) }
    }

    /// Each part's offset in the RAM image, and its content.
    pub(super) fn parts(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.parts.iter().map(|part| (part.image.start, self.content(part)))
    }

    fn content(&self, Part { image, buffer, at }: &Part) -> &[u8] {
        &self.buffers[*buffer][*at..][..length(image)]
    }

    /// # Safety
    ///
    /// Unless it fails, `read` must fill each destination with as many bytes as its range has.
    unsafe fn update_with(
        mut self,
        runs: &Runs,
        read: impl FnOnce(&[(Range<u64>, *mut u8)]) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (mut wanted, fresh_bytes) = self.place(runs);
        let (mut fresh, number) = (Vec::new(), self.buffers.len());
        fresh.try_reserve_exact(fresh_bytes)?;
        prefer_huge_pages(&mut fresh);
        self.buffers.push(fresh);
        let starts: Vec<_> = self.buffers.iter_mut().map(Vec::as_mut_ptr).collect();
        let target = |part: &Part| (part.image.clone(), starts[part.buffer].wrapping_add(part.at));
        read(&wanted.iter().map(target).collect::<Vec<_>>())?;
        // SAFETY: the new parts lie end to end in this buffer, and have been filled.
        unsafe { self.buffers[number].set_len(fresh_bytes) };
        self.bytes_read += runs.bytes();
        wanted.retain(|part| part.buffer == number);
        self.parts.extend(wanted);
        self.parts.sort_by_key(|part| part.image.start);
        Ok(self)
    }

    /// Where each piece of `runs` goes, and the size of the new buffer that takes those which have
    /// no place yet.
    fn place(&self, runs: &Runs) -> (Vec<Part>, usize) {
        let (mut placed, mut fresh_bytes) = (Vec::new(), 0);
        for run in &runs.0 {
            let mut start = run.start;
            while start < run.end {
                let next = self.parts.get(self.parts.partition_point(|it| it.image.end <= start));
                let part = match next {
                    Some(held) if held.image.start <= start => Part {
                        image: start..run.end.min(held.image.end),
                        buffer: held.buffer,
                        at: held.at + length(&(held.image.start..start)),
                    },
                    _ => {
                        let image = start..next.map_or(run.end, |it| it.image.start.min(run.end));
                        let at = fresh_bytes;
                        fresh_bytes += length(&image);
                        Part { image, buffer: self.buffers.len(), at }
                    }
                };
                start = part.image.end;
                placed.push(part);
            }
        }
        (placed, fresh_bytes)
    }
}

/// Faulting in fresh 4 KiB pages costs more than the copy that fills them.
pub(crate) fn prefer_huge_pages(buffer: &mut Vec<u8>) {
    const HUGE: usize = 2 << 20;
    let room = buffer.spare_capacity_mut();
    let skip = room.as_ptr().align_offset(HUGE);
    if let Some(room) = room.get_mut(skip..).filter(|room| room.len() >= HUGE) {
        let (start, whole) = (room.as_mut_ptr().cast(), room.len() / HUGE * HUGE);
        // SAFETY: the range is ours, and this advice does not change what it holds.
        unsafe { libc::madvise(start, whole, libc::MADV_HUGEPAGE) };
    }
}

impl Source for Copied {
    fn runs(&self) -> io::Result<Runs> {
        let mut runs = Runs::default();
        self.parts.iter().for_each(|part| runs.push(part.image.clone()));
        Ok(runs)
    }

    fn read_at(&self, mut offset: u64, mut into: &mut [u8]) -> io::Result<()> {
        let mut parts =
            self.parts[self.parts.partition_point(|it| it.image.end <= offset)..].iter();
        while !into.is_empty() {
            let part = parts.next().filter(|part| part.image.start <= offset);
            let part = part.ok_or_else(|| io::Error::other("a page was not copied"))?;
            let held = &self.content(part)[length(&(part.image.start..offset))..];
            let len = held.len().min(into.len());
            let (now, later) = into.split_at_mut(len);
            now.copy_from_slice(&held[..len]);
            (offset, into) = (part.image.end, later);
        }
        Ok(())
    }

    fn bytes_read(&self) -> u64 {
        self.bytes_read
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::tests::runs;
    use super::super::{PAGE, PAGE_BYTES};
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_page_is_held_once_as_it_was_last_copied(
            rounds in prop::collection::vec(prop::collection::btree_set(0..48u64, 0..40), 1..5),
        ) {
            let (mut copied, mut expected) = (Copied::default(), BTreeMap::new());
            for (round, pages) in (0u8..).zip(&rounds) {
                let mark = |page: u64| round * 48 + u8::try_from(page).unwrap();
                let read = |wanted: &[(Range<u64>, *mut u8)]| {
                    for (range, to) in wanted {
                        for (n, page) in (range.start / PAGE..range.end / PAGE).enumerate() {
                            // SAFETY: the destination is as long as the range.
                            unsafe { to.add(n * PAGE_BYTES).write_bytes(mark(page), PAGE_BYTES) };
                        }
                    }
                    Ok(())
                };
                // SAFETY: `read` fills each destination.
                copied = unsafe { copied.update_with(&runs(pages), read) }.unwrap();
                expected.extend(pages.iter().map(|&page| (page, mark(page))));
            }
            let held: usize = copied.buffers.iter().map(Vec::len).sum();
            prop_assert_eq!(held, expected.len() * PAGE_BYTES);
            let mut found = Vec::new();
            crate::Pages::new(copied).for_each(|start, run| {
                found.extend((start / PAGE..).zip(run.iter().copied().step_by(PAGE_BYTES)));
                Ok(())
            }).unwrap();
            prop_assert_eq!(found, Vec::from_iter(expected));
        }
    }
}
