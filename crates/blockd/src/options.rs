//! The daemon's settings, and the files that follow from them.

use std::fmt;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How a daemon is run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// The daemon's own folder. Sealing copies no data if it shares a filesystem with `layers`.
    pub dir: PathBuf,
    /// The node's layer folder.
    pub layers: PathBuf,
    /// How disks are shown.
    pub frontend: Frontend,
    /// The folder in which the daemon caches what it fetches.
    pub cache: PathBuf,
    /// The free space that guests' writes leave on the filesystem of `dir`.
    pub reserve_bytes: u64,
    /// Where layers without a file are read from. It holds secrets, so the client sends it over the
    /// socket, and it is left out of the serialized form.
    #[serde(skip)]
    pub store: ortet_store::Config,
}

/// How disks are shown to a VMM. RAM images are always files on the FUSE mount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Frontend {
    /// The fastest that works.
    #[default]
    Auto,
    /// Files on the FUSE mount.
    Fuse,
    /// Block devices, for writable disks. FUSE serves any for which one cannot be made.
    Ublk,
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Fuse => "FUSE",
            Self::Ublk => "ublk",
        })
    }
}

/// The daemon's folder, which only its owner can enter.
#[derive(Debug)]
pub(crate) struct DaemonDir {
    path: PathBuf,
    handle: File,
}

impl DaemonDir {
    pub fn open(dir: &Path) -> Result<Self> {
        let mut builder = fs::DirBuilder::new();
        builder.recursive(true).mode(0o700).create(dir).map_err(Error::file("create", dir))?;
        let path = dir.canonicalize().map_err(Error::file("open", dir))?;
        let handle = File::open(&path).map_err(Error::file("open", dir))?;
        rustix::fs::fchmod(&handle, rustix::fs::Mode::RWXU).map_err(Error::file("protect", dir))?;
        Ok(Self { path, handle })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn mount_point(&self) -> PathBuf {
        self.path.join("mnt")
    }

    pub fn uppers(&self) -> PathBuf {
        self.path.join("uppers")
    }

    /// Goes through a descriptor, since a socket's address is limited to 107 bytes.
    pub fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/control.sock", self.handle.as_raw_fd()).into()
    }

    pub fn relay_socket(&self) -> PathBuf {
        self.socket().with_file_name("peers.sock")
    }

    /// Waits for the lock of this name, which is held until the file is closed.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        let file = File::create(&path).map_err(Error::file("create", &path))?;
        file.lock().map_err(Error::file("lock", &path))?;
        Ok(file)
    }
}
