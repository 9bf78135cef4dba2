//! Runs CRIU, and talks to it.

mod log;
mod rpc;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use ortet_agent_proto::container::{CRIU_KERNEL_FACTS, CRIU_MOUNTS, IDS, Plan, Site, Task};
use prost::Message;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags};

pub(crate) use self::log::Failure;
use crate::launcher::{Launched, Launcher, packet_sockets};

/// The file in a folder of images that CRIU logs to.
pub(crate) const LOG: &str = "criu.log";

/// The level at which the log names each process.
const LOG_LEVEL: i32 = 3;

/// A dump holds the content of each open file that has no name any more, up to this size.
const MAX_UNLINKED_BYTES: u32 = 1 << 30;

/// How long CRIU may be silent. Copying 64 GiB takes less.
const TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) struct Criu {
    argv: Vec<OsString>,
    /// Without these, CRIU would probe the kernel at every run, for longer than a dump takes.
    kernel_facts: Vec<u8>,
    /// Major and minor.
    pub(crate) version: [u32; 2],
}

/// One run of CRIU. Dropping it makes CRIU give up: a dump leaves the container as it was.
pub(crate) struct Session {
    socket: OwnedFd,
    pub(crate) process: Launched,
    /// CRIU opens it through our `/proc`.
    images: Option<File>,
    /// Whether CRIU waits for the answer to a notification.
    waiting: bool,
}

/// How far CRIU has come.
pub(crate) enum Progress {
    /// It waits, at the stage of this name. The pid is that of a restored PID 1, or zero.
    At(String, u32),
    Done,
    Failed(Failure),
}

impl Criu {
    pub(crate) fn open(mut argv: Vec<OsString>, launcher: &Launcher) -> io::Result<Self> {
        // The host's own settings and plugins are for the host's own CRIU.
        let no_plugins = format!("--libdir={CRIU_MOUNTS}");
        argv.extend(["--no-default-config", &no_plugins, "swrk"].map(Into::into));
        let mut criu = Self { argv, kernel_facts: Vec::new(), version: [0; 2] };
        let mut session = criu.start(launcher, Site::default())?;
        let ask = |kind| rpc::Request {
            kind,
            keep_open: Some(true),
            features: Some(rpc::Features {}),
            ..rpc::Request::default()
        };
        let mut answer = |kind| match session.send(&ask(kind)).and_then(|()| session.receive()) {
            Ok(response) if response.success => Ok(response),
            Ok(_) => Err(io::Error::other("it does not work with this kernel")),
            Err(error) => session.process.finish().and(Err(error)),
        };
        answer(rpc::FEATURE_CHECK)?;
        let version = answer(rpc::VERSION)?.version.unwrap_or_default();
        criu.version = [version.major, version.minor];
        criu.kernel_facts =
            fs::read(format!("/proc/{}/root{CRIU_KERNEL_FACTS}", session.process.pid))?;
        Ok(criu)
    }

    fn start(&self, launcher: &Launcher, site: Site) -> io::Result<Session> {
        let (socket, theirs) = packet_sockets()?;
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT))?;
        let task = Task::Criu { argv: self.argv.clone(), kernel_facts: self.kernel_facts.clone() };
        let process = launcher.launch(&Plan { site, task }, theirs)?;
        Ok(Session { socket, process, images: None, waiting: false })
    }

    /// Begins to dump the frozen container whose PID 1 is `pid`. `mounts` has the path in the
    /// container of each of the mounts in its plan.
    pub(crate) fn dump(
        &self,
        launcher: &Launcher,
        (pid, cgroup): (u32, &Path),
        mounts: &[String],
        images: &Path,
    ) -> io::Result<Session> {
        let external = mounts.iter().enumerate().skip(1);
        let options = rpc::Options {
            pid: Some(pid),
            leave_running: Some(true),
            freeze_cgroup: Some(cgroup.to_string_lossy().into_owned()),
            link_remap: Some(true),
            ghost_limit: Some(MAX_UNLINKED_BYTES),
            external: external.map(|(position, path)| format!("mnt[{path}]:m{position}")).collect(),
            ..common_options()
        };
        self.start(launcher, Site::default())?.begin(rpc::DUMP, options, images)
    }

    /// Begins to restore a container. CRIU starts in its cgroups, so that no process has to move.
    pub(crate) fn restore(
        &self,
        launcher: &Launcher,
        site: Site,
        images: &Path,
    ) -> io::Result<Session> {
        let external = (1..site.mounts.len()).map(|at| format!("mnt[m{at}]:{CRIU_MOUNTS}/{at}"));
        let options = rpc::Options {
            root: Some(format!("{CRIU_MOUNTS}/0")),
            external: external.collect(),
            ..common_options()
        };
        self.start(launcher, site)?.begin(rpc::RESTORE, options, images)
    }
}

/// The network's devices and the cgroups are ours to make, anew for each copy.
fn common_options() -> rpc::Options {
    rpc::Options {
        tcp_established: Some(true),
        file_locks: Some(true),
        log_level: Some(LOG_LEVEL),
        log_file: Some(LOG.into()),
        notify_scripts: Some(true),
        manage_cgroups_mode: Some(rpc::IGNORE_CGROUPS),
        empty_ns: Some(libc::CLONE_NEWNET.unsigned_abs()),
        network_lock: Some(rpc::SKIP_NETWORK_LOCK),
        ..rpc::Options::default()
    }
}

