//! Runs the agent's program as a launcher: see [`ortet_agent_proto::container`].

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{ChildStderr, Command, Stdio};

use ortet_agent_proto::container::{LAUNCHER, Plan};
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The most of a failure's text that is kept.
const MOST_MESSAGE_BYTES: u64 = 4096;

/// The agent's program, in memory, since the data directory may be mounted `noexec`.
pub(crate) struct Launcher(File);

/// A process that the launcher has started, and that is nobody's child here.
pub(crate) struct Launched {
    pub(crate) pid: u32,
    errors: ChildStderr,
}

impl Launcher {
    pub(crate) fn new(agent: &[u8]) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut program = File::from(rustix::fs::memfd_create("init", flags)?);
        program.write_all(agent)?;
        let all = SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE;
        rustix::fs::fcntl_add_seals(&program, all)?;
        rustix::fs::fchmod(&program, Mode::from_raw_mode(0o555))?;
        // A file that is open for writing cannot be executed.
        File::open(format!("/proc/self/fd/{}", program.as_raw_fd())).map(Self)
    }

    pub(crate) fn launch(&self, plan: &Plan, input: Stdio) -> io::Result<Launched> {
        let mut command = Command::new(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        command.arg0(LAUNCHER).arg(serde_json::to_string(plan)?).env_clear();
        // CRIU runs `tar`, and never speaks TLS.
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("GNUTLS_NO_IMPLICIT_INIT", "1");
        let mut child =
            command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        drop(command);
        let (Some(output), Some(errors)) = (child.stdout.take(), child.stderr.take()) else {
            unreachable!("both are piped")
        };
        let mut line = String::new();
        let read = BufReader::new(output).read_line(&mut line);
        let status = child.wait()?;
        let mut launched =
            Launched { pid: read.map(|_| line.trim().parse().unwrap_or(0))?, errors };
        if launched.pid == 0 || !status.success() {
            launched.finish()?;
            return Err(io::Error::other(format!("the launcher ended with {status}")));
        }
        Ok(launched)
    }
}

impl Launched {
    /// Waits until the agent listens, or until CRIU has exited. What either says is an error.
    pub(crate) fn finish(&mut self) -> io::Result<()> {
        let mut said = Vec::new();
        (&mut self.errors).take(MOST_MESSAGE_BYTES).read_to_end(&mut said)?;
        match String::from_utf8_lossy(&said).trim() {
            "" => Ok(()),
            said => Err(io::Error::other(said.trim_start_matches("ortet-agent: ").to_owned())),
        }
    }
}

pub(crate) fn open_process(pid: u32) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}
