//! Small helpers that several of ortet's crates share.
//!
//! - [`error_helpers!`] and [`Wrap`] add "what was being done" to a crate's own error type.
//! - The feature `digest` adds `Digest`, a SHA-256 hash.
//! - The feature `keyed` adds `KeyedLock` and `WeakCache`, which let one caller at a time work on
//!   each key.
//! - The features `docker-login`, `netlink` and `patterns` add the modules of those names.

#[cfg(feature = "digest")]
mod digest;
#[cfg(feature = "docker-login")]
pub mod docker_login;
mod error;
#[cfg(feature = "keyed")]
mod keyed_lock;
#[cfg(feature = "netlink")]
pub mod netlink;
#[cfg(feature = "patterns")]
pub mod patterns;
#[cfg(feature = "keyed")]
mod weak_cache;

#[cfg(feature = "digest")]
pub use digest::{Digest, Hashing};
pub use error::{Wrap, blocking, error_chain, root_cause};
#[cfg(feature = "keyed")]
pub use keyed_lock::{KeyGuard, KeyedLock};
#[cfg(feature = "keyed")]
pub use weak_cache::WeakCache;
