//! Reads a guest's memory out of its VMM's process.
//!
//! RAM is a private mapping of the RAM image. A page that the guest has written is therefore
//! anonymous, and one that it has not is the file's or absent. A page that the guest reports free
//! stops being anonymous, and what a capture says about it no longer matters.
//!
//! The runs of a [`RamMap`](crate::RamMap) are private mappings too. Where they are anonymous, a page
//! of zeros that the guest has only read counts as written, which adds no data to a layer.

mod compare;
mod copied;
mod write_protect;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

pub(crate) use compare::Comparer;
pub(crate) use copied::{Copied, prefer_huge_pages};
pub(crate) use write_protect::{WriteProtector, write_protection_works};

use crate::process::Handle;
use crate::{HeadStart, Pages};

pub(crate) const PAGE: u64 = 4096;
const PAGE_BYTES: usize = 4096;
/// With [`MAX_PIECES`], this keeps one read below the kernel's limit of 2 GiB.
const MAX_PIECE_BYTES: usize = 1 << 20;
const MAX_PIECES: usize = 1024;

// Bits of an entry in `/proc/<pid>/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;

/// Ascending, disjoint ranges of whole pages in the RAM image.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Runs(pub(crate) Vec<Range<u64>>);

impl Runs {
    /// Adds a range that starts no earlier than the last one.
    pub(crate) fn push(&mut self, range: Range<u64>) {
        assert!(self.0.last().is_none_or(|last| last.start <= range.start), "a page would be lost");
        match self.0.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => self.0.push(range),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.iter().map(|run| run.end - run.start).sum()
    }

    /// Those of its pages that `other` does not have.
    pub(crate) fn without(&self, other: &Runs) -> Runs {
        let mut rest = Vec::new();
        for run in &self.0 {
            let mut start = run.start;
            let cuts = &other.0[other.0.partition_point(|cut| cut.end <= run.start)..];
            for cut in cuts.iter().take_while(|cut| cut.start < run.end) {
                rest.push(start..cut.start);
                start = cut.end;
            }
            rest.push(start..run.end);
        }
        rest.retain(|run| !run.is_empty());
        Runs(rest)
    }

    fn add(&mut self, other: Runs) {
        let mut all = std::mem::take(&mut self.0);
        all.extend(other.0);
        all.sort_by_key(|range| range.start);
        all.into_iter().for_each(|range| self.push(range));
    }
}

/// Finds the pages that a guest wrote. The methods may block.
pub(crate) trait Tracker: Send {
    /// Adds what a running guest has written to the pages that `head_start` lacks, if that can be
    /// told while it runs.
    fn search(&mut self, memory: &Memory, head_start: &mut HeadStart) -> io::Result<()>;
    /// Copies those of a stopped guest that were written since the last commit.
    fn capture(&mut self, memory: &Memory, head_start: HeadStart) -> io::Result<Pages>;
    /// Notes that the last capture is stored.
    fn commit(&mut self);
}

/// A part of the RAM image that is mapped in one piece.
#[derive(Clone)]
struct Region {
    image: Range<u64>,
    address: u64,
}

/// Where a VMM has mapped its RAM image.
#[derive(Clone)]
pub(crate) struct Memory {
    vmm: Arc<Handle>,
    regions: Vec<Region>,
}

impl Memory {
    /// Finds the mapping of each of the image's `parts`. `None` if one of them is not mapped.
    pub(crate) fn find(
        vmm: &Arc<Handle>,
        parts: impl IntoIterator<Item = Range<u64>>,
    ) -> io::Result<Option<Self>> {
        let maps = vmm.read_proc("maps")?;
        let region = |image: Range<u64>| {
            // Any piece tells where the whole is. Others may have been replaced by now.
            let (address, offset) =
                maps.lines().filter_map(ram_mapping).find(|(_, offset)| image.contains(offset))?;
            Some(Region { address: address.checked_sub(offset - image.start)?, image })
        };
        let regions: Option<_> = parts.into_iter().map(region).collect();
        Ok(regions.map(|regions| Self { vmm: vmm.clone(), regions }))
    }

    /// Every page that was written since the VMM started. The cost follows the size of RAM.
    pub(crate) fn anonymous(&self) -> io::Result<Runs> {
        let whole = self.regions.iter().map(|region| region.image.clone());
        self.anonymous_among(&self.pagemap()?, &Runs(whole.collect()))
    }

    fn anonymous_among(&self, pagemap: &File, candidates: &Runs) -> io::Result<Runs> {
        let mut runs = Runs::default();
        let mut buffer = [[0; 8]; MAX_PIECE_BYTES / PAGE_BYTES];
        for candidate in &candidates.0 {
            let mut offset = candidate.start;
            for piece in self.regions.iter().flat_map(|region| region.pieces(candidate)) {
                let entries = &mut buffer[..piece.iov_len / PAGE_BYTES];
                let first_page = piece.iov_base as u64 / PAGE;
                pagemap.read_exact_at(entries.as_flattened_mut(), first_page * 8)?;
                for entry in entries.iter().map(|entry| u64::from_ne_bytes(*entry)) {
                    if entry & (PRESENT | SWAPPED) != 0 && entry & FILE == 0 {
                        runs.push(offset..offset + PAGE);
                    }
                    offset += PAGE;
                }
            }
        }
        Ok(runs)
    }

