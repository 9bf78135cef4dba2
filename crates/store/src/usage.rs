//! How much the node stores, and whether it is sound.

use std::path::Path;
use std::{fs, io};

use crate::{Error, Layer, Layers};

/// One line of an account of space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Space {
    /// What takes it.
    pub what: &'static str,
    /// How many files or objects.
    pub files: u64,
    /// Their size together.
    pub bytes: u64,
}

impl Space {
    /// The files of these sizes.
    pub fn of(what: &'static str, sizes: impl Iterator<Item = u64>) -> Self {
        let (files, bytes) = sizes.fold((0, 0), |(files, bytes), size| (files + 1, bytes + size));
        Self { what, files, bytes }
    }

    /// All files under a folder, which need not exist.
    pub fn of_folder(what: &'static str, dir: &Path) -> Self {
        let (mut folders, mut sizes) = (vec![dir.to_owned()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                match entry.metadata() {
                    Ok(found) if found.is_dir() => folders.push(entry.path()),
                    found => sizes.extend(found.map(|file| file.len())),
                }
            }
        }
        Self::of(what, sizes.into_iter())
    }
}

/// The outcome of a check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checked {
    /// How many records were read.
    pub records: u64,
    /// How many layers were read.
    pub layers: u64,
    /// What is wrong, one line each.
    pub problems: Vec<String>,
}

impl Layers {
    /// Where the layer folder's space goes.
    pub fn space(&self) -> Vec<Space> {
        let mut files = self.live();
        files.retain(|layer| self.images.has_file(layer.id()));
        let sizes = |published| {
            files
                .iter()
                .filter(move |layer| layer.pointer().is_some() == published)
                .map(Layer::stored_bytes)
        };
        vec![
            Space::of("layers that are only here", sizes(false)),
            Space::of("copies of published layers", sizes(true)),
        ]
    }

    /// Reads every finished layer that has a file here, and so verifies its checksums.
    pub fn check(&self) -> Checked {
        let mut checked = Checked::default();
        for layer in self.live() {
            let id = layer.id();
            checked.problems.extend(self.get(id).err().map(|error| error.to_string()));
            if layer.stored_bytes() == 0 {
                continue;
            }
            if !self.images.has_file(id) && layer.pointer().is_some() {
                continue;
            }
            let read = self
                .images
                .open(&[id])
                .and_then(|image| image.merge(io::sink(), id.0).map_err(Error::layer(id)));
            checked.problems.extend(read.err().map(|error| error.to_string()));
            checked.layers += 1;
        }
        checked
    }
}
