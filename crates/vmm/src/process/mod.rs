//! A VMM's process: watching it, finding it again, and reading from its jail.
//!
//! A guest may have taken over its VMM, so all that comes from one is checked and bounded.

mod console;
mod parent;
mod vitals;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use console::{Console, printable};
use futures_util::future::BoxFuture;
pub(crate) use parent::{Parent, ParentProgram};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};
use rustix::process::{self as sys, Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::AbortHandle;
pub use vitals::{Vitals, time_starved};

use crate::error::Context;
use crate::jail::{Cgroup, Cgroups, MAX_STATE_BYTES};
use crate::{Error, Exit, Result, VmRecord, host};

/// Where either VMM is controlled, in its jail.
pub(crate) const CONTROL_SOCKET: &str = "run/control";
/// Where either VMM writes a capture's device state, in its jail.
pub(crate) const CAPTURED_STATE: &str = "run/state";

/// Long enough to capture all of a large guest on a busy host.
const REPLY_TIMEOUT: Duration = Duration::from_secs(300);
/// After the connection to a VMM breaks, how long to wait for the process to exit. If it does, the
/// exit is reported as the cause.
const EXIT_GRACE: Duration = Duration::from_secs(5);
const KILL_TIMEOUT: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };
const MAX_PROC_FILE_BYTES: u64 = 32 << 20;

/// Owns a VMM's process, and kills it when dropped.
pub(crate) struct Process {
    handle: Arc<Handle>,
    /// Changes with each output, and holds the exit once the process and its cgroup are gone.
    updates: watch::Receiver<Option<Exit>>,
    watcher: AbortHandle,
    detached: bool,
}

/// Gives access to a VMM's process, and never to a later process that reuses its pid.
pub(crate) struct Handle {
    pid: u32,
    start_time: u64,
    pidfd: OwnedFd,
    proc_dir: File,
}

impl Process {
    /// Takes charge of a VMM that has just started.
    pub(crate) fn watch(
        pid: u32,
        parent: Parent,
        console: Console,
        cgroup: Cgroup,
    ) -> Result<Self> {
        match Handle::open(pid) {
            Ok(handle) => Ok(Self::new(handle, Some(parent), console, cgroup)),
            Err(error) => {
                cgroup.kill();
                Err(error).doing("find the VMM in /proc")
            }
        }
    }

    /// Takes charge of the process that `record` names, even if only its exit is left to collect.
    pub(crate) fn adopt(record: &VmRecord, cgroups: &Cgroups) -> Result<Self> {
        let handle = Handle::find_even_ended(record).ok_or(Error::Gone(record.pid))?;
        let parent = handle.parent();
        let (witness, console_fd) = match &parent {
            Some(parent) => (parent, Parent::CONSOLE_FD),
            None if handle.is_running() => (&handle, Console::KEPT_FD),
            None => return Err(Error::Exited(handle.exit(String::new()))),
        };
        let console = witness.take_fd(console_fd).and_then(Console::reopen);
        let console = console.doing("reopen the VMM's console")?;
        let cgroup =
            cgroups.of_process(&witness.read_proc("cgroup").doing("find the VMM's cgroup")?);
        Ok(Self::new(handle, parent.map(|parent| Parent::new(parent.pidfd)), console, cgroup))
    }

    fn new(handle: Handle, parent: Option<Parent>, console: Console, cgroup: Cgroup) -> Self {
        let handle = Arc::new(handle);
        let (sender, updates) = watch::channel(None);
        let follow = follow(handle.clone(), parent, console, cgroup, sender);
        let watcher = tokio::spawn(follow).abort_handle();
        Self { handle, updates, watcher, detached: false }
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.handle
    }

    /// Is marked as changed whenever the VMM prints something.
    pub(crate) fn output(&self) -> watch::Receiver<impl Sized + Send + Sync + use<>> {
        self.updates.clone()
    }

