//! Layers and their lifetimes.
//!
//! [`Layers`] is a node's folder of sealed layers, one file for each [`LayerId`]. A [`Layer`] is a
//! counted handle on one of them, and the file lives as long as a handle does. A [`Stack`] of
//! layers is a disk or a RAM image; its [`StackRecord`] is what gets stored and sent.
//!
//! All calls block, so async callers use `spawn_blocking`.

mod compact;
mod error;
mod images;
mod layers;
mod new_layer;
mod stack;
#[cfg(test)]
mod tests;

pub use error::{Error, Result};
pub use images::Images;
pub use layers::{Layer, Layers};
pub use new_layer::NewLayer;
pub use ortet_overlaybd::MAX_LAYERS;
pub use stack::{LayerId, Stack, StackRecord};
