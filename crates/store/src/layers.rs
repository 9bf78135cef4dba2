//! The layer folder, and the handles that keep its files alive.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;
use std::{fmt, thread};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::compact::{Compactor, Merged};
use crate::ledger::Ledger;
use crate::parallel::try_map;
use crate::pointer::{Pointer, Published};
use crate::remote::waiting_trace;
use crate::repository::seconds;
use crate::{Error, Images, LayerId, Result, Stack, StackRecord};

const SYNC_THREADS: usize = 4;

/// A node's folder of sealed layers.
#[derive(Clone)]
pub struct Layers {
    folder: Arc<Folder>,
    unused: mpsc::Sender<LayerId>,
    pub(crate) images: Arc<Images>,
    pub(crate) compactor: Arc<Compactor>,
    pub(crate) ledger: Arc<Ledger>,
}

struct Folder {
    dir: PathBuf,
    /// Files are only unlinked under this lock, so a handle never names a deleted one.
    handles: Mutex<HashMap<LayerId, Weak<Handle>>>,
    deleting: AtomicBool,
}

/// A counted handle on a layer. Dropping the last one deletes the file, on another thread.
#[derive(Clone)]
pub struct Layer(pub(crate) Arc<Handle>);

pub(crate) struct Handle {
    id: LayerId,
    unused: mpsc::Sender<LayerId>,
    ledger: Arc<Ledger>,
    pub bytes: AtomicU64,
    synced: AtomicBool,
    /// Neither its file nor a pointer could be read when it was last looked for.
    missing: AtomicBool,
    /// It lives in a registry, and is known to have a copy.
    pub copied: AtomicBool,
    pub shared: AtomicBool,
    /// It holds memory, and not a disk.
    pub is_memory: AtomicBool,
    /// How many guests have it in the RAM image that they run on.
    pub mappers: AtomicU64,
    pub resident: AtomicBool,
    /// When its file was written, published or offered to peers, in seconds since 1970.
    /// For a published layer, 0 says that it has no file.
    pub file_used: AtomicU64,
    pub published: Mutex<Option<Published>>,
    /// Held while it is compressed and uploaded. It says when an upload last got no answer.
    pub uploading: Mutex<Option<Instant>>,
    /// Finished merges of runs of layers that end with this one.
    pub merges: Mutex<Vec<Merged>>,
}

impl Layers {
    /// Opens the folder, and makes it if need be. Nothing is deleted until [`Layers::sweep`].
    pub fn open(dir: &Path) -> Result<Self> {
        let mut builder = fs::DirBuilder::new();
        builder.recursive(true).mode(0o700).create(dir).map_err(Error::file("create", dir))?;
        let folder = Arc::new(Folder {
            dir: dir.to_owned(),
            handles: Mutex::default(),
            deleting: AtomicBool::new(false),
        });
        let (unused, queue) = mpsc::channel();
        let deleter = folder.clone();
        let delete = move || {
            for error in queue.into_iter().filter_map(|id| deleter.delete_if_unused(id).err()) {
                tracing::warn!("{error}");
            }
        };
        let thread = thread::Builder::new().name("layer-deleter".into());
        thread.spawn(delete).map_err(Error::file("start a thread for", dir))?;
        let (images, compactor, ledger) =
            (Arc::new(Images::new(dir)), Arc::default(), Arc::default());
        Ok(Self { folder, unused, images, compactor, ledger })
    }

    /// The folder.
    pub fn dir(&self) -> &Path {
        &self.folder.dir
    }

    /// Takes a handle on a layer whose file is in the folder.
    pub fn get(&self, id: LayerId) -> Result<Layer> {
        let mut handles = self.folder.handles.lock();
        let known = handles.get(&id).and_then(Weak::upgrade).map(Layer);
        if let Some(layer) = known.as_ref().filter(|layer| !layer.0.missing.load(Relaxed)) {
            return Ok(layer.clone());
        }
        let pointer = Pointer::read(self.dir(), id);
        let file = fs::metadata(id.path_in(self.dir()));
        let written = file.as_ref().ok().and_then(|file| file.modified().ok());
        let bytes = match (file, &pointer) {
            (Ok(file), _) => file.len(),
            (Err(_), Ok(Some(pointer))) => pointer.bytes,
            (Err(error), _) => return pointer.and(Err(Error::layer(id)(error))),
        };
        let layer = known.unwrap_or_else(|| self.register(&mut handles, id, bytes));
        layer.0.bytes.store(bytes, Relaxed);
        layer.0.missing.store(false, Relaxed);
        layer.0.file_used.store(written.map_or(0, |time| seconds(time).max(1)), Relaxed);
        // With the file here, a pointer that cannot be read only means publishing it again.
        if let Ok(Some(pointer)) = pointer {
            *layer.0.published.lock() = Some(self.as_published(&layer, pointer));
        }
        Ok(layer)
    }

    /// A handle on a layer that may have neither a file nor a pointer yet.
    pub(crate) fn get_or_reserve(&self, id: LayerId, bytes: u64) -> Layer {
        self.get(id).unwrap_or_else(|_| {
            let mut handles = self.folder.handles.lock();
            let raced = handles.get(&id).and_then(Weak::upgrade).map(Layer);
            raced.unwrap_or_else(|| self.register(&mut handles, id, bytes))
        })
    }

    /// All layers that have a handle.
    pub(crate) fn live(&self) -> Vec<Layer> {
        self.folder.handles.lock().values().filter_map(Weak::upgrade).map(Layer).collect()
    }

    /// Reads the layers, in this process.
    pub fn images(&self) -> &Images {
        &self.images
    }

