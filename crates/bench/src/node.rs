//! The nodes under measurement: real `ortet serve` processes, reached through the API.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use ortet_api::client::{Client, Exec};
use ortet_api::{
    CaptureStats, ConnectRequest, ForkRequest, NewSandbox, PauseRequest, Sandbox, SandboxOptions,
    SandboxQuery, SnapshotQuery, SnapshotRequest,
};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use toml::{Table, Value};

use crate::setup::{Config, Ortet};
use crate::stages::{Counters, Mean};
use crate::{Options, Runtime};

pub const TEMPLATE: &str = "base";
/// As the E2B SDKs send it.
pub const FIRST_COMMAND: [&str; 4] = ["/bin/bash", "-l", "-c", "true"];
const LIFETIME: Option<u32> = Some(86_400);

/// A scratch folder, with the data directory of a stopped node that has the template.
pub struct Site {
    dir: TempDir,
    /// The `ortet` that its nodes run.
    pub ortet: Ortet,
    config: Table,
    /// The vCPUs and MiB of a sandbox.
    pub guest_size: (u32, u32),
}

/// Dropping it stops the node.
pub struct Node {
    process: Child,
    pub client: Client,
    pub data_dir: PathBuf,
    key: String,
    counters: RefCell<Counters>,
}

impl Site {
    pub async fn prepare(ortet: Ortet, options: &Options, config: &Config) -> Result<Self> {
        let dir = TempDir::with_prefix_in("ortet-bench-", &options.scratch)
            .with_context(|| format!("cannot make a folder in {}", options.scratch.display()))?;
        let mut config = config.all.clone();
        // The benchmark has no business with the operator's listener, teams or repository.
        config.retain(|key, _| !["server", "quotas", "snapshot", "backend"].contains(&key));
        config.remove("runtime");
        if options.runtime == Runtime::Process {
            set(&mut config, "runtime", "default", "process");
            set(&mut config, "runtime", "allowed", vec!["process"]);
        }
        set(&mut config, "network", "egress", false);
        // It would flatter the groups that measure memory.
        set(&mut config, "sandbox", "set_aside", "never");
        set(&mut config, "templates", "build_base", options.image.is_none());
        let mut site = Self { dir, ortet, config, guest_size: (0, 0) };
        let node = site.serve_prepared(0)?;
        if let Some(image) = &options.image {
            site.run_client(&node, &["pull", "--name", TEMPLATE, "--", image])?;
        }
        let sandbox = node.started(TEMPLATE).await?;
        site.guest_size = sandbox.cpu_count.zip(sandbox.memory_mb).context("no size")?;
        node.clear().await?;
        Ok(site)
    }

