//! A dump as one flat image, which is stored like any other.
//!
//! ```text
//!  length of the index (u64, little-endian) │ index (JSON) │ file │ file │ ...
//! ```
//!
//! Each file starts on a page. CRIU wants a folder, so a restore unpacks the image again.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ortet_freezer::Calls;
use ortet_util::WeakCache;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::agents::{Agents, is_agent};
use crate::criu;
use crate::tmpfs::Tmpfs;

const PAGE_BYTES: usize = 4096;
const CHUNK_BYTES: usize = 1 << 20;
const MAX_INDEX_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    /// Tells this dump from all others.
    id: u64,
    /// Names and lengths, in the order of the image.
    files: Vec<(String, u64)>,
    /// The system calls that its threads were in.
    pub(crate) calls: Calls,
    /// Programs see these as the devices of their files, so a restore takes them if it can.
    pub(crate) loop_numbers: Vec<u32>,
    /// The offset of the first file.
    #[serde(skip)]
    start: u64,
}

/// A container's processes and their memory.
pub struct Dump {
    folder: Tmpfs,
    /// The start of the image, up to the first file.
    head: Vec<u8>,
    index: Index,
}

/// What a container is restored from.
pub enum Source {
    /// One that this server has made.
    Dump(Arc<Dump>),
    /// A file that holds all that [`Dump::for_each`] gave.
    Image(PathBuf),
}

/// The images that are being restored. Restores that overlap unpack theirs only once.
#[derive(Default)]
pub(crate) struct UnpackedDumps {
    unpacked: WeakCache<u64, Dump>,
}

fn padded(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE_BYTES as u64)
}

impl Dump {
    pub(crate) fn new(
        folder: Tmpfs,
        agent: &Path,
        calls: Calls,
        loop_numbers: Vec<u32>,
    ) -> io::Result<Self> {
        symlink(agent, folder.path().join(agent.file_name().unwrap_or_default()))?;
        let mut files = Vec::new();
        for entry in fs::read_dir(folder.path())? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(".img") {
                share(&entry.path())?;
            }
            if name.ends_with(".img") || is_agent(&name) {
                files.push((name, fs::metadata(entry.path())?.len()));
            }
        }
        Self::of(folder, Index { id: fastrand::u64(..), files, calls, loop_numbers, start: 0 })
    }

    fn of(folder: Tmpfs, index: Index) -> io::Result<Self> {
        let text = serde_json::to_vec(&index)?;
        let mut head = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
        head.resize(head.len().next_multiple_of(PAGE_BYTES), 0);
        Ok(Self { folder, head, index })
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    /// The file that its agent ran from.
    pub(crate) fn agent(&self) -> io::Result<PathBuf> {
        let found = self.index.files.iter().find(|(name, _)| is_agent(name));
        fs::read_link(self.folder.path().join(&found.ok_or(ErrorKind::InvalidData)?.0))
    }

    /// A folder with its files for CRIU, for a container whose ids begin at `first_id`, and whose
    /// clocks are `later` than they were.
    pub(crate) fn prepare_images(&self, first_id: u32, later: Duration) -> io::Result<TempDir> {
        let folder = tempfile::tempdir_in(self.folder.path())?;
        // A restore reads its images as the container's root, through a descriptor.
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        for (name, _) in self.index.files.iter().filter(|(name, _)| !is_agent(name)) {
            let (from, to) = (self.folder.path().join(name), folder.path().join(name));
            if criu::is_user_namespace(name) {
                fs::write(&to, criu::with_first_id(&fs::read(from)?, first_id)?)?;
                share(&to)?;
            } else if criu::is_time_namespace(name) && !later.is_zero() {
                fs::write(&to, criu::with_later_clocks(&fs::read(from)?, later)?)?;
                share(&to)?;
            } else {
                fs::hard_link(from, to)?;
            }
        }
        Ok(folder)
    }

    /// The size of the image in bytes.
    pub fn size(&self) -> u64 {
        self.head.len() as u64
            + self.index.files.iter().map(|(_, bytes)| padded(*bytes)).sum::<u64>()
    }

    /// Reads a part of the image. This blocks.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let end = offset + into.len() as u64;
        if end > self.size() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let position = |at: u64| usize::try_from(at.clamp(offset, end) - offset).unwrap_or(0);
        let head = self.head.get(usize::try_from(offset).unwrap_or(usize::MAX)..).unwrap_or(&[]);
        let mut start = self.head.len() as u64;
        into[..position(start)].copy_from_slice(&head[..position(start)]);
        for (name, bytes) in &self.index.files {
            let [from, to, next] = [0, *bytes, padded(*bytes)].map(|at| position(start + at));
            if from < to {
                let file = File::open(self.folder.path().join(name))?;
                file.read_exact_at(&mut into[from..to], offset.saturating_sub(start))?;
            }
            into[to..next].fill(0);
            start += padded(*bytes);
        }
        Ok(())
    }

    /// Gives the whole image in order, as offsets and whole pages. This blocks.
    pub fn for_each(&self, mut write: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let (size, mut chunk) = (self.size(), vec![0; CHUNK_BYTES]);
        (0..size).step_by(CHUNK_BYTES).try_for_each(|offset| {
            chunk.truncate(usize::try_from(size - offset).unwrap_or(CHUNK_BYTES));
            self.read_at(offset, &mut chunk)?;
            write(offset, &chunk)
        })
    }
}

impl Index {
    fn read(image: &File) -> io::Result<Self> {
        let mut length = [0; 8];
        image.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length).min(MAX_INDEX_BYTES);
        let mut text = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        image.read_exact_at(&mut text, 8)?;
        let index: Self = serde_json::from_slice(&text)?;
        match index.files.iter().find(|(name, _)| name.contains('/')) {
            Some((name, _)) => Err(io::Error::other(format!("{name:?} is no file of a dump"))),
            None => Ok(Self { start: padded(8 + length), ..index }),
        }
    }

    /// Each file's name, offset and length.
    fn places(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.files.iter().scan(self.start, |next, (name, bytes)| {
            let offset = std::mem::replace(next, *next + padded(*bytes));
            Some((name.as_str(), offset, *bytes))
        })
    }
}

impl UnpackedDumps {
    pub(crate) fn open(&self, source: Source, agents: &Agents) -> io::Result<Arc<Dump>> {
        let image = match source {
            Source::Dump(dump) => return Ok(dump),
            Source::Image(path) => File::open(path)?,
        };
        let index = Index::read(&image)?;
        self.unpacked.get_or_make(index.id, || Self::unpack(&image, index, agents))
    }

    fn unpack(mut image: &File, index: Index, agents: &Agents) -> io::Result<Dump> {
        // Each restore adds a log.
        let folder = Tmpfs::new(image.metadata()?.len() + (1 << 30))?;
        for (name, offset, bytes) in index.places() {
            let path = folder.path().join(name);
            image.seek(SeekFrom::Start(offset))?;
            if is_agent(name) {
                symlink(agents.provide(name, image.take(bytes))?, path)?;
            } else if io::copy(&mut image.take(bytes), &mut File::create(&path)?)? == bytes {
                share(&path)?;
            } else {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Dump::of(folder, index)
    }
}

fn share(file: &Path) -> io::Result<()> {
    fs::set_permissions(file, Permissions::from_mode(0o444))
}
