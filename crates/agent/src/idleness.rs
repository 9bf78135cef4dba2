//! Tells the host whether anything can happen in the guest before it is next spoken to, and when.
//!
//! Whatever is not known to wait counts as work. In a container this covers only the agent's own
//! business, since the host looks at the processes itself.

use std::fs;
use std::time::Duration;

use ortet_agent_proto::control::Idle;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};

use crate::error::{Result, blocking};
use crate::guest::Guest;
use crate::system::Isolation;
use crate::system::cgroup::Cgroups;

/// Looking at more threads than this would itself be work.
const MAX_THREADS: usize = 1024;

const CLOCK_SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

/// The calls that have no timeout, or one that `/proc/timer_list` shows.
const LISTED_WAITS: [i64; 24] = [
    libc::SYS_clock_nanosleep,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_epoll_wait,
    libc::SYS_fcntl,
    libc::SYS_flock,
    libc::SYS_futex,
    libc::SYS_futex_waitv,
    libc::SYS_mq_timedreceive,
    libc::SYS_msgrcv,
    libc::SYS_nanosleep,
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_pause,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigsuspend,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_select,
    libc::SYS_semop,
    libc::SYS_wait4,
    libc::SYS_waitid,
];

/// The calls that wait for input on a descriptor. That may have a timeout, which no list shows.
const READS: [i64; 6] = [
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
];

/// The timers that the kernel sets for itself.
const KERNEL_TIMERS: [&str; 10] = [
    "dl_task_timer",
    "hrtick",
    "inactive_task_timer",
    "sched_cfs_period_timer",
    "sched_cfs_slack_timer",
    "sched_rt_period_timer",
    "sync_timer_callback",
    "tick_nohz_handler",
    "tick_sched_timer",
    "watchdog_timer_fn",
];

/// `None` if the guest is at work.
pub async fn look(guest: &Guest) -> Result<Option<Idle>> {
    if guest.processes.has_commands() || guest.connections.has_tunnels() {
        return Ok(None);
    }
    let isolation = guest.system.isolation.clone();
    let idle = blocking(move || {
        Ok(match isolation {
            Isolation::Machine(cgroups) => of_machine(&cgroups),
            Isolation::Container(_) => of_container(),
        })
    })
    .await?;
    Ok(idle.map(|idle| Idle { has_programs: !guest.system.programs.is_empty(), ..idle }))
}

fn of_container() -> Option<Idle> {
    let names = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.file_name());
    let processes = names.filter(|name| name.to_str().is_some_and(|it| it.parse::<u32>().is_ok()));
    Some(Idle { is_vacant: processes.count() == 1 && !has_watches()?, ..Idle::default() })
}

fn of_machine(cgroups: &Cgroups) -> Option<Idle> {
    // The host can advance no other clock.
    fs::read_to_string(CLOCK_SOURCE).ok().filter(|it| matches!(it.trim(), "tsc" | "kvm-clock"))?;
    if !cgroups.has_user_processes() {
        return Some(Idle { is_vacant: !has_watches()?, ..Idle::default() });
    }
    let sleepers = || -> Option<Vec<_>> {
        let threads = cgroups.user_threads().ok().filter(|all| all.len() <= MAX_THREADS)?;
        threads.into_iter().map(Sleeper::of).collect()
    };
    let before = sleepers()?;
    before.iter().try_for_each(|sleeper| sleeper.has_no_hidden_timeout()?.then_some(()))?;
    // A program may wait for an asynchronous request in `poll`.
    (!is_using_a_disk(&fs::read_to_string("/proc/diskstats").ok()?)).then_some(())?;
    let next_timer = next_timer(&fs::read_to_string("/proc/timer_list").ok()?)?;
    // A thread that has run meanwhile may have been between two timers.
    (sleepers()? == before).then_some(Idle { next_timer, ..Idle::default() })
}

/// The twelfth column of `/proc/diskstats` counts the requests under way.
fn is_using_a_disk(statistics: &str) -> bool {
    statistics.lines().any(|line| line.split_whitespace().nth(11) != Some("0"))
}

