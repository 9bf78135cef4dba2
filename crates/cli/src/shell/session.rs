//! Stays with a process in a sandbox until it ends: through broken connections, a restart of the
//! node and a pause, none of which costs any output that the guest has room to keep.

use std::convert::Infallible;
use std::future::pending;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ortet_api::SandboxState;
use ortet_api::client::{Client, Envd, Error, Event, Exec, Exit, Process, Signal, Stream};
use tokio::io::{self, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::{input, terminal};

/// Nothing tells a client that a node is back or a sandbox resumed, so it asks this often.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a sandbox that is not paused may be out of reach.
const TIMEOUT: Duration = Duration::from_secs(120);
/// How long the command waits for a last request before it exits.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How far ahead the deadline is kept.
const LEASE_SECONDS: u32 = 60;
const LEASE_RENEWAL: Duration = Duration::from_secs(15);
/// Go's names for signals 1 to 15, which envd uses.
const SIGNAL_NAMES: [&str; 15] = [
    "hangup",
    "interrupt",
    "quit",
    "illegal instruction",
    "trace/breakpoint trap",
    "aborted",
    "bus error",
    "floating point exception",
    "killed",
    "user defined signal 1",
    "segmentation fault",
    "user defined signal 2",
    "broken pipe",
    "alarm clock",
    "terminated",
];

/// Runs `exec` to its end, and gives the exit code that a shell would report for it.
pub async fn run(client: &Client, envd: &Envd, exec: &Exec) -> Result<u8> {
    let on_terminal = exec.terminal.is_some();
    // Listening starts before the process does, so that no signal can leave it behind.
    let mut stops = StopSignals::listen()?;
    let resized = signal(SignalKind::window_change())?;
    let _raw = on_terminal.then(terminal::RawMode::enter).transpose()?;
    let process = tokio::select! {
        started = envd.start(exec) => started?,
        code = stops.next() => return Ok(code),
    };
    let pid = process.pid();
    let feed = async {
        if on_terminal {
            tokio::select! {
                () = input::keys(envd, pid) => return Ok(signal_code(SignalKind::interrupt())),
                never = follow_size(envd, pid, resized) => match never {},
            }
        } else if exec.stdin {
            input::bytes(envd, pid).await?;
        }
        pending().await
    };
    let stop = async {
        let mut code = stops.next().await;
        // An interactive shell ignores SIGTERM. Anything else gets the chance to tidy up.
        if !on_terminal
            && matches!(
                timeout(CLEANUP_TIMEOUT, envd.signal(pid, Signal::Terminate)).await,
                Ok(Ok(()))
            )
        {
            code = stops.next().await;
        }
        code
    };
    let unfinished = tokio::select! {
        exit = relay(client, envd, process) => match exit? {
            // On a terminal the user has seen the note. A script sees only the exit code.
            Some((exit, lost @ 1..)) if !on_terminal => {
                bail!("the output lacks {lost} bytes; the program ended with {}", exit.status)
            }
            Some((exit, _)) => return Ok(exit_code(&exit)),
            None => Ok(signal_code(SignalKind::pipe())),
        },
        failed = feed => failed,
        code = stop => Ok(code),
        never = keep_alive(client, envd.sandbox_id()) => match never {},
    };
    let _ = timeout(CLEANUP_TIMEOUT, envd.signal(pid, Signal::Kill)).await;
    unfinished
}

/// The signals that ask this process to stop.
struct StopSignals(Vec<(SignalKind, tokio::signal::unix::Signal)>);

impl StopSignals {
    fn listen() -> io::Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        kinds.into_iter().map(|kind| Ok((kind, signal(kind)?))).collect::<io::Result<_>>().map(Self)
    }

    /// Waits for one, and gives the exit code of a process that it had ended.
    async fn next(&mut self) -> u8 {
        std::future::poll_fn(|context| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(kind, signal)| signal.poll_recv(context).is_ready().then_some(*kind));
            arrived.map_or(std::task::Poll::Pending, |kind| signal_code(kind).into())
        })
        .await
    }
}

fn signal_code(kind: SignalKind) -> u8 {
    u8::try_from(128 + kind.as_raw_value()).unwrap_or(u8::MAX)
}

