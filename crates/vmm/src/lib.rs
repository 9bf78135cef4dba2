//! Jailed virtual machine monitors behind one trait.
//!
//! A node holds several, in [`Vmms`]: a default, and those that its older snapshots need.
//!
//! A [`Vmm`] boots or restores a [`Vm`] on paths that someone else serves: one RAM image and some
//! disks. A snapshot of a running guest goes like this:
//!
//! ```text
//! copy ahead ─► pause ─► capture ─► resume ─► store the capture's pages ─► commit
//!               └── the guest is stopped ─┘
//! ```
//!
//! A capture holds the pages written since the last *committed* one, so a failure anywhere before
//! `commit` loses nothing.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("ortet runs on x86-64 Linux only");

pub mod baseline;
mod checks;
mod choose;
mod clocks;
mod config;
mod error;
mod fingerprint;
mod firecracker;
mod host;
mod jail;
mod kept;
mod machine;
mod memory;
mod pages;
mod process;
mod qemu;
mod ram_map;
mod setup;
mod vm;
mod vmms;

pub use checks::{Check, Status, checks, emulates, firecracker_path, host_checks};
pub use clocks::Clocks;
pub use config::{Accelerator, Backend, Config, DirtyTracking, Folders};
pub use error::{Error, Result};
pub use fingerprint::{Fingerprint, KvmHost, Mismatch};
pub use host::{boot_id, cpu_model, kernel_release};
pub use pages::{HeadStart, Pages};
pub use process::{Vitals, time_starved};
pub use ram_map::{RamMap, RamRun};
pub use setup::setup;
pub use vm::{
    Capture, Disk, Exit, MAX_DISKS, MAX_VCPUS, Nic, RateLimit, Vm, VmRecord, VmSpec, Vmm,
};
pub use vmms::{Needs, Vmms};