    pub(crate) fn exited(&self) -> BoxFuture<'static, Exit> {
        let mut updates = self.updates.clone();
        Box::pin(async move {
            let exit = updates.wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
            match exit {
                Some(exit) => exit,
                // It was detached.
                None => std::future::pending().await,
            }
        })
    }

    /// Runs requests to the VMM. If they fail because the process has ended, the error is that
    /// exit.
    pub(crate) async fn ask<T>(&self, exchange: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            outcome = tokio::time::timeout(REPLY_TIMEOUT, exchange) => outcome,
            exit = self.exited() => return Err(Error::Exited(exit)),
        };
        match outcome.doing("get an answer from the VMM")? {
            Err(error @ Error::Io { .. }) => {
                let exit = tokio::time::timeout(EXIT_GRACE, self.exited()).await;
                Err(exit.map_or(error, Error::Exited))
            }
            other => other,
        }
    }

    pub(crate) async fn kill(&self) {
        self.handle.kill();
        self.exited().await;
    }

    pub(crate) fn detach(mut self) {
        self.detached = true;
        self.watcher.abort();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.detached {
            self.handle.kill();
        }
    }
}

/// Drains the console until the process ends, then clears up after it.
async fn follow(
    handle: Arc<Handle>,
    parent: Option<Parent>,
    mut console: Console,
    cgroup: Cgroup,
    updates: watch::Sender<Option<Exit>>,
) {
    // SAFETY: the descriptor is borrowed, so it stays open and the same.
    match unsafe { AsyncFd::register_with_interest(handle.pidfd.as_fd(), Interest::READABLE) } {
        Ok(ended) => loop {
            tokio::select! {
                () = console.read() => updates.send_modify(|_| ()),
                _ = ended.readable() => break,
            }
        },
        Err(error) => {
            tracing::error!(pid = handle.pid, %error, "cannot watch a VMM, so it is killed");
            handle.kill();
        }
    }
    let console = console.last_lines();
    let _ = tokio::task::spawn_blocking(move || {
        let _ = await_end(&handle.pidfd);
        let exit = handle.exit(console);
        parent.inspect(Parent::release);
        cgroup.remove();
        updates.send_replace(Some(exit));
    })
    .await;
}

/// Waits until a process that has been told to end has. This blocks.
pub(crate) fn await_end(pidfd: &OwnedFd) -> io::Result<()> {
    let mut ended = [PollFd::new(pidfd, PollFlags::IN)];
    Ok(rustix::io::retry_on_intr(|| poll(&mut ended, Some(&KILL_TIMEOUT))).map(drop)?)
}

impl Handle {
    fn open(pid: u32) -> io::Result<Self> {
        let number = Pid::from_raw(pid.cast_signed().max(0)).ok_or(io::ErrorKind::NotFound)?;
        let pidfd = sys::pidfd_open(number, PidfdFlags::empty())?;
        let (proc_dir, start_time) = open_proc(pid)?;
        Ok(Self { pid, start_time, pidfd, proc_dir })
    }

    /// The process that `record` names, if it still runs.
    pub(crate) fn find(record: &VmRecord) -> Option<Self> {
        Self::find_even_ended(record).filter(Self::is_running)
    }

    /// The process that `record` names, unless it has been reaped.
    fn find_even_ended(record: &VmRecord) -> Option<Self> {
        let handle = Self::open(record.pid).ok()?;
        let same = handle.start_time == record.start_time && host::boot_id() == record.boot_id;
        same.then_some(handle)
    }

    /// The VMM's [`Parent`], unless that was killed or the VMM was started without one.
    fn parent(&self) -> Option<Self> {
        let parent_pid = || stat_field::<u32>(&self.read_proc("stat").ok()?, 4);
        let parent = Self::open(parent_pid()?).ok()?;
        // Asked again, since the pid may have gone to another process before it was opened.
        (Parent::runs_as(parent.pid) && parent_pid()? == parent.pid).then_some(parent)
    }

    /// The exit status of a process that has ended.
    fn exit(&self, console: String) -> Exit {
        let (code, signal) = self.exit_status().map_or((None, None), |it| (it.code(), it.signal()));
        Exit { code, signal, console }
    }

    pub(crate) fn record(&self, vmm: &str, memory_mib: u32) -> VmRecord {
        let Self { pid, start_time, .. } = *self;
        VmRecord { pid, start_time, boot_id: host::boot_id(), vmm: vmm.into(), memory_mib }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid
    }

