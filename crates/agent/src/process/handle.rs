//! One process, as its clients and its supervisor share it.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::rc::Rc;

use rustix::process::{Pid, Signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, Notify};

use super::Selector;
use super::launch::{ParentEnds, Size};
use super::log::{Log, Piece, ReaderId, Stream};
use crate::error::{Code, Context, Result, invalid};
use crate::spawn::Child;

pub(super) type Channel = Rc<AsyncFd<OwnedFd>>;

/// The streams of a process that have not reached their end.
pub(super) type Outputs = [Option<(Stream, Channel)>; 2];

pub struct Process {
    /// As the process itself sees it. This is the one that clients get.
    pub pid: u32,
    /// As the agent sees it.
    pub(super) outer_pid: u32,
    /// The name of the place that it runs in. Each place has its own pids and tags.
    pub(super) place: String,
    pub tag: Option<String>,
    pub terminal: bool,
    /// Whether it is no client's command, but a template's start command or the like.
    pub is_service: Cell<bool>,
    pub(super) log: RefCell<Log>,
    /// Fires at new output and at the end.
    pub(super) changed: Notify,
    /// Wakes the supervisor.
    pub(super) wake_supervisor: Notify,
    /// Whether the supervisor is waiting for a reader to move.
    pub(super) held: Cell<bool>,
    /// Whether the process ends at its exit, even if its descendants hold its output open.
    pub(super) cut_short: Cell<bool>,
    pub(super) timed_out: Cell<bool>,
    pub(super) kill_group: Cell<bool>,
    input: RefCell<Option<Channel>>,
    /// Keeps one client's input from being mixed with another's.
    input_turn: Mutex<()>,
    /// How many bytes of input it has been given.
    input_length: Cell<u64>,
    status: Cell<Option<ExitStatus>>,
    ended: Cell<bool>,
}

impl Process {
    pub(super) fn new(
        Child { pid: outer_pid, own_pid: pid, .. }: Child,
        place: String,
        tag: Option<String>,
        ends: ParentEnds,
    ) -> Result<(Rc<Self>, Outputs)> {
        let watch = |fd, interest| {
            let channel = crate::system::register(fd, interest)
                .map(Rc::new)
                .doing("watch the command's output");
            channel.inspect_err(|_| kill(outer_pid, Signal::KILL))
        };
        let terminal = matches!(ends, ParentEnds::Terminal(_));
        let (input, outputs) = match ends {
            ParentEnds::Pipes { stdin, stdout, stderr } => (
                stdin.map(|stdin| watch(stdin, Interest::WRITABLE)).transpose()?,
                [
                    Some((Stream::Stdout, watch(stdout, Interest::READABLE)?)),
                    Some((Stream::Stderr, watch(stderr, Interest::READABLE)?)),
                ],
            ),
            ParentEnds::Terminal(master) => {
                let master = watch(master, Interest::READABLE | Interest::WRITABLE)?;
                (Some(master.clone()), [Some((Stream::Pty, master)), None])
            }
        };
        let process = Self {
            pid,
            outer_pid,
            place,
            tag,
            terminal,
            is_service: Cell::new(false),
            log: RefCell::default(),
            changed: Notify::new(),
            wake_supervisor: Notify::new(),
            held: Cell::new(false),
            cut_short: Cell::new(terminal),
            timed_out: Cell::new(false),
            kill_group: Cell::new(false),
            input: RefCell::new(input),
            input_turn: Mutex::new(()),
            input_length: Cell::new(0),
            status: Cell::new(None),
            ended: Cell::new(false),
        };
        Ok((Rc::new(process), outputs))
    }

    pub(super) fn matches(&self, place: &str, selector: &Selector) -> bool {
        self.place == place
            && match selector {
                Selector::Pid(pid) => self.pid == *pid,
                Selector::Tag(tag) => self.tag.as_ref() == Some(tag),
            }
    }

    pub(super) fn status(&self) -> Option<ExitStatus> {
        self.status.get()
    }

    pub(super) fn exited(&self, status: ExitStatus) {
        self.status.set(Some(status));
        self.wake_supervisor.notify_one();
    }

    pub(super) fn end(&self) {
        self.input.take();
        self.ended.set(true);
        self.changed.notify_waiters();
    }

    pub fn timed_out(&self) -> bool {
        self.timed_out.get()
    }

    pub async fn ended(&self) {
        while !self.ended.get() {
            self.changed.notified().await;
        }
    }

