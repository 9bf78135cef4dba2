//! The filter, run by the kernel on a thread of the test. Every call that it should refuse is made
//! with arguments that the kernel itself rejects, so none has an effect even without the filter.

use std::collections::HashSet;
use std::io;
use std::process::Command;

use libc::{EAFNOSUPPORT, EBADF, EINVAL, ENOSYS, EPERM, c_int, c_long};

use super::{calls, filter, number_32, number_64};

fn filtered<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        let mut filter = filter();
        let len = u16::try_from(filter.len() / 8).unwrap();
        let program = libc::sock_fprog { len, filter: filter.as_mut_ptr().cast() };
        // SAFETY: `program` describes `filter`, which the kernel only reads.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// The call's error, or 0. Its other arguments are all ones, which is no valid pointer or descriptor.
fn errno(number: c_long, first: &[c_int]) -> c_int {
    let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|at| c_long::from(*first.get(at).unwrap_or(&-1)));
    // SAFETY: no test passes a pointer to memory, or a descriptor that anything owns.
    match unsafe { libc::syscall(number, a, b, c, d, e) } {
        -1 => io::Error::last_os_error().raw_os_error().unwrap(),
        _ => 0,
    }
}

/// The same for a call of the 32-bit table, with two arguments.
fn errno_32(number: c_int, [first, second]: [c_int; 2]) -> c_int {
    let result: c_int;
    // SAFETY: as above. The compiler keeps `rbx` for itself, so it is swapped in and back.
    unsafe {
        std::arch::asm!(
            "xchg {first}, rbx", "int 0x80", "xchg {first}, rbx",
            first = inout(reg) c_long::from(first) => _,
            inout("eax") number => result, in("ecx") second, in("edx") 0,
            out("r8") _, out("r9") _, out("r10") _, out("r11") _,
        );
    }
    (-result).max(0)
}

#[test]
fn every_listed_call_exists_and_is_listed_once() {
    let mut seen = HashSet::new();
    for name in
        [calls::ALLOWED, calls::FORBIDDEN, calls::SKIPPED].into_iter().flat_map(calls::names)
    {
        assert!(number_64(name).or(number_32(name)).is_some(), "{name}");
        assert!(seen.insert(name), "{name}");
    }
}

#[test]
fn ordinary_programs_run() {
    let script = "ls -l / | sort | gzip | gunzip >/dev/null && setarch -R uname -s && sleep 0.01";
    let output = filtered(|| Command::new("sh").args(["-c", script]).output().unwrap());
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"Linux\n"[..]));
    assert_eq!(filtered(|| std::thread::spawn(|| 7).join().unwrap()), 7);
}

#[test]
fn dangerous_calls_are_forbidden_and_unlisted_ones_do_not_exist() {
    use libc::*;
    const X32: c_long = 0x4000_0000;
    let forbidden = [
        SYS_fsopen,
        SYS_mount_setattr,
        SYS_setns,
        SYS_bpf,
        SYS_perf_event_open,
        SYS_keyctl,
        SYS_userfaultfd,
        SYS_finit_module,
        SYS_kexec_file_load,
        SYS_open_by_handle_at,
        SYS_syslog,
    ];
    let unlisted = [SYS_io_uring_setup, SYS_clone3, SYS_pkey_alloc, SYS_getpid | X32, 1000, -1];
    filtered(|| {
        forbidden.iter().for_each(|call| assert_eq!(errno(*call, &[]), EPERM, "{call}"));
        unlisted.iter().for_each(|call| assert_eq!(errno(*call, &[]), ENOSYS, "{call}"));
        assert_eq!(errno(SYS_ptrace, &[]), ESRCH);
        assert_eq!(errno(SYS_chroot, &[]), EFAULT);
        assert_eq!(errno(SYS_shmctl, &[]), EINVAL);
    });
}

#[test]
fn no_namespace_can_be_made_but_the_agents_for_mounts() {
    use libc::*;
    let namespaces =
        [CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET, CLONE_NEWIPC, CLONE_NEWUTS, CLONE_NEWCGROUP];
    // A thread that shares no signal handlers is invalid, and so is leaving a group of threads.
    let attempts = || {
        namespaces.map(|flag| {
            [SYS_clone, SYS_unshare].map(|call| errno(call, &[flag | CLONE_THREAD, 0, 0, 0, 0]))
        })
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(attempts).join().unwrap()), [[EINVAL; 2]; 6]);
    assert_eq!(filtered(attempts), [[EPERM; 2]; 6]);
    filtered(|| {
        assert_eq!(errno(SYS_unshare, &[CLONE_NEWTIME]), EPERM);
        assert_eq!(errno(SYS_clone, &[CLONE_NEWNS | CLONE_THREAD]), EPERM);
        assert_eq!(errno(SYS_unshare, &[CLONE_NEWNS | CLONE_FS]), 0);
        assert_eq!(errno(SYS_clone, &[CLONE_THREAD]), EINVAL);
    });
}

