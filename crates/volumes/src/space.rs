//! What volumes take, and whether they may take more.
//!
//! Containers and other nodes write without this process seeing it. So a volume's size is what was
//! last measured, plus what the API and this node's VMs have added since.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use rustix::io::Errno;

use crate::error::{Context, Result};
use crate::{Store, Volume, tree};

/// How long an answer of the [`Quota`] is reused. It has to count all that a team stores.
const QUOTA_LIFETIME: Duration = Duration::from_secs(1);

/// After a measurement, refused writes cause no other for this many times as long as it took.
const REST_FACTOR: u32 = 4;

/// Gives the bytes that a team may still store, or `None` if it has no quota.
pub type Quota = Box<dyn Fn(&str) -> Option<u64> + Send + Sync>;

/// Counts what the API and VMs do. A container's reads and writes do not pass through the node.
#[derive(Clone, Default)]
pub struct Meters {
    pub(crate) read_bytes: Counter,
    pub(crate) written_bytes: Counter,
    pub(crate) refusals: Counter,
}

impl Meters {
    /// Adds them to a node's metrics.
    pub fn register_in(&self, all: &mut Registry) {
        let Self { read_bytes, written_bytes, refusals } = self.clone();
        all.register("volume_read_bytes", "What VMs and the API read from volumes", read_bytes);
        all.register("volume_written_bytes", "What they wrote", written_bytes);
        all.register("volume_refusals", "Their writes that found no room", refusals);
    }
}

#[derive(Default)]
pub(crate) struct Space {
    quota: OnceLock<Quota>,
    teams: Mutex<HashMap<String, Team>>,
}

#[derive(Default)]
struct Team {
    /// By the volume's id.
    sizes: HashMap<String, u64>,
    /// What its volumes may take together, and when the quota said so.
    ceiling: Option<(u64, Instant)>,
    is_being_measured: bool,
    rests_until: Option<Instant>,
}

impl Space {
    fn with<T>(&self, team: &str, work: impl FnOnce(&mut Team) -> T) -> T {
        work(self.teams.lock().entry(team.to_owned()).or_default())
    }

    pub(crate) fn forget(&self, team: &str, id: &str) {
        self.with(team, |team| {
            team.sizes.remove(id);
            team.ceiling = None;
        });
    }
}

impl Store {
    /// Sets the teams' quotas, once. Until then, there are none.
    pub fn limit_by(&self, quota: Quota) {
        self.space.quota.get_or_init(|| quota);
    }

    /// What a team's volumes take, as far as is known. This does not block.
    pub fn bytes_of(&self, team: &str) -> u64 {
        let teams = self.space.teams.lock();
        teams.get(team).map_or(0, |team| team.sizes.values().sum())
    }

    /// Measures each of a team's volumes, and gives the sizes by id.
    pub fn measure(&self, team: &str) -> Result<HashMap<String, u64>> {
        let mut sizes = HashMap::new();
        for (name, id) in self.list(team)? {
            let measured = File::open(self.tree(&id)).and_then(|tree| tree::measure(&tree));
            sizes.insert(id, measured.doing(format_args!("measure the volume {name:?}"))?);
        }
        self.space.with(team, |team| (team.sizes, team.ceiling) = (sizes.clone(), None));
        Ok(sizes)
    }

    /// What can be written to the store's filesystem without touching the reserve.
    pub fn free_bytes(&self) -> io::Result<u64> {
        let usage = rustix::fs::statvfs(&self.options.dir)?;
        Ok(usage.f_bavail.saturating_mul(usage.f_frsize).saturating_sub(self.options.reserve_bytes))
    }

    /// What the team's quota has left.
    pub fn quota_left(&self, team: &str) -> u64 {
        let known = self.space.with(team, |team| team.ceiling);
        let known = known.filter(|(_, since)| since.elapsed() < QUOTA_LIFETIME);
        let used = self.bytes_of(team);
        let (ceiling, _) = known.unwrap_or_else(|| {
            // No lock may be held here, since the quota asks for `bytes_of`.
            let left = self.space.quota.get().and_then(|quota| quota(team));
            let ceiling = (left.unwrap_or(u64::MAX).saturating_add(used), Instant::now());
            self.space.with(team, |team| *team.ceiling.insert(ceiling))
        });
        ceiling.saturating_sub(used)
    }

    /// Finds out whether files have been deleted, unless that was done a moment ago.
    fn measure_again(&self, team: &str) {
        let began = Instant::now();
        let is_due = self.space.with(team, |team| {
            team.rests_until.is_none_or(|until| until <= began)
                && !std::mem::replace(&mut team.is_being_measured, true)
        });
        if !is_due {
            return;
        }
        if let Err(error) = self.measure(team) {
            tracing::warn!(%error);
        }
        let until = Instant::now() + began.elapsed() * REST_FACTOR;
        self.space.with(team, |it| (it.is_being_measured, it.rests_until) = (false, Some(until)));
    }
}

impl Volume {
    /// Refuses a write of `bytes` that the disk or the team's quota has no room for.
    pub(crate) fn check_room(&self, bytes: u64) -> io::Result<()> {
        let (store, team) = (&self.store, self.team());
        let fits_quota = || store.quota_left(team) >= bytes;
        if !fits_quota() {
            store.measure_again(team);
        }
        let refusal = match (fits_quota(), store.free_bytes()? >= bytes) {
            (true, true) => return Ok(()),
            (false, _) => Errno::DQUOT,
            (true, false) => Errno::NOSPC,
        };
        store.meters.refusals.inc();
        Err(refusal.into())
    }

    /// Refuses a new file or folder that there is no room for, and otherwise counts it.
    pub(crate) fn make_room_for_entry(&self) -> io::Result<()> {
        self.check_room(tree::ENTRY_BYTES).map(|()| self.has_grown(tree::ENTRY_BYTES))
    }

    pub(crate) fn has_grown(&self, bytes: u64) {
        let id = self.id().to_owned();
        self.store.space.with(self.team(), |team| *team.sizes.entry(id).or_default() += bytes);
    }
}