    /// Runs a client command against `node`.
    pub fn run_client(&self, node: &Node, arguments: &[&str]) -> Result<()> {
        let mut command = self.ortet.command();
        command.args(arguments).stdout(Stdio::null());
        command.env("ORTET_URL", node.client.url().as_str()).env("ORTET_API_KEY", &node.key);
        ensure!(command.status()?.success(), "`ortet {}` failed", arguments.join(" "));
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A node of its own, that has the template and nothing else.
    pub async fn start(&self, name: &str, pool_size: u32) -> Result<Node> {
        self.start_with(self.config.clone(), name, pool_size).await
    }

    /// The same with no pool, where a sandbox is a VM unless it asks to be a container.
    pub async fn start_with_both_runtimes(&self, name: &str) -> Result<Node> {
        let mut config = self.config.clone();
        set(&mut config, "runtime", "allowed", vec!["vm", "process"]);
        self.start_with(config, name, 0).await
    }

    /// A node with no pool, and with these keys in the table `sandbox` of its config.
    pub async fn start_with_settings(&self, name: &str, keys: &[(&str, Value)]) -> Result<Node> {
        let mut config = self.config.clone();
        keys.iter().for_each(|(key, value)| set(&mut config, "sandbox", key, value.clone()));
        self.start_with(config, name, 0).await
    }

    /// A node with no pool that shares the site's repository. It has the template or nothing.
    pub fn start_on_repository(&self, name: &str, has_template: bool) -> Result<Node> {
        let (mut config, repository) = (self.config.clone(), self.path("repository"));
        self.copy_prepared(name, has_template)?;
        set(&mut config, "templates", "build_base", false);
        let store = ("snapshot_store".to_owned(), Value::from(&*repository.to_string_lossy()));
        set(&mut config, "backend", "posix_fs", Table::from_iter([store]));
        // A node makes one by itself only in some places, and the scratch folder may be anywhere.
        if !repository.exists() {
            let file = repository.with_extension("toml");
            fs::create_dir(&repository).and_then(|()| fs::write(&file, config.to_string()))?;
            let mut init = self.ortet.command();
            init.args(["init-repository", "--config"]).arg(file).stdout(Stdio::null());
            let made = init.arg("--data-dir").arg(self.path(name)).status()?;
            ensure!(made.success(), "cannot make a repository in {}", repository.display());
        }
        self.serve(config, name, 0)
    }

    /// Makes a data directory with the guest's kernel, and perhaps with the template.
    fn copy_prepared(&self, name: &str, with_template: bool) -> Result<()> {
        let (from, to) = (self.path("prepared"), self.path(name));
        fs::create_dir(&to)?;
        // A node that has only containers has no kernel.
        if from.join("guest").exists() {
            link_tree(&from.join("guest"), &to.join("guest"))?;
        }
        if !with_template {
            return Ok(());
        }
        for file in ["node.db", "node.db-wal"].into_iter().filter(|file| from.join(file).exists()) {
            fs::copy(from.join(file), to.join(file))?;
        }
        Ok(link_tree(&from.join("layers"), &to.join("layers"))?)
    }

    async fn start_with(&self, config: Table, name: &str, pool_size: u32) -> Result<Node> {
        self.copy_prepared(name, true)?;
        let node = self.serve(config, name, pool_size)?;
        node.started(TEMPLATE).await?;
        node.clear().await?;
        Ok(node)
    }

    /// Starts the node that made the template.
    pub fn serve_prepared(&self, pool_size: u32) -> Result<Node> {
        self.serve(self.config.clone(), "prepared", pool_size)
    }

    /// Starts a node on the data that it has, if any.
    fn serve(&self, mut config: Table, name: &str, pool_size: u32) -> Result<Node> {
        let data_dir = self.path(name);
        let [config_path, log] = ["toml", "log"].map(|kind| data_dir.with_extension(kind));
        set(&mut config, "sandbox", "pool_size", pool_size);
        // A burst on a small host is meant to queue, and not to be turned away.
        set(&mut config, "sandbox", "admission_wait_seconds", 600);
        fs::write(&config_path, config.to_string())?;
        let mut serve = self.ortet.command();
        serve.args(["serve", "--listen", "127.0.0.1:0", "--config"]).arg(config_path);
        serve.arg("--data-dir").arg(&data_dir);
        let mut process = serve.stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        let mut line = String::new();
        BufReader::new(process.stdout.take().context("no output")?).read_line(&mut line)?;
        let failure =
            || format!("no node started: {}", fs::read_to_string(&log).unwrap_or_default());
        let url = line.trim().strip_prefix("listening on ").with_context(failure)?;
        let key = fs::read_to_string(data_dir.join("api-key"))?.trim().to_owned();
        let client = Client::new(url, &key)?;
        Ok(Node { process, client, data_dir, key, counters: RefCell::default() })
    }
}

fn set(config: &mut Table, table: &str, key: &str, value: impl Into<Value>) {
    if let Value::Table(table) = config.entry(table).or_insert(Table::new().into()) {
        table.insert(key.into(), value.into());
    }
}

fn link_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    if !from.is_dir() {
        return fs::hard_link(from, to);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        link_tree(&from.join(&name), &to.join(&name))
    })
}

impl Node {
    pub async fn create(&self, template: &str, memory_mb: Option<u32>) -> Result<Sandbox> {
        let options = SandboxOptions { timeout: LIFETIME, memory_mb, ..SandboxOptions::default() };
        Ok(self.client.create(&NewSandbox { template_id: template.into(), options }).await?)
    }

    /// A sandbox that has given the result of its first command.
    pub async fn started(&self, template: &str) -> Result<Sandbox> {
        let sandbox = self.create(template, None).await?;
        self.first_command(&sandbox).await.map(|()| sandbox)
    }

