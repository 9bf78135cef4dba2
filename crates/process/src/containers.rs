//! One node's containers: starting them, and finding them again.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ortet_agent_proto::container::{Plan, Size, Task};
use ortet_net::SandboxNet;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::agents::Agents;
use crate::cgroup::{Cgroup, Cgroups, Limits};
use crate::container::HostResources;
use crate::criu::Criu;
use crate::disk::{self, Mounted};
use crate::dump::UnpackedDumps;
use crate::error::{Context, Error, Result, blocking};
use crate::launcher::{Launcher, open_process};
use crate::record::DiskRecord;
use crate::{Container, Exit, Record, Source, network, restore, seccomp};

/// What a node gives the runtime.
pub struct Options {
    /// A folder for the runtime's files. Its path also tells the node's containers from others'.
    pub dir: PathBuf,
    /// The agent, a static executable.
    pub agent: &'static [u8],
    /// The command line that runs CRIU. Without it, nothing is dumped or restored.
    pub criu: Option<Vec<OsString>>,
    /// The host's kind of processor.
    pub cpu_model: String,
}

/// A container to start.
pub struct Spec {
    /// Shows in the names of its cgroups.
    pub id: String,
    /// How many CPUs it may use.
    pub vcpus: u32,
    /// Its limit on memory.
    pub memory_mib: u32,
    /// The root disk first.
    pub disks: Vec<Disk>,
    /// Those that its dump has mounted, in that order. Others are [added](Container::mount) later.
    pub volumes: Vec<crate::Volume>,
    /// What it is connected to.
    pub net: Arc<SandboxNet>,
}

/// An ext4 image that no untrusted code could write block by block.
pub struct Disk {
    /// The file or block device.
    pub path: PathBuf,
    /// Its path in the container.
    pub mount: String,
    /// Whether writes are refused.
    pub read_only: bool,
}

/// What a dump depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// CRIU's major and minor version, as in `4.2`.
    pub criu: Option<String>,
    /// The host's processor. Running programs have already chosen which instructions to use by it.
    pub cpu_model: String,
    /// Which version of cgroups the container has mounted.
    pub cgroup_version: u8,
}

impl Origin {
    /// The same for all nodes that restore each other's dumps.
    pub fn class(&self) -> String {
        format!("process with cgroup v{} on {}", self.cgroup_version, self.cpu_model)
    }

    fn criu_version(&self) -> Vec<u32> {
        self.criu.iter().flat_map(|text| text.split('.')).flat_map(str::parse).collect()
    }
}

/// The process runtime of one node.
#[derive(Clone)]
pub struct Containers(Arc<Host>);

pub(crate) struct Host {
    pub(crate) launcher: Launcher,
    pub(crate) agents: Agents,
    pub(crate) scratch: UnpackedDumps,
    criu: Option<Criu>,
    cgroups: Cgroups,
    origin: Origin,
    filter: Vec<u8>,
    cpus: Vec<usize>,
    next_cpu: AtomicUsize,
}

impl Containers {
    /// This blocks.
    pub fn open(options: Options) -> Result<Self> {
        let cgroups = Cgroups::open(&options.dir)?;
        let launcher = Launcher::new(options.agent).doing("load the agent")?;
        let criu = options.criu.and_then(|argv| {
            let opened = Criu::open(argv, &launcher);
            opened.inspect_err(|error| tracing::warn!(%error, "cannot use CRIU")).ok()
        });
        let allowed = sched_getaffinity(None).doing("list the CPUs")?;
        let origin = Origin {
            criu: criu.as_ref().map(|criu| format!("{}.{}", criu.version[0], criu.version[1])),
            cpu_model: options.cpu_model,
            cgroup_version: cgroups.version(),
        };
        Ok(Self(Arc::new(Host {
            launcher,
            agents: Agents::open(&options.dir, options.agent).doing("store the agent")?,
            scratch: UnpackedDumps::default(),
            criu,
            cgroups,
            origin,
            filter: seccomp::filter(),
            cpus: (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect(),
            next_cpu: AtomicUsize::new(0),
        })))
    }

    /// What this node's dumps depend on.
    pub fn origin(&self) -> &Origin {
        &self.0.origin
    }

    /// Whether this node can restore a dump from there.
    pub fn check_can_restore(&self, made_on: &Origin) -> Result<()> {
        let here = self.origin();
        self.0.criu()?;
        if made_on.class() != here.class() {
            let (there, here) = (made_on.class(), here.class());
            return Err(Error::Unfit(format!("it was made on {there}, and this node is {here}")));
        }
        if made_on.criu_version() > here.criu_version() {
            let [there, here] = [made_on, here].map(|it| it.criu.clone().unwrap_or_default());
            return Err(Error::Unfit(format!(
                "it was made with CRIU {there}, and this node has {here}"
            )));
        }
        Ok(())
    }

    /// Starts a container on its disks, and returns once its agent listens. The root filesystem
    /// first grows to the size of its disk.
    pub async fn boot(&self, spec: Spec) -> Result<Container> {
        let host = self.0.clone();
        blocking(move || {
            let disk_bytes = disk::fill(&spec.disks[0].path).doing("size the root disk")?;
            let (resources, mut record) = host.prepare(&spec, host.agents.current.clone(), &[])?;
            let size = Size {
                cpus: spec.vcpus,
                memory_bytes: u64::from(spec.memory_mib) << 20,
                disk_bytes,
            };
            let task = Task::Boot { size, filter: host.filter.clone() };
            let plan = Plan { site: record.site(host.choose_cpus(spec.vcpus)), task };
            let mut init = fs::File::open("/dev/null")
                .and_then(|null| host.launcher.launch(&plan, null.into()))
                .doing("start the sandbox")?;
            record.pid = init.pid;
            let connected = network::namespace_of(init.pid)
                .and_then(|namespace| network::connect(&spec.net, &namespace, record.first_id()));
            // If the agent has failed, its own message says more. The cause may be the disk's
            // content.
            init.finish().map_err(Error::unclear("start the sandbox")).and(connected)?;
            Container::new(host, resources, record)
        })
        .await
    }

    /// Starts a container from a dump. It is frozen until it is thawed. It may have more disks than
    /// the dumped one had, after those.
    ///
    /// It is as if the dumped container had idled for `time` more. It must have had that much
    /// [idle time](Container::idle_time_in_dump), or a call will end late.
    pub async fn restore(&self, spec: Spec, source: Source, time: Duration) -> Result<Container> {
        let host = self.0.clone();
        blocking(move || restore::restore(host, spec, source, time)).await
    }

    /// Takes over a container that an earlier server left, and connects it to `net`.
    pub async fn adopt(&self, record: &Record, net: Arc<SandboxNet>) -> Result<Container> {
        let (host, record) = (self.0.clone(), record.clone());
        blocking(move || {
            let runs = || record.cgroup.members().contains(&record.pid);
            let ended = || Error::Ended(Exit::unseen());
            if open_process(record.pid).is_err() || !runs() {
                return Err(ended());
            }
            await_untraced(record.pid);
            let adopt = |disk: &DiskRecord| Mounted::adopt(disk.loop_number, disk.read_only);
            let disks: Result<Vec<_>, _> = record.disks.iter().map(adopt).collect();
            let namespace = network::namespace_of(record.pid);
            // Once the container has ended, its pid and its loop devices may belong to another.
            if !runs() {
                return Err(ended());
            }
            let disks = disks.doing("find the sandbox's disks")?;
            network::connect(&net, &namespace?, record.first_id())?;
            // The last server may have died in the middle of a dump.
            record.cgroup.narrow(record.limits).doing("limit the sandbox")?;
            Container::new(host, HostResources::new(record.cgroup.clone(), disks), record)
        })
        .await
    }

    /// Ends all of this node's containers but `keep`. This blocks.
    pub fn reap(&self, keep: &[Record]) {
        let all = self.0.cgroups.list().unwrap_or_default().into_iter();
        for cgroup in all.filter(|cgroup| !keep.iter().any(|kept| kept.cgroup.v2 == cgroup.v2)) {
            let disks = writable_disks(&cgroup);
            HostResources::new(cgroup, disks).end();
        }
        self.0.agents.remove_others(&keep.iter().map(|kept| &*kept.agent).collect::<Vec<_>>());
    }
}

impl Host {
    pub(crate) fn criu(&self) -> Result<&Criu> {
        self.criu.as_ref().ok_or(Error::NoCriu)
    }

