//! The lines of a log, as they are stored.
//!
//! A new field needs a default, since stored lines lack it. A reader skips a line that it cannot parse.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Line<A = Box<Summary>, E = Box<Entry>> {
    Summary(A),
    Entry(E),
}

/// A moment in a sandbox's history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point {
    /// The sandbox's id.
    pub sandbox: String,
    /// What began later comes after the point.
    pub until: Timestamp,
}

/// What is kept of a sandbox itself. It names no layer, token or variable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// Its id.
    pub id: String,
    /// Its owner.
    pub team: String,
    /// The node that had it when this was written.
    pub node: String,
    /// When this was written.
    pub written_at: Timestamp,
    /// How often another node had taken it over.
    pub moves: u32,
    /// Whether yet another has since.
    pub has_left: bool,
    /// The history that its own continues.
    pub begins_at: Option<Point>,
    /// The sandboxes and snapshots that it comes from, the first of them first.
    pub ancestors: Vec<String>,
    /// Its template's id.
    pub template_id: String,
    /// Its template's name.
    pub alias: Option<String>,
    /// The name of its runtime.
    pub runtime: String,
    /// Its vCPUs.
    pub vcpus: u32,
    /// Its RAM in MiB.
    pub memory_mib: u32,
    /// Its root disk in MiB.
    pub disk_mib: u64,
    /// When it was created or last resumed.
    pub started_at: Timestamp,
    /// When it ended.
    pub ended_at: Option<Timestamp>,
    /// Its labels.
    pub metadata: BTreeMap<String, String>,
}

/// One thing that was done in a sandbox, or to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Unique in its sandbox.
    pub id: String,
    /// When it began.
    pub time: Timestamp,
    /// When it ended, if it takes time and its end was seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
    /// Of two lines with one id, the one that was revised later holds.
    pub revised_at: Timestamp,
    /// What it was.
    pub what: What,
}

/// The kinds of entries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum What {
    /// A command or a terminal that a client started.
    Command(Box<Command>),
    /// A client has attached to a command that this server did not see start, and saw its end.
    Exit(Exit),
    /// A client's transfer or change of a file.
    File(File),
    /// A program that was started inside.
    Program(Program),
    /// Attempts to connect.
    Connection(Connection),
    /// One of the sandbox's events.
    Event(Event),
    /// The sandbox went on from this point.
    Rollback(Point),
    /// Something is not recorded.
    Gap(Gap),
}

/// A command or a terminal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Command {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// Whether it ran on a terminal, whose output is not kept.
    pub is_terminal: bool,
    /// Who ran it.
    pub user: Option<String>,
    /// Where.
    pub cwd: Option<String>,
    /// In which Compose service.
    pub service: Option<String>,
    /// Its pid, once it has started.
    pub pid: Option<u32>,
    /// Present once it has exited. It is -1 after a signal.
    pub exit_code: Option<i64>,
    /// Why it did not start, or what killed it.
    pub error: Option<String>,
    /// Its standard output, if it has printed any.
    pub stdout: Option<Output>,
    /// Its standard error.
    pub stderr: Option<Output>,
    /// Whether a client is reading its output now.
    #[serde(skip)]
    pub is_followed: bool,
}

/// The two ends of what a command has printed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// How much it has printed.
    pub bytes: u64,
    /// The beginning, or all of it.
    pub head: String,
    /// How much lies between the head and the tail.
    pub omitted_bytes: u64,
    /// The end, if some is omitted.
    pub tail: String,
}

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// Its pid.
    pub pid: u32,
    /// Its Compose service.
    pub service: Option<String>,
    /// Its exit code.
    pub code: i64,
}

/// An operation on a file or folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct File {
    /// `write`, `read`, `remove`, `move` or `mkdir`.
    pub operation: String,
    /// What it was done to.
    pub path: String,
    /// Where that was moved.
    pub destination: Option<String>,
    /// As whom.
    pub user: Option<String>,
    /// In which Compose service.
    pub service: Option<String>,
    /// How much was transferred.
    pub bytes: Option<u64>,
    /// Why it failed.
    pub error: Option<String>,
}

