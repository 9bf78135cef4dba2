//! A node of the run's own, whose `base` template is the suite's root filesystem.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use ortet_api::client::Client;
use ortet_api::{Runtime, SandboxQuery};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Dropping it stops the node, and deletes its data.
pub struct Node {
    pub client: Client,
    pub runtime: Runtime,
    process: Child,
    data: TempDir,
}

impl Node {
    /// The node's config and log go to `results`.
    pub fn start(
        binary: &Path,
        runtime: Runtime,
        root_filesystem: &Path,
        results: &Path,
    ) -> Result<Self> {
        fs::create_dir_all(results)?;
        let (config, log) = (results.join("node.toml"), results.join("node.log"));
        fs::write(&config, settings(runtime, root_filesystem))?;
        let data = TempDir::with_prefix("ortet-compare-")?;
        if runtime == Runtime::Process {
            let mut setup = Command::new(binary);
            setup.args(["setup", "--config"]).arg(&config).arg("--data-dir").arg(data.path());
            ensure!(setup.status().context("cannot run ortet")?.success(), "there is no CRIU");
        }
        let mut serve = Command::new(binary);
        serve.args(["serve", "--listen", "127.0.0.1:0", "--config"]).arg(config);
        serve.arg("--data-dir").arg(data.path()).env_remove("ORTET_API_KEY");
        // In a group of its own, it gets no signal that is meant for this process.
        serve.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut process = serve.stderr(File::create(&log)?).spawn().context("cannot run ortet")?;
        let mut line = String::new();
        BufReader::new(process.stdout.take().context("ortet has no output")?)
            .read_line(&mut line)?;
        let url = line.trim().strip_prefix("listening on ").with_context(|| {
            format!("the node did not start: {}", fs::read_to_string(&log).unwrap_or_default())
        })?;
        let client = Client::new(url, fs::read_to_string(data.path().join("api-key"))?.trim())?;
        Ok(Self { client, runtime, process, data })
    }

    pub async fn describe(&self) -> Result<String> {
        let node = self.client.nodes().await?.pop().context("the node does not list itself")?;
        Ok(match self.runtime {
            Runtime::Vm => format!("ortet {} on {} ({})", node.version, node.vmm, node.accelerator),
            Runtime::Process => format!("ortet {} on the process runtime", node.version),
        })
    }

    /// Spares the node pausing them when it stops.
    pub async fn delete_sandboxes(&self) -> Result<()> {
        for sandbox in self.client.sandboxes(&SandboxQuery::default()).await? {
            self.client.kill(&sandbox.sandbox_id).await?;
        }
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.process), Signal::INT);
        let _ = self.process.wait();
        // The storage daemon holds this until it has unmounted.
        let _ = File::open(self.data.path().join("blockd/daemon.lock")).map(|lock| lock.lock());
    }
}

/// The defaults, but offline and patient with a busy host.
fn settings(runtime: Runtime, root_filesystem: &Path) -> String {
    let variable = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let quoted = |path: &Path| toml::Value::from(path.display().to_string());
    // The nested host has one CPU.
    let small = std::env::var_os("ORTET_TEST_NESTED")
        .map(|_| "sandbox.cpu_count = 1\nsandbox.pool_size = 0");
    format!(
        "network.egress = false\n\
         runtime = {{ default = '{runtime}', allowed = ['{runtime}'] }}\n\
         sandbox.agent_timeout_seconds = 300\n\
         sandbox.frozen_after_seconds = 300\n\
         sandbox.admission_wait_seconds = 300\n\
         image.base.tar = {}\n\
         guest.cache_dir = {}\n\
         vmm.backend = '{}'\n\
         storage.frontend = '{}'\n\
         {}\n{}\n",
        quoted(root_filesystem),
        quoted(&crate::test_cache().join("kernel")),
        variable("ORTET_TEST_VMM", "auto"),
        variable("ORTET_TEST_FRONTEND", "auto"),
        small.unwrap_or_default(),
        variable("ORTET_TEST_CONFIG", ""),
    )
}
