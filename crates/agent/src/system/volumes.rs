//! Mounts a VM's volumes from the host, over NFS.
//!
//! The mounts use the agent's own link. So no firewall rule in the guest cuts them off, and no user
//! can speak to the server but through the kernel.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use ortet_agent_proto::control::VolumeMount;
use ortet_agent_proto::{NFS_PORT, link};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::mounts::attach;
use crate::error::{Context, Result, on_file};

const OPTIONS: [(&str, &str); 8] = [
    ("vers", "3"),
    ("proto", "tcp"),
    ("mountproto", "tcp"),
    ("sec", "sys"),
    // Others change the volume at any time, so nothing is believed without asking.
    ("actimeo", "0"),
    ("lookupcache", "none"),
    // A write returns when the host has it. So others see it at once, and no snapshot holds one
    // that its copies would make again later.
    ("write", "wait"),
    // In tenths of a second. It also bounds the waits between attempts to connect.
    ("timeo", "100"),
];

/// With `hard`, a program waits for a server that is away, and gets no error.
const FLAGS: [&str; 3] = ["hard", "nolock", "noacl"];

#[derive(Default)]
pub struct Volumes {
    network: OnceLock<File>,
    /// Each mount, by its volume's id.
    mounted: Mutex<HashMap<String, Arc<OwnedFd>>>,
}

impl Volumes {
    /// `network` is the namespace with the agent's link.
    pub fn reach_host_through(&self, network: File) {
        self.network.get_or_init(|| network);
    }

    fn mounted(&self) -> MutexGuard<'_, HashMap<String, Arc<OwnedFd>>> {
        self.mounted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives whether the volume is mounted. If so, this sends a call, by which a restored guest learns
    /// that its connection is gone. Calls that were waiting for an answer are then sent again.
    pub fn reconnect(&self, id: &str) -> bool {
        let Some(mount) = self.mounted().get(id).cloned() else { return false };
        tokio::task::spawn_blocking(move || drop(rustix::fs::fstatvfs(&*mount)));
        true
    }

    /// This blocks.
    pub fn mount(&self, VolumeMount { id, path }: VolumeMount) -> Result<()> {
        let folder = fs::create_dir_all(&path).and_then(|()| fs::canonicalize(&path));
        let folder = folder.doing(on_file("create", &path))?;
        let mount =
            self.open(&id).doing("mount it over NFS, which the guest's kernel must have")?;
        attach(&mount, &folder.to_string_lossy())?;
        self.mounted().insert(id, Arc::new(mount));
        Ok(())
    }

    fn open(&self, id: &str) -> io::Result<OwnedFd> {
        let enter = |namespace: &File| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        };
        // A mount stays in the network of the thread that began it.
        let users = File::open("/proc/thread-self/ns/net")?;
        enter(self.network.get().ok_or(io::ErrorKind::Unsupported)?)?;
        let context = fsopen("nfs", FsOpenFlags::FSOPEN_CLOEXEC);
        enter(&users)?;
        let (context, host, port) =
            (context?, link::AGENT.host_ip.to_string(), NFS_PORT.to_string());
        let source = format!("{host}:/{id}");
        let place = [("source", &*source), ("addr", &host), ("port", &port), ("mountport", &port)];
        for (name, value) in place.into_iter().chain(OPTIONS) {
            fsconfig_set_string(&context, name, value)?;
        }
        FLAGS.into_iter().try_for_each(|flag| fsconfig_set_flag(&context, flag))?;
        fsconfig_create(&context)?;
        // Other sandboxes put files there.
        let inert = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?)
    }
}
