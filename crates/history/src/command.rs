//! Follows a command through the streams that clients read it by.
//!
//! The host sees a command only while a client reads it. One that attaches later gets what was
//! missed, and each piece has its offset, so the entry goes on with no byte counted twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::exchange::{Caller, TEXT_BYTES};
use crate::mask::Masks;
use crate::messages::{Message, PREFIX_BYTES};
use crate::output::{Ends, decoded_length};
use crate::{Command, Entry, Exit, Recorder, What};

/// How much of a command's arguments is kept.
const ARGV_BYTES: usize = 16 << 10;

#[derive(Default, Deserialize)]
#[serde(default)]
struct StartRequest {
    process: Config,
    pty: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

/// A command whose end has not been seen.
pub(crate) struct Unfinished {
    id: String,
    time: Timestamp,
    pub command: Command,
    ended_at: Option<Timestamp>,
    streams: [Ends; 2],
    /// The offset up to which its output has been seen.
    seen: u64,
    pub readers: u32,
    /// Whether it has printed since it was last written.
    pub has_news: bool,
}

impl Unfinished {
    pub(crate) fn entry(&self, masks: Masks<'_>) -> Entry {
        let has_exited = self.command.exit_code.is_some();
        let [stdout, stderr] = self.streams.each_ref().map(|it| it.output(masks, has_exited));
        let is_followed = self.readers > 0 && self.ended_at.is_none();
        let command = Command { stdout, stderr, is_followed, ..self.command.clone() };
        Entry {
            id: self.id.clone(),
            time: self.time,
            ended_at: self.ended_at,
            revised_at: Timestamp::now(),
            what: What::Command(Box::new(command)),
        }
    }

    fn print(&mut self, is_stderr: bool, base64: &[u8], offset: Option<u64>) {
        let length = decoded_length(base64);
        let repeated = offset.map_or(0, |offset| self.seen.saturating_sub(offset));
        if repeated < length && !self.command.is_terminal {
            let skipped = repeated.try_into().unwrap_or(usize::MAX);
            self.streams[usize::from(is_stderr)].push(base64, skipped);
            self.seen = offset.map_or(self.seen, |offset| offset.saturating_add(length));
            self.has_news = true;
        }
    }
}

/// One client's stream of one command.
pub(crate) enum Reader {
    /// It has asked for the command to start.
    Starting(Arc<Mutex<Unfinished>>),
    /// It has asked to attach, and has not been told the pid yet.
    Attaching {
        service: Option<String>,
    },
    Attached(Arc<Mutex<Unfinished>>),
    /// It has attached to a command that began before this server or this sandbox did. That
    /// command's variables are unknown, so its output could not be masked.
    Unknown {
        pid: u32,
        service: Option<String>,
    },
    Done,
}

impl Reader {
    /// `request` is the body of a call of `Start`.
    pub(crate) fn starting(
        recorder: &Recorder,
        time: Timestamp,
        caller: Caller,
        request: &[u8],
    ) -> Self {
        let json = request.get(PREFIX_BYTES..).unwrap_or_default();
        let StartRequest { process, pty } = serde_json::from_slice(json).unwrap_or_default();
        let Config { cmd, mut args, envs, cwd } = process;
        args.insert(0, cmd);
        if !envs.is_empty() {
            recorder.variables.write().add_variables(&envs);
        }
        let cwd = cwd.filter(|it| !it.is_empty()).or(caller.default_cwd);
        let command = recorder.masked(|masks| Command {
            argv: masks.clipped_all(&args, ARGV_BYTES),
            is_terminal: pty.is_some(),
            user: caller.user,
            cwd: cwd.map(|cwd| masks.clipped(&cwd, TEXT_BYTES)),
            service: caller.service,
            ..Command::default()
        });
        let id = format!("{:016x}", fastrand::u64(..));
        let (ended_at, streams, seen, has_news) = Default::default();
        let unfinished =
            Unfinished { id, time, command, ended_at, streams, seen, readers: 1, has_news };
        let unfinished = Arc::new(Mutex::new(unfinished));
        recorder.follow(&unfinished);
        Self::Starting(unfinished)
    }

    pub(crate) fn hear(&mut self, recorder: &Recorder, message: Message<'_>) {
        let text = |text: &str| Some(recorder.masked(|masks| masks.clipped(text, TEXT_BYTES)));
        match (&*self, message) {
            (Self::Starting(it), Message::Started { pid }) => {
                let mut unfinished = it.lock();
                if unfinished.command.pid.replace(pid).is_none() {
                    recorder.write_command(&mut unfinished);
                }
            }
            (Self::Attaching { service }, Message::Started { pid }) => {
                let unknown = Self::Unknown { pid, service: service.clone() };
                *self = recorder.attach(pid, service.as_deref()).map_or(unknown, Self::Attached);
            }
            (
                Self::Starting(it) | Self::Attached(it),
                Message::Printed { is_stderr, base64, offset },
            ) => it.lock().print(is_stderr, base64, offset),
            (Self::Starting(it) | Self::Attached(it), Message::Exited { code, status }) => {
                // Only the status names a signal.
                end(recorder, it, Some(code), if code < 0 { text(status) } else { None });
                *self = Self::Done;
            }
            (Self::Starting(it), Message::Failed { why }) => {
                end(recorder, it, None, text(why));
                *self = Self::Done;
            }
            (Self::Unknown { pid, service }, Message::Exited { code, .. }) => {
                let exit = Exit { pid: *pid, service: service.clone(), code };
                recorder.add(vec![Entry::at(Timestamp::now(), What::Exit(exit))]);
                *self = Self::Done;
            }
            _ => {}
        }
    }

    /// The stream is over, and the command may not be.
    pub(crate) fn leave(self, recorder: &Recorder) {
        let (Self::Starting(it) | Self::Attached(it)) = self else { return };
        let mut unfinished = it.lock();
        unfinished.readers -= 1;
        if unfinished.has_news || unfinished.command.pid.is_none() {
            recorder.write_command(&mut unfinished);
        }
    }
}

fn end(recorder: &Recorder, it: &Arc<Mutex<Unfinished>>, code: Option<i64>, error: Option<String>) {
    {
        let mut unfinished = it.lock();
        unfinished.ended_at.get_or_insert_with(Timestamp::now);
        (unfinished.command.exit_code, unfinished.command.error) = (code, error);
        recorder.write_command(&mut unfinished);
    }
    recorder.forget(it);
}
