//! The commands that start, list, change and delete sandboxes.

use anyhow::{Context, Result, bail};
use ortet_api::client::{Client, Envd, metadata_filter};
use ortet_api::{
    ConnectRequest, EgressOptions, ForkRequest, FreshFork, ListedSandbox, NetworkConfig,
    NewSandbox, PauseRequest, Runtime, Sandbox, SandboxOptions, SandboxQuery, SandboxState,
};

use crate::output::{Format, Row, for_each, mebibytes, note, relative, waiting};
use crate::{image, shell, values};

/// The agent in a sandbox, which is resumed first if it is paused. A running one keeps its deadline.
pub async fn open(client: &Client, id: &str, user: Option<&str>) -> Result<Envd> {
    let detail = client.sandbox(id).await?;
    if detail.listed.state == SandboxState::Paused {
        waiting("Resuming", client.connect(id, &ConnectRequest::default())).await?;
    }
    Ok(Envd::new(client, id, detail.envd_access_token.as_deref()).as_user(user))
}

/// The flag that sets a new deadline.
#[derive(Debug, clap::Args)]
struct Lifetime {
    /// Time until the deadline, in seconds or such as 10m
    #[arg(long, default_value = "5m", value_parser = values::seconds, value_name = "TIME")]
    timeout: u32,
}

/// The flags of a new sandbox, whether it is started or forked.
#[derive(Debug, clap::Args)]
struct Settings {
    /// Set a variable for each new command
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = values::variable)]
    env: Vec<(String, String)>,
    /// Add a label that `ortet ls` can filter by
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    /// Deny all outbound traffic that this command does not allow
    #[arg(long)]
    no_internet: bool,
    /// Run in a VM, or in namespaces on the host's kernel [default: the template's or the parent's]
    #[arg(long, value_parser = values::runtime())]
    runtime: Option<Runtime>,
    /// Serve HTTP and HTTPS requests as `direct`, `cache`, `record:NAME` or `replay:NAME`
    #[arg(long, value_name = "MODE")]
    downloads: Option<String>,
    /// Let it reach the service NAME.ortet.internal. Repeat it for several
    #[arg(long, value_name = "NAME")]
    grant: Vec<String>,
    /// Limit its outbound connections, in each direction; 0 is no limit
    #[arg(long, value_name = "BYTES_PER_SECOND")]
    bandwidth: Option<u64>,
}

