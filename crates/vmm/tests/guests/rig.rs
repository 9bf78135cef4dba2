//! Real guests on plain files: the distribution's kernel, with BusyBox in place of the agent.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ortet_agent_proto::link::TAP_GROUP;
use ortet_vmm::{Backend, Capture, Config, Disk, HeadStart, Nic, RateLimit, Vm, VmSpec, Vmm};
use ortet_vmm::{Folders, Needs, Vmms};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tempfile::TempDir;

pub const MIB: u64 = 1 << 20;
const MEMORY_MIB: u32 = 256;
const TIMEOUT: Duration = Duration::from_secs(300);

/// One node's worth of VMM.
pub struct Rig {
    pub vmms: Vmms,
    pub vmm: Arc<dyn Vmm>,
    pub vcpus: u32,
    pub limit: Option<RateLimit>,
    dir: TempDir,
}

/// A running guest, and the images that it started on.
pub struct Guest {
    pub vm: Box<dyn Vm>,
    pub place: Place,
    /// The started-on RAM image with every committed capture laid over it.
    pub stored_ram: PathBuf,
}

/// What a machine needs besides its RAM.
pub struct Place {
    pub disk: PathBuf,
    netns: File,
}

/// Everything needed to restore a guest.
pub struct Snapshot {
    pub state: Vec<u8>,
    /// The bytes of RAM in the capture.
    pub size: u64,
    ram: PathBuf,
    disk: PathBuf,
}

fn guest_config() -> ortet_boot::Config {
    let cache = std::env::var_os("ORTET_TEST_CACHE").unwrap_or("/var/cache/ortet-test".into());
    ortet_boot::Config { cache_dir: Some(Path::new(&cache).join("kernel")), ..Default::default() }
}

impl Rig {
    /// `ORTET_TEST_VMM` chooses the VMM, as for the end-to-end tests.
    pub fn new(config: Config) -> Self {
        let backend = match std::env::var("ORTET_TEST_VMM").as_deref() {
            Ok("firecracker") => Backend::Firecracker,
            _ => Backend::Qemu,
        };
        let dir = tempfile::tempdir().unwrap();
        // They only slow the nested host down.
        let kernel_args = "mitigations=off".into();
        let config = Config { backend, kernel_args, ..config };
        let folders = Folders::new(dir.path(), &guest_config());
        let vmms = Vmms::open(&config, &folders, &Needs::default()).unwrap();
        Self { vmm: vmms.default_vmm().clone(), vmms, vcpus: 1, limit: None, dir }
    }

    pub async fn boot(&self) -> Guest {
        let files =
            ortet_boot::prepare(&guest_config(), self.dir.path(), include_bytes!("init.sh"))
                .unwrap();
        let busybox = fs::read("/bin/busybox").expect("install busybox-static");
        let entry = cpio::NewcBuilder::new("busybox").mode(0o100_755);
        let initramfs = self.copy(&files.initramfs);
        let archive = File::options().append(true).open(&initramfs).unwrap();
        cpio::write_cpio(std::iter::once((entry, std::io::Cursor::new(busybox))), archive).unwrap();

        let ram = self.file(u64::from(MEMORY_MIB) * MIB);
        let place = Place::new(self.file(16 * MIB));
        let spec = self.spec(&ram, &place);
        let vm = self.vmm.boot(spec, &files.kernel, &initramfs).await.unwrap();
        Guest { vm, place, stored_ram: self.copy(&ram) }
    }

    pub async fn restore(&self, snapshot: &Snapshot) -> ortet_vmm::Result<Guest> {
        self.restore_on(snapshot, self.copy(&snapshot.disk)).await
    }

    pub async fn restore_on(&self, snapshot: &Snapshot, disk: PathBuf) -> ortet_vmm::Result<Guest> {
        let place = Place::new(disk);
        let vm = self.vmm.restore(self.spec(&snapshot.ram, &place), &snapshot.state).await?;
        Ok(Guest { vm, place, stored_ram: self.copy(&snapshot.ram) })
    }

    /// Captures a guest, stores the capture and commits it.
    pub async fn snapshot(&self, guest: &mut Guest) -> Snapshot {
        let head_start = guest.vm.copy_ahead(HeadStart::default()).await.unwrap();
        self.snapshot_after(guest, head_start).await
    }