    /// Children that have each given the result of their first command.
    pub async fn forked(&self, parent: &Sandbox, count: u32) -> Result<Vec<Sandbox>> {
        self.forked_as(parent, ForkRequest { count: Some(count), ..Default::default() }).await
    }

    /// The same for any kind of fork.
    pub async fn forked_as(&self, parent: &Sandbox, request: ForkRequest) -> Result<Vec<Sandbox>> {
        let children = self.fork(parent, request).await?;
        try_join_all(children.iter().map(|child| self.first_command(child))).await?;
        Ok(children)
    }

    /// Fails unless every child has started.
    pub async fn fork(&self, parent: &Sandbox, request: ForkRequest) -> Result<Vec<Sandbox>> {
        let request = ForkRequest { timeout: LIFETIME, ..request };
        let results = self.client.fork(&parent.sandbox_id, &request).await?.into_iter();
        results.map(|it| it.sandbox.with_context(|| format!("{:?}", it.error))).collect()
    }

    pub async fn pause(&self, sandbox: &Sandbox) -> Result<()> {
        Ok(self.client.pause(&sandbox.sandbox_id, &PauseRequest::default()).await?)
    }

    /// Adds a paused sandbox in the quickest way: a container that is paused with only its disk.
    pub async fn add_paused_container(&self) -> Result<()> {
        let runtime = Some(ortet_api::Runtime::Process);
        let options = SandboxOptions { timeout: LIFETIME, runtime, ..SandboxOptions::default() };
        let request = NewSandbox { template_id: TEMPLATE.into(), options };
        let sandbox = self.client.create(&request).await?;
        let disk_only = PauseRequest { memory: Some(false), ..PauseRequest::default() };
        Ok(self.client.pause(&sandbox.sandbox_id, &disk_only).await?)
    }

    /// Resumes a sandbox, and waits for the result of its first command.
    pub async fn resume(&self, sandbox: &Sandbox) -> Result<()> {
        let request = ConnectRequest { timeout: LIFETIME, ..ConnectRequest::default() };
        self.client.connect(&sandbox.sandbox_id, &request).await?;
        self.first_command(sandbox).await
    }

    pub async fn first_command(&self, sandbox: &Sandbox) -> Result<()> {
        self.run(sandbox, None, &Exec::new(FIRST_COMMAND[0], &FIRST_COMMAND[1..])).await.map(drop)
    }

    /// Runs a script as root.
    pub async fn sh(&self, sandbox: &Sandbox, script: &str) -> Result<()> {
        self.run(sandbox, Some("0"), &Exec::shell(script)).await.map(drop)
    }

    pub async fn run(&self, sandbox: &Sandbox, user: Option<&str>, exec: &Exec) -> Result<String> {
        let output = self.client.envd(sandbox).as_user(user).run(exec).await?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.exit.code == 0, "{:?} gave {}: {stderr}", exec.args, output.exit.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Gives the snapshot's id and what it cost.
    pub async fn snapshot(&self, sandbox: &Sandbox) -> Result<(String, CaptureStats)> {
        let taken = self.client.snapshot(&sandbox.sandbox_id, &SnapshotRequest::default()).await?;
        Ok((taken.snapshot_id, taken.capture.context("the node did not say what it cost")?))
    }

    pub async fn kill(&self, sandbox: &Sandbox) -> Result<()> {
        Ok(self.client.kill(&sandbox.sandbox_id).await?)
    }

    /// The mean of each stage that has run since the last call.
    pub async fn stages(&self) -> Result<Vec<Mean>> {
        let metrics = self.client.prometheus().await?;
        Ok(self.counters.borrow_mut().advance(&metrics))
    }

    /// Deletes all its sandboxes and snapshots.
    pub async fn clear(&self) -> Result<()> {
        let sandboxes = self.client.sandboxes(&SandboxQuery::default()).await?;
        try_join_all(sandboxes.iter().map(|it| self.client.kill(&it.sandbox_id))).await?;
        for snapshot in self.client.snapshots(&SnapshotQuery::default()).await? {
            self.client.delete_template(&snapshot.snapshot_id).await?;
        }
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.process), Signal::INT);
        let _ = self.process.wait();
        // The storage daemon holds this until it has unmounted.
        let _ = File::open(self.data_dir.join("blockd/daemon.lock")).map(|lock| lock.lock());
    }
}
