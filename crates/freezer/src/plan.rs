//! Decides what to do about the call that a frozen thread is coming out of.

use std::time::Duration;

use libc::{
    SYS_accept, SYS_accept4, SYS_clock_nanosleep, SYS_connect, SYS_epoll_pwait, SYS_epoll_pwait2,
    SYS_epoll_wait, SYS_futex, SYS_io_getevents, SYS_mq_timedreceive, SYS_nanosleep, SYS_poll,
    SYS_preadv2, SYS_pwritev2, SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmmsg, SYS_recvmsg,
    SYS_restart_syscall, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop, SYS_sendfile,
    SYS_sendmmsg, SYS_sendmsg, SYS_sendto, SYS_splice, SYS_write, SYS_writev,
};

use crate::call::{Call, EINTR, ERESTART_RESTARTBLOCK, ERESTARTSYS, Remainder};
use crate::descriptor::Descriptor;
use crate::memory::Memory;
use crate::{timeout, transfer};

/// The calls that give `EINTR` even if no handler runs, and have had no effect then. See signal(7).
const GIVE_EINTR: [i64; 24] = [
    SYS_accept,
    SYS_accept4,
    SYS_connect,
    SYS_epoll_pwait,
    SYS_epoll_pwait2,
    SYS_epoll_wait,
    SYS_io_getevents,
    SYS_preadv2,
    SYS_pwritev2,
    SYS_read,
    SYS_readv,
    SYS_recvfrom,
    SYS_recvmmsg,
    SYS_recvmsg,
    SYS_rt_sigtimedwait,
    SYS_semop,
    SYS_semtimedop,
    SYS_sendfile,
    SYS_sendmmsg,
    SYS_sendmsg,
    SYS_sendto,
    SYS_splice,
    SYS_write,
    SYS_writev,
];

/// The calls that go on through `restart_syscall`.
const RESTARTED: [i64; 4] = [SYS_clock_nanosleep, SYS_futex, SYS_nanosleep, SYS_poll];

/// A frozen thread that is coming out of a call.
#[derive(Clone, Copy)]
pub struct Interrupted<'a> {
    pub process: i32,
    pub thread: i32,
    pub memory: &'a Memory,
    pub call: Call,
    pub result: i64,
    /// How long it had slept in the call, if that is known.
    pub slept: Option<Duration>,
    /// Whether a signal such as Ctrl-Z's has stopped it.
    pub stopped: bool,
}

pub enum Plan {
    Leave,
    /// Make the same call again. The kernel does not, if a signal handler runs first.
    Repeat,
    /// The same, even if a signal handler runs first.
    Insist,
    Finish(Remainder),
}

impl Interrupted<'_> {
    pub fn plan(&self) -> Plan {
        let repeat = || timeout::rest(self).map_or(Plan::Repeat, Plan::Finish);
        match self.result {
            // CRIU would lose the kernel's deadline, and give `EINTR`.
            ERESTART_RESTARTBLOCK => repeat(),
            // Then the stop has ended the call, as it would have without a freeze.
            _ if self.stopped => Plan::Leave,
            EINTR if GIVE_EINTR.contains(&self.call.number) => repeat(),
            // The queue sends its signal only while no thread waits for it, so without the freeze
            // that signal could never have ended this call.
            ERESTARTSYS
                if self.call.number == SYS_mq_timedreceive
                    && self.descriptor(0).queue_may_signal() =>
            {
                Plan::Insist
            }
            1.. => transfer::plan(self, self.result.unsigned_abs()).unwrap_or(Plan::Leave),
            _ => Plan::Leave,
        }
    }

    /// The descriptor in the argument with this index.
    pub fn descriptor(&self, index: usize) -> Descriptor {
        Descriptor { process: self.process, thread: self.thread, number: self.call.int(index) }
    }

    pub fn is_in_restart_syscall(&self) -> bool {
        self.call.number == SYS_restart_syscall && self.result == ERESTART_RESTARTBLOCK
    }

    /// The call that `restart_syscall` stands for. The registers still hold its arguments.
    pub fn restarted_call(&self, returns_to: u64, slept_in: Option<&str>) -> Option<i64> {
        // Most code has `mov eax, NUMBER` just before `syscall`.
        let code = self.memory.bytes(returns_to.wrapping_sub(7), 7).unwrap_or_default();
        if let [0xb8, number, 0, 0, 0, 0x0f, 0x05] = code[..]
            && RESTARTED.contains(&number.into())
        {
            return Some(number.into());
        }
        match slept_in? {
            name if name.contains("poll") => Some(SYS_poll),
            name if name.contains("futex") => Some(SYS_futex),
            // The kernel hides the functions that a plain sleep is in.
            name if name.contains("nanosleep") || name.contains("restart_syscall") => {
                let is_pointer = self.memory.words(self.call.args[0], 2).is_ok();
                Some(if is_pointer { SYS_nanosleep } else { SYS_clock_nanosleep })
            }
            _ => None,
        }
    }
}
