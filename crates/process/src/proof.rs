//! Proves that containers work on this host: one boots on an empty disk, is dumped, and is restored.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use ortet_agent_client::{Agent, BoxError, Dial, Identity, full};
use ortet_net::{Network, Policy, SandboxNet};
use tokio::net::TcpStream;

use crate::{Container, Containers, Disk, Finding, Options, Source, Spec};

type Result<T> = std::result::Result<T, BoxError>;

const DISK_BYTES: u64 = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);
const WITHOUT_CRIU: &str = "Sandboxes still start and run, and disk-only snapshots and fresh forks \
                            work, but nothing can be paused, snapshotted or forked with its processes";

/// Whether a container starts, and whether `criu` brings one back. This needs root, and works in a
/// folder of its own in `scratch`.
pub async fn prove(
    scratch: &Path,
    agent: &'static [u8],
    criu: Option<Vec<OsString>>,
) -> Vec<Finding> {
    let has_criu = criu.is_some();
    let finding = |name, outcome, required| Finding { name, outcome, required };
    let (setup, mut container) = match with_timeout(TestSetup::boot(scratch, agent, criu)).await {
        Ok(booted) => booted,
        Err(error) => return vec![finding("container", Err(error.to_string()), true)],
    };
    let restored = match has_criu {
        true => with_timeout(setup.dump_and_restore(&mut container)).await,
        false => Err("no CRIU that works is here; `ortet setup` fetches one".into()),
    };
    container.kill().await;
    let version = setup.containers.origin().criu.clone().unwrap_or_default();
    let restored = restored
        .map(|()| format!("CRIU {version} has dumped a container and restored it"))
        .map_err(|error| format!("{error}. {WITHOUT_CRIU}"));
    let started = Ok("one has started and answered".into());
    vec![finding("container", started, true), finding("criu", restored, false)]
}

async fn with_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| format!("the container did not answer in {} s", TIMEOUT.as_secs());
    tokio::time::timeout(TIMEOUT, work).await.map_err(late)?
}

struct TestSetup {
    containers: Containers,
    network: Network,
    /// What the first container's agent is told, and has only in its memory.
    secret: String,
    dir: tempfile::TempDir,
}

struct Link(Arc<SandboxNet>);

#[async_trait::async_trait]
impl Dial for Link {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.0.connect_agent(port).await
    }
}

impl TestSetup {
    async fn boot(
        scratch: &Path,
        agent: &'static [u8],
        criu: Option<Vec<OsString>>,
    ) -> Result<(Self, Container)> {
        let dir = tempfile::TempDir::with_prefix_in("ortet-doctor-", scratch)?;
        let closed = ortet_net::Config { egress: false, pool: 0, ..Default::default() };
        let setup = Self {
            containers: Containers::open(Options {
                dir: dir.path().into(),
                agent,
                criu,
                cpu_model: String::new(),
            })?,
            network: Network::start(&closed).await?,
            secret: format!("{:032x}", fastrand::u128(..)),
            dir,
        };
        make_disk(&setup.path("first"))?;
        let (spec, agent) = setup.spec("first").await?;
        let container = setup.containers.boot(spec).await?;
        agent.wait_ready().await?;
        let env = [("SECRET".into(), setup.secret.clone())].into();
        agent.init(&Identity { env, ..Identity::default() }).await?;
        Ok((setup, container))
    }

    async fn dump_and_restore(&self, first: &mut Container) -> Result<()> {
        first.freeze().await?;
        let dump = first.dump().await?;
        first.hold_disks().await?;
        fs::copy(self.path("first"), self.path("second"))?;
        first.thaw().await?;
        let memory = File::create(self.path("memory"))?;
        memory.set_len(dump.size())?;
        dump.for_each(|offset, bytes| memory.write_all_at(bytes, offset))?;

        let (spec, agent) = self.spec("second").await?;
        let image = Source::Image(self.path("memory"));
        let mut second = self.containers.restore(spec, image, Duration::ZERO).await?;
        let answer = async {
            second.thaw().await?;
            let reply = agent.envd(http::Request::get("/envs").body(full(""))?).await?;
            Result::Ok(reply.into_body().collect().await?.to_bytes())
        };
        let answer = answer.await;
        second.kill().await;
        match String::from_utf8_lossy(&answer?).contains(&self.secret) {
            true => Ok(()),
            false => Err("a restored container has lost its memory".into()),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A container on the disk `name`, and a client for its agent.
    async fn spec(&self, name: &str) -> Result<(Spec, Agent)> {
        let net = Arc::new(self.network.create_wired(name, &Policy::default()).await?);
        let agent = Agent::new(Arc::new(Link(net.clone())), ortet_agent_proto::VERSION);
        let disks = vec![Disk { path: self.path(name), mount: "/".into(), read_only: false }];
        Ok((
            Spec { id: name.into(), vcpus: 1, memory_mib: 128, disks, volumes: Vec::new(), net },
            agent,
        ))
    }
}

fn make_disk(path: &Path) -> Result<()> {
    File::create(path)?.set_len(DISK_BYTES)?;
    let mut mke2fs = Command::new("mke2fs");
    mke2fs.env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin");
    let ran = mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096"]).arg(path).output();
    let ran =
        ran.map_err(|error| format!("cannot run mke2fs, of the package e2fsprogs: {error}"))?;
    match ran.status.success() {
        true => Ok(()),
        false => Err(format!("mke2fs failed: {}", String::from_utf8_lossy(&ran.stderr)).into()),
    }
}
