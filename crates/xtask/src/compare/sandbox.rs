//! The second and third ways: in a sandbox, which is either left alone or captured again and again.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ortet_api::client::{Client, Event, Exec, Process, Stream};
use ortet_api::{
    ConnectRequest, ForkRequest, NewSandbox, PauseRequest, Runtime, Sandbox, SandboxOptions,
    SnapshotRequest,
};
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout};

use super::node::Node;
use super::outcome::{DETAILS, LIST_FILES, Outcome};
use super::suite::{Suite, Workload};

/// This only ends a workload that hangs.
const PATIENCE: Duration = Duration::from_secs(1800);
const LIFETIME: Option<u32> = Some(86_400);

/// A kind of capture, with where the workload goes on after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capture {
    Snapshot,
    SnapshotThenChild,
    Fork,
    ForkThenChild,
    Pause,
}

impl Capture {
    /// Whether the workload goes on in a new VM.
    pub fn restores(self) -> bool {
        matches!(self, Self::SnapshotThenChild | Self::ForkThenChild | Self::Pause)
    }
}

/// When to capture, and how.
pub struct Schedule {
    random: fastrand::Rng,
    /// The mean time from one capture to the next.
    interval: Duration,
    wanted: usize,
    deck: Vec<Capture>,
    deck_size: usize,
    /// How many captures the node has refused, for what the workload was doing.
    pub refused: usize,
    /// The captures that fell inside the running workload.
    pub inside: Vec<Capture>,
}

impl Schedule {
    /// Spreads a few more than `wanted` captures over the time that the workload takes alone.
    pub fn new(seed: u64, takes: Duration, wanted: usize, runtime: Runtime) -> Self {
        let (random, interval) =
            (fastrand::Rng::with_seed(seed), takes.div_f64(wanted as f64 * 1.1));
        // Most are plain snapshots where an emulator must translate all code again in a new VM.
        let deck_size = if runtime == Runtime::Vm { 16 } else { 5 };
        Self {
            random,
            interval,
            wanted,
            deck: Vec::new(),
            deck_size,
            refused: 0,
            inside: Vec::new(),
        }
    }

    /// The next moment, after a capture that began at `last`.
    fn moment(&mut self, last: Instant) -> Instant {
        // Captures slow the workload down, which must not earn it ever more of them.
        let stretch = if self.inside.len() < self.wanted { 2.0 } else { 8.0 };
        let gap = self.interval.mul_f64(self.random.f64() * stretch);
        // However long a capture takes, the workload gets some time to itself.
        (last + gap).max(Instant::now() + gap / 4)
    }

    /// Each deck holds every kind.
    fn kind(&mut self) -> Capture {
        if self.deck.is_empty() {
            use Capture::{Fork, ForkThenChild, Pause, Snapshot, SnapshotThenChild};
            self.deck = vec![SnapshotThenChild, Fork, ForkThenChild, Pause];
            self.deck.resize(self.deck_size, Snapshot);
            self.random.shuffle(&mut self.deck);
        }
        self.deck.pop().unwrap_or(Capture::Snapshot)
    }
}

/// Runs a workload in a new sandbox, and also gives the time that it took.
pub async fn run(
    node: &Node,
    suite: &Suite,
    workload: &Workload,
    schedule: Option<&mut Schedule>,
) -> Result<(Outcome, Duration)> {
    let client = &node.client;
    let sandbox = create(client, "base").await.context("cannot create a sandbox")?;
    let envd = client.envd(&sandbox);
    for (name, content) in &workload.files {
        envd.write_file(&format!("/suite/{name}"), content.clone()).await?;
    }
    let process = envd.start(&exec(&suite.command(workload))).await?;
    let (mut running, began) = (Running { client, sandbox, process }, Instant::now());
    let followed = timeout(PATIENCE, running.follow(schedule)).await.context("it hangs");
    let took = began.elapsed();
    let outcome = async { running.add_files(followed??).await }.await;
    let deleted = client.kill(&running.sandbox.sandbox_id).await;
    Ok((outcome?, deleted.map(|()| took)?))
}

async fn create(client: &Client, template: &str) -> Result<Sandbox> {
    let options = SandboxOptions {
        timeout: LIFETIME,
        allow_internet_access: Some(false),
        ..SandboxOptions::default()
    };
    Ok(client.create(&NewSandbox { template_id: template.into(), options }).await?)
}

fn exec(command: &[&str]) -> Exec {
    Exec::new(command[0], &command[1..])
}

/// A workload, and the sandbox that it is in by now.
struct Running<'a> {
    client: &'a Client,
    sandbox: Sandbox,
    process: Process,
}

