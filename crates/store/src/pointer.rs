//! Where a layer is, apart from this node.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use ortet_overlaybd::MAX_SIZE;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::layers::{fsync, remove_file};
use crate::{Error, Layer, LayerId, Layers, Result};

/// The version of every JSON format of this crate.
pub(crate) const FORMAT: u32 = 1;

/// A SHA-256 or another hash of that size, written as 64 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of these bytes.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Its first 8 bytes, by which nodes tell each other what they hold.
    pub fn prefix(&self) -> u64 {
        self.0[..8].iter().fold(0, |prefix, &byte| prefix << 8 | u64::from(byte))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Digest {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// Names the blob that holds a layer. It is kept as `<layer id>.remote`, and in records.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pointer {
    pub version: u32,
    pub digest: Digest,
    /// The blob's size.
    pub size: u64,
    /// The size of the file that it was made from.
    pub bytes: u64,
    /// What a [`Registry`](crate::Registry) needs to find it. Without this, it is in the repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registry: Option<String>,
    /// The root of its hash tree. Without this, it is never read from peers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree_v1: Option<Digest>,
}

/// How far a layer has come on its way to the repository.
#[derive(Default)]
pub(crate) enum Publication {
    #[default]
    Local,
    /// The blob is to be kept, but is not yet known to exist.
    Intended(Digest),
    Published(Pointer),
}

impl Pointer {
    /// What its blob is called in the cache and in the repository. A registry can claim any digest,
    /// and must neither see nor replace another's blob.
    pub fn name(&self) -> Digest {
        let claimed = |place| Digest::of(format!("{} {place}", self.digest));
        self.registry.as_ref().map_or(self.digest, claimed)
    }

    pub fn path(dir: &Path, id: LayerId) -> PathBuf {
        id.path_in(dir).with_added_extension("remote")
    }

    fn draft_path(dir: &Path, id: LayerId) -> PathBuf {
        Self::path(dir, id).with_added_extension("new")
    }

    pub fn read(dir: &Path, id: LayerId) -> Result<Option<Self>> {
        let path = Self::path(dir, id);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => {
                read.and_then(|json| decode(&json)).map(Some).map_err(Error::file("read", &path))
            }
        }
    }

    pub fn remove(dir: &Path, id: LayerId) -> Result<()> {
        remove_file(&Self::draft_path(dir, id)).and_then(|()| remove_file(&Self::path(dir, id)))
    }
}

/// Reads JSON that has a `version`, which is checked first.
pub(crate) fn decode<T: serde::de::DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let invalid = |why: String| io::Error::new(ErrorKind::InvalidData, why);
    let damaged = |error: serde_json::Error| invalid(format!("it is damaged: {error}"));
    match serde_json::from_slice::<Versioned>(json).map_err(damaged)?.version {
        FORMAT => serde_json::from_slice(json).map_err(damaged),
        other => {
            Err(invalid(format!("it has format version {other}, and this ortet reads {FORMAT}")))
        }
    }
}

impl Layers {
    /// Makes a layer of a blob in an image registry, which is then read on demand. `place` is
    /// given back to the [`Registry`](crate::Registry). A blob without checksums gives `None`:
    /// only its digest can vouch for it, so it has to be downloaded whole.
    pub fn link(&self, place: String, digest: Digest, size: u64) -> Result<Option<(Layer, u64)>> {
        let layer = self.reserve();
        if size > MAX_SIZE {
            let why = format!("a blob of {size} bytes is over the limit of {MAX_SIZE}");
            return Err(Error::layer(layer.id())(ortet_overlaybd::Error::Unsupported(why)));
        }
        let pointer = Pointer {
            version: FORMAT,
            digest,
            size,
            bytes: size,
            registry: Some(place),
            tree_v1: None,
        };
        let opened = self.images.remote.open(pointer.clone(), layer.id().path_in(self.dir()));
        let opened = opened.map_err(Error::layer(layer.id()))?;
        if !opened.has_checksums() {
            return Ok(None);
        }
        layer.0.bytes.store(size, std::sync::atomic::Ordering::Relaxed);
        self.set_pointer(&layer, pointer)?;
        Ok(Some((layer, opened.size())))
    }

    /// Copies an untrusted layer that holds up to `most_bytes` of data, and gives it checksums. Also
    /// gives its image's size.
    pub fn convert(&self, blob: File, most_bytes: u64) -> Result<(Layer, u64)> {
        let (draft, out) = self.draft()?;
        let id = draft.layer.id();
        let copy = || {
            let blob = Arc::new(ortet_overlaybd::FileSource::new(blob)?);
            let image =
                ortet_overlaybd::Image::new([Arc::new(ortet_overlaybd::Layer::open(blob)?)])?;
            let bytes: u64 = image.data_ranges().map(|range| range.end - range.start).sum();
            if bytes > most_bytes {
                let why = format!("it unpacks to {bytes} bytes, and only {most_bytes} are allowed");
                return Err(ortet_overlaybd::Error::Unsupported(why));
            }
            image.merge(out, id.0).map(|out| (out, image.size()))
        };
        let (out, size) = copy().map_err(Error::layer(id))?;
        Ok((draft.finish(out.get_ref())?, size))
    }

    /// Stores a pointer durably, since it may come to be all that the node has of the layer.
    pub(crate) fn set_pointer(&self, layer: &Layer, pointer: Pointer) -> Result<()> {
        let draft = Pointer::draft_path(self.dir(), layer.id());
        let path = Pointer::path(self.dir(), layer.id());
        let mut publication = layer.0.publication.lock();
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&pointer)?)?;
            file.sync_data()?;
            fs::rename(&draft, &path)
        };
        write().map_err(Error::file("write", &path))?;
        fsync(self.dir())?;
        *publication = Publication::Published(pointer);
        Ok(())
    }
}

/// Hashes and counts what passes through it.
pub struct Hashing<W> {
    out: W,
    hash: Sha256,
    len: u64,
}

impl<W> Hashing<W> {
    /// Passes all on to `out`.
    pub fn new(out: W) -> Self {
        Self { out, hash: Sha256::new(), len: 0 }
    }

    /// The digest and the number of the bytes that were written.
    pub fn finish(self) -> (Digest, u64) {
        (Digest(self.hash.finalize().into()), self.len)
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let taken = self.out.write(data)?;
        self.hash.update(&data[..taken]);
        self.len += taken as u64;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
