//! QEMU's `microvm`, on KVM or emulated.
//!
//! QEMU's own migration would copy all of RAM. So a capture asks it for the device state alone,
//! through a command that was made for Xen and needs none, and takes the written pages straight
//! from its process. A restore maps the RAM image and loads that state as an incoming migration.

pub(crate) mod arguments;
pub(crate) mod processor;
pub(crate) mod qmp;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ortet_boot::TscMeter;
use ortet_boot::qemu::FIRMWARE;
pub(crate) use ortet_boot::qemu::PROGRAM;
use parking_lot::Mutex;
use serde_json::json;

use self::arguments::Arguments;
use self::processor::Processor;
use self::qmp::Qmp;
use crate::error::Context;
use crate::error::blocking;
use crate::host::{self, Program};
use crate::jail::{Bundle, Command, Root, disk_name};
use crate::machine::{
    Backend, Driver, KERNEL_ARGS, SMALLEST_REPORTED_ORDER, Start, reporting_argument,
};
use crate::memory::{Comparer, Memory, Tracker, WriteProtector};
use crate::process::{CAPTURED_STATE, CONTROL_SOCKET, Handle, Process};
use crate::{Capture, Error, HeadStart, Result, VmSpec};

pub(crate) const MIN_VERSION: [u32; 3] = [7, 2, 0];
/// From this version on, a migration is read from a file by name and not by descriptor.
pub(crate) const FILE_MIGRATION: [u32; 3] = [8, 2, 0];

/// Debian's list without TOMOYO and IPE, whose hooks cost every start time though they have no policy.
const EMULATED_SECURITY_MODULES: &str =
    "lsm=landlock,lockdown,yama,loadpin,safesetid,integrity,apparmor,selinux,smack,bpf ";

/// Copying less than this ahead stops the guest for longer than it saves.
const MIN_ROUND_BYTES: u64 = 2 << 20;
/// From this size on, the first round is left to the caller, who stores it straight from the VMM.
const BULK_BYTES: u64 = 32 << 20;
/// How long to wait for disk requests before copying ahead is given up. The capture itself then
/// meets the hung VMM or disk, and its caller can find the cause.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));

pub(crate) struct Qemu {
    pub(crate) processor: Processor,
    write_protect: bool,
    stopwatch: TscMeter,
}

impl Qemu {
    pub(crate) fn new(processor: Processor, write_protect: bool) -> Self {
        Self { processor, write_protect, stopwatch: TscMeter::start() }
    }

    pub(crate) fn bundle(program: &Program, data_dir: &Path) -> Result<Bundle> {
        let folders = match program.own_folder() {
            Some(folder) => folder.display().to_string(),
            None => host::output(program.command().args(["-L", "help"]))?,
        };
        let firmware = |name| {
            let mut paths = folders.lines().map(|folder| Path::new(folder).join(name));
            paths.find(|path| path.exists()).ok_or_else(|| {
                Error::Unavailable(format!("QEMU's {name} is missing; install qemu-system-data"))
            })
        };
        let mut files: Vec<_> = FIRMWARE.into_iter().map(firmware).collect::<Result<_>>()?;
        files.extend(emulator_module(program));
        Bundle::gather(data_dir, PROGRAM, program, files, &[("shim.so", SHIM)])
    }

    pub(crate) fn kernel_line(&self, extra_kernel_args: &str) -> String {
        let mut line = String::from("reboot=t pci=off ");
        if !self.processor.kvm {
            // The emulator passes the host's TSC on, and there is no PIT to measure it by. Nor
            // does it speculate.
            let khz = self.stopwatch.tsc_khz();
            line += &format!("tsc_early_khz={khz} tsc=reliable mitigations=off ");
            line += EMULATED_SECURITY_MODULES;
            if self.processor.spoils_flags_in_cmpxchg16b() {
                line += "clearcpuid=cx16 ";
            }
        }
        let reporting = reporting_argument(SMALLEST_REPORTED_ORDER);
        format!("{line}{KERNEL_ARGS} {reporting} {extra_kernel_args}")
    }
}

