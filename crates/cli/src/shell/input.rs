//! Carries this process's standard input to a process in a sandbox.

use std::io::{self, ErrorKind, Read};

use anyhow::{Context, Result};
use ortet_api::client::{Envd, Error};
use tokio::sync::mpsc;

use super::session::{RETRY_INTERVAL, is_transient};

const CHUNK: usize = 256 << 10;
const CTRL_C: u8 = 3;

/// Sends keys to the process's terminal. Returns only at a Ctrl-C that cannot reach the sandbox.
pub async fn keys(envd: &Envd, pid: u32) {
    let mut chunks = read_stdin();
    while let Some(Ok(chunk)) = chunks.recv().await {
        // The user sees what did not arrive, and keys held back for later would be a surprise.
        let sent = envd.write_terminal(pid, &chunk).await;
        if chunk.contains(&CTRL_C) && sent.is_err_and(|error| is_transient(&error)) {
            return;
        }
    }
    std::future::pending().await
}

/// Sends all of standard input, each byte once, and then closes the process's.
pub async fn bytes(envd: &Envd, pid: u32) -> Result<()> {
    let (mut chunks, mut offset) = (read_stdin(), 0);
    while let Some(chunk) = chunks.recv().await {
        let chunk = chunk.context("cannot read standard input")?;
        if !deliver(async || envd.write_stdin(pid, offset, &chunk).await).await? {
            return Ok(());
        }
        offset += chunk.len() as u64;
    }
    deliver(async || envd.close_stdin(pid).await).await.map(drop)
}

/// Repeats `send` until the guest answers. False if the process takes no input.
async fn deliver(send: impl AsyncFn() -> Result<(), Error>) -> Result<bool> {
    loop {
        match send().await {
            Ok(()) => return Ok(true),
            Err(error) if error.is_rpc("not_found") || error.is_rpc("internal") => {
                return Ok(false);
            }
            // The reader of output gives up if this lasts.
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error).context("cannot send the input"),
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Reads on a thread of its own: a read cannot be cancelled, and the runtime would wait for it.
fn read_stdin() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; CHUNK];
        loop {
            let chunk = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                read => read.map(|length| buffer[..length].to_vec()),
            };
            if sender.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    receiver
}
