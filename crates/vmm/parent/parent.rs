//! The parent of one VMM. It sleeps until `SIGUSR1`, which is blocked when it starts. Then it reaps
//! the VMM and exits. `src/process/parent.rs` says what that is for.
//!
//! A host runs thousands of these, so it has no libc.

#![no_std]
#![no_main]

use core::arch::asm;

const SYS_WAIT4: isize = 61;
const SYS_RT_SIGTIMEDWAIT: isize = 128;
const SYS_EXIT_GROUP: isize = 231;
const EINTR: isize = 4;
const ANY_CHILD: isize = -1;
const SIGUSR1: u32 = 10;

static RELEASE: u64 = 1 << (SIGUSR1 - 1);

#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    // SAFETY: the only pointer is to a signal set of the size given, which the kernel only reads.
    unsafe {
        while syscall(SYS_RT_SIGTIMEDWAIT, &raw const RELEASE as isize, 8) == -EINTR {}
        while syscall(SYS_WAIT4, ANY_CHILD, 0) == -EINTR {}
    }
    exit(0)
}

fn exit(code: isize) -> ! {
    loop {
        // SAFETY: the call takes no pointers.
        unsafe { syscall(SYS_EXIT_GROUP, code, 0) };
    }
}

/// A system call whose second and third arguments are zero.
unsafe fn syscall(number: isize, first: isize, fourth: isize) -> isize {
    let result;
    // SAFETY: the caller vouches for the arguments, and the kernel changes only these registers.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") first,
            in("rsi") 0_usize,
            in("rdx") 0_usize,
            in("r10") fourth,
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(1)
}
