//! The values of each team's secrets, for keeping them out of histories.
//!
//! A value stays in its team's mask until the server stops, also once it has been replaced.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ortet_history::SharedMask;

use super::Secrets;

/// The least time between two background reads of a team's secrets.
const FRESH_FOR: Duration = Duration::from_secs(30);
/// A longer value is masked only as it is, and not in its encodings.
const LONGEST_ENCODED: usize = 512;

#[derive(Default)]
pub(super) struct TeamMask {
    mask: SharedMask,
    asked_at: Option<Instant>,
}

impl Secrets {
    pub(crate) fn mask(&self, team: &str) -> SharedMask {
        self.masks.lock().entry(team.into()).or_default().mask.clone()
    }

    /// Reads the team's secrets in the background, unless that was done a moment ago.
    pub(crate) fn keep_mask_fresh(self: &Arc<Self>, team: &str) {
        let mut masks = self.masks.lock();
        let is_stale = |it: &&mut TeamMask| it.asked_at.is_none_or(|at| at.elapsed() > FRESH_FOR);
        if let Some(stale) = masks.get_mut(team).filter(is_stale) {
            stale.asked_at = Some(Instant::now());
            let (secrets, team) = (self.clone(), team.to_owned());
            tokio::spawn(async move { secrets.refresh_mask(&team).await });
        }
    }

    /// If the secrets cannot be read, the mask stays as it is.
    pub(crate) async fn refresh_mask(&self, team: &str) {
        let Ok(vault) = self.copies.current(team).await else { return };
        for value in vault.secrets.iter().flat_map(|it| self.copies.vaults.unseal(team, it)) {
            self.add_to_mask(team, value.expose());
        }
    }

    pub(super) fn add_to_mask(&self, team: &str, value: &str) {
        let encoded = (value.len() <= LONGEST_ENCODED).then(|| ortet_egress::spellings(value));
        let mask = self.mask(team);
        let mut mask = mask.write();
        mask.add(value.trim());
        encoded.iter().flatten().for_each(|text| mask.add(text));
    }
}
