//! Preloaded into QEMU, so that a stock build runs on a RAM image that it cannot write.
//!
//! The shim enforces nothing: the jail's read-only mount does that. The shim only keeps QEMU from
//! failing in these cases:
//!
//! - QEMU opens the image for writing, even for a private mapping.
//! - On a free page report it punches a hole in the image before it drops its own copy.
//! - To tell a guest a disk's size, it truncates the image to the size that it has.
//! - It asks for huge pages, which makes each fault on the image read 4 MiB of it.
//!
//! It keeps QEMU from handling the signals that ask a process to end, after which QEMU would exit as
//! if its guest had powered off. The first process of a pid namespace then ignores them.
//!
//! It also makes the userfaultfd that tracks writes, and maps the files that the guest shares with
//! its relatives. Only the process itself can do either.

#![no_std]

mod translations;

use core::ffi::{c_char, c_int, c_long, c_void};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicI64};

/// Where the host looks for the userfaultfd.
const USERFAULTFD: c_long = 9;

const SYS_OPEN: c_long = 2;
const SYS_CLOSE: c_long = 3;
const SYS_LSEEK: c_long = 8;
const SYS_MADVISE: c_long = 28;
const SYS_DUP2: c_long = 33;
const SYS_FTRUNCATE: c_long = 77;
const SYS_FALLOCATE: c_long = 285;
const SYS_USERFAULTFD: c_long = 323;
const O_ACCMODE: c_int = 3;
const SEEK_END: c_long = 2;
const MADV_HUGEPAGE: c_int = 14;
/// SIGHUP, SIGINT and SIGTERM.
const ENDING_SIGNALS: [c_int; 3] = [1, 2, 15];
const SIGTERM: c_int = 15;
const UFFD_USER_MODE_ONLY: c_long = 1;

static RAM_FD: AtomicI32 = AtomicI32::new(-1);
static RAM_BYTES: AtomicI64 = AtomicI64::new(-1);

#[link(name = "c")]
unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn strcmp(left: *const c_char, right: *const c_char) -> c_int;
    fn __sigaction(signal: c_int, action: *const c_void, old: *mut c_void) -> c_int;
    safe fn abort() -> !;
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = make_userfaultfd;

extern "C" fn make_userfaultfd() {
    // SAFETY: these calls take no pointers, and QEMU has opened nothing yet.
    unsafe {
        let fd = syscall(SYS_USERFAULTFD, UFFD_USER_MODE_ONLY);
        if fd >= 0 {
            syscall(SYS_DUP2, fd, USERFAULTFD);
            syscall(SYS_CLOSE, fd);
        }
    }
}

/// The real function is variadic, which on x86-64 passes `mode` in the same register.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: c_int) -> c_int {
    // SAFETY: the caller passes a C string, as it would to libc.
    unsafe {
        if strcmp(path, c"/ram".as_ptr()) != 0 {
            return syscall(SYS_OPEN, path, flags, mode) as c_int;
        }
        let fd = syscall(SYS_OPEN, path, flags & !O_ACCMODE, mode);
        if fd >= 0 {
            RAM_FD.store(fd as c_int, Relaxed);
            RAM_BYTES.store(syscall(SYS_LSEEK, fd, 0 as c_long, SEEK_END), Relaxed);
        }
        fd as c_int
    }
}

/// What a fortified build calls when it passes no mode.
#[unsafe(no_mangle)]
unsafe extern "C" fn __open64_2(path: *const c_char, flags: c_int) -> c_int {
    // SAFETY: as for `open64`.
    unsafe { open64(path, flags, 0) }
}

#[unsafe(no_mangle)]
extern "C" fn ftruncate64(fd: c_int, length: i64) -> c_int {
    // SAFETY: these calls take no pointers.
    unsafe {
        if syscall(SYS_LSEEK, fd, 0 as c_long, SEEK_END) == length {
            return 0;
        }
        syscall(SYS_FTRUNCATE, fd, length) as c_int
    }
}

#[unsafe(no_mangle)]
extern "C" fn fallocate64(fd: c_int, mode: c_int, offset: i64, length: i64) -> c_int {
    if fd == RAM_FD.load(Relaxed) {
        return 0;
    }
    // SAFETY: the call takes no pointers.
    unsafe { syscall(SYS_FALLOCATE, fd, mode, offset, length) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(address: usize, length: i64, advice: c_int) -> c_int {
    if advice == MADV_HUGEPAGE && length == RAM_BYTES.load(Relaxed) {
        return 0;
    }
    // SAFETY: the caller vouches for the range, as it would to libc.
    unsafe { syscall(SYS_MADVISE, address, length, advice) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(signal: c_int, action: *const c_void, old: *mut c_void) -> c_int {
    // QEMU asks for this signal once, at the end of its start.
    if signal == SIGTERM && !action.is_null() {
        translations::listen();
    }
    let action = if ENDING_SIGNALS.contains(&signal) { core::ptr::null() } else { action };
    // SAFETY: the caller vouches for both pointers, as it would to libc.
    unsafe { __sigaction(signal, action, old) }
}

mod ram_map;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
