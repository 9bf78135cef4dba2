//! The commands that get a guest ready, and what their failures say.

use std::time::Duration;

use ortet_agent_client::{Command, Exit, Running};
use ortet_image::{Level, Log};
use tokio::time::{sleep, timeout};

use super::Machine;
use crate::error::{Error, Result};

/// As on E2B, this is how long a guest may take to be ready.
pub(crate) const READY_LIMIT: Duration = Duration::from_secs(600);
const READY_RETRY: Duration = Duration::from_millis(500);

/// How much of a command's last output an error repeats.
const TAIL_BYTES: usize = 2048;

/// The step of a build that all this belongs to.
pub(crate) const STEP: Option<&str> = Some("finalize");

/// Keeps the end of what commands print, and may pass it all to a log.
#[derive(Default)]
pub(crate) struct Output<'a> {
    log: Option<&'a dyn Log>,
    tail: Vec<u8>,
}

impl<'a> Output<'a> {
    pub(crate) fn logged(log: &'a dyn Log) -> Self {
        Self { log: Some(log), tail: Vec::new() }
    }

    async fn follow(&mut self, mut process: Running) -> Result<Exit> {
        let exit = process.wait(|_, bytes| {
            if let Some(log) = self.log {
                String::from_utf8_lossy(bytes).lines().for_each(|l| log.line(Level::Info, STEP, l));
            }
            self.tail.extend(bytes);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        });
        exit.await.map_err(|error| Error::GuestUnresponsive(error.to_string()))
    }

    /// Follows a process to its end, and fails if that does.
    async fn succeed(&mut self, what: &str, process: Running) -> Result<()> {
        let exit = self.follow(process).await?;
        exit.success().then_some(()).ok_or_else(|| self.error(format!("{what} failed: {exit}")))
    }

    fn error(&self, what: String) -> Error {
        let tail = String::from_utf8_lossy(&self.tail);
        // A full tail begins in the middle of a line.
        let whole_lines = tail.split_once('\n').filter(|_| self.tail.len() == TAIL_BYTES);
        Error::Invalid(
            format!("{what}\n{}", whole_lines.map_or(&*tail, |it| it.1)).trim_end().into(),
        )
    }
}

impl Machine {
    /// The agent refuses a command for a cause in the image, such as a missing user.
    pub(super) async fn start_command(&self, what: &str, command: Command) -> Result<Running> {
        use ortet_agent_client::Error::{Refused, UnknownUser};
        let start = async {
            match self.agent().spawn(command).await {
                Err(Refused(why) | UnknownUser(why)) => Ok(Err(why)),
                other => other.map(Ok),
            }
        };
        let started = self.within(READY_LIMIT, "start a command", start).await?;
        started.map_err(|why| Error::Invalid(format!("{what} cannot start: {why}")))
    }

    /// Runs `command`, which must succeed.
    pub(super) async fn run_once(
        &self,
        what: &str,
        command: Command,
        mut output: Output<'_>,
    ) -> Result<()> {
        let process = self.start_command(what, command).await?;
        let outcome = timeout(READY_LIMIT, output.succeed(what, process)).await;
        outcome.map_err(|_| {
            output.error(format!("{what} did not end in {} s", READY_LIMIT.as_secs()))
        })?
    }

    /// Starts `command` and waits for `ready`. The command may go on, or succeed: it has then put
    /// its work in the background, or had none.
    pub(crate) async fn start_until(
        &self,
        what: &str,
        command: Command,
        mut output: Output<'_>,
        ready: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let process = self.start_command(what, command).await?;
        tokio::select! {
            biased;
            Err(error) = output.succeed(what, process) => Err(error),
            ready = ready => ready,
        }
    }

    /// Runs `command` again and again until it succeeds. One try may take `each`, and all `limit`.
    pub(crate) async fn until_success(
        &self,
        what: &str,
        command: Command,
        (each, limit): (Duration, Duration),
    ) -> Result<()> {
        let mut output = Output::default();
        let retry = async {
            loop {
                let process = self.start_command(what, command.clone()).await?;
                let exit = timeout(each, output.follow(process)).await.ok().transpose()?;
                if exit.is_some_and(|exit| exit.success()) {
                    return Ok(());
                }
                sleep(READY_RETRY).await;
            }
        };
        let outcome = timeout(limit, retry).await;
        outcome
            .map_err(|_| output.error(format!("{what} did not succeed in {} s", limit.as_secs())))?
    }
}
