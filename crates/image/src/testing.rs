//! What this crate's tests share. Those that need a VM are in the workspace's `tests/e2e`.

use std::io::Write;
use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use tar::{EntryType, Header};

use crate::archive::{Blob, Tarball, UnpackBudget};
use crate::error::ArchiveError;

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() }
}

pub(crate) fn blob(bytes: &[u8]) -> Blob {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Blob::whole(file).unwrap()
}

/// `name/` is a folder, `name -> target` a link and `name => target` a hard link. Anything else is
/// a file that holds its own name. Names are written as they are, however wrong.
pub(crate) fn tar(entries: &[&str]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for entry in entries {
        let (name, kind, target) = match entry.split(' ').collect::<Vec<_>>()[..] {
            [name, "->", target] => (name, EntryType::Symlink, target),
            [name, "=>", target] => (name, EntryType::Link, target),
            _ if entry.ends_with('/') => (*entry, EntryType::Directory, ""),
            _ => (*entry, EntryType::Regular, ""),
        };
        let content = if kind.is_file() { name } else { "" };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

pub(crate) fn index(bytes: &[u8]) -> Result<Arc<Tarball>, ArchiveError> {
    Tarball::new(blob(bytes), tempfile::tempfile().unwrap(), &UnpackBudget::new(1 << 30))
        .map(Arc::new)
}
