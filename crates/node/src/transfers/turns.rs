//! Turns at exporting and importing, which take disk that no quota counts.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Context, Result};

const TRANSFERS_OF_A_TEAM: usize = 4;

pub(crate) struct TransferTurns {
    teams: Mutex<HashMap<String, Arc<Semaphore>>>,
    unpacking: Arc<Semaphore>,
}

impl TransferTurns {
    pub(crate) fn new() -> Self {
        Self { teams: Mutex::default(), unpacking: Arc::new(Semaphore::new(1)) }
    }

    /// A slow client holds up only its own team.
    pub(crate) async fn transfer(&self, team: &str) -> Result<OwnedSemaphorePermit> {
        let new = || Arc::new(Semaphore::new(TRANSFERS_OF_A_TEAM));
        let turns = self.teams.lock().entry(team.to_owned()).or_insert_with(new).clone();
        turns.acquire_owned().await.doing("wait for the team's other transfers")
    }

    /// One import at a time, so that no two count on the same room.
    pub(super) async fn unpack(&self) -> Result<OwnedSemaphorePermit> {
        self.unpacking.clone().acquire_owned().await.doing("wait for another import")
    }
}
