//! The daemon as its users see it: a process of its own, with a real mount. This needs root.

mod disks;
mod handover;
mod life;
mod ram;
mod remote;
mod room;
mod ublk;
mod versions;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use ortet_store::{Images, Layers, StackRecord};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::{Client, Frontend, Options};

const OPTIONS_VARIABLE: &str = "ORTET_TEST_BLOCKD_OPTIONS";
const SIZE: u64 = 8 << 20;

/// Not a test: the other tests run this binary again, for this function to be the daemon.
#[test]
#[ignore = "this is the daemon that the other tests start"]
fn daemon() {
    if let Ok(options) = std::env::var(OPTIONS_VARIABLE) {
        let options: Options = serde_json::from_str(&options).unwrap();
        crate::run(options, None).unwrap();
    }
}

/// A folder with layers, and the daemon that serves them.
struct Node {
    options: Options,
    layers: Layers,
    dir: TempDir,
}

impl Node {
    fn new(frontend: Frontend) -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests mount FUSE, which needs root");
        let dir = TempDir::new().unwrap();
        // Longer than a socket's address can be.
        let home = dir.path().join("long-".repeat(30));
        let options = Options {
            dir: home,
            layers: dir.path().join("layers"),
            frontend,
            cache: dir.path().join("cache"),
            reserve_bytes: 0,
            store: ortet_store::Config::default(),
        };
        Self { layers: Layers::open(&options.layers).unwrap(), options, dir }
    }

    async fn connect(&self) -> Client {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "tests::daemon", "--ignored", "--nocapture"]);
        command.env(OPTIONS_VARIABLE, serde_json::to_string(&self.options).unwrap());
        Client::connect_or_spawn(&self.options, command).await.unwrap()
    }

    /// A stack of one layer whose first MiB is filled with `byte`.
    fn stack(&self, byte: u8) -> StackRecord {
        let mut layer = self.layers.create(SIZE).unwrap();
        layer.write(0, &vec![byte; 1 << 20]).unwrap();
        StackRecord { layers: vec![layer.finish().unwrap().id()], size: SIZE }
    }

    /// Reads a stack without the daemon.
    fn content(&self, stack: &StackRecord) -> Vec<u8> {
        let mut bytes = vec![0; usize::try_from(stack.size).unwrap()];
        Images::new(self.layers.dir()).open(&stack.layers).unwrap().read(0, &mut bytes).unwrap();
        bytes
    }

    fn path(&self, name: &str) -> PathBuf {
        self.options.dir.join(name)
    }

    fn is_mounted(&self) -> bool {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        mounts.contains(self.options.dir.to_str().unwrap())
    }

    /// The keeper's, then the worker's.
    fn pids(&self) -> Vec<Pid> {
        let text = || fs::read_to_string(self.path("pids")).unwrap_or_default();
        eventually(|| text().ends_with('\n'));
        text().split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
    }

    /// The daemon holds this lock for as long as it lives.
    fn is_running(&self) -> bool {
        File::open(self.path("daemon.lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Waits for a daemon that has no image and no client to end.
    fn until_gone(&self) {
        eventually(|| !self.is_running());
    }

    fn kill_daemon(&self) {
        // The keeper leads the group, whose id is therefore its pid.
        let _ = kill_process_group(self.pids()[0], Signal::KILL);
        eventually(|| !self.is_running());
    }

    fn kill_worker(&self) {
        let pids = self.pids();
        kill_process(pids[1], Signal::KILL).unwrap();
        eventually(|| !self.is_running() || self.pids() != pids);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.is_running() {
            self.kill_daemon();
        }
        // A daemon that was killed has left its devices, the spare ones included.
        if let Ok(driver) = crate::ublk::Driver::new(&self.options.dir, Default::default()) {
            driver.delete_all_except(&[]);
            driver.delete_unused();
        }
        crate::files::detach(&self.path("mnt"));
        crate::files::detach(self.dir.path());
    }
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "this did not come true in two minutes");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn entries(dir: &Path) -> usize {
    fs::read_dir(dir).unwrap().count()
}

fn open_rw(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

fn read(file: &File, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}
