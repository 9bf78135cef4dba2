//! Adds an account to an image that may have no `useradd`.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt, lchown, symlink};
use std::path::Path;

use ortet_agent_proto::control::Account;

use crate::error::{Context, Result, invalid, on_file};
use crate::users::{self, Owner, Users};

pub fn ensure(account: &Account) -> Result<()> {
    let name = account.name.split(':').next().unwrap_or_default();
    if users::number(name).is_some() || name == "root" {
        return Ok(());
    }
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if name.is_empty()
        || name.len() > 32
        || name.starts_with(['-', '.'])
        || !name.chars().all(allowed)
    {
        return Err(invalid(format!(
            "{name:?} cannot be a user's name: use up to 32 letters, digits, '_', '-' and '.'"
        )));
    }
    let users = Users::load();
    if users.find(name).is_err() {
        add(name, &users)?;
    }
    if account.sudo {
        users::make_folders(Path::new("/etc/sudoers.d"), Owner::default())?;
        // sudo skips files whose names hold a dot.
        let path = format!("/etc/sudoers.d/{}", name.replace('.', "_"));
        if !Path::new(&path).exists() {
            append(&path, 0o440, &format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL"))?;
        }
    }
    Ok(())
}

fn add(name: &str, users: &Users) -> Result<()> {
    let (uid, group) = (users.free_id(), users.group_id(name));
    let owner = Owner { uid, gid: group.unwrap_or(uid) };
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let home = format!("/home/{name}");
    if group.is_none() {
        append("/etc/group", 0o644, &format!("{name}:x:{uid}:"))?;
        if Path::new("/etc/gshadow").exists() {
            append("/etc/gshadow", 0o640, &format!("{name}:!::"))?;
        }
    }
    append("/etc/passwd", 0o644, &format!("{name}:x:{uid}:{}::{home}:{shell}", owner.gid))?;
    if Path::new("/etc/shadow").exists() {
        append("/etc/shadow", 0o640, &format!("{name}:!:::::::"))?;
    }
    users::make_folders(Path::new("/home"), Owner::default())?;
    users::make_folders(Path::new(&home), owner)?;
    // An earlier step may have made the folder as root, and a home must be its user's.
    lchown(&home, Some(owner.uid), Some(owner.gid)).doing(on_file("hand over", &home))?;
    copy_skeleton(Path::new("/etc/skel"), Path::new(&home), owner).doing(on_file("fill", &home))
}

/// Adds a line to a file, whose last line may lack its end.
fn append(path: &str, mode: u32, line: &str) -> Result<()> {
    let mut file = OpenOptions::new()
        .read(true)
        .append(true)
        .create(true)
        .mode(mode)
        .open(path)
        .doing(on_file("open", path))?;
    let mut last = [b'\n'];
    let length = file.metadata().doing(on_file("read", path))?.len();
    file.read_at(&mut last, length.saturating_sub(1)).doing(on_file("read", path))?;
    writeln!(file, "{}{line}", if last == [b'\n'] { "" } else { "\n" })
        .doing(on_file("write", path))
}

fn copy_skeleton(from: &Path, to: &Path, owner: Owner) -> std::io::Result<()> {
    for entry in fs::read_dir(from).into_iter().flatten() {
        let entry = entry?;
        let (source, target, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
        if target.symlink_metadata().is_ok() {
            continue;
        } else if kind.is_dir() {
            fs::create_dir(&target)?;
            fs::set_permissions(&target, entry.metadata()?.permissions())?;
            copy_skeleton(&source, &target, owner)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(&source)?, &target)?;
        } else if kind.is_file() {
            fs::copy(&source, &target)?;
        } else {
            continue;
        }
        lchown(&target, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(())
}
