//! Adds disks to a container that exists. This runs as the host's root, with one thread, and ends
//! inside the container.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use ortet_agent_proto::container::Mount;
use rustix::process::{Gid, Uid};
use rustix::thread::{self, LinkNameSpaceType, move_into_link_name_space};

use super::host_mounts;
use crate::error::{Context, Result, on_file};
use crate::system::mounts::attach;

/// `pid` is that of the container's agent.
pub fn attach_disks(pid: u32, disks: &[(&Mount, OwnedFd)]) -> Result<()> {
    const ENTER: &str = "enter the container";
    writeln!(io::stdout(), "{pid}").doing("hand over")?;
    let namespace = |name| File::open(format!("/proc/{pid}/ns/{name}")).doing(ENTER);
    let (users, mounts) = (namespace("user")?, namespace("mnt")?);
    disks.iter().try_for_each(|(disk, tree)| host_mounts::set_up(disk, tree, users.as_fd()))?;
    // The container's links decide where a path leads, so they are followed with its rights alone.
    move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))
        .and_then(|()| thread::set_thread_groups(&[]))
        .and_then(|()| thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT))
        .and_then(|()| thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))
        .and_then(|()| move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount)))
        .doing(ENTER)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    disks.iter().try_for_each(|(Mount { path, .. }, tree)| {
        let folder = fs::create_dir_all(path).and_then(|()| fs::canonicalize(path));
        attach(tree, &folder.doing(on_file("create", path))?.to_string_lossy())
    })
}
