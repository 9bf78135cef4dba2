//! The volumes that a sandbox mounts.

use ortet_image::Init;

use super::drives::overlap;
use super::snapshot::Snapshot;
use crate::error::{Error, Result};

/// The most volumes that one sandbox can mount.
pub const MAX_VOLUMES: usize = 16;

const MAX_PATH_BYTES: usize = 1024;

/// What a create asks to have mounted.
#[derive(Clone, Debug)]
pub struct VolumeRequest {
    /// The volume's name.
    pub name: String,
    /// Where it goes in the guest.
    pub path: String,
}

/// A volume in a sandbox. A later volume of the same name is another one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeMount {
    /// The volume's id.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Where it is in the guest.
    pub path: String,
}

fn refusal(name: &str, why: &str) -> Error {
    Error::Invalid(format!("volume \"{name:.128}\": {why}"))
}

pub(crate) fn check_requests(all: &[VolumeRequest]) -> Result<()> {
    if all.len() > MAX_VOLUMES {
        let count = all.len();
        return Err(Error::Invalid(format!("{count} volume mounts; the limit is {MAX_VOLUMES}")));
    }
    for (index, VolumeRequest { name, path }) in all.iter().enumerate() {
        let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains('\0');
        let is_clean = path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_name));
        let why = if !is_clean || path.len() > MAX_PATH_BYTES {
            "its path must be absolute and at most 1024 bytes, without '.', '..', '//' or a '/' at its end"
        } else if path == "/etc" || ["/dev", "/proc", "/sys"].iter().any(|it| overlap(path, it)) {
            "it cannot be mounted on /etc, or under /dev, /proc or /sys"
        } else if all[..index].iter().any(|other| overlap(path, &other.path)) {
            "its path overlaps another volume's"
        } else if all[..index].iter().any(|other| other.name == *name) {
            "a sandbox can mount it only once"
        } else {
            continue;
        };
        return Err(refusal(name, why));
    }
    Ok(())
}

impl Snapshot {
    /// The volumes that are mounted as soon as it is started.
    pub(crate) fn volumes_in_memory(&self) -> &[VolumeMount] {
        if self.memory.is_some() { &self.layout.volumes } else { &[] }
    }

    /// Refuses to become a sandbox with these volumes.
    pub(crate) fn check_volumes(&self, wanted: &[VolumeMount]) -> Result<()> {
        if let Some(held) = self.volumes_in_memory().iter().find(|held| !wanted.contains(held)) {
            let why = format!(
                "the snapshot's memory has it mounted at {:?}, so only a sandbox with that same \
                 mount can start from it. A snapshot with memory set to false has no such need",
                held.path
            );
            return Err(refusal(&held.name, &why));
        }
        for VolumeMount { name, path, .. } in wanted {
            if self.layout.config.init == Init::Compose {
                return Err(refusal(name, "a Compose project's services cannot mount it"));
            }
            if let Some(drive) = self.layout.mounts.iter().find(|it| overlap(path, &it.path)) {
                return Err(refusal(
                    name,
                    &format!("its path overlaps the disk at {:?}", drive.path),
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_are_unclean_or_would_hide_something_are_refused() {
        let check = |name: &str, path: &str| {
            let request =
                |name: &str, path: &str| VolumeRequest { name: name.into(), path: path.into() };
            check_requests(&[request("a", "/mnt/a"), request(name, path)])
        };
        let unclean = ["", "/", "data", "/a/", "//a", "/a/./b", "/a/../proc"];
        for path in unclean.into_iter().chain(["/etc", "/proc/x", "/mnt", "/mnt/a", "/mnt/a/b"]) {
            assert!(check("b", path).is_err(), "{path}");
        }
        assert!(check("a", "/other").is_err());
        for path in ["/mnt/ab", "/devices", "/etc/app", "/with space"] {
            check("b", path).unwrap();
        }
    }
}
