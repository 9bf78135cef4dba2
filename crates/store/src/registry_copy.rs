//! Copies of layers that live in an image registry, whose owner can delete them at any time.
//!
//! A copy is the registry's blob, byte for byte, and the layer keeps its pointer. So no record
//! changes, and an image that is open goes on reading at the same offsets.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::bucket::retry;
use crate::layers::{fsync, remove_file};
use crate::pointer::Pointer;
use crate::{Error, Hashing, Layer, LayerId, Layers, Repository, Result};

const STEP: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(90);

/// Where a copy is written until it is verified.
pub(crate) fn draft_path(dir: &Path, id: LayerId) -> PathBuf {
    id.path_in(dir).with_added_extension("copy")
}

impl Layer {
    /// Whether it is read from a registry, and is not known to have a copy.
    pub fn is_only_in_a_registry(&self) -> bool {
        !self.0.copied.load(Relaxed) && self.pointer().is_some_and(|it| it.registry.is_some())
    }
}

impl Layers {
    /// Whether any layer [is only in a registry](Layer::is_only_in_a_registry).
    pub fn uses_a_registry(&self) -> bool {
        self.live().iter().any(Layer::is_only_in_a_registry)
    }

    /// Downloads a registry's layer and checks its digest. The copy is kept on this node, and in
    /// the repository if there is one.
    pub fn copy_from_registry(&self, layer: &Layer, repository: Option<&Repository>) -> Result<()> {
        let Some(pointer) = layer.pointer() else { return Ok(()) };
        let path = layer.id().path_in(self.dir());
        let file = || {
            if !path.exists() {
                let draft = draft_path(self.dir(), layer.id());
                let moved =
                    self.download(&pointer, &draft).and_then(|()| fs::rename(&draft, &path));
                remove_file(&draft)?;
                moved.map_err(Error::file("copy a registry's layer to", &path))?;
                fsync(self.dir())?;
            }
            File::open(&path).map_err(Error::file("open", &path))
        };
        match repository {
            Some(repository) => repository.keep_copy(&pointer, file)?,
            None => drop(file()?),
        }
        self.count_copy(layer);
        layer.0.copied.store(true, Relaxed);
        Ok(())
    }

    fn download(&self, pointer: &Pointer, to: &Path) -> io::Result<()> {
        let file = File::create(to)?;
        let mut out = Hashing::new(&file);
        for start in (0..pointer.size).step_by(STEP) {
            let range = start..pointer.size.min(start + STEP as u64);
            out.write_all(&retry(PATIENCE, || self.images.remote.fetch(pointer, range.clone()))?)?;
        }
        let (found, wanted) = (out.finish().0, pointer.digest);
        if found != wanted {
            let why = format!("the registry's blob {wanted} has the digest {found}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        file.sync_data()
    }
}
