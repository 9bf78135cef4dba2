//! `ortet exec` and `ortet connect`: a process in a sandbox, wired to this one's input and output.

mod input;
mod session;
pub mod terminal;

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use ortet_api::client::{Client, Envd, Exec};

use crate::{sandboxes, values};

/// Images need not have bash. A shell with a terminal or a pipe for input knows which it has.
const LOGIN: &str = "if [ -x /bin/bash ]; then exec /bin/bash -l; fi; exec /bin/sh -l";

#[derive(Debug, clap::Args)]
pub struct Connect {
    /// The sandbox
    id: String,
    /// The user, by name or uid; by default the template's
    #[arg(short, long)]
    user: Option<String>,
    /// The Compose service, or @host for the VM itself; by default the project's main one
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
}

impl Connect {
    pub(crate) async fn run(self, client: &Client) -> Result<u8> {
        login(
            client,
            sandboxes::open(client, &self.id, self.user.as_deref())
                .await?
                .in_service(self.service.as_deref()),
        )
        .await
    }
}

/// Runs a login shell: interactive on a terminal, else reading commands from standard input.
pub async fn login(client: &Client, envd: Envd) -> Result<u8> {
    let mut exec = Exec::shell(LOGIN);
    if io::stdin().is_terminal() {
        terminal::lend_to(&mut exec);
    } else {
        exec.stdin = true;
    }
    session::run(client, &envd, &exec).await
}

#[derive(Debug, clap::Args)]
#[command(after_help = "No shell sees the arguments. For one, run: ortet exec ID sh -c '...'")]
pub struct Run {
    /// The user, by name or uid; by default the template's
    #[arg(short, long)]
    user: Option<String>,
    /// The Compose service, or @host for the VM itself; by default the project's main one
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// The working directory; by default the template's
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = values::variable)]
    env: Vec<(String, String)>,
    /// Run it on this terminal
    #[arg(short, long)]
    tty: bool,
    /// Give it no input, even if standard input is a pipe or a file
    #[arg(short, long, conflicts_with = "tty")]
    no_stdin: bool,
    /// The sandbox
    id: String,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Run {
    pub(crate) async fn run(self, client: &Client) -> Result<u8> {
        let mut exec = Exec::new(&self.command[0], &self.command[1..]);
        let on_terminal = io::stdin().is_terminal();
        if self.tty {
            ensure!(on_terminal, "--tty needs standard input to be a terminal");
            terminal::lend_to(&mut exec);
        }
        exec.stdin = !on_terminal && !self.no_stdin;
        exec.cwd = self.cwd;
        exec.env.extend(self.env);
        let envd = sandboxes::open(client, &self.id, self.user.as_deref())
            .await?
            .in_service(self.service.as_deref());
        session::run(client, &envd, &exec).await
    }
}
