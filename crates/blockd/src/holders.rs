//! The images that each holder has open. A holder is a name that the server chooses, usually for
//! one sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ortet_overlaybd::{Image, MAX_SIZE, SECTOR};
use ortet_store::StackRecord;
use parking_lot::Mutex;

use crate::disk::{Disk, Disks};
use crate::notes::{Note, Notes, OpenImages, RamState};
use crate::protocol::OpenedRam;
use crate::ram::{RamHandle, RamImages};
use crate::ublk::Driver;
use crate::{Error, Frontend, Holding, Result, Sharing};

/// Each holder has its own lock, which its requests take in turn. Guests' I/O takes none of them.
pub(crate) struct Holders {
    by_name: Mutex<BTreeMap<String, Arc<Mutex<Holder>>>>,
    ram: Arc<RamImages>,
    disks: Disks,
    notes: Notes,
}

#[derive(Default)]
struct Holder {
    ram: Option<(RamHandle, Note)>,
    disks: BTreeMap<u32, Disk>,
    /// The holder has been removed from the table, so a request that waited for its lock must look
    /// it up again.
    gone: bool,
}

impl Holders {
    pub fn new(ram: RamImages, disks: Disks, notes: Notes) -> Self {
        Self { by_name: Mutex::default(), ram: Arc::new(ram), disks, notes }
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.lock().is_empty()
    }

    pub fn set_frontend(&self, frontend: Frontend) {
        self.disks.set_frontend(frontend);
    }

    pub fn tidy(&self) {
        self.ram.tidy();
        self.ublk().tidy();
    }

    /// Works on a holder, which exists for as long as it has something open.
    fn with<T>(&self, name: &str, work: impl FnOnce(&mut Holder) -> T) -> T {
        loop {
            let entry = self.by_name.lock().entry(name.to_owned()).or_default().clone();
            let mut holder = entry.lock();
            if holder.gone {
                continue;
            }
            let outcome = work(&mut holder);
            if holder.is_empty() {
                holder.gone = true;
                self.by_name.lock().remove(name);
            }
            return outcome;
        }
    }

    fn with_known<T>(&self, name: &str, work: impl FnOnce(&mut Holder) -> Result<T>) -> Result<T> {
        self.with(name, |holder| match holder.is_empty() {
            true => Err(Error::BadRequest(format!("{name:?} has no open image"))),
            false => work(holder),
        })
    }

    /// Opens again what the last worker had open. A holder that has lost any image is released.
    pub fn recover(&self, open: OpenImages) {
        let (mut failed, mut devices) = (Vec::new(), Vec::new());
        let mut reopen = |name: String, reopen: &mut dyn FnMut(&mut Holder) -> Result<()>| {
            if let Err(error) = self.with(&name, reopen) {
                tracing::error!(holder = name, "cannot serve an image again: {error}");
                failed.push(name);
            }
        };
        for state in open.ram {
            reopen(state.holder.clone(), &mut |holder| {
                let image = self.ram.open(state.stack.clone(), state.sharing, &state.inodes)?;
                holder.ram = Some((image, self.notes.of_ram(&state.holder)));
                Ok(())
            });
        }
        for state in open.disks {
            reopen(state.holder.clone(), &mut |holder| {
                holder.disks.insert(state.slot, self.disks.reopen(state.clone(), &self.notes)?);
                devices.extend(state.device);
                Ok(())
            });
        }
        self.disks.delete_devices_except(&devices);
        for name in failed {
            self.release(&name);
            self.notes.forget(&name);
        }
    }

    /// Opens a stack's layers before the holder's lock is taken, so that a VM's images, which may
    /// each take several round trips, open at the same time.
    fn prepare(&self, stack: &StackRecord, on_demand: bool) -> Result<Arc<Image>> {
        check_size(stack)?;
        self.disks.open_layers(stack, on_demand)
    }

    /// Asking again for the same image gives the same path.
    pub fn open_ram(
        &self,
        name: &str,
        stack: StackRecord,
        sharing: Option<Sharing>,
    ) -> Result<OpenedRam> {
        let _open = self.prepare(&stack, false)?;
        self.with(name, |holder| match &holder.ram {
            Some((ram, _)) if *ram.stack() == stack => ram.opened(),
            Some(_) => Err(Error::BadRequest(format!("{name:?} already has a RAM image"))),
            None => {
                let ram = self.ram.open(stack.clone(), sharing, &[])?;
                let (opened, note) = (ram.opened()?, self.notes.of_ram(name));
                note.write(&RamState {
                    holder: name.into(),
                    inodes: ram.inodes(),
                    stack,
                    sharing,
                })?;
                holder.ram = Some((ram, note));
                Ok(opened)
            }
        })
    }

