//! Runs the agent's program as a launcher: see [`ortet_agent_proto::container`].

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, PipeReader, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use ortet_agent_proto::container::{LAUNCHER, MAX_PLAN_BYTES, Plan};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    sendmsg, socketpair,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The most of a failure's text that is kept.
const MAX_MESSAGE_BYTES: u64 = 4096;

pub(crate) struct Launcher {
    /// The agent's program, in memory, since the data directory may be mounted `noexec`.
    program: File,
    running: Mutex<Running>,
}

/// It also ends by itself, when the socket is closed.
struct Running {
    socket: OwnedFd,
    process: Child,
}

/// A process that the launcher has started. It is not a child of this process.
pub(crate) struct Launched {
    pub(crate) pid: u32,
    errors: PipeReader,
}

impl Launcher {
    pub(crate) fn new(agent: &[u8]) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut draft = File::from(rustix::fs::memfd_create("init", flags)?);
        draft.write_all(agent)?;
        let all = SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE;
        rustix::fs::fcntl_add_seals(&draft, all)?;
        rustix::fs::fchmod(&draft, Mode::from_raw_mode(0o555))?;
        // A file that is open for writing cannot be executed.
        let program = File::open(format!("/proc/self/fd/{}", draft.as_raw_fd()))?;
        drop(draft);
        Ok(Self { running: Mutex::new(Running::start(&program)?), program })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.running.lock().process.id()
    }

    pub(crate) fn launch(&self, plan: &Plan, input: OwnedFd) -> io::Result<Launched> {
        let plan = serde_json::to_vec(plan)?;
        if plan.len() > MAX_PLAN_BYTES {
            return Err(io::Error::other("its mounts take too much text"));
        }
        let ((output, their_output), (errors, their_errors)) = (io::pipe()?, io::pipe()?);
        {
            let stdio = [input.as_fd(), their_output.as_fd(), their_errors.as_fd()];
            let mut running = self.running.lock();
            if running.process.try_wait()?.is_some() {
                *running = Running::start(&self.program)?;
            }
            running.send(&plan, &stdio)?;
        }
        drop((input, their_output, their_errors));
        let mut line = String::new();
        BufReader::new(output).read_line(&mut line)?;
        let mut launched = Launched { pid: line.trim().parse().unwrap_or(0), errors };
        if launched.pid == 0 {
            launched.finish()?;
            return Err(io::Error::other("the launcher ended without an answer"));
        }
        Ok(launched)
    }
}

impl Running {
    fn start(program: &File) -> io::Result<Self> {
        let (socket, theirs) = packet_sockets()?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command.arg0(LAUNCHER).env_clear().stdin(theirs).stdout(Stdio::null());
        Ok(Self { socket, process: command.spawn()? })
    }

    fn send(&self, plan: &[u8], stdio: &[BorrowedFd; 3]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(stdio));
        Ok(sendmsg(&self.socket, &[IoSlice::new(plan)], &mut control, SendFlags::NOSIGNAL)
            .map(drop)?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Launched {
    /// Waits until the agent listens, or until CRIU has exited. What either says is an error.
    pub(crate) fn finish(&mut self) -> io::Result<()> {
        let mut said = Vec::new();
        (&mut self.errors).take(MAX_MESSAGE_BYTES).read_to_end(&mut said)?;
        match String::from_utf8_lossy(&said).trim() {
            "" => Ok(()),
            said => Err(io::Error::other(said.trim_start_matches("ortet-agent: ").to_owned())),
        }
    }
}

pub(crate) fn packet_sockets() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn open_process(pid: u32) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}
