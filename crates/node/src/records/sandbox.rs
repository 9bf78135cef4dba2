//! A sandbox, and what another node needs in order to start a fork of one.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use ortet_net::{Downloads, HeaderRules, Policy, SocksProxy, SocksTls};
use serde::{Deserialize, Serialize};

use super::convert::record;
use super::snapshot::{CeilingRecord, SizeRecord, is_zero};
use super::{MachineRecord, Record, SnapshotRecord};
use crate::model::Provenance;
use crate::model::snapshot::Origin;
use crate::{Ingress, Paused, Retention, RuntimeName, SandboxInfo, Settings, StartingState};

#[derive(Serialize, Deserialize)]
pub(crate) struct SandboxRecord {
    pub info: SandboxInfoRecord,
    pub state: StateRecord,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StateRecord {
    Running(MachineRecord),
    Paused(SnapshotRecord),
    Aside(AsideRecord),
}

/// A running sandbox that has been set aside.
#[derive(Serialize, Deserialize)]
pub(crate) struct AsideRecord {
    pub snapshot: SnapshotRecord,
    /// When its clocks stopped.
    pub stopped_at: Timestamp,
    /// When its first timer goes off, and when it is to be brought back for that.
    pub timer: Option<(Timestamp, Timestamp)>,
    /// The host's.
    pub boot_id: String,
}

impl SandboxRecord {
    /// What its memory depends on, if it has any.
    pub(crate) fn origin(&self) -> Option<Origin> {
        match &self.state {
            StateRecord::Running(machine) => Some(machine.origin.value()),
            StateRecord::Paused(snapshot) => snapshot.origin(),
            StateRecord::Aside(aside) => aside.snapshot.origin(),
        }
    }
}

record! {
    /// A [`SandboxInfo`] as it is stored, and as a node reports a child that it has started.
    pub struct SandboxInfoRecord for SandboxInfo {
        id: String,
        team: String,
        template_id: String,
        alias: Option<String>,
        parent: Option<String>,
        ancestors: Vec<String>,
        size: SizeRecord,
        disk_mib: u64,
        #[serde(default, skip_serializing_if = "is_zero")]
        runtime: RuntimeName,
        started_at: Timestamp,
        end_at: Timestamp,
        access_token: Option<String>,
        traffic_token: Option<String>,
        settings: SettingsRecord,
        pauses_at_deadline: bool,
        paused: Option<PausedRecord>,
        #[serde(default, skip_serializing_if = "is_zero")]
        frozen: bool,
        moves: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        start: Option<StartRecord>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        fork_point: Option<StartRecord>,
    }
}

impl SandboxInfoRecord {
    /// Takes away an expiry that neither the sandbox nor the node's config asks for, and gives
    /// whether there was one. The first release gave one to every sandbox that paused at its deadline.
    pub(crate) fn lift_default_expiry(&mut self, configured_retention: Option<u64>) -> bool {
        let is_unasked = configured_retention.is_none()
            && self.pauses_at_deadline
            && self.settings.retention == RetentionRecord::Default;
        is_unasked && self.paused.as_mut().and_then(|paused| paused.expires_at.take()).is_some()
    }
}

/// The stored form of a [`StartingState`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StartRecord {
    /// What the create called it.
    pub name: String,
    /// Its template and build by their ids, unless it was a cold start.
    pub build: Option<String>,
    /// False for a snapshot that an agent may have had a hand in.
    pub trusted: bool,
    pub snapshot: SnapshotRecord,
}

impl Record for StartRecord {
    type Value = StartingState;

    fn of(value: &StartingState) -> Self {
        let StartingState { name, build, trusted, snapshot, stacks: _ } = value;
        let snapshot = Record::of(&**snapshot);
        Self { name: name.clone(), build: build.clone(), trusted: *trusted, snapshot }
    }

    fn value(&self) -> StartingState {
        StartingState {
            name: self.name.clone(),
            build: self.build.clone(),
            trusted: self.trusted,
            snapshot: self.snapshot.value().into(),
            stacks: Vec::new(),
        }
    }
}

