//! The pipe that a guest's console and its VMM's messages go to.
//!
//! A pipe holds 64 KiB and no more, so a guest cannot fill the host. The VMM keeps the reading end
//! open itself: it then outlives the server without `SIGPIPE`, and the next server finds the pipe.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;

use rustix::pipe::{PipeFlags, pipe_with};
use tokio::net::unix::pipe;

const KEPT_BYTES: usize = 12 << 10;
/// Enough for a kernel panic, from its first line on.
const KEPT_LINES: usize = 100;

/// The server's end of the pipe, and the last bytes that came through it.
pub(crate) struct Console {
    pipe: pipe::Receiver,
    tail: VecDeque<u8>,
}

impl Console {
    /// The descriptor at which the VMM keeps the reading end.
    pub(crate) const KEPT_FD: i32 = 3;

    /// A console, and the first four descriptors of its VMM.
    pub(crate) fn new() -> io::Result<(Self, Vec<OwnedFd>)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let console = Self::reopen(reader.try_clone()?)?;
        Ok((console, vec![File::open("/dev/null")?.into(), writer.try_clone()?, writer, reader]))
    }

    /// Opens the pipe anew. With a shared description, the VMM could make our reads block.
    pub(crate) fn reopen(reader: OwnedFd) -> io::Result<Self> {
        let reader = File::from(reader);
        if !reader.metadata()?.file_type().is_fifo() {
            return Err(io::Error::other("the VMM's console is not a pipe"));
        }
        let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
        Ok(Self { pipe: pipe::OpenOptions::new().open_receiver(path)?, tail: VecDeque::new() })
    }

    /// Waits for more output, which is for ever once the VMM has closed the pipe.
    pub(super) async fn read(&mut self) {
        let mut buffer = [0; 1024];
        match tokio::io::AsyncReadExt::read(&mut self.pipe, &mut buffer).await {
            Ok(length @ 1..) => self.keep(&buffer[..length]),
            _ => std::future::pending().await,
        }
    }

    /// The last lines of a VMM that has ended.
    pub(super) fn last_lines(mut self) -> String {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = rustix::io::read(&self.pipe, &mut buffer) {
            self.keep(&buffer[..length]);
        }
        let text = String::from_utf8_lossy(self.tail.make_contiguous());
        let lines: Vec<_> = text.lines().map(printable).filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(KEPT_LINES)..].join("\n")
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(KEPT_BYTES));
    }
}

/// Makes a VMM's output safe for a log or a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|character| !character.is_control()).take(500).collect()
}
