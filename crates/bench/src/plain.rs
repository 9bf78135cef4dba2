//! The two baselines: the template's disk as a plain file, booted, warmed and saved by the VMM alone.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ortet_agent_client::{Agent, Command, Dial, Freeze, Identity};
use ortet_agent_proto::link;
use ortet_api::client::Exec;
use ortet_net::{Network, Policy, SandboxNet};
use ortet_store::Images;
use ortet_vmm::baseline::{Baseline, Begin, Kind, Plain, Prepared};
use ortet_vmm::{Disk, Folders, Nic, VmSpec};
use tokio::net::TcpStream;

use crate::node::{FIRST_COMMAND, Node, Site, TEMPLATE};
use crate::setup::Config;

pub struct Baselines {
    vmm: Baseline,
    network: Network,
    guest: ortet_boot::Guest,
    identity: Identity,
    size: (u32, u32),
    /// Has their disk and what they are restored from.
    pub dir: PathBuf,
}

/// A VM whose network is made, and whose VMM is yet to start.
pub struct Unstarted(Prepared, Agent);

pub struct Guest {
    pub vm: Plain,
    agent: Agent,
}

struct AgentLink(SandboxNet);

#[async_trait::async_trait]
impl Dial for AgentLink {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.0.connect_agent(port).await
    }
}

impl Baselines {
    pub async fn prepare(site: &Site, node: &Node, config: &Config) -> Result<Self> {
        let dir = site.path("baselines");
        std::fs::create_dir(&dir)?;
        let sandbox = node.started(TEMPLATE).await?;
        let facts = node.run(&sandbox, None, &Exec::shell("id -u; pwd; echo $PATH")).await?;
        let [user, workdir, path] = facts.lines().collect::<Vec<_>>()[..] else {
            anyhow::bail!("the guest describes itself as {facts:?}");
        };
        let identity = Identity {
            default_user: user.into(),
            default_workdir: Some(workdir.into()),
            env: [("PATH".into(), path.into())].into(),
            ..Identity::default()
        };
        copy_disk(site, node, config.storage.frontend, &dir.join("disk")).await?;
        node.clear().await?;

        let network = ortet_net::Config { egress: false, pool: 0, ..Default::default() };
        let guest_dir = node.data_dir.join("guest");
        let baselines = Self {
            vmm: Baseline::new(&config.vmm, &Folders::new(&node.data_dir, &config.guest))?,
            network: Network::start(&network).await?,
            guest: ortet_boot::prepare(&config.guest, &guest_dir, &site.ortet.agent()?)?,
            identity,
            size: site.guest_size,
            dir,
        };
        for kind in [Kind::Stock, Kind::Bare] {
            let (ram, state) = (baselines.file(kind, "ram"), baselines.file(kind, "state"));
            baselines.boot(kind, &ram).await?.vm.save(&state).await?;
        }
        // So that writing them back does not fall into a measurement.
        rustix::fs::syncfs(File::open(&baselines.dir)?)?;
        Ok(baselines)
    }

    fn file(&self, kind: Kind, what: &str) -> PathBuf {
        self.dir.join(format!("{kind:?}.{what}"))
    }

    /// A guest as warm as a template's. All share one disk, which is why it is left flushed, and why
    /// they run nothing that writes to it.
    pub async fn boot(&self, kind: Kind, ram: &Path) -> Result<Guest> {
        File::create(ram)?.set_len(u64::from(self.size.1) << 20)?;
        let begin = Begin::Boot(&self.guest.kernel, &self.guest.initramfs);
        let guest = self.unstarted(kind, ram.into(), &begin).await?.start().await?;
        guest.agent.wait_ready().await?;
        guest.agent.init(&self.identity).await?;
        guest.first_command().await?;
        guest.agent.freeze(Freeze::Disks).await?;
        guest.agent.thaw(Freeze::Disks).await?;
        guest.agent.disconnect();
        guest.agent.metrics().await?;
        Ok(guest)
    }

    pub async fn restore(&self, kind: Kind) -> Result<Unstarted> {
        self.unstarted(kind, self.file(kind, "ram"), &Begin::Restore(&self.file(kind, "state")))
            .await
    }

    async fn unstarted(&self, kind: Kind, ram: PathBuf, begin: &Begin<'_>) -> Result<Unstarted> {
        let net = self.network.create("baseline", &Policy::default()).await?;
        let disk = |path, read_only| Disk { path, read_only, limit: None };
        let nic = |link: &link::Link| Nic { tap: link.tap.into(), mac: link.guest_mac };
        let spec = VmSpec {
            id: "baseline".into(),
            vcpus: self.size.0,
            memory_mib: self.size.1,
            ram,
            ram_map: ortet_vmm::RamMap::default(),
            disks: vec![
                disk(self.dir.join("disk"), false),
                disk(self.guest.modules_image.clone(), true),
            ],
            spare_disks: 0,
            nics: vec![nic(&link::USER), nic(&link::AGENT)],
            netns: net.netns()?,
        };
        Ok(Unstarted(
            self.vmm.prepare(kind, spec, begin)?,
            Agent::new(Arc::new(AgentLink(net)), ortet_agent_proto::VERSION),
        ))
    }
}

/// Writes out the root disk of the node's one sandbox.
pub(crate) async fn copy_disk(
    site: &Site,
    node: &Node,
    frontend: ortet_blockd::Frontend,
    to: &Path,
) -> Result<()> {
    let daemon = crate::blocks::daemon(site, &node.data_dir, frontend).await?;
    let holdings = daemon.holders().await?;
    let stack = &holdings.first().and_then(|it| it.disks.first()).context("no disk is open")?.1;
    let image = Images::new(&node.data_dir.join("layers")).open(&stack.layers)?;
    let (file, mut buffer) = (File::create(to)?, vec![0; 1 << 20]);
    file.set_len(stack.size)?;
    for range in image.data_ranges() {
        for offset in range.clone().step_by(buffer.len()) {
            let part = &mut buffer[..usize::try_from((range.end - offset).min(1 << 20))?];
            image.read(offset, part)?;
            file.write_all_at(part, offset)?;
        }
    }
    Ok(())
}

impl Unstarted {
    async fn start(self) -> Result<Guest> {
        Ok(Guest { vm: self.0.start().await?, agent: self.1 })
    }

    /// Starts the VMM, and waits for the result of the guest's first command.
    pub async fn started(self) -> Result<Guest> {
        let guest = self.start().await?;
        guest.first_command().await.map(|()| guest)
    }
}

impl Guest {
    pub async fn first_command(&self) -> Result<()> {
        self.run(&FIRST_COMMAND).await
    }

    pub async fn run(&self, argv: &[&str]) -> Result<()> {
        let command =
            Command { argv: argv.iter().map(|&word| word.into()).collect(), ..Command::default() };
        let exit = self.agent.spawn(command).await?.wait(|_, _| {}).await?;
        ensure!(exit.success(), "{argv:?} gave {exit} in a baseline");
        Ok(())
    }
}
