//! Runs the CLI against a node.

use std::process::Stdio;

use serde_json::Value;
use tokio::process::Command;

use super::{Image, Node, binary, in_time};

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Runs `command` to its end.
    pub async fn from(command: &mut Command) -> Self {
        Self::of(&in_time("a command", command.output()).await.unwrap())
    }

    pub fn of(output: &std::process::Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Its output, without the last newline. It must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "the command failed:\n{}{}", self.stdout, self.stderr);
        self.stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Asserts that it failed, and mentioned `cause`.
    #[track_caller]
    pub fn failed_with(self, cause: &str) {
        assert!(
            self.code != Some(0) && self.stderr.contains(cause),
            "expected {cause:?} from {self:#?}"
        );
    }
}

impl Node {
    /// `ortet` with this node as its target, no input, and the node's folder as its working
    /// directory and home.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command.args(args).current_dir(self.path("")).stdin(Stdio::null()).kill_on_drop(true);
        command.env_clear().env("HOME", self.path("")).env("PATH", self.path("bin"));
        command.env("ORTET_URL", self.url()).env("ORTET_API_KEY", self.key());
        command
    }

    /// Runs [`Node::command`] to its end.
    pub async fn cli(&self, args: &[&str]) -> Ran {
        Ran::from(&mut self.command(args)).await
    }

    /// Makes a template of `image`.
    pub async fn pull(&self, image: &Image, name: &str) {
        let source = image.write(&self.path(&format!("image-{name}")));
        self.cli(&["pull", &source, "--name", name]).await.ok();
    }
}
