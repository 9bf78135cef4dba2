//! Wire types and client for ortet's HTTP API: E2B's control plane, plus ortet's extensions.
//!
//! E2B's Python client is strict, and the types encode its rules: a required key that may be empty
//! is sent as `null`, while an optional key is left out. The types ignore unknown keys. A node
//! refuses a request that has one, by the type's schema.
//!
//! The feature `openapi` adds `utoipa` schemas, and the feature `client` adds the module `client`.
//! The feature `forward` adds the protocol of forwarded ports.

mod admin;
mod build;
#[cfg(feature = "client")]
pub mod client;
mod connections;
mod dataset;
mod diff;
mod error;
mod events;
#[cfg(feature = "forward")]
pub mod forward;
mod history;
mod lineage;
mod logs;
mod network;
mod overview;
mod recording;
mod reports;
mod request;
mod runtime;
mod sandbox;
mod secret;
mod service;
pub mod setup;
mod storage;
mod tags;
mod template;
mod transfer;
mod volume;
mod webhook;

pub use admin::*;
pub use build::*;
pub use connections::*;
pub use dataset::*;
pub use diff::*;
pub use error::*;
pub use events::*;
pub use history::*;
pub use lineage::*;
pub use logs::*;
pub use network::*;
pub use overview::*;
pub use recording::*;
pub use reports::*;
pub use request::*;
pub use runtime::*;
pub use sandbox::*;
pub use secret::*;
pub use service::*;
pub use storage::*;
pub use tags::*;
pub use template::*;
pub use transfer::*;
pub use volume::*;
pub use webhook::*;

/// Names of the headers that the API and the proxy give a meaning to.
pub mod header {
    /// The API key.
    pub const API_KEY: &str = "x-api-key";
    /// The cursor of a list's next page; absent on the last one.
    pub const NEXT_TOKEN: &str = "x-next-token";
    /// The sandbox that a proxied request is for.
    pub const SANDBOX_ID: &str = "e2b-sandbox-id";
    /// The port in the sandbox that a proxied request is for.
    pub const SANDBOX_PORT: &str = "e2b-sandbox-port";
    /// The Compose service that a command or a file operation is for, or `@host` for the VM itself.
    pub const SERVICE: &str = "ortet-service";
    /// On a patch or a file: `false` if a state lacks the files that its guest had not synced.
    pub const FLUSHED: &str = "ortet-flushed";
    /// The sandbox's `envdAccessToken`.
    pub const ACCESS_TOKEN: &str = "x-access-token";
    /// The sandbox's `trafficAccessToken`.
    pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
}
