//! What ortet must know of a project, as `docker compose config` prints it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::FOLDER;
use crate::error::{Error, Result};

const MAX_SERVICES: usize = 100;
const MAX_BUILD_SECRETS: usize = 32;

/// The paths outside the project that mean in the VM what they mean on any Docker host.
const MACHINE_PATHS: [&str; 9] = [
    "/dev/fuse",
    "/dev/net/tun",
    "/dev/null",
    "/dev/shm",
    "/etc/localtime",
    "/lib/modules",
    "/run/docker.sock",
    "/sys/fs/cgroup",
    "/var/run/docker.sock",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Model {
    pub services: BTreeMap<String, Service>,
    pub secrets: BTreeMap<String, Content>,
    configs: BTreeMap<String, Content>,
    volumes: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Service {
    pub image: Option<String>,
    pub build: Option<Build>,
    depends_on: BTreeMap<String, Value>,
    secrets: Vec<SecretUse>,
    platform: Option<String>,
    runtime: Option<String>,
    devices: Vec<Value>,
    volumes: Vec<Value>,
    deploy: Value,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Build {
    pub context: String,
    pub dockerfile: Option<String>,
    pub dockerfile_inline: Option<String>,
    pub args: BTreeMap<String, Option<String>>,
    pub target: Option<String>,
    pub secrets: Vec<SecretUse>,
    pub labels: BTreeMap<String, String>,
    pub no_cache: bool,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(PartialEq, Deserialize)]
pub(super) struct SecretUse {
    pub source: String,
    pub target: Option<String>,
}

/// Where a secret or a config comes from.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Content {
    pub file: Option<String>,
    pub environment: Option<String>,
}

/// The path in the project's folder that a path in the guest stands for.
pub(super) fn in_project(path: &str) -> Result<&Path> {
    Path::new(path).strip_prefix(FOLDER).map_err(|_| {
        Error::Invalid(format!(
            "it needs the host path {path:.300}, which is outside the folder that was uploaded ({FOLDER} here)"
        ))
    })
}

fn check_path(path: &str) -> Result<()> {
    if MACHINE_PATHS.contains(&path.trim_end_matches('/')) {
        Ok(())
    } else {
        in_project(path).map(drop)
    }
}

impl Model {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        // Compose doubles each dollar sign, so that it could read this text again.
        let text = String::from_utf8_lossy(json).replace("$$", "$");
        serde_json::from_str(&text).map_err(|why| {
            Error::Invalid(format!("cannot use what Compose makes of the project: {why}"))
        })
    }

    /// Refuses what a VM cannot give. Compose would start some of it with an empty folder instead.
    pub(super) fn check(&self) -> Result<()> {
        if !(1..=MAX_SERVICES).contains(&self.services.len()) {
            return Err(Error::Invalid(format!(
                "a project must have 1 to {MAX_SERVICES} services"
            )));
        }
        for (name, service) in &self.services {
            service.check().map_err(|why| why.about(format_args!("the service {name}")))?;
        }
        let files = self
            .secrets
            .iter()
            .chain(&self.configs)
            .filter_map(|(name, it)| Some((name, it.file.as_deref()?)));
        let folders = self
            .volumes
            .iter()
            .filter_map(|(name, it)| Some((name, it["driver_opts"]["device"].as_str()?)));
        let mut paths = files.chain(folders).filter(|(_, path)| path.starts_with('/'));
        paths.try_for_each(|(name, path)| check_path(path).map_err(|why| why.about(name)))
    }

    /// The services in the order in which Compose builds them.
    pub(super) fn dependencies_first(&self) -> Vec<(&String, &Service)> {
        let (mut waiting, mut ordered) = (BTreeMap::from_iter(&self.services), Vec::new());
        while let Some(&first) = waiting.keys().next() {
            let is_free =
                |it: &&Service| it.depends_on.keys().all(|name| !waiting.contains_key(name));
            let next = waiting.iter().find(|(_, it)| is_free(it)).map_or(first, |(name, _)| name);
            ordered.extend(waiting.remove_entry(next));
        }
        ordered
    }

    /// The secrets that no service has when it runs, and that the template therefore must not hold.
    pub(super) fn build_secrets(&self) -> impl Iterator<Item = &Content> {
        let in_use = || self.services.values().flat_map(|it| &it.secrets).map(|it| &it.source);
        self.secrets
            .iter()
            .filter(move |(name, _)| !in_use().any(|it| it == *name))
            .map(|(_, content)| content)
    }

    /// Harbor calls it `main`, and Inspect `default`.
    pub(super) fn main_service(&self, asked: Option<&str>) -> Result<Option<String>> {
        let names = Vec::from_iter(self.services.keys().map(String::as_str));
        let found = match (asked, &names[..]) {
            (Some(asked), _) if !names.contains(&asked) => {
                let names = names.join(", ");
                return Err(Error::Invalid(format!(
                    "there is no service {asked:?}; there are: {names}"
                )));
            }
            (Some(name), _) | (None, &[name]) => Some(name),
            (None, _) => ["main", "default"].into_iter().find(|name| names.contains(name)),
        };
        Ok(found.map(Into::into))
    }
}

impl Service {
    fn check(&self) -> Result<()> {
        let refuse = |why: String| Err(Error::Invalid(why));
        let reserved = self.deploy["resources"]["reservations"]["devices"].as_array();
        if reserved.is_some_and(|it| !it.is_empty()) || self.runtime.as_deref() == Some("nvidia") {
            return refuse("it needs a GPU, which sandboxes do not have".into());
        }
        for device in &self.devices {
            let text = device.as_str().or(device["source"].as_str()).unwrap_or_default();
            let path = text.split(':').next().unwrap_or_default();
            if !MACHINE_PATHS.contains(&path) {
                return refuse(format!(
                    "it needs the host device {path:.300}, which sandboxes do not have"
                ));
            }
        }
        let binds = self.volumes.iter().filter(|volume| volume["type"] == "bind");
        binds.filter_map(|volume| volume["source"].as_str()).try_for_each(check_path)?;
        if let Some(platform) =
            self.platform.as_ref().filter(|it| !crate::dockerfile::is_own_platform(it))
        {
            return Err(crate::error::ManifestError::Platform(platform.clone()).into());
        }
        let Some(build) = &self.build else { return Ok(()) };
        let changes_nothing = |(key, value): &(&String, &Value)| match key.as_str() {
            "cache_from" | "cache_to" | "platforms" | "pull" | "shm_size" | "tags" => true,
            "network" => *value != "none",
            _ => false,
        };
        if let Some((key, _)) = build.others.iter().find(|option| !changes_nothing(option)) {
            return refuse(format!("its build.{key:.100} is not supported"));
        }
        if build.secrets.len() > MAX_BUILD_SECRETS {
            return refuse(format!("its build has more than {MAX_BUILD_SECRETS} secrets"));
        }
        in_project(&build.context).map(drop)
    }
}
