//! Jailed virtual machine monitors behind one trait.
//!
//! A [`Vmm`] boots or restores a [`Vm`] on paths that someone else serves: one RAM image and some
//! disks. A snapshot of a running guest goes like this:
//!
//! ```text
//! pause ─► capture ─► resume ─► store the capture's pages ─► commit
//! └──── the guest is stopped ────┘
//! ```
//!
//! A capture holds the pages written since the last *committed* one, so a failure anywhere before
//! `commit` loses nothing.

mod config;
mod error;
mod fingerprint;
mod pages;
mod vm;

pub use config::{Accelerator, Backend, Config, DirtyTracking};
pub use error::{Error, Result};
pub use fingerprint::{Fingerprint, Mismatch};
pub use pages::Pages;
pub use vm::{
    Capture, Choice, Disk, Exit, MAX_DISKS, MAX_VCPUS, Nic, RateLimit, Vm, VmRecord, VmSpec, Vmm,
};
