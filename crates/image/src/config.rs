//! The `[image]` table of a node's configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

/// Settings of pulls and builds.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The only registries that images may come from, as `host[:port]`.
    ///
    /// Default: all registries.
    pub allowed_registries: Option<Vec<String>>,
    /// Registries that use plain HTTP. A registry on loopback needs no entry.
    pub insecure_registries: Vec<String>,
    /// Registries at loopback or private addresses that teams may pull from.
    ///
    /// The admin team needs no entry, and neither does a registry that is in `allowed_registries`
    /// or `insecure_registries`.
    pub private_registries: Vec<String>,
    /// For each registry, the mirrors to try before it, as `[scheme://]host[:port][/prefix]`.
    pub mirrors: BTreeMap<String, Vec<String>>,
    /// Whether to ask the registry itself if none of its mirrors has the manifest.
    ///
    /// Layers always come from the host that gave the manifest.
    pub mirror_fallback: bool,
    /// A Docker `config.json` with the node's own registry logins, which only the admin team uses.
    ///
    /// Default: `$DOCKER_CONFIG/config.json`, else `~/.docker/config.json`.
    pub docker_config: Option<PathBuf>,
    /// For each `host[:port]` with a private certificate, a PEM file with that certificate or with
    /// its authority's.
    ///
    /// The file is trusted for that host alone, in place of the system's certificates. A change to
    /// the file needs no restart.
    pub certificates: BTreeMap<String, PathBuf>,
    /// The URL at which AWS access keys are exchanged for ECR's passwords, such as a VPC endpoint.
    ///
    /// Default: `https://api.ecr.<region>.amazonaws.com`.
    pub ecr_endpoint: Option<String>,
    /// How long a registry may stay silent before the attempt fails.
    pub stall_timeout_seconds: u64,
    /// How long one build step, or one image's conversion, may take. Waiting for other builds does
    /// not count.
    pub step_timeout_seconds: u64,
    /// The most that one image or upload may unpack to, in GiB.
    pub max_unpacked_gb: u64,
    /// The largest disk that a template may have, in GiB.
    pub max_disk_gb: u64,
    /// The node's `[network]`, whose closed ranges hold for teams' pulls too.
    #[serde(skip)]
    pub network: ortet_net::Config,
    /// Where the `base` template comes from. By default the node bootstraps it. See
    /// `docs/templates.md#base`.
    pub base: BaseConfig,
    /// What the operator gives one team. See `docs/registries.md#logins`.
    pub teams: BTreeMap<String, TeamConfig>,
    /// The node's caches.
    pub cache: ortet_store::CacheConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            allowed_registries: None,
            insecure_registries: Vec::new(),
            private_registries: Vec::new(),
            mirrors: BTreeMap::new(),
            mirror_fallback: true,
            docker_config: None,
            certificates: BTreeMap::new(),
            ecr_endpoint: None,
            stall_timeout_seconds: 20,
            step_timeout_seconds: 2 * 3600,
            max_unpacked_gb: 128,
            max_disk_gb: 1024,
            network: ortet_net::Config::default(),
            base: BaseConfig::default(),
            teams: BTreeMap::new(),
            cache: ortet_store::CacheConfig::default(),
        }
    }
}

/// One team's access to registries.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TeamConfig {
    /// A Docker `config.json` with the team's registry logins.
    ///
    /// The node runs the credential helpers that it names as root, so the team must not be able to
    /// write it. A change to the file needs no restart.
    pub docker_config: Option<PathBuf>,
    /// Where the team may push snapshots, as `host[:port][/path]`.
    ///
    /// Default: nowhere.
    pub push: Option<Vec<String>>,
}

/// Where the `base` template comes from. With neither `tar` nor `image`, it comes with ortet's package, or is bootstrapped.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BaseConfig {
    /// A root filesystem to make `base` from, as a tar file that may be compressed.
    pub tar: Option<PathBuf>,
    /// An image to make `base` from.
    pub image: Option<String>,
    /// The Debian-based image that `base` starts from on a host that cannot bootstrap it.
    pub fallback_image: String,
    /// A folder that keeps the bootstrapped filesystem, so that several nodes can share it. Empty
    /// it to get newer packages.
    pub cache_dir: Option<PathBuf>,
}

impl Default for BaseConfig {
    fn default() -> Self {
        Self {
            tar: None,
            image: None,
            fallback_image: "docker.io/library/python:3.11-slim-bookworm".into(),
            cache_dir: None,
        }
    }
}

/// A number of GiB, in bytes.
pub(crate) fn gib(count: u64) -> u64 {
    count.saturating_mul(1 << 30)
}

/// The name of the default template.
pub(crate) const BASE_TEMPLATE: &str = "base";

/// The name of the ready-made template that has Docker.
pub const DOCKER_TEMPLATE: &str = "docker";

/// The name of the ready-made template that E2B's code interpreter SDKs start from.
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

/// The account that E2B's clients expect.
pub(crate) const E2B_USER: &str = "user";
