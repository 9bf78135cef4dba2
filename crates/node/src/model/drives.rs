//! Checks the drives that a request attaches.

use std::collections::HashSet;
use std::path::{Component, Path};

use super::snapshot::Mount;
use super::{AttachedDrive, MAX_DRIVES};
use crate::error::{Error, Result};

/// Where each drive goes in the guest.
pub(crate) fn mounts(drives: &[AttachedDrive]) -> Result<Vec<Mount>> {
    if drives.len() > MAX_DRIVES {
        let count = drives.len();
        return Err(Error::Invalid(format!("{count} attached drives; the limit is {MAX_DRIVES}")));
    }
    let mut ids = HashSet::new();
    let mut mounts: Vec<Mount> = Vec::new();
    for AttachedDrive { id, read_only, mount_path, .. } in drives {
        let refuse = |why: &str| Err(Error::Invalid(format!("attached drive {id:?}: {why}")));
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        if !(1..=64).contains(&id.len()) || !id.chars().all(plain) {
            return refuse("its id must be 1 to 64 letters, digits, '_' or '-'");
        }
        if !ids.insert(id) {
            return refuse("its id is used twice");
        }
        let text = mount_path.clone().unwrap_or_else(|| format!("/mnt/{id}"));
        if let Err(why) = check_path(&text, &mounts) {
            return refuse(&why);
        }
        mounts.push(Mount { path: text, read_only: *read_only, dataset: None });
    }
    Ok(mounts)
}

/// Whether one path is the other, or inside it.
pub(super) fn overlap(one: &str, other: &str) -> bool {
    Path::new(one).starts_with(other) || Path::new(other).starts_with(one)
}

/// Says why no drive can be mounted at `text`, beside the `others`.
pub(super) fn check_path(text: &str, others: &[Mount]) -> Result<(), String> {
    const RESERVED: [&str; 3] = ["/dev", "/proc", "/sys"];
    let path = Path::new(text);
    let climbs = path.components().any(|part| part == Component::ParentDir);
    if !path.is_absolute() || climbs || text.len() > 1024 || text.contains('\0') {
        return Err("its mount path must be absolute, without '..', and at most 1024 bytes".into());
    }
    if path.parent().is_none() || RESERVED.iter().any(|reserved| path.starts_with(reserved)) {
        return Err("it cannot be mounted on /, or under /dev, /proc or /sys".into());
    }
    others.iter().find(|it| overlap(text, &it.path)).map_or(Ok(()), |other| {
        Err(format!("its mount path overlaps the drive or dataset at {:?}", other.path))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drive(id: &str, path: Option<&str>) -> AttachedDrive {
        let mount_path = path.map(str::to_owned);
        AttachedDrive {
            id: id.into(),
            image: "x".into(),
            credentials: None,
            read_only: true,
            mount_path,
        }
    }

    #[test]
    fn a_drive_without_a_path_goes_under_mnt() {
        let mounts = mounts(&[drive("data", None), drive("b", Some("/devices"))]).unwrap();
        assert_eq!([&mounts[0].path, &mounts[1].path], ["/mnt/data", "/devices"]);
    }

    #[test]
    fn drives_that_would_hide_each_other_or_the_system_are_refused() {
        for path in ["/", "//", "data", "/a/../proc", "/proc/x", "/mnt", "/mnt/a/b", "/mnt/a/"] {
            assert!(mounts(&[drive("a", None), drive("b", Some(path))]).is_err(), "{path}");
        }
        assert!(mounts(&[drive("a", None), drive("a", Some("/x"))]).is_err());
        assert!(mounts(&[drive("../a", None)]).is_err());
    }
}
