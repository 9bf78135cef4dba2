//! A running `ortet serve`, and the guard that leaves nothing of it behind.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use ortet_api::client::Client;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use toml::{Table, Value};

use super::processes::{Process, Tag};
use super::{PATIENCE, POLL_INTERVAL, binary, cache, in_time, prepared, runtime, setting, until};

/// How to stop a server.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// SIGTERM: sandboxes run on.
    LeaveSandboxes,
    /// SIGINT: sandboxes are paused, and every process ends.
    PauseSandboxes,
    /// SIGKILL.
    Crash,
}

/// A node with a data directory of its own. Dropping it stops it, and fails the test if it
/// panicked or left a process or mount. After a failure, the end of its log is printed.
///
/// The server is spawned by the calling thread, and so shares that thread's network namespace.
pub struct Node {
    dir: TempDir,
    tag: Tag,
    server: Option<Child>,
    url: String,
    /// `ORTET_LOG`, from the next start on.
    pub log_filter: Option<&'static str>,
}

impl Node {
    /// A node that has the template [`TEMPLATE`](super::TEMPLATE).
    pub async fn start() -> Self {
        Self::with_config("").await
    }

    /// The same, with `config` merged over the usual settings.
    pub async fn with_config(config: &str) -> Self {
        let mut node = Self::unstarted(config);
        prepared::copy_to(&node.data_dir()).await;
        node.serve().await;
        node
    }

    /// A node that starts with no data directory.
    pub async fn empty(config: &str) -> Self {
        let mut node = Self::unstarted(config);
        node.serve().await;
        node
    }

    /// A node whose data is in `folder`, and stays there.
    pub async fn in_folder(folder: &Path) -> Self {
        let mut node = Self::unstarted("");
        fs::create_dir_all(folder).unwrap();
        std::os::unix::fs::symlink(folder, node.data_dir()).unwrap();
        node.serve().await;
        node
    }

    /// A node that waits for [`Node::serve`].
    pub fn unstarted(config: &str) -> Self {
        assert!(geteuid().is_root(), "these tests start VMs, which needs root; run `make test`");
        let dir = TempDir::with_prefix("ortet-e2e-").unwrap();
        let url = "http://127.0.0.1:0".into();
        let node = Self { dir, tag: Tag::new(), server: None, url, log_filter: None };
        node.configure(config);
        if runtime::in_containers() {
            runtime::fetch_criu();
        }
        node
    }

    /// Replaces what is merged over the usual settings, from the next start on.
    pub fn configure(&self, config: &str) {
        fs::write(self.path("config.toml"), settings(config)).unwrap();
    }

    /// Starts the server: after [`Node::stop`], at the address that it had.
    pub async fn serve(&mut self) {
        self.serve_with(&binary()).await;
    }

    /// The same with another `ortet`.
    pub async fn serve_with(&mut self, binary: &Path) {
        let output = self.spawn(binary);
        let ready = tokio::task::spawn_blocking(|| announced_url(output));
        self.url =
            in_time("the node to listen", ready).await.unwrap().expect("the node did not start");
    }

    fn spawn(&mut self, binary: &Path) -> ChildStdout {
        assert!(self.server.is_none(), "the server is running already");
        let log = File::options().create(true).append(true).open(self.log_path()).unwrap();
        let mut command = Command::new(binary);
        command.args(["serve", "--listen", self.url.rsplit('/').next().unwrap()]);
        command
            .arg("--config")
            .arg(self.path("config.toml"))
            .arg("--data-dir")
            .arg(self.data_dir());
        command.env_remove("ORTET_API_KEY").env("DOCKER_CONFIG", self.path("no-docker"));
        command.envs(self.log_filter.map(|filter| ("ORTET_LOG", filter)));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        self.tag.apply(&mut command);
        self.server.insert(command.spawn().unwrap()).stdout.take().unwrap()
    }

    /// Signals the server, and waits until it has ended.
    pub async fn stop(&mut self, how: Stop) {
        let signal = match how {
            Stop::LeaveSandboxes => Signal::TERM,
            Stop::PauseSandboxes => Signal::INT,
            Stop::Crash => Signal::KILL,
        };
        kill_process(self.server_pid(), signal).unwrap();
        self.until_stopped(how).await;
    }

    pub fn server_pid(&self) -> Pid {
        Pid::from_child(self.server.as_ref().expect("the server is not running"))
    }

    /// Waits until a server that has been signalled has ended.
    pub async fn until_stopped(&mut self, how: Stop) {
        let server = self.server.as_mut().expect("the server is not running");
        until("the server ends", async || server.try_wait().unwrap().is_some()).await;
        let status = self.server.take().unwrap().wait().unwrap();
        assert!(how == Stop::Crash || status.success(), "the server ended with {status}");
        // A child that it was starting has its lock and its listener, until that runs its program.
        let lock = fs::File::open(self.data_dir().join("lock")).unwrap();
        until("the server's lock is free", async || lock.try_lock().is_ok()).await;
        lock.unlock().unwrap();
        if how == Stop::PauseSandboxes {
            until("all of the node's processes end", async || self.processes().is_empty()).await;
        }
    }

