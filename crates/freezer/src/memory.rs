//! The memory of a traced process.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// It is opened at first use, since most threads need none of it.
pub struct Memory {
    thread: i32,
    file: OnceCell<File>,
}

impl Memory {
    pub fn of(thread: i32) -> Self {
        Self { thread, file: OnceCell::new() }
    }

    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let path = format!("/proc/{}/mem", self.thread);
        let file = File::options().read(true).write(true).open(path)?;
        Ok(self.file.get_or_init(|| file))
    }

    pub fn bytes(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.file()?.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    pub fn words(&self, address: u64, count: usize) -> io::Result<Vec<u64>> {
        let bytes = self.bytes(address, count * 8)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }

    /// This writes to read-only memory too.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.file()?.write_all_at(bytes, address)
    }

    /// Puts `bytes` at `address` while `work` runs, and then restores the memory. No thread of the
    /// process may run meanwhile.
    pub fn with_patch<T>(
        &self,
        address: u64,
        bytes: &[u8],
        work: impl FnOnce() -> T,
    ) -> io::Result<T> {
        let own = self.bytes(address, bytes.len())?;
        self.write(address, bytes)?;
        let outcome = work();
        self.write(address, &own).map(|()| outcome)
    }

    pub fn write_words(&self, address: u64, words: &[u64]) -> io::Result<()> {
        self.write(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
    }
}
