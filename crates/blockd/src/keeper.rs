//! The daemon's first process, which holds what must outlive a crash of the second.
//!
//! ```text
//! keeper   the FUSE connection, the control socket, the notes; does next to nothing
//!   └─ worker   serves images and requests; forked anew when it dies
//! ```
//!
//! A guest is only ever killed by its FUSE connection closing. While the keeper holds that, the
//! requests that a dead worker had taken stay pending, and the kernel can send them again.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier, Session};
use ortet_store::{MAX_OPEN_CHUNKS, Registry};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::content::Table;
use crate::daemon::{self, WorkerResources};
use crate::files::mount;
use crate::fuse::ImageFs;
use crate::notes::Notes;
use crate::options::DaemonDir;
use crate::workers::Workers;
use crate::{Error, Options, Result};

/// The daemon gives up after this many workers in a row have died quickly. Otherwise a request that
/// crashes every worker would keep all guests waiting for ever.
const MAX_QUICK_DEATHS: u32 = 20;
const QUICK_DEATH: Duration = Duration::from_secs(1);

/// A daemon holds this lock for as long as it lives.
const DAEMON_LOCK: &str = "daemon.lock";

/// Runs the storage daemon until it has no image and no client. The process must then exit.
/// No other thread may be at work, since this forks.
///
/// Without a `registry`, layers that live in an image registry cannot be read.
pub fn run(options: Options, registry: Option<Arc<dyn Registry>>) -> Result<()> {
    let home = DaemonDir::open(&options.dir)?;
    // A daemon that is on its way out holds this until it has unmounted.
    let _only_daemon = home.lock(DAEMON_LOCK)?;
    protect_process();

    // The guests of an earlier daemon died with it, so what they wrote is of no use.
    let uppers = home.uppers();
    match fs::remove_dir_all(&uppers) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => fs::create_dir(&uppers),
    }
    .map_err(Error::file("empty", &uppers))?;

    let failed = |error| Error::file("serve", home.path())(error);
    let notes = Notes::create().map_err(failed)?;
    let (table, workers) = (Table::default(), Workers::default());
    let (_mount, session) = mount(&home.mount_point(), table.clone(), workers.clone())?;
    let (invalidator, names) = UnixStream::pair().map_err(failed)?;
    let (kernel, names_fd) = (session.notifier(), names.as_raw_fd());
    let invalidate = move || {
        let _ = (&names).write_all(b"\n");
        invalidate(&names, &kernel);
    };
    thread::Builder::new().spawn(invalidate).map_err(failed)?;
    // Wait until the thread has started. While it starts, it holds locks in Rust's runtime, and a
    // forked child would find them locked for ever.
    (&invalidator).read_exact(&mut [0]).map_err(failed)?;
    let _ = fs::remove_file(home.socket());
    let listener =
        UnixListener::bind(home.socket()).map_err(Error::file("listen in", home.path()))?;
    // The starter waits for a line here. It may be gone, which is no reason to stop.
    let _ = writeln!(io::stdout(), "listening");

    let (mut generation, mut quick_deaths) = (0, 0);
    loop {
        let began = Instant::now();
        let Some(worker) = fork().map_err(failed)? else {
            let resources = WorkerResources {
                generation,
                notes,
                table,
                workers,
                session,
                invalidator,
                listener,
            };
            // SAFETY: the thread that owns it is not in this process. With it closed here, the
            // worker notices if the keeper dies.
            unsafe { libc::close(names_fd) };
            work(&home, &options, registry, resources);
        };
        // For operators and tests. A full disk is no reason to stop.
        let _ = fs::write(home.path().join("pids"), format!("{} {worker}\n", std::process::id()));
        let status = rustix::io::retry_on_intr(|| waitpid(Some(worker), WaitOptions::empty()));
        let status = status.map_err(|errno| failed(errno.into()))?.map(|(_, status)| status);
        match status.and_then(|status| status.exit_status()) {
            Some(0) => return Ok(()),
            Some(_) => return Err(failed(io::Error::other("its worker gave up"))),
            None => tracing::error!("the storage daemon's worker died: {status:?}"),
        }
        quick_deaths = if began.elapsed() < QUICK_DEATH { quick_deaths + 1 } else { 0 };
        if quick_deaths == MAX_QUICK_DEATHS {
            return Err(failed(io::Error::other("its worker keeps dying")));
        }
        resend(&session).map_err(|error| {
            failed(io::Error::other(format!("riding through takes Linux 6.9: {error}")))
        })?;
        generation += 1;
    }
}

/// Every guest on the node depends on these processes. Both measures are optional.
fn protect_process() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let _ = fs::write("/proc/self/oom_score_adj", "-900");
}

/// Blocks until no daemon runs in the folder `dir`, and its mount is gone.
pub fn wait_for_exit(dir: &std::path::Path) -> Result<()> {
    DaemonDir::open(dir)?.lock(DAEMON_LOCK).map(drop)
}

/// Gives the child's pid, or `None` in the child.
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the only other thread runs `invalidate`, which takes no lock but the allocator's, and the
    // C library makes that one safe to fork under.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

fn work(
    home: &DaemonDir,
    options: &Options,
    registry: Option<Arc<dyn Registry>>,
    resources: WorkerResources,
) -> ! {
    // A thread that unwound would leave its guest's request unanswered.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // Once there are threads, each growth of the table of open files stalls for milliseconds. So
    // it is grown now, to hold the cache's files too.
    let _ = rustix::io::fcntl_dupfd_cloexec(&resources.listener, MAX_OPEN_CHUNKS.into());
    let outcome = daemon::serve(home, options, registry, resources);
    let outcome = outcome.inspect_err(|error| eprintln!("error: {error}"));
    std::process::exit(outcome.is_err().into())
}

/// Has the kernel queue again the requests that were read and not answered.
fn resend(session: &Session<ImageFs>) -> io::Result<()> {
    const FUSE_NOTIFY_RESEND: u32 = 7;
    let header = [16, FUSE_NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes).concat();
    File::from(session.as_fd().try_clone_to_owned()?).write_all(&header)
}

/// Has the kernel drop each named file and its pages. The kernel first waits for the file's pending
/// lookups, which the worker answers. So the keeper makes this call: a worker that was killed
/// during it could never exit.
fn invalidate(mut names: &UnixStream, kernel: &Notifier) {
    for name in BufReader::new(names).lines().map_while(io::Result::ok) {
        // This fails if the kernel never knew the name.
        let _ = kernel.inval_entry(INodeNo::ROOT, name.as_ref());
        let _ = names.write_all(b"\n");
    }
}