/// Takes over a QEMU that an earlier server started, whatever its version.
pub(crate) async fn adopted(
    vmm: &Process,
    memory_bytes: u64,
    write_protect: bool,
) -> Result<Box<dyn Driver>> {
    let qmp = Qmp::connect(vmm.handle()).await?;
    Ok(driver(vmm, qmp, memory_bytes, write_protect.then(|| WriteProtector::new(true))))
}

fn driver(
    vmm: &Process,
    qmp: Qmp,
    memory_bytes: u64,
    protector: Option<WriteProtector>,
) -> Box<dyn Driver> {
    let tracker: Box<dyn Tracker> = match protector {
        Some(protector) => Box::new(protector),
        None => Box::new(Comparer::default()),
    };
    let ram = Ram { vmm: vmm.handle().clone(), bytes: memory_bytes, memory: None, tracker };
    Box::new(Running { qmp, vmm: vmm.handle().clone(), ram: Arc::new(Mutex::new(ram)) })
}

/// Some builds keep the emulator in a module.
fn emulator_module(program: &Program) -> Option<PathBuf> {
    const NAME: &str = "accel-tcg-x86_64.so";
    if let Some(folder) = program.own_folder() {
        return Some(folder.join(NAME)).filter(|path| path.exists());
    }
    let prefix = program.path.canonicalize().ok()?.ancestors().nth(2)?.to_owned();
    ["lib/x86_64-linux-gnu", "lib64", "lib"]
        .map(|lib| prefix.join(lib).join("qemu").join(NAME))
        .into_iter()
        .find(|path| path.exists())
}

#[async_trait]
impl Backend for Qemu {
    fn command(&self, spec: &VmSpec, start: &Start, root: &Root) -> Result<Command> {
        let mut fds = vec![root.listen(CONTROL_SOCKET)?];
        root.write("ram.map", &spec.ram_map.for_shim(spec.memory_bytes()))?;
        let mut args = Arguments::machine(spec, self.processor, Command::FIRST_FD);
        match start {
            Start::Boot(kernel_args) => {
                args.add("-append", self.kernel_line(kernel_args));
                args.add("-kernel", "/kernel");
                args.add("-initrd", "/initramfs");
            }
            Start::Restore(state) => {
                let file = root.write("state", state)?;
                if self.processor.version >= FILE_MIGRATION {
                    args.add("-incoming", "file:/state");
                } else {
                    args.add("-incoming", format!("fd:{}", Command::FIRST_FD + 1));
                    fds.push(file);
                }
            }
        }
        let mut env =
            Vec::from(["LD_PRELOAD=/vmm/shim.so", "QEMU_MODULE_DIR=/vmm"].map(Into::into));
        if self.processor.can_drop_translations() {
            env.push("ORTET_DROP_TRANSLATIONS=1".into());
        }
        Ok(Command { args: args.0, env, fds })
    }

    async fn started(&self, vmm: &Process, spec: &VmSpec, _: &Start) -> Result<Box<dyn Driver>> {
        let mut qmp = Qmp::connect(vmm.handle()).await?;
        qmp.running().await?;
        let protector = self.write_protect.then(|| WriteProtector::new(false));
        Ok(driver(vmm, qmp, spec.memory_bytes(), protector))
    }
}

struct Running {
    qmp: Qmp,
    vmm: Arc<Handle>,
    /// Shared with the thread that copies, so that a cancelled capture loses no page.
    ram: Arc<Mutex<Ram>>,
}

struct Ram {
    vmm: Arc<Handle>,
    bytes: u64,
    /// Looked up at the first capture, which most machines never have.
    memory: Option<Memory>,
    tracker: Box<dyn Tracker>,
}

