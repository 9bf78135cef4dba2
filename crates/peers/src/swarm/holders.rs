//! Which peers hold a layer, as the directory last said.
//!
//! Only the first read of a layer waits for the directory. Later ones use what is known, and have
//! it refreshed behind them. Layers that are wanted at the same time share one question.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::peer::Peer;
use super::wire::Address;
use crate::PeerDirectory;

const REFRESH_AFTER: Duration = Duration::from_secs(2);
const FORGET_AFTER: Duration = Duration::from_secs(60);
const MAX_LAYERS_ASKED: usize = 256;
const MAX_PEERS_OF_LAYER: usize = 8;

pub(crate) struct Holders {
    directory: Arc<dyn PeerDirectory>,
    own_address: String,
    timeout: Duration,
    /// Each node prefers peers in an order of its own, which spreads the load.
    order: RandomState,
    asking: tokio::sync::Mutex<()>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    wanted: HashSet<u64>,
    layers: HashMap<u64, (Instant, Vec<Arc<Peer>>)>,
    /// By address.
    peers: HashMap<String, Arc<Peer>>,
}

impl Known {
    fn of(&self, layer: u64, max_age: Duration) -> Option<Vec<Arc<Peer>>> {
        let (asked, peers) = self.layers.get(&layer)?;
        (asked.elapsed() < max_age).then(|| peers.clone())
    }

    fn peer(&mut self, address: &str) -> Option<Arc<Peer>> {
        if !self.peers.contains_key(address) {
            self.peers.insert(address.into(), Arc::new(Peer::new(Address::parse(address)?)));
        }
        self.peers.get(address).cloned()
    }
}

impl Holders {
    pub fn new(directory: Arc<dyn PeerDirectory>, own_address: String, timeout: Duration) -> Self {
        let (order, asking, known) = Default::default();
        Self { directory, own_address, timeout, order, asking, known }
    }

    /// The peers to ask for a layer, in order.
    pub async fn of(self: &Arc<Self>, layer: u64) -> Vec<Arc<Peer>> {
        let stale = {
            let mut known = self.known.lock();
            if let Some(peers) = known.of(layer, REFRESH_AFTER) {
                return peers;
            }
            known.wanted.insert(layer);
            known.of(layer, FORGET_AFTER)
        };
        let refresh = tokio::spawn(self.clone().refresh());
        if let Some(peers) = stale {
            return peers;
        }
        let _ = timeout(self.timeout, refresh).await;
        self.known.lock().of(layer, FORGET_AFTER).unwrap_or_default()
    }

    async fn refresh(self: Arc<Self>) {
        let _only_asker = self.asking.lock().await;
        let layers: Vec<_> =
            self.known.lock().wanted.iter().take(MAX_LAYERS_ASKED).copied().collect();
        if layers.is_empty() {
            return;
        }
        let answer = timeout(self.timeout, self.directory.holders(&layers)).await;
        let mut holders = answer.unwrap_or_default();
        holders.retain(|holder| holder.address != self.own_address);
        holders.sort_by_cached_key(|holder| self.order.hash_one(&holder.address));

        let mut known = self.known.lock();
        for layer in layers {
            let holders = holders.iter().filter(|holder| holder.layers.contains(&layer));
            let peers = holders.filter_map(|holder| known.peer(&holder.address));
            let peers = peers.take(MAX_PEERS_OF_LAYER).collect();
            known.layers.insert(layer, (Instant::now(), peers));
            known.wanted.remove(&layer);
        }
        known.layers.retain(|_, (asked, _)| asked.elapsed() < FORGET_AFTER);
        known.peers.retain(|_, peer| Arc::strong_count(peer) > 1 || peer.is_backed_off());
    }
}
