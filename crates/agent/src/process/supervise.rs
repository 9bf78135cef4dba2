//! The task that follows one process from its start to its end.

use std::future::pending;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Signal;
use tokio::time::{Instant, sleep_until};

use super::handle::{Channel, Outputs};
use super::log::{MAX_CHUNK_BYTES, Stream};
use super::{Process, Processes};
use crate::system::Step;

/// The pause after a short read. Without it, a loop that prints lines costs a packet for each one,
/// which is far more than the printing. Output that follows a silence is not delayed.
const BATCH_DELAY: Duration = Duration::from_millis(2);
const SHORT_READ: usize = 1024;

/// The most that a pipe can hold, and so the most that an exited process can have left in one.
const MAX_LEFT_OVER: usize = 1 << 20;

pub(super) async fn supervise(
    all: Rc<Processes>,
    process: Rc<Process>,
    mut outputs: Outputs,
    deadline: Option<Duration>,
    output_grace: Option<Duration>,
    step: Option<Step>,
) {
    let expiry = async {
        match deadline {
            Some(deadline) => all.clock.sleep_until(deadline).await,
            None => pending().await,
        }
    };
    tokio::pin!(expiry);
    let mut record = |stream, bytes: &[u8]| all.record(&process, stream, bytes);
    let (mut gather_until, mut grace_end) = (None, None);
    while process.status().is_none()
        || !(process.cut_short.get() || step.is_some() || outputs.iter().all(Option::is_none))
    {
        let held = process.log.borrow().must_wait(all.window());
        process.held.set(held);
        let pause = gather_until.take().filter(|_| process.status().is_none());
        if grace_end.is_none() && process.status().is_some() {
            grace_end = output_grace.map(|grace| all.clock.now().saturating_add(grace));
        }
        tokio::select! {
            biased;
            () = process.wake_supervisor.notified() => {}
            () = all.clock.sleep_until(grace_end.unwrap_or_default()), if grace_end.is_some() => {
                process.cut_short.set(true);
            }
            () = &mut expiry, if !process.timed_out.get() => {
                process.timed_out.set(true);
                process.signal(Signal::KILL);
            }
            () = async { sleep_until(pause.unwrap_or_else(Instant::now)).await }, if pause.is_some() => {}
            length = read_either(&mut outputs, &mut record), if pause.is_none() && !held => {
                gather_until = (1..SHORT_READ).contains(&length).then(|| Instant::now() + BATCH_DELAY);
            }
        }
    }
    if let Some(step) = step {
        all.isolation.end_step(step).await.unwrap_or_else(|error| error.report());
    }
    for (stream, channel) in outputs.iter().flatten() {
        let mut left = MAX_LEFT_OVER;
        while let (1.., Ok(length @ 1..)) = (left, read(channel, |bytes| record(*stream, bytes))) {
            left = left.saturating_sub(length);
        }
    }
    process.end();
    all.retire(&process);
    // Descendants that outlive the process must not die of a broken pipe. A terminal does hang up.
    while !process.terminal && outputs.iter().any(Option::is_some) {
        read_either(&mut outputs, &mut |_, _| {}).await;
    }
}

/// Reads once from whichever output has something, and drops an output at its end. Cancel safe.
async fn read_either(outputs: &mut Outputs, consume: &mut impl FnMut(Stream, &[u8])) -> usize {
    loop {
        let (index, ready) = tokio::select! {
            biased;
            Some(ready) = readable(&outputs[0]) => (0, ready),
            Some(ready) = readable(&outputs[1]) => (1, ready),
            else => pending().await,
        };
        let result = match ready {
            (stream, channel, Ok(mut guard)) => match read(channel, |bytes| consume(stream, bytes))
            {
                // A terminal that has hung up counts as readable for ever.
                Err(Errno::AGAIN) if !guard.ready().is_read_closed() => {
                    guard.clear_ready();
                    continue;
                }
                result => result.unwrap_or(0),
            },
            _ => 0,
        };
        if result == 0 {
            outputs[index] = None;
        } else if index == 0 {
            // A stream that always has something must not starve the other.
            outputs.swap(0, 1);
        }
        tokio::task::coop::consume_budget().await;
        return result;
    }
}

type Ready<'a> = (
    Stream,
    &'a Channel,
    std::io::Result<tokio::io::unix::AsyncFdReadyGuard<'a, std::os::fd::OwnedFd>>,
);

async fn readable(output: &Option<(Stream, Channel)>) -> Option<Ready<'_>> {
    let (stream, channel) = output.as_ref()?;
    Some((*stream, channel, channel.readable().await))
}

fn read(channel: &Channel, consume: impl FnOnce(&[u8])) -> rustix::io::Result<usize> {
    let mut buffer = [MaybeUninit::uninit(); MAX_CHUNK_BYTES];
    let (bytes, _) = rustix::io::read(channel.get_ref(), &mut buffer)?;
    if !bytes.is_empty() {
        consume(bytes);
    }
    Ok(bytes.len())
}

#[cfg(test)]
mod tests {
    use rustix::pipe::{PipeFlags, pipe_with};
    use tokio::io::Interest;

    use super::*;

    #[tokio::test]
    async fn a_trickle_on_one_stream_does_not_starve_the_other() {
        let pipe = |stream| {
            let (reader, writer) = pipe_with(PipeFlags::NONBLOCK).unwrap();
            let channel = crate::system::register(reader, Interest::READABLE).unwrap();
            (Some((stream, Rc::new(channel))), writer)
        };
        let ((stdout, out), (stderr, err)) = (pipe(Stream::Stdout), pipe(Stream::Stderr));
        let (mut outputs, mut heard) = ([stdout, stderr], Vec::new());
        rustix::io::write(&err, b"x").unwrap();
        for _ in 0..2 {
            rustix::io::write(&out, b"x").unwrap();
            read_either(&mut outputs, &mut |stream, _| heard.push(stream)).await;
        }
        assert!(heard.contains(&Stream::Stderr), "{heard:?}");
    }
}