/// A program, as the guest describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    /// Its name and arguments.
    pub argv: Vec<String>,
    /// Its pid.
    pub pid: Option<u32>,
    /// Its parent's pid.
    pub parent_pid: Option<u32>,
    /// Its user.
    pub uid: u32,
    /// Its working directory.
    pub cwd: Option<String>,
}

/// Attempts in a row with one destination and outcome. The entry ends with the last of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Connection {
    /// `tcp`, `udp`, `ping`, `dns` or `other`.
    pub protocol: String,
    /// The address.
    pub address: String,
    /// The port.
    pub port: u16,
    /// The name that the guest asked for.
    pub name: Option<String>,
    /// `allowed`, `refused` or `failed`.
    pub outcome: String,
    /// Why it was not carried.
    pub reason: Option<String>,
    /// How many attempts there were.
    pub count: u64,
    /// What the guest sent.
    pub sent_bytes: u64,
    /// What the guest received.
    pub received_bytes: u64,
}

/// A step in a sandbox's life, or a failure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Such as `created`.
    pub kind: String,
    /// Whose doing it was.
    pub blame: String,
    /// The particulars.
    pub detail: String,
}

/// Stands for what is not recorded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    /// Why.
    pub reason: String,
    /// How many entries, if that is known.
    pub entries: Option<u64>,
    /// What kind they were.
    pub share: Share,
}

/// Each of these has its own part of a full log, so that no flood of one pushes out the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Share {
    /// Commands, terminals and files.
    Requests,
    /// Programs that were started inside.
    Programs,
    /// Connections.
    Connections,
    /// Events that the guest may have caused.
    Incidents,
    /// The other events, and rollbacks.
    Events,
}

impl Entry {
    /// A new entry.
    pub fn at(time: Timestamp, what: What) -> Self {
        let id = format!("{:016x}", fastrand::u64(..));
        Self { id, time, ended_at: None, revised_at: time, what }
    }

    /// An event's entry, which has the same id however often it is made.
    pub fn of_event(time: Timestamp, event: Event) -> Self {
        Self { id: Self::event_id(time, &event.kind), ..Self::at(time, What::Event(event)) }
    }

    pub(crate) fn event_id(time: Timestamp, kind: &str) -> String {
        format!("{:x}-{kind}", time.as_nanosecond())
    }

    /// Says that `entries` are missing at `time`.
    pub fn gap(time: Timestamp, share: Share, entries: Option<u64>, reason: &str) -> Self {
        Self::at(time, What::Gap(Gap { reason: reason.into(), entries, share }))
    }

    pub(crate) fn share(&self) -> Share {
        match &self.what {
            What::Command(_) | What::Exit(_) | What::File(_) => Share::Requests,
            What::Program(_) => Share::Programs,
            What::Connection(_) => Share::Connections,
            What::Event(event) if ["guest", "unknown"].contains(&&*event.blame) => Share::Incidents,
            What::Event(_) | What::Rollback(_) => Share::Events,
            What::Gap(gap) => gap.share,
        }
    }

    /// Each text in it that could hold a secret.
    pub(crate) fn texts(&mut self) -> Vec<&mut String> {
        match &mut self.what {
            What::Command(command) => {
                let Command { argv, cwd, error, stdout, stderr, .. } = &mut **command;
                let ends =
                    stdout.iter_mut().chain(stderr).flat_map(|it| [&mut it.head, &mut it.tail]);
                argv.iter_mut().chain(cwd).chain(error).chain(ends).collect()
            }
            What::File(File { path, destination, error, .. }) => {
                [path].into_iter().chain(destination).chain(error).collect()
            }
            What::Program(Program { argv, cwd, .. }) => argv.iter_mut().chain(cwd).collect(),
            What::Connection(connection) => connection.name.iter_mut().collect(),
            What::Event(event) => vec![&mut event.detail],
            What::Exit(_) | What::Rollback(_) | What::Gap(_) => Vec::new(),
        }
    }
}
