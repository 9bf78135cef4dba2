//! Images in the overlaybd format, whose layers are block layers already.

use std::collections::BTreeMap;
use std::io::{self, Seek};
use std::sync::Arc;

use ortet_store::Stack;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::archive::Arrival;
use crate::builder::{blocking, gib};
use crate::error::{Error, Result};
use crate::oci::{Digest, Hashing, Layer, OVERLAYBD, Reference, Session, Stored};
use crate::site::{Site, cache_key};
use crate::{BuildError, Builder, Built, Credentials, ImageConfig};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// An image that was written to a registry.
#[derive(Clone, Debug)]
pub struct Pushed {
    /// Its full name.
    pub image: String,
    /// The digest of its manifest.
    pub digest: String,
}

impl Site<'_> {
    /// Makes the layers of an overlaybd image the present disk. Those in a registry stay there.
    pub(crate) async fn link(&mut self, layers: Vec<Layer>) -> Result<()> {
        self.built.disk = Stack::default();
        let (count, mut key) = (layers.len(), String::new());
        for (number, Layer { diff_id, stored }) in (1..).zip(layers) {
            let origin = match &stored {
                Stored::Remote { session, digest, .. } => format!("{digest} {}", session.place()),
                Stored::Local { digest, .. } => digest.unwrap_or(diff_id).to_string(),
            };
            key = cache_key("block", format!("{key} {origin}").as_bytes());
            let _pass = self.claim(&key).await?;
            if let Some(found) = self.cached(&key).await? {
                self.built.disk = found.disk;
                continue;
            }
            let title = format!("layer {number}/{count}");
            let (layer, size) = self
                .block_layer(&title, stored, diff_id)
                .await
                .map_err(|error| error.about(title))?;
            let most = self.job.node.config.max_disk_gb;
            if size > gib(most) {
                return Err(Error::DiskTooLarge { asked: size >> 20, most });
            }
            self.built.disk = Stack { size, ..self.built.disk.with(layer) };
            self.remember(&key).await?;
        }
        Ok(())
    }

    /// The layer, and the size of its disk.
    async fn block_layer(
        &self,
        title: &str,
        stored: Stored,
        diff_id: Digest,
    ) -> Result<(ortet_store::Layer, u64)> {
        let (layers, mut file) = (self.job.node.layers.clone(), self.job.scratch_file()?);
        match stored {
            Stored::Remote { session, digest, size } => {
                if session.read_range(digest, 0..1).await?.is_some() {
                    let (layers, place) = (layers.clone(), session.place());
                    if let Some(linked) =
                        blocking(move || layers.link(place, ortet_store::Digest(digest.0), size))
                            .await?
                    {
                        self.say(&format!("{title} stays in the registry, and is read on demand"));
                        return Ok(linked);
                    }
                }
                self.say(&format!(
                    "Downloading {title}: it has no checksums, or its registry no ranges"
                ));
                self.job.allowance().spend(size)?;
                let (arrival, _watcher) = watch::channel(Arrival::default());
                session.download(digest, size, Arc::new(file.try_clone()?), arrival).await?;
            }
            Stored::Local { mut blob, digest } => {
                let mut copy = Hashing::new(file.try_clone()?);
                let found =
                    blocking(move || io::copy(&mut blob, &mut copy).map(|_| copy.digest())).await?;
                digest.unwrap_or(diff_id).check(found)?;
            }
        }
        file.rewind()?;
        blocking(move || layers.convert(file)).await
    }
}

impl Builder {
    /// Writes a disk to a registry, as the overlaybd image `name`.
    pub async fn push(
        &self,
        team: &str,
        built: &Built,
        name: &str,
        login: Option<&Credentials>,
    ) -> Result<Pushed, BuildError> {
        let reference: Reference = name.parse().map_err(Error::from)?;
        if reference.digest.is_some() {
            return Err(Error::Invalid(format!("{reference} has a digest; push to a tag")).into());
        }
        let push = async {
            let session = self.0.registries.for_push(&reference, login, team).await?;
            self.push_to(&session, built, &reference.version()).await
        };
        let digest = push.await.map_err(|error| error.about(&reference))?;
        Ok(Pushed { image: reference.to_string(), digest: digest.to_string() })
    }

    async fn push_to(&self, session: &Session, built: &Built, tag: &str) -> Result<Digest> {
        let mut layers = Vec::new();
        for layer in built.disk.layers.clone() {
            let store = self.0.layers.clone();
            let (mut file, digest, size) = blocking(move || store.export(&layer)).await?;
            file.rewind()?;
            let digest = Digest(digest.0);
            session.push_blob(digest, size, tokio::fs::File::from_std(file).into()).await?;
            let notes = [
                ("blob-digest", digest.to_string()),
                ("blob-size", size.to_string()),
                ("version", "0.1.0".into()),
            ];
            let mut descriptor = descriptor("layer.v1.tar", digest, size);
            descriptor["annotations"] = json!(BTreeMap::from(
                notes.map(|(key, value)| (format!("{OVERLAYBD}{key}"), value))
            ));
            layers.push(descriptor);
        }
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": defaults(&built.config),
            "rootfs": {"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|layer| &layer["digest"]))},
        })
        .to_string();
        let (digest, size) = (Digest::of(config.as_bytes()), config.len() as u64);
        session.push_blob(digest, size, config.into()).await?;

        let config = descriptor("config.v1+json", digest, size);
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": layers}).to_string();
        session.push_manifest(tag, MANIFEST_TYPE, &manifest).await?;
        Ok(Digest::of(manifest.as_bytes()))
    }
}

fn descriptor(kind: &str, digest: Digest, size: u64) -> Value {
    json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest.to_string(), "size": size})
}

fn defaults(config: &ImageConfig) -> Value {
    fn set<'a>(names: impl IntoIterator<Item = &'a String>) -> Value {
        names.into_iter().map(|name| (name.clone(), json!({}))).collect()
    }
    json!({
        "Env": Vec::from_iter(config.env.iter().map(|(name, value)| format!("{name}={value}"))),
        "User": config.user,
        "WorkingDir": config.workdir,
        "Entrypoint": config.entrypoint,
        "Cmd": config.cmd,
        "Shell": config.shell,
        "ExposedPorts": set(&config.ports),
        "Volumes": set(&config.volumes),
        "Labels": config.labels,
    })
}
