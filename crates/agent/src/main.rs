//! PID 1 in an ortet guest. It needs nothing from the image: no shell, no libc, no init system.
//!
//! ```text
//!  host ── control port ──► control ──► system    boot, mounts, network, cgroups
//!      │                        ├─────► archive   layers, COPY, export
//!      │                        └─────► trust     the authority of the host's proxy
//!      ├── hold port ─────► hold                  still processes, new randomness and time
//!      └── envd port ─────► envd ─────► process   commands, terminals, their output
//!                               ├─────► files and watches
//!                               └─────► places    systemd and services, which both can enter
//! ```
//!
//! `system::machine` boots a VM, and `container` makes a container. All else is the same in both.
//!
//! One thread runs the event loop and owns all state. Whatever may wait on a filesystem or on a
//! user's process goes to a pool of threads, so the loop can always answer the host.

mod accounts;
mod archive;
mod connections;
mod container;
mod control;
mod envd;
mod error;
mod guest;
mod hold;
mod idleness;
mod login;
mod place;
mod places;
mod process;
mod published_env;
mod server;
mod spawn;
mod spool;
mod system;
mod trust;
mod users;
mod web;

use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use error::{Context, Result};
use ortet_agent_proto::container::LAUNCHER;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    let result =
        match arguments.as_slice() {
            [name] if name == LAUNCHER => container::serve_launches(),
            _ if std::process::id() == 1 => run(),
            [helper, .., module] if helper == system::modules::HELPER => {
                system::modules::load_on_demand(&module.to_string_lossy())
            }
            _ => Err(error::Code::InvalidArgument
                .error("this program runs only as PID 1 of an ortet guest")),
        };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error.report();
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    // SAFETY: mallopt only sets a parameter, and no other thread exists yet. With an arena for each
    // thread, memory that one has freed would be of no use to the others.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let (system, listeners) = match system::container::size() {
        Some(size) => {
            system::container::drop_fault_handlers();
            container::boot(size).inspect(|_| spool::prepare())?
        }
        None => system::machine::boot()?,
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(system::MAX_THREADS)
        .thread_stack_size(system::STACK_BYTES)
        // Idle threads never exit. Their timeout would wake an idle guest, and a thread's exit
        // would kill any command that it started with `PR_SET_PDEATHSIG`.
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .build()
        .doing("start the event loop")?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        // The first thread is made now, so that snapshots hold it and no clone waits for it.
        error::blocking(|| Ok(())).await?;
        let guest = Rc::new(guest::Guest::new(system));
        let (reap, watch_incidents) =
            (guest.processes.reap(), guest.system.incident_watcher.follow_exits());
        let system::Listeners { control, envd, hold } = listeners;
        let (serve, hold) = (server::serve(&guest, control, envd), hold::serve(&guest, hold));
        tokio::try_join!(hold, reap, watch_incidents, serve, container::follow_commands(&guest))
            .map(drop)
    })
}
