//! The client commands of the `ortet` binary. They speak only HTTP to a node, so this crate builds
//! on any Unix.

mod connections;
mod delete;
mod diffs;
mod drain;
mod env;
mod events;
mod files;
mod history;
mod image;
mod keys;
mod label;
mod logs;
mod nodes;
mod output;
mod recordings;
mod sandboxes;
mod secrets;
mod services;
mod share;
mod shell;
mod storage;
mod target;
mod templates;
mod top;
mod transfer;
mod tree;
mod values;
mod volumes;
mod web_console;
mod webhooks;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
pub use clap_complete::Shell;
use ortet_api::client::{self, Client};

pub use crate::target::DEFAULT_DATA_DIR;
use crate::target::Target;

/// The exit code of `exec` and `connect` when ortet fails, rather than the guest's command.
const OWN_FAILURE: u8 = 125;

/// A command that talks to a node.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Save a node's URL and key for later commands
    Auth(target::Auth),
    /// Print the variables that point E2B's SDKs and this command at a node or a gateway
    Env(env::Env),
    /// The commands that need a node's URL and key.
    #[command(flatten)]
    Remote(Remote),
}

/// A command that needs a node's URL and key.
#[derive(Debug, clap::Subcommand)]
pub enum Remote {
    /// Make a template from an image
    Pull(image::Pull),
    /// Make a template from a Dockerfile
    Build(Box<image::Build>),
    /// Start a sandbox, and open a shell in it
    Start(Box<sandboxes::Start>),
    /// Open a shell in a sandbox, resuming it if it is paused
    #[command(visible_alias = "cn")]
    Connect(shell::Connect),
    /// Run a program in a sandbox, and exit with its code
    Exec(shell::Run),
    /// List sandboxes
    Ls(sandboxes::List),
    /// Pause sandboxes, freeing their CPUs and RAM
    Pause(sandboxes::Pause),
    /// Resume paused sandboxes
    Resume(sandboxes::Resume),
    /// Set the time until a sandbox's deadline
    Timeout(sandboxes::Timeout),
    /// Make copies of a sandbox, running processes included
    Fork(sandboxes::Fork),
    /// Put a sandbox back to the state in a snapshot, keeping its id
    Rollback(sandboxes::Rollback),
    /// Draw forks and snapshots, with what each costs in storage
    Tree(tree::Tree),
    /// Delete sandboxes
    #[command(visible_alias = "rm")]
    Delete(delete::Delete),
    /// Copy a file or folder into a sandbox
    Upload(files::Upload),
    /// Copy a file or folder out of a sandbox
    Download(files::Download),
    /// List the files that differ between two sandboxes, snapshots or templates, or since a fork
    Diff(diffs::Diff),
    /// List and read the files of a sandbox, snapshot or template, without starting it
    #[command(subcommand)]
    Files(diffs::Files),
    /// Show what has happened to a sandbox
    Logs(logs::Logs),
    /// Show what was done in a sandbox, also once it has ended
    History(history::History),
    /// Set labels of a sandbox or a snapshot, also once the sandbox has ended
    Label(label::Label),
    /// List a sandbox's events, and whose doing each was
    Events(events::Events),
    /// List where a sandbox has connected, and what it has been refused
    Connections(connections::Connections),
    /// Let sandboxes reach a port of this machine, until Ctrl-C
    Forward(services::Forward),
    /// List the services that sandboxes can be granted
    Services(services::Services),
    /// Watch load, start times and platform failures
    Top(top::Top),
    /// Open the console in a browser
    Console(web_console::Console),
    /// List nodes (needs the admin key)
    Nodes(nodes::Nodes),
    /// Pause a node's sandboxes, or in a cluster move them away, and start no more (needs the admin key)
    Drain(drain::Drain),
    /// Take, list, share, export and delete snapshots
    #[command(subcommand)]
    Snapshot(templates::Snapshot),
    /// List, share and delete templates
    #[command(subcommand)]
    Template(templates::Template),
    /// Make, list and delete datasets, which many sandboxes mount
    #[command(subcommand)]
    Dataset(image::Dataset),
    /// Store, rotate, list and delete secrets, which sandboxes use and never see
    #[command(subcommand)]
    Secret(secrets::Secret),
    /// Have sandboxes' events posted to a URL of yours
    #[command(subcommand)]
    Webhook(webhooks::Webhook),
    /// List and delete recordings of downloads
    #[command(subcommand)]
    Recording(recordings::Recording),
    /// Create, list and delete volumes: folders that sandboxes share
    #[command(subcommand)]
    Volume(volumes::Volume),
    /// Make, list and revoke API keys (needs the admin key)
    #[command(subcommand)]
    Key(keys::Key),
    /// Show where space goes, and what can be deleted to free it (needs the admin key)
    Df(storage::Df),
    /// Delete the layers that nothing needs, and cached build steps (needs the admin key)
    Gc(storage::Gc),
    /// Verify every stored layer (needs the admin key)
    Fsck(storage::Fsck),
}

