//! Builds the workspace's tests, and finds their binaries.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub struct Artifacts(Vec<Artifact>);

struct Artifact {
    target: String,
    is_test: bool,
    path: PathBuf,
}

impl Artifacts {
    /// Builds all of the workspace, as `make test` does. A part would get other features, and so
    /// be compiled again.
    pub fn build() -> Result<Self> {
        let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--workspace", "--tests", "--bin=ortet-bench", "--quiet"]);
        cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
        // `cargo run` sets these for xtask, and some build scripts run again when they change.
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(name);
            }
        }
        let output = cargo.output().context("cannot run cargo")?;
        ensure!(output.status.success(), "the tests do not build");
        let artifact = |line: &str| {
            let message: Value = serde_json::from_str(line).ok()?;
            Some(Artifact {
                target: message["target"]["name"].as_str()?.into(),
                is_test: message["profile"]["test"].as_bool()?,
                path: message["executable"].as_str()?.into(),
            })
        };
        Ok(Self(String::from_utf8(output.stdout)?.lines().filter_map(artifact).collect()))
    }

    pub fn test(&self, target: &str) -> Result<&Path> {
        self.find(target, true)
    }

    pub fn program(&self, target: &str) -> Result<&Path> {
        self.find(target, false)
    }

    fn find(&self, target: &str, is_test: bool) -> Result<&Path> {
        let found = self.0.iter().find(|it| it.target == target && it.is_test == is_test);
        Ok(&found.with_context(|| format!("cargo built no binary for {target}"))?.path)
    }
}
