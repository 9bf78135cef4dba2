//! `ortet` without the node's commands, for systems that cannot run one.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// MicroVM sandboxes that snapshot, pause, resume and fork in milliseconds (client only).
#[derive(Parser)]
#[command(name = "ortet", version)]
enum Cli {
    #[command(flatten)]
    Client(Box<ortet_cli::Command>),
    /// Print completions for a shell
    Completions { shell: ortet_cli::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match Cli::parse() {
        Cli::Client(command) => ortet_cli::run(*command).await,
        Cli::Completions { shell } => ortet_cli::completions(shell, Cli::command()),
    }
}
