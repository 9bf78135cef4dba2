//! Whether two files of the same size have the same bytes. It reads only those that may differ.

use std::ops::Range;

use crate::ranges::Ranges;
use crate::tree::chunks;
use crate::wire::Piece;
use crate::{Result, Tree};

/// A regular file on one of the two disks.
pub(crate) struct Content<'t, 'a> {
    pub tree: &'t mut Tree<'a>,
    pub number: u32,
    pub pieces: &'t [Piece],
}

enum Place {
    Hole,
    Disk(u64),
    Unknown,
}

impl Content<'_, '_> {
    /// Where the byte at `offset` is, and up to which offset the next ones follow it.
    fn place(&self, offset: u64) -> (Place, u64) {
        match self.pieces.get(self.pieces.partition_point(|(range, _)| range.end <= offset)) {
            None => (Place::Hole, u64::MAX),
            Some((range, _)) if range.start > offset => (Place::Hole, range.start),
            Some((range, None)) => (Place::Unknown, range.end),
            Some((range, Some(start))) => {
                (Place::Disk(start.saturating_add(offset - range.start)), range.end)
            }
        }
    }
}

/// The two disks have the same bytes outside `written`.
pub(crate) fn is_same(
    mut before: Content<'_, '_>,
    mut after: Content<'_, '_>,
    size: u64,
    written: &Ranges,
) -> Result<bool> {
    let mut offset = 0;
    while offset < size {
        let ((was, end_before), (is, end_after)) = (before.place(offset), after.place(offset));
        let end = size.min(end_before).min(end_after);
        let mut matches = |range| have_same_range(&mut before, &mut after, range);
        match (was, is) {
            (Place::Hole, Place::Hole) => {}
            (Place::Disk(was), Place::Disk(start)) if was == start => {
                for part in written.within(start..start.saturating_add(end - offset)) {
                    if !matches(part.start - start + offset..part.end - start + offset)? {
                        return Ok(false);
                    }
                }
            }
            _ if matches(offset..end)? => {}
            _ => return Ok(false),
        }
        offset = end;
    }
    Ok(true)
}

fn have_same_range(
    before: &mut Content<'_, '_>,
    after: &mut Content<'_, '_>,
    range: Range<u64>,
) -> Result<bool> {
    for chunk in chunks(range) {
        if before.tree.read(before.number, chunk.clone())?
            != after.tree.read(after.number, chunk)?
        {
            return Ok(false);
        }
    }
    Ok(true)
}
