//! What is measured: an `ortet` program, and the config that its nodes get.

use std::env;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use serde::Deserialize;
use toml::Table;

const DEFAULT_CONFIG: &str = "/etc/ortet/config.toml";
const MAX_CONFIG_BYTES: u64 = 4 << 20;

/// A node's config. The baselines need a few of its tables, and the nodes check all of it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub vmm: ortet_vmm::Config,
    pub guest: ortet_boot::Config,
    pub storage: Storage,
    #[serde(skip)]
    pub all: Table,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Storage {
    pub frontend: ortet_blockd::Frontend,
}

impl Config {
    /// Reads `path`, or else the default file if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let default = Some(Path::new(DEFAULT_CONFIG)).filter(|path| path.exists());
        let Some(path) = path.or(default) else { return Ok(Self::default()) };
        let read = || {
            let (mut file, mut text) =
                (File::open(path)?.take(MAX_CONFIG_BYTES + 1), String::new());
            file.read_to_string(&mut text)?;
            ensure!(file.limit() > 0, "it is over the limit of {} MiB", MAX_CONFIG_BYTES >> 20);
            // The parser's own message would quote the line, which may hold a secret.
            let parse = || Ok(Self { all: toml::from_str(&text)?, ..toml::from_str(&text)? });
            parse().map_err(|error: toml::de::Error| {
                anyhow::anyhow!("{}; `ortet doctor` names the line", error.message())
            })
        };
        read().with_context(|| format!("cannot use the config {}", path.display()))
    }
}

/// An `ortet` program.
#[derive(Clone)]
pub struct Ortet(PathBuf);

impl Ortet {
    pub fn at(path: &Path) -> Result<Self> {
        path.canonicalize().map(Self).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The one that is installed or built beside this program.
    pub fn beside_this_program() -> Result<Self> {
        let found = Self::at(&env::current_exe()?.with_file_name("ortet"));
        found.context("name the ortet to measure with --ortet")
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0);
        command.arg0("ortet").env_remove("ORTET_API_KEY");
        command
    }

    /// The guest agent that it carries, which the baselines boot too.
    pub fn agent(&self) -> Result<Vec<u8>> {
        let output = self.command().arg("guest-agent").output()?;
        ensure!(output.status.success(), "{} is older than this benchmark", self.0.display());
        Ok(output.stdout)
    }
}

/// Readies this process for running VMs and containers by the hundred.
pub fn prepare_process() -> Result<()> {
    ensure!(geteuid().is_root(), "the benchmark starts nodes; run it as root, with sudo");
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")
}
