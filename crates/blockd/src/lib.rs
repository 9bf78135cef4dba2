//! The storage daemon, which shows layer stacks as paths, and its client.
//!
//! The daemon is a process of its own, so that sandboxes outlive the server. Each image is opened
//! for a *holder*, usually a sandbox, and stays open until that holder is released.
//!
//! ```text
//! <dir>/control.sock   one request on each connection
//! <dir>/peers.sock     where the server takes the daemon's reads from peers, if it has any
//! <dir>/mnt/           the FUSE mount: ram-<n> and disk-<n>
//! <dir>/uppers/        what running guests have written since their last snapshot
//! <dir>/pids           the pids of its two processes: the keeper, then the worker
//! <dir>/blockd.log     the daemon's standard error
//! ```
//!
//! A snapshot of a holder's disks has two steps. [`Client::cut`] marks the moment while the guest
//! is stopped, and [`Client::seal`] makes the layers after it runs again.

mod client;
mod content;
mod daemon;
mod disk;
mod drive;
mod error;
mod files;
mod fuse;
mod holders;
mod keeper;
mod launch;
mod notes;
mod options;
mod packing;
mod prefetch;
mod protocol;
mod ram;
mod ram_cache;
mod ram_plan;
mod relay;
mod room;
#[cfg(test)]
mod tests;
mod troubles;
mod ublk;
mod workers;

pub use client::{Client, Watch};
pub use disk::probe_frontend;
pub use error::{Error, Result};
pub use keeper::{run, wait_for_exit};
pub use options::{Frontend, Options};
pub use protocol::{Holding, RamLayout, RamRun, Sharing, Stats, Trouble, Urgency};
