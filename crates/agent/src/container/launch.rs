//! One launch, which runs on the host as root, with one thread.
//!
//! Moving a process between cgroups waits for an RCU grace period. So a child is born in its v2
//! cgroup, and the launcher moves its one thread into the v1 cgroups beforehand. Neither waits.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use ortet_agent_proto::container::{
    AGENT, CRIU_KERNEL_FACTS, CRIU_MOUNTS, IDS, Kind, Mount, Plan, Size, Task,
};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount, mount_bind, mount_change, mount_remount,
};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid, WaitOptions};
use rustix::thread::{self, CpuSet, LinkNameSpaceType, UnshareFlags};
use rustix::time::{ClockId, clock_gettime};

use super::attach::attach_disks;
use super::{host_mounts, root};
use crate::error::{Context, Result, check, on_file};
use crate::system::container::SIZE_VARIABLE;
use crate::system::mounts::attach;
use crate::web;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// CRIU stores each tmpfs with `tar --gzip`, and compressing would keep the sandbox frozen for long.
const PLAIN_TAR: &str = r#"#!/bin/sh
for word; do shift; [ "$word" = --gzip ] || set -- "$@" "$word"; done
[ -x /usr/bin/tar ] && exec /usr/bin/tar "$@"
exec /bin/tar "$@"
"#;

/// Starts what `plan` says, and prints its pid.
pub fn launch(plan: &[u8]) -> Result<()> {
    let Plan { site, task } = web::parse(plan)?;
    for cgroup in &site.v1_cgroups {
        fs::write(cgroup.join("tasks"), "0").doing(on_file("join", cgroup))?;
    }
    if !site.cpus.is_empty() {
        let mut cpus = CpuSet::new();
        site.cpus.iter().for_each(|cpu| cpus.set(*cpu));
        thread::sched_setaffinity(None, &cpus).doing("choose CPUs")?;
    }
    let mounts = site.mounts.iter().map(|mount| Ok((mount, host_mounts::open(mount)?)));
    let mounts = mounts.collect::<Result<Vec<_>>>()?;
    let namespaces = match task {
        Task::Boot { .. } => libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNET,
        Task::Criu { .. } => 0,
        Task::Attach { pid } => return attach_disks(pid, &mounts),
    };
    let cgroup =
        site.cgroup.as_ref().map(|dir| File::open(dir).doing(on_file("open", dir))).transpose()?;
    let (mut gate, mut opener) = io::pipe().doing("make a pipe")?;
    let Some(child) = fork(namespaces, cgroup.as_ref()).doing("make a process")? else {
        drop(opener);
        gate.read_exact(&mut [0]).doing("hear from the launcher")?;
        rustix::process::setsid().doing("start a session")?;
        let Err(error) = match task {
            Task::Boot { size, filter } => become_init(&mounts, size, &filter),
            Task::Criu { argv, kernel_facts } => become_criu(&mounts, &argv, &kernel_facts),
            Task::Attach { .. } => unreachable!("it starts no process"),
        };
        return Err(error);
    };
    if !mounts.is_empty() {
        let users = match namespaces {
            0 => spare_user_namespace(site.first_id)?,
            _ => map_ids(child, site.first_id)?,
        };
        mounts.iter().try_for_each(|(it, tree)| host_mounts::set_up(it, tree, users.as_fd()))?;
    }
    writeln!(io::stdout(), "{}", child.as_raw_pid())
        .and_then(|()| opener.write_all(&[0]))
        .doing("hand over")
}

/// An id-mapped mount needs a user namespace. CRIU makes a restored container's namespace only
/// after the mounts are set up, so this makes a temporary one with the same mapping.
fn spare_user_namespace(first_id: u32) -> Result<File> {
    const MAKE: &str = "make a user namespace";
    let (mut gate, opener) = io::pipe().doing(MAKE)?;
    let Some(child) = fork(libc::CLONE_NEWUSER, None).doing(MAKE)? else {
        drop(opener);
        std::process::exit(gate.read(&mut [0]).is_err().into());
    };
    let users = map_ids(child, first_id)?;
    drop(opener);
    rustix::process::waitpid(Some(child), WaitOptions::empty()).doing(MAKE).map(|_| users)
}

/// Gives the child's user namespace.
fn map_ids(child: Pid, first_id: u32) -> Result<File> {
    let path = |name| format!("/proc/{}/{name}", child.as_raw_pid());
    for name in ["uid_map", "gid_map"] {
        fs::write(path(name), format!("0 {first_id} {IDS}")).doing(on_file("write", name))?;
    }
    File::open(path("ns/user")).doing("open a user namespace")
}

/// Gives `None` in the child.
pub fn fork(namespaces: libc::c_int, cgroup: Option<&File>) -> io::Result<Option<Pid>> {
    // SAFETY: clone_args is plain integers, for which zero is valid.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = namespaces.unsigned_abs().into();
    arguments.exit_signal = libc::SIGCHLD.unsigned_abs().into();
    if let Some(cgroup) = cgroup {
        arguments.flags |= CLONE_INTO_CGROUP;
        arguments.cgroup = cgroup.as_raw_fd().unsigned_abs().into();
    }
    // SAFETY: this is fork, in a process with one thread, so no lock is held in the child.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    check(pid).map(|()| i32::try_from(pid).ok().and_then(Pid::from_raw))
}

