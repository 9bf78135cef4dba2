//! Whole episodes of a coding task, beside the same commands and waits as plain processes.
//!
//! ```text
//! prepared repository ─ fork 8 ─► (wait for a model ─ command) × 8 ─ snapshot ─ fresh fork ─ test
//! ```

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::try_join_all;
use ortet_api::client::Exec;
use ortet_api::{ForkRequest, FreshFork, Sandbox};

use crate::Bench;
use crate::density::meminfo;
use crate::node::{Node, TEMPLATE};
use crate::process::{Host, Root, at_once};
use crate::report::Report;
use crate::setup::Config;
use crate::starts::POOL_SIZE;

pub(crate) const OURS: &str = "episodes a minute (ortet)";
pub(crate) const THEIRS: &str = "episodes a minute (host)";

const SCRIPT: &str = include_str!("episode.sh");
const REPOSITORY: &str = "/var/tmp/repository";
const TURNS: [&str; 8] = ["look", "test", "search", "read", "edit", "test", "review", "commit"];
/// Rollouts take these in turn, so that their commands do not all come at once.
const MODEL_MILLISECONDS: [u64; 5] = [500, 1250, 750, 1500, 1000];
/// The rollout with this number finds the right divisor. The others try their own number.
const RIGHT_DIVISOR: u32 = 3;
const MEMORY_INTERVAL: Duration = Duration::from_millis(50);

/// How much is run.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    groups_at_once: usize,
    rollouts: u32,
    rounds: u32,
    waits: bool,
}

impl Load {
    /// One group for each CPU.
    pub(crate) fn new(rounds: u32, quick: bool) -> Result<Self> {
        Ok(match quick {
            true => Self { groups_at_once: 1, rollouts: RIGHT_DIVISOR, rounds: 1, waits: false },
            false => {
                let groups_at_once = thread::available_parallelism()?.get();
                Self { groups_at_once, rollouts: 8, rounds, waits: true }
            }
        })
    }

    fn episodes(self) -> f64 {
        self.groups_at_once as f64 * f64::from(self.rollouts)
    }

    fn turns(self, rollout: u32) -> impl Iterator<Item = (Duration, &'static str)> {
        let waits = MODEL_MILLISECONDS.into_iter().cycle().skip(rollout as usize);
        waits.map(move |wait| Duration::from_millis(if self.waits { wait } else { 0 })).zip(TURNS)
    }
}

/// What each command of an episode printed, and lastly its grade.
type Transcript = Vec<String>;

fn argv<'a>(step: &'a str, repository: &'a str, argument: &'a str) -> [&'a str; 8] {
    ["/bin/bash", "-l", "-c", SCRIPT, "episode", step, repository, argument]
}

struct InSandboxes<'a> {
    node: &'a Node,
    load: Load,
}

impl InSandboxes<'_> {
    async fn step(&self, sandbox: &Sandbox, step: &str, argument: &str) -> Result<String> {
        let [program, arguments @ ..] = argv(step, REPOSITORY, argument);
        self.node.run(sandbox, None, &Exec::new(program, &arguments)).await
    }

    async fn group(&self, prepared: &Sandbox, start: &str) -> Result<Vec<Transcript>> {
        let request = ForkRequest { count: Some(self.load.rollouts), ..ForkRequest::default() };
        let rollouts = self.node.fork(prepared, request).await?;
        try_join_all((1..).zip(&rollouts).map(|(number, it)| self.episode(number, it, start))).await
    }

    async fn episode(&self, number: u32, rollout: &Sandbox, start: &str) -> Result<Transcript> {
        let mut transcript = Vec::new();
        for (wait, step) in self.load.turns(number) {
            tokio::time::sleep(wait).await;
            transcript.push(self.step(rollout, step, &number.to_string()).await?);
        }
        self.node.snapshot(rollout).await?;
        let fresh =
            FreshFork { paths: vec![format!("{REPOSITORY}/lib")], start: Some(start.into()) };
        let request = ForkRequest { fresh: Some(fresh), ..ForkRequest::default() };
        let grader = self.node.fork(rollout, request).await?.pop().context("no grader")?;
        transcript.push(self.step(&grader, "test", "").await?);
        tokio::try_join!(self.node.kill(rollout), self.node.kill(&grader))?;
        Ok(transcript)
    }
}

