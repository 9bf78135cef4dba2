//! The `[image]` table of a node's configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

/// Settings of pulls and builds.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The only registries, as `host[:port]`, that images may be named in. Unset allows all.
    pub allowed_registries: Option<Vec<String>>,
    /// Registries that speak plain HTTP. Those on loopback need no entry.
    pub insecure_registries: Vec<String>,
    /// Registries that teams may pull from although they are in a closed range. Those in the two
    /// lists above need no entry.
    pub private_registries: Vec<String>,
    /// For a registry, the mirrors to try before it, each as `[scheme://]host[:port][/prefix]`.
    pub mirrors: BTreeMap<String, Vec<String>>,
    /// Whether a registry that has mirrors is itself asked when they all fail.
    pub mirror_fallback: bool,
    /// Docker's `config.json`, whose logins serve the admin team. Unset looks where Docker does.
    pub docker_config: Option<PathBuf>,
    /// How long a registry may stay silent before an attempt is given up.
    pub stall_timeout_seconds: u64,
    /// How long one `RUN` step, or any other call to a build's guest, may take.
    pub step_timeout_seconds: u64,
    /// The most that an image, or one upload, may unpack to, in GiB.
    pub max_unpacked_gb: u64,
    /// The largest disk, in GiB.
    pub max_disk_gb: u64,
    /// The node's `[network]`, whose closed ranges hold for teams' pulls too.
    #[serde(skip)]
    pub network: ortet_net::Config,
    /// `[image.base]`
    pub base: BaseConfig,
    /// `[image.cache]`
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
            stall_timeout_seconds: 20,
            step_timeout_seconds: 2 * 3600,
            max_unpacked_gb: 128,
            max_disk_gb: 1024,
            network: ortet_net::Config::default(),
            base: BaseConfig::default(),
            cache: ortet_store::CacheConfig::default(),
        }
    }
}

/// Where the `base` template comes from. With neither `tar` nor `image`, it is bootstrapped.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BaseConfig {
    /// A root filesystem to use, as a tar that may be compressed.
    pub tar: Option<PathBuf>,
    /// An image to use.
    pub image: Option<String>,
    /// The Debian-like image that is pulled and completed on a host that cannot bootstrap.
    pub fallback_image: String,
    /// Where the bootstrapped system is kept. Several nodes may share it. Unset keeps none.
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
