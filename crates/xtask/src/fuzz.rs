//! Builds `crates/fuzz` with coverage, which stable Rust can do, and runs libFuzzer on it.

use std::process::Command;

use anyhow::{Result, ensure};

/// Naming it keeps the coverage flags away from build scripts.
const TARGET: &str = "x86_64-unknown-linux-gnu";
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
                        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
                        -Cllvm-args=-sanitizer-coverage-pc-table \
                        -Cllvm-args=-sanitizer-coverage-trace-compares -Copt-level=1";

#[derive(clap::Args)]
pub struct Options {
    /// Which targets
    #[arg(default_values = ["layer", "archive", "packets", "agent"])]
    targets: Vec<String>,
    /// How long each runs
    #[arg(long, default_value_t = 5)]
    minutes: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let folder = crate::root().join("target/fuzz");
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--package", "ortet-fuzz", "--features", "libfuzzer", "--target", TARGET]);
    cargo.arg("--target-dir").arg(&folder).env("RUSTFLAGS", COVERAGE).env("CARGO_INCREMENTAL", "0");
    ensure!(cargo.status()?.success(), "the fuzzer does not build");
    for target in &options.targets {
        let corpus = folder.join("corpus").join(target);
        std::fs::create_dir_all(&corpus)?;
        let mut fuzzer = Command::new(folder.join(TARGET).join("debug/ortet-fuzz"));
        fuzzer.env("ORTET_FUZZ_TARGET", target).current_dir(&corpus).arg(".");
        fuzzer.args([
            "-verbosity=0",
            "-print_final_stats=1",
            "-timeout=20",
            "-artifact_prefix=../",
        ]);
        fuzzer.arg(format!("-max_total_time={}", u64::from(options.minutes) * 60));
        println!("fuzzing {target}");
        ensure!(
            fuzzer.status()?.success(),
            "{target} failed; its input is in {}",
            folder.display()
        );
    }
    Ok(())
}
