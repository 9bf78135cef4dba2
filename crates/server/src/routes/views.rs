//! The node's sandboxes as the wire shows them.

use ortet_agent_proto::ENVD_VERSION;
use ortet_api::{
    Lifecycle, ListedSandbox, LogLevel, NetworkConfig, NodeCapacity, NodeInfo, OnTimeout,
    PauseMode, Resources, Runtime, Sandbox, SandboxDetail, SandboxEvent, SandboxLog,
    SandboxLogEntry, SandboxMetric, SandboxState,
};
use ortet_node::{Blame, Event, NodeStatus, Retention, RuntimeName, Sample, SandboxInfo, Usage};
use serde_json::json;

use super::egress::{shown_network, shown_options, unless_empty};
use crate::App;
use crate::extract::Origin;

pub(super) fn sandbox(app: &App, origin: &Origin, info: &SandboxInfo) -> Sandbox {
    Sandbox {
        template_id: info.template_id.clone(),
        sandbox_id: info.id.clone(),
        client_id: app.node.id.clone(),
        envd_version: ENVD_VERSION.to_owned(),
        alias: info.alias.clone(),
        envd_access_token: info.access_token.clone(),
        traffic_access_token: info.traffic_token.clone(),
        domain: origin.domain(&app.config),
        cpu_count: Some(info.size.vcpus),
        memory_mb: Some(info.size.memory_mib),
        runtime: runtime(info.runtime),
    }
}

pub(super) fn runtime(name: RuntimeName) -> Runtime {
    match name {
        RuntimeName::Vm => Runtime::Vm,
        RuntimeName::Process => Runtime::Process,
    }
}

pub(super) fn ceiling(ceiling: ortet_node::Ceiling) -> ortet_api::SizeCeiling {
    ortet_api::SizeCeiling { max_cpu_count: ceiling.vcpus, max_memory_mb: ceiling.memory_mib }
}

pub(super) fn state(info: &SandboxInfo) -> SandboxState {
    if info.is_at_rest() { SandboxState::Paused } else { SandboxState::Running }
}

pub(super) fn listed(app: &App, info: &SandboxInfo) -> ListedSandbox {
    let expires_at = info.paused.and_then(|paused| paused.expires_at);
    ListedSandbox {
        template_id: info.template_id.clone(),
        sandbox_id: info.id.clone(),
        client_id: app.node.id.clone(),
        started_at: info.started_at,
        end_at: info.end_at,
        cpu_count: info.size.vcpus,
        memory_mb: info.size.memory_mib,
        disk_size_mb: info.disk_mib,
        runtime: runtime(info.runtime),
        state: state(info),
        envd_version: ENVD_VERSION.to_owned(),
        paused_retention_seconds: match info.settings.retention {
            Retention::Seconds(seconds) => Some(seconds),
            _ => expires_at.map(|end| end.as_second().abs_diff(info.end_at.as_second())),
        },
        expires_at,
        alias: info.alias.clone(),
        metadata: Some(info.settings.metadata.clone()),
        envd_unresponsive_at_pause: info.paused.map(|paused| paused.unresponsive),
        unavailable: app.node.sandboxes.unavailable(&info.id),
        volume_mounts: super::volumes::shown(&info.settings.volumes),
    }
}

pub(super) fn detail(app: &App, origin: &Origin, info: &SandboxInfo) -> SandboxDetail {
    let (egress, ingress) = (&info.settings.egress, &info.settings.ingress);
    let network = NetworkConfig {
        allow_public_traffic: ingress.allow_public_traffic,
        expose_localhost_ports: ingress.expose_localhost_ports,
        mask_request_host: ingress.mask_request_host.clone(),
        https_ports: unless_empty(&ingress.https_ports),
        ..shown_network(egress)
    };
    let on_timeout = if info.pauses_at_deadline { OnTimeout::Pause } else { OnTimeout::Kill };
    let pause_mode = |disk_only| if disk_only { PauseMode::Filesystem } else { PauseMode::Full };
    SandboxDetail {
        listed: listed(app, info),
        ceiling: ceiling(info.settings.ceiling),
        envd_access_token: info.access_token.clone(),
        allow_internet_access: Some(egress.allow_internet),
        domain: origin.domain(&app.config),
        network: Some(network),
        egress: shown_options(egress),
        lifecycle: Some(Lifecycle { auto_resume: info.settings.auto_resume, on_timeout }),
        pause_mode: info.paused.map(|paused| pause_mode(paused.disk_only)),
        network_denials: None,
        published: app.node.sandboxes.is_published(info),
        set_aside: app.node.sandboxes.is_set_aside(&info.id).then_some(true),
    }
}

pub(super) fn metric(Sample { time, metrics }: Sample) -> SandboxMetric {
    SandboxMetric {
        timestamp: time,
        timestamp_unix: time.as_second(),
        cpu_count: metrics.cpu_count,
        cpu_used_pct: metrics.cpu_used_pct,
        mem_used: metrics.mem_used,
        mem_total: metrics.mem_total,
        mem_cache: metrics.mem_cache,
        disk_used: metrics.disk_used,
        disk_total: metrics.disk_total,
    }
}

pub(super) fn event(Event { time, kind, blame, detail }: Event) -> SandboxEvent {
    SandboxEvent {
        time,
        kind: <&str>::from(kind).into(),
        blame: <&str>::from(blame).into(),
        detail,
    }
}

pub(super) fn log(happened: Event) -> (SandboxLog, SandboxLogEntry) {
    let level = match happened.blame {
        Blame::Client => LogLevel::Info,
        Blame::Guest => LogLevel::Warn,
        Blame::Platform | Blame::Unknown => LogLevel::Error,
    };
    let SandboxEvent { time: timestamp, kind, blame, detail } = event(happened);
    let message = format!("{kind}: {detail}");
    let line =
        json!({"level": level, "message": message, "kind": kind, "blame": blame}).to_string();
    let fields = [("kind".to_owned(), kind), ("blame".to_owned(), blame)].into();
    (SandboxLog { timestamp, line }, SandboxLogEntry { timestamp, level, message, fields })
}

pub(super) fn node(status: NodeStatus) -> NodeInfo {
    let Usage { sandboxes, vcpus, memory_mib } = status.running;
    let (vmm, accelerator) =
        status.vmm.map_or_else(|| ("none".into(), "none".into()), |it| (it.vmm, it.accelerator));
    NodeInfo {
        node_id: status.id,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        vmm,
        accelerator,
        capacity: NodeCapacity {
            cpu_count: status.cpus as u64,
            memory_mb: status.memory.total_mib,
            available_memory_mb: status.memory.available_mib,
        },
        used: Resources { sandboxes, cpu_count: vcpus, memory_mb: memory_mib },
        set_aside_sandboxes: status.set_aside as u64,
        paused_sandboxes: status.paused as u64,
        draining: status.draining,
    }
}
