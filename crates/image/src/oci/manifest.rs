//! Indexes, manifests and configs, in Docker's and OCI's formats, which differ only in media types.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use async_trait::async_trait;
use ortet_util::{Digest, Hashing};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::OciDigest;
use crate::ImageConfig;
use crate::archive::{Blob, UnpackBudget, unpack};
use crate::error::ArchiveError;
use crate::error::ManifestError;
use crate::error::Result;

/// What Docker gives a container whose image sets none.
pub(crate) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The largest index, manifest or config.
pub(super) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

/// Docker itself stops at 127.
const MAX_LAYERS: usize = 200;

/// What the annotations of overlaybd layers begin with.
pub(crate) const OVERLAYBD: &str = "containerd.io/snapshot/overlaybd/";

const MAX_NESTED_INDEXES: usize = 4;

/// An image for this platform, whose layers are yet to be read.
pub(crate) struct Image {
    pub(crate) name: String,
    /// The digest of its index or manifest, if it is from a registry.
    pub(crate) digest: Option<OciDigest>,
    pub(crate) config: ImageConfig,
    /// Whether its layers are overlaybd layers of a disk, and not tars of files.
    pub(crate) is_block: bool,
    /// Bottom first.
    pub(crate) layers: Vec<Layer>,
}

pub(crate) struct Layer {
    /// The digest of the uncompressed tar.
    pub(crate) diff_id: OciDigest,
    pub(crate) stored: Stored,
}

/// Where a layer is.
pub(crate) enum Stored {
    Local { blob: Blob, digest: Option<OciDigest> },
    Remote { session: std::sync::Arc<super::Session>, digest: OciDigest, size: u64 },
}

/// A registry or an archive.
#[async_trait]
pub(super) trait Origin: Sync {
    /// An index, manifest or config, not yet verified. `kind` is `manifests` or `blobs`.
    async fn document(&self, kind: &str, digest: OciDigest) -> Result<Vec<u8>>;

    fn layer(&self, digest: OciDigest, size: u64) -> Result<Stored>;
}

/// An index or a manifest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Document {
    schema_version: Option<u32>,
    pub(super) manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: OciDigest,
    size: u64,
    pub(super) platform: Option<Platform>,
    pub(super) annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    fn has(&self, key: &str) -> bool {
        self.annotations.as_ref().is_some_and(|all| all.contains_key(&format!("{OVERLAYBD}{key}")))
    }

    fn is_block(&self) -> bool {
        self.has("blob-digest")
            || ["overlaybd", "zfile"].iter().any(|word| self.media_type.contains(word))
    }

    /// A layer that holds what another tool prefetches, and nothing of the disk.
    fn is_trace(&self) -> bool {
        self.has("acceleration-layer")
    }

    fn is_turbo(&self) -> bool {
        self.has("turbo-oci/target-digest") || self.has("fastoci/target-digest")
    }
}

#[derive(Deserialize)]
pub(super) struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn fits(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }

    fn name(&self) -> String {
        format!("{:.32}/{:.32}", self.os, self.architecture)
    }
}

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Defaults>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<OciDigest>>,
}

/// Go writes `null` for any of these.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Defaults {
    user: Option<String>,
    working_dir: Option<String>,
    env: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
    healthcheck: Option<crate::Healthcheck>,
    stop_signal: Option<String>,
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    labels: Option<BTreeMap<String, String>>,
}

pub(super) fn parse<T: DeserializeOwned>(what: &'static str, json: &[u8]) -> Result<T> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    Ok(serde_json::from_slice(json).map_err(|cause| ManifestError::Json { what, cause })?)
}

/// Follows `document` down to the image for this platform.
pub(super) async fn resolve(
    origin: &dyn Origin,
    name: String,
    mut document: Document,
) -> Result<Image> {
    for _ in 0..MAX_NESTED_INDEXES {
        let Some(manifests) = &document.manifests else { break };
        document = parse("manifest", &verified(origin, "manifests", choose(manifests)?).await?)?;
    }
    let unsupported = |why: String| Err(ManifestError::Unsupported(why).into());
    let Some(config) = &document.config else {
        return unsupported(match document.schema_version {
            Some(1) => "its manifest has the retired schema 1; push it again".into(),
            _ => "its manifest names no config".into(),
        });
    };
    let layers = document.layers.unwrap_or_default();
    let is_plain = |kind: &str| kind.is_empty() || kind.contains("tar") && !kind.contains("crypt");
    if layers.iter().any(Descriptor::is_turbo) {
        return unsupported("it is a TurboOCI image; use the image that it was made from".into());
    }
    let is_block = layers.iter().any(Descriptor::is_block);
    if is_block && !layers.iter().all(|layer| layer.is_block() || layer.is_trace()) {
        return unsupported("only some of its layers are overlaybd layers".into());
    }
    if let Some(layer) = layers.iter().find(|layer| !is_block && !is_plain(&layer.media_type)) {
        return unsupported(format!("a layer has the media type {:.128}", layer.media_type));
    }
    let config = verified(origin, "blobs", config).await?;
    let stored = layers.iter().map(|layer| origin.layer(layer.digest, layer.size));
    let mut image = Image::new(name, &config, stored.collect::<Result<_>>()?)?;
    let mut descriptors = layers.iter();
    image.layers.retain(|_| !(is_block && descriptors.next().is_some_and(Descriptor::is_trace)));
    Ok(Image { is_block, ..image })
}

