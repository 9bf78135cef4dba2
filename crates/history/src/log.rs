//! The file of one sandbox.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::content::push_line;
use crate::{Content, Entry, Line, Summary};

/// A log, which holds no descriptor between calls. Its file is made by the first write.
pub struct Log {
    path: PathBuf,
    /// The lock keeps a write from going to a file that is being replaced.
    bytes: Mutex<u64>,
}

impl Log {
    /// The log in this file.
    pub fn at(path: PathBuf) -> Self {
        Self { bytes: Mutex::new(fs::metadata(&path).map_or(0, |file| file.len())), path }
    }

    /// Its size.
    pub fn bytes(&self) -> u64 {
        *self.bytes.lock()
    }

    /// Adds a summary.
    pub fn describe(&self, summary: &Summary) -> io::Result<()> {
        let mut bytes = Vec::new();
        push_line(&mut bytes, &Line::Summary(summary));
        self.append(&bytes)
    }

    /// Adds entries, or revisions of them.
    pub fn add(&self, entries: &[Entry]) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(1024);
        entries.iter().for_each(|entry| push_line(&mut bytes, &Line::Entry(entry)));
        self.append(&bytes)
    }

    /// Adds what another copy has and this one lacks.
    pub fn merge(&self, other: Content) -> io::Result<()> {
        self.append(&other.beyond(&Content::parse(&self.read()?)).into_bytes())
    }

    /// Its lines.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read,
        }
    }

    /// Rewrites it to take about `bytes`. Writers wait only while the file is replaced. Two calls
    /// must not run at once.
    pub fn shrink(&self, bytes: u64) -> io::Result<()> {
        let (mut old, length) = {
            let _no_write_under_way = self.bytes.lock();
            let old = File::open(&self.path)?;
            let length = old.metadata()?.len();
            (old, length)
        };
        let mut lines = Vec::new();
        (&old).take(length).read_to_end(&mut lines)?;
        let kept = Content::parse(&lines).shrunk(bytes.try_into().unwrap_or(usize::MAX));
        let draft = self.path.with_extension("new");
        let mut new =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut replace = |kept: Content| {
            new.write_all(&kept.into_bytes())?;
            new.sync_data()?;
            let mut bytes = self.bytes.lock();
            old.seek(SeekFrom::Start(length))?;
            io::copy(&mut old, &mut new)?;
            fs::rename(&draft, &self.path)?;
            *bytes = new.stream_position()?;
            io::Result::Ok(())
        };
        replace(kept).inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    fn append(&self, lines: &[u8]) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let mut bytes = self.bytes.lock();
        File::options().append(true).create(true).mode(0o600).open(&self.path)?.write_all(lines)?;
        *bytes += lines.len() as u64;
        Ok(())
    }
}
