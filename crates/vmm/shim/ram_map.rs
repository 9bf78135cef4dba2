//! Carries out `/ram.map` as soon as QEMU has mapped its RAM image. `src/ram_map.rs` writes that
//! file, and says what it is for.

use core::ffi::{c_int, c_long};
use core::sync::atomic::Ordering::Relaxed;

use crate::{RAM_FD, SYS_CLOSE, SYS_MADVISE, SYS_OPEN, syscall};

const SYS_READ: c_long = 0;
const SYS_MMAP: c_long = 9;
const O_RDONLY: c_long = 0;
const PROT_READ_WRITE: c_long = 3;
const MAP_PRIVATE_FIXED_NORESERVE: c_long = 0x4012;
const MAP_ANONYMOUS: c_long = 0x20;
const FAILED: c_long = -1;

// What a step has in place of a file's number.
const ZEROS: c_long = -1;
const ADVICE: c_long = -2;

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    address: c_long,
    length: c_long,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: c_long,
) -> c_long {
    let is_ram = fd >= 0 && fd == RAM_FD.load(Relaxed);
    let [protection, flags, fd] = [protection, flags, fd].map(c_long::from);
    // SAFETY: the caller vouches for the range, as it would to libc. The steps stay inside it.
    unsafe {
        let mapped = syscall(SYS_MMAP, address, length, protection, flags, fd, offset);
        // Half of the steps would leave the guest with wrong RAM, so QEMU has to give up.
        if is_ram && mapped != FAILED && take_steps(mapped, fd).is_none() { FAILED } else { mapped }
    }
}

/// After a failure, `errno` has the cause.
unsafe fn take_steps(ram: c_long, ram_fd: c_long) -> Option<()> {
    let checked = |result: c_long| (result != FAILED).then_some(result);
    let (mut steps, mut fds) = ([[0 as c_long; 4]; 128], [FAILED; 100]);
    fds[0] = ram_fd;
    // SAFETY: the paths are C strings, `steps` has room for what is read, and QEMU has not yet used
    // the mapping at `ram`.
    unsafe {
        let list = checked(syscall(SYS_OPEN, c"/ram.map".as_ptr(), O_RDONLY))?;
        loop {
            let read = checked(syscall(SYS_READ, list, steps.as_mut_ptr(), size_of_val(&steps)))?;
            if read == 0 {
                break;
            }
            for &[start, length, file, offset] in steps.iter().take(read as usize / 32) {
                let (flags, fd) = match file {
                    ADVICE => {
                        syscall(SYS_MADVISE, ram + start, length, offset);
                        continue;
                    }
                    ZEROS => (MAP_PRIVATE_FIXED_NORESERVE | MAP_ANONYMOUS, FAILED),
                    _ => {
                        let fd = fds.get_mut(file as usize)?;
                        if *fd == FAILED {
                            *fd = checked(syscall(SYS_OPEN, path(file as u8).as_ptr(), O_RDONLY))?;
                        }
                        (MAP_PRIVATE_FIXED_NORESERVE, *fd)
                    }
                };
                checked(syscall(SYS_MMAP, ram + start, length, PROT_READ_WRITE, flags, fd, offset))?;
            }
        }
        for fd in fds.into_iter().skip(1).chain([list]).filter(|fd| *fd != FAILED) {
            syscall(SYS_CLOSE, fd);
        }
    }
    Some(())
}

fn path(number: u8) -> [u8; 8] {
    let mut path = *b"/ram.00\0";
    (path[5], path[6]) = (b'0' + number / 10, b'0' + number % 10);
    path
}