impl Settings {
    fn egress(&self) -> EgressOptions {
        EgressOptions {
            downloads: self.downloads.clone(),
            services: (!self.grant.is_empty()).then(|| self.grant.clone()),
            bandwidth: self.bandwidth,
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct Start {
    /// A template or snapshot, or an image whose name starts with its registry
    #[arg(default_value = "base")]
    template: String,
    /// Start straight from an image, named as for `ortet pull`
    #[arg(long, value_name = "IMAGE", conflicts_with = "template")]
    cold: Option<String>,
    /// Print the sandbox instead of opening a shell
    #[arg(short, long)]
    detach: bool,
    /// Delete the sandbox when the shell ends
    #[arg(long, conflicts_with = "detach")]
    rm: bool,
    #[command(flatten)]
    size: image::Size,
    /// The root disk's size in MiB
    #[arg(long, value_name = "MIB", requires = "cold", conflicts_with = "template")]
    disk_size_mb: Option<u64>,
    #[command(flatten)]
    lifetime: Lifetime,
    #[command(flatten)]
    settings: Settings,
    /// Mount a dataset: read-only, or with :rw for changes of its own. Repeat it for several
    #[arg(long, value_name = "NAME:PATH[:rw]")]
    dataset: Vec<ortet_api::DatasetMount>,
    /// Allow an address, CIDR, domain or *.domain; allow beats deny
    #[arg(long, value_name = "HOST")]
    allow_out: Vec<String>,
    /// Deny an address, CIDR, domain or *.domain
    #[arg(long, value_name = "HOST")]
    deny_out: Vec<String>,
    /// Mount a volume, which `ortet volume create` makes. Repeat it for several
    #[arg(long, value_name = "NAME:PATH", value_parser = crate::volumes::mount)]
    volume: Vec<ortet_api::VolumeMount>,
    #[command(flatten)]
    format: Format,
}

impl Start {
    pub(crate) async fn run(self, client: &Client) -> Result<u8> {
        let options = self.options();
        let sandbox = match &self.cold {
            Some(image) => image::start_cold(client, image, self.disk_size_mb, options).await?,
            None => {
                let request = NewSandbox { template_id: self.template, options };
                waiting("Starting", client.create(&request)).await?
            }
        };
        if self.detach {
            return self.format.one(&sandbox).map(|()| 0);
        }
        let id = &sandbox.sandbox_id;
        note(&format!("Sandbox {id}"));
        let code = shell::login(client, client.envd(&sandbox)).await;
        if self.rm {
            client.kill(id).await.with_context(|| format!("cannot delete {id}"))?;
        } else if code.is_ok() {
            note(&format!(
                "It runs on until its deadline: `ortet connect {id}` or `ortet rm {id}`"
            ));
        }
        code
    }

    fn options(&self) -> SandboxOptions {
        let list = |hosts: &[String]| (!hosts.is_empty()).then(|| hosts.to_vec());
        let network = NetworkConfig {
            allow_out: list(&self.allow_out),
            deny_out: list(&self.deny_out),
            ..NetworkConfig::default()
        };
        SandboxOptions {
            timeout: Some(self.lifetime.timeout),
            cpu_count: self.size.cpu,
            memory_mb: self.size.memory,
            runtime: self.settings.runtime,
            env_vars: Some(self.settings.env.iter().cloned().collect()),
            metadata: Some(self.settings.metadata.iter().cloned().collect()),
            allow_internet_access: self.settings.no_internet.then_some(false),
            network: (network != NetworkConfig::default()).then_some(network),
            volume_mounts: (!self.volume.is_empty()).then(|| self.volume.clone()),
            egress: self.settings.egress(),
            datasets: (!self.dataset.is_empty()).then(|| self.dataset.clone()),
            ..SandboxOptions::default()
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct List {
    /// Only those in these states [default: running,paused]
    #[arg(long, value_delimiter = ',', value_parser = ["running", "paused", "ended"])]
    state: Vec<String>,
    /// Only those made from this template
    #[arg(long)]
    template: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let labels = metadata_filter(&self.metadata.into_iter().collect());
        let query = SandboxQuery {
            metadata: (!labels.is_empty()).then_some(labels),
            state: (!self.state.is_empty()).then(|| self.state.join(",")),
            template: self.template,
            ..SandboxQuery::default()
        };
        self.format.many(&client.sandboxes(&query).await?)
    }
}

/// One sandbox or more.
#[derive(Debug, clap::Args)]
struct SandboxIds {
    /// The sandboxes
    #[arg(required_unless_present = "metadata", conflicts_with = "metadata", value_name = "ID")]
    ids: Vec<String>,
    /// Select sandboxes by label. Repeat it to require several
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
}

impl SandboxIds {
    async fn find(self, client: &Client) -> Result<Vec<String>> {
        if self.metadata.is_empty() {
            return Ok(self.ids);
        }
        let metadata = Some(metadata_filter(&self.metadata.into_iter().collect()));
        let found = client.sandboxes(&SandboxQuery { metadata, ..SandboxQuery::default() }).await?;
        note(&format!("Sandboxes with these labels: {}", found.len()));
        Ok(found.into_iter().map(|sandbox| sandbox.sandbox_id).collect())
    }
}

#[derive(Debug, clap::Args)]
pub struct Pause {
    #[command(flatten)]
    sandboxes: SandboxIds,
    /// Keep only the disk, so that resuming boots afresh
    #[arg(long)]
    disk_only: bool,
}

impl Pause {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let request = PauseRequest { memory: Some(!self.disk_only), ..PauseRequest::default() };
        let is_paused = async |id: &str| {
            client.sandbox(id).await.is_ok_and(|s| s.listed.state == SandboxState::Paused)
        };
        for_each(&self.sandboxes.find(client).await?, async |id| {
            match client.pause(id, &request).await {
                Err(error) if error.status() == Some(409) && is_paused(id).await => Ok(()),
                result => result.with_context(|| format!("cannot pause {id}")),
            }
        })
        .await
    }
}

#[derive(Debug, clap::Args)]
pub struct Resume {
    #[command(flatten)]
    sandboxes: SandboxIds,
    #[command(flatten)]
    lifetime: Lifetime,
}

impl Resume {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let request =
            ConnectRequest { timeout: Some(self.lifetime.timeout), ..ConnectRequest::default() };
        for_each(&self.sandboxes.find(client).await?, async |id| {
            client.connect(id, &request).await.with_context(|| format!("cannot resume {id}"))
        })
        .await
    }
}

#[derive(Debug, clap::Args)]
pub struct Timeout {
    /// The sandbox
    id: String,
    /// Time from now, in seconds or such as 10m; it may be sooner than the old deadline
    #[arg(value_parser = values::seconds)]
    time: u32,
}

impl Timeout {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        Ok(client.set_timeout(&self.id, self.time).await?)
    }
}

#[derive(Debug, clap::Args)]
pub struct Fork {
    /// The sandbox
    id: String,
    /// How many copies to make
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
    /// Boot each copy from the flushed disk, with the files and none of the processes
    #[arg(long)]
    disk_only: bool,
    /// Start each copy offline from the sandbox's starting state, with only the paths of --take
    #[arg(long, conflicts_with = "disk_only")]
    fresh: bool,
    /// A file or folder that a fresh copy takes from the sandbox. Repeat it to take several
    #[arg(long, value_name = "PATH", requires = "fresh")]
    take: Vec<String>,
    /// The template or snapshot that a fresh copy starts from [default: the sandbox's own]
    #[arg(long, value_name = "TEMPLATE", requires = "fresh")]
    start: Option<String>,
    #[command(flatten)]
    settings: Settings,
    /// Time until each copy's deadline, in seconds or such as 10m [default: the sandbox's own]
    #[arg(long, value_parser = values::seconds, value_name = "TIME")]
    timeout: Option<u32>,
    #[command(flatten)]
    format: Format,
}

impl Fork {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let egress = self.settings.egress();
        let Settings { env, metadata, no_internet, runtime, .. } = self.settings;
        let nothing_allowed =
            NetworkConfig { allow_out: Some(Vec::new()), ..NetworkConfig::default() };
        let request = ForkRequest {
            egress,
            timeout: self.timeout,
            count: Some(self.count),
            memory: Some(!self.disk_only),
            runtime,
            env_vars: Some(env.into_iter().collect()),
            metadata: Some(metadata.into_iter().collect()),
            allow_internet_access: no_internet.then_some(false),
            network: no_internet.then_some(nothing_allowed),
            fresh: self.fresh.then_some(FreshFork { paths: self.take, start: self.start }),
        };
        let results = waiting("Forking", client.fork(&self.id, &request)).await?;
        let children: Vec<_> = results.iter().filter_map(|result| result.sandbox.clone()).collect();
        self.format.many(&children)?;
        if let Some(error) = results.iter().find_map(|result| result.error.as_ref()) {
            let failed = results.len() - children.len();
            bail!("{failed} of {} copies did not start: {}", results.len(), error.message);
        }
        Ok(())
    }
}

#[derive(Debug, clap::Args)]
pub struct Rollback {
    /// The sandbox
    id: String,
    /// The snapshot, by its id or name
    snapshot: String,
}

impl Rollback {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        Ok(waiting("Rolling back", client.rollback(&self.id, &self.snapshot)).await.map(drop)?)
    }
}