    pub async fn snapshot_after(&self, guest: &mut Guest, head_start: HeadStart) -> Snapshot {
        guest.vm.pause().await.unwrap();
        let disk = self.copy(&guest.place.disk);
        let Capture { state, pages } = guest.vm.capture(head_start).await.unwrap();
        guest.vm.resume().await.unwrap();

        let image = File::options().write(true).open(&guest.stored_ram).unwrap();
        let (mut size, mut end) = (0, 0);
        let store = |offset, bytes: &[u8]| {
            assert!(offset >= end && offset % 4096 == 0 && bytes.len().is_multiple_of(4096));
            end = offset + bytes.len() as u64;
            size += bytes.len() as u64;
            image.write_all_at(bytes, offset)
        };
        pages.for_each(store).unwrap();
        guest.vm.commit();
        Snapshot { state, size, ram: self.copy(&guest.stored_ram), disk }
    }

    /// Forgets the captures that were stored since `snapshot`, as a restarted server does.
    pub fn forget_since(&self, guest: &mut Guest, snapshot: &Snapshot) {
        guest.stored_ram = self.copy(&snapshot.ram);
    }

    fn spec(&self, ram: &Path, place: &Place) -> VmSpec {
        VmSpec {
            id: "test".into(),
            vcpus: self.vcpus,
            memory_mib: MEMORY_MIB,
            ram: ram.into(),
            ram_map: ortet_vmm::RamMap::default(),
            disks: vec![
                Disk { path: place.disk.clone(), read_only: false, limit: self.limit },
                Disk { path: self.file(MIB), read_only: true, limit: None },
            ],
            spare_disks: 0,
            nics: vec![Nic { tap: "tap0".into(), mac: [2, 0, 0, 0, 0, 1] }],
            netns: place.netns.try_clone().unwrap().into(),
        }
    }

    pub fn file(&self, size: u64) -> PathBuf {
        let (file, path) = tempfile::NamedTempFile::new_in(&self.dir).unwrap().keep().unwrap();
        file.set_len(size).unwrap();
        file.set_permissions(Permissions::from_mode(0o666)).unwrap();
        path
    }

    fn copy(&self, source: &Path) -> PathBuf {
        let path = self.file(0);
        assert!(Command::new("cp").arg(source).arg(&path).status().unwrap().success());
        path
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.vmms.reap(&[]).unwrap();
    }
}

impl Place {
    fn new(disk: PathBuf) -> Self {
        let setup = format!(
            "tuntap add tap0 mode tap group {TAP_GROUP}
             link set tap0 address 02:00:00:00:00:02 up
             address add 169.254.0.22/30 dev tap0"
        );
        let make = move || {
            // SAFETY: only the network namespace of this thread changes.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("these tests need root");
            for line in setup.lines() {
                assert!(
                    Command::new("ip").args(line.split_whitespace()).status().unwrap().success()
                );
            }
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        Self { disk, netns: std::thread::spawn(make).join().unwrap() }
    }
}

impl Guest {
    /// Starts a shell script in the guest, as soon as that listens.
    pub async fn start(&self, script: &str) -> TcpStream {
        let netns = self.place.netns.try_clone().unwrap();
        let (sender, connected) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            let address = "169.254.0.21:23".parse().unwrap();
            let connect = || TcpStream::connect_timeout(&address, Duration::from_secs(5)).ok();
            sender.send(wait_for("the guest's shell", connect))
        });
        let mut stream = tokio::select! {
            stream = connected => stream.unwrap(),
            exit = self.vm.exited() => panic!("{exit}"),
        };
        writeln!(stream, "exec 2>&1; set -e; {script}\necho -n done").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream
    }

    /// What a script that succeeds prints.
    pub async fn run(&self, script: &str) -> String {
        let mut stream = self.start(script).await;
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut output = String::new();
        let read = move || stream.read_to_string(&mut output).map(|_| output).unwrap();
        let output = tokio::select! {
            output = tokio::task::spawn_blocking(read) => output.unwrap(),
            exit = self.vm.exited() => panic!("{exit}"),
        };
        output.strip_suffix("done").unwrap_or_else(|| panic!("{script}: {output}")).trim().into()
    }

    /// The memory that the VMM shares with nobody.
    pub fn private_bytes(&self) -> u64 {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.vm.record().pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
    }
}

/// Blocks until `probe` gives something.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
