//! Puts on a sandbox's disk what programs expect of a machine. A build's disk gets none of it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ortet_agent_proto::link;
use rustix::mount::{UnmountFlags, unmount};

use super::{modules, mounts};
use crate::error::{Context, Result, on_file};

const MAX_HOSTS_BYTES: u64 = 16 << 20;

static IS_PREPARED: AtomicBool = AtomicBool::new(false);

pub(super) fn is_prepared() -> bool {
    IS_PREPARED.load(Relaxed)
}

/// A failure, as with an unusual image or a full disk, is only reported.
pub fn prepare() {
    IS_PREPARED.store(true, Relaxed);
    let results = mounts::ETC_FILES.map(make_plain).into_iter().chain([link_modules()]);
    results.filter_map(Result::err).for_each(|error| error.report());
}

/// Replaces the mount on a file in `/etc` by a copy, since editors replace the file that they edit.
fn make_plain(name: &str) -> Result<()> {
    let path = format!("/etc/{name}");
    let text = fs::read(&path).doing(on_file("read", &path))?;
    unmount(&path, UnmountFlags::NOFOLLOW).doing(on_file("unmount", &path))?;
    // An earlier boot of this disk wrote it, and it may have been edited since.
    if name == "hosts" && names_own_address(&path) {
        return Ok(());
    }
    let new = format!("{path}.ortet");
    let _ = fs::remove_file(&new);
    let written = File::create_new(&new).and_then(|mut file| file.write_all(&text));
    let written = written.and_then(|()| fs::rename(&new, &path));
    written.doing(on_file("write", &path)).or_else(|error| {
        let _ = fs::remove_file(&new);
        mounts::bind_into_etc(name).and(Err(error))
    })
}

/// Reading anything but a small, regular file could keep the guest from ever starting.
fn names_own_address(path: &str) -> bool {
    let address = link::USER.guest_ip.to_string();
    fs::symlink_metadata(path).is_ok_and(|it| it.is_file() && it.len() <= MAX_HOSTS_BYTES)
        && fs::read(path).is_ok_and(|text| String::from_utf8_lossy(&text).contains(&address))
}

/// `modprobe` looks only there.
fn link_modules() -> Result<()> {
    let path =
        Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy());
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    fs::create_dir_all("/lib/modules")
        .and_then(|()| symlink(modules::TREE, &path))
        .doing(on_file("link", &path))
}
