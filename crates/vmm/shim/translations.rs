//! Has an idle emulator give back the memory of the code that it has translated.
//!
//! QEMU empties its buffer of translations only when that is full, and keeps the pages even then.
//! No monitor command does better. But QEMU exports its functions, for its own modules, so this
//! calls them when the host sends `SIGURG`. A QEMU that does not listen ignores that signal.

use core::ffi::{c_char, c_int, c_long, c_void};
use core::ptr::null_mut;

use crate::{SYS_MADVISE, syscall};

/// The host sets this for the versions whose functions are as [`Qemu`] declares them.
const SWITCH: &core::ffi::CStr = c"ORTET_DROP_TRANSLATIONS";

/// A guest that has only run a shell has less than this, and would need all of it again.
const WORTH_DROPPING_BYTES: usize = 40 << 20;
/// The buffer begins with the prologue, a few dozen bytes that are made only once. The huge page
/// that holds it stays.
const HUGE_PAGE: usize = 2 << 20;
const PAGE: usize = 4096;

const SYS_READ: c_long = 0;
const SYS_RT_SIGPROCMASK: c_long = 14;
const SYS_SIGNALFD4: c_long = 289;
const SIG_BLOCK: c_long = 0;
const SIGURG: u32 = 23;
const NONBLOCK_AND_CLOEXEC: c_long = 0o4000 | 0o2000000;
const MADV_DONTNEED: c_long = 4;

type Cpu = *mut c_void;
type Handler = Option<unsafe extern "C" fn(opaque: *mut c_void)>;

/// QEMU's own symbols, in the order of the table below. Each is `None` if this build hides it.
#[repr(C)]
struct Qemu {
    set_fd_handler: Option<unsafe extern "C" fn(c_int, Handler, Handler, *mut c_void)>,
    get_cpu: Option<unsafe extern "C" fn(c_int) -> Cpu>,
    async_safe_run_on_cpu:
        Option<unsafe extern "C" fn(Cpu, unsafe extern "C" fn(Cpu, usize), usize)>,
    tb_flush: Option<unsafe extern "C" fn(Cpu)>,
    code_size: Option<unsafe extern "C" fn() -> usize>,
    code_capacity: Option<unsafe extern "C" fn() -> usize>,
    prologue: Option<&'static usize>,
    /// How far the buffer's writable view is from the one that runs, in builds that have two.
    splitwx_diff: Option<&'static usize>,
}

// Stable Rust has no weak symbols.
core::arch::global_asm!(
    ".pushsection .data.rel.ro, \"aw\"",
    ".balign 8",
    ".globl QEMU",
    ".hidden QEMU",
    "QEMU:",
    ".irp name, qemu_set_fd_handler, qemu_get_cpu, async_safe_run_on_cpu, tb_flush, tcg_code_size, tcg_code_capacity, tcg_qemu_tb_exec, tcg_splitwx_diff",
    ".weak \\name",
    ".quad \\name",
    ".endr",
    ".popsection",
);

unsafe extern "C" {
    safe static QEMU: Qemu;
    fn getenv(name: *const c_char) -> *const c_char;
    safe fn malloc_trim(kept: usize) -> c_int;
}

/// Has QEMU's main loop wait for the signal. Call it once, on the main thread, when that loop has
/// been set up. QEMU's other threads block every signal.
pub fn listen() -> Option<()> {
    let (set_fd_handler, signals) = (QEMU.set_fd_handler?, 1_u64 << (SIGURG - 1));
    // SAFETY: the kernel's set of signals has 8 bytes, and the handler is of QEMU's type.
    unsafe {
        getenv(SWITCH.as_ptr()).as_ref()?;
        let fd = syscall(SYS_SIGNALFD4, -1 as c_long, &signals, 8_usize, NONBLOCK_AND_CLOEXEC);
        let opaque = usize::try_from(fd).ok()? as *mut c_void;
        syscall(SYS_RT_SIGPROCMASK, SIG_BLOCK, &signals, null_mut::<u64>(), 8_usize);
        set_fd_handler(fd as c_int, Some(signalled), None, opaque);
    }
    Some(())
}

unsafe extern "C" fn signalled(fd: *mut c_void) {
    let mut signal = [0_u8; 128];
    // SAFETY: the buffer has the length given. The main loop holds QEMU's big lock, and CPU 0 is
    // never unplugged.
    unsafe {
        syscall(SYS_READ, fd, signal.as_mut_ptr(), signal.len());
        if let (Some(get_cpu), Some(run)) = (QEMU.get_cpu, QEMU.async_safe_run_on_cpu) {
            run(get_cpu(0), while_no_cpu_runs, 0);
        }
    }
}

unsafe extern "C" fn while_no_cpu_runs(cpu: Cpu, _: usize) {
    // SAFETY: QEMU calls this on the vCPUs' thread, and keeps them all out of translated code.
    unsafe { drop_translations(cpu) };
    // The index of the translations was on the heap.
    malloc_trim(0);
}

/// # Safety
///
/// No vCPU may run or translate meanwhile.
unsafe fn drop_translations(cpu: Cpu) -> Option<()> {
    let (flush, size, capacity) = (QEMU.tb_flush?, QEMU.code_size?, QEMU.code_capacity?);
    let start = *QEMU.prologue?;
    // SAFETY: the caller's promise. The pages are dropped only once QEMU says that they hold no
    // code, and its capacity is less than the size of the buffer, which begins with the prologue.
    unsafe {
        if *QEMU.splitwx_diff? != 0 || size() < WORTH_DROPPING_BYTES {
            return None;
        }
        flush(cpu);
        let from = (start + PAGE).next_multiple_of(HUGE_PAGE);
        let length = (start + capacity()).checked_sub(from)? / PAGE * PAGE;
        if size() == 0 {
            syscall(SYS_MADVISE, from, length, MADV_DONTNEED);
        }
    }
    Some(())
}