    /// Signals this one process, or its group if that was asked for, and stops waiting for others.
    pub fn signal(&self, signal: Signal) {
        if let Some(group) =
            Pid::from_raw(self.outer_pid.cast_signed()).filter(|_| self.kill_group.get())
        {
            // This fails only if the group is gone.
            let _ = rustix::process::kill_process_group(group, signal);
        // Once it has been reaped, its pid may be another's.
        } else if self.status().is_none() {
            kill(self.outer_pid, signal);
        }
        self.cut_short.set(true);
        self.wake_supervisor.notify_one();
    }

    /// Writes all of `bytes` to the terminal or to standard input, whichever the process has.
    /// With `offset`, their place in all of its input, those that it has had already are left out,
    /// so a client that got no reply can send them again.
    pub async fn write(
        &self,
        mut bytes: &[u8],
        to_terminal: bool,
        offset: Option<u64>,
    ) -> Result<()> {
        if to_terminal != self.terminal {
            let has = if self.terminal {
                "a terminal: send pty input"
            } else {
                "no terminal: send stdin input"
            };
            return Err(Code::Internal.error(format!("process {} has {has}", self.pid)));
        }
        let closed = || {
            Code::Internal
                .error(format!("stdin of process {} is not enabled or is closed", self.pid))
        };
        let _turn = self.input_turn.lock().await;
        let input = self.input.borrow().clone().ok_or_else(closed)?;
        let length = self.input_length.get();
        let repeated = length.checked_sub(offset.unwrap_or(length)).ok_or_else(|| {
            Code::InvalidArgument.error(format!(
                "the offset is beyond the {length} bytes that process {} has been sent",
                self.pid
            ))
        })?;
        bytes = usize::try_from(repeated).ok().and_then(|n| bytes.get(n..)).unwrap_or_default();
        let write = async {
            while !bytes.is_empty() {
                let mut ready = input.writable().await?;
                let hung_up = ready.ready().is_write_closed();
                match ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                    Ok(written) => {
                        let written = written?;
                        bytes = &bytes[written..];
                        self.input_length.update(|length| length + written as u64);
                    }
                    Err(_) if hung_up => return Err(io::ErrorKind::BrokenPipe.into()),
                    Err(_) => {}
                }
            }
            io::Result::Ok(())
        };
        tokio::select! {
            biased;
            written = write => written.map_err(|_| closed()),
            () = self.ended() => Err(closed()),
        }
    }

    pub async fn close_stdin(&self) -> Result<()> {
        if self.terminal {
            return Err(Code::Unknown
                .error("a terminal's input cannot be closed: send Ctrl+D (0x04) instead"));
        }
        let _turn = self.input_turn.lock().await;
        self.input.take();
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        match &*self.input.borrow() {
            Some(master) if self.terminal => {
                size.apply(master.get_ref()).doing("resize the terminal")
            }
            _ => Err(Code::Internal.error(format!("process {} has no terminal", self.pid))),
        }
    }

    /// Adds a reader at `offset`, or else where the readers before it stopped.
    pub fn attach(self: Rc<Self>, offset: Option<u64>) -> Result<Attachment> {
        let end = self.log.borrow().end();
        if let Some(offset) = offset.filter(|offset| *offset > end) {
            return Err(invalid(format!(
                "offset {offset} is beyond the {end} bytes that process {} has printed",
                self.pid
            )));
        }
        let id = self.log.borrow_mut().attach(offset);
        Ok(Attachment { process: self, id })
    }

    fn reader_moved(&self) {
        if self.held.get() {
            self.wake_supervisor.notify_one();
        }
    }
}

fn kill(pid: u32, signal: Signal) {
    if let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) {
        // The agent is root, so this fails only if the process is gone.
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// A reader's place in a process's output.
pub struct Attachment {
    pub process: Rc<Process>,
    id: ReaderId,
}

impl Attachment {
    /// Waits until there is output to take, or gives the status once all has been taken. Cancel safe.
    pub async fn next(&self) -> Option<ExitStatus> {
        while !self.process.log.borrow().has_more(self.id) {
            if self.process.ended.get() {
                return self.process.status();
            }
            self.process.changed.notified().await;
        }
        None
    }

    /// Hands the next piece of output, if there is one, to `consume`.
    pub fn take(&self, consume: impl FnOnce(Piece<'_>)) {
        if let Some(piece) = self.process.log.borrow_mut().take(self.id) {
            consume(piece);
        }
        self.process.reader_moved();
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.process.log.borrow_mut().detach(self.id);
        self.process.reader_moved();
    }
}
