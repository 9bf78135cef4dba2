//! Permission for a flow to exist, which lasts only while the policy allows it.

use std::net::SocketAddrV4;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::Relay;
use crate::rules::{Greeting, Target};
use crate::uplink::Uplink;

/// A share of the sandbox's connections and of the node's.
pub(super) struct Slot {
    _sandbox: OwnedSemaphorePermit,
    _node: Option<OwnedSemaphorePermit>,
}

impl Slot {
    pub fn take(relay: &Relay) -> Option<Self> {
        let node = relay
            .uplink
            .as_ref()
            .map(|uplink| uplink.slots.clone().try_acquire_owned())
            .transpose();
        Some(Self { _sandbox: relay.slots.clone().try_acquire_owned().ok()?, _node: node.ok()? })
    }
}

pub(super) struct Permit {
    relay: Arc<Relay>,
    pub uplink: Arc<Uplink>,
    pub target: Mutex<Target>,
}

impl Permit {
    /// Gives a permit for a flow to `to`, or the reason why not.
    pub fn ask(
        relay: &Arc<Relay>,
        to: SocketAddrV4,
        greeting: Greeting,
    ) -> Result<Self, &'static str> {
        let uplink = relay.uplink.clone().ok_or("egress is off")?;
        let target = Target { to, names: relay.resolver.names_of(*to.ip()), greeting };
        if !relay.rules().permits(&target) {
            return Err("the policy forbids it");
        }
        if !uplink.admits(to) {
            return Err("it is closed to all guests");
        }
        Ok(Self { relay: relay.clone(), uplink, target: Mutex::new(target) })
    }

    /// Whether the policy of this moment allows the flow. Ask before passing anything on.
    pub fn holds(&self) -> bool {
        self.relay.rules().permits(&self.target.lock())
    }

    /// Whether the server name in the flow's first bytes can change the decision.
    pub fn asks_name(&self) -> bool {
        self.relay.rules().asks_name(*self.target.lock().to.ip())
    }

    /// Completes when a new policy forbids the flow.
    pub async fn revoked(&self) {
        let mut changes = self.relay.rules.subscribe();
        while self.holds() && changes.changed().await.is_ok() {}
    }
}
