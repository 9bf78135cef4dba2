//! What callers say about sandboxes, and what they are told.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ortet_agent_client::Agent;
use ortet_image::Credentials;
use ortet_net::{Policy, PolicyChange};
use tokio_util::sync::CancellationToken;

use super::volume::{VolumeMount, VolumeRequest};
use super::{Ceiling, DatasetMount, SandboxInfo, SizeRequest};
use crate::RuntimeName;

/// The most children that one fork makes.
pub const MAX_FORKS: u32 = 100;

/// The most drives that can be attached to one sandbox.
pub const MAX_DRIVES: usize = 8;

/// How a new sandbox behaves. Its forks inherit all of this but the tokens.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The user's labels.
    pub metadata: BTreeMap<String, String>,
    /// Variables for every command, on top of the image's.
    pub env: BTreeMap<String, String>,
    /// Whether it pauses or dies at its deadline. `None` leaves that to the node's default.
    pub auto_pause: Option<bool>,
    /// Whether a pause at the deadline keeps the disk alone.
    pub auto_pause_disk_only: bool,
    /// Whether traffic to the paused sandbox resumes it.
    pub auto_resume: bool,
    /// How long it is kept once paused.
    pub retention: Retention,
    /// What it may reach.
    pub egress: Policy,
    /// How it is reached.
    pub ingress: Ingress,
    /// Whether it goes without an access token, as old clients can ask.
    pub no_access_token: bool,
    /// Its template's limit on the size that it resumes at.
    pub ceiling: Ceiling,
    /// A limit on each of its disks, in bytes per second.
    pub disk_bytes_per_second: Option<u64>,
    /// A limit on each of its disks, in operations per second.
    pub disk_ops_per_second: Option<u64>,
    /// The volumes that it mounts. The node fills this in, from [`Create::volumes`].
    pub volumes: Vec<VolumeMount>,
}

/// How long a paused sandbox is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Retention {
    /// Until it is deleted; but if it paused at its deadline without asking to, for the node's
    /// `auto_pause_retention_seconds`, if that is set.
    #[default]
    Default,
    /// Until it is deleted.
    Forever,
    /// This many seconds from the pause.
    Seconds(u64),
}

impl Retention {
    pub(crate) fn expiry(self, paused_at: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Default | Self::Forever => None,
            Self::Seconds(seconds) => paused_at.checked_add(Duration::from_secs(seconds)).ok(),
        }
    }
}

/// What the proxy needs to know about a sandbox's ports. The node only stores it.
#[derive(Clone, Debug, Default)]
pub struct Ingress {
    /// `Some(false)` gives the sandbox a traffic token.
    pub allow_public_traffic: Option<bool>,
    /// Whether listeners on the guest's loopback can be reached.
    pub expose_localhost_ports: Option<bool>,
    /// The `Host` header that the guest sees.
    pub mask_request_host: Option<String>,
    /// Ports on which the guest speaks TLS.
    pub https_ports: Vec<u16>,
}

/// A request for a new sandbox.
#[derive(Clone, Debug, Default)]
pub struct Create {
    /// Time until its deadline, counted from when it is ready.
    pub timeout: Duration,
    /// Its CPUs and RAM.
    pub size: SizeRequest,
    /// What it runs on. Without this, the template's default holds, or else the node's.
    pub runtime: Option<RuntimeName>,
    /// The datasets to mount, beside those that its snapshot has.
    pub datasets: Vec<DatasetMount>,
    /// How it behaves.
    pub settings: Settings,
    /// What the request itself says of `settings.egress`. A snapshot's source decides the rest.
    pub egress: PolicyChange,
    /// The volumes to mount. Without this, a snapshot passes on those of its source.
    pub volumes: Option<Vec<VolumeRequest>>,
    /// Present if the client may send it again.
    pub idempotency_key: Option<IdempotencyKey>,
}

