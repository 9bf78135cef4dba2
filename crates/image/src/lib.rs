//! Turns images, E2B build steps and Dockerfiles into root disks.
//!
//! Images are untrusted, so the host never unpacks one. It decompresses and verifies each OCI layer
//! as a stream, the guest agent applies it inside a VM or a container, and the result is sealed as
//! one block layer.
//!
//! Every chain starts from the same empty filesystem, so images that share OCI layers
//! share block layers. Build steps work the same way: each is sealed and cached by its inputs, and
//! a VM boots only when something is not in the cache.
//!
//! A disk is [trusted](Built::trusted) while only a kernel and the agent have chosen its blocks.
//! Unpacking a layer keeps it so. A build step in a VM does not: a command can write to the device,
//! and so can the agent's own edits, through a link or a device node that the image has planted.

mod archive;
mod base;
mod block;
mod builder;
mod command;
mod compose;
mod config;
mod convert;
mod copy;
mod credentials;
mod dockerfile;
mod draft;
mod error;
mod expand;
mod export;
mod guest;
mod host;
mod job;
mod mode;
mod oci;
mod recipe;
mod steps;
#[cfg(test)]
mod testing;
mod workshop;

pub use archive::fuzz_archive;
pub use base::{bootstraps_base, bundle_base};
pub use builder::Builder;
pub use compose::COMPOSE_UP;
pub use config::{BaseConfig, Config, DOCKER_TEMPLATE, INTERPRETER_TEMPLATE, TeamConfig};
pub use credentials::{AwsKey, Credentials, Login, Logins};
pub use error::{BuildError, Fault};
pub use export::{Pushed, archive_documents, blob_path, check_new_image_name};
pub use host::PROGRAMS;
pub use oci::{BlobReader, full_image_name, is_image_name};
pub use ortet_agent_client::BoxError;
pub use recipe::{
    Built, DatasetSource, DiskSize, Dockerfile, Healthcheck, ImageConfig, Init, Project, Recipe,
    Secrets, Source, Step,
};
pub use workshop::{Claim, Level, Log, NoLog, Workbench, Workshop};
