//! Keeps user processes still around a capture, without their noticing.
//!
//! A clone's processes must not run before it has its own randomness and the right time. The cgroup
//! freezer would see to that, but it interrupts system calls as a signal does: a blocked write comes
//! back short, and `epoll_wait` with `EINTR`. So nothing is done to the processes. They are only
//! kept off the CPUs, by a thread that spins on each at the highest priority.
//!
//! ```text
//!            Hold                        Rehearse
//!   free ──────────────► held ────────────────────► rehearsing
//!    ▲                    │                              │
//!    └── Release, Wake ───┘◄──────────── Wake ───────────┘
//! ```
//!
//! A held process may be anywhere in the kernel, with any lock. The event loop could wait for such a
//! lock for ever, so it stands still too, and the first CPU's spinner takes the host's orders. After
//! a `Wake`, the event loop takes the new identity before it does anything else.
//!
//! A guest without user processes needs no spinners. Its event loop only starts nothing meanwhile.
//! Nor does a container, which the host freezes from outside.

mod container;
mod port;
mod scheduler;
mod spinners;

use std::net::TcpListener;

use ortet_agent_proto::control::Identity;
use ortet_agent_proto::hold::Answer;
use rustix::fs::OFlags;
use tokio::io::Interest;

use self::port::{Port, Request};
use self::spinners::Spinners;
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::system::Isolation;
use crate::system::cgroup::Cgroups;
use crate::{system, web};

/// Follows the host's orders for as long as the guest lives.
pub async fn serve(guest: &Guest, listener: TcpListener) -> Result<()> {
    const LISTEN: &str = "listen on the hold port";
    let cgroups = match &guest.system.isolation {
        Isolation::Machine(cgroups) => cgroups,
        Isolation::Container(it) => {
            return container::serve(guest, it, listener).await.doing(LISTEN);
        }
    };
    let kill_switch = cgroups.sandbox.open("cgroup.kill", OFlags::WRONLY);
    let port = kill_switch.and_then(|switch| Port::new(listener, switch)).doing(LISTEN)?;
    let activity = port.activity().and_then(|fd| system::register(fd, Interest::READABLE));
    let activity = activity.doing(LISTEN)?;
    let spinners = Spinners::start(port, cgroups.clone())?;
    loop {
        let request = spinners.port().next(false);
        match request {
            Some(request) => carry_out(guest, cgroups, &spinners, request).await,
            None => activity.readable().await.doing(LISTEN)?.clear_ready(),
        }
    }
}

async fn carry_out(guest: &Guest, cgroups: &Cgroups, spinners: &Spinners, mut request: Request) {
    if request == Request::Hold {
        request = hold(guest, cgroups, spinners);
    }
    if request != Request::Rehearse {
        spinners.end_rehearsal();
        guest.system.clock.start();
    }
    let outcome = match request {
        Request::Wake => {
            let identity = web::parse(spinners.port().identity());
            async { take_identity(guest, identity?).await }.await
        }
        Request::Rehearse => rehearse_wake(guest, spinners).await,
        Request::Hold | Request::Release => Ok(()),
    };
    match outcome {
        Ok(()) => spinners.port().answer(Answer::Done),
        Err(error) => spinners.port().fail(&error),
    }
}

/// Blocks the event loop until a request ends the hold, and gives that request.
fn hold(guest: &Guest, cgroups: &Cgroups, spinners: &Spinners) -> Request {
    // Reading the counters now lets a clone tell its own incidents from its parent's, without work
    // at restore.
    guest.system.incident_watcher.look();
    guest.system.clock.stop();
    let launching = guest.processes.is_launching();
    if launching || cgroups.has_user_processes() {
        return spinners.hold(!launching);
    }
    let mut port = spinners.port();
    loop {
        port.answer(Answer::Done);
        if let Some(request) = port.next(true).filter(|request| *request != Request::Hold) {
            return request;
        }
    }
}

/// Takes the paths that a wake takes, so that an emulator has translated them by then.
async fn rehearse_wake(guest: &Guest, spinners: &Spinners) -> Result<()> {
    spinners.port().rehearse_wake().doing("rehearse a wake")?;
    let identity = serde_json::to_vec(&*guest.identity()).unwrap_or_default();
    guest.set_identity(web::parse(&identity)?);
    guest.connections.drop_all().await;
    Ok(())
}

async fn take_identity(guest: &Guest, identity: Identity) -> Result<()> {
    let (system, hostname, drives) =
        (&guest.system, identity.hostname.clone(), identity.mounts.clone());
    if !system.disk.is_open() {
        system::machine::enter_root_disk(system)?;
        crate::spool::prepare();
    }
    if guest.identity().sandbox_id != identity.sandbox_id {
        system.incident_watcher.forget();
    }
    let is_first = identity.system.as_ref().is_some_and(|it| guest.places.set_default(it));
    guest.set_identity(identity);
    crate::published_env::publish(guest);
    guest.connections.drop_all().await;
    system.filesystems.thaw().await?;
    system.set_hostname(&hostname)?;
    if is_first && let Isolation::Machine(_) = system.isolation {
        system::plain_machine::prepare();
    }
    for drive in drives {
        if system.attach(&drive)? {
            guest.places.show_to_systemd(drive.path).await?;
        }
    }
    Ok(())
}
