//! The agent's program as a file, which a container mounts and runs.
//!
//! CRIU restores a process only from the very program that it ran. So each dump carries its agent,
//! and a node keeps one file for each version, whose pages all its containers share.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ortet_util::Digest;

const PREFIX: &str = "agent-";

pub(crate) struct Agents {
    dir: PathBuf,
    /// The one that containers boot with.
    pub(crate) current: PathBuf,
}

/// Whether a file of this name is an agent.
pub(crate) fn is_agent(name: &str) -> bool {
    name.starts_with(PREFIX)
}

impl Agents {
    pub(crate) fn open(dir: &Path, program: &[u8]) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let name = format!("{PREFIX}{}", hex::encode(&Digest::of(program).0[..12]));
        let mut agents = Self { dir: dir.canonicalize()?, current: PathBuf::new() };
        agents.current = agents.provide(&name, program)?;
        Ok(agents)
    }

    /// The file of this name, which is made from `program` if it is missing.
    pub(crate) fn provide(&self, name: &str, mut program: impl Read) -> io::Result<PathBuf> {
        let path = self.dir.join(name);
        if !path.exists() {
            let mut draft = tempfile::NamedTempFile::new_in(&self.dir)?;
            io::copy(&mut program, &mut draft)?;
            draft.as_file().set_permissions(Permissions::from_mode(0o555))?;
            draft.as_file().sync_all()?;
            // A file that is open for writing cannot be executed, and one that is mounted must stay.
            match draft.into_temp_path().persist_noclobber(&path) {
                Err(failure) if !path.exists() => return Err(failure.error),
                _ => {}
            }
        }
        Ok(path)
    }

    /// Removes all but the current one and those in `keep`.
    pub(crate) fn remove_others(&self, keep: &[&Path]) {
        let all = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let all = all.filter(|entry| is_agent(&entry.file_name().to_string_lossy()));
        for path in all.map(|entry| entry.path()) {
            if path != self.current && !keep.contains(&path.as_path()) {
                let _ = fs::remove_file(path);
            }
        }
    }
}
