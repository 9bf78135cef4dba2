//! The samples, the targets that they are held to, and their text and JSON.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};
use ortet_api::NodeInfo;
use serde::Serialize;

use crate::node::Site;
use crate::setup::Config;
use crate::stages::Mean;

#[derive(Serialize)]
pub struct Report {
    setting: BTreeMap<&'static str, String>,
    measures: Vec<Measure>,
    /// Mean milliseconds, by the benchmark's part and the operation, and then by stage.
    stages: BTreeMap<String, BTreeMap<String, f64>>,
    targets: Vec<Target>,
    #[serde(skip)]
    quick: bool,
}

#[derive(Serialize)]
struct Measure {
    name: String,
    unit: &'static str,
    samples: usize,
    p50: f64,
    p99: f64,
    #[serde(skip)]
    sorted: Vec<f64>,
}

#[derive(Serialize)]
struct Target {
    name: String,
    value: f64,
    bound: Bound,
    met: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

impl Report {
    pub fn new(node: &NodeInfo, site: &Site, config: &Config, quick: bool) -> Result<Self> {
        let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let (host, (vcpus, memory_mb)) = (&node.capacity, site.guest_size);
        let cpu = model.map_or("unknown", |(_, name)| name);
        let build = if cfg!(debug_assertions) { "unoptimized" } else { "release" };
        let setting = [
            (
                "ortet",
                format!("{} ({build}{})", node.version, if quick { ", quick run" } else { "" }),
            ),
            ("vmm", format!("{} ({})", node.vmm, node.accelerator)),
            ("disks", ortet_blockd::probe_frontend(config.storage.frontend).0.to_string()),
            ("host", format!("{} x {cpu}, {} MiB", host.cpu_count, host.memory_mb)),
            ("guest", format!("{vcpus} vCPUs, {memory_mb} MiB")),
        ];
        let (measures, stages, targets) = Default::default();
        Ok(Self { setting: setting.into(), measures, stages, targets, quick })
    }

    /// Names the node that this one is measured beside.
    pub fn beside(&mut self, node: &NodeInfo) {
        let NodeInfo { version, vmm, accelerator, .. } = node;
        self.setting.insert("other", format!("ortet {version} on {vmm} ({accelerator})"));
    }

    /// Names what containers are measured with, in place of the VMM.
    pub fn containers(&mut self, criu: String, runc: String) {
        self.setting.remove("vmm");
        self.setting.extend([("criu", criu), ("runc", runc)]);
    }

    pub fn add(&mut self, name: &str, unit: &'static str, sample: f64) {
        let known = self.measures.iter().position(|measure| measure.name == name);
        let index = known.unwrap_or_else(|| {
            let (samples, p50, p99, sorted) = Default::default();
            self.measures.push(Measure { name: name.into(), unit, samples, p50, p99, sorted });
            self.measures.len() - 1
        });
        let measure = &mut self.measures[index];
        measure.sorted.push(rounded(sample));
        measure.sorted.sort_by(f64::total_cmp);
        measure.samples = measure.sorted.len();
        let rank = |percent: usize| measure.sorted[(measure.samples * percent).div_ceil(100) - 1];
        (measure.p50, measure.p99) = (rank(50), rank(99));
    }

    /// Adds the time that `work` takes, and gives its result.
    pub async fn time<T>(
        &mut self,
        name: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (outcome, milliseconds) = crate::timed(work).await?;
        self.add(name, "ms", milliseconds);
        Ok(outcome)
    }

    pub fn p50(&self, name: &str) -> f64 {
        self.measures.iter().find(|measure| measure.name == name).map_or(f64::NAN, |it| it.p50)
    }

    /// Holds the ratio of two medians to a bound.
    pub fn compare(&mut self, ours: &str, theirs: &str, bound: Bound) {
        self.hold(&format!("{ours} / {theirs}"), self.p50(ours) / self.p50(theirs), bound);
    }

    /// For a target that either of two ratios can meet: holds the one that does better to its bound.
    pub fn compare_either(&mut self, ours: &str, theirs: [(&str, f64); 2]) {
        let [first, second] = theirs.map(|(name, most)| self.p50(name) * most);
        let (name, most) = theirs[usize::from(second > first)];
        self.compare(ours, name, Bound::AtMost(most));
    }

    pub fn hold(&mut self, name: &str, value: f64, bound: Bound) {
        let met = match bound {
            Bound::AtMost(most) => value <= most,
            Bound::AtLeast(least) => value >= least,
        };
        self.targets.push(Target { name: name.into(), value: rounded(value), bound, met });
    }

    /// A quick run has too few samples to be held to the targets.
    pub fn check_targets(&self) -> Result<()> {
        let missed = self.targets.iter().filter(|target| !target.met).count();
        ensure!(
            self.quick || missed == 0,
            "{missed} of {} targets were missed",
            self.targets.len()
        );
        Ok(())
    }

    pub fn stages(&mut self, part: &str, means: Vec<Mean>) {
        for Mean { operation, stage, milliseconds } in means {
            let stages = self.stages.entry(format!("{part}: {operation}")).or_default();
            stages.insert(stage, rounded(milliseconds));
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.setting.iter().try_for_each(|(name, value)| writeln!(f, "{name:6} {value}"))?;
        writeln!(f, "\n{:56} {:>10} {:>10} {:6} SAMPLES", "MEASURE", "P50", "P99", "")?;
        for Measure { name, unit, samples, p50, p99, .. } in &self.measures {
            writeln!(f, "{name:56} {p50:10.2} {p99:10.2} {unit:6} {samples}")?;
        }
        writeln!(f, "\nSTAGES, AS MEAN MILLISECONDS")?;
        for (operation, stages) in &self.stages {
            let stages: Vec<_> =
                stages.iter().map(|(name, ms)| format!("{name} {ms:.1}")).collect();
            writeln!(f, "{operation:26} {}", stages.join(", "))?;
        }
        writeln!(f, "\nTARGETS")?;
        self.targets.iter().try_for_each(|Target { name, value, bound, met }| {
            let bound = match bound {
                Bound::AtMost(most) => format!("at most {most}"),
                Bound::AtLeast(least) => format!("at least {least}"),
            };
            writeln!(f, "{:6} {value:6.2} {bound:13} {name}", if *met { "met" } else { "MISSED" })
        })
    }
}