    /// Mounts the disks, on the `preferred` loop devices if they are free, and makes the cgroups.
    /// The record lacks only a pid.
    pub(crate) fn prepare(
        &self,
        spec: &Spec,
        agent: PathBuf,
        preferred: &[u32],
    ) -> Result<(HostResources, Record)> {
        let mount = |(at, disk): (usize, &Disk)| {
            Mounted::new(&disk.path, disk.read_only, preferred.get(at).copied())
                .doing(format_args!("mount the disk for {}", disk.mount))
        };
        let mounted = spec.disks.iter().enumerate().map(mount).collect::<Result<Vec<_>>>()?;
        let disks = spec.disks.iter().zip(&mounted).map(|(disk, mounted)| DiskRecord {
            loop_number: mounted.number(),
            mount: disk.mount.clone(),
            read_only: disk.read_only,
        });
        let limits = Limits { memory_mib: spec.memory_mib.into(), cpus: spec.vcpus };
        let cgroup = self.cgroups.name(&spec.id);
        let volumes = spec.volumes.clone();
        let record = Record { cgroup, limits, pid: 0, agent, disks: disks.collect(), volumes };
        let resources = HostResources::new(record.cgroup.clone(), mounted);
        record
            .cgroup
            .create()
            .and_then(|()| record.cgroup.limit(limits))
            .doing("limit the sandbox")?;
        Ok((resources, record))
    }

    /// Programs count the CPUs that they may run on, so a container gets that many, in turn.
    pub(crate) fn choose_cpus(&self, count: u32) -> Vec<usize> {
        let count = self.cpus.len().min(count as usize);
        let first = self.next_cpu.fetch_add(count, Relaxed) % self.cpus.len();
        self.cpus.iter().cycle().skip(first).take(count).copied().collect()
    }
}

/// Waits until no CRIU traces the container. A CRIU can outlive the server that started it, and
/// leaves the container frozen when it exits. It is not this process's child, so this has to poll.
fn await_untraced(pid: u32) {
    const TIMEOUT: Duration = Duration::from_secs(120);
    let status = || fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let is_tracer = |line: &[u8]| line.starts_with(b"TracerPid:") && !line.ends_with(b"\t0");
    let began = Instant::now();
    while status().split(|byte| *byte == b'\n').any(is_tracer) && began.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A server that died in a capture may have left these held, and their writers cannot be killed.
fn writable_disks(cgroup: &Cgroup) -> Vec<Mounted> {
    // CRIU may be a member too, and it sees the host's mounts.
    let is_init =
        |pid: &u32| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it == b"init\0");
    let init = cgroup.members().into_iter().find(is_init);
    let mounts = init.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/mounts")).ok());
    let number = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [device, _, "ext4", options, ..] if options.starts_with("rw") => {
            device.strip_prefix("/dev/loop")?.parse().ok()
        }
        _ => None,
    };
    let mounts = mounts.unwrap_or_default();
    mounts.lines().filter_map(number).flat_map(|number| Mounted::adopt(number, false)).collect()
}