    /// Replaces the server, while its sandboxes run on.
    pub async fn restart(&mut self) {
        self.stop(Stop::LeaveSandboxes).await;
        self.serve().await;
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// The admin key.
    pub fn key(&self) -> String {
        fs::read_to_string(self.data_dir().join("api-key")).unwrap().trim().to_owned()
    }

    /// A client with the admin key.
    pub fn client(&self) -> Client {
        Client::new(self.url(), &self.key()).unwrap()
    }

    /// A place for the test's own files, which goes with the node.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path("data")
    }

    /// What its data directory takes on the host's disk.
    pub fn allocated_bytes(&self) -> u64 {
        let du = Command::new("du").arg("-sxB1").arg(self.data_dir()).output().unwrap();
        str::from_utf8(&du.stdout).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Where the standard error of every server so far went.
    pub fn log_path(&self) -> PathBuf {
        self.path("node.log")
    }

    /// The server, and all that it ever started and that still runs.
    pub fn processes(&self) -> Vec<Process> {
        self.tag.processes(&runtime::cgroup_prefix(&self.data_dir()))
    }

    pub fn vmms(&self) -> Vec<Process> {
        self.processes().into_iter().filter(Process::is_vmm).collect()
    }

    /// The VMM, or the container's first process, of each sandbox that runs.
    pub fn machines(&self) -> Vec<Process> {
        self.processes().into_iter().filter(Process::is_machine).collect()
    }

    /// The mount points in the node's folder.
    pub fn mounts(&self) -> Vec<PathBuf> {
        let table = fs::read_to_string("/proc/self/mounts").unwrap();
        let points = table.lines().filter_map(|line| line.split(' ').nth(1)).map(Path::new);
        points.filter(|point| point.starts_with(self.dir.path())).map(Path::to_owned).collect()
    }

    /// Resets the test's connections to the server. The test's runtime cannot close them while it is
    /// blocked in `drop`, and a server that is stopping would give them three seconds.
    fn reset_connections(&self) {
        let address = self.url.rsplit('/').next().unwrap();
        if !address.ends_with(":0") {
            // Without `ss` the test is only slower.
            let _ = Command::new("ss").args(["--tcp", "--kill", "dst", address]).output();
        }
    }

    /// Asks the node to stop everything, and gives it time to.
    fn shut_down(&mut self) {
        if let Some(Ok(Some(_))) = self.server.as_mut().map(Child::try_wait) {
            self.server = None;
        }
        if self.server.is_some() {
            self.reset_connections();
        }
        // Only a server knows how to take down what an earlier one left.
        if self.server.is_none() && !self.processes().is_empty() {
            announced_url(self.spawn(&binary()));
        }
        let Some(mut server) = self.server.take() else { return };
        let _ = kill_process(Pid::from_child(&server), Signal::INT);
        let start = Instant::now();
        while !self.processes().is_empty() && start.elapsed() < PATIENCE / 2 {
            std::thread::sleep(POLL_INTERVAL);
        }
        let _ = server.kill();
        let _ = server.wait();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shut_down();
        let (processes, mounts) = (self.processes(), self.mounts());
        for process in &processes {
            let _ = kill_process(process.pid, Signal::KILL);
        }
        for point in mounts.iter().rev() {
            let _ = unmount(point, UnmountFlags::DETACH);
        }
        let log =
            String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned();
        let cgroups = runtime::cgroups(&self.data_dir());
        let clean = processes.is_empty()
            && mounts.is_empty()
            && cgroups.is_empty()
            && !log.contains("panicked at");
        if std::thread::panicking() || !clean {
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "---- the node's log ends with:\n{}",
                lines[lines.len().saturating_sub(80)..].join("\n")
            );
        }
        assert!(
            clean || std::thread::panicking(),
            "the node panicked, or left {processes:?}, {mounts:?} and {cgroups:?}"
        );
    }
}

fn announced_url(output: ChildStdout) -> Option<String> {
    let mut lines = BufReader::new(output).lines().map_while(Result::ok);
    lines.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned()))
}

/// The config of a test's node: small guests, no way out, and `extra` on top.
pub fn settings(extra: &str) -> String {
    let usual = format!(
        "network = {{ egress = false, pool = 2 }}
         templates.build_base = false
         sandbox = {{ pool_size = 0, cpu_count = 1, memory_mb = 256, agent_timeout_seconds = {0}, frozen_after_seconds = {0} }}
         guest.cache_dir = {1}
         vmm.backend = {2}
         storage.frontend = {3}",
        PATIENCE.as_secs(),
        Value::from(cache().join("kernel").to_str().unwrap()),
        Value::from(setting("ORTET_TEST_VMM", "auto")),
        Value::from(setting("ORTET_TEST_FRONTEND", "auto")),
    );
    let mut all = Table::new();
    for text in [&usual, runtime::settings(), &setting("ORTET_TEST_CONFIG", ""), extra] {
        merge(&mut all, text.parse().unwrap());
    }
    all.to_string()
}

fn merge(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(top)) => merge(base, top),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}
