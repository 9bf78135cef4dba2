//! Has Firecracker carry out a [`RamMap`]. Its release is linked statically, so nothing can be
//! preloaded into it.
//!
//! Its main thread is traced while it loads a snapshot, and stopped as its `mmap` of the RAM image
//! returns. At that moment it has not touched RAM, given it to KVM or installed its own seccomp
//! filter. The thread then runs a small loop over a list of system calls, because stopping it for
//! each of a thousand calls would take longer than the rest of the load.

use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libc::user_regs_struct as Registers;
use tokio::sync::oneshot;

use crate::memory::PAGE;
use crate::ram_map::{Step, ram_name};
use crate::{RamMap, RamRun};

/// How a stop at either end of a system call is reported.
const CALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// The length of the `syscall` instruction.
const INSTRUCTION: u64 = 2;
/// The type of all of KVM's ioctls.
const KVMIO: u64 = 0xae;
const LOOP_BYTES: usize = 128;

/// A system call's number and its six arguments.
type Call = [u64; 7];

// Makes the `r12` calls at `rbx`, and traps. After a failed `mmap`, `r12` is not yet zero.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl ortet_call_loop",
    ".hidden ortet_call_loop",
    "ortet_call_loop:",
    "2:  mov rax, [rbx]",
    "    mov rdi, [rbx + 8]",
    "    mov rsi, [rbx + 16]",
    "    mov rdx, [rbx + 24]",
    "    mov r10, [rbx + 32]",
    "    mov r8, [rbx + 40]",
    "    mov r9, [rbx + 48]",
    "    syscall",
    "    test rax, rax",
    "    jns 3f",
    "    cmp qword ptr [rbx], {mmap}",
    "    je 4f",
    "3:  add rbx, 56",
    "    dec r12",
    "    jnz 2b",
    "4:  int3",
    ".org 2b + {bytes}, 0xcc",
    ".popsection",
    mmap = const libc::SYS_mmap,
    bytes = const LOOP_BYTES,
);

// SAFETY: the assembly above defines this symbol as that many constant bytes.
unsafe extern "C" {
    #[link_name = "ortet_call_loop"]
    safe static LOOP: [u8; LOOP_BYTES];
}

/// Returns once the process `pid` may be told to load its snapshot. It sees the files in `folder`.
/// The future is for after the load. A failure kills the process, so no guest runs on wrong RAM.
///
/// Where tracing is forbidden, the guest runs on its RAM image alone.
pub(super) async fn during_load(
    pid: u32,
    folder: PathBuf,
    map: &RamMap,
) -> impl Future<Output = io::Result<()>> + use<> {
    let ((seized, is_seized), (done, outcome)) = (oneshot::channel::<()>(), oneshot::channel());
    let map = map.clone();
    let trace = move || {
        let tracee = Tracee::seize(pid.cast_signed());
        drop(seized);
        match tracee {
            Ok(tracee) => {
                let followed = tracee.follow(&folder, &map);
                let warn = |error: &io::Error| tracing::warn!(pid, %error, "cannot map RAM");
                let _ = done.send(followed.inspect_err(warn));
            }
            Err(error) => tracing::warn!(pid, %error, "cannot trace a VMM, so it shares less RAM"),
        }
    };
    // Only the thread that seized a process can trace it. Without a thread, nothing is seized.
    let _ = std::thread::Builder::new().name("ram-map".into()).spawn(trace);
    let _ = is_seized.await;
    async { outcome.await.unwrap_or(Ok(())) }
}

/// A traced thread. Its process is killed if the tracer ends without having detached.
struct Tracee(i32);

