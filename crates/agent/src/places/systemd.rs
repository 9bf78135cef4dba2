//! Boots the image's systemd as the first process of new namespaces, as a container manager does.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::process::Pid;

use crate::error::{Code, Context, Result};
use crate::place::Place;
use crate::spawn::Spawn;
use crate::system::Placement;
use crate::system::cgroup::Cgroups;
use crate::users::Users;

const PROGRAMS: [&CStr; 2] = [c"/usr/lib/systemd/systemd", c"/lib/systemd/systemd"];

const ARGUMENTS: [&CStr; 10] = [
    c"/sbin/init",
    // The console is the host's log, and nobody types there.
    c"--show-status=no",
    c"systemd.firstboot=off",
    c"systemd.mask=console-getty.service",
    c"systemd.mask=getty.target",
    // The guest's devices are set up already. udev would rename its network card.
    c"systemd.mask=systemd-udevd.service",
    c"systemd.mask=systemd-udevd-control.socket",
    c"systemd.mask=systemd-udevd-kernel.socket",
    c"systemd.mask=systemd-udev-trigger.service",
    // It would wait for a network that it does not manage.
    c"systemd.mask=systemd-networkd-wait-online.service",
];

/// With this, systemd leaves the disks alone when it shuts down.
const ENVIRONMENT: [&CStr; 1] = [c"container=ortet"];

const SETTLE_LIMIT: Duration = Duration::from_secs(60);

/// This blocks.
pub(super) fn boot(cgroups: &Cgroups) -> Result<Place> {
    const BOOT: &str = "boot systemd";
    let cgroup = cgroups.begin_system()?;
    let null = File::options().read(true).write(true).open("/dev/null").doing(BOOT)?;
    let spawn = Spawn {
        programs: &PROGRAMS.map(CString::from),
        argv: &ARGUMENTS.map(CString::from),
        env: &ENVIRONMENT.map(CString::from),
        cwd: c"/",
        user: &Users::load().find("0")?,
        stdio: [null.as_fd(); 3],
        terminal: false,
        place: Placement::Init(cgroup.as_fd()),
    };
    let child = spawn.start().doing(BOOT)?;
    if let Some(error) = child.failure {
        return Err(error).doing(BOOT);
    }
    let pid = Pid::from_raw(child.pid.cast_signed()).expect("a child has a pid");
    let (place, deadline) = (Place::of(pid).doing(BOOT)?, Instant::now() + SETTLE_LIMIT);
    // systemd must empty the cgroup that it started in, so no command may start there. The kernel
    // has no event for a process's move.
    while !place.cgroup()?.ends_with("/init.scope") {
        if !place.is_running() || Instant::now() > deadline {
            return Err(Code::FailedPrecondition.error("systemd has not started"));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(place)
}