/// Runs a command, reports any failure on standard error, and gives the process's exit code.
pub async fn run(command: Command) -> ExitCode {
    let failure = match command {
        Command::Remote(Remote::Exec(_) | Remote::Connect(_)) => OWN_FAILURE,
        _ => 1,
    };
    let result = match command {
        Command::Auth(auth) => auth.run().await.map(|()| 0),
        Command::Env(env) => env.run().map(|()| 0),
        Command::Remote(remote) => on_target(remote).await,
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        // A reader such as `head` that has seen enough is no failure worth a message.
        let closed = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
        if !error.downcast_ref().is_some_and(closed) {
            output::report(&error);
        }
        failure
    }))
}

/// Prints a completion script for `command`, the binary's whole command line.
pub fn completions(shell: Shell, mut command: clap::Command) -> ExitCode {
    let name = command.get_name().to_owned();
    // The generator panics if a write fails, so it does not get the real output.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, name, &mut script);
    io::stdout().write_all(&script).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn on_target(command: Remote) -> Result<u8> {
    let target = Target::resolve()?;
    let client = Client::new(&target.url, &target.key)?;
    dispatch(command, &client).await.map_err(|error| {
        let advice = match error.downcast_ref::<client::Error>() {
            Some(client::Error::Unreachable { .. }) => {
                "Start a node with `ortet serve`, or name another with ORTET_URL or `ortet auth`."
                    .to_owned()
            }
            Some(cause) if cause.status() == Some(401) => format!(
                "The key for {} came from {}. Set ORTET_API_KEY, or run `ortet auth`.",
                target.url, target.key_source
            ),
            _ => return error,
        };
        anyhow::anyhow!("{error:#}\n{advice}")
    })
}

async fn dispatch(command: Remote, client: &Client) -> Result<u8> {
    match command {
        Remote::Start(start) => return start.run(client).await,
        Remote::Connect(connect) => return connect.run(client).await,
        Remote::Exec(exec) => return exec.run(client).await,
        Remote::Pull(pull) => pull.run(client).await,
        Remote::Build(build) => build.run(client).await,
        Remote::Ls(list) => list.run(client).await,
        Remote::Pause(pause) => pause.run(client).await,
        Remote::Resume(resume) => resume.run(client).await,
        Remote::Timeout(timeout) => timeout.run(client).await,
        Remote::Fork(fork) => fork.run(client).await,
        Remote::Rollback(rollback) => rollback.run(client).await,
        Remote::Tree(tree) => tree.run(client).await,
        Remote::Delete(delete) => delete.run(client).await,
        Remote::Upload(upload) => upload.run(client).await,
        Remote::Download(download) => download.run(client).await,
        Remote::Diff(diff) => diff.run(client).await,
        Remote::Files(files) => files.run(client).await,
        Remote::Logs(logs) => logs.run(client).await,
        Remote::History(history) => history.run(client).await,
        Remote::Label(label) => label.run(client).await,
        Remote::Events(events) => events.run(client).await,
        Remote::Connections(connections) => connections.run(client).await,
        Remote::Forward(forward) => forward.run(client).await,
        Remote::Services(services) => services.run(client).await,
        Remote::Top(top) => top.run(client).await,
        Remote::Console(console) => console.run(client).await,
        Remote::Nodes(nodes) => nodes.run(client).await,
        Remote::Drain(drain) => drain.run(client).await,
        Remote::Snapshot(snapshot) => snapshot.run(client).await,
        Remote::Template(template) => template.run(client).await,
        Remote::Dataset(dataset) => dataset.run(client).await,
        Remote::Secret(secret) => secret.run(client).await,
        Remote::Webhook(webhook) => webhook.run(client).await,
        Remote::Recording(recording) => recording.run(client).await,
        Remote::Volume(volume) => volume.run(client).await,
        Remote::Key(key) => key.run(client).await,
        Remote::Df(df) => df.run(client).await,
        Remote::Gc(gc) => gc.run(client).await,
        Remote::Fsck(fsck) => fsck.run(client).await,
    }
    .map(|()| 0)
}

#[cfg(test)]
mod tests {
    use clap::Subcommand;

    #[test]
    fn no_two_flags_or_commands_clash() {
        super::Command::augment_subcommands(clap::Command::new("ortet")).debug_assert();
    }
}
