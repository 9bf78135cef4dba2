//! Shows a volume as a block device, through the kernel's ublk driver.
//!
//! A device serves one disk in its life, and its page cache goes with it. So no image can be read
//! through another's pages, or by one who still has another's device open. Only the waiting is
//! saved: a [`Pool`] starts devices ahead of their disks, and deletes them afterwards.
//!
//! The driver's zero-copy mode is not used: it hides the data from the server, which could then
//! neither verify checksums on a read nor compute them on a write.

mod abi;
mod control;
mod pool;
mod queue;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ortet_overlaybd::SECTOR;

use self::abi::{DeviceInfo, Params};
use self::control::Control;
use self::pool::Pool;
use self::queue::{Queue, QueueState};
use crate::Stats;
use crate::drive::Drive;
use crate::workers::Workers;

const MAX_IO_BYTES: u32 = 512 << 10;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;
const FEATURES: u64 = abi::F_CMD_IOCTL_ENCODE | abi::F_USER_COPY | abi::F_USER_RECOVERY_AND_REISSUE;
/// Some kernels notice a server's death only when a request times out, after 30 s.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(45);

/// Why ublk cannot be used on this host, if it cannot.
pub(crate) fn check() -> Result<(), String> {
    let path = control::PATH;
    match Control::open().and_then(|mut control| control.features()) {
        Ok(features) if features & FEATURES == FEATURES => Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(format!("there is no {path}; `modprobe ublk_drv` makes it, if the kernel has ublk"))
        }
        Err(error) => Err(format!("{path} cannot be used through io_uring: {error}")),
        Ok(_) => Err("this kernel's ublk is older than Linux 6.5".into()),
    }
}

/// Gives out the devices of one daemon.
pub(crate) struct Driver {
    maker: Maker,
    pool: Arc<Pool<KernelDevice>>,
    failures: AtomicU64,
}

#[derive(Clone)]
struct Maker {
    /// Tells this daemon's devices from those of other nodes and programs.
    mark: u64,
    workers: Workers,
}

/// A disk's device. Dropping it has it deleted in the background.
pub(crate) struct Device {
    id: u32,
    path: PathBuf,
    /// Until the drop.
    inner: Option<KernelDevice>,
    pool: Arc<Pool<KernelDevice>>,
}

/// A device and its thread, with or without a disk. Dropping it deletes it, which takes a while.
struct KernelDevice {
    id: u32,
    queue: Option<(Arc<QueueState>, JoinHandle<()>)>,
}

impl Driver {
    pub fn new(home: &Path, workers: Workers) -> io::Result<Self> {
        let folder = fs::metadata(home)?;
        let mark =
            u64::from_le_bytes(*b"ortet\0\0\0") ^ folder.dev().rotate_left(40) ^ folder.ino();
        let maker = Maker { mark, workers };
        let for_pool = maker.clone();
        Ok(Self { maker, pool: Pool::new(move |size| for_pool.make(size)), failures: 0.into() })
    }

    /// Deletes the devices that were made from the same folder, other than `kept`.
    pub fn delete_all_except(&self, kept: &[u32]) {
        let names = fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
        for id in names
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok())
        {
            let info = Control::open().and_then(|mut control| control.info(id));
            if !kept.contains(&id) && info.is_ok_and(|info| info.server_flags == self.maker.mark) {
                self.pool.delete(KernelDevice { id, queue: None });
            }
        }
    }

    pub fn count(&self, stats: &mut Stats) {
        stats.ublk_failures = self.failures.load(Relaxed);
        (stats.ublk_spares, stats.ublk_pool_hits) = self.pool.counts();
    }

    /// Deletes the spare devices that have waited too long.
    pub fn tidy(&self) {
        self.pool.tidy();
    }

    /// Returns once the only devices left are those of open disks.
    pub fn delete_unused(&self) {
        self.pool.empty();
    }

    pub fn create(&self, drive: Arc<Drive>) -> io::Result<Device> {
        let device = self.pool.take(drive.volume.size()).inspect_err(|_| {
            self.failures.fetch_add(1, Relaxed);
        })?;
        device.set_drive(Some(drive));
        Ok(self.lend(device))
    }

    fn lend(&self, device: KernelDevice) -> Device {
        let (id, pool) = (device.id, self.pool.clone());
        Device { id, path: format!("/dev/ublkb{id}").into(), inner: Some(device), pool }
    }

    /// Takes over a device whose server died. After a failure it is deleted.
    pub fn recover(&self, id: u32, drive: Arc<Drive>) -> io::Result<Device> {
        let (mut control, began) = (Control::open()?, Instant::now());
        // It may have been deleted, and its number given to another's.
        if control.info(id)?.server_flags != self.maker.mark {
            return Err(ErrorKind::NotFound.into());
        }
        let mut device = KernelDevice { id, queue: None };
        while let Err(error) = control.start_recovery(id) {
            if error.kind() != ErrorKind::ResourceBusy || began.elapsed() > RECOVERY_TIMEOUT {
                return Err(error);
            }
            // Nothing signals when it is ready.
            thread::sleep(Duration::from_millis(10));
        }
        self.maker.serve(&mut device, Some(drive))?;
        control.end_recovery(id)?;
        Ok(self.lend(device))
    }
}

