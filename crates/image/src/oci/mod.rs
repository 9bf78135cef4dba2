//! Finds out what an image is made of, in a registry or an archive, and downloads its layers.
//!
//! The `oci-client` crate is not used because it reads manifests and tokens without a bound.

mod auth;
mod digest;
mod layout;
mod manifest;
mod push;
mod ranges;
mod reference;
mod registries;
mod session;
#[cfg(test)]
mod tests;
mod transport;

pub(crate) use digest::{Digest, Hashing};
pub(crate) use layout::read_archive;
pub(crate) use manifest::{DEFAULT_PATH, Image, Layer, ManifestError, OVERLAYBD, Stored, absolute};
pub use ranges::BlobReader;
pub use reference::is_image_name;
pub(crate) use reference::{Reference, ReferenceError};
pub(crate) use registries::{Registries, RegistryError};
pub(crate) use session::Session;
