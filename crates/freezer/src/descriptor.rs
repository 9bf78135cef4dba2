//! What a file descriptor of another process stands for.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::fs::{FileType, major, minor};
use rustix::net::{SocketType, getpeername, ipproto, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::procfs;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    File,
    Pipe,
    Socket,
    /// `/dev/zero`, `/dev/urandom` and the like, which give as many bytes as they are asked for.
    InfiniteSource,
    /// Any other character device, which in a sandbox is a terminal.
    Device,
}

pub struct Descriptor {
    pub process: i32,
    pub thread: i32,
    pub number: i32,
}

impl Descriptor {
    pub fn kind(&self) -> Option<Kind> {
        let file = fs::metadata(format!("/proc/{}/fd/{}", self.thread, self.number)).ok()?;
        match FileType::from_raw_mode(file.mode()) {
            FileType::RegularFile => Some(Kind::File),
            FileType::Fifo => Some(Kind::Pipe),
            FileType::Socket => Some(Kind::Socket),
            FileType::CharacterDevice => match (major(file.rdev()), minor(file.rdev())) {
                (1, 5 | 7 | 8 | 9) => Some(Kind::InfiniteSource),
                _ => Some(Kind::Device),
            },
            _ => None,
        }
    }

    pub fn blocks(&self) -> bool {
        let flags = procfs::descriptor_flags(self.thread, self.number);
        flags.is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
    }

    pub fn is_stream_socket(&self) -> bool {
        self.socket().is_some_and(|socket| sockopt::socket_type(socket) == Ok(SocketType::STREAM))
    }

    /// Not while it is still being made, nor once it has failed.
    pub fn is_tcp_connection(&self) -> bool {
        self.socket().is_some_and(|socket| {
            sockopt::socket_protocol(&socket) == Ok(Some(ipproto::TCP))
                && getpeername(&socket).is_ok()
        })
    }

    /// Whether a POSIX message queue has a message, or has been asked to announce the next one.
    pub fn queue_may_signal(&self) -> bool {
        let mut state = [0; 128];
        let length = self.copy().and_then(|queue| rustix::io::pread(queue, &mut state, 0).ok());
        let state = String::from_utf8_lossy(&state[..length.unwrap_or(0)]);
        state.split_whitespace().any(|field| !field.ends_with(":0"))
    }

    pub fn socket_timeout(&self, which: sockopt::Timeout) -> Option<Duration> {
        sockopt::socket_timeout(self.socket()?, which).ok()?
    }

    fn socket(&self) -> Option<OwnedFd> {
        self.kind().filter(|&kind| kind == Kind::Socket).and_then(|_| self.copy())
    }

    /// Not for a plain file: closing that can wait for its disk.
    pub fn copy(&self) -> Option<OwnedFd> {
        let process = pidfd_open(Pid::from_raw(self.process)?, PidfdFlags::empty()).ok()?;
        pidfd_getfd(process, self.number, PidfdGetfdFlags::empty()).ok()
    }
}
