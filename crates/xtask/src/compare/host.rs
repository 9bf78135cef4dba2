//! The first way: on the host's own kernel and CPU. Its results are the expected ones.

use std::fs;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::outcome::{DETAILS, LIST_FILES, Outcome};
use super::suite::{Suite, Workload};

/// This only ends a workload that hangs.
const PATIENCE: Duration = Duration::from_secs(900);

/// What the workload gives on the host, from the cache if it is there.
pub async fn outcome(suite: &Suite, workload: &Workload) -> Result<Outcome> {
    let (name, cached) = (&workload.name, suite.host_results(workload));
    if cached.exists() {
        return Outcome::load(&cached);
    }
    let began = Instant::now();
    let scratch = tempfile::tempdir_in(cached.parent().context("the cache has no folder")?)?;
    let scratch = scratch.path();
    fs::create_dir(scratch.join("suite"))?;
    for (file, content) in &workload.files {
        fs::write(scratch.join("suite").join(file), content)?;
    }
    let ran = run(suite, scratch, &suite.command(workload)).await.context(name.clone())?;
    let files = run(suite, scratch, &LIST_FILES).await?;
    ensure!(files.status.success(), "{name}: {}", String::from_utf8_lossy(&files.stderr));
    let outcome = Outcome {
        exit_code: ran.status.code().unwrap_or(-1).to_string().into(),
        stdout: ran.stdout,
        stderr: ran.stderr,
        files: files.stdout,
        details: run(suite, scratch, &["/bin/cat", DETAILS]).await?.stdout,
    };

    // What fails in the same way everywhere would show no difference, and prove nothing.
    let mut failed = outcome.failed_tests();
    failed.retain(|test| !workload.exceptions.depends_on_kernel(test));
    ensure!(
        ran.status.success() && failed.is_empty() && outcome.tests().next().is_some(),
        "{name} does not pass on the host ({}, failed tests: {failed:?})\n{}{}",
        ran.status,
        String::from_utf8_lossy(&outcome.stderr),
        String::from_utf8_lossy(&outcome.details),
    );
    println!("{name}: ran on the host in {:.0} s", began.elapsed().as_secs_f64());
    outcome.save(&scratch.join("outcome"))?;
    // Another run may have been quicker, and then its results stand.
    let _ = fs::rename(scratch.join("outcome"), &cached);
    Outcome::load(&cached)
}

/// Runs a command in the root filesystem, as earlier ones with this `scratch` have left it.
async fn run(suite: &Suite, scratch: &Path, command: &[&str]) -> Result<Output> {
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "--pid", "--net", "--ipc", "--uts", "--kill-child"]);
    unshare.arg(suite.folder.join("host.sh")).arg(suite.tree()).arg(scratch.join("suite"));
    unshare.arg(scratch).args(command).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(PATIENCE, unshare.output()).await;
    output.context("it hangs on the host")?.context("cannot run unshare")
}
