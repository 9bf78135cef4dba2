//! One folder that holds a VMM's program and everything that it loads.
//!
//! A jail then needs one mount instead of fifty, and sees nothing else of `/usr`. It is also the
//! node's own copy of the VMM, which outlasts an upgrade or removal of the host's packages.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ortet_boot::qemu::{LoadedObjects, loaded_objects};
use sha2::{Digest, Sha256};

use super::Root;
use crate::Result;
use crate::error::Context;
use crate::host::{self, Program};

const FOLDER: &str = "vmm";
const SCRATCH_PREFIX: &str = ".tmp";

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
        program: &Program,
        files: Vec<PathBuf>,
        made: &[(&str, &[u8])],
    ) -> Result<Self> {
        // With this variable, the dynamic loader lists the libraries and does not run the program.
        // A static program prints its version.
        let listing =
            host::output(program.command().arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1"))?;
        let LoadedObjects { files: libraries, loader } = loaded_objects(&listing);
        let mut links = vec![(name.to_owned(), program.path.clone())];
        links.extend(libraries);
        links.extend(files.into_iter().map(|path| (base(&path), path)));

        let parent = data_dir.join(FOLDER);
        let dir = fill(&parent, &links, made).doing(format_args!(
            "gather {} in {}",
            program.path.display(),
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

    /// The folders of all of a node's bundles.
    pub(crate) fn all(data_dir: &Path) -> Vec<PathBuf> {
        let entries = fs::read_dir(data_dir.join(FOLDER)).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }

    /// Whether one of [`Self::all`] was gathered to the end.
    pub(crate) fn is_whole(dir: &Path) -> bool {
        !base(dir).starts_with(SCRATCH_PREFIX)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }
}

fn base(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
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
    let scratch = tempfile::TempDir::with_prefix_in(SCRATCH_PREFIX, parent)?;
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
