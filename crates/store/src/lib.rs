//! Layers and their lifetimes.
//!
//! [`Layers`] is a node's folder of sealed layers, one file for each [`LayerId`]. A [`Layer`] is a
//! counted handle on one of them, and the file lives as long as a handle does. A [`Stack`] of
//! layers is a disk or a RAM image; its [`StackRecord`] is what gets stored and sent.
//!
//! A [`Repository`] holds layers and records for many nodes. A layer that is published there has a
//! pointer beside its file, and needs no file at all: [`Images`] then reads it by byte range,
//! through a bounded cache, from [`Peers`] where it can. A [`Provider`] serves those in turn.
//!
//! All calls block, so async callers use `spawn_blocking`.

mod bucket;
mod compact;
mod config;
mod environment;
mod error;
mod images;
mod layers;
mod ledger;
mod mounts;
mod new_layer;
mod page_layer;
mod parallel;
mod pointer;
mod recordings;
mod registry_copy;
mod remote;
mod repository;
mod room;
mod stack;
#[cfg(test)]
mod tests;
mod usage;

pub use config::{
    AddressingStyle, AzureConfig, Backend, BackendConfig, CacheConfig, Config, GcsConfig,
    OssConfig, PosixFsConfig, RemoteBlocksConfig, SnapshotConfig,
};
pub use environment::Environment;
pub use error::{Error, Fault, Result};
pub use images::Images;
pub use layers::{Layer, Layers};
pub use new_layer::NewLayer;
pub use ortet_overlaybd::MAX_LAYERS;
pub use ortet_util::{Digest, Hashing};
pub use page_layer::{NextUse, PageLayer};
pub use recordings::{Recording, RecordingEntry, Recordings};
pub use remote::{MAX_OPEN_CHUNKS, Offer, Peers, Provider, Reads, Registry, SharedBlob, Trace};
pub use repository::{
    Changes, Collected, Cursor, Kind, Peeked, Record, Repository, Version, check_store,
    init_repository,
};
pub use room::cache_allowance;
pub use stack::{LayerId, MappedStack, Stack, StackRecord};
pub use usage::{Checked, Space};
