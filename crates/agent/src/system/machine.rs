//! Boots a VM, in two steps. All that does not need the root disk comes first, so that the host can
//! keep a snapshot of that much, and restore it with any disk.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::sync::Arc;
use std::time::Duration;

use ortet_agent_proto::STAND_IN_DISK_BYTES;
use rustix::process::{Resource, Rlimit};

use super::cgroup::Cgroups;
use super::disk::Disk;
use super::incidents::IncidentWatcher;
use super::{Isolation, Listeners, System, metrics, modules, mounts, network, set};
use crate::error::{Context, Result, on_file};

/// Kernel settings, each below `/proc/sys`.
const SETTINGS: &[(&str, &str)] = &[
    ("kernel/modprobe", modules::HELPER),
    // As in a Docker container, anyone may bind a low port and ping.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // The defaults follow the size of RAM, and are too low for watching a source tree.
    ("fs/inotify/max_user_instances", "1024"),
    ("fs/inotify/max_user_watches", "262144"),
];

/// Gets the guest ready for the host's orders, while it is still in the initramfs.
pub fn boot() -> Result<(System, Listeners)> {
    let files = Rlimit { current: Some(super::OPEN_FILES), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, files).doing("raise the limit on open files")?;
    modules::load_boot_set()?;
    mounts::make_dev()?;
    let cgroups = Arc::new(Cgroups::create()?);
    mounts::ensure_kernels()?;
    for (name, value) in SETTINGS {
        set(name, value)?;
    }
    let memory = metrics::Memory::read()?;
    cgroups.limit(memory.available)?;
    let disk = Arc::new(Disk::default());
    let open =
        |name| cgroups.sandbox.open(name, rustix::fs::OFlags::RDONLY).doing(on_file("open", name));
    let incident_watcher =
        IncidentWatcher::new(open("memory.events")?, open("pids.events")?, disk.clone());
    let system = System::new(Isolation::Machine(cgroups), disk, incident_watcher, memory.total)?;
    // The operator's own kernel may lack what this needs.
    system.programs.start().unwrap_or_else(|error| error.report());
    let (listeners, own_network) = network::start()?;
    system.volumes.reach_host_through(own_network);
    Ok((system, listeners))
}

/// Takes the guest from the initramfs to its root disk, ready for commands. This blocks.
pub fn enter_root_disk(system: &System) -> Result<()> {
    let path = mounts::ROOT_DEVICE;
    let mut device = File::open(path).doing(on_file("open", path))?;
    // The host has announced the real size by now, and a thread of the kernel is about to take it.
    let bytes = loop {
        match device.seek(SeekFrom::End(0)).doing(on_file("measure", path))? {
            STAND_IN_DISK_BYTES => std::thread::sleep(Duration::from_millis(1)),
            bytes => break bytes,
        }
    };
    mounts::switch_root()?;
    mounts::ensure_etc();
    system.disk.open(Some(device), bytes)?;
    system.filesystems.add("/")
}
