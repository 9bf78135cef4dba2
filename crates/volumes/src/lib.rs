//! Volumes: folders on the host that several sandboxes and the API read and write at once.
//!
//! ```text
//!  the API ──── content ───┐
//!  a VM ─────── nfs ───────┼──► a volume's folder, in the store
//!  a container's own mount ┘
//! ```
//!
//! Guests put whatever they like in a volume, and change it at any moment. So nothing here follows a
//! link by itself, opens a file before it knows its type, or recurses without a limit. All state is
//! in the store's folder, which several nodes may share.

mod content;
mod error;
pub mod nfs;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod tree;
mod volume;

pub use content::{Entry, Kind, MAX_DEPTH, Permissions};
pub use error::{Error, Result};
pub use space::{Meters, Quota};
pub use store::{Options, Store};
pub use volume::Volume;