async fn verified(origin: &dyn Origin, kind: &str, descriptor: &Descriptor) -> Result<Vec<u8>> {
    let bytes = origin.document(kind, descriptor.digest).await?;
    descriptor.digest.check(Digest::of(&bytes))?;
    Ok(bytes)
}

/// Prefers the baseline to `amd64/v3` and the like, and either to an entry without a platform.
fn choose(manifests: &[Descriptor]) -> Result<&Descriptor, ManifestError> {
    let fitting =
        manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::fits));
    let best = fitting.min_by_key(|entry| {
        let platform = entry.platform.as_ref();
        (platform.is_none(), platform.and_then(|platform| platform.variant.as_ref()))
    });
    best.ok_or_else(|| {
        let platforms = manifests.iter().filter_map(|entry| entry.platform.as_ref());
        let real = platforms.filter(|platform| platform.os != "unknown");
        let names: BTreeSet<_> = real.map(Platform::name).take(32).collect();
        match Vec::from_iter(names).join(", ") {
            names if names.is_empty() => ManifestError::Unsupported("its index is empty".into()),
            names => ManifestError::Platform(names),
        }
    })
}

impl Image {
    pub(super) fn new(name: String, config: &[u8], stored: Vec<Stored>) -> Result<Self> {
        let file: ConfigFile = parse("config", config)?;
        let diff_ids = file.rootfs.diff_ids.unwrap_or_default();
        if !file.platform.fits() {
            return Err(ManifestError::Platform(file.platform.name()).into());
        }
        if stored.len() > MAX_LAYERS {
            return Err(
                ManifestError::TooManyLayers { count: stored.len(), most: MAX_LAYERS }.into()
            );
        }
        if stored.len() != diff_ids.len() {
            let (layers, diff_ids) = (stored.len(), diff_ids.len());
            return Err(ManifestError::LayerCount { layers, diff_ids }.into());
        }
        let defaults = file.config.unwrap_or_default();
        let layers = diff_ids.into_iter().zip(stored);
        Ok(Self {
            name,
            digest: None,
            is_block: false,
            config: defaults.into(),
            layers: layers.map(|(diff_id, stored)| Layer { diff_id, stored }).collect(),
        })
    }

    /// The image without layers.
    pub(crate) fn scratch() -> Self {
        let config = Defaults::default().into();
        Self { name: "scratch".into(), digest: None, config, is_block: false, layers: Vec::new() }
    }

    /// An image whose one layer is `blob`, which is read to find its digest.
    pub(crate) fn of_tree(
        name: String,
        blob: Blob,
        budget: &UnpackBudget,
    ) -> Result<Self, ArchiveError> {
        let mut hashing = Hashing::new(io::sink());
        unpack(&blob, budget, &mut hashing, drop)?;
        let stored = Stored::Local { blob, digest: None };
        let layers = vec![Layer { diff_id: OciDigest(hashing.finish().0), stored }];
        Ok(Self { name, layers, ..Self::scratch() })
    }
}

impl From<Defaults> for ImageConfig {
    fn from(defaults: Defaults) -> Self {
        let mut env = BTreeMap::from([("PATH".into(), DEFAULT_PATH.into())]);
        let variables = defaults.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let named = variables.filter(|(name, _)| !name.is_empty());
        env.extend(named.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let volumes = defaults.volumes.unwrap_or_default().into_keys();
        let workdir = defaults.working_dir.filter(|path| !path.is_empty());
        Self {
            env,
            user: defaults.user.filter(|user| !user.is_empty()),
            workdir: workdir.map(|path| absolute("/", &path)),
            entrypoint: defaults.entrypoint.unwrap_or_default(),
            cmd: defaults.cmd.unwrap_or_default(),
            ports: defaults.exposed_ports.unwrap_or_default().into_keys().collect(),
            volumes: volumes.map(|path| absolute("/", &path)).collect(),
            labels: defaults.labels.unwrap_or_default(),
            shell: defaults.shell.unwrap_or_default(),
            on_build: defaults.on_build.unwrap_or_default(),
            healthcheck: defaults.healthcheck,
            stop_signal: defaults.stop_signal,
            ..Self::default()
        }
    }
}

/// `path` as seen from the folder `start`, without `.`, `..` or a final `/`.
pub(crate) fn absolute(start: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { start };
    let mut parts = Vec::new();
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    format!("/{}", parts.join("/"))
}
