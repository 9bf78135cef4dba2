//! `ortet serve`: a node with its HTTP server, until a signal stops it.

use std::fs::DirBuilder;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ortet_node::{Node, Programs, Shutdown};
use ortet_server::Server;
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::{NodeArgs, logging};

pub const PROGRAMS: Programs =
    Programs { agent: include_bytes!(concat!(env!("OUT_DIR"), "/agent")), storage_daemon };

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    node: NodeArgs,
    /// The address of the API and the proxy [default: server.listen, or 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        let mut config = self.node.config()?;
        config.server.listen = self.listen.unwrap_or(config.server.listen);
        prepare_process()?;

        let data_dir = &self.node.data_dir;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(data_dir)
            .with_context(|| format!("cannot create the data directory {}", data_dir.display()))?;
        let node_config = config.node();
        let scheme = config.server.scheme();
        // Before the node, so that a busy port is found before any sandbox is touched.
        let server = Server::bind(config.server, data_dir).await?;
        let node = Node::start(node_config, data_dir, PROGRAMS).await?;
        let stop = stop_signal()?;
        // Nobody may be reading, and that is no reason to stop.
        let _ = writeln!(std::io::stdout(), "listening on {scheme}://{}", server.local_addr());

        let stopping = node.clone();
        server.run(node, async move { stopping.shutdown(stop.await).await }).await;
        Ok(())
    }
}

/// Runs this very executable, even if its file has been replaced or removed.
fn storage_daemon(options: &ortet_blockd::Options) -> Command {
    let mut command = Command::new("/proc/self/exe");
    let options = serde_json::to_string(options).expect("the data directory's name is UTF-8");
    command.arg0("ortet").args(["blockd", &options]).env_remove("ORTET_API_KEY");
    command
}

/// Readies this process for running VMs.
pub fn prepare_process() -> Result<()> {
    ensure!(geteuid().is_root(), "a node makes namespaces and mounts; run it as root, with sudo");
    logging::start()?;
    // Each sandbox takes several descriptors, and each of its connections two more.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")
}

fn stop_signal() -> Result<impl Future<Output = Shutdown>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {
                tracing::info!("stopping, and pausing all sandboxes");
                Shutdown::PauseSandboxes
            }
            _ = terminate.recv() => {
                tracing::info!("stopping; sandboxes run on for the next server to adopt");
                Shutdown::LeaveSandboxes
            }
        }
    })
}
