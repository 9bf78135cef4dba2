//! Which paths a fresh fork can take, and which disk each is on.

use std::path::{Component, Path, PathBuf};

use ortet_store::Stack;

use crate::disk_reader::WHITEOUT;
use crate::error::{Error, Result};
use crate::model::snapshot::{Mount, Snapshot};

const MOST_PATHS: usize = 256;
const MOST_PATH_BYTES: usize = 1024;
/// A name must leave room for [`WHITEOUT`] in the 255 bytes that Linux allows.
const MOST_NAME_BYTES: usize = 251;

/// The agent mounts these again after a folder that holds them has been replaced.
const AGENTS_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

fn refusal(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot take {path:?}: {why}"))
}

/// The paths in their plain form and in order, without those that are inside others.
pub(super) fn checked(texts: &[String]) -> Result<Vec<PathBuf>> {
    if texts.len() > MOST_PATHS {
        return Err(Error::Invalid(format!("{} paths; the limit is {MOST_PATHS}", texts.len())));
    }
    let check = |text: &String| {
        if text.len() > MOST_PATH_BYTES {
            let why = format!("a path has {} bytes; the limit is {MOST_PATH_BYTES}", text.len());
            return Err(Error::Invalid(why));
        }
        let path = Path::new(text);
        let climbs = path.components().any(|part| part == Component::ParentDir);
        if !path.is_absolute() || climbs || text.contains('\0') {
            return Err(refusal(path, "a path must be absolute, and without '..'"));
        }
        let Some(name) = path.file_name() else {
            return Err(refusal(path, "name the files and folders that hold the agent's work"));
        };
        if name.len() > MOST_NAME_BYTES || text.split('/').any(|name| name.starts_with(WHITEOUT)) {
            let why = "its name is too long, or starts with '.wh.'; take the folder above it";
            return Err(refusal(path, why));
        }
        Ok(path.components().collect())
    };
    let mut paths = texts.iter().map(check).collect::<Result<Vec<PathBuf>>>()?;
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    Ok(paths)
}

/// The paths that are on one disk.
pub(super) struct Group {
    /// Where the disk is mounted.
    mount: PathBuf,
    pub paths: Vec<PathBuf>,
}

pub(super) fn by_disk(paths: Vec<PathBuf>, drives: &[Mount]) -> Result<Vec<Group>> {
    let mut groups: Vec<Group> = Vec::new();
    for path in paths {
        let drive = drives.iter().find(|drive| path.starts_with(&drive.path));
        if drive.is_some_and(|drive| drive.read_only) {
            return Err(refusal(
                &path,
                "it is on a read-only drive, which a fresh fork has anyway",
            ));
        }
        let mount = PathBuf::from(drive.map_or("/", |drive| &drive.path));
        match groups.iter_mut().find(|group| group.mount == mount) {
            Some(group) => group.paths.push(path),
            None => groups.push(Group { mount, paths: vec![path] }),
        }
    }
    Ok(groups)
}

impl Group {
    pub(super) fn is_on_root_disk(&self) -> bool {
        self.mount.parent().is_none()
    }

    /// `mounted` has every mount point of the starting state. Those of the parent do not count,
    /// or an agent could have its grading refused.
    pub(super) fn check_is_on_its_disk(&self, mounted: &[PathBuf]) -> Result<()> {
        for path in &self.paths {
            // What the disk's own mount point lies in is hidden by it.
            for mount in mounted.iter().filter(|mount| !self.mount.starts_with(mount)) {
                if path.starts_with(mount) {
                    let why = format!("it is not on a disk, since {mount:?} is a mount of its own");
                    return Err(refusal(path, why));
                }
                if mount.starts_with(path) && !AGENTS_FILES.iter().any(|it| mount == Path::new(it))
                {
                    let why =
                        format!("{mount:?} is mounted inside it; name paths on one disk each");
                    return Err(refusal(path, why));
                }
            }
        }
        Ok(())
    }

    pub(super) fn disk_in(&self, snapshot: &Snapshot) -> Result<Stack> {
        let drives = snapshot.layout.mounts.iter().map(|drive| drive.path.as_str());
        let mut disks = std::iter::once("/").chain(drives).zip(&snapshot.disks);
        let found = disks.find(|(mount, _)| self.mount == Path::new(mount));
        let missing =
            || refusal(&self.mount, "the start has a drive there, and the sandbox has none");
        found.map(|(_, disk)| disk.clone()).ok_or_else(missing)
    }

    /// A path in the guest, counted from the root of its disk. `None` if it is not on the disk.
    pub(super) fn on_disk(&self, path: &Path) -> Option<PathBuf> {
        Some(Path::new("/").iter().chain(path.strip_prefix(&self.mount).ok()?).collect())
    }

    /// The reverse of [`Self::on_disk`].
    pub(super) fn in_guest(&self, path: &Path) -> PathBuf {
        self.mount.iter().chain(path.iter().skip(1)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(paths: &[&str]) -> Result<Vec<PathBuf>> {
        checked(&paths.iter().map(|path| path.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn paths_are_made_plain_and_those_inside_others_are_dropped() {
        let paths = check(&["/a/b/c", "/a-b", "//a/./b/", "/a/b", "/a/bc"]).unwrap();
        assert_eq!(format!("{paths:?}"), r#"["/a/b", "/a/bc", "/a-b"]"#);
    }

    #[test]
    fn paths_that_could_reach_elsewhere_are_refused() {
        for path in ["", "a", "~/a", "/", "/.", "/a/..", "/a/../b", "/a\0", "/a/.wh..opq"] {
            assert!(matches!(check(&[path]), Err(Error::Invalid(_))), "{path:?}");
        }
        assert!(check(&["/a"; MOST_PATHS + 1]).is_err());
    }
}
