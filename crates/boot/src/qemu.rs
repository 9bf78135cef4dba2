//! A private copy of QEMU 10, for a Debian host whose own is older.
//!
//! The copy is one flat folder with the program, its firmware, its libraries and their loader. All
//! come from packages, so nothing that is later installed or removed on the host can break it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::error::Context;
use crate::{Error, Result, apt, cache};

/// The program's name.
pub const PROGRAM: &str = "qemu-system-x86_64";
/// The firmware that jumps to a PVH kernel.
pub const FIRMWARE: [&str; 2] = ["qboot.rom", "pvh.bin"];
/// The oldest major version that is worth fetching.
pub const WANTED_MAJOR: u32 = 10;

const PACKAGE: &str = "qemu-system-x86";
const ENTRY: &str = "qemu-v1";
const LOADER: &str = "ld-linux-x86-64.so.2";
const LIBRARY_FOLDERS: [&str; 2] = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];

/// The copy's folder, if `cache` has one.
pub fn cached(cache: &Path) -> Option<PathBuf> {
    std::path::absolute(cache.join(ENTRY)).ok().filter(|dir| dir.exists())
}

/// The copy's folder. It is downloaded into `cache` unless it is there.
pub fn fetch(cache: &Path) -> Result<PathBuf> {
    cache::entry(cache, ENTRY, |scratch| {
        let [root, entry] = ["packages", "entry"].map(|name| scratch.join(name));
        fs::create_dir_all(&entry).at("create", &entry)?;
        apt::backports::unpack(PACKAGE, WANTED_MAJOR, scratch, &root)?;
        for (name, source) in files(&root)? {
            let target = entry.join(name);
            fs::copy(&source, &target).at("copy", &source)?;
            // A jailed VMM reads it under a uid of its own.
            fs::set_permissions(&target, Permissions::from_mode(0o755)).at("share", &target)?;
        }
        Ok(entry)
    })
}

/// What QEMU needs of the packages that were unpacked into `root`, each by the name that it asks for.
fn files(root: &Path) -> Result<Vec<(String, PathBuf)>> {
    let folders = LIBRARY_FOLDERS.map(|folder| root.join(folder));
    let loader = folders.iter().map(|folder| folder.join(LOADER)).find(|path| path.exists());
    let loader = loader.ok_or_else(|| Error::NoBackport(format!("its packages lack {LOADER}")))?;
    let program = root.join("usr/bin").join(PROGRAM);
    let search_path = std::env::join_paths(&folders).map_err(std::io::Error::other);
    let listed = Command::new(&loader)
        .args(["--inhibit-cache", "--library-path"])
        .arg(search_path.at("search", root)?)
        .arg("--list")
        .arg(&program)
        .env_clear()
        .stdin(Stdio::null())
        .output()
        .at("run", &loader)?;
    if !listed.status.success() {
        return Err(Error::NoBackport(String::from_utf8_lossy(&listed.stderr).trim().into()));
    }
    let mut files = loaded_objects(&String::from_utf8_lossy(&listed.stdout)).files;
    files.push((PROGRAM.into(), program));
    files.extend(FIRMWARE.map(|name| (name.into(), root.join("usr/share/qemu").join(name))));
    Ok(files)
}

/// What a dynamic program loads.
#[derive(Debug, Default, PartialEq)]
pub struct LoadedObjects {
    /// The libraries and the loader, each by the file name that it is asked for.
    pub files: Vec<(String, PathBuf)>,
    /// Where the program expects its loader. A static program has none.
    pub loader: Option<PathBuf>,
}

/// Reads a listing like `ldd`'s.
pub fn loaded_objects(listing: &str) -> LoadedObjects {
    let mut found = LoadedObjects::default();
    for (object, _address) in listing.lines().filter_map(|line| line.trim().rsplit_once(" (0x")) {
        let (name, path) = object.split_once(" => ").unwrap_or((object, object));
        if name.starts_with('/') {
            found.loader = Some(name.into());
        }
        if path.starts_with('/') {
            found.files.push((name.rsplit('/').next().unwrap_or(name).into(), path.into()));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_program_needs_nothing() {
        assert_eq!(loaded_objects("Firecracker v1.16.1\n"), LoadedObjects::default());
    }

    #[test]
    fn a_loader_that_was_run_by_name_is_taken_from_there() {
        let listing = "\tlinux-vdso.so.1 (0x1)\n\tlibc.so.6 => /a b/libc.so.6 (0x2)\n\
                       \t/lib64/ld.so => /a b/ld.so (0x3)\n";
        let files = ["libc.so.6", "ld.so"].map(|name| (name.into(), Path::new("/a b").join(name)));
        let expected = LoadedObjects { files: files.into(), loader: Some("/lib64/ld.so".into()) };
        assert_eq!(loaded_objects(listing), expected);
    }
}
