//! Turns a request's options into the node's, refusing what is too large or not implemented.

use std::collections::BTreeMap;
use std::time::Duration;

use ortet_api::{NetworkConfig, Runtime, SandboxOptions};
use ortet_net::Policy;
use ortet_node::{Create, Ingress, Retention, RuntimeName, Settings, SizeRequest};
use serde_json::Value;

use super::{Result, datasets, egress};
use crate::error::ApiError;
use crate::proxy::masked_host;
use crate::{limits, metadata};

/// E2B's two generations of routes differ in their defaults.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    V1,
    V2,
}

impl Generation {
    pub fn timeout(self, seconds: Option<u32>) -> Duration {
        let default = if self == Self::V1 { 15 } else { 300 };
        Duration::from_secs(seconds.unwrap_or(default).into())
    }
}

fn no_growth(max_cpu_count: Option<u32>, max_memory_mb: Option<u32>) -> Result<()> {
    match max_cpu_count.or(max_memory_mb) {
        Some(_) => Err(ApiError::unsupported(
            "maxCpuCount or maxMemoryMB on a sandbox",
            "give them when its template is built",
        )),
        None => Ok(()),
    }
}

/// Clients send empty containers for options that they do not use.
fn is_used(option: Option<&Value>) -> bool {
    match option {
        None | Some(Value::Null) => false,
        Some(Value::Array(items)) => !items.is_empty(),
        Some(Value::Object(fields)) => fields.values().any(|field| is_used(Some(field))),
        Some(_) => true,
    }
}

pub(super) fn create(options: SandboxOptions, generation: Generation) -> Result<Create> {
    let volumes = options.volume_mounts.map(super::volumes::requests);
    if is_used(options.iam.as_ref()) {
        return Err(ApiError::unsupported("iam tokens", "pass credentials in envVars"));
    }
    no_growth(options.max_cpu_count, options.max_memory_mb)?;
    let runtime = chosen_runtime(options.runtime, options.metadata.as_ref())?;
    let (metadata, env) =
        (options.metadata.unwrap_or_default(), options.env_vars.unwrap_or_default());
    limits::metadata(&metadata)?;
    limits::variables("envVars", &env)?;
    let datasets = datasets::given(options.datasets, &metadata)?;
    let network = options.network.unwrap_or_default();
    let rate = options.disk_rate_limit.unwrap_or_default();
    for (name, rate) in [("bytes", rate.bytes_per_second), ("ops", rate.ops_per_second)] {
        let what = format!("diskRateLimit.{name}PerSecond");
        rate.map(|rate| limits::within(&what, rate, limits::DISK_RATE)).transpose()?;
    }
    let no_access_token = generation == Generation::V1 && options.secure == Some(false);
    if no_access_token && network.allow_public_traffic == Some(false) {
        return Err(ApiError::invalid(
            "allowPublicTraffic: false needs secure: true, or anyone could still run commands",
        ));
    }
    // The SDKs that use the first generation send `true` when their user has said nothing.
    let allow_internet =
        options.allow_internet_access.filter(|allowed| !allowed || generation == Generation::V2);
    let egress = egress::given(network.clone(), allow_internet, options.egress, Some(&metadata))?;
    let settings = Settings {
        metadata,
        env,
        auto_pause: options.auto_pause,
        auto_pause_disk_only: options.auto_pause_memory == Some(false),
        auto_resume: options.auto_resume.is_some_and(|resume| resume.enabled),
        retention: options.paused_retention_seconds.map_or(Ok(Retention::Default), retention)?,
        ingress: ingress(&network)?,
        egress: Policy::default().with(&egress),
        no_access_token,
        ceiling: Default::default(),
        disk_bytes_per_second: rate.bytes_per_second,
        disk_ops_per_second: rate.ops_per_second,
        volumes: Vec::new(),
    };
    let size = SizeRequest { vcpus: options.cpu_count, memory_mib: options.memory_mb };
    let timeout = generation.timeout(options.timeout);
    Ok(Create {
        timeout,
        size,
        runtime,
        datasets,
        settings,
        egress,
        volumes,
        idempotency_key: None,
    })
}

/// The runtime that a create or a fork names, in its field or in its metadata.
pub(super) fn chosen_runtime(
    field: Option<Runtime>,
    labels: Option<&BTreeMap<String, String>>,
) -> Result<Option<RuntimeName>> {
    labels.map_or(Ok(()), metadata::check_keys)?;
    Ok(metadata::option(labels, metadata::RUNTIME, field)?.map(runtime))
}

pub(super) fn runtime(runtime: Runtime) -> RuntimeName {
    match runtime {
        Runtime::Vm => RuntimeName::Vm,
        Runtime::Process => RuntimeName::Process,
    }
}