/// The images of a sandbox that boots without a template.
#[derive(Clone, Debug, Default)]
pub struct ColdStart {
    /// The root disk: a ready template of this name, or else an image in a registry.
    pub image: String,
    /// A login for that registry.
    pub credentials: Option<Credentials>,
    /// The root disk's size in MiB.
    pub disk_mib: Option<u64>,
    /// Further disks.
    pub drives: Vec<AttachedDrive>,
}

/// An image mounted beside the root disk.
#[derive(Clone, Debug)]
pub struct AttachedDrive {
    /// Unique within the sandbox.
    pub id: String,
    /// As in [`ColdStart::image`].
    pub image: String,
    /// A login for that registry.
    pub credentials: Option<Credentials>,
    /// Whether the guest may only read it.
    pub read_only: bool,
    /// An absolute path in the guest; `/mnt/<id>` if absent.
    pub mount_path: Option<String>,
}

/// A request to pause.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pause {
    /// Keep the disk alone, so that the next resume boots.
    pub disk_only: bool,
    /// Fail rather than capture a guest that does not answer.
    pub require_healthy_guest: bool,
}

/// A request to have a sandbox running.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wake {
    /// The least time until its deadline.
    pub timeout: Duration,
    /// Boot a paused sandbox from its disk and drop its saved RAM.
    pub disk_only: bool,
    /// Do so even if files that the guest had not synced are lost with its RAM.
    pub accept_loss: bool,
    /// Another size, which only a boot can give.
    pub size: SizeRequest,
    /// Replaces [`Settings::auto_pause`] when the sandbox is resumed.
    pub auto_pause: Option<bool>,
    /// Fail with a conflict if it is running already.
    pub must_be_paused: bool,
}

/// A request to fork.
#[derive(Clone, Debug, Default)]
pub struct Fork {
    /// How many children, up to [`MAX_FORKS`].
    pub count: u32,
    /// Time until each child's deadline. Without it, they inherit the parent's.
    pub timeout: Option<Duration>,
    /// Boot the children from the parent's flushed disk, without its processes.
    pub disk_only: bool,
    /// Start the children from the parent's starting state instead.
    pub fresh: Option<Fresh>,
    /// What the children run on, if that is not the parent's runtime.
    pub runtime: Option<RuntimeName>,
    /// Present if the client may send it again.
    pub idempotency_key: Option<IdempotencyKey>,
}

/// What the children of a fresh fork are made of.
#[derive(Clone, Debug, Default)]
pub struct Fresh {
    /// Absolute paths, each of which is replaced with what the parent has there.
    pub paths: Vec<String>,
    /// A template or snapshot to use in place of [`SandboxInfo::start`].
    pub start: Option<String>,
}

/// The way into a running sandbox.
#[derive(Clone)]
pub struct Route {
    /// The sandbox when the route was asked for.
    pub info: Arc<SandboxInfo>,
    /// Its agent.
    pub agent: Agent,
    /// Cancelled when this VM stops, by a pause or for good. Its connections then never end by
    /// themselves, so whoever holds one must watch this.
    pub closed: CancellationToken,
    /// Counts this as an open connection. Keep it for as long as the exchange lasts.
    pub open: Arc<ortet_net::OpenConnection>,
}

/// One reading of a guest's use of its resources.
#[derive(Clone, Debug)]
pub struct Sample {
    /// When it was taken, by the host's clock.
    pub time: Timestamp,
    /// What the guest reported.
    pub metrics: ortet_agent_client::Metrics,
}

/// What one capture cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct CaptureCost {
    /// Bytes of guest RAM read.
    pub read_bytes: u64,
    /// Bytes added to storage, for disks and RAM.
    pub stored_bytes: u64,
    /// From the freeze of user processes to their thaw.
    pub frozen: Duration,
}

/// What tells a repeat of a request from a new one.
#[derive(Clone, Debug)]
pub struct IdempotencyKey {
    /// The client's key, hashed.
    pub key: String,
    /// The request, hashed.
    pub request: String,
}