/// Whether the image of this name describes the user namespace.
pub(crate) fn is_user_namespace(name: &str) -> bool {
    name.starts_with("userns-")
}

/// That image, with the container's ids moved to `first_id`. All other images hold the ids that
/// the container itself sees.
pub(crate) fn with_first_id(image: &[u8], first_id: u32) -> io::Result<Vec<u8>> {
    let map = vec![rpc::Extent { inside: 0, outside: first_id, count: IDS }];
    with_entry(image, &rpc::UserNamespace { uid_map: map.clone(), gid_map: map })
}

/// Whether the image of this name holds the monotonic clock and the boot clock.
pub(crate) fn is_time_namespace(name: &str) -> bool {
    name.starts_with("timens-")
}

/// That image, with both clocks advanced.
pub(crate) fn with_later_clocks(image: &[u8], by: Duration) -> io::Result<Vec<u8>> {
    let mut clocks: rpc::TimeNamespace = entry_of(image)?;
    for clock in [&mut clocks.monotonic, &mut clocks.boot] {
        let time = Duration::from_secs(clock.seconds) + Duration::from_nanos(clock.nanos) + by;
        (clock.seconds, clock.nanos) = (time.as_secs(), time.subsec_nanos().into());
    }
    with_entry(image, &clocks)
}

/// Whether the image of this name describes a thread.
pub(crate) fn is_task(name: &str) -> bool {
    name.starts_with("core-")
}

/// Whether that image has a timer of `alarm` or `setitimer` that counts real time.
pub(crate) fn has_alarm(image: &[u8]) -> io::Result<bool> {
    let timers = entry_of::<rpc::Task>(image)?.process.and_then(|process| process.timers);
    Ok(timers.is_some_and(|timers| timers.real != rpc::IntervalTimer::default()))
}

/// An image has two magic numbers, and then its entry with its length.
fn entry_of<T: Message + Default>(image: &[u8]) -> io::Result<T> {
    Ok(T::decode(image.get(12..).ok_or(ErrorKind::InvalidData)?)?)
}

fn with_entry(image: &[u8], entry: &impl Message) -> io::Result<Vec<u8>> {
    let (magic, entry) = (image.get(..8).ok_or(ErrorKind::InvalidData)?, entry.encode_to_vec());
    let length = u32::try_from(entry.len()).map_err(io::Error::other)?;
    Ok([magic, &length.to_le_bytes(), &entry].concat())
}

impl Session {
    fn begin(mut self, kind: i32, mut options: rpc::Options, images: &Path) -> io::Result<Self> {
        options.images_dir_fd = self.images.insert(File::open(images)?).as_raw_fd();
        self.send(&rpc::Request { kind, options: Some(options), ..rpc::Request::default() })?;
        Ok(self)
    }

    /// Lets CRIU go on to its next stage.
    pub(crate) fn advance(&mut self) -> io::Result<Progress> {
        if std::mem::take(&mut self.waiting) {
            let notify_success = Some(true);
            self.send(&rpc::Request { kind: rpc::NOTIFY, notify_success, ..Default::default() })?;
        }
        let response = match self.receive() {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                return self.process.finish().and(Err(error));
            }
            other => other?,
        };
        if let (rpc::NOTIFY, Some(notify)) = (response.kind, response.notify) {
            self.waiting = true;
            return Ok(Progress::At(notify.stage, notify.pid));
        }
        if response.success {
            tracing::trace!(log = %self.log(), "CRIU succeeded");
            return Ok(Progress::Done);
        }
        let log = self.log();
        tracing::debug!(%log, "CRIU failed");
        Ok(Progress::Failed(Failure::read(&log).unwrap_or_else(|| {
            let reason = response.message.unwrap_or_else(|| "CRIU gave no reason".into());
            Failure { pid: None, began: false, reason }
        })))
    }

    /// The folder that it works on.
    pub(crate) fn images(&self) -> Option<std::path::PathBuf> {
        self.images.as_ref().map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()).into())
    }

    fn log(&self) -> String {
        let read =
            |folder: &File| fs::read(format!("/proc/self/fd/{}/{LOG}", folder.as_raw_fd())).ok();
        String::from_utf8_lossy(&self.images.as_ref().and_then(read).unwrap_or_default()).into()
    }

    fn send(&self, request: &rpc::Request) -> io::Result<()> {
        let bytes = request.encode_to_vec();
        Ok(retry_on_intr(|| rustix::net::send(&self.socket, &bytes, SendFlags::NOSIGNAL))
            .map(drop)?)
    }

    fn receive(&self) -> io::Result<rpc::Response> {
        let mut buffer = [0; 8192];
        match retry_on_intr(|| rustix::net::recv(&self.socket, &mut buffer, RecvFlags::empty()))? {
            (0, _) => Err(io::Error::new(ErrorKind::UnexpectedEof, "CRIU ended without an answer")),
            (length, _) => Ok(rpc::Response::decode(&buffer[..length])?),
        }
    }
}
