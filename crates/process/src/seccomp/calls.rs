//! The kernel's system calls, by what the filter does with them.
//!
//! A call that is in no list fails with `ENOSYS`, as on a kernel without it, so programs fall back to
//! an older way. That is every call newer than Linux 6.18, and these:
//!
//! | Calls | Why |
//! |---|---|
//! | `io_uring_*` | Its operations pass no filter, and CRIU cannot dump a ring |
//! | `clone3` | Its flags are in memory, where a filter cannot read them |
//! | `socketcall` | Likewise its arguments. A 32-bit program must use `socket` and its kin |
//! | `pkey_*`, `landlock_*`, `mseal`, `memfd_secret`, `map_shadow_stack` | CRIU does not keep what they set up, so a program would change at a fork |
//! | `statmount`, `listmount`, `lsm_*` | They describe the host, and `/proc` has what programs need |
//! | `modify_ldt`, `vm86*`, `uselib`, `ustat`, `sysfs`, `_sysctl`, `old*` and their like | Obsolete, and little examined |

/// Passed to the kernel whatever their arguments. It still checks capabilities.
pub const ALLOWED: &[&str] = &[
    // Descriptors.
    "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close
     close_range dup dup2 dup3 fcntl flock pipe pipe2 sendfile splice tee vmsplice copy_file_range",
    // Files and folders.
    "open openat openat2 creat access faccessat faccessat2 stat fstat lstat newfstatat statx statfs
     fstatfs getdents getdents64 getcwd chdir fchdir chroot mkdir mkdirat rmdir mknod mknodat link
     linkat symlink symlinkat readlink readlinkat unlink unlinkat rename renameat renameat2 truncate
     ftruncate fallocate name_to_handle_at memfd_create",
    // Their attributes.
    "umask chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat
     utimensat setxattr lsetxattr fsetxattr setxattrat getxattr lgetxattr fgetxattr getxattrat
     listxattr llistxattr flistxattr listxattrat removexattr lremovexattr fremovexattr removexattrat
     file_getattr file_setattr",
    // The page cache, and asynchronous I/O of the older kind.
    "syncfs fsync fdatasync sync_file_range readahead fadvise64 cachestat io_setup io_destroy
     io_submit io_cancel io_getevents io_pgetevents",
    // Waiting for events.
    "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
     epoll_pwait2 eventfd eventfd2 inotify_init inotify_init1 inotify_add_watch inotify_rm_watch",
    // Memory.
    "brk mmap munmap mremap mprotect msync mincore madvise remap_file_pages mlock mlock2 munlock
     mlockall munlockall membarrier mbind get_mempolicy set_mempolicy set_mempolicy_home_node",
    // Processes and threads.
    "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid setpgid
     getpgrp getsid setsid pidfd_open prctl arch_prctl seccomp set_tid_address set_thread_area
     get_thread_area rseq futex futex_waitv futex_wake futex_wait futex_requeue set_robust_list
     get_robust_list restart_syscall",
    // Debuggers, which see only the sandbox's own processes.
    "ptrace process_vm_readv process_vm_writev process_madvise process_mrelease pidfd_getfd kcmp",
    // Users and capabilities.
    "getuid geteuid getresuid setuid setreuid setresuid setfsuid getgid getegid getresgid setgid
     setregid setresgid setfsgid getgroups setgroups capget capset",
    // Scheduling and limits.
    "sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam sched_getattr
     sched_setattr sched_getscheduler sched_setscheduler sched_get_priority_max
     sched_get_priority_min sched_rr_get_interval getpriority setpriority ioprio_get ioprio_set
     getcpu getrlimit setrlimit prlimit64 getrusage times",
    // Signals.
    "kill tkill tgkill pidfd_send_signal rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending
     rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo rt_sigsuspend sigaltstack signalfd signalfd4
     pause",
    // Clocks and timers. Without a capability of the host's, the two that adjust can only read.
    "time gettimeofday clock_gettime clock_getres adjtimex clock_adjtime nanosleep clock_nanosleep
     alarm getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete
     timerfd_create timerfd_settime timerfd_gettime",
    // Sockets that exist already.
    "bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
     sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg",
    // System V and POSIX IPC, within the sandbox's IPC namespace.
    "shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open
     mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr",
    // The system. The names are those of the sandbox's UTS namespace.
    "uname sysinfo getrandom sethostname setdomainname",
    // For the agent, which alone has the capability that the kernel asks for.
    "mount umount2 open_tree move_mount pivot_root",
    // The 32-bit forms of the above.
    "_llseek _newselect mmap2 fcntl64 sendfile64 stat64 fstat64 lstat64 fstatat64 statfs64 fstatfs64
     truncate64 ftruncate64 fadvise64_64 chown32 fchown32 lchown32 getuid32 geteuid32 getresuid32
     setuid32 setreuid32 setresuid32 setfsuid32 getgid32 getegid32 getresgid32 setgid32 setregid32
     setresgid32 setfsgid32 getgroups32 setgroups32 ugetrlimit nice waitpid ipc signal sigaction
     sigprocmask sigreturn sigpending sigsuspend clock_gettime64 clock_getres_time64 clock_adjtime64
     clock_nanosleep_time64 timer_gettime64 timer_settime64 timerfd_gettime64 timerfd_settime64
     futex_time64 ppoll_time64 pselect6_time64 recvmmsg_time64 rt_sigtimedwait_time64
     utimensat_time64 io_pgetevents_time64 mq_timedsend_time64 mq_timedreceive_time64
     semtimedop_time64 sched_rr_get_interval_time64",
];

/// Refused with `EPERM`, which is what a user without privileges expects of them.
pub const FORBIDDEN: &[&str] = &[
    // The rest of the mount API, and joining namespaces, which not even the agent needs.
    "open_tree_attr mount_setattr fsopen fsconfig fsmount fspick setns",
    // These run programs in the kernel, watch it, or stall it at a moment of the caller's choosing.
    "bpf perf_event_open userfaultfd fanotify_init fanotify_mark syslog",
    // Keyrings have the host's quotas, and asking for a key starts a program on the host.
    "add_key request_key keyctl",
    // This opens a file without walking a path to it.
    "open_by_handle_at",
    // These change the whole machine.
    "init_module finit_module delete_module kexec_load kexec_file_load reboot swapon swapoff acct
     quotactl quotactl_fd iopl ioperm vhangup migrate_pages move_pages settimeofday
     clock_settime",
];

/// Calls that return success without being made. `sync` would wait for every disk of the host and
/// of all other sandboxes. It is not needed, since the host flushes a sandbox's disks whenever it
/// stores them.
pub const SKIPPED: &[&str] = &["sync"];

/// The names in a list.
pub fn names(list: &[&'static str]) -> impl Iterator<Item = &'static str> {
    list.iter().flat_map(|group| group.split_whitespace())
}
