//! The nested test host: an emulated machine with KVM and ublk, for hosts that have neither.
//!
//! It has no network and no distribution. Its disk holds BusyBox, the VMMs and the test binaries,
//! each at the path that it has outside. Its guests are emulated twice over, so it shows how they
//! behave and nothing about how fast they are.

mod disk;
mod machine;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

pub use self::disk::CACHE;
use self::disk::{Disk, find_program};
use self::machine::Machine;
use crate::artifacts::Artifacts;

/// The tests of `tests/e2e` that run in every setup.
const END_TO_END: [&str; 5] =
    ["core::", "jail::", "chain::", "family::cousins", "ram_snapshots::a_templates"];

/// The title of the step that uses the process runtime, and its tests, which need no compiler.
const CONTAINERS: &str = "containers";
const IN_CONTAINERS: [&str; 4] =
    ["core::", "containment::a_booted", "containment::limits::", "a_shell_keeps_its_sandbox"];

/// The one that has the machine's power cut.
const POWER_CUT: &str = "power::";

#[derive(Args)]
pub struct Options {
    /// Use only these setups
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "qemu-ublk,firecracker-ublk,firecracker-fuse"
    )]
    only: Vec<Setup>,
    /// Put this file in the machine too
    #[arg(long, value_name = "FILE")]
    with: Vec<PathBuf>,
    /// The apt package of the machine's own kernel, if not the guests'
    #[arg(long, value_name = "PACKAGE")]
    host_kernel: Option<String>,
    /// Give up on a step after this long
    #[arg(long, default_value_t = 30)]
    minutes: u32,
    /// Run this many steps at once [default: one for each core]
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    /// A program to run in each setup, in place of the project's tests, and its arguments
    #[arg(last = true)]
    command: Vec<String>,
}

impl Options {
    /// Runs one command on Firecracker, in a machine that also has the files `with`.
    pub fn on_firecracker(with: Vec<PathBuf>, command: Vec<String>) -> Self {
        let only = vec![Setup::FirecrackerUblk];
        Self { only, with, host_kernel: None, minutes: 30, jobs: None, command }
    }
}

/// A VMM on KVM, and a front end for disks.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Setup {
    QemuUblk,
    QemuFuse,
    FirecrackerUblk,
    FirecrackerFuse,
}

impl Setup {
    fn vmm(self) -> &'static str {
        match self {
            Self::QemuUblk | Self::QemuFuse => "qemu",
            Self::FirecrackerUblk | Self::FirecrackerFuse => "firecracker",
        }
    }

    fn frontend(self) -> &'static str {
        match self {
            Self::QemuUblk | Self::FirecrackerUblk => "ublk",
            Self::QemuFuse | Self::FirecrackerFuse => "fuse",
        }
    }
}

/// One run of a program in the machine.
struct Step {
    title: &'static str,
    setup: Setup,
    program: PathBuf,
    args: Vec<String>,
}

impl Step {
    fn name(&self) -> String {
        format!("{} ({}, {})", self.title, self.setup.vmm(), self.setup.frontend())
    }

    fn script(&self) -> String {
        let (vmm, frontend) = (self.setup.vmm(), self.setup.frontend());
        let vmm_program = if vmm == "qemu" { disk::QEMU } else { vmm };
        let program = self.program.display().to_string();
        let quote = |word: &String| format!(" '{}'", word.replace('\'', r"'\''"));
        let command = String::from_iter([&program].into_iter().chain(&self.args).map(quote));
        let runtime = if self.title == CONTAINERS { "process" } else { "vm" };
        format!(
            "{vmm_program} --version | sed -n 1p\n\
             ORTET_TEST_RUNTIME={runtime} ORTET_TEST_VMM={vmm} ORTET_TEST_FRONTEND={frontend}{command}\n"
        )
    }
}

pub fn run(options: &Options) -> Result<()> {
    let named = std::env::var_os("ORTET_FIRECRACKER").filter(|path| !path.is_empty());
    let firecracker = named.map(PathBuf::from).or_else(|| find_program("firecracker").ok());
    let mut setups = options.only.clone();
    if firecracker.is_none() && setups.iter().any(|setup| setup.vmm() == "firecracker") {
        println!("SKIPPED: Firecracker, since it is not on PATH and ORTET_FIRECRACKER is not set");
        setups.retain(|setup| setup.vmm() != "firecracker");
    }
    ensure!(!setups.is_empty(), "nothing is left to run");

    let target = std::env::current_exe()?.parent().context("xtask has no folder")?.to_owned();
    let scratch = tempfile::tempdir_in(&target)?;
    let disk = Disk::new(scratch.path().join("root"))?;
    let criu = cached_criu();
    let steps = match options.command.split_first() {
        Some((program, args)) => {
            let program = find_program(program)?;
            let step = |&setup| Step {
                title: "command",
                setup,
                program: program.clone(),
                args: args.into(),
            };
            setups.iter().map(step).collect()
        }
        None => {
            let artifacts = Artifacts::build()?;
            disk.add_program(artifacts.program("ortet")?)?;
            disk.add_program(artifacts.program("ortet-bench")?)?;
            project_tests(&artifacts, &setups, criu.is_some())?
        }
    };
    for program in steps.iter().map(|step| &step.program).chain(&options.with) {
        disk.add_program(&std::path::absolute(program)?)?;
    }
    if let Some(firecracker) = firecracker {
        disk.install(&firecracker, "firecracker")?;
    }
    disk.write("run.sh", include_str!("run.sh"))?;
    for (number, step) in steps.iter().enumerate() {
        disk.write(&format!("step{number}"), &step.script())?;
    }
    disk.add_to_cache(&kernel(None, scratch.path(), &target)?.kernel)?;
    criu.iter().try_for_each(|program| disk.add_to_cache(program))?;
    let boot = kernel(options.host_kernel.as_ref(), scratch.path(), &target)?;
    let timeout = Duration::from_secs(u64::from(options.minutes) * 60);
    let jobs = options.jobs.map_or_else(std::thread::available_parallelism, Ok)?;
    let cached = ortet_boot::qemu::cached(&crate::test_cache().join("kernel"));
    let fetch = || ortet_boot::qemu::fetch(&target.join("nested-kernel"));
    let emulator = cached.map_or_else(fetch, Ok)?;
    run_steps(&Machine::new(emulator, boot, disk.into_image()?, timeout)?, &steps, jobs)
}

