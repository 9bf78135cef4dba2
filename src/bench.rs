//! `ortet bench`: runs the program `ortet-bench`, the way Cargo runs an external subcommand.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Error, anyhow};

const PROGRAM: &str = "ortet-bench";

/// Replaces this process with the `ortet-bench` beside it or on `PATH`. It returns only if that fails.
pub fn exec(options: &[OsString]) -> Error {
    let this = match std::env::current_exe() {
        Ok(this) => this,
        Err(error) => return Error::new(error).context("cannot tell where this ortet is"),
    };
    let beside = Some(this.with_file_name(PROGRAM)).filter(|path| path.exists());
    let mut command = Command::new(beside.unwrap_or_else(|| PROGRAM.into()));
    match command.args(options).env("ORTET_BENCH_BINARY", &this).exec() {
        error if error.kind() == ErrorKind::NotFound => anyhow!(
            "{PROGRAM} is neither beside {} nor on PATH; the packages include it, and in the source \
             tree `make bench` builds it",
            this.display()
        ),
        error => Error::new(error).context(format!("cannot run {PROGRAM}")),
    }
}
