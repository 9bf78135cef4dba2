//! Starts a process inside a jail.
//!
//! The child shares the server's memory until it executes the VMM, as with `vfork`, so a start
//! costs the same however large the server is. In return the child must not allocate, lock or
//! unwind: all that it needs is prepared first, and it makes only system calls.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_long};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{io, ptr};

use ortet_agent_proto::link::TAP_GROUP;
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{self, MountPropagationFlags, MoveMountFlags, UnmountFlags};
use rustix::process::{self, Gid, Resource, Rlimit, Uid, WaitId, WaitIdOptions};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType};

use super::cgroup::Entry;
use super::{Root, seccomp};
use crate::Result;
use crate::error::Context;

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const STACK_BYTES: usize = 256 << 10;
/// More descriptors than a VMM is ever given.
const MAX_FDS: usize = 8;

/// A process to start.
pub(super) struct Plan<'a> {
    pub(super) root: &'a Root,
    pub(super) netns: &'a OwnedFd,
    pub(super) entry: &'a Entry,
    pub(super) uid_base: u32,
    /// The first is the program's path in the jail.
    pub(super) args: &'a [String],
    pub(super) env: &'a [String],
    /// Become descriptors 0 and up. All others are closed.
    pub(super) fds: &'a [OwnedFd],
}

/// What the parent and the child share.
struct Shared<'a> {
    plan: &'a Plan<'a>,
    argv: &'a [*const c_char],
    envp: &'a [*const c_char],
    filter: &'a [libc::sock_filter],
    /// What the child is doing, and why that failed.
    step: &'static str,
    failure: Option<Errno>,
}

/// Returns the pid and a pidfd once the program has been executed.
pub(super) fn spawn(plan: &Plan<'_>) -> Result<(u32, OwnedFd)> {
    assert!(plan.fds.len() <= MAX_FDS);
    let (args, env) = (c_strings(plan.args)?, c_strings(plan.env)?);
    let mut shared = Shared {
        plan,
        argv: &pointers(&args),
        envp: &pointers(&env),
        filter: &seccomp::filter(),
        step: "",
        failure: None,
    };
    let (pid, pidfd) = clone(&mut shared).doing("create the VMM's process")?;
    if let Some(errno) = shared.failure {
        let _ = process::waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED);
        return Err(errno).doing(shared.step);
    }
    Ok((pid, pidfd))
}

fn c_strings(strings: &[String]) -> Result<Vec<CString>> {
    strings.iter().map(|text| CString::new(&**text).doing("pass the VMM its arguments")).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

fn clone(shared: &mut Shared<'_>) -> io::Result<(u32, OwnedFd)> {
    // The element type gives the stack its alignment.
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
    let mut pidfd: RawFd = -1;
    let like_vfork = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD;
    let apart = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    // SAFETY: the struct is all integers, and zero means "not used" for each.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = u64::from((like_vfork | apart).cast_unsigned()) | CLONE_CLEAR_SIGHAND;
    args.pidfd = (&raw mut pidfd) as u64;
    args.exit_signal = libc::SIGCHLD.cast_unsigned().into();
    args.stack = stack.as_mut_ptr() as u64;
    args.stack_size = STACK_BYTES as u64;
    if let Entry::V2(cgroup) = shared.plan.entry {
        args.flags |= CLONE_INTO_CGROUP;
        args.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
    }
    let result: i64;
    // SAFETY: libc has no wrapper that runs a function on the new stack. The child calls `child`
    // there, which never returns, so it never touches this frame. This thread is suspended until
    // the child has executed or exited, so `shared`, `stack` and this thread's errno are the
    // child's alone meanwhile. It runs none of our signal handlers, which are cleared.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {child}",
            "2:",
            child = sym child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const args,
            in("rsi") size_of_val(&args),
            in("r12") ptr::from_mut(shared),
            out("rcx") _,
            out("r11") _,
        );
    }
    match u32::try_from(result) {
        // SAFETY: the kernel has just made this descriptor for us.
        Ok(pid) => Ok((pid, unsafe { OwnedFd::from_raw_fd(pidfd) })),
        Err(_) => Err(io::Error::from_raw_os_error(i32::try_from(-result).unwrap_or(libc::EIO))),
    }
}