impl Running {
    /// Waits for the disk requests in flight, and gives whether they ended in time. Either way the
    /// guest runs on as soon as they have.
    async fn drain(&mut self) -> Result<bool> {
        let stop = self.qmp.send("stop", json!({})).await?;
        let cont = self.qmp.send("cont", json!({})).await?;
        let replies = async {
            self.qmp.reply("stop", stop).await?;
            self.qmp.reply("cont", cont).await
        };
        let replied = tokio::time::timeout(DRAIN_TIMEOUT, replies).await;
        replied.map_or(Ok(false), |reply| reply.map(|_| true))
    }

    /// Works on the guest's RAM, on a thread that may block.
    fn with_ram<T: Send + 'static, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&mut dyn Tracker, &Memory) -> io::Result<T> + Send + 'static,
    {
        let ram = self.ram.clone();
        blocking(move || {
            let Ram { vmm, bytes, memory, tracker } = &mut *ram.lock();
            if memory.is_none() {
                let whole = std::iter::once(0..*bytes);
                *memory = Memory::find(vmm, whole).doing("read QEMU's mappings")?;
            }
            let memory = memory.as_ref().ok_or(io::ErrorKind::NotFound);
            let memory = memory.doing("find the guest's RAM in QEMU")?;
            work(&mut **tracker, memory).doing("copy the written pages")
        })
    }
}

#[async_trait]
impl Driver for Running {
    async fn pause(&mut self) -> Result<()> {
        // This also waits for the disk requests in flight.
        self.qmp.call("stop", json!({})).await.map(drop)
    }

    /// Copies in rounds. Each round copies what the guest wrote during the one before. It stops
    /// when a round is no longer half the size of the last.
    ///
    /// A bulk takes as long as the disk does, so the round after it is not compared with it.
    async fn copy_ahead(&mut self, mut ahead: HeadStart) -> Result<HeadStart> {
        let (is_new, mut last_bytes) = (ahead.search == 0, u64::MAX);
        ahead.offered = None;
        loop {
            let search = move |tracker: &mut dyn Tracker, memory: &Memory| {
                tracker.search(memory, &mut ahead).map(|()| ahead)
            };
            ahead = self.with_ram(search).await?;
            let bytes = ahead.lacking.bytes();
            if bytes < MIN_ROUND_BYTES || bytes > last_bytes / 2 {
                return Ok(ahead);
            }
            let is_bulk = is_new && last_bytes == u64::MAX && bytes >= BULK_BYTES;
            last_bytes = bytes;
            // A disk read counts as a write when the host's kernel pins its pages, and not when it
            // fills them. So those that began before the search must end before the copy.
            let began = Instant::now();
            let drained = self.drain().await?;
            ahead.stopped += began.elapsed();
            if !drained {
                return Ok(ahead);
            }
            if is_bulk {
                ahead.offered = Some(self.with_ram(|_, memory| Ok(memory.clone())).await?);
                return Ok(ahead);
            }
            ahead = self.with_ram(move |_, memory| ahead.catch_up(memory)).await?;
        }
    }

    async fn capture(&mut self, head_start: HeadStart) -> Result<Capture> {
        let pages = self.with_ram(move |tracker, memory| tracker.capture(memory, head_start));
        let state = async {
            let arguments = json!({"filename": format!("/{CAPTURED_STATE}"), "live": false});
            self.qmp.call("xen-save-devices-state", arguments).await?;
            self.vmm.captured_state()
        };
        let (pages, state) = tokio::join!(pages, state);
        Ok(Capture { state: state?, pages: pages? })
    }

    fn commit(&mut self) {
        self.ram.lock().tracker.commit();
    }

    async fn resume(&mut self) -> Result<()> {
        self.qmp.call("cont", json!({})).await.map(drop)
    }

    async fn announce_root_size(&mut self, bytes: u64) -> Result<()> {
        let arguments = json!({"device": disk_name(0), "size": bytes});
        self.qmp.call("block_resize", arguments).await.map(drop)
    }
}
