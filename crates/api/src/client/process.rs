//! Processes in a sandbox.
//!
//! All that a process prints goes to one log in the guest, and every chunk says where in that log
//! it starts. A [`Process`] keeps the offset that it has read up to, so that after a broken
//! connection, a pause or a fork, [`Envd::attach`] goes on with no byte missed or repeated.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::BytesMut;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Response};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Envd, Error, MAX_REPLY, Result, frames, parse, send};

const SERVICE: &str = "process.Process";

/// A process to start.
#[derive(Clone, Debug, Default)]
pub struct Exec {
    /// The program, which is looked up in `PATH`.
    pub program: String,
    /// Its arguments. No shell sees them.
    pub args: Vec<String>,
    /// Variables, over the sandbox's own.
    pub env: BTreeMap<String, String>,
    /// The working directory; by default the template's.
    pub cwd: Option<String>,
    /// Whether its input is a pipe, rather than empty.
    pub stdin: bool,
    /// If set, it runs on a terminal of this size.
    pub terminal: Option<TerminalSize>,
}

impl Exec {
    /// Runs `program` with `args`.
    pub fn new(program: &str, args: &[impl AsRef<str>]) -> Self {
        let args = args.iter().map(|arg| arg.as_ref().to_owned()).collect();
        Self { program: program.to_owned(), args, ..Self::default() }
    }

    /// Runs `script` with `/bin/sh`.
    pub fn shell(script: &str) -> Self {
        Self::new("/bin/sh", &["-c", script])
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TerminalSize {
    /// Its width.
    pub cols: u16,
    /// Its height.
    pub rows: u16,
}

/// Where a process printed something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
    /// Its terminal.
    Terminal,
}

/// A signal that can be sent to a process.
#[derive(Clone, Copy, Debug, Serialize)]
pub enum Signal {
    /// `SIGTERM`
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
    /// `SIGKILL`
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
}

/// What a process did next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// It printed something.
    Output {
        /// Where.
        stream: Stream,
        /// What.
        bytes: Vec<u8>,
        /// How many bytes before these the guest had no room to keep.
        lost: u64,
    },
    /// It ended; nothing follows.
    Exit(Exit),
}

/// How a process ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    /// Its exit code, or -1 if a signal ended it.
    pub code: i64,
    /// The same in words: `exit status 1`, `signal: killed`.
    pub status: String,
}

/// All that a process printed, and how it ended.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its standard output, or what it printed on its terminal.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
    /// How it ended.
    pub exit: Exit,
}

/// A connection to a process's output. Dropping it leaves the process running.
pub struct Process {
    response: Response,
    buffer: BytesMut,
    pid: u32,
    offset: u64,
}

impl Envd {
    /// Starts a process, with no time limit.
    pub async fn start(&self, exec: &Exec) -> Result<Process> {
        let mut request = json!({
            "process": {"cmd": exec.program, "args": exec.args, "envs": exec.env},
            "stdin": exec.stdin,
        });
        if let Some(cwd) = &exec.cwd {
            request["process"]["cwd"] = json!(cwd);
        }
        if let Some(size) = exec.terminal {
            request["pty"] = json!({"size": size});
        }
        self.open("Start", &request, 0).await
    }

    /// Reads a process's output from `offset` on. It may have ended already.
    pub async fn attach(&self, pid: u32, offset: u64) -> Result<Process> {
        let request = json!({"process": {"pid": pid}, "offset": offset.to_string()});
        self.open("Connect", &request, offset).await
    }

    /// Runs a process to its end, and keeps up to 256 MiB of its output.
    pub async fn run(&self, exec: &Exec) -> Result<Output> {
        self.start(exec).await?.output().await
    }

    /// Writes to a process's standard input. `offset` is how much was written before: the guest
    /// leaves out what it has had already, so a call that failed can be repeated.
    pub async fn write_stdin(&self, pid: u32, offset: u64, bytes: &[u8]) -> Result<()> {
        let input = json!({"stdin": BASE64_STANDARD.encode(bytes)});
        self.tell("SendInput", pid, json!({"input": input, "offset": offset.to_string()})).await
    }

    /// Types on a process's terminal.
    pub async fn write_terminal(&self, pid: u32, bytes: &[u8]) -> Result<()> {
        let input = json!({"pty": BASE64_STANDARD.encode(bytes)});
        self.tell("SendInput", pid, json!({"input": input})).await
    }

    /// Ends a process's standard input.
    pub async fn close_stdin(&self, pid: u32) -> Result<()> {
        self.tell("CloseStdin", pid, json!({})).await
    }

