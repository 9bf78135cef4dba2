//! Counts what each team's running sandboxes hold, and refuses what would pass a quota.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::{Quota, Size};

/// Running sandboxes and what they were given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// How many run.
    pub sandboxes: u64,
    /// Their vCPUs.
    pub vcpus: u64,
    /// Their RAM in MiB, touched or not.
    pub memory_mib: u64,
}

impl Usage {
    fn of(size: Size) -> Self {
        Self { sandboxes: 1, vcpus: size.vcpus.into(), memory_mib: size.memory_mib.into() }
    }

    fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            sandboxes: how(self.sandboxes, other.sandboxes),
            vcpus: how(self.vcpus, other.vcpus),
            memory_mib: how(self.memory_mib, other.memory_mib),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Ledger(Arc<Mutex<HashMap<String, Usage>>>);

/// One running sandbox's share, given back when dropped.
pub(crate) struct Lease {
    ledger: Ledger,
    team: String,
    size: Size,
}

impl Ledger {
    pub(crate) fn lease(&self, team: &str, size: Size, quota: Quota) -> Result<Lease> {
        let mut teams = self.0.lock();
        let usage = teams.entry(team.to_owned()).or_default();
        let asked = Usage::of(size);
        let after = usage.combine(asked, u64::saturating_add);
        for (what, asked, after, limit) in [
            ("sandboxes", asked.sandboxes, after.sandboxes, quota.sandboxes),
            ("vCPUs", asked.vcpus, after.vcpus, quota.vcpus),
            ("MiB of RAM", asked.memory_mib, after.memory_mib, quota.memory_mb),
        ] {
            match limit {
                // Clients wait on the wording below, and no wait would end this.
                Some(limit) if asked > limit => {
                    return Err(Error::Forbidden(format!(
                        "this asks for {asked} {what}, and team {team:?} has a quota of {limit}"
                    )));
                }
                Some(limit) if after > limit => return Err(Error::at_quota(team, what, limit)),
                _ => {}
            }
        }
        *usage = after;
        Ok(Lease { ledger: self.clone(), team: team.to_owned(), size })
    }

    pub(crate) fn total(&self) -> Usage {
        self.0.lock().values().fold(Usage::default(), |a, b| a.combine(*b, u64::saturating_add))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(usage) = self.ledger.0.lock().get_mut(&self.team) {
            *usage = usage.combine(Usage::of(self.size), u64::saturating_sub);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: Size = Size { vcpus: 2, memory_mib: 512 };

    #[test]
    fn a_full_quota_refuses_until_a_lease_ends_and_spares_other_teams() {
        let ledger = Ledger::default();
        let quota = Quota { vcpus: Some(3), ..Quota::default() };
        let first = ledger.lease("a", SIZE, quota).unwrap();
        let Err(Error::Exhausted(message)) = ledger.lease("a", SIZE, quota) else { panic!() };
        assert!(message.contains("maximum number of concurrent vCPUs (3)"), "{message}");
        ledger.lease("b", SIZE, quota).unwrap();
        drop(first);
        ledger.lease("a", SIZE, quota).unwrap();
        assert_eq!(ledger.total(), Usage::default());
    }

    #[test]
    fn a_sandbox_larger_than_the_whole_quota_is_not_told_to_wait() {
        let quota = Quota { memory_mb: Some(256), ..Quota::default() };
        assert!(matches!(Ledger::default().lease("a", SIZE, quota), Err(Error::Forbidden(_))));
    }
}
