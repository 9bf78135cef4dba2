//! A guest's disk: a volume, the path that shows it, and the layers that it is sealed into.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ortet_overlaybd::{Image, Progress, Upper, Volume};
use ortet_store::{Images, LayerId, StackRecord, Trace};

use crate::content::Content;
use crate::drive::Drive;
use crate::files::{Files, MountedFile};
use crate::notes::{DiskState, Note, Notes};
use crate::prefetch::Prefetcher;
use crate::room::SpaceGate;
use crate::troubles::TroubleFeed;
use crate::ublk::{self, Device, Driver};
use crate::{Error, Frontend, Result};

/// The front end that disks get on this host, which is never `Auto`, and why.
pub fn probe_frontend(wanted: Frontend) -> (Frontend, String) {
    match wanted {
        Frontend::Fuse => (Frontend::Fuse, "the config asks for it".into()),
        Frontend::Auto | Frontend::Ublk => match ublk::check() {
            Ok(()) => (Frontend::Ublk, "the kernel offers it".into()),
            Err(why) => (Frontend::Fuse, why),
        },
    }
}

/// Opens disks.
pub(crate) struct Disks {
    images: Arc<Images>,
    prefetcher: Arc<Prefetcher>,
    files: Arc<Files>,
    ublk: Driver,
    use_ublk: AtomicBool,
    troubles: Arc<TroubleFeed>,
    room: Arc<SpaceGate>,
    uppers: PathBuf,
}

/// Dropping it takes the path away, and deletes what was not sealed.
pub(crate) struct Disk {
    drive: Arc<Drive>,
    state: DiskState,
    note: Note,
    images: Arc<Images>,
    /// Dropped after the note, which must never name a device whose number is free again.
    export: Export,
}

enum Export {
    File(MountedFile),
    Device(Device),
}

impl Disks {
    pub fn new(
        images: Arc<Images>,
        prefetcher: Arc<Prefetcher>,
        files: Arc<Files>,
        ublk: Driver,
        troubles: Arc<TroubleFeed>,
        room: Arc<SpaceGate>,
        uppers: PathBuf,
    ) -> Self {
        Self { images, prefetcher, files, ublk, use_ublk: false.into(), troubles, room, uppers }
    }

    fn drive(&self, volume: Volume, trace: Option<Arc<Trace>>, holder: &str) -> Arc<Drive> {
        Arc::new(Drive::new(volume, trace, holder, self.troubles.clone(), self.room.clone()))
    }

    /// Applies to the disks that are opened from now on.
    pub fn set_frontend(&self, wanted: Frontend) {
        self.use_ublk.store(probe_frontend(wanted).0 == Frontend::Ublk, Relaxed);
    }

    /// Opens layers. Unless `on_demand`, it starts to fetch what a guest on them will read first.
    pub fn open_layers(&self, stack: &StackRecord, on_demand: bool) -> Result<Arc<Image>> {
        if !on_demand {
            self.prefetcher.prefetch(&stack.layers);
        }
        Ok(self.images.open(&stack.layers)?)
    }

    pub fn open(
        &self,
        holder: &str,
        slot: u32,
        stack: StackRecord,
        read_only: bool,
        notes: &Notes,
    ) -> Result<Disk> {
        let (number, base) = (self.files.new_number(), self.images.open(&stack.layers)?);
        let volume = Volume::new(base, stack.size, self.uppers.join(number.to_string()));
        let trace = self.prefetcher.record(&stack.layers);
        let drive = self.drive(volume, trace, holder);
        // Every sandbox has a read-only disk that it hardly reads, and a file is quicker to make.
        let device = (!read_only && self.use_ublk.load(Relaxed)).then(|| {
            let made = self.ublk.create(drive.clone());
            made.inspect_err(|error| tracing::warn!("FUSE serves a disk: ublk failed: {error}"))
                .ok()
        });
        let device = device.flatten();
        let state = DiskState {
            holder: holder.into(),
            slot,
            number,
            device: device.as_ref().map(Device::id),
            read_only,
            stack,
            unreported: Vec::new(),
            cut: 0,
            absorbed: 0,
        };
        let disk = self.assemble(state, drive, device, notes);
        disk.note.write(&disk.state)?;
        Ok(disk)
    }

    /// Serves a disk again, by the path that the last worker gave it.
    pub fn reopen(&self, state: DiskState, notes: &Notes) -> Result<Disk> {
        let DiskState { number, ref stack, cut, absorbed, .. } = state;
        let (base, stem) = (self.images.open(&stack.layers)?, self.uppers.join(number.to_string()));
        let volume = Volume::reopen(base, stack.size, stem.clone(), Progress { cut, absorbed });
        let volume = volume.map_err(io::Error::other).map_err(Error::file("reopen", &stem))?;
        let drive = self.drive(volume, None, &state.holder);
        let device = state.device.map(|id| self.ublk.recover(id, drive.clone())).transpose();
        let device = device.inspect_err(|_| drive.volume.discard());
        let device = device.map_err(Error::file("recover the device of", &stem))?;
        Ok(self.assemble(state, drive, device, notes))
    }