impl Row for Sandbox {
    const COLUMNS: &[&str] = &["ID", "TEMPLATE"];

    fn cells(&self) -> Vec<String> {
        vec![self.sandbox_id.clone(), self.alias.as_ref().unwrap_or(&self.template_id).clone()]
    }
}

impl Row for ListedSandbox {
    const COLUMNS: &[&str] = &[
        "ID", "TEMPLATE", "STATE", "RUNTIME", "CPUS", "MEMORY", "STARTED", "DEADLINE", "METADATA",
    ];

    fn cells(&self) -> Vec<String> {
        let (state, deadline) = match self.state {
            SandboxState::Running => ("running", Some(relative(self.end_at))),
            SandboxState::Ended => ("ended", Some(format!("ended {}", relative(self.end_at)))),
            SandboxState::Paused => {
                ("paused", self.expires_at.map(|at| format!("deleted {}", relative(at))))
            }
        };
        vec![
            self.sandbox_id.clone(),
            self.alias.as_ref().unwrap_or(&self.template_id).clone(),
            self.unavailable.as_ref().map_or(state, |_| "unavailable").to_owned(),
            self.runtime.to_string(),
            self.cpu_count.to_string(),
            mebibytes(self.memory_mb),
            relative(self.started_at),
            deadline.unwrap_or_else(|| "none".to_owned()),
            self.metadata.as_ref().map(crate::label::cell).unwrap_or_default(),
        ]
    }
}
