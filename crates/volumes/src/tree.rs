//! Walks a tree that a guest has made, and may be changing. No walk follows a link.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::store::unless_missing;

/// How deep a walk goes. Each level takes a descriptor and some stack.
pub(crate) const MAX_LEVELS: usize = 128;

/// What each file and folder counts for beside its blocks, so that empty ones are not free.
pub(crate) const ENTRY_BYTES: u64 = 256;

/// What a folder that is too deep to measure counts for: more than any quota.
const UNMEASURABLE_BYTES: u64 = 1 << 50;

/// The names in a folder, without `.` and `..`.
pub(crate) fn names(folder: &File) -> io::Result<impl Iterator<Item = io::Result<CString>>> {
    let all = Dir::new(crate::volume::open_folder(folder)?)?;
    let all = all.map(|entry| io::Result::Ok(entry?.file_name().to_owned()));
    Ok(all.filter(|name| !name.as_ref().is_ok_and(|it| matches!(it.to_bytes(), b"." | b".."))))
}

/// Gives `None` if the name is no folder, or is gone.
fn enter(folder: &File, name: &CStr) -> io::Result<Option<File>> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match rustix::fs::openat(folder, name, flags, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        opened => Ok(Some(opened?.into())),
    }
}

/// The space that all in a folder takes. A file with several names counts once.
pub(crate) fn measure(folder: &File) -> io::Result<u64> {
    fn below(folder: &File, level: usize, linked: &mut HashSet<u64>) -> io::Result<u64> {
        if level > MAX_LEVELS {
            return Ok(UNMEASURABLE_BYTES);
        }
        let mut bytes = 0;
        for name in unless_missing(names(folder))?.into_iter().flatten() {
            let name = name?;
            let found = rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW);
            let Some(found) = unless_missing(found.map_err(Into::into))? else { continue };
            let is_folder = FileType::from_raw_mode(found.st_mode).is_dir();
            bytes += ENTRY_BYTES;
            if is_folder || found.st_nlink < 2 || linked.insert(found.st_ino) {
                bytes += u64::try_from(found.st_blocks).unwrap_or(0) * 512;
            }
            if is_folder && let Some(inner) = enter(folder, &name)? {
                bytes = UNMEASURABLE_BYTES.min(bytes + below(&inner, level + 1, linked)?);
            }
        }
        Ok(bytes)
    }
    below(folder, 0, &mut HashSet::new())
}

/// Removes all that is in `top`, however deep.
pub(crate) fn empty(top: &File) -> io::Result<()> {
    // Folders that were too deep have been moved to the top, and another pass finds them there.
    while empty_below(top, top, 0)? {}
    Ok(())
}

/// Gives whether it has moved a folder to `top`.
fn empty_below(top: &File, folder: &File, level: usize) -> io::Result<bool> {
    let mut has_moved = false;
    for name in unless_missing(names(folder))?.into_iter().flatten() {
        let name = name?;
        let removed = match enter(folder, &name)? {
            None => rustix::fs::unlinkat(folder, &name, AtFlags::empty()),
            Some(_) if level >= MAX_LEVELS => {
                has_moved = true;
                rustix::fs::renameat(folder, &name, top, uuid::Uuid::new_v4().to_string())
            }
            Some(inner) => {
                has_moved |= empty_below(top, &inner, level + 1)?;
                rustix::fs::unlinkat(folder, &name, AtFlags::REMOVEDIR)
            }
        };
        unless_missing(removed.map_err(Into::into))?;
    }
    Ok(has_moved)
}