/// Whether a client has the agent watch a folder.
fn has_watches() -> Option<bool> {
    let mut open = fs::read_dir("/proc/self/fd").ok()?.flatten();
    Some(open.any(|it| fs::read_link(it.path()).is_ok_and(|it| it == *"anon_inode:inotify")))
}

/// A thread that sleeps, and that a signal could wake.
#[derive(PartialEq)]
struct Sleeper {
    thread: Pid,
    process: Pid,
    /// How often it has gone to sleep.
    sleeps: u64,
}

impl Sleeper {
    fn of(thread: Pid) -> Option<Self> {
        let status = read(thread, "status")?;
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        field("State:").filter(|state| state.starts_with('S'))?;
        let process = Pid::from_raw(field("Tgid:")?.parse().ok()?)?;
        Some(Self { thread, process, sleeps: field("voluntary_ctxt_switches:")?.parse().ok()? })
    }

    fn has_no_hidden_timeout(&self) -> Option<bool> {
        let call = read(self.thread, "syscall")?;
        let mut words = call.split(' ');
        let number = words.next()?.parse().ok()?;
        if !READS.contains(&number) {
            return Some(LISTED_WAITS.contains(&number));
        }
        let descriptor = i32::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        let process = pidfd_open(self.process, PidfdFlags::empty()).ok()?;
        let file = pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()?;
        let terminal_has_one = tcgetattr(&file).is_ok_and(|modes| {
            !modes.local_modes.contains(LocalModes::ICANON)
                && modes.special_codes[SpecialCodeIndex::VTIME] != 0
        });
        Some(!terminal_has_one && !matches!(socket_timeout(&file, Timeout::Recv), Ok(Some(_))))
    }
}

fn read(thread: Pid, name: &str) -> Option<String> {
    let id = thread.as_raw_pid();
    let bytes = fs::read(format!("/proc/{id}/task/{id}/{name}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The time until the first timer in `/proc/timer_list` that may be a program's, if there is one.
/// `None` if the text is not understood.
fn next_timer(list: &str) -> Option<Option<Duration>> {
    let mut lines = list.strip_prefix("Timer List Version: ")?.lines();
    let mut times = Vec::new();
    while let Some(line) = lines.next() {
        // ` #0: <address>, function, S:01`, and then ` # expires at ... [in 5 to 9 nsecs]`.
        let Some(timer) = line.strip_prefix(" #") else { continue };
        let function = timer.split(", ").nth(1)?;
        let left: i64 = lines.next()?.split_once("[in ")?.1.split(' ').next()?.parse().ok()?;
        if !KERNEL_TIMERS.contains(&function) {
            times.push(Duration::from_nanos(left.try_into().unwrap_or(0)));
        }
    }
    Some(times.into_iter().min())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(timers: &[(&str, i64)]) -> String {
        let entry = |(function, left): &(&str, i64)| {
            format!(
                " #0: <000000002a8f7696>, {function}, S:01\n \
                 # expires at 24101536000000-24101536000000 nsecs [in {left} to {left} nsecs]\n"
            )
        };
        let entries: String = timers.iter().map(entry).collect();
        format!(
            "Timer List Version: v0.10\ncpu: 0\n clock 0:\nactive timers:\n{entries} clock 1:\n"
        )
    }

    #[test]
    fn every_timer_counts_but_those_known_to_be_the_kernels() {
        let next = |timers| next_timer(&list(timers)).unwrap().map(|it| it.as_nanos());
        assert_eq!(next(&[("tick_nohz_handler", 4)]), None);
        assert_eq!(next(&[("dl_task_timer", 4), ("it_real_fn", 9), ("unheard_of", 7)]), Some(7));
        assert_eq!(next(&[("hrtimer_wakeup", -3)]), Some(0));
    }

    #[test]
    fn a_list_that_is_cut_inside_a_timer_never_gives_a_later_time() {
        let whole = list(&[("hrtimer_wakeup", 70)]);
        let (from, to) = (whole.find(" #0").unwrap() + 2, whole.find(" to 70").unwrap());
        for end in from..to {
            let found = next_timer(&whole[..end]);
            assert!(found.is_none_or(|next| next.is_some_and(|it| it.as_nanos() <= 70)), "{end}");
        }
    }
}
