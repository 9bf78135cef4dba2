//! Learns from the kernel which programs are started.
//!
//! The kernel's process connector tells of each `execve`, and gives only the pid. The rest is read
//! from `/proc` at once, by a thread of high priority. Nothing waits for that thread, so a program
//! that ends within a fraction of a millisecond can be missed.
//!
//! In a VM the guest agent listens. The connector is closed to containers, so the node listens for those.

mod backlog;
mod listener;
mod process;

pub use backlog::Backlog;
pub use listener::Listener;
pub use process::Process;
