//! Images in archives: an OCI layout, or the output of `docker save`.

use std::io::Read;
use std::path::Path;

use async_trait::async_trait;
use serde::Deserialize;

use super::manifest::{Descriptor, Document, MAX_DOCUMENT_BYTES, Origin, parse, resolve};
use super::{Image, ManifestError, OciDigest, Reference, Stored};
use crate::archive::{Blob, Tarball};
use crate::error::ArchiveError;
use crate::error::Result;

const NAME: &str = "the uploaded image";

/// The annotations in which a layout's index names its images.
const NAME_KEYS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

/// An entry of `docker save`'s `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// The image called `tag` in `archive`, or its only one.
pub(crate) async fn read_archive(archive: &Tarball, tag: Option<&str>) -> Result<Image> {
    // Newer Dockers write both formats, and the layout's index may list platforms that are absent.
    if file(archive, "manifest.json").is_ok() {
        let saved: Vec<Saved> = parse("manifest.json", &small_file(archive, "manifest.json")?)?;
        let names = |entry: &Saved| entry.repo_tags.clone().unwrap_or_default();
        let entry = select(saved, tag, names, |_| false)?.swap_remove(0);
        let layers = entry.layers.iter().flatten();
        let stored =
            layers.map(|name| Ok(Stored::Local { blob: file(archive, name)?, digest: None }));
        let config = small_file(archive, &entry.config)?;
        return Image::new(NAME.into(), &config, stored.collect::<Result<_>>()?);
    }
    if file(archive, "index.json").is_err() {
        let both = "index.json (an OCI layout) or manifest.json (`docker save`)";
        return Err(ManifestError::Missing(both.into()).into());
    }
    let mut index: Document = parse("index.json", &small_file(archive, "index.json")?)?;
    let names = |entry: &Descriptor| {
        NAME_KEYS.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()).collect()
    };
    let entries = index.manifests.unwrap_or_default();
    index.manifests = Some(select(entries, tag, names, |entry| entry.platform.is_some())?);
    resolve(archive, NAME.into(), index).await
}

/// The entries of one image, of which there is at least one.
fn select<T>(
    mut entries: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
    has_platform: impl Fn(&T) -> bool,
) -> Result<Vec<T>, ManifestError> {
    let Some(first) = entries.first().map(&names) else {
        return Err(ManifestError::Missing("image".into()));
    };
    let known = entries.iter().flat_map(&names).take(20).collect::<Vec<_>>().join(", ");
    let Some(tag) = tag else {
        let one_image = entries.iter().all(|entry| has_platform(entry) && names(entry) == first);
        let clear = entries.len() == 1 || one_image;
        return if clear { Ok(entries) } else { Err(ManifestError::Ambiguous(known)) };
    };
    entries.retain(|entry| names(entry).iter().any(|name| is_called(name, tag)));
    if entries.is_empty() {
        return Err(ManifestError::NoSuchTag { tag: tag.into(), known });
    }
    Ok(entries)
}

fn is_called(name: &str, tag: &str) -> bool {
    let full = |text: &str| text.parse::<Reference>().ok().map(|reference| reference.to_string());
    name == tag
        || name.rsplit_once(':').is_some_and(|(_, end)| end == tag)
        || full(name).is_some_and(|name| Some(name) == full(tag))
}

/// `docker save` stores a repeated layer as a link.
fn file(archive: &Tarball, name: &str) -> Result<Blob, ManifestError> {
    let blob =
        archive.resolve(Path::new(name)).and_then(|path| archive.get(&path)?.blob().cloned());
    blob.ok_or_else(|| ManifestError::Missing(format!("file {name:.256}")))
}

fn small_file(archive: &Tarball, name: &str) -> Result<Vec<u8>> {
    let (mut blob, mut bytes) = (file(archive, name)?, Vec::new());
    if blob.len() > MAX_DOCUMENT_BYTES {
        return Err(ManifestError::TooLarge { most_bytes: MAX_DOCUMENT_BYTES }.into());
    }
    blob.read_to_end(&mut bytes).map_err(ArchiveError::Damaged)?;
    Ok(bytes)
}

fn blob_name(digest: OciDigest) -> String {
    format!("blobs/sha256/{}", digest.0)
}

#[async_trait]
impl Origin for Tarball {
    async fn document(&self, _kind: &str, digest: OciDigest) -> Result<Vec<u8>> {
        small_file(self, &blob_name(digest))
    }

    fn layer(&self, digest: OciDigest, _size: u64) -> Result<Stored> {
        Ok(Stored::Local { blob: file(self, &blob_name(digest))?, digest: Some(digest) })
    }
}