#[test]
fn only_common_kinds_of_socket_can_be_made() {
    use libc::*;
    // The kernel rejects this flag before it looks at anything else, so `EINVAL` means "passed".
    const UNKNOWN_FLAG: c_int = 0x100;
    let cases = [
        (AF_UNIX, SOCK_SEQPACKET, 0, EINVAL),
        (AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0, EINVAL),
        (AF_INET6, SOCK_STREAM, IPPROTO_TCP, EINVAL),
        (AF_INET, SOCK_DGRAM, IPPROTO_ICMP, EINVAL),
        (AF_INET6, SOCK_DGRAM | SOCK_NONBLOCK, IPPROTO_UDP, EINVAL),
        (AF_INET, SOCK_RAW, IPPROTO_RAW, EINVAL),
        (AF_NETLINK, SOCK_RAW, NETLINK_ROUTE, EINVAL),
        (AF_PACKET, SOCK_RAW, 0, EINVAL),
        (AF_INET, SOCK_STREAM, IPPROTO_SCTP, EPROTONOSUPPORT),
        (AF_INET6, SOCK_STREAM, IPPROTO_MPTCP, EPROTONOSUPPORT),
        (AF_INET, SOCK_DGRAM, IPPROTO_UDPLITE, EPROTONOSUPPORT),
        (AF_INET, SOCK_DCCP, 0, ESOCKTNOSUPPORT),
        (AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER, EPROTONOSUPPORT),
        (AF_NETLINK, SOCK_RAW, NETLINK_XFRM, EPROTONOSUPPORT),
        (AF_VSOCK, SOCK_STREAM, 0, EAFNOSUPPORT),
        (AF_ALG, SOCK_SEQPACKET, 0, EAFNOSUPPORT),
        (AF_TIPC, SOCK_STREAM, 0, EAFNOSUPPORT),
    ];
    filtered(|| {
        for case @ (family, kind, protocol, expected) in cases {
            for call in [SYS_socket, SYS_socketpair] {
                let arguments = [family, kind | UNKNOWN_FLAG, protocol];
                assert_eq!(errno(call, &arguments), expected, "{case:?}");
            }
        }
    });
}

#[test]
fn requests_that_reach_beyond_one_file_are_forbidden() {
    // Those that libc lacks are from the kernel's fs.h and ext4.h.
    const FS_IOC_FIEMAP: libc::Ioctl = 0xc020_660b;
    const FIFREEZE: libc::Ioctl = 0xc004_5877;
    const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d;
    const EXT4_IOC_MOVE_EXT: libc::Ioctl = 0xc028_660f;
    const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
    let request = |request: libc::Ioctl| {
        errno(libc::SYS_ioctl, &[-1, u32::try_from(request).unwrap().cast_signed()])
    };
    filtered(|| {
        let terminal = [libc::TIOCSTI, libc::TIOCLINUX, libc::TIOCSETD];
        assert_eq!(terminal.map(request), [EPERM; 3]);
        let filesystem = [FIFREEZE, EXT4_IOC_SHUTDOWN, EXT4_IOC_MOVE_EXT, EXT4_IOC_RESIZE_FS];
        assert_eq!(filesystem.map(request), [EPERM; 4]);
        let usual = [libc::TCGETS, libc::TIOCGWINSZ, libc::FS_IOC_SETFLAGS, FS_IOC_FIEMAP];
        assert_eq!(usual.map(request), [EBADF; 4]);
    });
}

#[test]
fn a_personality_may_fix_addresses_but_not_map_page_zero() {
    let set = |persona| errno(libc::SYS_personality, &[persona]);
    let answers = filtered(|| [-1, libc::ADDR_NO_RANDOMIZE, 0, libc::MMAP_PAGE_ZERO].map(set));
    assert_eq!(answers, [0, 0, 0, EPERM]);
}

#[test]
fn calls_of_the_32_bit_table_meet_the_same_rules() {
    // The numbers are those of the kernel's syscall_32.tbl.
    let cases = [
        ("getpid", 20, [0, 0], 0),
        ("bpf", 357, [-1, -1], ENOSYS),
        ("ioctl", 54, [-1, 0x5412], EPERM),
        ("ioctl", 54, [-1, 0x5401], EBADF),
        ("socketcall", 102, [-1, -1], ENOSYS),
        ("clone", 120, [libc::CLONE_NEWUSER | libc::CLONE_THREAD, 0], EPERM),
        ("unshare", 310, [libc::CLONE_THREAD | libc::CLONE_NEWUSER, 0], EPERM),
        ("socket", 359, [libc::AF_VSOCK, -1], EAFNOSUPPORT),
        ("socket", 359, [libc::AF_INET, 0x101], EINVAL),
    ];
    filtered(|| {
        for (name, number, arguments, expected) in cases {
            assert_eq!(errno_32(number, arguments), expected, "{name}");
        }
    });
}
