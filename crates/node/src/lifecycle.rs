//! Lifecycle events: the steps of a sandbox's life as E2B tells them, in lists and to webhooks.

use std::net::IpAddr;

use jiff::Timestamp;
use ortet_net::Policy;
use ortet_store::Digest;
use serde_json::{Value, json};
use strum::VariantNames;
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::model::{SandboxInfo, Size};

/// The version of E2B's events that these follow.
pub const LIFECYCLE_VERSION: &str = "v2";

/// What a lifecycle event tells of.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString, strum::VariantNames,
)]
pub enum LifecycleType {
    /// It started, from a template or as a fork.
    #[strum(serialize = "sandbox.lifecycle.created")]
    Created,
    /// Its deadline or its network policy changed.
    #[strum(serialize = "sandbox.lifecycle.updated")]
    Updated,
    /// It stopped running, and is kept.
    #[strum(serialize = "sandbox.lifecycle.paused")]
    Paused,
    /// It runs from a stored state: its pause, or a snapshot that it was rolled back to.
    #[strum(serialize = "sandbox.lifecycle.resumed")]
    Resumed,
    /// A snapshot was made of it.
    #[strum(serialize = "sandbox.lifecycle.checkpointed")]
    Checkpointed,
    /// It has ended.
    #[strum(serialize = "sandbox.lifecycle.killed")]
    Killed,
    /// Something happened to it that is blamed on the platform. E2B lacks this.
    #[strum(serialize = "sandbox.platform_failure")]
    PlatformFailure,
}

impl LifecycleType {
    /// Its name on the wire.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The type of this name.
    pub fn named(name: &str) -> Result<Self> {
        name.parse().map_err(|_| {
            let (shown, all) = (&name[..name.floor_char_boundary(64)], Self::VARIANTS.join(", "));
            Error::Invalid(format!("there is no event type {shown:?}; these exist: {all}"))
        })
    }

    fn of_step(kind: EventKind, has_ended: bool) -> Option<Self> {
        match kind {
            // It lives on, on another node.
            EventKind::Moved => None,
            _ if has_ended => Some(Self::Killed),
            EventKind::Created => Some(Self::Created),
            EventKind::Paused => Some(Self::Paused),
            EventKind::Resumed | EventKind::RolledBack => Some(Self::Resumed),
            EventKind::Snapshotted => Some(Self::Checkpointed),
            _ => None,
        }
    }
}

/// One step of a sandbox's life, with the sandbox as it was then.
#[derive(Clone, Debug)]
pub struct LifecycleEvent {
    /// The same in every list and delivery.
    pub id: Uuid,
    /// What it tells of.
    pub lifecycle_type: LifecycleType,
    /// When.
    pub time: Timestamp,
    /// The kind of the [`Event`] that it stands for. An update stands for none.
    pub kind: Option<EventKind>,
    /// Whose doing it was.
    pub blame: Blame,
    /// The particulars, for a person to read.
    pub detail: String,
    /// E2B's `event_data`.
    pub data: Value,
    /// The sandbox.
    pub sandbox_id: String,
    /// Its owner.
    pub team: String,
    /// The template that it, or its first ancestor, started from.
    pub template_id: String,
    /// That template's name.
    pub alias: Option<String>,
    /// That template's build. It is nil after a cold start.
    pub build_id: Uuid,
    /// Its CPUs and RAM.
    pub size: Size,
    /// Its root disk's size in MiB.
    pub disk_mib: u64,
    /// When it was created or last resumed.
    pub started_at: Timestamp,
    /// When it stopped running, if it has.
    pub stopped_at: Option<Timestamp>,
}

impl LifecycleEvent {
    /// Those that stand for `event`. `info` is the sandbox after it, unless that `has_ended`.
    pub(crate) fn for_event(info: &SandboxInfo, event: &Event, has_ended: bool) -> Vec<Self> {
        let failure = (event.blame == Blame::Platform).then_some(LifecycleType::PlatformFailure);
        let one = |lifecycle_type| {
            let mut it = Self::new(info, lifecycle_type, event.time);
            (it.kind, it.blame, it.detail) = (Some(event.kind), event.blame, event.detail.clone());
            it.stopped_at = it.stopped_at.or(has_ended.then_some(event.time));
            it.add_particulars(info, event);
            it
        };
        failure.into_iter().chain(LifecycleType::of_step(event.kind, has_ended)).map(one).collect()
    }

