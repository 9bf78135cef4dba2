//! The jail's own seccomp filter, in force before the VMM's first instruction.
//!
//! Each VMM adds a stricter filter that fits its build. This one holds whatever the build: it shuts
//! the parts of the kernel that no VMM of ours uses and that need no capability.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const X32_SYSCALL_BIT: u32 = 0x4000_0000;
// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

const DENIED: &[libc::c_long] = &[
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_chroot,
    // Its flags are out of a filter's sight. libc falls back to `clone`.
    libc::SYS_clone3,
    libc::SYS_fsopen,
    libc::SYS_io_uring_setup,
    libc::SYS_keyctl,
    libc::SYS_modify_ldt,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_personality,
    libc::SYS_pivot_root,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_ptrace,
    libc::SYS_request_key,
    libc::SYS_setns,
    // These can put a read-only file's cached pages where a kernel bug writes to them.
    libc::SYS_splice,
    libc::SYS_sendfile,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_unshare,
    libc::SYS_vmsplice,
];

/// The filter. What it denies fails with `ENOSYS`, as on a kernel that was built without it.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small constants")]
pub(super) fn filter() -> Vec<sock_filter> {
    let op = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| op(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let deny = op(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0);
    let allow = op(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0);
    let deny_if = |test, k| [op(BPF_JMP | test | BPF_K, k, 0, 1), deny];
    let deny_unless = |test, k| [op(BPF_JMP | test | BPF_K, k, 1, 0), deny];

    let mut filter = vec![load(ARCH)];
    filter.extend(deny_unless(BPF_JEQ, AUDIT_ARCH_X86_64));
    filter.push(load(NUMBER));
    filter.extend(deny_if(BPF_JSET, X32_SYSCALL_BIT));
    filter.extend(DENIED.iter().flat_map(|number| deny_if(BPF_JEQ, *number as u32)));
    let by_argument = [
        // A user namespace would give the VMM capabilities again.
        (libc::SYS_clone, deny_if(BPF_JSET, libc::CLONE_NEWUSER as u32)),
        // The taps are its only way onto a network, so the guest's egress policy binds it too.
        (libc::SYS_socket, deny_unless(BPF_JEQ, libc::AF_UNIX as u32)),
    ];
    for (number, [test, deny]) in by_argument {
        let skip_others = op(BPF_JMP | BPF_JEQ | BPF_K, number as u32, 0, 4);
        filter.extend([skip_others, load(FIRST_ARGUMENT), test, deny, allow]);
    }
    filter.push(allow);
    filter
}

/// Binds the calling thread, and all that it starts, to `filter`. It does not allocate.
pub(super) fn install(filter: &[sock_filter]) -> rustix::io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    let len = u16::try_from(filter.len()).map_err(|_| rustix::io::Errno::INVAL)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut() };
    // SAFETY: `program` describes `filter`, which the kernel only reads.
    super::spawn::check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program)
    })
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::super::spawn::check;
    use super::*;

    #[test]
    fn namespaces_and_networks_are_denied_and_threads_are_not() {
        // The kernel itself rejects these calls as invalid, so none has an effect.
        let attempts = || {
            // SAFETY: no call takes a pointer, or gets past the check of its flags.
            unsafe {
                let clone = libc::CLONE_NEWUSER | libc::CLONE_FS;
                [
                    check(libc::syscall(libc::SYS_unshare, -1)),
                    check(libc::syscall(libc::SYS_clone, clone, 0, 0, 0, 0)),
                    check(libc::syscall(libc::SYS_socket, libc::AF_INET, -1, 0)),
                ]
            }
        };
        let filtered = std::thread::spawn(move || {
            assert_eq!(attempts(), [Err(Errno::INVAL); 3]);
            install(&filter()).unwrap();
            std::os::unix::net::UnixDatagram::unbound().unwrap();
            std::thread::spawn(attempts).join().unwrap()
        });
        assert_eq!(filtered.join().unwrap(), [Err(Errno::NOSYS); 3]);
    }
}