fn unshare(namespaces: UnshareFlags) -> Result<()> {
    // SAFETY: there is only one thread, and the descriptor table stays as it is.
    unsafe { thread::unshare_unsafe(namespaces) }.doing("make namespaces")
}

fn become_init(mounts: &[(&Mount, OwnedFd)], size: Size, filter: &[u8]) -> Result<Infallible> {
    unshare(UnshareFlags::NEWTIME)?;
    start_clocks().doing("set the container's clocks")?;
    thread::set_thread_groups(&[])
        .and_then(|()| thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT))
        .and_then(|()| thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))
        .doing("become the container's root")?;
    unshare(
        UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP,
    )?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    root::enter(mounts, size)?;
    install(filter).doing("install the seccomp filter")?;
    // Whatever the server inherited must not get in.
    // SAFETY: this only marks descriptors.
    check(unsafe { libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC.cast_signed()) })
        .doing("close descriptors")?;
    let size = serde_json::to_string(&size).unwrap_or_default();
    let mut agent = Command::new(AGENT);
    Err(agent.arg0("init").env_clear().env(SIZE_VARIABLE, size).exec()).doing("run the agent")
}

/// Enters the new time namespace, whose uptime begins now.
fn start_clocks() -> io::Result<()> {
    // The clocks start at one second, since no clock may be negative.
    let back = |clock| 1 - clock_gettime(clock).tv_sec;
    let (monotonic, boot) = (back(ClockId::Monotonic), back(ClockId::Boottime));
    fs::write(
        "/proc/self/timens_offsets",
        format!("monotonic {monotonic} 0\nboottime {boot} 0\n"),
    )?;
    let namespace = File::open("/proc/self/ns/time_for_children")?;
    Ok(thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Time))?)
}

/// Without `no_new_privs`, so that `sudo` works. `CAP_SYS_ADMIN` in the container allows that.
fn install(filter: &[u8]) -> io::Result<()> {
    let len = u16::try_from(filter.len() / size_of::<libc::sock_filter>());
    let len = len.or(Err(io::ErrorKind::InvalidInput))?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    // Without this flag, older kernels turn on the Speculative Store Bypass mitigation, which slows
    // every memory write.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only copies the `len` instructions that `filter` holds.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
    })
}

fn become_criu(
    mounts: &[(&Mount, OwnedFd)],
    argv: &[OsString],
    kernel_facts: &[u8],
) -> Result<Infallible> {
    // What CRIU restores inherits the cgroup namespace.
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .and_then(|()| mount("tmpfs", CRIU_MOUNTS, "tmpfs", MountFlags::empty(), c"mode=755"))
        .doing(on_file("mount", CRIU_MOUNTS))?;
    if !kernel_facts.is_empty() {
        fs::write(CRIU_KERNEL_FACTS, kernel_facts).doing(on_file("write", CRIU_KERNEL_FACTS))?;
    }
    let tar = format!("{CRIU_MOUNTS}/tar");
    fs::write(&tar, PLAIN_TAR)
        .and_then(|()| fs::set_permissions(&tar, fs::Permissions::from_mode(0o755)))
        .doing(on_file("write", tar))?;
    for (position, (mount, tree)) in mounts.iter().enumerate() {
        let path = format!("{CRIU_MOUNTS}/{position}");
        match mount.kind {
            Kind::Agent | Kind::Device => File::create(&path).map(drop),
            Kind::Disk { .. } | Kind::Cgroup | Kind::Volume => fs::create_dir(&path),
        }
        .doing(on_file("create", &path))?;
        attach(tree, &path)?;
    }
    // CRIU tries to raise its limit on open files above the hard limit, and keeps the soft limit if
    // that is refused.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .doing("raise the limit on open files")?;
    // CRIU wants its socket apart from the standard descriptors.
    let null = File::open("/dev/null").doing(on_file("open", "/dev/null"))?;
    let socket = rustix::io::dup(io::stdin()).doing("pass CRIU its socket")?;
    let [program, arguments @ ..] = argv else { unreachable!("a command line has a program") };
    // The node's copy of CRIU may be in a data directory that is mounted `noexec`.
    let folder = Path::new(program).parent().unwrap_or(Path::new("/"));
    if statvfs(folder).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
        mount_bind(folder, folder)
            .and_then(|()| mount_remount(folder, MountFlags::BIND | MountFlags::NOSUID, c""))
            .doing(on_file("allow programs in", folder))?;
    }
    let mut criu = Command::new(program);
    criu.args(arguments).arg(socket.as_raw_fd().to_string()).stdin(null).stdout(io::stderr());
    // CRIU needs no TLS here, so GnuTLS need not initialize.
    criu.env("PATH", CRIU_MOUNTS).env("GNUTLS_NO_IMPLICIT_INIT", "1");
    Err(criu.current_dir("/").exec()).doing(on_file("run", program))
}
