//! `ortet-bench`, which `ortet bench` runs. It times nodes of its own through the public API, and in the same run two baselines
//! that use the same VMM and guest without ortet. Under the [`process`] runtime, the baselines are
//! the host and `runc`. `docs/performance.md` gives the method.

mod aside;
mod beside;
mod blocks;
mod captures;
mod compose;
mod datasets;
mod density;
mod diffs;
mod engine;
mod episodes;
mod forks;
mod interpreter;
mod node;
mod overcommit;
mod plain;
mod process;
mod report;
mod setup;
mod stages;
mod starts;
mod storing;
mod tree;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};

use self::node::{Node, Site};
use self::plain::Baselines;
use self::report::Report;
use self::setup::{Config, Ortet};

/// Measure a runtime on this host, beside baselines without ortet (as root; about an hour)
///
/// It exits with 1 if a target is missed, unless the run is a quick one.
#[derive(Clone, Debug, Parser)]
#[command(name = "ortet-bench", version)]
struct Options {
    /// The TOML config of the nodes that it starts [default: /etc/ortet/config.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "ORTET_CONFIG")]
    config: Option<PathBuf>,
    /// The `ortet` to measure [default: the one that ran `ortet bench`, or else the one beside this]
    #[arg(long, value_name = "FILE", env = "ORTET_BENCH_BINARY")]
    ortet: Option<PathBuf>,
    /// Take few and small samples: this shows that all works, and its figures mean little
    #[arg(long)]
    quick: bool,
    /// The runtime to measure: `vm` beside its VMM alone, or `process` beside the host and runc
    #[arg(long, default_value = "vm")]
    runtime: Runtime,
    /// Measure only these
    #[arg(long, value_delimiter = ',', value_name = "GROUP")]
    only: Vec<Group>,
    /// In place of the groups, time commands, starts, forks and snapshots beside this other `ortet`
    #[arg(long, value_name = "FILE", conflicts_with = "only")]
    beside: Option<PathBuf>,
    /// In place of the groups, time creates from this Compose project beside creates from `base`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["only", "beside", "runtime"])]
    compose: Option<PathBuf>,
    /// In place of the groups, time creates with a dataset beside those without, and count its fetches
    #[arg(long, conflicts_with_all = ["only", "beside", "compose"])]
    datasets: bool,
    /// In place of the groups, time the code interpreter's first cell beside its later ones
    #[arg(long, conflicts_with_all = ["only", "beside", "compose", "datasets"])]
    interpreter: bool,
    #[command(flatten)]
    throng: aside::Throng,
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Run this image, named as for `ortet pull`, in place of `base`
    #[arg(long)]
    image: Option<String>,
    /// Where its nodes keep their data meanwhile, which takes up to 25 GiB
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    scratch: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Runtime {
    Vm,
    Process,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Group {
    Work,
    Command,
    History,
    Starts,
    Bursts,
    Forks,
    Snapshots,
    Storing,
    Tree,
    Diffs,
    Crowd,
    Memory,
    Reclaim,
    Overcommit,
    Blocks,
    Episodes,
    Engine,
    Wakes,
    Aside,
}

impl Group {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Options {
    /// The groups to measure, in their order.
    fn groups(&self) -> Result<Vec<Group>> {
        use Group::*;
        let mut groups = match self.runtime {
            Runtime::Vm => vec![
                Starts, Bursts, Forks, Snapshots, Storing, Tree, Diffs, Crowd, Memory, Reclaim,
                Overcommit, Blocks, Engine, Episodes,
            ],
            Runtime::Process => {
                vec![Work, Command, History, Starts, Bursts, Forks, Diffs, Memory, Episodes]
            }
        };
        groups.extend([Wakes, Aside]);
        if let Some(other) = self.only.iter().find(|group| !groups.contains(group)) {
            let known = Vec::from_iter(groups.iter().map(|group| group.name())).join(", ");
            bail!("this runtime has no group `{}`; it has {known}", other.name());
        }
        // The episodes need the Python and the git of `base`.
        let is_usual = |group| self.only.is_empty() && (self.image.is_none() || group != Episodes);
        groups.retain(|&group| is_usual(group) || self.only.contains(&group));
        Ok(groups)
    }
}

/// What every group of the `vm` runtime works with.
struct Bench {
    quick: bool,
    /// A node with no pool of sandboxes.
    node: Node,
    baselines: Baselines,
    // After the node, which must stop before its folder goes.
    site: Site,
    report: Report,
}

impl Bench {
    fn scaled<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(&Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the benchmark, and prints the results.
async fn run(options: &Options) -> Result<()> {
    let config = Config::load(options.config.as_deref())?;
    let ortet = options.ortet.as_deref().map_or_else(Ortet::beside_this_program, Ortet::at)?;
    setup::prepare_process()?;
    let groups = options.groups()?;
    let on_vms = options.runtime == Runtime::Vm;
    ensure!(on_vms || options.beside.is_none(), "--beside measures only the `vm` runtime");
    // Before ten minutes of work, and not after.
    let json = options
        .json
        .as_ref()
        .map(|path| File::create(path).with_context(|| format!("cannot write {}", path.display())));
    let json = json.transpose()?;
    if let Some(other) = &options.beside {
        let report = beside::measure([ortet, Ortet::at(other)?], options, &config).await?;
        return publish(&report, json, Ok(()));
    }
    if let Some(file) = &options.compose {
        return publish(&compose::measure(ortet, file, options, &config).await?, json, Ok(()));
    }
    if options.datasets {
        let (report, outcome) = datasets::measure(ortet, options, &config).await?;
        return publish(&report, json, outcome);
    }
    if options.interpreter {
        return publish(&interpreter::measure(ortet, options, &config).await?, json, Ok(()));
    }
    if !on_vms {
        let mut bench = process::Bench::prepare(ortet, options, &config).await?;
        let outcome = bench.measure(&groups).await;
        return publish(&bench.report, json, outcome);
    }
    eprintln!("Making the template");
    let site = Site::prepare(ortet, options, &config).await?;
    let node = site.start("main", 0).await?;
    let baselines = Baselines::prepare(&site, &node, &config).await?;
    let report = Report::new(&node.client.nodes().await?[0], &site, &config, options.quick)?;
    let mut bench = Bench { quick: options.quick, site, node, baselines, report };
    bench.node.stages().await?;
    let mut outcome = Ok(());
    for group in groups {
        eprintln!("Measuring: {group:?}");
        let measured = match group {
            Group::Starts => bench.starts().await,
            Group::Bursts => bench.bursts().await,
            Group::Forks => bench.forks().await,
            Group::Snapshots => bench.snapshots().await,
            Group::Storing => bench.storing().await,
            Group::Tree => bench.tree().await,
            Group::Diffs => diffs::measure(&bench.node, &mut bench.report, bench.quick).await,
            Group::Crowd => bench.crowd().await,
            Group::Memory => bench.memory().await,
            Group::Reclaim => bench.reclaim().await,
            Group::Overcommit => bench.overcommit().await,
            Group::Blocks => bench.blocks().await,
            Group::Wakes => aside::wakes(&bench.site, &mut bench.report, bench.quick).await,
            Group::Aside => aside::throng(&bench.site, &mut bench.report, options).await,
            Group::Episodes => bench.episodes(&config).await,
            Group::Engine => {
                engine::measure(&bench.site.path("engine"), &mut bench.report, bench.quick)
            }
            Group::Work | Group::Command | Group::History => {
                unreachable!("not among a VM's groups")
            }
        };
        outcome = measured.with_context(|| format!("cannot measure {group:?}"));
        // What has been measured is still worth having.
        if outcome.is_err() {
            break;
        }
        bench.report.stages(&group.name(), bench.node.stages().await?);
    }
    publish(&bench.report, json, outcome)
}

/// Prints what has been measured. Then it fails if the measuring did, or if a target was missed.
fn publish(report: &Report, json: Option<File>, measuring: Result<()>) -> Result<()> {
    print!("{report}");
    json.map_or(Ok(()), |file| serde_json::to_writer_pretty(file, report))?;
    measuring.and_then(|()| report.check_targets())
}

/// Runs `work`, and gives its result with the milliseconds that it took.
async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(T, f64)> {
    let began = Instant::now();
    let outcome = work.await?;
    Ok((outcome, began.elapsed().as_secs_f64() * 1000.0))
}
