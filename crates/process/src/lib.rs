//! Sandboxes as containers on the host's own kernel.
//!
//! A container has its own user, pid, mount, network, IPC, UTS, time and cgroup namespaces. Its
//! disks are the same ext4 images that a VM gets, mounted through loop devices, and its PID 1 is the
//! same agent. A capture goes like this:
//!
//! ```text
//! freeze ─► dump ─► hold_disks ─► (the caller cuts the disks) ─► thaw
//! ```
//!
//! The host's kernel parses those disks, and CRIU restores a dump as the host's root. So the caller
//! must give only disks that no untrusted code could write block by block, and only dumps that it
//! has made itself.
//!
//! No mount of a container's is ever attached on the host, and each loop device frees itself with
//! its last user. So all that a dead container leaves behind is its cgroups.

mod agents;
mod capture;
mod cgroup;
mod checks;
mod container;
mod containers;
mod criu;
mod disk;
mod dump;
mod error;
mod idleness;
mod launcher;
mod loop_device;
mod network;
mod obstacles;
mod proof;
mod record;
mod restore;
mod seccomp;
mod tmpfs;
mod volumes;

pub use checks::{Finding, checks};
pub use container::{Container, Exit};
pub use containers::{Containers, Disk, Options, Origin, Spec};
pub use dump::{Dump, Source};
pub use error::{Error, Result};
pub use loop_device::Reservation;
pub use proof::prove;
pub use record::Record;
pub use volumes::Volume;
