//! The jail that both VMMs run in. No helper program builds it.
//!
//! A VMM gets a uid of its own, no capabilities, a seccomp filter, cgroup limits, and its own
//! mount, pid, IPC and UTS namespaces. Its whole filesystem is one tmpfs:
//!
//! | Path | Is |
//! |---|---|
//! | `/vmm` | the program, its libraries and firmware, read-only |
//! | `/ram` | the RAM image, read-only |
//! | `/ram.01`, `/ram.02`, … | the files that are mapped over it, read-only |
//! | `/disk0`, `/disk1`, … | its disks |
//! | `/dev` | `null`, `urandom`, `net/tun` and, if used, `kvm` |
//! | `/run` | the one writable folder: the control socket, and captures on their way out |
//!
//! The server builds that tree from detached mounts, which the new process attaches in its own
//! namespace. Nothing is ever mounted on the host, so nothing can be left behind there.

mod bundle;
mod cgroup;
mod root;
mod seccomp;
mod spawn;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(crate) use bundle::Bundle;
pub(crate) use cgroup::{Cgroup, Cgroups};
pub(crate) use root::Root;
pub(crate) use spawn::{check, open_files_limit};

use crate::error::Context;
use crate::process::{Console, Parent, ParentProgram, Process};
use crate::ram_map::ram_name;
use crate::{Result, VmSpec};

const MIB: u64 = 1 << 20;
/// What a VMM may use for itself, translated code included.
const OVERHEAD_BYTES: u64 = 512 * MIB;
/// The most device state that a capture may have. Real ones have some 20 KiB for each vCPU.
pub(crate) const MAX_STATE_BYTES: u64 = 16 * MIB;

/// Starts one node's VMMs.
pub(crate) struct Jailer {
    pub(crate) bundle: Arc<Bundle>,
    pub(crate) cgroups: Arc<Cgroups>,
    pub(crate) parent: Arc<ParentProgram>,
    pub(crate) uid_base: u32,
    pub(crate) kvm: bool,
    /// Whether captured pages pass through `/run`, which then needs room for all of RAM.
    pub(crate) captures_in_jail: bool,
}

/// How to run the bundle's program.
#[derive(Default)]
pub(crate) struct Command {
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<String>,
    /// Become descriptors [`Command::FIRST_FD`] and up.
    pub(crate) fds: Vec<OwnedFd>,
}

impl Command {
    pub(crate) const FIRST_FD: i32 = Console::KEPT_FD + 1;
}

impl Jailer {
    /// The filesystem of a machine, for the backend to add to.
    pub(crate) fn root(&self, spec: &VmSpec) -> Result<Root> {
        let root = Root::new(self.scratch_bytes(spec)).doing("make the jail's tmpfs")?;
        let mut root = root.with_devices(self.kvm)?;
        self.bundle.show(&mut root)?;
        root.bind("ram", &spec.ram, true)?;
        for (number, path) in (1..).zip(&spec.ram_map.files) {
            root.bind(&ram_name(number), path, true)?;
        }
        for (slot, disk) in spec.disks.iter().enumerate() {
            root.add_disk(&disk_name(slot), disk)?;
        }
        Ok(root)
    }

    /// Starts the program. This blocks until it has been executed.
    pub(crate) fn start(&self, spec: &VmSpec, root: Root, command: Command) -> Result<Process> {
        let ram = spec.memory_bytes();
        let page_tables = ram / 64;
        let limits = cgroup::Limits {
            memory_bytes: ram + page_tables + self.scratch_bytes(spec) + OVERHEAD_BYTES,
            // One more for the threads that serve devices.
            cpus: spec.vcpus + 1,
        };
        let cgroup = self.cgroups.create(&spec.id, &limits)?;
        let (console, mut fds) = Console::new().doing("make the console's pipe")?;
        fds.extend(command.fds);
        let mut args = vec![self.bundle.program()];
        args.extend(command.args);
        let mut env = vec![Bundle::LIBRARY_PATH.into()];
        env.extend(command.env);
        let (pid, parent) = spawn::spawn(&spawn::Plan {
            root: &root,
            netns: &spec.netns,
            entry: &cgroup.entry().doing("open the VMM's cgroup")?,
            uid_base: self.uid_base,
            args: &args,
            env: &env,
            fds: &fds,
            parent: &self.parent,
        })?;
        Process::watch(pid, Parent::new(parent), console, cgroup)
    }

    fn scratch_bytes(&self, spec: &VmSpec) -> u64 {
        // Room for the state that is restored, for one that is being captured, and for a few small
        // files.
        3 * MAX_STATE_BYTES + if self.captures_in_jail { spec.memory_bytes() } else { 0 }
    }
}

/// The name in the jail of the disk in `slot`.
pub(crate) fn disk_name(slot: usize) -> String {
    format!("disk{slot}")
}
