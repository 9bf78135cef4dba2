//! The pages of a Firecracker snapshot: the data in a sparse file on the jail's tmpfs.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::memory::{PAGE, length};
use crate::pages::{Source, Visit};

const CHUNK_BYTES: u64 = 1 << 20;

pub(super) struct Diff {
    file: File,
    size: u64,
    written: u64,
}

impl Diff {
    /// Takes the file of a guest with `size` bytes of RAM.
    pub(super) fn new(file: File, size: u64) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.len() != size {
            return Err(io::Error::other(format!("it has {} bytes, not {size}", metadata.len())));
        }
        Ok(Self { file, size, written: metadata.blocks() * 512 })
    }
}

impl Source for Diff {
    /// The VMM can still change the file, so it is read and not mapped, and never past `size`.
    fn for_each(&self, visit: &mut Visit<'_>) -> io::Result<()> {
        let mut buffer = vec![0; length(&(0..CHUNK_BYTES))];
        let mut offset = 0;
        while offset < self.size {
            offset = match seek(&self.file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                data => data? / PAGE * PAGE,
            };
            let hole = seek(&self.file, SeekFrom::Hole(offset))?;
            let end = hole.max(offset + 1).min(self.size).next_multiple_of(PAGE);
            while offset < end {
                let chunk = &mut buffer[..length(&(offset..end.min(offset + CHUNK_BYTES)))];
                self.file.read_exact_at(chunk, offset)?;
                visit(offset, chunk)?;
                offset += chunk.len() as u64;
            }
        }
        Ok(())
    }

    fn bytes_read(&self) -> u64 {
        self.written
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    const SIZE: u64 = 8 << 20;

    fn sparse_file() -> File {
        let file = File::from(memfd_create("diff", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(SIZE).unwrap();
        file
    }

    fn runs(diff: &Diff) -> Vec<(u64, u64)> {
        let mut runs = Vec::new();
        diff.for_each(&mut |offset, bytes| {
            runs.push((offset, bytes.len() as u64));
            Ok(())
        })
        .unwrap();
        runs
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