impl Running<'_> {
    /// Reads the workload's output to its end, and captures it meanwhile.
    async fn follow(&mut self, mut schedule: Option<&mut Schedule>) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let mut moment = schedule.as_mut().map(|schedule| schedule.moment(Instant::now()));
        loop {
            let event = tokio::select! {
                event = self.process.next() => Some(event.context("cannot read the output")?),
                () = sleep_until(moment.unwrap_or_else(Instant::now)), if moment.is_some() => None,
            };
            match (event, &mut schedule) {
                (Some(Event::Output { stream, bytes, lost }), _) => {
                    ensure!(lost == 0, "{lost} bytes of output were lost");
                    match stream {
                        Stream::Stderr => outcome.stderr.extend(bytes),
                        _ => outcome.stdout.extend(bytes),
                    }
                }
                (Some(Event::Exit(exit)), _) => {
                    return Ok(Outcome { exit_code: exit.code.to_string().into(), ..outcome });
                }
                (None, Some(schedule)) => {
                    let (kind, began) = (schedule.kind(), Instant::now());
                    let number = schedule.inside.len() + 1;
                    if let Err(error) = self.capture(kind).await {
                        if !self.was_refused().await {
                            return Err(error.context(format!("capture {number}, {kind:?}")));
                        }
                        println!("a capture was refused: {error:#}");
                        schedule.refused += 1;
                        schedule.deck.push(kind);
                        moment = Some(schedule.moment(began));
                        continue;
                    }
                    // It ran before the capture. If it runs afterwards, the capture was inside it.
                    moment = if self.is_running().await? {
                        schedule.inside.push(kind);
                        Some(schedule.moment(began))
                    } else {
                        // The next round makes up for it.
                        schedule.deck.push(kind);
                        None
                    };
                }
                (None, None) => {}
            }
        }
    }

    async fn capture(&mut self, kind: Capture) -> Result<()> {
        let (client, id) = (self.client, self.sandbox.sandbox_id.clone());
        match kind {
            Capture::Snapshot | Capture::SnapshotThenChild => {
                let snapshot = client.snapshot(&id, &SnapshotRequest::default()).await?.snapshot_id;
                if kind.restores() {
                    client.kill(&id).await?;
                    self.go_on_in(create(client, &snapshot).await?).await?;
                }
                client.delete_template(&snapshot).await?;
            }
            Capture::Fork | Capture::ForkThenChild => {
                let request = ForkRequest { timeout: LIFETIME, ..ForkRequest::default() };
                let result = client.fork(&id, &request).await?.pop().context("it has no child")?;
                let child = result.sandbox.with_context(|| format!("{:?}", result.error))?;
                if kind.restores() {
                    client.kill(&id).await?;
                    self.go_on_in(child).await?;
                } else {
                    client.kill(&child.sandbox_id).await?;
                }
            }
            Capture::Pause => {
                client.pause(&id, &PauseRequest::default()).await?;
                let request = ConnectRequest { timeout: LIFETIME, ..ConnectRequest::default() };
                self.go_on_in(client.connect(&id, &request).await?).await?;
            }
        }
        Ok(())
    }

    /// Whether a capture has just been refused for what the guest does. A VM's never is.
    async fn was_refused(&self) -> bool {
        let events = self.client.events(&self.sandbox.sandbox_id).await.unwrap_or_default();
        events.last().is_some_and(|it| it.kind == "capture_refused" && it.blame == "guest")
    }

    async fn go_on_in(&mut self, sandbox: Sandbox) -> Result<()> {
        self.sandbox = sandbox;
        let envd = self.client.envd(&self.sandbox);
        self.process = envd.attach(self.process.pid(), self.process.offset()).await?;
        Ok(())
    }

    async fn is_running(&self) -> Result<bool> {
        let reply =
            self.client.envd(&self.sandbox).rpc("process.Process", "List", &json!({})).await?;
        let mut processes = reply["processes"].as_array().into_iter().flatten();
        Ok(processes.any(|process| process["pid"] == self.process.pid()))
    }

    async fn add_files(&self, outcome: Outcome) -> Result<Outcome> {
        let envd = self.client.envd(&self.sandbox);
        let listed = envd.run(&exec(&LIST_FILES)).await?;
        let complaint = String::from_utf8_lossy(&listed.stderr);
        ensure!(listed.exit.code == 0, "cannot list the files: {complaint}");
        Ok(Outcome {
            files: listed.stdout,
            details: envd.read_file(DETAILS).await?.into(),
            ..outcome
        })
    }
}
