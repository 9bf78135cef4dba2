//! What the two VMMs have in common: [`Vmm`] and [`Vm`], around a backend and its driver.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;

use crate::error::blocking;
use crate::jail::{Command, Jailer, MAX_STATE_BYTES, Root, disk_name};
use crate::process::Process;
use crate::{
    Capture, Disk, Error, Exit, Fingerprint, HeadStart, Result, Vm, VmRecord, VmSpec, Vmm,
};

/// Kernel arguments for either VMM. A panic reboots at once, and a reboot ends the VMM.
///
/// Reported free pages lose their content, so the guest must not count on having cleared or
/// poisoned them. Its watchdogs would take a busy host for a stall. Clearing each new page,
/// and huge pages that nobody asked for, cost time and make captures and clones larger. Compacting
/// memory in advance does that too, and wakes an idle guest twice a second.
pub(crate) const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 init_on_free=0 page_poison=0 nowatchdog \
                           rcupdate.rcu_cpu_stall_suppress=1 no_timer_check cryptomgr.notests \
                           swiotlb=noforce i8042.noaux i8042.nomux i8042.dumbkbd \
                           init_on_alloc=0 transparent_hugepage=madvise \
                           sysctl.vm.compaction_proactiveness=0";

/// Free pages are reported from 2^5 pages, or 128 KiB, up, since few runs of 2 MiB are ever free.
pub(crate) const SMALLEST_REPORTED_ORDER: u32 = 5;

/// The size that a spare disk has at boot. The guest never asks again, so it can read all of any
/// disk that takes its place.
const SPARE_DISK_BYTES: u64 = 16 << 40;

/// The kernel argument that has a guest report its free blocks of 2^order pages and more.
pub(crate) fn reporting_argument(order: u32) -> String {
    format!("page_reporting.page_reporting_order={order}")
}

/// How a machine begins.
pub(crate) enum Start {
    /// From `/kernel` and `/initramfs` in its jail, with the operator's extra kernel arguments.
    Boot(String),
    /// From this device state.
    Restore(Vec<u8>),
}

/// One kind of VMM.
#[async_trait]
pub(crate) trait Backend: Send + Sync + 'static {
    /// Adds to the jail what the VMM needs, and says how to run it. This may block.
    fn command(&self, spec: &VmSpec, start: &Start, root: &Root) -> Result<Command>;

    /// Waits until the guest of a VMM that has just been started is running.
    async fn started(&self, vmm: &Process, spec: &VmSpec, start: &Start)
    -> Result<Box<dyn Driver>>;
}

/// Talks to one running VMM. The methods are those of [`Vm`].
#[async_trait]
pub(crate) trait Driver: Send + Sync {
    async fn pause(&mut self) -> Result<()>;
    async fn copy_ahead(&mut self, so_far: HeadStart) -> Result<HeadStart>;
    async fn capture(&mut self, head_start: HeadStart) -> Result<Capture>;
    fn commit(&mut self);
    async fn resume(&mut self) -> Result<()>;
    async fn announce_root_size(&mut self, bytes: u64) -> Result<()>;
}

/// Runs a backend's VMMs in jails.
pub(crate) struct Launcher {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) jailer: Arc<Jailer>,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) extra_kernel_args: String,
}

impl Launcher {
    /// Starts a machine, whose jail also shows `files` by name.
    async fn launch(
        &self,
        mut spec: VmSpec,
        start: Start,
        files: Vec<(&'static str, PathBuf)>,
    ) -> Result<Box<dyn Vm>> {
        let (backend, jailer) = (self.backend.clone(), self.jailer.clone());
        let (process, spec, start) = blocking(move || {
            spec.validate()?;
            let mut root = jailer.root(&spec)?;
            // After a restore they have no room, so that a guest cannot fill its jail through them.
            let spare_bytes = if matches!(start, Start::Boot(_)) { SPARE_DISK_BYTES } else { 0 };
            for _ in 0..std::mem::take(&mut spec.spare_disks) {
                root.add_blank_disk(&disk_name(spec.disks.len()), spare_bytes)?;
                spec.disks.push(Disk { path: PathBuf::new(), read_only: false, limit: None });
            }
            files.iter().try_for_each(|(name, path)| root.bind(name, path, true))?;
            let command = backend.command(&spec, &start, &root)?;
            Ok((jailer.start(&spec, root, command)?, spec, start))
        })
        .await?;
        let driver = process.ask(self.backend.started(&process, &spec, &start)).await;
        machine(process, driver, &self.fingerprint.vmm, spec.memory_mib).await
    }
}

/// The machine that a process of the VMM called `vmm` runs, if it has got a driver.
pub(crate) async fn machine(
    process: Process,
    driver: Result<Box<dyn Driver>>,
    vmm: &str,
    memory_mib: u32,
) -> Result<Box<dyn Vm>> {
    if driver.is_err() {
        // The caller will close the images next, so the VMM must have let go of them.
        process.kill().await;
    }
    let record = process.handle().record(vmm, memory_mib);
    Ok(Box::new(Machine { process, driver: driver?, record, paused: false }))
}

#[async_trait]
impl Vmm for Launcher {
    fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    async fn boot(&self, spec: VmSpec, kernel: &Path, initramfs: &Path) -> Result<Box<dyn Vm>> {
        let start = Start::Boot(self.extra_kernel_args.clone());
        let files = vec![("kernel", kernel.into()), ("initramfs", initramfs.into())];
        self.launch(spec, start, files).await
    }

    async fn restore(&self, spec: VmSpec, state: &[u8]) -> Result<Box<dyn Vm>> {
        if state.len() as u64 > 2 * MAX_STATE_BYTES {
            return Err(Error::InvalidSpec(format!("{} bytes of device state", state.len())));
        }
        self.launch(spec, Start::Restore(state.to_vec()), Vec::new()).await
    }
}

struct Machine {
    process: Process,
    driver: Box<dyn Driver>,
    record: VmRecord,
    paused: bool,
}

#[async_trait]
impl Vm for Machine {
    async fn pause(&mut self) -> Result<()> {
        self.process.ask(self.driver.pause()).await?;
        self.paused = true;
        Ok(())
    }

    async fn copy_ahead(&mut self, so_far: HeadStart) -> Result<HeadStart> {
        if self.paused {
            return Ok(so_far);
        }
        self.process.ask(self.driver.copy_ahead(so_far)).await
    }

    async fn capture(&mut self, head_start: HeadStart) -> Result<Capture> {
        if !self.paused {
            return Err(Error::Refused { request: "a capture".into(), reason: "it runs".into() });
        }
        self.process.ask(self.driver.capture(head_start)).await
    }

    fn commit(&mut self) {
        self.driver.commit();
    }

    async fn resume(&mut self) -> Result<()> {
        self.paused = false;
        self.process.ask(self.driver.resume()).await
    }

    async fn announce_root_size(&mut self, bytes: u64) -> Result<()> {
        self.process.ask(self.driver.announce_root_size(bytes)).await
    }

    async fn kill(&mut self) {
        self.process.kill().await;
    }

    fn exited(&self) -> BoxFuture<'static, Exit> {
        self.process.exited()
    }

    fn record(&self) -> VmRecord {
        self.record.clone()
    }

    fn netns(&self) -> io::Result<OwnedFd> {
        Ok(self.process.handle().open_proc("ns/net")?.into())
    }

    fn detach(self: Box<Self>) {
        self.process.detach();
    }
}