impl Tracee {
    fn seize(pid: i32) -> io::Result<Self> {
        let tracee = Self(pid);
        tracee
            .request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL)?;
        tracee.request(libc::PTRACE_INTERRUPT, 0)?;
        Ok(tracee)
    }

    /// Remaps each part of RAM that it maps, until it turns to KVM.
    fn follow(&self, folder: &Path, map: &RamMap) -> io::Result<()> {
        let is_image = |fd: u64| {
            let path = fs::read_link(format!("/proc/{}/fd/{}", self.0, fd & 0xffff_ffff));
            path.is_ok_and(|path| path == folder.join(ram_name(0)))
        };
        loop {
            let mut signal = 0;
            match self.wait()? {
                CALL_STOP => {
                    let at = self.registers()?;
                    match at.orig_rax.cast_signed() {
                        libc::SYS_ioctl if (at.rsi >> 8) & 0xff == KVMIO => {
                            return self.request(libc::PTRACE_DETACH, 0);
                        }
                        // On the way into a call, the result is an error.
                        libc::SYS_mmap if result(at.rax).is_ok() && is_image(at.r8) => {
                            self.remap(&at, folder, map)?;
                            self.set_registers(&at)?;
                        }
                        _ => {}
                    }
                }
                stop if stop >> 8 == libc::PTRACE_EVENT_STOP => {}
                other => signal = other,
            }
            self.request(libc::PTRACE_SYSCALL, signal)?;
        }
    }

    /// `at` are the registers at the end of an `mmap` of the image.
    fn remap(&self, at: &Registers, folder: &Path, map: &RamMap) -> io::Result<()> {
        let (address, steps) = (at.rax, map.steps(&(at.r9..at.r9 + at.rsi)));
        if steps.is_empty() {
            return Ok(());
        }
        // One page for the loop, one for a path, and then the list.
        let list_bytes = (steps.len() + map.files.len()) * size_of::<Call>();
        let area_bytes = 2 * PAGE + list_bytes as u64;
        let code = word(libc::PROT_READ | libc::PROT_EXEC);
        let anonymous = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let area =
            self.call(at, call(libc::SYS_mmap, &[0, area_bytes, code, anonymous, u64::MAX]))?;
        let memory = File::options().write(true).open(format!("/proc/{}/mem", self.0))?;
        memory.write_all_at(&LOOP, area)?;

        let mut fds = vec![at.r8];
        for path in (1..=map.files.len()).map(|number| folder.join(ram_name(number))) {
            memory.write_all_at(&[path.as_os_str().as_bytes(), b"\0"].concat(), area + PAGE)?;
            fds.push(self.call(at, call(libc::SYS_open, &[area + PAGE, word(libc::O_RDONLY)]))?);
        }
        let calls = steps.into_iter().map(|step| match step {
            Step::Map(RamRun { start, len, file, offset }) => {
                let kind = if file.is_some() { 0 } else { libc::MAP_ANONYMOUS };
                let flags = word(libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE | kind);
                let fd = file.map_or(u64::MAX, |file| fds[file]);
                call(libc::SYS_mmap, &[address + start, len, at.rdx, flags, fd, offset])
            }
            Step::Advise { start, len, advice } => {
                call(libc::SYS_madvise, &[address + start, len, word(advice)])
            }
        });
        let calls = calls.chain(fds[1..].iter().map(|fd| call(libc::SYS_close, &[*fd])));
        let (list, rbx) =
            (Vec::from_iter(calls.flatten().flat_map(u64::to_ne_bytes)), area + 2 * PAGE);
        memory.write_all_at(&list, rbx)?;

        let r12 = (list.len() / size_of::<Call>()) as u64;
        self.set_registers(&Registers { rip: area, rbx, r12, orig_rax: u64::MAX, ..*at })?;
        self.run_until(libc::PTRACE_CONT, libc::SIGTRAP)?;
        let end = self.registers()?;
        if end.r12 != 0 {
            return Err(result(end.rax).err().unwrap_or_else(|| io::ErrorKind::Interrupted.into()));
        }
        self.call(at, call(libc::SYS_munmap, &[area, area_bytes])).map(drop)
    }

    /// Has it make one call, with the instruction of the call that ended with the registers `at`.
    fn call(&self, at: &Registers, [rax, rdi, rsi, rdx, r10, r8, r9]: Call) -> io::Result<u64> {
        let (rip, orig_rax) = (at.rip - INSTRUCTION, u64::MAX);
        self.set_registers(&Registers { rip, orig_rax, rax, rdi, rsi, rdx, r10, r8, r9, ..*at })?;
        self.run_until(libc::PTRACE_SYSCALL, CALL_STOP)?;
        self.run_until(libc::PTRACE_SYSCALL, CALL_STOP)?;
        result(self.registers()?.rax)
    }

    fn run_until(&self, request: libc::c_uint, expected: i32) -> io::Result<()> {
        self.request(request, 0)?;
        match self.wait()? {
            stop if stop == expected => Ok(()),
            stop => Err(io::Error::other(format!("the VMM got signal {}", stop & 0xff))),
        }
    }

    /// Waits for its next stop. Gives the signal, and above it the event.
    fn wait(&self) -> io::Result<i32> {
        let mut status = 0;
        // SAFETY: `status` has room for the answer.
        while let Err(error) = check(unsafe { libc::waitpid(self.0, &mut status, libc::__WALL) }) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        libc::WIFSTOPPED(status).then_some(status >> 8).ok_or(io::Error::other("the VMM has ended"))
    }

    fn registers(&self) -> io::Result<Registers> {
        let mut registers = MaybeUninit::<Registers>::uninit();
        // SAFETY: the request fills in the whole struct if it succeeds.
        unsafe {
            check(libc::ptrace(libc::PTRACE_GETREGS, self.0, 0usize, registers.as_mut_ptr()))?;
            Ok(registers.assume_init())
        }
    }

    fn set_registers(&self, registers: &Registers) -> io::Result<()> {
        let registers = std::ptr::from_ref(registers);
        // SAFETY: the request only reads the struct.
        check(unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.0, 0usize, registers) })
    }

    /// A request that takes a number and no pointer.
    fn request(&self, request: libc::c_uint, data: i32) -> io::Result<()> {
        // SAFETY: no request that this is used for touches our memory.
        check(unsafe { libc::ptrace(request, self.0, 0usize, i64::from(data)) })
    }
}

fn call(number: libc::c_long, arguments: &[u64]) -> Call {
    let mut call = [number.cast_unsigned(), 0, 0, 0, 0, 0, 0];
    call[1..=arguments.len()].copy_from_slice(arguments);
    call
}

fn word(flags: i32) -> u64 {
    flags.cast_unsigned().into()
}

/// What a system call has returned.
fn result(rax: u64) -> io::Result<u64> {
    match i32::try_from(rax.cast_signed()) {
        Ok(error @ -4095..0) => Err(io::Error::from_raw_os_error(-error)),
        _ => Ok(rax),
    }
}

fn check(status: impl Into<i64>) -> io::Result<()> {
    if status.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests;
