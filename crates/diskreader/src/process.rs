//! The caller's side of the confined process: starts it, reads the disk for it, and ends it.

use std::io::{self, BufReader, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::confine::{CPU_SECONDS, MEMORY_MIB};
use crate::wire::{self, BYTES, CHUNK_BYTES, Job, Message, Request, Task};
use crate::{Disk, Error, Limits, Result};

const MAX_NAME_BYTES: usize = 255;

/// What may be read of the disk beside content: for its journal and tables, and for each entry.
const METADATA_BYTES: u64 = 1 << 30;
const ENTRY_METADATA_BYTES: u64 = 16 << 10;

/// The process's CPU time runs out long before this, unless it has stopped working.
const LONGEST_SILENCE: Duration = Duration::from_secs(10 * CPU_SECONDS);

/// Dropping it ends the process.
pub(crate) struct Confined<'a> {
    process: Child,
    socket: BufReader<UnixStream>,
    pub disk: &'a dyn Disk,
    read_bytes: u64,
    most_read_bytes: u64,
}

pub(crate) enum Frame {
    Message(Message),
    Content(Vec<u8>),
}

pub(crate) fn damaged(why: impl std::fmt::Display) -> Error {
    Error::Disk(format!("the filesystem is damaged: {why}"))
}

/// Adds `more` to `used`, up to `limit` of `what`.
pub(crate) fn spend(used: &mut u64, more: u64, limit: u64, what: &str) -> Result<()> {
    *used = used.saturating_add(more);
    if *used > limit {
        return Err(Error::Disk(format!("the paths hold more than the limit of {limit} {what}")));
    }
    Ok(())
}

/// Whether a path that ends in this name stays inside its folder.
pub(crate) fn is_plain_name(name: &[u8]) -> bool {
    name.len() <= MAX_NAME_BYTES
        && !matches!(name, b"" | b"." | b"..")
        && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

impl<'a> Confined<'a> {
    /// Runs `program`, which must call [`serve`](crate::serve). It may read as much of `disk` as
    /// entries and content within `limits` can need.
    pub fn start(
        mut program: Command,
        disk: &'a dyn Disk,
        task: Task,
        limits: Limits,
    ) -> Result<Self> {
        let failed = |error: io::Error| Error::Process(error.to_string());
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        ours.set_read_timeout(Some(LONGEST_SILENCE)).map_err(failed)?;
        ours.set_write_timeout(Some(LONGEST_SILENCE)).map_err(failed)?;
        program.env_clear().current_dir("/").process_group(0);
        program.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let process = program.spawn().map_err(failed)?;
        // It holds the other end of the socket, whose closing tells us that the process has ended.
        drop(program);
        let metadata = limits.entries.saturating_mul(ENTRY_METADATA_BYTES);
        let most_read_bytes = limits.bytes.saturating_add(metadata).saturating_add(METADATA_BYTES);
        let socket = BufReader::new(ours);
        let mut started = Self { process, socket, disk, read_bytes: 0, most_read_bytes };
        // If this fails, the process has ended, and its answer says why.
        let _ = wire::send_json(started.socket.get_ref(), &Job { disk_bytes: disk.size(), task });
        // The process has not seen the disk yet, so no failure up to here is the disk's.
        let (_, answer) = wire::receive(&mut started.socket, CHUNK_BYTES).map_err(failed)?;
        match serde_json::from_slice(&answer) {
            Ok(Message::Ready) => Ok(started),
            Ok(Message::Failed(why)) => Err(Error::Process(why)),
            _ => Err(Error::Process("it gave no greeting".into())),
        }
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        wire::send_json(self.socket.get_ref(), request).map_err(|error| self.why_it_ended(&error))
    }

    /// Answers the process's reads, until it has something else to say.
    pub fn receive(&mut self, most_bytes: usize) -> Result<Frame> {
        loop {
            let frame = wire::receive(&mut self.socket, most_bytes);
            let (tag, bytes) = frame.map_err(|error| self.why_it_ended(&error))?;
            if tag == BYTES {
                return Ok(Frame::Content(bytes));
            }
            match serde_json::from_slice(&bytes).map_err(damaged)? {
                Message::Read { offset, length } => self.serve_read(offset, length)?,
                Message::Failed(why) => {
                    return Err(damaged(format!("{:.200}", why.escape_debug().to_string())));
                }
                message => return Ok(Frame::Message(message)),
            }
        }
    }

    fn serve_read(&mut self, offset: u64, length: usize) -> Result<()> {
        if length > CHUNK_BYTES || offset.saturating_add(length as u64) > self.disk.size() {
            return Err(damaged("it points beyond the end of the disk"));
        }
        let (more, most) = (length.max(512) as u64, self.most_read_bytes);
        spend(&mut self.read_bytes, more, most, "bytes with their metadata")?;
        let mut bytes = vec![0; length];
        self.disk.read(offset, &mut bytes).map_err(Error::Layers)?;
        wire::send(self.socket.get_ref(), BYTES, &bytes).map_err(|error| self.why_it_ended(&error))
    }

    /// A disk can make the process crash or use up its limits, but cannot have it killed.
    fn why_it_ended(&mut self, error: &io::Error) -> Error {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {}
            ErrorKind::InvalidData => return damaged(error),
            _ => return Error::Process(error.to_string()),
        }
        match self.process.wait().map(|status| (status.signal(), status)) {
            Ok((Some(libc::SIGXCPU), _)) => {
                Error::Disk(format!("the filesystem takes over {CPU_SECONDS} s of CPU to read"))
            }
            Ok((None | Some(libc::SIGSYS | libc::SIGSEGV | libc::SIGABRT), _)) => damaged(
                format_args!("it crashed the reader, or needs over {MEMORY_MIB} MiB to be read"),
            ),
            Ok((_, status)) => Error::Process(status.to_string()),
            Err(error) => Error::Process(error.to_string()),
        }
    }
}

impl Drop for Confined<'_> {
    fn drop(&mut self) {
        // Neither can fail in a way that leaves the process running.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
