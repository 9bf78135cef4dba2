//! The initramfs: the agent, and the modules that let it reach its disks and NICs.
//!
//! It is not compressed, since the guest would spend longer unpacking it than the VMM copying it.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;

use crate::Result;
use crate::error::{Context, on_file};

const PREFIX: &str = "initramfs-";
const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const FILE: u32 = 0o100_644;
const CHARACTER_DEVICE: u32 = 0o020_600;

/// The initramfs called `id` in `dir`. Making it removes those of earlier agents.
pub(crate) fn cached(dir: &Path, id: &str, agent: &[u8], modules: &Path) -> Result<PathBuf> {
    let path = dir.join(format!("{PREFIX}{id}"));
    if !path.exists() {
        write(dir, &path, agent, modules).doing(on_file("write", &path))?;
    }
    Ok(path)
}

fn write(dir: &Path, path: &Path, agent: &[u8], modules: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(PREFIX) && entry.path() != path {
            fs::remove_file(entry.path())?;
        }
    }
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(&archive(agent, modules)?)?;
    // A jailed VMM reads it under a uid of its own.
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

fn archive(agent: &[u8], modules: &Path) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    let mut add = |entry: NewcBuilder, data: &[u8]| {
        let size = u32::try_from(data.len()).map_err(io::Error::other)?;
        let mut writer = entry.write(&mut archive, size);
        writer.write_all(data)?;
        writer.finish().map(drop)
    };
    let entry = |name: &str, mode| NewcBuilder::new(name).mode(mode);
    add(entry("init", PROGRAM), agent)?;
    add(entry("dev", FOLDER), &[])?;
    // The kernel opens this as the standard streams of init.
    add(entry("dev/console", CHARACTER_DEVICE).rdev_major(5).rdev_minor(1), &[])?;
    add(entry("modules", FOLDER), &[])?;
    for module in fs::read_dir(modules)? {
        let module = module?;
        let name = format!("modules/{}", module.file_name().to_string_lossy());
        add(entry(&name, FILE), &fs::read(module.path())?)?;
    }
    cpio::newc::trailer(archive)
}
