//! When the call of a frozen thread will end by itself, and how to let time pass for it.
//!
//! A deadline needs no help, since it follows its clock. But a restored thread would wait for all
//! that was left of a relative timeout, so that is shortened to end when it would have.

#![expect(non_upper_case_globals, reason = "the numbers of system calls have libc's names")]

use std::io;
use std::time::Duration;

use libc::{
    SYS_accept, SYS_accept4, SYS_clock_nanosleep, SYS_epoll_pwait, SYS_epoll_pwait2,
    SYS_epoll_wait, SYS_fcntl, SYS_flock, SYS_futex, SYS_msgrcv, SYS_nanosleep, SYS_open,
    SYS_openat, SYS_pause, SYS_poll, SYS_ppoll, SYS_pselect6, SYS_read, SYS_readv, SYS_recvfrom,
    SYS_recvmsg, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_select, SYS_semop, SYS_semtimedop,
    SYS_wait4, SYS_waitid,
};
use rustix::net::sockopt::Timeout as Direction;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::call::{Call, ERESTARTNOHAND, ERESTARTSYS, Registers};
use crate::descriptor::{Descriptor, Kind};
use crate::memory::Memory;
use crate::stub::Slot;

/// What a thread waits for, as far as time goes.
#[derive(Clone, Copy)]
pub enum Wait {
    Endless,
    /// A deadline that is this far off.
    Deadline(Duration),
    /// A relative timeout with this much left.
    Timeout(Duration, Place),
}

/// Where a call has what is left of its timeout.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Place {
    /// In the argument with this index.
    Milliseconds(usize),
    /// At this address.
    Timespec(u64),
    Timeval(u64),
}

/// A relative timeout, and when it ends by the sandbox's monotonic clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timeout {
    pub place: Place,
    pub ends: Duration,
}

/// What a clock shows to a process, which may have a time namespace of its own.
pub fn clock_of(process: i32, clock: libc::clockid_t) -> Option<Duration> {
    let (id, name) = match clock {
        libc::CLOCK_REALTIME => return clock_gettime(ClockId::Realtime).try_into().ok(),
        libc::CLOCK_MONOTONIC => (ClockId::Monotonic, "monotonic"),
        libc::CLOCK_BOOTTIME => (ClockId::Boottime, "boottime"),
        _ => return None,
    };
    let offset = |process: &dyn std::fmt::Display| {
        let text = std::fs::read_to_string(format!("/proc/{process}/timens_offsets")).ok()?;
        let mut numbers = text.lines().find_map(|it| it.strip_prefix(name))?.split_whitespace();
        let mut next = || numbers.next()?.parse::<i128>().ok();
        Some(next()? * 1_000_000_000 + next()?)
    };
    let shift = offset(&process)? - offset(&"self")?;
    let now = Duration::try_from(clock_gettime(id)).ok()?.as_nanos().cast_signed();
    u64::try_from(now + shift).ok().map(Duration::from_nanos)
}

