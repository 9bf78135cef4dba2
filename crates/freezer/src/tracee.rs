//! A frozen thread that we trace. Only the thread that seized it may use it.

use std::io;
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::ptr;
use std::time::{Duration, Instant};

use crate::call::{Call, INSTRUCTION, Registers};
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::procfs::{self, Status, has_ended};

/// A frozen thread stops as soon as it gets a CPU. This only keeps us from waiting for ever.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_VDSO_BYTES: usize = 64 << 10;
/// How a stop at either end of a system call is reported.
const CALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// Runs `work` on a new thread. When that thread exits, the kernel detaches any tracee that `work`
/// could not.
pub fn on_tracer_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let tracer = std::thread::Builder::new().name("freezer".into()).spawn_scoped(scope, || {
            // Its waits take microseconds, which the kernel would round up.
            let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
            work()
        });
        let ended = tracer.map_err(Error::io("start a thread"))?.join();
        ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Gives `None` if the thread has been killed, which can happen to a frozen one too.
pub fn failure(thread: i32, error: io::Error) -> Option<Error> {
    let is_gone = has_ended(&error) || matches!(Status::of(thread), Ok(None));
    (!is_gone).then(|| Error::io(format_args!("trace thread {thread}"))(error))
}

/// Dropping it detaches.
pub struct Tracee {
    pub thread: i32,
}

impl Tracee {
    /// Asks the thread to stop for us. Call `wait` next.
    pub fn seize(thread: i32) -> io::Result<Self> {
        request(libc::PTRACE_SEIZE, thread, 0)?;
        let tracee = Self { thread };
        request(libc::PTRACE_INTERRUPT, thread, 0)?;
        Ok(tracee)
    }

    /// Waits until the thread has stopped for us. Tells whether a signal had stopped it before.
    pub fn wait(&self) -> io::Result<bool> {
        loop {
            let stop = self.next_stop()?;
            if stop >> 8 == libc::PTRACE_EVENT_STOP {
                return Ok(stop & 0xff != libc::SIGTRAP);
            }
            // It was about to get a signal. Any stop uses up our request, so make a new one.
            request(libc::PTRACE_INTERRUPT, self.thread, 0)?;
            request(libc::PTRACE_CONT, self.thread, stop)?;
        }
    }

    /// Gives the signal, and above it the event. This polls, since `waitid` has no timeout.
    fn next_stop(&self) -> io::Result<i32> {
        let (deadline, mut pause) = (Instant::now() + TIMEOUT, Duration::from_micros(10));
        // Without `WEXITED`, the exit status of a child of ours stays for whoever waits for it.
        let options = libc::WSTOPPED | libc::WNOHANG | libc::__WALL;
        while Instant::now() < deadline {
            let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
            let id = self.thread.cast_unsigned();
            // SAFETY: `info` has room for the answer.
            check(unsafe { libc::waitid(libc::P_PID, id, info.as_mut_ptr(), options) }.into())?;
            // SAFETY: zeros are a valid `siginfo_t`, and `waitid` fills in these two fields.
            let (thread, stop) =
                unsafe { (info.assume_init_ref().si_pid(), info.assume_init_ref().si_status()) };
            if thread != 0 {
                return Ok(stop);
            }
            std::thread::sleep(pause);
            pause = (pause * 3 / 2).min(Duration::from_millis(10));
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    pub fn registers(&self) -> io::Result<Registers> {
        let mut registers = MaybeUninit::<Registers>::uninit();
        // SAFETY: the request fills in the whole struct if it succeeds.
        unsafe {
            check(libc::ptrace(libc::PTRACE_GETREGS, self.thread, 0usize, registers.as_mut_ptr()))?;
            Ok(registers.assume_init())
        }
    }

    pub fn set_registers(&self, registers: &Registers) -> io::Result<()> {
        let registers = ptr::from_ref(registers);
        // SAFETY: the request only reads the struct.
        check(unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.thread, 0usize, registers) })
    }

    /// Blocks these signals, and gives those that were blocked.
    fn swap_signal_mask(&self, mask: u64) -> io::Result<u64> {
        let (mut old, size) = (0u64, size_of::<u64>());
        // SAFETY: the requests write and read a mask of the given size.
        unsafe {
            check(libc::ptrace(libc::PTRACE_GETSIGMASK, self.thread, size, &raw mut old))?;
            check(libc::ptrace(libc::PTRACE_SETSIGMASK, self.thread, size, &raw const mask))?;
        }
        Ok(old)
    }

    /// Makes the thread do `call`, and leaves it as it was. Its cgroup must be thawed.
    pub fn call(&mut self, call: Call) -> io::Result<u64> {
        // The program's own seccomp filter might kill it for this call.
        let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_SUSPEND_SECCOMP;
        request(libc::PTRACE_SETOPTIONS, self.thread, options)?;
        let saved = self.registers()?;
        let mask = self.swap_signal_mask(u64::MAX)?;
        let result = self.run(call, saved);
        self.set_registers(&saved)?;
        self.swap_signal_mask(mask)?;
        // Back to the stop in which the kernel has yet to decide about the interrupted call.
        request(libc::PTRACE_INTERRUPT, self.thread, 0)?;
        request(libc::PTRACE_CONT, self.thread, 0)?;
        self.wait()?;
        let result = result?;
        match i32::try_from(result.cast_signed()) {
            Ok(error @ -4095..0) => Err(io::Error::from_raw_os_error(-error)),
            _ => Ok(result),
        }
    }

    fn run(&self, call: Call, mut registers: Registers) -> io::Result<u64> {
        registers.rip = match Call::ending_in(&registers) {
            Some(_) => registers.rip.wrapping_sub(INSTRUCTION),
            None => self.instruction_in_vdso()?,
        };
        call.load_arguments(&mut registers);
        (registers.rax, registers.orig_rax) = (call.number.cast_unsigned(), u64::MAX);
        self.set_registers(&registers)?;
        let (mut call_stops, mut signal) = (0, 0);
        while call_stops < 2 {
            request(libc::PTRACE_SYSCALL, self.thread, std::mem::take(&mut signal))?;
            match self.next_stop()? {
                CALL_STOP => call_stops += 1,
                // It cannot be blocked, and takes effect once we have detached.
                libc::SIGSTOP => signal = libc::SIGSTOP,
                stop if stop >> 8 == libc::PTRACE_EVENT_STOP => {}
                fault => return Err(io::Error::other(format!("it got signal {fault}"))),
            }
        }
        Ok(self.registers()?.rax)
    }

    /// The address of some `syscall` instruction.
    fn instruction_in_vdso(&self) -> io::Result<u64> {
        let maps = procfs::read(self.thread, "maps")?;
        let find = |line: &str| {
            let (start, end) = line.strip_suffix(" [vdso]")?.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).unwrap_or(0));
            let length = usize::try_from(end - start).ok()?.min(MAX_VDSO_BYTES);
            let code = Memory::of(self.thread).bytes(start, length).ok()?;
            Some(start + code.windows(2).position(|bytes| bytes == [0x0f, 0x05])? as u64)
        };
        maps.lines().find_map(find).ok_or_else(|| io::Error::other("it has no vDSO"))
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        let _ = request(libc::PTRACE_DETACH, self.thread, 0);
    }
}

/// A request that takes a number and no pointer.
fn request(request: libc::c_uint, thread: i32, data: i32) -> io::Result<()> {
    // SAFETY: no request that this is used for touches our memory.
    check(unsafe { libc::ptrace(request, thread, 0usize, i64::from(data)) })
}

fn check(result: i64) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