fn exit_code(exit: &Exit) -> u8 {
    let by_signal = || {
        if let Some(number) = exit.status.strip_prefix("signal: signal ") {
            return number.parse::<u8>().ok()?.checked_add(128);
        }
        let name = exit.status.strip_prefix("signal: ")?.trim_end_matches(" (core dumped)");
        (129..).zip(SIGNAL_NAMES).find_map(|(code, known)| (known == name).then_some(code))
    };
    u8::try_from(exit.code).ok().or_else(by_signal).unwrap_or(u8::MAX)
}

async fn keep_alive(client: &Client, id: &str) -> Infallible {
    loop {
        // It fails while the sandbox is paused or the node is down, which `relay` deals with.
        let _ = client.refresh(id, LEASE_SECONDS).await;
        sleep(LEASE_RENEWAL).await;
    }
}

async fn follow_size(
    envd: &Envd,
    pid: u32,
    mut resized: tokio::signal::unix::Signal,
) -> Infallible {
    while resized.recv().await.is_some() {
        // At worst the guest keeps the old size until the next change.
        let _ = envd.resize(pid, terminal::size()).await;
    }
    pending().await
}

/// Copies the process's output until it ends, or until nobody reads ours, which gives `None`.
/// With its exit comes the number of bytes that the guest had dropped.
async fn relay(client: &Client, envd: &Envd, mut process: Process) -> Result<Option<(Exit, u64)>> {
    let (mut stdout, mut stderr, mut all_lost) = (io::stdout(), io::stderr(), 0u64);
    loop {
        match process.next().await {
            Ok(Event::Exit(exit)) => return Ok(Some((exit, all_lost))),
            Ok(Event::Output { stream, bytes, lost }) => {
                if lost > 0 {
                    all_lost = all_lost.saturating_add(lost);
                    tell(&format!(
                        "{lost} bytes of output were lost: the guest had no room to keep them"
                    ))
                    .await;
                }
                let written = match stream {
                    Stream::Stderr => write(&mut stderr, &bytes).await,
                    Stream::Stdout | Stream::Terminal => write(&mut stdout, &bytes).await,
                };
                match written {
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(None),
                    written => written.context("cannot write the output")?,
                }
            }
            Err(error) if is_transient(&error) => {
                process = reattach(client, envd, &process).await?
            }
            Err(error) => return Err(error.into()),
        }
    }
}

async fn write(output: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    output.write_all(bytes).await?;
    output.flush().await
}

/// A note that also looks right on a raw terminal.
async fn tell(text: &str) {
    let _ = write(&mut io::stderr(), format!("ortet: {text}\r\n").as_bytes()).await;
}

/// Whether the connection to the guest failed, so that trying again may work.
pub fn is_transient(error: &Error) -> bool {
    matches!(
        error,
        Error::Unreachable { .. } | Error::Broken(_) | Error::Status { status: 502..=504, .. }
    ) || error.is_rpc("unavailable")
}

async fn reattach(client: &Client, envd: &Envd, old: &Process) -> Result<Process> {
    let id = envd.sandbox_id();
    let (mut since, mut told) = (Instant::now(), false);
    loop {
        sleep(RETRY_INTERVAL).await;
        // Asking first keeps this from waking a sandbox that resumes on traffic.
        let attached = match client.sandbox(id).await {
            Ok(sandbox) if sandbox.listed.state == SandboxState::Paused => {
                if !std::mem::replace(&mut told, true) {
                    tell(&format!(
                        "the sandbox is paused; waiting for `ortet resume {id}` or Ctrl-C"
                    ))
                    .await;
                }
                since = Instant::now();
                continue;
            }
            Ok(_) => envd.attach(old.pid(), old.offset()).await,
            Err(error) if error.status() == Some(404) => bail!("sandbox {id} is gone: {error}"),
            Err(error) => Err(error),
        };
        match attached {
            Err(error) if is_transient(&error) && since.elapsed() < TIMEOUT => {}
            attached => {
                return attached.with_context(|| format!("lost process {} in {id}", old.pid()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn death_by_a_signal_is_reported_as_a_shell_would() {
        let code = |code, status: &str| exit_code(&Exit { code, status: status.into() });
        assert_eq!(code(3, "exit status 3"), 3);
        assert_eq!(code(-1, "signal: killed"), 137);
        assert_eq!(code(-1, "signal: segmentation fault (core dumped)"), 139);
        assert_eq!(code(-1, "signal: terminated"), 143);
        assert_eq!(code(-1, "signal: signal 10"), 138);
        assert_eq!(code(-1, "signal: unheard of"), 255);
    }
}
