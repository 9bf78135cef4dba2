//! Temporary files on the guest's own disk, also for a thread that is in a read-only service.

use std::fs::File;
use std::io;
use std::sync::LazyLock;

use rustix::fs::{Mode, OFlags, openat};

static ROOT: LazyLock<io::Result<File>> = LazyLock::new(|| File::open("/"));

/// Call this before any thread enters a service.
pub fn prepare() {
    LazyLock::force(&ROOT);
}

/// A new file without a name.
pub fn file() -> io::Result<File> {
    let root = ROOT.as_ref().map_err(io::Error::kind)?;
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(openat(root, ".", flags, Mode::from_raw_mode(0o600))?.into())
}
