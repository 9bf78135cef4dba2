//! The client's work on the page cache of RAM files. The daemon cannot do it, since it never
//! touches its own mount.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use ortet_overlaybd::to_usize;
use rustix::fs::{Advice, fadvise};

use crate::protocol::RamLayout;

/// How much of a layer's file is read at a time. A fault reads as much.
const CHUNK: u64 = 128 << 10;

/// Reads these offsets and lengths of the RAM image `whole` from the files that the guest maps.
pub(crate) fn warm(whole: PathBuf, layout: RamLayout, ranges: &[(u64, u64)]) -> io::Result<()> {
    let open = |path: &PathBuf| {
        let file = File::open(path)?;
        fadvise(&file, 0, None, Advice::Random)?;
        Ok(file)
    };
    let files: Vec<_> = [whole].iter().chain(&layout.files).map(open).collect::<io::Result<_>>()?;
    let mut buffer = Vec::new();
    // One read at a time, in the guest's order: many would take the CPUs from the guest itself.
    reads(&layout, ranges).into_iter().try_for_each(|(file, offset, len)| {
        buffer.resize(to_usize(len), 0);
        files[file].read_at(&mut buffer, offset).map(drop)
    })
}

/// The file, offset and length of each read that it takes to cache `ranges`.
fn reads(layout: &RamLayout, ranges: &[(u64, u64)]) -> Vec<(usize, u64, u64)> {
    let base = usize::from(!layout.files.is_empty());
    let (runs, mut reads) = (&layout.runs[base..], Vec::new());
    for &(start, len) in ranges {
        let (end, mut covered) = (start + len, 0);
        let first = runs.partition_point(|run| run.start + run.len <= start);
        for run in runs[first..].iter().take_while(|run| run.start < end) {
            let (from, to) = (start.max(run.start), end.min(run.start + run.len));
            covered += to - from;
            let (from, to) = (run.offset + (from - run.start), run.offset + (to - run.start));
            match run.file {
                None => {}
                Some(0) => reads.push((0, from, to - from)),
                Some(file) => {
                    let chunks = from / CHUNK..to.div_ceil(CHUNK);
                    reads.extend(chunks.map(|chunk| (file, chunk * CHUNK, CHUNK)));
                }
            }
        }
        reads.extend((covered < len).then_some((base, start, len)));
    }
    let mut seen = HashSet::new();
    reads.retain(|read| seen.insert(*read));
    reads
}

/// Drops the pages of these files that no guest has mapped: those that were read ahead in vain, and
/// those of which the guest now has a copy of its own.
pub(crate) fn drop_unmapped(paths: &[PathBuf]) {
    for file in paths.iter().filter_map(|path| File::open(path).ok()) {
        let _ = fadvise(&file, 0, None, Advice::DontNeed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::RamRun;

    #[test]
    fn a_range_is_read_from_the_files_that_it_is_mapped_from() {
        let run = |start, len, file, offset| RamRun { start, len, file, offset };
        let runs = vec![
            run(0, 1 << 30, Some(1), 0),
            run(4096, 4096, Some(2), CHUNK),
            run(16384, 4096, Some(2), CHUNK + 4096),
            run(1 << 20, 1 << 20, None, 0),
        ];
        let layout = RamLayout { files: vec![PathBuf::new(); 2], runs };
        let ranges = [(4096, 4096), (1 << 20, CHUNK), (0, 32768)];
        assert_eq!(reads(&layout, &ranges), [(2, CHUNK, CHUNK), (1, 0, 32768)]);
        assert_eq!(reads(&RamLayout::default(), &ranges[..1]), [(0, 4096, 4096)]);
    }
}
