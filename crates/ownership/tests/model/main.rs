//! Runs two nodes and a repository through seeded histories of requests, power cuts and outages.
//!
//! The nodes perform what [`ortet_ownership::Ownership::step`] returns, one effect at a time. A
//! history fails if an acknowledged pause is lost or runs twice. To see one, print its `World`
//! after each event of `history`.

mod faults;
mod node;
mod released;
mod repository;
mod world;

use ortet_ownership::Stage;

use self::faults::{Removed, Write};
use self::world::{Violation, history};

const HISTORIES: u64 = 200_000;

const WRITES: [Write; 5] = [
    Write::Own(Stage::Reserved),
    Write::Own(Stage::Open),
    Write::Own(Stage::Withdrawn),
    Write::Take,
    Write::Delete,
];

/// Only these two count against a protocol that lacks a part. A record that is left over does not.
fn assert_is_needed(removed: Removed) {
    let is_unsafe =
        |seed| matches!(history(seed, Some(removed)), Err(Violation::Lost | Violation::RanTwice));
    let seed = (0..HISTORIES).find(|&seed| is_unsafe(seed));
    println!("without {removed:?}, the first history to fail is {seed:?}");
    assert!(seed.is_some(), "no history fails without {removed:?}");
}

#[test]
fn no_acknowledged_pause_is_lost_and_none_runs_twice() {
    for seed in 0..HISTORIES {
        assert_eq!(history(seed, None), Ok(()), "in history {seed}");
    }
}

#[test]
fn every_sync_is_needed() {
    WRITES.map(Removed::SyncBefore).into_iter().for_each(assert_is_needed);
}

#[test]
fn the_condition_of_every_write_is_needed() {
    WRITES.map(Removed::ConditionOf).into_iter().for_each(assert_is_needed);
}

#[test]
fn every_other_fence_is_needed() {
    [
        Removed::Reservation,
        Removed::Withdrawal,
        Removed::WaitForAnswer,
        Removed::CheckOfStage,
        Removed::CheckOfNode,
        Removed::CheckOfPause,
        Removed::CheckOfRepository,
        Removed::MarkOfReservation,
        Removed::AtomicAdoption,
    ]
    .into_iter()
    .for_each(assert_is_needed);
}
