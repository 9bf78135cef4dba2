//! Puts one entry's content and attributes on the disk.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, fchown, lchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, Timestamps, XattrFlags};
use rustix::io::Errno;

use super::reader::{Entry, Kind, Reader};
use crate::error::{Context, Result, on_file};

/// Asked to make room for so many bytes before they are written.
pub type Reserve<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

pub fn create_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// Writes a file's extents, leaving holes between them.
pub fn fill(
    file: &File,
    path: &Path,
    size: u64,
    extents: &[Range<u64>],
    tar: &mut Reader<'_>,
    reserve: Reserve<'_>,
) -> Result<()> {
    let mut written_to = 0;
    for Range { start, end } in extents {
        let mut offset = *start;
        while offset < *end {
            let bytes = tar.content(end - offset).doing(on_file("read", path))?;
            reserve(bytes.len() as u64)?;
            file.write_all_at(bytes, offset).doing(on_file("write", path))?;
            offset += bytes.len() as u64;
            written_to = offset;
        }
    }
    if written_to == size { Ok(()) } else { file.set_len(size).doing(on_file("write", path)) }
}

/// Sets everything but the times. The order matters: a change of owner clears the set-id bits and
/// file capabilities.
pub fn set_attributes(path: &Path, file: Option<&File>, entry: &Entry) -> io::Result<()> {
    let (uid, gid, mode) =
        (Some(entry.owner.uid), Some(entry.owner.gid), Mode::from_raw_mode(entry.mode));
    if let Some(file) = file {
        fchown(file, uid, gid)?;
        rustix::fs::fchmod(file, mode)?;
    } else {
        lchown(path, uid, gid)?;
        if !matches!(entry.kind, Kind::Symlink(_)) {
            rustix::fs::chmod(path, mode)?;
        }
    }
    // The label of the machine that built the image means nothing here.
    for (name, value) in entry.xattrs.iter().filter(|(name, _)| name != b"security.selinux") {
        match rustix::fs::lsetxattr(path, name.as_slice(), value, XattrFlags::empty()) {
            // Docker too skips what Linux cannot hold, such as macOS's attributes or a user's on a link.
            Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

pub fn clear_xattrs(path: &Path) -> io::Result<()> {
    let remove = |(name, _): &super::Xattr| match rustix::fs::lremovexattr(path, name.as_slice()) {
        // A container may not change the attributes of the host's security modules.
        Err(Errno::PERM) => Ok(()),
        removed => removed,
    };
    Ok(super::xattrs_of(path).iter().try_for_each(remove)?)
}

pub fn set_times(path: &Path, times: &Timestamps) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, path, times, AtFlags::SYMLINK_NOFOLLOW)?)
}