extern "C" fn child(shared: &mut Shared<'_>) -> ! {
    let Err(errno) = enter(shared);
    shared.failure = Some(errno);
    // SAFETY: this ends only the child, and runs no exit handler of the server's.
    unsafe { libc::_exit(127) }
}

fn enter(shared: &mut Shared<'_>) -> Result<Infallible, Errno> {
    let plan = shared.plan;
    shared.step = "put the VMM in its cgroup";
    if let Entry::V1(tasks) = plan.entry {
        tasks.iter().try_for_each(|tasks| rustix::io::write(tasks, b"0").map(drop))?;
    }
    shared.step = "choose the VMM's uid";
    let id = plan.uid_base.checked_add(host_pid()?).ok_or(Errno::OVERFLOW)?;

    shared.step = "put the VMM in its namespaces";
    // Its own session, so that what ends the server does not reach it.
    process::setsid()?;
    thread::move_into_link_name_space(plan.netns.as_fd(), Some(LinkNameSpaceType::Network))?;
    rustix::system::sethostname(b"vmm")?;

    shared.step = "enter the jail's filesystem";
    change_root(plan.root)?;
    shared.step = "pass the VMM its descriptors";
    renumber(plan.fds)?;
    shared.step = "drop the VMM's privileges";
    drop_privileges(id)?;
    shared.step = "install the VMM's seccomp filter";
    seccomp::install(shared.filter)?;

    shared.step = "execute the VMM";
    // SAFETY: both lists end with a null, and point at strings that the parent keeps alive.
    unsafe { libc::execve(*shared.argv.as_ptr(), shared.argv.as_ptr(), shared.envp.as_ptr()) };
    Err(last_errno())
}

/// `getpid` says 1 here, but the host's `/proc` knows better. No two live processes share the
/// answer, so a uid made from it needs no agreement between nodes.
fn host_pid() -> Result<u32, Errno> {
    let mut buffer = [0; 16];
    let length = rustix::fs::readlinkat_raw(CWD, c"/proc/self", &mut buffer[..])?;
    let text = buffer.get(..length).and_then(|digits| str::from_utf8(digits).ok());
    text.and_then(|text| text.parse().ok()).ok_or(Errno::SRCH)
}

fn change_root(root: &Root) -> Result<(), Errno> {
    let attach = |tree: &OwnedFd, at: &CStr| {
        mount::move_mount(tree, c"", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
    };
    mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    attach(&root.tmpfs, c"/")?;
    process::fchdir(&root.tmpfs)?;
    root.binds.iter().try_for_each(|(name, tree)| attach(tree, name))?;
    // This stacks the old root on the new one, from where it is detached.
    process::pivot_root(c".", c".")?;
    mount::unmount(c".", UnmountFlags::DETACH)?;
    process::chdir(c"/")
}

fn renumber(fds: &[OwnedFd]) -> Result<(), Errno> {
    let mut copies = [-1; MAX_FDS];
    // SAFETY: the child has its own table of descriptors, and uses none of the old ones after this.
    unsafe {
        // Out of the way first, since a source may sit on another's target.
        for (copy, fd) in copies.iter_mut().zip(fds) {
            *copy = libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD, MAX_FDS);
            check((*copy).into())?;
        }
        for (target, copy) in (0..).zip(copies).take(fds.len()) {
            check(libc::dup2(copy, target).into())?;
        }
        check(libc::syscall(libc::SYS_close_range, fds.len(), u32::MAX, 0))
    }
}

/// libc's own calls would signal the server's threads to follow, so these are the per-thread ones.
fn drop_privileges(id: u32) -> Result<(), Errno> {
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            // Past the last one that this kernel knows.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[Gid::from_raw(TAP_GROUP)])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
}

/// The outcome of a libc call that returned `status`.
pub(super) fn check(status: c_long) -> Result<(), Errno> {
    if status < 0 { Err(last_errno()) } else { Ok(()) }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}
