//! What a worker writes down for its successor: the settings, and each open image.
//!
//! The notes are files on a tmpfs that is mounted nowhere. So they last exactly as long as the
//! daemon, a full disk cannot keep them from being written, and their secrets never reach a disk.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ortet_store::{LayerId, StackRecord};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Frontend, Result, Sharing};

const SETTINGS: &str = "settings";

#[derive(Clone)]
pub(crate) struct Notes(Arc<OwnedFd>);

/// One image's note, which goes when this is dropped.
pub(crate) struct Note(PathBuf);

#[derive(Serialize, Deserialize)]
pub(crate) struct Settings {
    pub frontend: Frontend,
    pub store: ortet_store::Config,
    pub reserve_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RamState {
    pub holder: String,
    pub inodes: Vec<u64>,
    pub stack: StackRecord,
    pub sharing: Option<Sharing>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DiskState {
    pub holder: String,
    pub slot: u32,
    /// Names its uppers, and is its inode if it is a file.
    pub number: u64,
    /// Its ublk device, if it is one.
    pub device: Option<u32>,
    pub read_only: bool,
    pub stack: StackRecord,
    /// Sealed layers that have not been handed over to the server. They are deleted with the disk.
    pub unreported: Vec<LayerId>,
    /// See [`ortet_overlaybd::Progress`].
    pub cut: u64,
    pub absorbed: u64,
}

pub(crate) struct OpenImages {
    pub ram: Vec<RamState>,
    pub disks: Vec<DiskState>,
}

impl Notes {
    pub fn create() -> io::Result<Self> {
        let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&tmpfs)?;
        Ok(Self(Arc::new(fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)))
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }

    pub fn keep_settings(&self, settings: &Settings) -> Result<()> {
        // Clients may greet at the same time.
        let draft = self.path(&format!("draft-{:?}", std::thread::current().id()));
        replace(&self.path(SETTINGS), &draft, settings)
    }

    pub fn of_ram(&self, holder: &str) -> Note {
        let name: String = holder.bytes().map(|byte| format!("{byte:02x}")).collect();
        Note(self.path(&format!("ram-{name}")))
    }

    pub fn of_disk(&self, number: u64) -> Note {
        Note(self.path(&format!("disk-{number}")))
    }

    /// Removes the notes of images that could not be opened again.
    pub fn forget(&self, holder: &str) {
        drop(self.of_ram(holder));
        let disks = self.all::<DiskState>("disk-").into_iter().flatten();
        disks.filter(|disk| disk.holder == holder).for_each(|disk| drop(self.of_disk(disk.number)));
    }

    pub fn read(&self) -> io::Result<(Option<Settings>, OpenImages)> {
        let open = OpenImages { ram: self.all("ram-")?, disks: self.all("disk-")? };
        Ok((self.all(SETTINGS)?.pop(), open))
    }

    fn all<T: DeserializeOwned>(&self, prefix: &str) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(self.path(""))? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            if name.to_string_lossy().starts_with(prefix) && path.extension().is_none() {
                found.push(serde_json::from_slice(&fs::read(path)?)?);
            }
        }
        Ok(found)
    }
}

impl Note {
    pub fn write(&self, state: &impl Serialize) -> Result<()> {
        replace(&self.0, &self.0.with_extension("draft"), state)
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn replace(path: &Path, draft: &Path, value: &impl Serialize) -> Result<()> {
    let write = || {
        fs::write(draft, serde_json::to_vec(value)?)?;
        fs::rename(draft, path)
    };
    write().map_err(Error::file("write the note", path))
}
