//! These tests unpack into a real root, make devices and change owners, so they need to be root.

mod layers;
mod merges;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::UnshareFlags;
use tar_core::EntryType;
use tar_core::builder::EntryBuilder;

use super::{Rules, Xattr, unpack, xattrs_of};
use crate::error::Result;

/// Runs `work` on a thread whose root is `root`, as the guest's is its image.
fn inside<T: Send>(root: &Path, work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            // SAFETY: the descriptor table stays shared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }.unwrap();
            rustix::process::chroot(root).expect("this test must run as root");
            rustix::process::chdir("/").unwrap();
            rustix::process::umask(0o022.into());
            work()
        });
        thread.join().unwrap()
    })
}

fn unpack_into(root: &Path, mut tar: &[u8], rules: Rules) -> Result<()> {
    inside(root, || unpack(&mut tar, &rules, &mut |_| Ok(())))
}

fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// One entry of a tar, in the given format. `text` is a file's content or a link's target.
fn entry_in(mut header: EntryBuilder, path: &str, kind: EntryType, text: &str) -> Vec<u8> {
    let content = if kind == EntryType::Regular { text } else { "" };
    if matches!(kind, EntryType::Link | EntryType::Symlink) {
        header.link_name(text);
    }
    let mut bytes =
        header.path(path).entry_type(kind).size(content.len() as u64).unwrap().finish_bytes();
    bytes.extend(content.as_bytes());
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

/// A tar from entries written as `folder/`, `file=content`, `link->target` or `link=>hard target`.
fn tar(entries: &[&str]) -> Vec<u8> {
    let entry = |text: &&str| {
        let kinds =
            [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)];
        let found = kinds.into_iter().find_map(|(mark, kind)| Some((text.split_once(mark)?, kind)));
        let ((path, text), kind) = found.unwrap_or(((text, ""), EntryType::Directory));
        let mut header = EntryBuilder::new_ustar();
        header.mode(0o750).unwrap().uid(7).unwrap().gid(8).unwrap().mtime(1_600_000_000).unwrap();
        entry_in(header, path, kind, text)
    };
    entries.iter().flat_map(entry).chain([0; 1024]).collect()
}

/// All that is compared about a file.
#[derive(Debug, PartialEq, Eq)]
struct Facts {
    mode: u32,
    owner: (u32, u32),
    links: u64,
    device: u64,
    /// None for a time that came from the clock and not from an archive.
    modified: Option<(i64, i64)>,
    content: Vec<u8>,
    xattrs: Vec<Xattr>,
}

/// Every time in these tests' archives is before this one.
const RECENT: i64 = 1_700_000_000;

fn survey(root: &Path) -> BTreeMap<PathBuf, Facts> {
    let (mut all, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let found = fs::symlink_metadata(&path).unwrap();
            let content = match fs::read_link(&path) {
                Ok(target) => target.into_os_string().into_encoded_bytes(),
                Err(_) if found.is_file() => fs::read(&path).unwrap(),
                Err(_) => Vec::new(),
            };
            let mut xattrs = xattrs_of(&path);
            xattrs.sort();
            let facts = Facts {
                mode: found.mode(),
                owner: (found.uid(), found.gid()),
                links: found.nlink(),
                device: found.rdev(),
                modified: (found.mtime() < RECENT).then(|| (found.mtime(), found.mtime_nsec())),
                content,
                xattrs,
            };
            all.insert(path.strip_prefix(root).unwrap().to_owned(), facts);
            pending.extend(found.is_dir().then_some(path));
        }
    }
    all
}

fn names(root: &Path) -> Vec<String> {
    survey(root).keys().map(|path| path.display().to_string()).collect()
}
