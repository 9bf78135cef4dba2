//! The pages of a Firecracker snapshot: the data in a sparse file on the jail's tmpfs.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::memory::{PAGE, Runs};
use crate::pages::Source;

pub(super) struct Diff {
    file: File,
    size: u64,
    written: AtomicU64,
}

impl Diff {
    /// Takes the file of a guest with `size` bytes of RAM.
    pub(super) fn new(file: File, size: u64) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.len() != size {
            return Err(io::Error::other(format!("it has {} bytes, not {size}", metadata.len())));
        }
        Ok(Self { file, size, written: 0.into() })
    }
}

impl Source for Diff {
    /// The VMM can still change the file, so it is read and not mapped, and never past `size`.
    fn runs(&self) -> io::Result<Runs> {
        let (mut runs, mut offset) = (Runs::default(), 0);
        while offset < self.size {
            let start = match seek(&self.file, SeekFrom::Data(offset)) {
                Ok(data) if data < self.size => data / PAGE * PAGE,
                Ok(_) | Err(Errno::NXIO) => break,
                Err(errno) => return Err(errno.into()),
            };
            let hole = seek(&self.file, SeekFrom::Hole(start))?;
            offset = hole.max(start + 1).min(self.size).next_multiple_of(PAGE);
            runs.push(start..offset);
        }
        self.written.store(runs.bytes(), Relaxed);
        Ok(runs)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(into, offset)
    }

    fn bytes_read(&self) -> u64 {
        self.written.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::super::ahead::reserve;
    use super::*;

    const SIZE: u64 = 8 << 20;

    fn sparse_file() -> File {
        let file = File::from(memfd_create("diff", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(SIZE).unwrap();
        file
    }

    fn runs(diff: &Diff) -> Vec<(u64, u64)> {
        diff.runs().unwrap().0.iter().map(|run| (run.start, run.end - run.start)).collect()
    }

    #[test]
    fn a_reserved_page_is_in_the_diff_only_once_it_is_written() {
        let file = sparse_file();
        file.write_all_at(&[1; 4096], PAGE).unwrap();
        reserve(&file, &Runs(vec![0..8 * PAGE, SIZE / 2..SIZE])).unwrap();
        assert_eq!(file.metadata().unwrap().blocks() * 512, 8 * PAGE + SIZE / 2);
        file.write_all_at(&[0; 4096], 4 * PAGE).unwrap();
        assert_eq!(runs(&Diff::new(file, SIZE).unwrap()), [(PAGE, PAGE), (4 * PAGE, PAGE)]);
    }

    #[test]
    fn written_zeros_are_pages_and_holes_are_not() {
        let file = sparse_file();
        file.write_all_at(&[0; 8192], PAGE).unwrap();
        file.write_all_at(&[1; 4096], SIZE - PAGE).unwrap();
        assert_eq!(runs(&Diff::new(file, SIZE).unwrap()), [(PAGE, 2 * PAGE), (SIZE - PAGE, PAGE)]);
    }

    #[test]
    fn nothing_past_the_guests_ram_is_read() {
        let file = sparse_file();
        let diff = Diff::new(file.try_clone().unwrap(), SIZE).unwrap();
        file.write_all_at(&[1; 10_000], SIZE - PAGE).unwrap();
        assert_eq!(runs(&diff), [(SIZE - PAGE, PAGE)]);
        assert!(Diff::new(file, SIZE).is_err());
    }
}
