//! A guest's disk: a volume, the path that shows it, and the layers that it is sealed into.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ortet_overlaybd::{Upper, Volume};
use ortet_store::{Images, LayerId, StackRecord, Trace};

use crate::files::{Content, Files, Shown};
use crate::prefetch::Prefetcher;
use crate::ublk::{Device, Driver};
use crate::{Error, Frontend, Result, probe_frontend};

/// Opens disks.
pub(crate) struct Disks {
    images: Arc<Images>,
    prefetcher: Arc<Prefetcher>,
    files: Arc<Files>,
    ublk: Driver,
    use_ublk: AtomicBool,
    uppers: PathBuf,
}

/// Dropping it takes the path away, and deletes what was not sealed.
pub(crate) struct Disk {
    volume: Arc<Volume>,
    stack: StackRecord,
    images: Arc<Images>,
    /// Layers that the server has not heard of, and so would not delete.
    unreported: Vec<LayerId>,
    export: Export,
}

/// What a front end serves.
pub(crate) struct Drive {
    pub volume: Arc<Volume>,
    /// Whether a read may have to wait for a network.
    pub is_remote: bool,
    trace: Option<Arc<Trace>>,
}

impl Drive {
    pub fn read(&self, offset: u64, buf: &mut [u8]) -> ortet_overlaybd::Result<()> {
        self.trace.as_ref().inspect(|trace| trace.note(offset, buf.len() as u64));
        self.volume.read(offset, buf)
    }
}

enum Export {
    File(Shown),
    Device(Device),
}

impl Disks {
    pub fn new(
        images: Arc<Images>,
        prefetcher: Arc<Prefetcher>,
        files: Arc<Files>,
        ublk: Driver,
        uppers: PathBuf,
    ) -> Self {
        Self { images, prefetcher, files, ublk, use_ublk: false.into(), uppers }
    }

    /// Applies to the disks that are opened from now on.
    pub fn set_frontend(&self, wanted: Frontend) {
        self.use_ublk.store(probe_frontend(wanted).0 == Frontend::Ublk, Relaxed);
    }

    pub fn open(&self, stack: StackRecord, read_only: bool) -> Result<Disk> {
        self.prefetcher.prefetch(&stack.layers);
        let base = self.images.open(&stack.layers)?;
        let (is_remote, trace) = (base.is_remote(), self.prefetcher.record(&stack.layers));
        let volume = Arc::new(Volume::new(base, stack.size, self.uppers.clone(), None));
        let export =
            self.export(Arc::new(Drive { volume: volume.clone(), is_remote, trace }), read_only);
        Ok(Disk { volume, stack, images: self.images.clone(), unreported: Vec::new(), export })
    }

    fn export(&self, drive: Arc<Drive>, read_only: bool) -> Export {
        // Every sandbox has a read-only disk that it hardly reads, and a file is quicker to make.
        if !read_only && self.use_ublk.load(Relaxed) {
            match self.ublk.create(drive.clone()) {
                Ok(device) => return Export::Device(device),
                Err(error) => tracing::warn!("FUSE serves a disk, since ublk failed: {error}"),
            }
        }
        Export::File(self.files.show(Content::Disk { drive, read_only }))
    }
}

impl Disk {
    pub fn path(&self) -> &Path {
        match &self.export {
            Export::File(file) => file.path(),
            Export::Device(device) => device.path(),
        }
    }

    /// The sealed layers, which from now on are the server's to keep or delete.
    pub fn report(&mut self) -> StackRecord {
        self.unreported.clear();
        self.stack.clone()
    }

    pub fn cut(&self) -> Result<()> {
        if let Export::Device(device) = &self.export {
            device.write_back().map_err(Error::file("write back", device.path()))?;
        }
        self.volume.cut();
        Ok(())
    }

    /// Seals each upper that was cut. One that fails stays as it was, and still serves reads.
    pub fn seal(&mut self) -> Result<()> {
        while let Some(upper) = self.volume.oldest_cut() {
            let id = LayerId(upper.uuid());
            let path = id.path_in(self.images.dir());
            let layers = [&self.stack.layers[..], &[id]].concat();
            let image = seal_to(&upper, &path).and_then(|()| Ok(self.images.open(&layers)?));
            self.volume.absorb(image.inspect_err(|_| drop(fs::remove_file(&path)))?);
            self.stack.layers = layers;
            self.unreported.push(id);
        }
        Ok(())
    }

    pub fn restack(&mut self, stack: StackRecord) -> Result<()> {
        if stack.size != self.stack.size {
            let why = format!("a disk of {} bytes cannot become {}", self.stack.size, stack.size);
            return Err(Error::BadRequest(why));
        }
        if !self.unreported.is_empty() {
            return Err(Error::BadRequest("the disk has newer layers; seal it again first".into()));
        }
        self.volume.rebase(self.images.open(&stack.layers)?);
        self.stack = stack;
        Ok(())
    }
}

fn seal_to(upper: &Upper, path: &Path) -> Result<()> {
    upper.seal().map_err(|cause| ortet_store::Error::Layer { id: LayerId(upper.uuid()), cause })?;
    match fs::hard_link(upper.path(), path) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            fs::copy(upper.path(), path).map(drop)
        }
        linked => linked,
    }
    .map_err(Error::file("create", path))
}

impl Drop for Disk {
    fn drop(&mut self) {
        if let Export::Device(device) = &mut self.export {
            device.close();
        }
        self.volume.discard();
        for id in &self.unreported {
            // The server's next sweep gets any that is left.
            let _ = fs::remove_file(id.path_in(self.images.dir()));
        }
    }
}
