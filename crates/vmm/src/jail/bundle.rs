//! One folder that holds a VMM's program and everything that it loads.
//!
//! A jail then needs one mount instead of fifty, and sees nothing else of `/usr`. It also keeps the
//! program that a node fingerprinted in use while the host's packages are upgraded.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use super::Root;
use crate::error::Context;
use crate::{Result, host};

/// A folder under the data directory, shown in every jail as `/vmm`.
pub(crate) struct Bundle {
    dir: PathBuf,
    name: &'static str,
    /// Where the program expects its dynamic loader, unless it is static.
    loader: Option<PathBuf>,
}

impl Bundle {
    pub(super) const LIBRARY_PATH: &str = "LD_LIBRARY_PATH=/vmm";

    /// Gathers `program`, called `name`, with its libraries, `files` of the host and `made` files.
    pub(crate) fn gather(
        data_dir: &Path,
        name: &'static str,
        program: &Path,
        files: Vec<PathBuf>,
        made: &[(&str, &[u8])],
    ) -> Result<Self> {
        // The loader answers this in place of the program. A static program prints its version.
        let listing = host::output(
            Command::new(program).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1"),
        )?;
        let (libraries, loader) = loaded_objects(&listing);
        let mut links = vec![(name.to_owned(), program.to_owned())];
        links.extend(libraries);
        links.extend(files.into_iter().chain(loader.clone()).map(|path| (base(&path), path)));

        let parent = data_dir.join("vmm");
        let dir = fill(&parent, &links, made).doing(format_args!(
            "gather {} in {}",
            program.display(),
            parent.display()
        ))?;
        Ok(Self { dir, name, loader })
    }

    /// The program's path in the jail.
    pub(super) fn program(&self) -> String {
        format!("/vmm/{}", self.name)
    }

    pub(super) fn show(&self, root: &mut Root) -> Result<()> {
        root.bind("vmm", &self.dir, true)?;
        let Some(loader) = &self.loader else { return Ok(()) };
        root.link(loader, &format!("/vmm/{}", base(loader))).doing("link the dynamic loader")
    }

    /// Removes the bundles of other programs and versions. VMMs that run on one have it mapped.
    pub(crate) fn remove_others(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.dir.join(".."))? {
            let entry = entry?;
            if Some(&*entry.file_name()) != self.dir.file_name() {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }
}

fn base(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The libraries, by the names that they are asked for, and the loader in a listing like `ldd`'s.
fn loaded_objects(listing: &str) -> (Vec<(String, PathBuf)>, Option<PathBuf>) {
    let (mut libraries, mut loader) = (Vec::new(), None);
    for (object, _address) in listing.lines().filter_map(|line| line.trim().rsplit_once(" (0x")) {
        let (name, path) = object.split_once(" => ").unwrap_or((object, object));
        if name.starts_with('/') {
            loader = Some(name.into());
        } else if path.starts_with('/') {
            libraries.push((name.into(), path.into()));
        }
    }
    (libraries, loader)
}

/// Makes a folder in `parent` that is named after its content, unless it exists.
fn fill(parent: &Path, links: &[(String, PathBuf)], made: &[(&str, &[u8])]) -> io::Result<PathBuf> {
    let mut key = Sha256::new();
    for (name, path) in links {
        let file = fs::metadata(path)?;
        key.update(format!("{:?}", (name, file.ino(), file.len(), file.mtime())));
    }
    made.iter().for_each(|(_, content)| key.update(content));
    let dir = parent.join(hex::encode(&key.finalize()[..8]));
    if dir.exists() {
        return Ok(dir);
    }

    fs::create_dir_all(parent)?;
    let scratch = tempfile::tempdir_in(parent)?;
    let publish = |path: &Path| {
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
        fs::File::open(path)?.sync_all()
    };
    for (name, path) in links {
        let (source, target) = (fs::canonicalize(path)?, scratch.path().join(name));
        // A link shares the page cache with the host, but also its mode.
        let mode = fs::metadata(&source)?.mode();
        let open_to_all = mode >> 6 & 0o5 == mode & 0o5;
        if !open_to_all || fs::hard_link(&source, &target).is_err() {
            fs::copy(&source, &target)?;
            publish(&target)?;
        }
    }
    for (name, content) in made {
        fs::write(scratch.path().join(name), content)?;
        publish(&scratch.path().join(name))?;
    }
    publish(scratch.path())?;
    fs::rename(scratch.keep(), &dir)?;
    Ok(dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_program_needs_nothing() {
        assert_eq!(loaded_objects("Firecracker v1.16.1\n"), (Vec::new(), None));
    }
}