impl Maker {
    /// Adds and starts a device that has no disk yet.
    fn make(&self, size: u64) -> io::Result<KernelDevice> {
        let mut control = Control::open()?;
        let id = control.add(DeviceInfo {
            queues: 1,
            queue_depth: queue::DEPTH,
            max_io_bytes: MAX_IO_BYTES,
            flags: FEATURES,
            server_flags: self.mark,
            ..DeviceInfo::default()
        })?;
        let mut device = KernelDevice { id, queue: None };
        control.set_params(id, params(size))?;
        self.serve(&mut device, None)?;
        control.start(id)?;
        Ok(device)
    }

    fn serve(&self, device: &mut KernelDevice, drive: Option<Arc<Drive>>) -> io::Result<()> {
        let file =
            File::options().read(true).write(true).open(format!("/dev/ublkc{}", device.id))?;
        let state = Arc::new(QueueState::new(file, drive)?);
        let (attached, outcome) = mpsc::channel();
        let (for_thread, workers) = (state.clone(), self.workers.clone());
        let serve = move || match Queue::attach(for_thread, workers) {
            Err(error) => drop(attached.send(Err(error))),
            Ok(queue) => {
                drop(attached.send(Ok(())));
                if let Err(error) = queue.run() {
                    tracing::error!("a ublk device failed: {error}");
                }
            }
        };
        let thread = thread::Builder::new().name(format!("ublk-{}", device.id)).spawn(serve)?;
        device.queue = Some((state, thread));
        outcome.recv().map_err(io::Error::other)?
    }
}

/// The device declares no cache of its own, so a sync sends it no request to flush one.
fn params(size: u64) -> Params {
    Params {
        len: abi::PARAMS_LEN,
        types: abi::PARAM_TYPE_BASIC | abi::PARAM_TYPE_DISCARD,
        shifts: [9, 12, 12, 12],
        max_sectors: MAX_IO_BYTES >> 9,
        sectors: size / SECTOR,
        discard_granularity: 4096,
        max_discard_sectors: MAX_DISCARD_SECTORS,
        max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
        max_discard_segments: 1,
        ..Params::default()
    }
}

impl Device {
    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Brings to the volume the writes that the host's page cache has only acknowledged.
    pub fn write_back(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_data()
    }

    /// Takes its disk away ahead of the drop. Every later request fails.
    pub fn close(&self) {
        self.inner.iter().for_each(|device| device.set_drive(None));
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.close();
        self.inner.take().into_iter().for_each(|device| self.pool.delete(device));
    }
}

impl KernelDevice {
    fn set_drive(&self, drive: Option<Arc<Drive>>) {
        if let Some((state, _)) = &self.queue {
            state.set_drive(drive);
        }
    }

    fn delete(&mut self) -> io::Result<()> {
        // Stopping writes back dirty pages, so the queue has to run until it is done.
        let stopped =
            Control::open().and_then(|mut control| control.stop(self.id).map(|()| control));
        if let Some((state, thread)) = self.queue.take() {
            state.stop();
            let _ = thread.join();
        }
        stopped?.delete(self.id)
    }
}

impl Drop for KernelDevice {
    fn drop(&mut self) {
        if let Err(error) = self.delete() {
            tracing::warn!("cannot delete the ublk device {}: {error}", self.id);
        }
    }
}
