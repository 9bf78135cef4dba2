//! Finds the daemon, or starts it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::ops::RangeInclusive;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;

use parking_lot::Mutex;

use crate::options::DaemonDir;
use crate::protocol::{Failure, Request, encode};
use crate::{Error, Options, Result};

#[derive(Debug)]
pub(crate) struct Launcher {
    home: DaemonDir,
    /// One for each version that the server speaks, newest first.
    greetings: Vec<Request>,
    command: Mutex<Command>,
    /// The connection that keeps the daemon from ending.
    keepalive: Mutex<Option<UnixStream>>,
}

impl Launcher {
    pub fn new(
        options: &Options,
        mut command: Command,
        versions: RangeInclusive<u32>,
    ) -> Result<Self> {
        // A session of its own keeps the server's terminal and its Ctrl-C away from the daemon.
        // SAFETY: setsid is async-signal-safe, and the closure touches no memory.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let hello = |version| Request::Hello {
            version,
            frontend: options.frontend,
            store: Box::new(options.store.clone()),
            reserve_bytes: (version >= 3).then_some(options.reserve_bytes),
        };
        Ok(Self {
            home: DaemonDir::open(&options.dir)?,
            greetings: versions.rev().map(hello).collect(),
            command: Mutex::new(command),
            keepalive: Mutex::default(),
        })
    }

    pub fn home(&self) -> &DaemonDir {
        &self.home
    }

    pub fn ensure_running(&self) -> Result<()> {
        let _only_starter = self.home.lock("start.lock")?;
        // The second try is for a worker that died on the first, and has a successor.
        if self.greet()? || self.greet()? {
            return Ok(());
        }
        let log_path = self.home.path().join("blockd.log");
        // Why the last daemon died is in its log.
        let _ = fs::rename(&log_path, log_path.with_added_extension("old"));
        let log = File::create(&log_path).map_err(Error::file("create", &log_path))?;
        let spawned =
            self.command.lock().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn();
        let mut child = spawned.map_err(|error| Error::NotStarted(error.to_string()))?;

        // The daemon prints a line once it listens.
        let output = child.stdout.take().into_iter().flat_map(|out| BufReader::new(out).lines());
        for _ in output.map_while(io::Result::ok) {
            if self.greet()? {
                // Without this thread, a daemon that dies is a zombie until the server ends.
                let _ =
                    thread::Builder::new().name("blockd-wait".into()).spawn(move || child.wait());
                return Ok(());
            }
        }
        let status = child.wait().map_or_else(|error| error.to_string(), |s| s.to_string());
        let log = fs::read_to_string(&log_path).unwrap_or_default();
        Err(Error::NotStarted(format!("{} ({status})", log.trim())))
    }

    /// Whether a daemon answers. One that is on its way out does not.
    ///
    /// A daemon refuses a version that it does not know, so the server offers each in turn.
    fn greet(&self) -> Result<bool> {
        let mut outcome = Ok(false);
        for hello in &self.greetings {
            outcome = self.send_hello(hello);
            if !matches!(outcome, Err(Error::Daemon { fault: None, .. })) {
                break;
            }
        }
        outcome
    }

    fn send_hello(&self, hello: &Request) -> Result<bool> {
        let exchange = || -> io::Result<(UnixStream, Result<(), Failure>)> {
            let mut stream = UnixStream::connect(self.home.socket())?;
            stream.write_all(&encode(hello)?)?;
            let mut line = String::new();
            BufReader::new(&stream).read_line(&mut line)?;
            Ok((stream, serde_json::from_str(&line)?))
        };
        use io::ErrorKind::{
            BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof,
        };
        match exchange() {
            Ok((stream, reply)) => {
                reply?;
                *self.keepalive.lock() = Some(stream);
                Ok(true)
            }
            Err(error) => match error.kind() {
                NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => {
                    Ok(false)
                }
                _ => Err(Error::file("reach the storage daemon in", self.home.path())(error)),
            },
        }
    }
}