impl Wait {
    /// That of a thread whose call has been fixed up. `None` if it does not wait, or in a way that
    /// could not be made to end in time.
    pub fn of(process: i32, thread: i32, registers: &Registers) -> Option<Self> {
        let (call, ERESTARTSYS | ERESTARTNOHAND) = Call::ending_in(registers)? else { return None };
        let (memory, args) = (Memory::of(thread), call.args);
        // Only a stub has arguments that the program will not look at again.
        let in_stub = || Slot::at(registers.rip, &memory).map(drop);
        let time = |address, nanos_per_unit: u64| {
            let [seconds, units] = memory.words(address, 2).ok()?[..] else { return None };
            let part = Duration::from_nanos(units.checked_mul(nanos_per_unit)?);
            Duration::from_secs(seconds).checked_add(part)
        };
        let timespec = |address| Some(Self::Timeout(time(address, 1)?, Place::Timespec(address)));
        let stubs_timespec = |index: usize| match args[index] {
            0 => Some(Self::Endless),
            address => in_stub().and_then(|()| timespec(address)),
        };
        let milliseconds = |index| match u64::try_from(call.int(index)).map(Duration::from_millis) {
            Err(_) => Some(Self::Endless),
            Ok(left) => in_stub().map(|()| Self::Timeout(left, Place::Milliseconds(index))),
        };
        let sleep = |index: usize| match args[index] == args[index + 1] {
            true => timespec(args[index]),
            false => stubs_timespec(index),
        };
        let deadline = |address, clock| {
            Some(Self::Deadline(time(address, 1)?.saturating_sub(clock_of(process, clock)?)))
        };
        match call.number {
            SYS_poll => milliseconds(2),
            SYS_epoll_wait | SYS_epoll_pwait => milliseconds(3),
            SYS_rt_sigtimedwait => stubs_timespec(2),
            SYS_epoll_pwait2 | SYS_semtimedop => stubs_timespec(3),
            SYS_ppoll if args[2] == 0 => Some(Self::Endless),
            SYS_select | SYS_pselect6 if args[4] == 0 => Some(Self::Endless),
            // The kernel has put what is left in place of these three timeouts.
            SYS_ppoll => timespec(args[2]),
            SYS_pselect6 => timespec(args[4]),
            SYS_select => Some(Self::Timeout(time(args[4], 1000)?, Place::Timeval(args[4]))),
            SYS_nanosleep => sleep(0),
            SYS_clock_nanosleep if call.int(1) & libc::TIMER_ABSTIME != 0 => {
                deadline(args[2], call.int(0))
            }
            SYS_clock_nanosleep => clock_of(process, call.int(0)).and_then(|_| sleep(2)),
            SYS_futex if args[3] == 0 => Some(Self::Endless),
            SYS_futex => match call.int(1) & libc::FUTEX_CMD_MASK {
                libc::FUTEX_WAIT => stubs_timespec(3),
                libc::FUTEX_WAIT_BITSET if call.int(1) & libc::FUTEX_CLOCK_REALTIME != 0 => {
                    deadline(args[3], libc::CLOCK_REALTIME)
                }
                libc::FUTEX_WAIT_BITSET => deadline(args[3], libc::CLOCK_MONOTONIC),
                _ => None,
            },
            SYS_accept | SYS_accept4 | SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg => {
                let input = Descriptor { process, thread, number: call.int(0) };
                let may_time_out = input.kind() == Some(Kind::Device)
                    || input.socket_timeout(Direction::Recv).is_some();
                (!may_time_out).then_some(Self::Endless)
            }
            SYS_fcntl | SYS_flock | SYS_msgrcv | SYS_open | SYS_openat | SYS_pause
            | SYS_rt_sigsuspend | SYS_semop | SYS_wait4 | SYS_waitid => Some(Self::Endless),
            _ => None,
        }
    }

    /// The time until it ends by itself.
    pub fn left(self) -> Duration {
        match self {
            Self::Endless => Duration::MAX,
            Self::Deadline(left) | Self::Timeout(left, _) => left,
        }
    }
}

impl Timeout {
    /// Has a restored thread wait only for what is left by now. The caller sets the registers.
    pub fn shorten(self, process: i32, thread: i32, registers: &mut Registers) -> io::Result<()> {
        let now = clock_of(process, libc::CLOCK_MONOTONIC).ok_or(io::ErrorKind::InvalidData)?;
        let left = self.ends.saturating_sub(now);
        let write = |address, part: u32| {
            Memory::of(thread).write_words(address, &[left.as_secs(), part.into()])
        };
        match self.place {
            Place::Timespec(address) => write(address, left.subsec_nanos()),
            Place::Timeval(address) => write(address, left.subsec_micros()),
            Place::Milliseconds(index) => {
                // Otherwise a signal has ended the call.
                let Some((call, _)) = Call::ending_in(registers) else { return Ok(()) };
                let left = u64::try_from(left.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
                call.with(index, left.min(call.args[index])).load_arguments(registers);
                Ok(())
            }
        }
    }
}
