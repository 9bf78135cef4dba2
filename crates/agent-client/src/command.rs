//! Commands that the host runs for itself, through envd's process service.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BytesMut};
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http_body_util::BodyExt;
use ortet_agent_proto::control::{HOST_SERVICE, SERVICE};
use serde::Deserialize;
use serde_json::json;

use crate::control::{from_json, to_json};
use crate::{Agent, Body, Error, Result, full};

/// The largest message of a process's stream.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// A program to run in the guest, with the null device as its input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Command {
    /// The program, which is looked up in `PATH`, and its arguments.
    pub argv: Vec<String>,
    /// Variables on top of the guest's own.
    pub env: BTreeMap<String, String>,
    /// A name, `uid` or `uid:gid`; else the guest's default user.
    pub user: Option<String>,
    /// The working directory; else the guest's default one, or the user's home.
    pub cwd: Option<String>,
    /// Whether it runs in the guest itself, even if users' commands run in a service or under systemd.
    pub on_host: bool,
}

/// Where a process printed something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// How a process ended. It displays as `exit status 1` or `signal: killed`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// The exit code, or -1 after a signal.
    #[serde(rename = "exitCode")]
    pub code: i32,
    /// The same in words.
    pub status: String,
}

impl Exit {
    /// Whether the exit code is 0.
    pub fn success(&self) -> bool {
        self.code == 0
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.status)
    }
}

#[derive(Deserialize)]
struct Message {
    event: Option<Event>,
    error: Option<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    code: String,
    message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Event {
    Start { pid: u32 },
    Data { stdout: Option<String>, stderr: Option<String> },
    Keepalive {},
    End(Exit),
}

/// A process that has started. Dropping this leaves it running.
pub struct Running {
    pid: u32,
    body: Body,
    buffer: BytesMut,
    exit: Option<Exit>,
}

impl Running {
    /// Its process id in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Passes on the process's output until it ends. This is cancel safe and may be called again,
    /// so it can race a ready check in `select!`.
    pub async fn wait(&mut self, mut output: impl FnMut(Stream, &[u8]) + Send) -> Result<Exit> {
        loop {
            if let Some(exit) = &self.exit {
                return Ok(exit.clone());
            }
            match self.next_event().await? {
                Event::Data { stdout, stderr } => {
                    for (stream, text) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
                        let Some(text) = text else { continue };
                        output(
                            stream,
                            &STANDARD
                                .decode(text)
                                .map_err(|error| Error::Reply(error.to_string()))?,
                        );
                    }
                }
                Event::End(exit) => self.exit = Some(exit),
                Event::Start { .. } | Event::Keepalive {} => {}
            }
        }
    }

    async fn next_event(&mut self) -> Result<Event> {
        loop {
            if let Some(mut length) = self.buffer.get(1..5) {
                let length = length.get_u32() as usize;
                if length > MAX_MESSAGE_BYTES {
                    return Err(Error::Reply(format!("a message of {length} bytes")));
                }
                if self.buffer.len() >= 5 + length {
                    let message: Message = from_json(&self.buffer.split_to(5 + length)[5..])?;
                    return match (message.event, message.error) {
                        (Some(event), _) => Ok(event),
                        (None, Some(error)) if error.code == "unauthenticated" => {
                            Err(Error::UnknownUser(error.message))
                        }
                        (None, Some(error)) => Err(Error::Refused(error.message)),
                        (None, None) => {
                            Err(Error::Reply("the stream ended before the process".into()))
                        }
                    };
                }
            }
            let frame = self
                .body
                .frame()
                .await
                .ok_or_else(|| Error::Reply("the stream was cut short".into()))?;
            if let Some(data) = frame.map_err(|error| Error::transport(&*error))?.data_ref() {
                self.buffer.extend_from_slice(data);
            }
        }
    }
}

impl Agent {
    /// Runs a command to its end. As in a Docker build step, whatever it leaves running is then
    /// killed. Dropping the future kills it all too.
    pub async fn run(
        &self,
        command: Command,
        output: impl FnMut(Stream, &[u8]) + Send,
    ) -> Result<Exit> {
        self.start(command, true).await?.wait(output).await
    }

    /// Starts a command that lives on by itself, such as a template's start command.
    pub async fn spawn(&self, command: Command) -> Result<Running> {
        self.start(command, false).await
    }

    async fn start(&self, command: Command, contained: bool) -> Result<Running> {
        let (program, arguments) = command
            .argv
            .split_first()
            .ok_or_else(|| Error::Request("the command is empty".into()))?;
        let message = to_json(&json!({
            "process": {"cmd": program, "args": arguments, "envs": command.env, "cwd": command.cwd},
            "stdin": false,
            "contained": contained,
            "byHost": true,
        }))?;
        let length = u32::try_from(message.len())
            .map_err(|_| Error::Request("the command is over 4 GiB".into()))?;
        let mut request = Request::post("/process.Process/Start")
            .header(CONTENT_TYPE, "application/connect+json");
        if command.on_host {
            request = request.header(SERVICE, HOST_SERVICE);
        }
        if let Some(user) = command.user {
            request = request
                .header(AUTHORIZATION, format!("Basic {}", STANDARD.encode(format!("{user}:"))));
        }
        let response = self
            .envd(request.body(full([&[0][..], &length.to_be_bytes(), &message].concat()))?)
            .await?;
        if !response.status().is_success() {
            return Err(Error::Reply(format!("status {}", response.status())));
        }
        let mut running =
            Running { pid: 0, body: response.into_body(), buffer: BytesMut::new(), exit: None };
        match running.next_event().await? {
            Event::Start { pid } => Ok(Running { pid, ..running }),
            _ => Err(Error::Reply("the stream does not open with the process's start".into())),
        }
    }
}
