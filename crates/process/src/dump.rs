//! A dump as one flat image, which is stored like any other.
//!
//! ```text
//!  length of the index (u64, little-endian) │ index (JSON) │ file │ file │ ...
//! ```
//!
//! Each file starts on a page. CRIU wants a folder, so a restore unpacks the image again, into a
//! tmpfs that is attached nowhere and so goes with the server.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use ortet_freezer::Calls;
use parking_lot::Mutex;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::agents::{Agents, is_agent};
use crate::criu;

const PAGE_BYTES: usize = 4096;
const CHUNK_BYTES: usize = 1 << 20;
const MOST_INDEX_BYTES: u64 = 64 << 20;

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
    folder: TempDir,
    /// The start of the image, up to the first file.
    head: Vec<u8>,
    files: Vec<(String, u64)>,
}

/// Where dumps are while CRIU writes or reads them.
pub(crate) struct Scratch {
    tmpfs: OwnedFd,
    /// The dumps that are being restored. The children of a fork unpack theirs only once.
    unpacked: Mutex<HashMap<u64, Weak<Unpacked>>>,
}

type Unpacked = Mutex<Option<TempDir>>;

/// The images for one restore.
pub(crate) struct Images {
    pub(crate) folder: TempDir,
    _shared: Arc<Unpacked>,
}

fn padded(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE_BYTES as u64)
}

impl Dump {
    pub(crate) fn new(
        folder: TempDir,
        agent: &Path,
        calls: Calls,
        loop_numbers: Vec<u32>,
    ) -> io::Result<Self> {
        symlink(agent, folder.path().join(agent.file_name().unwrap_or_default()))?;
        let mut files = Vec::new();
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(".img") || is_agent(&name) {
                files.push((name, fs::metadata(entry.path())?.len()));
            }
        }
        let index = Index { id: fastrand::u64(..), files, calls, loop_numbers, start: 0 };
        let text = serde_json::to_vec(&index)?;
        let mut head = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
        head.resize(head.len().next_multiple_of(PAGE_BYTES), 0);
        Ok(Self { folder, head, files: index.files })
    }

    /// The size of the image in bytes.
    pub fn size(&self) -> u64 {
        self.head.len() as u64 + self.files.iter().map(|(_, bytes)| padded(*bytes)).sum::<u64>()
    }

    /// Gives the whole image in order, as offsets and whole pages. This blocks.
    pub fn for_each(&self, mut write: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        write(0, &self.head)?;
        let (mut offset, mut chunk) = (self.head.len() as u64, Vec::with_capacity(CHUNK_BYTES));
        for (name, bytes) in &self.files {
            let file = File::open(self.folder.path().join(name))?;
            let end = offset + padded(*bytes);
            while offset < end {
                chunk.clear();
                if (&file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? == 0 {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                chunk.resize(chunk.len().next_multiple_of(PAGE_BYTES), 0);
                write(offset, &chunk)?;
                offset += chunk.len() as u64;
            }
        }
        Ok(())
    }
}

impl Index {
    pub(crate) fn read(image: &File) -> io::Result<Self> {
        let mut length = [0; 8];
        image.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length).min(MOST_INDEX_BYTES);
        let mut text = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        image.read_exact_at(&mut text, 8)?;
        let index: Self = serde_json::from_slice(&text)?;
        match index.files.iter().find(|(name, _)| name.contains('/')) {
            Some((name, _)) => Err(io::Error::other(format!("{name:?} is no file of a dump"))),
            None => Ok(Self { start: padded(8 + length), ..index }),
        }
    }

    /// The file that the dump's agent ran from.
    pub(crate) fn provide_agent(&self, mut image: &File, agents: &Agents) -> io::Result<PathBuf> {
        let found = self.places().find(|(name, ..)| is_agent(name));
        let (name, offset, bytes) = found.ok_or(ErrorKind::InvalidData)?;
        image.seek(SeekFrom::Start(offset))?;
        agents.provide(name, image.take(bytes))
    }

    /// Each file's name, offset and length.
    fn places(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.files.iter().scan(self.start, |next, (name, bytes)| {
            let offset = std::mem::replace(next, *next + padded(*bytes));
            Some((name.as_str(), offset, *bytes))
        })
    }

    fn criu_files(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.places().filter(|(name, ..)| !is_agent(name))
    }
}

impl Scratch {
    pub(crate) fn new() -> io::Result<Self> {
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "size", "100%")?;
        fsconfig_create(&context)?;
        let tmpfs = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(Self { tmpfs, unpacked: Mutex::default() })
    }

    /// A restore reads its images as the container's root, through a descriptor.
    pub(crate) fn folder(&self) -> io::Result<TempDir> {
        let folder = tempfile::tempdir_in(format!("/proc/self/fd/{}", self.tmpfs.as_raw_fd()))?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).map(|()| folder)
    }

    /// The files of `image`, for a container whose ids begin at `first_id`.
    pub(crate) fn unpack(&self, image: &File, index: &Index, first_id: u32) -> io::Result<Images> {
        let shared = {
            let mut all = self.unpacked.lock();
            all.retain(|_, unpacked| unpacked.strong_count() > 0);
            let shared = all.get(&index.id).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(index.id, Arc::downgrade(&shared));
            shared
        };
        let source = match &mut *shared.lock() {
            Some(folder) => folder.path().to_owned(),
            empty => empty.insert(self.extract(image, index)?).path().to_owned(),
        };
        let folder = self.folder()?;
        for (name, ..) in index.criu_files() {
            let (from, to) = (source.join(name), folder.path().join(name));
            if criu::is_user_namespace(name) {
                fs::write(&to, criu::with_first_id(&fs::read(from)?, first_id)?)?;
                share(&to)?;
            } else {
                fs::hard_link(from, to)?;
            }
        }
        Ok(Images { folder, _shared: shared })
    }

    fn extract(&self, mut image: &File, index: &Index) -> io::Result<TempDir> {
        let folder = self.folder()?;
        for (name, offset, bytes) in index.criu_files() {
            let path = folder.path().join(name);
            image.seek(SeekFrom::Start(offset))?;
            if io::copy(&mut image.take(bytes), &mut File::create(&path)?)? != bytes {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            share(&path)?;
        }
        Ok(folder)
    }
}

fn share(file: &Path) -> io::Result<()> {
    fs::set_permissions(file, Permissions::from_mode(0o444))
}
