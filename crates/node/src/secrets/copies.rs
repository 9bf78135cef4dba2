//! Keeps the secrets of the teams in use in memory, still encrypted, so that a guest's request
//! does not wait for the repository.
//!
//! Every read and write of a team's vault takes the team's turn, and leaves its result as the copy.
//! So a copy never goes back to an older state.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::vaults::Vaults;
use crate::error::{Error, Result, to_completion};
use crate::lifetime::Lifetime;
use crate::records::VaultRecord;
use crate::repository::LOOKUP_LIMIT;

/// How long another node's change takes to get here, apart from one read.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// How long a copy serves while the repository is away. A node that is cut off from it must not
/// use a deleted secret for ever.
pub(super) const OLDEST_COPY: Duration = Duration::from_secs(300);
/// A copy is dropped when no request has needed it for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(600);
/// The least time between two reads for guests that ask for a secret which does not exist.
const MISS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Team {
    turn: tokio::sync::Mutex<()>,
    /// Present while a task refreshes the copy.
    in_use: Mutex<Option<InUse>>,
}

struct InUse {
    last_use: Instant,
    /// With the time when its read began.
    copy: Option<(Instant, Arc<VaultRecord>)>,
}

impl Team {
    fn copy(&self) -> Option<(Instant, Arc<VaultRecord>)> {
        self.in_use.lock().as_ref()?.copy.clone()
    }

    fn keep(&self, began: Instant, vault: VaultRecord) -> Arc<VaultRecord> {
        let vault = Arc::new(vault);
        if let Some(in_use) = &mut *self.in_use.lock() {
            in_use.copy = Some((began, vault.clone()));
        }
        vault
    }
}

pub(super) struct Copies {
    pub vaults: Vaults,
    pub failed_refreshes: Counter,
    teams: Mutex<HashMap<String, Arc<Team>>>,
    lifetime: Lifetime,
}

impl Copies {
    pub(super) fn new(vaults: Vaults, lifetime: &Lifetime) -> Arc<Self> {
        let (failed_refreshes, teams) = Default::default();
        Arc::new(Self { vaults, failed_refreshes, teams, lifetime: lifetime.clone() })
    }

    fn team(&self, name: &str) -> Arc<Team> {
        self.teams.lock().entry(name.into()).or_default().clone()
    }

    /// The team's copy, if it has one that may be used. From now on it is kept up to date.
    pub(super) fn recent(self: &Arc<Self>, name: &str) -> Option<Arc<VaultRecord>> {
        let (team, now) = (self.team(name), Instant::now());
        let mut in_use = team.in_use.lock();
        let in_use = in_use.get_or_insert_with(|| {
            self.lifetime.spawn_until_stopped(self.clone().refresh_while_in_use(name.into()));
            InUse { last_use: now, copy: None }
        });
        in_use.last_use = now;
        in_use.copy.clone().filter(|(read_at, _)| now - *read_at < OLDEST_COPY).map(|it| it.1)
    }

    /// The vault, with every change that any node has made before this call.
    pub(super) async fn current(&self, name: &str) -> Result<Arc<VaultRecord>> {
        in_time(self.read(name, Duration::ZERO)).await
    }

    /// The same for a guest, which can ask without end.
    pub(super) async fn current_for_guest(&self, name: &str) -> Result<Arc<VaultRecord>> {
        in_time(self.read(name, MISS_INTERVAL)).await
    }

    /// See [`Vaults::edit`]. It goes on if its caller stops waiting, so that the copy follows.
    pub(super) async fn edit<T: Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        change: impl Fn(&Vaults, &mut VaultRecord) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let (this, team, name) = (self.clone(), self.team(name), name.to_owned());
        to_completion(in_time(async move {
            let _turn = team.turn.lock().await;
            let (vaults, began) = (&this.vaults, Instant::now());
            let (vault, outcome) = vaults.edit(&name, |vault| change(vaults, vault)).await?;
            team.keep(began, vault);
            Ok(outcome)
        }))
        .await
    }

    /// Callers that wait together share one read, which begins at least `interval` after the last.
    pub(super) async fn read(&self, name: &str, interval: Duration) -> Result<Arc<VaultRecord>> {
        let (team, asked_at) = (self.team(name), Instant::now());
        // Not during the team's turn, or guests could hold up a rotation.
        if let Some((read_at, _)) = team.copy().filter(|it| it.0 + interval > asked_at) {
            sleep_until(read_at + interval).await;
        }
        let _turn = team.turn.lock().await;
        if let Some((_, vault)) = team.copy().filter(|(read_at, _)| *read_at > asked_at) {
            return Ok(vault);
        }
        let began = Instant::now();
        Ok(team.keep(began, self.vaults.read(name).await?))
    }

    async fn refresh_while_in_use(self: Arc<Self>, name: String) {
        let (team, mut is_failing) = (self.team(&name), false);
        loop {
            sleep(REFRESH_INTERVAL).await;
            if team.in_use.lock().take_if(|it| it.last_use.elapsed() > IDLE_LIMIT).is_some() {
                return;
            }
            // Without a time limit, so that an outage ties up one of the repository's workers only.
            let outcome = self.read(&name, Duration::ZERO).await;
            if let Err(error) = &outcome {
                self.failed_refreshes.inc();
                if !is_failing {
                    tracing::warn!(team = name, %error, "cannot read a team's secrets again");
                }
            }
            is_failing = outcome.is_err();
        }
    }

    /// Makes a team's copy seem older.
    #[cfg(test)]
    pub(super) fn age(&self, name: &str, by: Duration) {
        let team = self.team(name);
        team.in_use.lock().as_mut().unwrap().copy.as_mut().unwrap().0 -= by;
    }
}

pub(super) async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| {
        let seconds = LOOKUP_LIMIT.as_secs();
        Error::RepositoryAway(format!("the repository did not answer in {seconds} s"))
    };
    timeout(LOOKUP_LIMIT, work).await.map_err(late)?
}