    /// Takes handles on all layers of a record.
    pub fn load(&self, record: &StackRecord) -> Result<Stack> {
        let layers = record.layers.iter().map(|&id| self.get(id)).collect::<Result<_>>()?;
        Ok(Stack { layers, size: record.size })
    }

    /// The same, even if some are missing. The others are then kept, and so is a missing one if it
    /// comes back. Until then, [`Layers::check_present`] and every use of the stack fail.
    pub fn hold(&self, record: &StackRecord) -> Stack {
        let hold = |&id: &LayerId| {
            self.get(id).unwrap_or_else(|_| {
                let layer = self.get_or_reserve(id, 0);
                layer.0.missing.store(true, Relaxed);
                layer
            })
        };
        Stack { layers: record.layers.iter().map(hold).collect(), size: record.size }
    }

    /// Looks again for the layers that [`Layers::hold`] did not find, and names one that is still missing.
    pub fn check_present(&self, stack: &Stack) -> Result<()> {
        let mut missing = stack.layers.iter().filter(|layer| layer.0.missing.load(Relaxed));
        missing.try_for_each(|layer| self.get(layer.id()).map(drop))
    }

    /// A handle on a layer whose file is about to be made.
    pub(crate) fn reserve(&self) -> Layer {
        self.register(&mut self.folder.handles.lock(), LayerId(Uuid::new_v4()), 0)
    }

    fn register(
        &self,
        handles: &mut HashMap<LayerId, Weak<Handle>>,
        id: LayerId,
        bytes: u64,
    ) -> Layer {
        let handle = Arc::new(Handle {
            id,
            unused: self.unused.clone(),
            ledger: self.ledger.clone(),
            bytes: bytes.into(),
            synced: false.into(),
            missing: false.into(),
            copied: false.into(),
            shared: false.into(),
            is_memory: false.into(),
            mappers: 0.into(),
            resident: false.into(),
            file_used: 0.into(),
            published: Mutex::default(),
            uploading: Mutex::default(),
            merges: Mutex::default(),
        });
        handles.insert(id, Arc::downgrade(&handle));
        Layer(handle)
    }

    /// Deletes the layers that have no handle, and from now on each one as its last handle goes.
    /// Call it once, when everything that names a layer has been loaded.
    pub fn sweep(&self) -> Result<()> {
        self.folder.deleting.store(true, Relaxed);
        for entry in fs::read_dir(self.dir()).map_err(Error::file("list", self.dir()))? {
            let name = entry.map_err(Error::file("list", self.dir()))?.file_name();
            if let Some(id) = name.to_str().and_then(|name| name.split('.').next()?.parse().ok()) {
                self.folder.delete_if_unused(id)?;
            }
        }
        Ok(())
    }

    /// Turns deletion off, so that the handles dropped by a shutdown delete nothing.
    pub fn close(&self) {
        self.folder.deleting.store(false, Relaxed);
    }

    /// Makes a stack's layers survive a loss of power. Layers that already do cost nothing.
    pub fn sync(&self, stack: &Stack) -> Result<()> {
        let due: Vec<_> =
            stack.layers.iter().filter(|layer| !layer.0.synced.load(Relaxed)).collect();
        if !due.is_empty() {
            // Together, so that the disk works on all of them at once.
            try_map(&due, SYNC_THREADS, |layer| match fsync(&layer.id().path_in(self.dir())) {
                // Its pointer was synced when it was written.
                Err(Error::File { cause, .. })
                    if cause.kind() == ErrorKind::NotFound && layer.pointer().is_some() =>
                {
                    Ok(())
                }
                synced => synced,
            })?;
            fsync(self.dir())?;
            due.iter().for_each(|layer| layer.0.synced.store(true, Relaxed));
        }
        Ok(())
    }
}

impl Folder {
    fn delete_if_unused(&self, id: LayerId) -> Result<()> {
        let path = id.path_in(&self.dir);
        // With the file open, the slow part of deleting it happens after the lock is released.
        let _open = File::open(&path);
        let mut handles = self.handles.lock();
        if handles.get(&id).is_some_and(|handle| handle.strong_count() > 0) {
            return Ok(());
        }
        handles.remove(&id);
        if !self.deleting.load(Relaxed) {
            return Ok(());
        }
        remove_file(&path)?;
        remove_file(&crate::registry_copy::draft_path(&self.dir, id))?;
        Pointer::remove(&self.dir, id)?;
        remove_file(&waiting_trace(&self.dir, id))
    }
}

pub(crate) fn fsync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::file("sync", path))
}

/// Deletes a file that may be gone already.
pub(crate) fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.map_err(Error::file("delete", path)),
    }
}

impl Layer {
    /// Its name.
    pub fn id(&self) -> LayerId {
        self.0.id
    }

    /// The size of its file, or of the file that it was published from.
    pub fn stored_bytes(&self) -> u64 {
        self.0.bytes.load(Relaxed)
    }

    /// Where it is published, if it is.
    pub(crate) fn pointer(&self) -> Option<Pointer> {
        self.0.published.lock().as_ref().map(|published| published.pointer.clone())
    }

    pub(crate) fn mark_resident(&self) {
        if !self.0.resident.swap(true, Relaxed) {
            self.0.ledger.add_resident(self);
            self.0.ledger.remove_copy(&self.0);
        }
    }

    pub(crate) fn mark_shared(&self) {
        self.0.shared.store(true, Relaxed);
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layer({})", self.id())
    }
}

impl fmt::Debug for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layers({})", self.dir().display())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.ledger.remove_copy(self);
        // The deleter runs for as long as any sender lives.
        let _ = self.unused.send(self.id);
    }
}
