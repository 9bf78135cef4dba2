//! The jail's own seccomp filter, in force before the VMM's first instruction.
//!
//! Each VMM adds a stricter filter that fits its build. This one holds whatever the build: it shuts
//! the parts of the kernel that no VMM of ours uses and that need no capability.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use rustix::io::Errno;
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule, TargetArch, sock_filter};

const ENOSYS: u32 = libc::ENOSYS.cast_unsigned();

/// Denies every call of the x32 ABI. Those have bit 30 set in their numbers, so they would get past
/// the list below, and `seccompiler` cannot test a bit of a call's number.
#[expect(clippy::cast_possible_truncation, reason = "opcodes have 16 bits")]
const DENY_X32: [sock_filter; 3] = [
    sock_filter { code: (libc::BPF_LD | libc::BPF_ABS) as u16, jt: 0, jf: 0, k: 0 },
    sock_filter { code: (libc::BPF_JMP | libc::BPF_JSET) as u16, jt: 0, jf: 1, k: 1 << 30 },
    sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ERRNO | ENOSYS },
];

const DENIED: &[libc::c_long] = &[
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_chroot,
    // A filter cannot read its flags, which are in memory. libc falls back to `clone`.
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
/// A 32-bit call kills the process.
pub(super) fn filter() -> &'static [sock_filter] {
    static FILTER: LazyLock<BpfProgram> =
        LazyLock::new(|| [&DENY_X32[..], &compile().expect("the rules are valid")].concat());
    &FILTER
}

fn compile() -> Result<BpfProgram, BackendError> {
    let if_first_argument = |test, value| {
        let condition = SeccompCondition::new(0, SeccompCmpArgLen::Dword, test, value)?;
        SeccompRule::new(vec![condition]).map(|rule| vec![rule])
    };
    let [new_user, unix] = [libc::CLONE_NEWUSER, libc::AF_UNIX].map(|it| it.unsigned_abs().into());
    let mut denied: BTreeMap<_, _> = DENIED.iter().map(|call| (*call, Vec::new())).collect();
    // A user namespace would give the VMM capabilities again.
    denied.insert(libc::SYS_clone, if_first_argument(SeccompCmpOp::MaskedEq(new_user), new_user)?);
    // The taps are the VMM's only way onto a network, so the guest's egress policy binds it too.
    denied.insert(libc::SYS_socket, if_first_argument(SeccompCmpOp::Ne, unix)?);
    let deny = SeccompAction::Errno(ENOSYS);
    SeccompFilter::new(denied, SeccompAction::Allow, deny, TargetArch::x86_64)?.try_into()
}

/// Binds the calling thread, and all that it starts, to `filter`. It does not allocate.
pub(super) fn install(filter: &[sock_filter]) -> rustix::io::Result<()> {
    seccompiler::apply_filter(filter).map_err(|error| match error {
        seccompiler::Error::Prctl(cause) | seccompiler::Error::Seccomp(cause) => {
            Errno::from_io_error(&cause).unwrap_or(Errno::INVAL)
        }
        _ => Errno::INVAL,
    })
}

#[cfg(test)]
mod tests {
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
            install(filter()).unwrap();
            std::os::unix::net::UnixDatagram::unbound().unwrap();
            std::thread::spawn(attempts).join().unwrap()
        });
        assert_eq!(filtered.join().unwrap(), [Err(Errno::NOSYS); 3]);
    }
}
