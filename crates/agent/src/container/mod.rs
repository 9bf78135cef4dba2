//! Starts a container, with the agent as its PID 1.
//!
//! ```text
//!  launcher (the host's root) ─ clone ─► PID 1 ─ mounts, seccomp ─ exec ─► the agent
//! ```
//!
//! The agent keeps `CAP_SYS_ADMIN` in the container's user namespace, to look beneath its mounts.
//! Commands lose it as they start, so they can neither mount anything nor trace the agent.

mod attach;
mod host_mounts;
mod launch;
mod launcher;
mod root;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use ortet_agent_proto::container::{IDS, Size};
use ortet_agent_proto::link;
use rustix::io::Errno;
use rustix::process::{Gid, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use tokio::signal::unix::{SignalKind, signal};

pub use self::launcher::serve_launches;
use crate::error::{Context, Result, check, on_file};
use crate::guest::Guest;
use crate::system::container::{Container, Pids, Steps, Usage};
use crate::system::disk::Disk;
use crate::system::incidents::IncidentWatcher;
use crate::system::network::MAX_UNSENT_BYTES;
use crate::system::{self, Isolation, Listeners, System};

/// How far `/proc/meminfo` may lag while a command runs.
const MEMORY_INTERVAL: Duration = Duration::from_millis(250);

/// What root can do in a command. Images expect these, since Docker grants them.
const COMMAND_CAPABILITIES: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// Gets a new container ready for commands, and tells the host so.
pub fn boot(size: Size) -> Result<(System, Listeners)> {
    thread::set_name(c"init").doing("name the agent")?;
    set_limits().doing("set resource limits")?;
    // Linux lets no other process change the limits of a process whose real and saved group ids
    // differ. Otherwise root in the container could kill the agent by giving it a limit on CPU
    // time.
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::from_raw(IDS - 1))
        .doing("guard the agent's limits")?;
    drop_capabilities().doing("drop capabilities")?;
    let (usage, disk) = (Usage::open(size)?, Arc::new(Disk::fixed(size.disk_bytes)?));
    let (memory_events, pids_events) = usage.events()?;
    let incident_watcher = IncidentWatcher::new(memory_events, pids_events, disk.clone());
    let container = Container { usage, steps: Steps::default(), pids: Pids::default() };
    let isolation = Isolation::Container(Arc::new(container));
    let system = System::new(isolation, disk, incident_watcher, size.memory_bytes)?;
    let listeners = Listeners::open(link::AGENT.guest_ip)?;
    limit_unsent(&listeners.envd).doing("set up a socket")?;
    // No descriptor from the host may stay open, or CRIU could not dump the container.
    let null = File::options().read(true).write(true).open("/dev/null");
    let null = null.doing(on_file("open", "/dev/null"))?;
    // SAFETY: nothing owns the standard descriptors, which stay open.
    let replace = |number| check(unsafe { libc::dup2(null.as_raw_fd(), number) });
    (0..3).try_for_each(replace).doing("let go of the host")?;
    Ok((system, listeners))
}

/// Keeps `/proc/meminfo` and the count of pids fresh. An idle container does not wake for this.
pub async fn follow_commands(guest: &Guest) -> Result<()> {
    let Isolation::Container(container) = &guest.system.isolation else { return Ok(()) };
    let mut exits = signal(SignalKind::child()).doing("watch for exits")?;
    loop {
        tokio::select! {
            () = guest.processes.started.notified() => {}
            () = tokio::time::sleep(MEMORY_INTERVAL), if !guest.processes.is_idle() => {}
            _ = exits.recv() => {
                container.pids.note();
                continue;
            }
        }
        container.pids.note();
        container.usage.show_memory().unwrap_or_else(|error| error.report());
    }
}

fn set_limits() -> rustix::io::Result<()> {
    let lower = |resource, soft: u64| {
        let maximum = rustix::process::getrlimit(resource).maximum;
        let current = Some(maximum.map_or(soft, |most| most.min(soft)));
        rustix::process::setrlimit(resource, Rlimit { current, maximum })
    };
    lower(Resource::Nofile, system::OPEN_FILES)?;
    lower(Resource::Core, 0)
}

/// A program gets no capability beyond the bounding set, so commands need not drop any themselves.
fn drop_capabilities() -> rustix::io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !COMMAND_CAPABILITIES.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel knows.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    let own = COMMAND_CAPABILITIES | CapabilitySet::SYS_ADMIN;
    let inheritable = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: own, permitted: own, inheritable })
}

/// Limits the unsent bytes in a socket, because they are lost if the connection breaks. Accepted
/// sockets inherit the limit.
fn limit_unsent(listener: &impl AsRawFd) -> std::io::Result<()> {
    let (socket, most) = (listener.as_raw_fd(), MAX_UNSENT_BYTES);
    // SAFETY: the kernel reads the four bytes of `most`.
    check(unsafe {
        libc::setsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_NOTSENT_LOWAT,
            (&raw const most).cast(),
            4,
        )
    })
}
