//! Boots a VM.

use std::sync::Arc;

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

/// Takes the guest from the initramfs to its root disk, ready for commands.
pub fn boot() -> Result<(System, Listeners)> {
    let files = Rlimit { current: Some(super::OPEN_FILES), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, files).doing("raise the limit on open files")?;
    modules::load_boot_set()?;
    mounts::switch_root()?;
    let cgroups = Arc::new(Cgroups::create()?);
    mounts::ensure()?;
    for (name, value) in SETTINGS {
        set(name, value)?;
    }
    let memory = metrics::Memory::read()?;
    cgroups.limit(memory.available)?;
    let disk = Arc::new(Disk::open()?);
    let open =
        |name| cgroups.sandbox.open(name, rustix::fs::OFlags::RDONLY).doing(on_file("open", name));
    let incident_watcher =
        IncidentWatcher::new(open("memory.events")?, open("pids.events")?, disk.clone());
    let system = System::new(Isolation::Machine(cgroups), disk, incident_watcher, memory.total)?;
    system.filesystems.add("/")?;
    // The operator's own kernel may lack what this needs.
    system.programs.start().unwrap_or_else(|error| error.report());
    let (listeners, own_network) = network::start()?;
    system.volumes.reach_host_through(own_network);
    Ok((system, listeners))
}
