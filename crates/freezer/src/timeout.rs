//! What is left of a call with a relative timeout.
//!
//! Made again as it is, such a call would wait for its whole timeout after each capture, and so
//! might never end. Where the time that has passed is unknown, it does wait for all of it.

#![expect(non_upper_case_globals, reason = "the numbers of system calls have libc's names")]

use std::time::Duration;

use libc::{
    SYS_accept, SYS_accept4, SYS_clock_nanosleep, SYS_epoll_pwait, SYS_epoll_pwait2,
    SYS_epoll_wait, SYS_futex, SYS_io_getevents, SYS_nanosleep, SYS_poll, SYS_read, SYS_readv,
    SYS_recvfrom, SYS_recvmsg, SYS_rt_sigtimedwait, SYS_semtimedop, SYS_sendmsg, SYS_sendto,
    SYS_write, SYS_writev,
};
use rustix::net::sockopt::Timeout as Direction;

use crate::call::{Call, Data, Ending, Remainder};
use crate::plan::Interrupted;

/// If less time than this has passed, the call is simply made again, without a stub.
const NEGLIGIBLE: Duration = Duration::from_millis(1);

/// Where a call has its timeout. The numbers are indices of arguments.
enum Timeout {
    Milliseconds(usize),
    Timespec(usize),
    /// The next argument may point to a `timespec` in which the kernel puts what is left.
    Sleep(usize),
    Socket(Direction),
}

impl Timeout {
    fn of(call: &Call) -> Option<Self> {
        let milliseconds = |index| (call.int(index) > 0).then_some(Self::Milliseconds(index));
        let timespec = |index: usize| (call.args[index] != 0).then_some(Self::Timespec(index));
        match call.number {
            SYS_poll => milliseconds(2),
            SYS_epoll_wait | SYS_epoll_pwait => milliseconds(3),
            SYS_rt_sigtimedwait => timespec(2),
            SYS_epoll_pwait2 | SYS_semtimedop => timespec(3),
            // The other operations have deadlines.
            SYS_futex if call.int(1) & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT => timespec(3),
            SYS_io_getevents => timespec(4),
            SYS_nanosleep => Some(Self::Sleep(0)),
            SYS_clock_nanosleep if call.int(1) & libc::TIMER_ABSTIME == 0 => Some(Self::Sleep(2)),
            SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_accept | SYS_accept4 => {
                Some(Self::Socket(Direction::Recv))
            }
            SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg => {
                Some(Self::Socket(Direction::Send))
            }
            _ => None,
        }
    }
}

pub fn may_have_one(call: &Call) -> bool {
    Timeout::of(call).is_some()
}

/// Gives `None` if the call is to be made again as it is.
pub fn rest(thread: &Interrupted) -> Option<Remainder> {
    let call = thread.call;
    let slept = thread.slept.filter(|&slept| slept >= NEGLIGIBLE);
    let timespec = |index: usize| match thread.memory.words(call.args[index], 2).ok()?[..] {
        [seconds, nanos] => Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanos)),
        _ => None,
    };
    let with_timespec = |index, left: Duration| {
        let data = Data::Words(index, vec![left.as_secs(), left.subsec_nanos().into()]);
        Remainder { call, data, ending: Ending::Same }
    };
    // If more time has passed than the timeout allows, the thread woke just before the freeze,
    // and this is its next call.
    let after_sleep = |index| slept.and_then(|slept| timespec(index)?.checked_sub(slept));
    match Timeout::of(&call)? {
        Timeout::Milliseconds(index) => {
            let whole = Duration::from_millis(call.int(index).unsigned_abs().into());
            let call = call.with(index, milliseconds(left_of_poll(whole, slept?)?)?);
            Some(Remainder { call, data: Data::None, ending: Ending::Same })
        }
        Timeout::Timespec(index) => Some(with_timespec(index, after_sleep(index)?)),
        // As in glibc's `sleep`, the kernel has put what is left in place of the timeout.
        Timeout::Sleep(index) if call.args[index] == call.args[index + 1] => None,
        Timeout::Sleep(index) if call.args[index + 1] != 0 => {
            Some(with_timespec(index, timespec(index + 1)?))
        }
        // The ids of clocks that count CPU time are these two, and negative.
        Timeout::Sleep(2) if matches!(call.int(0), ..0 | 2 | 3) => None,
        Timeout::Sleep(index) => Some(with_timespec(index, after_sleep(index)?)),
        // The socket's timeout must not change, so `poll` does the waiting.
        Timeout::Socket(direction) => {
            let slept = slept?;
            let left = thread.descriptor(0).socket_timeout(direction)?.checked_sub(slept)?;
            let events = if direction == Direction::Recv { libc::POLLIN } else { libc::POLLOUT };
            let pollfd =
                u64::from(call.int(0).cast_unsigned()) | u64::from(events.cast_unsigned()) << 32;
            Some(Remainder {
                call: Call { number: SYS_poll, args: [0, 1, milliseconds(left)?, 0, 0, 0] },
                data: Data::Words(0, vec![pollfd]),
                ending: Ending::WhenReady,
            })
        }
    }
}

/// The kernel lets `poll` and `epoll_wait` run over by up to 0.5%. A thread that is found in that
/// stretch of a long wait has no time left, and must not start over.
fn left_of_poll(whole: Duration, slept: Duration) -> Option<Duration> {
    let overdue = whole > Duration::from_millis(100) && slept < whole + whole / 200;
    whole.checked_sub(slept).or(overdue.then_some(Duration::ZERO))
}

/// Rounds up.
fn milliseconds(time: Duration) -> Option<u64> {
    let milliseconds = i32::try_from(time.as_nanos().div_ceil(1_000_000)).ok()?;
    Some(milliseconds.unsigned_abs().into())
}