    pub(crate) fn is_running(&self) -> bool {
        let mut ended = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ended, Some(&Timespec::default()))) == Ok(0)
    }

    fn kill(&self) {
        // This fails only if it has ended.
        let _ = sys::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// A copy of one of the VMM's descriptors, which could be anything.
    pub(crate) fn take_fd(&self, fd: i32) -> io::Result<OwnedFd> {
        Ok(sys::pidfd_getfd(&self.pidfd, fd, PidfdGetfdFlags::empty())?)
    }

    /// Opens a file under `/proc/<pid>`.
    pub(crate) fn open_proc(&self, name: &str) -> io::Result<File> {
        open_in(&self.proc_dir, name)
    }

    pub(crate) fn read_proc(&self, name: &str) -> io::Result<String> {
        let bytes = read_bounded(self.open_proc(name)?, MAX_PROC_FILE_BYTES)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Finds a path in the jail without following links, and without opening what is there.
    pub(crate) fn locate(&self, path: &str) -> io::Result<File> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(rustix::fs::openat2(self.open_proc("root")?, path, flags, Mode::empty(), resolve)?
            .into())
    }

    /// Opens a regular file that the VMM wrote.
    pub(crate) fn open_output(&self, path: &str) -> io::Result<File> {
        self.open_regular(path, OFlags::RDONLY)
    }

    /// Opens for writing a file of the jail's `/run` that the VMM writes too, or makes it.
    pub(crate) fn open_shared(&self, path: &str) -> io::Result<File> {
        // This follows no link, and `run` is not one.
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(self.open_proc("root")?, path, flags, Mode::empty()) {
            Err(rustix::io::Errno::EXIST) => self.open_regular(path, OFlags::WRONLY)?,
            made => made?.into(),
        };
        rustix::fs::fchmod(&file, Mode::from_raw_mode(0o666))?;
        Ok(file)
    }

    fn open_regular(&self, path: &str, access: OFlags) -> io::Result<File> {
        let found = self.locate(path)?;
        if !found.metadata()?.is_file() {
            return Err(io::Error::other(format!("/{path} is not a regular file")));
        }
        // Without waiting for a lease that the VMM may hold on it.
        let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::open(reopen_path(&found), flags, Mode::empty())?.into())
    }

    /// Removes a file from the jail's `/run`.
    pub(crate) fn remove_output(&self, path: &str) -> io::Result<()> {
        // Root owns the folder that holds `run`, so the VMM cannot have made that a link.
        Ok(rustix::fs::unlinkat(self.open_proc("root")?, path, AtFlags::empty())?)
    }

    /// The device state that the VMM has just written.
    pub(crate) fn captured_state(&self) -> Result<Vec<u8>> {
        self.open_output(CAPTURED_STATE)
            .and_then(|file| read_bounded(file, MAX_STATE_BYTES))
            .doing("read the captured device state")
    }

    pub(crate) async fn connect(&self) -> io::Result<UnixStream> {
        let found = self.locate(CONTROL_SOCKET)?;
        if !found.metadata()?.file_type().is_socket() {
            return Err(io::Error::other(format!("/{CONTROL_SOCKET} is not a socket")));
        }
        UnixStream::connect(reopen_path(&found)).await
    }
}

/// A path that leads to the very file that `file` is.
pub(crate) fn reopen_path(file: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn open_in(dir: &File, name: &str) -> io::Result<File> {
    Ok(rustix::fs::openat(dir, name, OFlags::CLOEXEC, Mode::empty())?.into())
}

/// A process's folder in `/proc`, and its start time.
fn open_proc(pid: u32) -> io::Result<(File, u64)> {
    let dir = File::open(format!("/proc/{pid}"))?;
    let stat = read_bounded(open_in(&dir, "stat")?, MAX_PROC_FILE_BYTES)?;
    let start_time = stat_field(&String::from_utf8_lossy(&stat), 22);
    Ok((dir, start_time.ok_or(io::ErrorKind::InvalidData)?))
}

/// A field of `/proc/<pid>/stat`, by its number in the manual.
fn stat_field<T: std::str::FromStr>(stat: &str, number: usize) -> Option<T> {
    // The process chooses its own name, which ends at the last parenthesis.
    stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse().ok()
}

fn read_bounded(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(64 << 10);
    if file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {limit} bytes")));
    }
    Ok(bytes)
}
