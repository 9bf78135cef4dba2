//! The steps that run a command or change where commands run.

use std::collections::{BTreeMap, VecDeque};

use ortet_agent_client::{Agent, Command, Error as AgentError, MountSource, StepMount, Stream};
use serde_json::json;

use crate::draft::{DraftDisk, title};
use crate::error::{Error, Result};
use crate::oci::absolute;
use crate::{Level, Log, guest};

/// Where a script is put to be run. It is not on the disk.
pub(crate) const SCRIPT_PATH: &str = "/dev/.heredoc";

/// A longer line of output is logged in pieces.
const LINE_BYTES: usize = 4096;

/// How many lines of a failed command's output its error repeats.
const TAIL_LINES: usize = 30;

/// The most bytes of variables. Linux passes a program 2 MiB, its arguments included.
const MAX_ENV_BYTES: usize = 1 << 20;

/// A `RUN` step.
#[derive(Default)]
pub(crate) struct Run {
    /// The command as its author wrote it.
    pub(crate) text: String,
    pub(crate) argv: Vec<String>,
    /// In place of the present user.
    pub(crate) user: Option<String>,
    /// Variables for this command alone. They win over the image's own.
    pub(crate) env: BTreeMap<String, String>,
    /// What to put at [`SCRIPT_PATH`] first.
    pub(crate) script: Option<String>,
    pub(crate) mounts: Vec<StepMount>,
    /// Variables that, like the content of a secret mount, are no part of the cache's key.
    pub(crate) secret_env: BTreeMap<String, String>,
    /// Paths that are erased once the command has succeeded.
    pub(crate) temporary: Vec<String>,
}

impl DraftDisk<'_> {
    pub(crate) async fn run(&mut self, run: Run) -> Result<()> {
        let Run { text, argv, user, env, script, mounts, secret_env, temporary } = run;
        let mut inputs = json!(["command", argv, user, env, script, self.room()]);
        if !mounts.is_empty() || !secret_env.is_empty() {
            let public = |mount: &StepMount| match mount.source {
                MountSource::Secret(_) => {
                    StepMount { source: MountSource::Secret(Vec::new()), ..mount.clone() }
                }
                _ => mount.clone(),
            };
            let (mounts, names) = (mounts.iter().map(public), secret_env.keys());
            inputs = json!([inputs, Vec::from_iter(mounts), Vec::from_iter(names)]);
        }
        let Some(mut work) = self.begin(inputs).await? else { return Ok(()) };
        self.grow(&mut work, self.room()).await?;
        let agent = &work.agent;
        let cwd = self.built.config.workdir.clone();
        if let Some(cwd) = &cwd {
            agent.make_workdir(cwd, "0").await?;
        }
        if let Some(script) = script {
            guest::write(agent, SCRIPT_PATH, script).await?;
        }
        if !mounts.is_empty() {
            agent.set_step_mounts(&mounts).await?;
        }
        let env = self.built.config.env.clone().into_iter().chain(env).chain(secret_env).collect();
        let user = user.unwrap_or_else(|| self.user().into());
        let mut output = Output {
            log: &*self.job.log,
            step: &self.step,
            partial: Default::default(),
            tail: VecDeque::new(),
        };
        let command = Command { argv, env, user: Some(user), cwd, on_host: false };
        let outcome = agent.run(command, |stream, bytes| output.take(stream, bytes)).await;
        let tail = output.finish();
        let cause = match outcome {
            Ok(exit) if exit.success() => {
                if !mounts.is_empty() {
                    agent.set_step_mounts(&[]).await?;
                }
                for path in &temporary {
                    agent.erase(path).await?;
                }
                return self.finish(work).await;
            }
            Ok(exit) => format!("{exit}{tail}"),
            Err(AgentError::UnknownUser(message)) => format!("unauthenticated: {message}"),
            Err(error) => format!("{error}{tail}"),
        };
        Err(Error::Command { command: title(&text), cause })
    }

    /// A step that overwrites and removes a file or a folder, if it is there.
    pub(crate) async fn erase(&mut self, path: &str) -> Result<()> {
        if let Some(work) = self.begin(json!(["erase", path])).await? {
            work.agent.erase(path).await?;
            self.finish(work).await?;
        }
        Ok(())
    }

    /// A `WORKDIR` step.
    pub(crate) async fn change_folder(&mut self, path: &str) -> Result<()> {
        if let Some(work) = self.begin(json!(["workdir", path])).await? {
            let path = self.locate(&work.agent, path).await?;
            work.agent.make_workdir(&path, self.user()).await?;
            self.built.config.workdir = Some(path);
            self.finish(work).await?;
        }
        Ok(())
    }

    /// Makes `path` absolute. It starts at the working directory, or else at the user's home.
    pub(crate) async fn locate(&self, agent: &Agent, path: &str) -> Result<String> {
        Ok(match &self.built.config.workdir {
            Some(workdir) => absolute(workdir, path),
            None if path.starts_with('/') => absolute("/", path),
            None => absolute(&guest::home(agent, self.user()).await?, path),
        })
    }
}

/// Adds variables to `env`, refusing those that no process could be given.
pub(crate) fn set_variables(
    env: &mut BTreeMap<String, String>,
    variables: impl IntoIterator<Item = Result<(String, String)>>,
) -> Result<()> {
    let mut bytes: usize = env.iter().map(|(name, value)| name.len() + value.len()).sum();
    for variable in variables {
        let (name, value) = variable?;
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::Invalid(format!(
                "cannot set {:?}: a name must not be empty or hold '=', and nothing may hold NUL",
                title(&name)
            )));
        }
        bytes += name.len() + value.len();
        bytes -= env.get(&name).map_or(0, |old| name.len() + old.len());
        if bytes > MAX_ENV_BYTES {
            return Err(Error::Invalid("the variables are larger than 1 MiB in all".into()));
        }
        env.insert(name, value);
    }
    Ok(())
}

/// Cuts a command's output into lines for the log, and keeps the last ones.
struct Output<'a> {
    log: &'a dyn Log,
    step: &'a str,
    /// The unfinished line of each stream.
    partial: [Vec<u8>; 2],
    tail: VecDeque<String>,
}

impl Output<'_> {
    fn take(&mut self, stream: Stream, bytes: &[u8]) {
        let index = usize::from(stream == Stream::Stderr);
        for &byte in bytes {
            let starts_character = byte & 0xc0 != 0x80;
            let room = if starts_character { LINE_BYTES } else { LINE_BYTES + 3 };
            // Progress meters end their lines with a bare carriage return.
            let ends = matches!(byte, b'\n' | b'\r');
            if ends || self.partial[index].len() >= room {
                self.end_line(index);
            }
            if !ends {
                self.partial[index].push(byte);
            }
        }
    }

    fn end_line(&mut self, index: usize) {
        if self.partial[index].is_empty() {
            return;
        }
        let line = String::from_utf8_lossy(&self.partial[index]).into_owned();
        self.partial[index].clear();
        self.log.line(Level::Info, Some(self.step), &line);
        if self.tail.len() == TAIL_LINES {
            self.tail.pop_front();
        }
        self.tail.push_back(line);
    }

    /// The last lines, each after a line break.
    fn finish(mut self) -> String {
        self.end_line(0);
        self.end_line(1);
        self.tail.iter().flat_map(|line| ["\n", line]).collect()
    }
}
