//! The mounts of a Dockerfile's `RUN --mount`. They leave nothing on the disk. All of this blocks.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use ortet_agent_proto::control::{MountSource, StepMount};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use super::mounts::AGENT_DIR;
use crate::error::{Context, Result, on_file};

/// What there is to undo, oldest first.
#[derive(Default)]
pub struct StepMounts(Vec<Change>);

enum Change {
    Made(PathBuf),
    Mounted(PathBuf),
}

impl StepMounts {
    pub fn replace(&mut self, mounts: &[StepMount]) -> Result<()> {
        while let Some(change) = self.0.pop() {
            match change {
                Change::Mounted(path) => {
                    unmount(&path, UnmountFlags::DETACH).doing(on_file("unmount", &path))?;
                }
                // As in Docker, a folder stays if the command has put something beside the mount.
                Change::Made(path) => {
                    drop(fs::remove_dir(&path).or_else(|_| fs::remove_file(&path)))
                }
            }
        }
        mounts.iter().try_for_each(|it| self.add(it).doing(on_file("mount", &it.target)))
    }

    fn add(&mut self, step: &StepMount) -> io::Result<()> {
        let hand_over = |path: &Path| {
            chown(path, Some(step.owner.0), Some(step.owner.1))?;
            fs::set_permissions(path, Permissions::from_mode(step.mode))
        };
        let target = Path::new(&step.target);
        let source = match &step.source {
            MountSource::Memory => None,
            MountSource::Path(path) if Path::new(path).exists() => Some(path.into()),
            MountSource::Path(path) => {
                fs::create_dir_all(path).and_then(|()| hand_over(Path::new(path)))?;
                Some(path.into())
            }
            MountSource::Secret(content) => {
                let path = Path::new(AGENT_DIR).join(format!("secret-{}", self.0.len()));
                self.0.push(Change::Made(path.clone()));
                fs::write(&path, content).and_then(|()| hand_over(&path))?;
                Some(path)
            }
        };
        self.make_mount_point(target, source.as_deref().is_none_or(Path::is_dir))?;
        match &source {
            Some(source) => mount_bind::<&PathBuf, _>(source, target)?,
            None => mount("tmpfs", target, "tmpfs", MountFlags::NOSUID, None)?,
        }
        self.0.push(Change::Mounted(target.into()));
        if step.read_only {
            mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    fn make_mount_point(&mut self, target: &Path, is_folder: bool) -> io::Result<()> {
        let missing = Vec::from_iter(target.ancestors().take_while(|path| !path.exists()));
        for path in missing.into_iter().rev() {
            match is_folder || path != target {
                true => fs::create_dir(path)?,
                false => drop(File::create(path)?),
            }
            self.0.push(Change::Made(path.into()));
        }
        Ok(())
    }
}