    /// Asking again for the same disk gives the same path.
    pub fn open_disk(
        &self,
        name: &str,
        slot: u32,
        stack: StackRecord,
        read_only: bool,
        on_demand: bool,
    ) -> Result<PathBuf> {
        let _open = self.prepare(&stack, on_demand)?;
        let same = |disk: &Disk| disk.state().stack == stack && disk.state().read_only == read_only;
        self.with(name, |holder| match holder.disks.get(&slot) {
            Some(disk) if same(disk) => Ok(disk.path().to_owned()),
            Some(_) => Err(Error::BadRequest(format!("{name:?} already has disk {slot}"))),
            None => {
                let disk = self.disks.open(name, slot, stack.clone(), read_only, &self.notes)?;
                Ok(holder.disks.entry(slot).or_insert(disk).path().to_owned())
            }
        })
    }

    pub fn likely_reads(&self, name: &str) -> Vec<(u64, u64)> {
        let likely =
            self.with(name, |holder| holder.ram.as_ref().map(|(ram, _)| ram.take_likely()));
        likely.map(|wait| wait()).unwrap_or_default()
    }

    /// See [`RamHandle::trim`].
    pub fn trim_ram(&self, name: &str) -> Vec<PathBuf> {
        let trim = self.with(name, |holder| holder.ram.as_ref().map(|(ram, _)| ram.trim()));
        trim.map(|trim| trim()).unwrap_or_default()
    }

    /// Whether a read of one of its images may be waiting for a network, or a write for room.
    pub fn is_waiting(&self, name: &str) -> bool {
        self.with(name, |holder| {
            holder.ram.as_ref().is_some_and(|(ram, _)| ram.is_waiting())
                || holder.disks.values().any(Disk::is_waiting)
        })
    }

    /// What each holder has written and not yet sealed.
    pub fn unsealed_bytes(&self) -> BTreeMap<String, u64> {
        let names: Vec<_> = self.by_name.lock().keys().cloned().collect();
        let sum = |holder: &mut Holder| holder.disks.values().map(Disk::unsealed_bytes).sum();
        names.into_iter().map(|name| (name.clone(), self.with(&name, sum))).collect()
    }

    pub fn ublk(&self) -> &Driver {
        self.disks.ublk()
    }

    /// Closes one disk, or without a slot the RAM image.
    pub fn close(&self, name: &str, slot: Option<u32>) {
        self.with(name, |holder| match slot {
            Some(slot) => drop(holder.disks.remove(&slot)),
            None => holder.ram = None,
        });
    }

    pub fn cut(&self, name: &str) -> Result<()> {
        self.with_known(name, |holder| holder.disks.values_mut().try_for_each(Disk::cut))
    }

    /// Seals the holder's disks, and hands their new layers over to the server. `deliver` sends
    /// the stacks, and tells whether the server may have got them. If not, the daemon keeps the
    /// layers, since the server would never delete them.
    pub fn seal(
        &self,
        name: &str,
        deliver: impl FnOnce(Vec<(u32, StackRecord)>) -> bool,
    ) -> Result<()> {
        self.with_known(name, |holder| {
            holder.disks.values_mut().try_for_each(Disk::seal)?;
            // The notes change before the reply is sent. Otherwise, if this worker died in between,
            // the next one would delete layers that a snapshot uses.
            let mut handed_over = Vec::new();
            let noted = holder
                .disks
                .values_mut()
                .try_for_each(|disk| disk.hand_over().map(|layers| handed_over.push(layers)));
            if noted.is_err() || !deliver(holder.stacks()) {
                for (disk, layers) in holder.disks.values_mut().zip(handed_over) {
                    disk.take_back(layers);
                }
            }
            noted
        })
    }

    pub fn restack(&self, name: &str, slot: u32, stack: StackRecord) -> Result<()> {
        self.with(name, |holder| match holder.disks.get_mut(&slot) {
            Some(disk) => disk.restack(stack),
            None => Err(Error::BadRequest(format!("{name:?} has no disk {slot}"))),
        })
    }

    pub fn release(&self, name: &str) {
        self.with(name, |holder| *holder = Holder::default());
    }

    /// Waits for seals in progress, so that a restarted server learns of their layers.
    pub fn list(&self) -> Vec<Holding> {
        let names: Vec<_> = self.by_name.lock().keys().cloned().collect();
        let holding = |name: &String| {
            self.with_known(name, |holder| {
                let ram = holder.ram.as_ref().map(|(ram, _)| ram.stack().clone());
                Ok(Holding { holder: name.clone(), ram, disks: holder.stacks() })
            })
        };
        names.iter().flat_map(holding).collect()
    }
}

impl Holder {
    fn is_empty(&self) -> bool {
        self.ram.is_none() && self.disks.is_empty()
    }

    fn stacks(&self) -> Vec<(u32, StackRecord)> {
        self.disks.iter().map(|(&slot, disk)| (slot, disk.state().stack.clone())).collect()
    }
}

fn check_size(stack: &StackRecord) -> Result<()> {
    let size = stack.size;
    if size == 0 || size > MAX_SIZE || !size.is_multiple_of(SECTOR) {
        let why = format!("an image takes whole sectors, up to {MAX_SIZE} bytes, and not {size}");
        return Err(Error::BadRequest(why));
    }
    Ok(())
}