    /// Copies `runs` out of the VMM.
    pub(crate) fn copy(&self, runs: &Runs) -> io::Result<Copied> {
        Copied::default().update(self, runs)
    }

    /// Copies a part of the RAM image out of the VMM.
    pub(crate) fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        // SAFETY: the destination is as long as the range.
        unsafe { self.read(&[(offset..offset + into.len() as u64, into.as_mut_ptr())]) }
    }

    /// Copies each range of the RAM image to its destination.
    ///
    /// # Safety
    ///
    /// Each destination must be ours to write, for the length of its range.
    unsafe fn read(&self, wanted: &[(Range<u64>, *mut u8)]) -> io::Result<()> {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for (range, to) in wanted {
            let mut to = *to;
            for piece in self.regions.iter().flat_map(|region| region.pieces(range)) {
                ours.push(libc::iovec { iov_base: to.cast(), ..piece });
                theirs.push(piece);
                to = to.wrapping_add(piece.iov_len);
            }
        }
        let mut missing: usize = wanted.iter().map(|(range, _)| length(range)).sum();
        for (ours, theirs) in ours.chunks(MAX_PIECES).zip(theirs.chunks(MAX_PIECES)) {
            let (pid, count) = (self.vmm.pid().cast_signed(), ours.len() as u64);
            // SAFETY: the caller's promise, and `theirs` are the other process's.
            let read = unsafe {
                libc::process_vm_readv(pid, ours.as_ptr(), count, theirs.as_ptr(), count, 0)
            };
            missing -= usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
        }
        if missing > 0 {
            return Err(io::Error::other("a part of the guest's RAM is unreadable"));
        }
        // If the VMM had ended, its pid might have been reused, and these bytes might be another
        // process's.
        if !self.vmm.is_running() {
            return Err(io::Error::other("the VMM has ended"));
        }
        Ok(())
    }

    fn pagemap(&self) -> io::Result<File> {
        self.vmm.open_proc("pagemap")
    }
}

impl Region {
    /// The addresses of the part of `run` that lies in this region.
    fn pieces(&self, run: &Range<u64>) -> impl Iterator<Item = libc::iovec> {
        let end = run.end.min(self.image.end);
        let starts = (run.start.max(self.image.start)..end).step_by(MAX_PIECE_BYTES);
        starts.map(move |start| libc::iovec {
            iov_base: (self.address + start - self.image.start) as *mut _,
            iov_len: length(&(start..end)).min(MAX_PIECE_BYTES),
        })
    }
}

/// The address and file offset in a line of `/proc/<pid>/maps`, if it maps the RAM image.
fn ram_mapping(line: &str) -> Option<(u64, u64)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    // The kernel adds a word to the path once the file is unlinked.
    let [addresses, _, offset, _, _, "/ram", ..] = fields[..] else { return None };
    let number = |hex| u64::from_str_radix(hex, 16).ok();
    Some((number(addresses.split_once('-')?.0)?, number(offset)?))
}

#[expect(clippy::cast_possible_truncation, reason = "the host is 64-bit")]
pub(crate) fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub(super) fn runs(pages: &BTreeSet<u64>) -> Runs {
        let mut runs = Runs::default();
        pages.iter().for_each(|page| runs.push(page * PAGE..(page + 1) * PAGE));
        runs
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn runs_add_and_subtract_as_sets_do(
            left in prop::collection::btree_set(0..64u64, 0..50),
            right in prop::collection::btree_set(0..64u64, 0..50),
        ) {
            let mut sum = runs(&left);
            prop_assert_eq!(sum.without(&runs(&right)), runs(&(&left - &right)));
            sum.add(runs(&right));
            prop_assert_eq!(sum, runs(&(&left | &right)));
        }

        #[test]
        fn only_the_ram_image_is_taken_for_ram(address: u64, offset: u64, path in "/r?a?m?[a-z/]?") {
            let line = format!("{address:x}-ffff rw-p {offset:08x} 00:2a 7    {path}");
            prop_assert_eq!(ram_mapping(&line), (path == "/ram").then_some((address, offset)));
        }
    }

    #[test]
    fn a_run_is_split_between_the_regions_that_it_spans() {
        let all = PAGE..4 * PAGE;
        let pieces = |image, address| {
            let region = Region { image, address };
            Vec::from_iter(region.pieces(&all).map(|it| (it.iov_base as u64, it.iov_len as u64)))
        };
        assert_eq!(pieces(0..2 * PAGE, 0x10_0000), [(0x10_1000, PAGE)]);
        assert_eq!(pieces(2 * PAGE..8 * PAGE, 0x90_0000), [(0x90_0000, 2 * PAGE)]);
        assert_eq!(pieces(8 * PAGE..9 * PAGE, 0xa0_0000), []);
    }
}