pub(super) fn retention(seconds: Option<u64>) -> Result<Retention> {
    let Some(seconds) = seconds else {
        return Ok(Retention::Forever);
    };
    limits::within("pausedRetentionSeconds", seconds, limits::RETENTION_SECONDS)
        .map(Retention::Seconds)
}

pub(super) fn ingress(network: &NetworkConfig) -> Result<Ingress> {
    let https_ports = network.https_ports.clone().unwrap_or_default();
    limits::at_most("network.httpsPorts", "ports", https_ports.len(), limits::HTTPS_PORTS)?;
    if let Some(mask) = &network.mask_request_host {
        limits::at_most("network.maskRequestHost", "bytes", mask.len(), limits::HOST_BYTES)?;
        masked_host(mask, 1).ok_or_else(|| {
            ApiError::invalid("network.maskRequestHost must be a host, such as localhost:${PORT}")
        })?;
    }
    Ok(Ingress {
        allow_public_traffic: network.allow_public_traffic,
        expose_localhost_ports: network.expose_localhost_ports,
        mask_request_host: network.mask_request_host.clone(),
        https_ports,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn convert(body: Value, generation: Generation) -> Result<Create> {
        create(serde_json::from_value(body).unwrap(), generation)
    }

    #[test]
    fn what_is_not_implemented_or_cannot_work_is_refused_by_name() {
        let tls = json!({"address": "a.test:1", "tls": {"enabled": false, "serverName": "a"}});
        for (body, named) in [
            (json!({"iam": {"tokens": {"a": {"audience": "b"}}}}), "iam"),
            (json!({"maxMemoryMB": 4096}), "maxMemoryMB"),
            (json!({"network": {"rules": {"a.test": [{}, {}]}}}), "more than one rule"),
            (json!({"network": {"rules": {"a.test": [], "A.test": []}}}), "two keys"),
            (json!({"network": {"egressProxy": tls}}), "needs enabled: true"),
            (json!({"downloads": "record:"}), "`record:NAME`"),
            (json!({"metadata": {"ortet.downloads": "replay"}}), "`replay:NAME`"),
            (json!({"metadata": {"ortet.bandwidth": "1M"}}), "ortet.bandwidth"),
            (json!({"services": ["a"], "metadata": {"ortet.services": "b"}}), "give one"),
            (json!({"network": {"maskRequestHost": "a\nb"}}), "maskRequestHost"),
            (json!({"envVars": {"A=B": ""}}), "envVars"),
            (json!({"envVars": {"BIG": "x".repeat(128 * 1024)}}), "envVars.BIG"),
            (json!({"metadata": {"a": "x".repeat(256 * 1024)}}), "metadata"),
            (json!({"metadata": {"ortet.runtme": "vm"}}), "these exist: ortet.runtime"),
            (json!({"metadata": {"ortet.runtime": "docker"}}), "expected `vm` or `process`"),
            (json!({"runtime": "vm", "metadata": {"ortet.runtime": "process"}}), "give one"),
            (json!({"pausedRetentionSeconds": 1}), "pausedRetentionSeconds"),
            (json!({"diskRateLimit": {"opsPerSecond": 0}}), "diskRateLimit"),
            (json!({"diskRateLimit": {"bytesPerSecond": u64::MAX}}), "bytesPerSecond"),
        ] {
            let error = convert(body, Generation::V2).unwrap_err();
            assert!(error.status == 400 && error.message.contains(named), "{error:?}");
        }
    }

    #[test]
    fn the_runtime_comes_from_its_field_or_from_its_metadata_key() {
        let chosen = |body| convert(body, Generation::V2).unwrap().runtime;
        let (key, process) = (json!({"ortet.runtime": "process"}), Some(RuntimeName::Process));
        assert_eq!(chosen(json!({"metadata": {"runtime": "process", "ortet": "x"}})), None);
        assert_eq!(chosen(json!({"runtime": "process"})), process);
        assert_eq!(chosen(json!({"metadata": key})), process);
        assert_eq!(chosen(json!({"runtime": "process", "metadata": key})), process);
    }

    #[test]
    fn empty_options_ask_for_nothing() {
        let body = json!({"volumeMounts": [], "iam": {"tokens": {}}, "network": {"rules": {}}});
        assert!(convert(body, Generation::V2).unwrap().settings.egress.allow_internet);
    }

    #[test]
    fn only_an_old_client_that_says_so_goes_without_a_token() {
        let declines =
            |body, generation| convert(body, generation).unwrap().settings.no_access_token;
        assert!(declines(json!({"secure": false}), Generation::V1));
        assert!(!declines(json!({}), Generation::V1));
        assert!(!declines(json!({"secure": false}), Generation::V2));
        let private = json!({"secure": false, "network": {"allowPublicTraffic": false}});
        assert!(convert(private, Generation::V1).unwrap_err().message.contains("secure"));
    }
}
