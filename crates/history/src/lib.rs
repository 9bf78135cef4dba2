//! Records what is done in a sandbox, and puts a family's records together.
//!
//! ```text
//!  proxy ─► Exchange ─► Recorder ─► Log: one file of JSON lines for each sandbox
//!                          ▲          │
//!   programs, connections ─┘          ▼
//!                                  Content ─► Timeline: with what it inherits, and its rollbacks
//! ```
//!
//! A line is appended with one `write` and no flush. So it costs a request a few microseconds, and
//! it outlives the server's death. Nothing is changed in place: a later line with the same id
//! replaces an earlier one. That also lets any two copies of a log be merged, in any order.
//!
//! A fork copies nothing. Its log names the [`Point`] in its parent's log at which it began.

mod command;
mod content;
mod entry;
mod exchange;
mod log;
mod mask;
mod messages;
mod output;
mod recorder;
#[cfg(test)]
mod tests;
mod timeline;
mod transfer;

pub use content::Content;
pub use entry::*;
pub use exchange::Exchange;
pub use log::Log;
pub use mask::{Mask, SharedMask};
pub use recorder::{Allowance, Defaults, Recorder};
pub use timeline::{Reach, Shown, Timeline};
