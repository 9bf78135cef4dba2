//! Runs the few host programs that this crate needs.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::{Command, Stdio};

use crate::{Error, PROGRAMS, Result};

/// Where programs are sought. An ordinary user's PATH lacks the sbin folders, and sudo may pass it on.
pub(crate) fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

/// Runs `program` as `configure` sets it up, and returns what it printed.
pub(crate) fn run(
    program: &'static str,
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<String> {
    let mut command = Command::new(program);
    command.env("PATH", search_path()).env("LC_ALL", "C").stdin(Stdio::null());
    let output = configure(&mut command).output().map_err(|error| {
        match (error.kind(), PROGRAMS.iter().find(|(name, _)| *name == program)) {
            (ErrorKind::NotFound, Some((_, package))) => Error::MissingProgram { program, package },
            (ErrorKind::NotFound, None) => Error::NoPackageManager,
            _ => Error::Program { program, message: error.to_string() },
        }
    })?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let lines: Vec<_> = stderr.lines().collect();
        let last = lines[lines.len().saturating_sub(5)..].join("\n");
        return Err(Error::Program { program, message: format!("{last} ({})", output.status) });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