    /// The event for a change of a sandbox's settings, if E2B has one for that change.
    pub(crate) fn for_update(before: &SandboxInfo, after: &SandboxInfo) -> Option<Self> {
        let (key, value, detail) = if before.end_at != after.end_at {
            ("set_timeout", json!(after.end_at), "its deadline was moved")
        } else if before.settings.egress != after.settings.egress {
            let policy = destinations(&after.settings.egress);
            ("network_egress", policy, "its network policy was changed")
        } else {
            return None;
        };
        let mut event = Self::new(after, LifecycleType::Updated, Timestamp::now());
        (event.data[key], event.detail) = (value, detail.into());
        Some(event)
    }

    fn new(info: &SandboxInfo, lifecycle_type: LifecycleType, time: Timestamp) -> Self {
        let build = info.start.as_ref().and_then(|start| start.build.as_ref()?.rsplit_once(':'));
        Self {
            id: Uuid::new_v4(),
            lifecycle_type,
            time,
            kind: None,
            blame: Blame::Client,
            detail: String::new(),
            data: json!({ "sandbox_metadata": info.settings.metadata }),
            sandbox_id: info.id.clone(),
            team: info.team.clone(),
            template_id: info.template_id.clone(),
            alias: info.alias.clone(),
            build_id: build.and_then(|(_, id)| id.parse().ok()).unwrap_or_default(),
            size: info.size,
            disk_mib: info.disk_mib,
            started_at: info.started_at,
            stopped_at: info.is_at_rest().then_some(info.end_at),
        }
    }

    fn add_particulars(&mut self, info: &SandboxInfo, event: &Event) {
        let (data, what) = (&mut self.data, self.lifecycle_type);
        if let (LifecycleType::Created, Some(parent)) = (what, &info.parent) {
            data["parent_sandbox_id"] = json!(parent);
        }
        if what == LifecycleType::Killed {
            data["kill_reason"] = json!(match event.kind {
                EventKind::Killed => "request",
                EventKind::Expired => "timeout",
                _ => "unknown",
            });
        }
        // A receiver may add these up, and the run of a paused sandbox was told of at its pause.
        if what == LifecycleType::Paused || what == LifecycleType::Killed && !info.is_at_rest() {
            let end = self.stopped_at.unwrap_or(event.time);
            data["execution"] = json!({
                "started_at": info.started_at,
                "vcpu_count": info.size.vcpus,
                "memory_mb": info.size.memory_mib,
                "execution_time": (end.as_millisecond() - info.started_at.as_millisecond()).max(0),
            });
        }
    }

    /// The same from a create or a resume until the next pause.
    pub fn execution_id(&self) -> Uuid {
        uuid_of(&format!("execution {} {}", self.sandbox_id, self.started_at))
    }
}

/// E2B's teams have UUIDs, and ortet's have names. This is the same on every node.
pub fn team_id(team: &str) -> Uuid {
    uuid_of(&format!("team {team}"))
}

/// It is marked as version 4, since some receivers refuse the versions that they do not know.
fn uuid_of(text: &str) -> Uuid {
    let bytes = *Digest::of(text).0.first_chunk().expect("a digest is longer than a UUID");
    uuid::Builder::from_random_bytes(bytes).into_uuid()
}

/// Header rules and a proxy's login are left out, since they may hold secrets.
fn destinations(policy: &Policy) -> Value {
    let is_range =
        |entry: &&String| entry.split('/').next().is_some_and(|it| it.parse::<IpAddr>().is_ok());
    let (allowed_cidrs, allowed_domains): (Vec<_>, Vec<_>) =
        policy.allow_out.iter().partition(is_range);
    let (denied_cidrs, denied_domains): (Vec<_>, Vec<_>) =
        policy.deny_out.iter().partition(is_range);
    json!({
        "allowed_cidrs": allowed_cidrs,
        "allowed_domains": allowed_domains,
        "denied_cidrs": denied_cidrs,
        "denied_domains": denied_domains,
        "allow_internet_access": policy.allow_internet,
    })
}