    /// Resizes a process's terminal.
    pub async fn resize(&self, pid: u32, size: TerminalSize) -> Result<()> {
        self.tell("Update", pid, json!({"pty": {"size": size}})).await
    }

    /// Signals a process, but not its children.
    pub async fn signal(&self, pid: u32, signal: Signal) -> Result<()> {
        self.tell("SendSignal", pid, json!({"signal": signal})).await
    }

    async fn tell(&self, method: &str, pid: u32, mut request: Value) -> Result<()> {
        request["process"] = json!({"pid": pid});
        self.rpc(SERVICE, method, &request).await.map(drop)
    }

    async fn open(&self, method: &str, message: &Value, offset: u64) -> Result<Process> {
        let request = self
            .request(Method::POST, &[SERVICE, method])?
            .header(CONTENT_TYPE, "application/connect+json")
            .header("keepalive-ping-interval", 30)
            .body(frames::encode(message.to_string().as_bytes())?);
        let mut process =
            Process { response: send(request).await?, buffer: BytesMut::new(), pid: 0, offset };
        let pid = process.event().await?["start"]["pid"].as_u64();
        process.pid = pid
            .and_then(|pid| pid.try_into().ok())
            .ok_or_else(|| Error::Protocol("the stream does not open with a pid".into()))?;
        Ok(process)
    }
}

impl Process {
    /// Its pid in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// How much of its output [`Process::next`] has returned: the place to attach again at.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Waits for what it does next. If this is cancelled, no event is lost.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            let event = self.event().await?;
            if let Some(end) = event.get("end") {
                let code = end["exitCode"].as_i64().unwrap_or(0);
                let status = end["status"].as_str().unwrap_or_default().to_owned();
                return Ok(Event::Exit(Exit { code, status }));
            }
            // Data with no offset is a notice of loss for E2B's SDKs, which do not read `lost`.
            if let Some(data) = event.get("data").filter(|data| data.get("offset").is_some()) {
                let (stream, bytes) = chunk(data)?;
                self.offset = int64(&data["offset"]).saturating_add(bytes.len() as u64);
                return Ok(Event::Output { stream, bytes, lost: int64(&data["lost"]) });
            }
        }
    }

    /// Reads to its end, and keeps up to 256 MiB of its output. A gap in it is an error.
    pub async fn output(mut self) -> Result<Output> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while stdout.len() + stderr.len() <= MAX_REPLY {
            match self.next().await? {
                Event::Exit(exit) => return Ok(Output { stdout, stderr, exit }),
                Event::Output { lost: lost @ 1.., .. } => {
                    return Err(Error::Protocol(format!("{lost} bytes of output are missing")));
                }
                Event::Output { stream: Stream::Stderr, bytes, .. } => stderr.extend(bytes),
                Event::Output { bytes, .. } => stdout.extend(bytes),
            }
        }
        Err(Error::Protocol(format!("the output is longer than {MAX_REPLY} bytes")))
    }

    async fn event(&mut self) -> Result<Value> {
        let cut_short = || Error::Broken("the stream ended before the process did".into());
        loop {
            if let Some(frame) = frames::decode(&mut self.buffer)? {
                let mut message: serde_json::Map<String, Value> = parse(&frame.json)?;
                if !frame.last {
                    return Ok(message.remove("event").unwrap_or_default());
                }
                let error = message.remove("error").ok_or_else(cut_short)?;
                let text = |key: &str| error[key].as_str().unwrap_or_default().to_owned();
                return Err(Error::Rpc { code: text("code"), message: text("message") });
            }
            let bytes = self.response.chunk().await?.ok_or_else(cut_short)?;
            self.buffer.extend_from_slice(&bytes);
        }
    }
}

/// The output in a data event.
fn chunk(data: &Value) -> Result<(Stream, Vec<u8>)> {
    let streams =
        [("stdout", Stream::Stdout), ("stderr", Stream::Stderr), ("pty", Stream::Terminal)];
    let found = streams.iter().find_map(|(key, stream)| Some((*stream, data[key].as_str()?)));
    let (stream, text) = found.unwrap_or((Stream::Stdout, ""));
    let bytes = BASE64_STANDARD.decode(text).map_err(|error| Error::Protocol(error.to_string()))?;
    Ok((stream, bytes))
}

/// Protobuf's JSON writes a 64-bit number as a string, and leaves a zero out.
fn int64(value: &Value) -> u64 {
    value.as_str().and_then(|text| text.parse().ok()).or(value.as_u64()).unwrap_or(0)
}