/// A rollout on the host is a copy of the repository. It has no snapshot, and is graded in place.
fn group_on_host(host: &Host, load: Load, group: usize) -> Result<Vec<Transcript>> {
    at_once(1..=load.rollouts, |number| {
        let copy = format!("{REPOSITORY}-{group}-{number}");
        let step = |step, argument: &str| host.run(&argv(step, &copy, argument)).map(|ran| ran.0);
        step("copy", REPOSITORY)?;
        let mut transcript = Vec::new();
        for (wait, name) in load.turns(number) {
            thread::sleep(wait);
            transcript.push(step(name, &number.to_string())?);
        }
        transcript.push(step("test", "")?);
        step("remove", "").map(|_| transcript)
    })
}

/// `MemAvailable` leaves out the free pages that each CPU keeps at hand, which can be hundreds of MiB.
fn available_mib() -> Result<f64> {
    let zones = std::fs::read_to_string("/proc/zoneinfo")?;
    let counts = zones.lines().filter_map(|line| line.trim().strip_prefix("count:"));
    let pages: f64 = counts.map(|count| count.trim().parse::<f64>()).sum::<Result<_, _>>()?;
    Ok(meminfo("MemAvailable:")? + pages / 256.0)
}

/// The seconds that all of the host's CPUs have worked.
fn busy_seconds() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(7).map(str::parse::<f64>);
    let [user, nice, system, _idle, _waiting, irq, softirq] =
        ticks.collect::<Result<Vec<_>, _>>()?[..]
    else {
        return Err(anyhow!("/proc/stat is too short"));
    };
    Ok((user + nice + system + irq + softirq) / 100.0)
}

/// Runs one round, and reports its rate, its CPU time and its peak memory.
async fn round<T>(
    report: &mut Report,
    side: &str,
    load: Load,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (running, ended) = mpsc::channel::<()>();
    let (before, busy_before, began) = (available_mib()?, busy_seconds()?, Instant::now());
    let lowest = thread::spawn(move || {
        let mut lowest = before;
        while ended.recv_timeout(MEMORY_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            lowest = lowest.min(available_mib()?);
        }
        anyhow::Ok(lowest)
    });
    let outcome = work.await?;
    let (seconds, busy) = (began.elapsed().as_secs_f64(), busy_seconds()? - busy_before);
    drop(running);
    let lowest = lowest.join().map_err(|_| anyhow!("it panicked"))??;
    report.add(&format!("episodes a minute ({side})"), "", load.episodes() * 60.0 / seconds);
    report.add(&format!("CPU time of an episode ({side})"), "ms", busy * 1000.0 / load.episodes());
    report.add(
        &format!("peak memory of {} episodes ({side})", load.episodes()),
        "MiB",
        before - lowest,
    );
    Ok(outcome)
}

/// The two sides take turns. Every command must print in a sandbox what it printed on the host.
pub(crate) async fn measure(
    node: &Node,
    root: &Root,
    report: &mut Report,
    load: Load,
) -> Result<()> {
    let (host, sandboxes) = (Host::new(root)?, InSandboxes { node, load });
    let prepared = node.started(TEMPLATE).await?;
    sandboxes.step(&prepared, "prepare", "").await?;
    let (start, _) = node.snapshot(&prepared).await?;
    host.run(&argv("prepare", REPOSITORY, ""))?;
    for _ in 0..load.rounds {
        let groups = || 0..load.groups_at_once;
        let on_host = async { at_once(groups(), |group| group_on_host(&host, load, group)) };
        let theirs = round(report, "host", load, on_host).await?.concat();
        let in_sandboxes = try_join_all(groups().map(|_| sandboxes.group(&prepared, &start)));
        let ours = round(report, "ortet", load, in_sandboxes).await?.concat();
        for (ours, theirs) in ours.iter().flatten().zip(theirs.iter().flatten()) {
            ensure!(ours == theirs, "a sandbox printed {ours:?}, and the host {theirs:?}");
        }
        let passed =
            ours.iter().filter(|it| it.last().is_some_and(|grade| grade == "pass\n")).count();
        ensure!(
            passed == load.groups_at_once,
            "{passed} episodes passed, and not one of each group"
        );
    }
    host.run(&argv("remove", REPOSITORY, ""))?;
    node.clear().await
}

impl Bench {
    /// VMs have no target here, since an emulator's speed says nothing about ortet.
    pub(crate) async fn episodes(&mut self, config: &Config) -> Result<()> {
        let node = self.site.start("episodes", POOL_SIZE).await?;
        let root = Root::unpack(&self.site, &node, config).await?;
        measure(&node, &root, &mut self.report, Load::new(1, self.quick)?).await?;
        self.report.stages("episodes", node.stages().await?);
        Ok(())
    }
}
