//! Diffs of sandboxes on two nodes. One node publishes its sandbox's disks for a moment, and the
//! other reads from them only what it needs.

use std::time::{Duration, SystemTime};

use ortet_store::Kind::Claim as CLAIM;

use super::Diffs;
use super::states::{SideKind, State};
use crate::error::{Context, Error, Result};
use crate::meters::Operation;
use crate::random;
use crate::records::{LoanRecord, Versioned};

/// After this a collection removes a loan that no node has taken.
const RECORD_LIFE: Duration = Duration::from_secs(3600);
const PREFIX: &str = "loan";

impl Diffs {
    /// Publishes a sandbox's disks as they are now, and gives the name of the loan.
    pub async fn lend(&self, team: &str, id: &str) -> Result<String> {
        let repository =
            self.repository.as_ref().ok_or("it has none").doing("use its repository")?;
        let State { side, disks } = Box::pin(self.state(team, id, Operation::Diff)).await?;
        let (team, sandbox, is_whole) = (team.to_owned(), side.id, side.is_whole);
        let record = Versioned(LoanRecord { team, sandbox, snapshot: disks.record(), is_whole });
        let name = format!("{PREFIX}{}", random::id());
        let (key, expiry) = (name.clone(), Some(SystemTime::now() + RECORD_LIFE));
        let mut stopwatch = self.meters.stopwatch(Operation::Diff);
        repository
            .call_bulk(move |to| to.put(CLAIM, &key, None, &record, &disks.disks, expiry))
            .await?;
        stopwatch.lap("publish");
        Ok(name)
    }

    /// Takes a loan, which can be done once.
    pub(super) async fn borrow(&self, team: &str, id: &str, loan: &str) -> Result<State> {
        let missing = || Error::no_sandbox(id);
        let is_loan = loan.strip_prefix(PREFIX).is_some_and(random::is_id);
        let repository = self.repository.as_ref().filter(|_| is_loan).ok_or_else(missing)?;
        let name = loan.to_owned();
        let found =
            repository.call(move |from| from.get::<Versioned<LoanRecord>>(CLAIM, &name)).await?;
        let ortet_store::Record { body: Versioned(body), version, layers: _layers, .. } =
            found.ok_or_else(missing)?;
        if body.team != team || body.sandbox != id {
            return Err(missing());
        }
        let (disks, name) = (body.snapshot.load(&self.layers)?, loan.to_owned());
        if let Err(error) = repository.call(move |from| from.delete(CLAIM, &name, &version)).await {
            tracing::warn!(%error, "a sandbox's lent disks are left for a collection");
        }
        Ok(State::new(SideKind::Sandbox, body.sandbox, (disks, body.is_whole)))
    }
}