record! {
    pub(crate) struct SettingsRecord for Settings {
        metadata: BTreeMap<String, String>,
        env: BTreeMap<String, String>,
        auto_pause: Option<bool>,
        auto_pause_disk_only: bool,
        auto_resume: bool,
        retention: RetentionRecord,
        egress: PolicyRecord,
        ingress: IngressRecord,
        no_access_token: bool,
        #[serde(default, skip_serializing_if = "is_zero")]
        ceiling: CeilingRecord,
        disk_bytes_per_second: Option<u64>,
        disk_ops_per_second: Option<u64>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        volumes: Vec<super::snapshot::VolumeMountRecord>,
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RetentionRecord {
    Default,
    Forever,
    Seconds(u64),
}

impl Record for RetentionRecord {
    type Value = Retention;

    fn of(value: &Retention) -> Self {
        match *value {
            Retention::Default => Self::Default,
            Retention::Forever => Self::Forever,
            Retention::Seconds(seconds) => Self::Seconds(seconds),
        }
    }

    fn value(&self) -> Retention {
        match *self {
            Self::Default => Retention::Default,
            Self::Forever => Retention::Forever,
            Self::Seconds(seconds) => Retention::Seconds(seconds),
        }
    }
}

record! {
    pub(crate) struct PolicyRecord for Policy {
        allow_out: Vec<String>,
        deny_out: Vec<String>,
        allow_internet: bool,
        #[serde(default, skip_serializing_if = "is_zero")]
        header_rules: HeaderRules,
        #[serde(default, skip_serializing_if = "is_zero")]
        socks: Option<SocksRecord>,
        #[serde(default, skip_serializing_if = "is_zero")]
        dns_servers: Vec<String>,
        #[serde(default, skip_serializing_if = "is_zero")]
        downloads: DownloadsRecord,
        #[serde(default, skip_serializing_if = "is_zero")]
        services: Vec<String>,
        #[serde(default, skip_serializing_if = "is_zero")]
        bytes_per_second: Option<u64>,
    }
}

record! {
    pub(crate) struct SocksRecord for SocksProxy {
        address: String,
        username: Option<String>,
        password: Option<String>,
        tls: Option<SocksTlsRecord>,
    }
}

record! {
    pub(crate) struct SocksTlsRecord for SocksTls {
        server_name: Option<String>,
        ca_cert: Option<String>,
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DownloadsRecord {
    #[default]
    Direct,
    Cache,
    Record(String),
    Replay(String),
}

impl Record for DownloadsRecord {
    type Value = Downloads;

    fn of(value: &Downloads) -> Self {
        match value.clone() {
            Downloads::Direct => Self::Direct,
            Downloads::Cache => Self::Cache,
            Downloads::Record(name) => Self::Record(name),
            Downloads::Replay(name) => Self::Replay(name),
        }
    }

    fn value(&self) -> Downloads {
        match self.clone() {
            Self::Direct => Downloads::Direct,
            Self::Cache => Downloads::Cache,
            Self::Record(name) => Downloads::Record(name),
            Self::Replay(name) => Downloads::Replay(name),
        }
    }
}

record! {
    pub(crate) struct IngressRecord for Ingress {
        allow_public_traffic: Option<bool>,
        expose_localhost_ports: Option<bool>,
        mask_request_host: Option<String>,
        https_ports: Vec<u16>,
    }
}

record! {
    pub(crate) struct PausedRecord for Paused {
        disk_only: bool,
        unresponsive: bool,
        #[serde(default)]
        crashed: bool,
        expires_at: Option<Timestamp>,
        #[serde(default)]
        time_left: Duration,
    }
}

/// The stored form of a [`Receipt`](crate::Receipt).
#[derive(Serialize, Deserialize)]
pub(crate) struct ReceiptRecord {
    pub request: String,
    /// Each with the id of its node.
    pub sandboxes: Vec<(String, SandboxInfoRecord)>,
    /// The status and the body of the answer, if it made no sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply: Option<(u16, String)>,
    /// In seconds since 1970.
    pub made_at: i64,
}

/// A fork's capture in the repository, from which other nodes start its children.
#[derive(Serialize, Deserialize)]
pub(crate) struct ForkRecord {
    #[serde(rename = "descent")]
    pub provenance: ProvenanceRecord,
    pub settings: SettingsRecord,
    pub timeout: Duration,
    pub snapshot: SnapshotRecord,
}

record! {
    pub(crate) struct ProvenanceRecord for Provenance {
        team: String,
        template_id: String,
        alias: Option<String>,
        parent: Option<String>,
        ancestors: Vec<String>,
        #[serde(default)]
        start: Option<StartRecord>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        history: Option<ortet_history::Point>,
    }
}