/// Gives each step a boot of its own.
fn run_steps(machine: &Machine, steps: &[Step], jobs: NonZeroUsize) -> Result<()> {
    let (next, passed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for (number, step) in numbers.map_while(|number| Some((number, steps.get(number)?))) {
            println!("[{number}] starting {}", step.name());
            let started = Instant::now();
            let cut = step.args.iter().any(|filter| filter == POWER_CUT);
            let run = if cut { Machine::run_across_power_cut } else { Machine::run };
            let outcome = match run(machine, number) {
                Ok(true) => {
                    passed.fetch_add(1, Relaxed);
                    "passed".into()
                }
                Ok(false) => "FAILED".into(),
                Err(error) => format!("FAILED ({error:#})"),
            };
            println!("[{number}] {outcome} in {} s: {}", started.elapsed().as_secs(), step.name());
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..jobs.get() {
            scope.spawn(work);
        }
    });
    let (passed, all) = (passed.into_inner(), steps.len());
    ensure!(passed == all, "only {passed} of {all} steps passed in the nested host");
    Ok(())
}

fn project_tests(artifacts: &Artifacts, setups: &[Setup], has_criu: bool) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    let mut add = |title, setup: Option<&Setup>, binary, filters: &[&str]| {
        let program = artifacts.test(binary)?.to_owned();
        let args = filters.iter().map(ToString::to_string).collect();
        steps.extend(setup.map(|&setup| Step { title, setup, program, args }));
        anyhow::Ok(())
    };
    for setup in setups {
        add("end to end", Some(setup), "e2e", &END_TO_END)?;
    }
    add("power cut", setups.last(), "e2e", &[POWER_CUT])?;
    // These need Firecracker: one to compare, and the others since they run on QEMU outside.
    let firecracker = setups.iter().find(|setup| setup.vmm() == "firecracker");
    add("both VMMs", firecracker, "e2e", &["both_vmms::"])?;
    add("changed hosts", firecracker, "e2e", &["noexec::", "ram_snapshots::after_a_change"])?;
    add(
        "datasets and history",
        firecracker,
        "e2e",
        &["datasets::a_template_with", "history::programs"],
    )?;
    add("VMM", firecracker, "guests", &["--skip", "without_write_protection"])?;
    add("benchmark", firecracker, "e2e", &["--nocapture", "the_quick_benchmark"])?;
    let ublk = setups.iter().find(|setup| setup.frontend() == "ublk");
    add("storage daemon", ublk, "ortet_blockd", &["ublk::"])?;
    match has_criu {
        true => add(CONTAINERS, setups.first(), "e2e", &IN_CONTAINERS)?,
        false => println!("SKIPPED: containers, until `make test-process` has fetched CRIU"),
    }
    Ok(steps)
}

/// The private copy that the tests use.
fn cached_criu() -> Option<PathBuf> {
    let cache = crate::test_cache().join("kernel");
    let config = ortet_boot::Config { cache_dir: Some(cache.clone()), ..Default::default() };
    let program = PathBuf::from(ortet_boot::criu::find(&config, &cache)?.pop()?);
    program.starts_with(cache).then_some(program)
}

/// Boot files for the machine, with the kernel in `package` or else the guests' default.
fn kernel(package: Option<&String>, scratch: &Path, target: &Path) -> Result<ortet_boot::Guest> {
    let prepare = |cache: PathBuf| {
        let (package, cache_dir) = (package.cloned(), Some(cache));
        let config = ortet_boot::Config { package, cache_dir, ..Default::default() };
        ortet_boot::prepare(&config, scratch, include_bytes!("init.sh"))
    };
    match prepare(crate::test_cache().join("kernel")) {
        // Only root can fill the tests' cache.
        Err(ortet_boot::Error::Io { .. }) => Ok(prepare(target.join("nested-kernel"))?),
        other => Ok(other?),
    }
}
