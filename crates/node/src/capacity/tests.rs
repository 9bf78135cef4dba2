use std::sync::atomic::AtomicU64;

use futures_util::FutureExt;
use tempfile::TempDir;

use super::*;
use crate::Shutdown;
use crate::model::snapshot::MIB;
use crate::testing::{SIZE, TEAM, config};

/// The memory that machines use, in MiB.
impl MachineUse for AtomicU64 {
    fn private_bytes(&self) -> u64 {
        self.load(SeqCst) * MIB
    }

    fn surplus_threads(&self) -> u32 {
        0
    }
}

fn capacity(config: &Config) -> (Arc<Capacity>, Arc<AtomicU64>, TempDir) {
    let (used, dir) = (Arc::new(AtomicU64::new(0)), TempDir::new().unwrap());
    let (meters, lifetime) = (Meters::new(), Lifetime::default());
    (Capacity::open(config, dir.path(), used.clone(), &meters, &lifetime).unwrap(), used, dir)
}

#[tokio::test]
async fn a_start_is_refused_while_the_budget_is_used_up() {
    let mut config = config();
    (config.sandbox.memory_budget_mb, config.sandbox.admission_wait_seconds) = (Some(500), 0);
    let (capacity, used, _dir) = capacity(&config);
    used.store(500, SeqCst);
    assert!(matches!(capacity.admit(true).await, Err(Error::NoRoom(_))));
    assert!(!capacity.has_slack(false));
    used.store(100, SeqCst);
    assert!(capacity.admit(true).await.is_ok());
}

#[tokio::test]
async fn a_start_that_stalls_lets_the_next_one_in() {
    let (capacity, _, _dir) = capacity(&config());
    let mut turns = Vec::new();
    for _ in 0..2 * host_cpus() {
        turns.push(capacity.admit(true).await.unwrap().1);
    }
    let mut next = Box::pin(capacity.admit(true));
    assert!((&mut next).now_or_never().is_none());

    let stalled = releasing_turn_when(&mut turns[0], async {}, std::future::pending::<()>());
    assert!(stalled.now_or_never().is_none());
    assert!(next.await.is_ok());
}

#[tokio::test]
async fn a_drain_refuses_sandboxes_but_not_builds_and_a_shutdown_refuses_too() {
    let (capacity, _, _dir) = capacity(&config());
    capacity.set_draining(true);
    assert!(matches!(capacity.lease(TEAM, SIZE), Err(Error::Draining)));
    assert_eq!(capacity.leased(), Usage::default());
    assert!(capacity.lease_for_build(TEAM, SIZE).is_ok());

    capacity.set_draining(false);
    assert!(capacity.lease(TEAM, SIZE).is_ok());
    capacity.lifetime.stop(Shutdown::LeaveSandboxes).await;
    assert!(matches!(capacity.lease(TEAM, SIZE), Err(Error::ShuttingDown)));
}

#[test]
fn the_storage_quota_adds_up_what_each_keeper_charges() {
    struct Unsealed(u64);
    impl KeepsLayers for Unsealed {
        fn charge(&self, team: &str) -> Charge {
            let unsealed_bytes = if team == TEAM { self.0 * MIB } else { 0 };
            Charge { unsealed_bytes, ..Charge::default() }
        }
    }
    let mut config = config();
    config.quotas.default.storage_mb = Some(10);
    let (capacity, _, _dir) = capacity(&config);
    let quota =
        |a, b| StorageQuota::new(&capacity, vec![Arc::new(Unsealed(a)), Arc::new(Unsealed(b))]);
    assert_eq!(quota(3, 4).bytes_left(TEAM).unwrap(), 3 * MIB);
    assert!(matches!(quota(6, 4).check(TEAM), Err(Error::Exhausted(_))));
    assert!(quota(6, 4).check("other").is_ok());
}
