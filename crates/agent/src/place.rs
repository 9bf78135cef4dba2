//! The namespaces of another PID 1, and the way in and out of them. All of this may block.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use ortet_agent_proto::control::Identity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use rustix::thread::{
    LinkNameSpaceType, ThreadNameSpaceType, UnshareFlags, move_into_link_name_space,
    move_into_thread_name_spaces,
};

use crate::error::{Context, Result, check};

const NAMESPACES: ThreadNameSpaceType = ThreadNameSpaceType::MOUNT
    .union(ThreadNameSpaceType::PROCESS_ID)
    .union(ThreadNameSpaceType::NETWORK)
    .union(ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME)
    .union(ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION)
    .union(ThreadNameSpaceType::CONTROL_GROUP);

/// How many kinds of resource limit Linux has.
const RESOURCES: u32 = 16;

pub struct Place {
    pid: Pid,
    process: OwnedFd,
    /// Keeps the place's files at hand after its last process has ended.
    mounts: File,
    /// For a container.
    pub defaults: Option<Defaults>,
    pub limits: Option<Limits>,
    pub addresses: Vec<IpAddr>,
}

/// What a container's commands start with.
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub workdir: String,
    pub hostname: String,
}

/// What a container's first process may do, which holds for its commands too. Its seccomp filter
/// is not among these, since the kernel shows that only to a debugger.
pub struct Limits {
    /// Further groups, by name or number.
    pub groups: Vec<String>,
    capabilities: u64,
    no_new_privileges: bool,
    resources: Vec<libc::rlimit>,
}

/// While this lives, the thread that made it is in a place.
pub struct Entered {
    agent: OwnedFd,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Place {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        let mounts = File::open(format!("/proc/{pid}/ns/mnt"))?;
        Ok(Self { pid, process, mounts, defaults: None, limits: None, addresses: Vec::new() })
    }

    pub fn is_running(&self) -> bool {
        poll(&mut [PollFd::new(&self.process, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    /// The guest's identity with this place's defaults. The sandbox's own variables win.
    pub fn identity(&self, guest: &Identity) -> Option<Identity> {
        let Defaults { env, user, workdir, hostname } = self.defaults.as_ref()?;
        Some(Identity {
            env: env.clone().into_iter().chain(guest.env.clone()).collect(),
            default_user: user.clone(),
            default_workdir: Some(workdir.clone()),
            hostname: hostname.clone(),
            ..guest.clone()
        })
    }

    /// The cgroup of its first process, relative to the users' top one.
    pub fn cgroup(&self) -> Result<String> {
        let listed = fs::read_to_string(format!("/proc/{}/cgroup", self.pid));
        let listed = listed.doing("find the cgroup for the command")?;
        Ok(format!(".{}", listed.lines().find_map(|it| it.strip_prefix("0::")).unwrap_or_default()))
    }

    pub fn enter(&self) -> Result<Entered> {
        Entered::by(|| move_into_thread_name_spaces(self.process.as_fd(), NAMESPACES))
    }

    pub fn enter_files(&self) -> Result<Entered> {
        Entered::by(|| {
            move_into_link_name_space(self.mounts.as_fd(), Some(LinkNameSpaceType::Mount))
        })
    }
}

impl Entered {
    fn by(enter: impl FnOnce() -> rustix::io::Result<()>) -> Result<Self> {
        const ENTER: &str = "enter the service";
        let agent = pidfd_open(getpid(), PidfdFlags::empty()).doing(ENTER)?;
        // SAFETY: the descriptor table stays shared. Without this, every thread would get the root.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }.doing(ENTER)?;
        enter().doing(ENTER)?;
        Ok(Self { agent, _stays_on_its_thread: PhantomData })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // The thread must not serve another request from in there. Only a lack of memory can fail
        // this, and the kernel is freeing some meanwhile.
        while move_into_thread_name_spaces(self.agent.as_fd(), NAMESPACES).is_err() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}

impl Limits {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let status = fs::read(format!("/proc/{pid}/status"))?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            value
                .and_then(|it| u64::from_str_radix(it.trim(), 16).ok())
                .ok_or(io::ErrorKind::InvalidData)
        };
        let resource = |kind| {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: the kernel only writes `limit`.
            check(unsafe {
                libc::prlimit(pid.as_raw_pid(), kind, std::ptr::null(), &raw mut limit)
            })
            .map(|()| limit)
        };
        Ok(Self {
            groups: Vec::new(),
            capabilities: field("CapBnd:")?,
            no_new_privileges: field("NoNewPrivs:")? != 0,
            resources: (0..RESOURCES).map(resource).collect::<io::Result<_>>()?,
        })
    }

    /// Limits the calling process from its next `exec` on. This neither allocates nor locks.
    pub fn apply(&self) -> bool {
        let mut dropped = (0..64_u64).filter(|number| self.capabilities >> number & 1 == 0);
        // SAFETY: the only pointer is to a limit that `self` owns.
        unsafe {
            (0..).zip(&self.resources).all(|(kind, limit)| libc::setrlimit(kind, limit) == 0)
                // Reading fails past the last capability that this kernel knows.
                && dropped.all(|number| {
                    libc::prctl(libc::PR_CAPBSET_DROP, number, 0, 0, 0) == 0
                        || libc::prctl(libc::PR_CAPBSET_READ, number, 0, 0, 0) < 0
                })
                && (!self.no_new_privileges || libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0)
        }
    }
}
