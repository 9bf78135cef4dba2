//! The cache of unpacked packages.
//!
//! An entry is built in a scratch folder under a lock, made durable and renamed into place. It
//! never changes after that, so readers need no lock.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::{Context, on_file};

/// The folder `name` in `cache`. If it is missing, `build` makes it somewhere in a scratch folder.
pub(crate) fn entry(
    cache: &Path,
    name: &str,
    build: impl FnOnce(&Path) -> Result<PathBuf>,
) -> Result<PathBuf> {
    let cache = &std::path::absolute(cache).doing(on_file("find", cache))?;
    let dir = cache.join(name);
    if dir.exists() {
        return Ok(dir);
    }
    fs::create_dir_all(cache).doing(on_file("create", cache))?;
    let lock = File::open(cache).doing(on_file("open", cache))?;
    lock.lock().doing(on_file("lock", cache))?;
    if !dir.exists() {
        let scratch = cache.join(format!("{name}.scratch"));
        // What a crash left, if anything.
        let _ = fs::remove_dir_all(&scratch);
        let built = build(&scratch).and_then(|entry| {
            sync_tree(&entry).doing(on_file("sync", &entry))?;
            fs::rename(entry, &dir).doing(on_file("create", &dir))
        });
        let _ = fs::remove_dir_all(&scratch);
        built?;
    }
    Ok(dir)
}

fn sync_tree(path: &Path) -> std::io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
    }
    File::open(path)?.sync_all()
}
