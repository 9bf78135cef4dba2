//! Freezes a cgroup so that no system call notices, in the processes that run on afterwards and in
//! the copies that CRIU restores. For x86-64 and cgroup v2. Every function blocks.
//!
//! The kernel stops a thread as a signal would, and CRIU loses part of what the kernel needs to go
//! on. So each frozen thread is traced for a moment, and its registers are changed:
//!
//! | The thread was in | Left alone, it would | Instead it |
//! |---|---|---|
//! | `epoll_wait`, `semop`, `recv` with a timeout | get `EINTR` | makes the call again |
//! | a `write` that had moved some bytes | get a short count | moves the rest, in a stub |
//! | a call with a relative timeout | get `EINTR`, or start over | waits for the rest, in a stub |
//! | `pause`, while CRIU works | miss the end that a signal gives it | see [`Calls::put_back`] |
//!
//! All state is in the threads themselves. A server that is killed while a cgroup is frozen can
//! call [`freeze`] again, and then [`thaw`].

mod call;
mod calls;
mod descriptor;
mod error;
mod fix_up;
mod group;
mod locks;
mod memory;
mod plan;
mod procfs;
mod sleep;
mod stub;
mod survey;
mod terminal;
mod timeout;
mod tracee;
mod transfer;
mod wait;

use std::path::Path;
use std::time::{Duration, Instant};

pub use self::calls::Calls;
pub use self::error::Error;
use self::error::Result;
use self::fix_up::fix_up;
use self::group::Group;
use self::survey::{Obstacle, Survey};

/// How long to wait for a passing obstacle to go away, such as a `vfork` whose child is about to
/// call `exec`.
const OBSTACLE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a thread gets to come out of the kernel, where it may be waiting for a slow disk.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(15);
/// The same, when the cgroup stays frozen whether or not the thread comes out.
const SHORT_KERNEL_TIMEOUT: Duration = Duration::from_secs(2);

/// Freezes the cgroup, which may be frozen already, and arranges for each interrupted call to go
/// on. After an error the cgroup is thawed.
pub fn freeze(cgroup: &Path) -> Result<Calls> {
    let group = Group(cgroup);
    let deadline = Instant::now() + OBSTACLE_TIMEOUT;
    let mut pause = Duration::from_micros(500);
    loop {
        let obstacle = match try_to_freeze(group) {
            Ok(Ok(calls)) => return Ok(calls),
            Ok(Err(obstacle)) => obstacle,
            Err(error) => {
                let _ = group.set_frozen(false);
                return Err(error);
            }
        };
        group.set_frozen(false)?;
        if !obstacle.reason.may_pass() || Instant::now() >= deadline {
            return Err(Error::Refused(obstacle.to_string()));
        }
        // No event tells that a tracer has left, or that a child has called `exec`.
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
}

fn try_to_freeze(group: Group) -> Result<Result<Calls, Obstacle>> {
    let mut survey = Survey::take(group)?;
    if let Some(obstacle) = survey.obstacle.take() {
        return Ok(Err(obstacle));
    }
    let (calls, obstacle) = fix_up(group, &survey, KERNEL_TIMEOUT)?;
    Ok(obstacle.map_or(Ok(calls), Err))
}

/// Like [`freeze`], but the cgroup stays frozen even if some thread's call cannot be mended.
pub fn freeze_anyway(cgroup: &Path) -> Result<()> {
    let group = Group(cgroup);
    let survey = Survey::take(group).unwrap_or_default();
    let _ = fix_up(group, &survey, SHORT_KERNEL_TIMEOUT);
    group.set_frozen(true)
}

/// Lets the cgroup run on.
pub fn thaw(cgroup: &Path) -> Result<()> {
    Group(cgroup).set_frozen(false)
}

/// Whether the cgroup has been frozen, and not thawed since.
pub fn is_frozen(cgroup: &Path) -> Result<bool> {
    Group(cgroup).is_frozen()
}
