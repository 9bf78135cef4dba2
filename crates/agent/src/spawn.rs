//! Starts a process straight inside a cgroup, without copying the agent's address space.
//!
//! The standard library can do neither: it forks whenever a child needs preparing, and moving a
//! child to a cgroup afterwards waits for an RCU grace period.

use std::arch::asm;
use std::ffi::{CStr, CString, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicI32, Ordering};

use crate::place::Limits;
use crate::system::Placement;
use crate::system::container;
use crate::users::User;

const CLONE_VM: u64 = 0x100;
const CLONE_VFORK: u64 = 0x4000;
const CLONE_NEWNS: u64 = 0x2_0000;
const CLONE_NEWPID: u64 = 0x2000_0000;
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub struct Spawn<'a> {
    /// The paths to try, in order.
    pub programs: &'a [CString],
    pub argv: &'a [CString],
    pub env: &'a [CString],
    pub cwd: &'a CStr,
    pub user: &'a User,
    /// None of these may itself be descriptor 0, 1 or 2.
    pub stdio: [BorrowedFd<'a>; 3],
    /// Whether `stdio` is to be the controlling terminal.
    pub terminal: bool,
    pub place: Placement<'a>,
}

pub struct Child {
    pub pid: u32,
    /// Its pid as it sees it, which differs in a service or under systemd.
    pub own_pid: u32,
    /// Why the program could not be run. The process has then exited as a shell would: with 127 if
    /// the program is missing, else with 126.
    pub failure: Option<io::Error>,
}

/// What the child reads from the memory that it shares with its suspended parent.
struct ChildContext<'a> {
    spawn: &'a Spawn<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    errno: AtomicI32,
    own_pid: AtomicI32,
}

impl Spawn<'_> {
    /// This blocks until the program has been loaded.
    pub fn start(&self) -> io::Result<Child> {
        let pointers = |strings: &[CString]| {
            strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let context = ChildContext {
            spawn: self,
            argv: pointers(self.argv),
            env: pointers(self.env),
            errno: AtomicI32::new(0),
            own_pid: AtomicI32::new(0),
        };
        // SAFETY: clone_args is plain integers, for which zero is valid.
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        arguments.flags = CLONE_VM | CLONE_VFORK | CLONE_CLEAR_SIGHAND | CLONE_INTO_CGROUP;
        arguments.exit_signal = libc::SIGCHLD.unsigned_abs().into();
        let (call, first, second) = match self.place {
            Placement::Cgroup(cgroup) | Placement::Entered(cgroup, _) | Placement::Init(cgroup) => {
                if let Placement::Init(_) = self.place {
                    arguments.flags |= CLONE_NEWPID | CLONE_NEWNS;
                }
                arguments.cgroup = cgroup.as_raw_fd().unsigned_abs().into();
                (libc::SYS_clone3, (&raw const arguments) as u64, size_of_val(&arguments))
            }
            // A container's filter refuses `clone3`, whose flags it cannot see.
            Placement::Container { .. } => {
                (libc::SYS_clone, CLONE_VM | CLONE_VFORK | arguments.exit_signal, 0)
            }
        };
        let _sharing =
            matches!(self.place, Placement::Container { .. }).then(container::DumpableGuard::begin);
        let returned: i64;
        // SAFETY: this is vfork. The calling thread is suspended until the child execs or exits, so
        // the child may use its stack, and does so only below the stack pointer: it never returns
        // into this function. Its signal handlers are cleared, or else only write to a pipe.
        unsafe {
            asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "mov rdi, rdx",
                "call {child}",
                "2:",
                child = sym child,
                inlateout("rax") call => returned,
                in("rdi") first,
                in("rsi") second,
                in("rdx") &context,
                clobber_abi("C"),
            );
        }
        let Ok(pid) = u32::try_from(returned) else {
            return Err(io::Error::from_raw_os_error(
                i32::try_from(-returned).unwrap_or(libc::EINVAL),
            ));
        };
        let errno = context.errno.load(Ordering::Acquire);
        let own_pid = context.own_pid.load(Ordering::Acquire).unsigned_abs();
        Ok(Child {
            pid,
            own_pid,
            failure: (errno != 0).then(|| io::Error::from_raw_os_error(errno)),
        })
    }
}

/// The child. It shares memory with the agent's other threads, so it must not allocate or lock.
extern "C" fn child(context: &ChildContext<'_>) -> ! {
    context.own_pid.store(rustix::process::getpid().as_raw_pid(), Ordering::Release);
    let errno = if prepare(context.spawn) { execute(context) } else { last_errno() };
    context.errno.store(errno, Ordering::Release);
    // SAFETY: _exit runs no handlers, and ends only this process.
    unsafe { libc::_exit(if errno == libc::ENOENT { 127 } else { 126 }) }
}

fn prepare(spawn: &Spawn<'_>) -> bool {
    let User { owner, groups, .. } = spawn.user;
    let is_placed = match spawn.place {
        Placement::Cgroup(_) => true,
        Placement::Entered(_, limits) => limits.is_none_or(Limits::apply),
        Placement::Init(_) => mount_own_filesystems(),
        Placement::Container { step } => container::become_command(step),
    };
    if !is_placed {
        return false;
    }
    // SAFETY: these are plain system calls on live descriptors and on memory that the suspended
    // parent owns. Credentials go through `syscall` because libc's wrappers signal every thread.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL) != libc::SIG_ERR
            && (0..).zip(&spawn.stdio).all(|(number, fd)| libc::dup2(fd.as_raw_fd(), number) >= 0)
            && libc::setsid() >= 0
            && (!spawn.terminal || libc::ioctl(0, libc::TIOCSCTTY, 0) == 0)
            && libc::chdir(spawn.cwd.as_ptr()) == 0
            && libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) == 0
            && libc::syscall(libc::SYS_setresgid, owner.gid, owner.gid, owner.gid) == 0
            && libc::syscall(libc::SYS_setresuid, owner.uid, owner.uid, owner.uid) == 0
    }
}

/// Has `/proc` and `/sys/fs/cgroup` show only the new namespaces.
fn mount_own_filesystems() -> bool {
    let flags = libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
    let replace = |(kind, path): (&CStr, &CStr)| {
        // SAFETY: the pointers are to constant strings.
        unsafe {
            libc::umount2(path.as_ptr(), libc::MNT_DETACH);
            libc::mount(kind.as_ptr(), path.as_ptr(), kind.as_ptr(), flags, std::ptr::null()) == 0
        }
    };
    // SAFETY: it takes no pointer.
    let has_own_cgroups = unsafe { libc::unshare(libc::CLONE_NEWCGROUP) } == 0;
    has_own_cgroups
        && [(c"proc", c"/proc"), (c"cgroup2", c"/sys/fs/cgroup")].into_iter().all(replace)
}

/// Tries each path as `execvp` does, and gives the most telling error.
fn execute(context: &ChildContext<'_>) -> i32 {
    let mut errno = libc::ENOENT;
    for program in context.spawn.programs {
        // SAFETY: both lists end in null, and point to strings that the suspended parent owns.
        unsafe { libc::execve(program.as_ptr(), context.argv.as_ptr(), context.env.as_ptr()) };
        match last_errno() {
            libc::ENOENT | libc::ENOTDIR => {}
            libc::EACCES => errno = libc::EACCES,
            other => return other,
        }
    }
    errno
}

fn last_errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL)
}
