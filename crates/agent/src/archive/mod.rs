//! Tar archives into and out of the filesystem. All of this blocks.
//!
//! Paths start at the calling thread's root, so a link in an archive cannot lead out of the image.

pub mod dataset;
pub mod drives;
mod pack;
mod reader;
mod store;
#[cfg(test)]
mod tests;
mod unpack;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

pub use pack::{ExportMode, check_source, pack};
pub use unpack::{Merge, Rules, unpack};

const BLOCK_BYTES: u64 = 512;

/// An extended attribute's name and value.
type Xattr = (Vec<u8>, Vec<u8>);

/// The extended attributes of `path` itself that can be read.
pub fn xattrs_of(path: &Path) -> Vec<Xattr> {
    use rustix::fs::{lgetxattr, lgetxattr_query, llistxattr, llistxattr_query};
    use rustix::io::Result;
    let read = |size: Result<usize>, call: &dyn Fn(&mut [u8]) -> Result<usize>| {
        let mut bytes = vec![0; size.ok()?];
        if !bytes.is_empty() {
            let length = call(&mut bytes).ok()?;
            bytes.truncate(length);
        }
        Some(bytes)
    };
    let names =
        read(llistxattr_query(path), &|buffer| llistxattr(path, buffer)).unwrap_or_default();
    let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let value = |name| read(lgetxattr_query(path, name), &|buffer| lgetxattr(path, name, buffer));
    names.filter_map(|name| Some((name.into(), value(name)?))).collect()
}

/// Whether a file is in `/proc`, `/sys` or the like, where sizes mean nothing and nothing is stored.
pub fn is_virtual_file(file: &fs::File) -> bool {
    const RAMFS: u64 = 0x8584_58f6;
    const TMPFS: u64 = 0x0102_1994;
    const FUSE: u64 = 0x6573_5546;
    rustix::fs::fstatfs(file).is_ok_and(|found| {
        found.f_blocks == 0
            && u64::try_from(found.f_type).is_ok_and(|it| ![RAMFS, TMPFS, FUSE].contains(&it))
    })
}

/// Removes whatever is at `path`, if anything is.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