    pub fn ublk(&self) -> &Driver {
        &self.ublk
    }

    /// Deletes the devices that earlier workers left behind, other than these.
    pub fn delete_devices_except(&self, kept: &[u32]) {
        self.ublk.delete_all_except(kept);
    }

    fn assemble(
        &self,
        state: DiskState,
        drive: Arc<Drive>,
        device: Option<Device>,
        notes: &Notes,
    ) -> Disk {
        let content = Content::Disk { drive: drive.clone(), read_only: state.read_only };
        let export = match device {
            Some(device) => Export::Device(device),
            None => Export::File(self.files.add_file(state.number, content)),
        };
        let note = notes.of_disk(state.number);
        Disk { drive, state, note, images: self.images.clone(), export }
    }
}

impl Disk {
    pub fn path(&self) -> &Path {
        match &self.export {
            Export::File(file) => file.path(),
            Export::Device(device) => device.path(),
        }
    }

    pub fn state(&self) -> &DiskState {
        &self.state
    }

    pub fn is_waiting(&self) -> bool {
        self.drive.is_waiting()
    }

    pub fn unsealed_bytes(&self) -> u64 {
        self.drive.volume.unsealed_bytes()
    }

    /// Makes the newly sealed layers the server's to keep or delete, and gives their ids.
    pub fn hand_over(&mut self) -> Result<Vec<LayerId>> {
        let layers = self.state.unreported.clone();
        if !layers.is_empty() {
            self.change(|state| state.unreported.clear())?;
        }
        Ok(layers)
    }

    /// Undoes [`Self::hand_over`], for layers that the server has not heard of after all.
    pub fn take_back(&mut self, layers: Vec<LayerId>) {
        self.state.unreported = layers;
        if let Err(error) = self.note.write(&self.state) {
            tracing::warn!("a layer may leak if this worker dies: {error}");
        }
    }

    pub fn cut(&mut self) -> Result<()> {
        if let Export::Device(device) = &self.export {
            device.write_back().map_err(Error::file("write back", device.path()))?;
        }
        self.drive.volume.cut();
        let cut = self.drive.volume.progress().cut;
        if cut == self.state.cut { Ok(()) } else { self.change(|state| state.cut = cut) }
    }

    /// Seals each upper that was cut. One that fails stays as it was, and still serves reads.
    pub fn seal(&mut self) -> Result<()> {
        while let Some(upper) = self.drive.volume.oldest_cut() {
            let id = LayerId(upper.uuid());
            let path = id.path_in(self.images.dir());
            let layers = [&self.state.stack.layers[..], &[id]].concat();
            let sealed = seal_to(&upper, &path).and_then(|()| {
                let image = self.images.open(&layers)?;
                self.change(|state| {
                    state.stack.layers = layers;
                    state.unreported.push(id);
                    state.absorbed += 1;
                })?;
                Ok(image)
            });
            self.drive.volume.absorb(sealed.inspect_err(|_| drop(fs::remove_file(&path)))?);
        }
        Ok(())
    }

    pub fn restack(&mut self, stack: StackRecord) -> Result<()> {
        let size = self.state.stack.size;
        if stack.size != size {
            let why = format!("a disk of {size} bytes cannot become {}", stack.size);
            return Err(Error::BadRequest(why));
        }
        if !self.state.unreported.is_empty() {
            return Err(Error::BadRequest("the disk has newer layers; seal it again first".into()));
        }
        let image = self.images.open(&stack.layers)?;
        self.change(|state| state.stack = stack)?;
        self.drive.volume.rebase(image);
        Ok(())
    }

    fn change(&mut self, change: impl FnOnce(&mut DiskState)) -> Result<()> {
        let mut state = self.state.clone();
        change(&mut state);
        self.note.write(&state)?;
        self.state = state;
        Ok(())
    }
}

fn seal_to(upper: &Upper, path: &Path) -> Result<()> {
    upper.seal().map_err(|cause| ortet_store::Error::Layer { id: LayerId(upper.uuid()), cause })?;
    // An earlier worker may have come this far.
    let _ = fs::remove_file(path);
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
        self.drive.stop_waiting();
        if let Export::Device(device) = &self.export {
            device.close();
        }
        self.drive.volume.discard();
        for id in &self.state.unreported {
            // The server's next sweep gets any that is left.
            let _ = fs::remove_file(id.path_in(self.images.dir()));
        }
    }
}
