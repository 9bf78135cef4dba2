//! The host programs that make filesystems.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use crate::error::ToolError;

/// The host programs that builds use, each with the Debian package that has it.
pub const PROGRAMS: [(&str, &str); 3] =
    [("mke2fs", "e2fsprogs"), ("debugfs", "e2fsprogs"), ("mmdebstrap", "mmdebstrap")];

/// The size that every filesystem starts at, unless its files need a multiple of it.
const START_BYTES: u64 = 1 << 30;

/// Spelled out, since a newer host's defaults may be unknown to the guest's kernel. With `meta_bg`
/// in place of `resize_inode`, the filesystem grows without limit and writes little to do so.
const FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,meta_bg,\
    sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";

/// A host program, found also in the `sbin` folders that `sudo` may leave out of `PATH`.
pub(crate) fn program(name: &str) -> Command {
    let mut search = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    search.push(":/sbin:/usr/sbin");
    let mut command = Command::new(name);
    command.env("PATH", search).env("LC_ALL", "C").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs `command` and gives what it printed. Dropping the future ends it and its children.
pub(crate) async fn output(command: &mut Command) -> Result<String, ToolError> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let failed = |message| ToolError::Failed { program: program.clone(), message };
    let child = command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => ToolError::Missing(program.clone()),
        _ => failed(error.to_string()),
    })?;
    let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let output = child.wait_with_output().await.map_err(|error| failed(error.to_string()))?;
    group.0 = None;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let end = &output.stderr[output.stderr.len().saturating_sub(2000)..];
    Err(failed(format!("{}\n{}", output.status, String::from_utf8_lossy(end).trim_end())))
}

/// Asks a process group to end, which lets it clean up.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            // It can only fail because they are gone already.
            let _ = kill_process_group(leader, Signal::TERM);
        }
    }
}

/// Writes a sparse ext4 image that holds the trusted folder `tree`, or nothing at all.
pub(crate) async fn make_filesystem(image: &Path, tree: Option<&Path>) -> crate::error::Result<()> {
    let content = match tree {
        Some(tree) => {
            output(program("du").args(["--summarize", "--block-size=1"]).arg(tree)).await?
        }
        None => String::new(),
    };
    let content: u64 = content.split('\t').next().and_then(|it| it.parse().ok()).unwrap_or(0);
    // Half as much again is room for the filesystem's own blocks, and gives it enough inodes.
    File::create(image)?.set_len((content / 2 * 3).max(1).next_multiple_of(START_BYTES))?;
    let mut mke2fs = program("mke2fs");
    mke2fs.args(["-q", "-F", "-t", "ext4", "-O", FEATURES, "-J", "size=32"]);
    mke2fs.args(["-b", "4096", "-I", "256", "-i", "16384", "-m", "0"]);
    mke2fs.args(["-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"]);
    if let Some(tree) = tree {
        mke2fs.arg("-d").arg(tree);
    }
    output(mke2fs.arg(image)).await?;
    // Docker's containers have no `lost+found`, so images do not expect one.
    output(program("debugfs").args(["-w", "-R", "rmdir lost+found"]).arg(image)).await?;
    Ok(())
}
