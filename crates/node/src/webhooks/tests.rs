//! The log, and a webhook's place in it. Deliveries are tested with real receivers, in `tests/sdk`.

use std::time::Duration;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use uuid::Uuid;

use super::courier::{MOST_ATTEMPTS, wait_after};
use super::message;
use super::targets::Target;
use crate::events::Blame;
use crate::lifecycle::{LifecycleEvent, LifecycleType};
use crate::records::{LifecycleQuery, ProgressRecord, Records, Subscription};
use crate::testing::{Parts, SIZE, TEAM};

async fn write(records: &Records, team: &str, count: usize, label_bytes: usize) {
    let event = |_| LifecycleEvent {
        id: Uuid::new_v4(),
        lifecycle_type: LifecycleType::Created,
        time: Timestamp::now(),
        kind: None,
        blame: Blame::Client,
        detail: String::new(),
        data: json!({"sandbox_metadata": {"label": "x".repeat(label_bytes)}}),
        sandbox_id: "sandbox".into(),
        team: team.into(),
        template_id: "template".into(),
        alias: None,
        build_id: Uuid::nil(),
        size: SIZE,
        disk_mib: 1,
        started_at: Timestamp::now(),
        stopped_at: None,
    };
    records.write((0..count).map(event).map(Into::into).collect()).await.unwrap();
}

async fn kept(records: &Records, team: &str) -> usize {
    let all = LifecycleQuery { limit: u32::MAX, ..LifecycleQuery::default() };
    records.lifecycle_events(team, all).await.unwrap().len()
}

fn since(since: Timestamp) -> Subscription {
    Subscription {
        key: "key".into(),
        team: TEAM.into(),
        since,
        types: vec![LifecycleType::Created],
    }
}

#[tokio::test]
async fn a_teams_log_is_bounded_and_pushes_out_no_other_teams_events() {
    let parts = Parts::new();
    write(&parts.records, "other", 3, 0).await;
    write(&parts.records, TEAM, 1000, 0).await;
    // In tests, a team's log has 1 MiB.
    write(&parts.records, TEAM, 20, 256 << 10).await;
    assert_eq!((kept(&parts.records, TEAM).await, kept(&parts.records, "other").await), (4, 3));
}

#[tokio::test]
async fn a_node_that_learns_late_of_a_webhook_begins_at_its_time() {
    let Parts { records, dir: _dir, .. } = Parts::new();
    write(&records, TEAM, 2, 0).await;
    let subscription = since(Timestamp::now());
    write(&records, TEAM, 3, 0).await;
    assert_eq!(records.webhook_progress(&subscription).await.unwrap().reached, 2);
    assert_eq!(records.webhook_backlog(&subscription).await.unwrap().untried, 3);
}

#[tokio::test]
async fn retries_go_with_their_events_and_numbers_go_on_after_all_are_forgotten() {
    let Parts { records, dir: _dir, .. } = Parts::new();
    let subscription = since(Timestamp::UNIX_EPOCH);
    write(&records, TEAM, 100, 0).await;
    let progress = ProgressRecord { reached: 100, ..ProgressRecord::default() };
    let failed = (1..=100).map(|number| (number, Some((1, Timestamp::UNIX_EPOCH)))).collect();
    let progress = records.finish_webhook_round(&subscription, progress, failed).await.unwrap();
    records.prune_lifecycle(Timestamp::UNIX_EPOCH).await.unwrap();
    assert_eq!(records.webhook_backlog(&subscription).await.unwrap().retries, 100);

    records.prune_lifecycle(Timestamp::MAX).await.unwrap();
    assert_eq!(kept(&records, TEAM).await, 0);
    let progress = records.finish_webhook_round(&subscription, progress, vec![]).await.unwrap();
    assert_eq!(progress.dropped, 100);
    write(&records, TEAM, 1, 0).await;
    let round = records.webhook_round(&subscription, progress.reached).await.unwrap();
    assert_eq!((round.new[0].number, round.next_due), (101, None));

    records.forget_webhooks(TEAM, &[]).await.unwrap();
    assert_eq!(records.webhook_progress(&subscription).await.unwrap().dropped, 0);
}

#[test]
fn an_event_is_tried_for_a_day_and_then_given_up() {
    let all: Duration = (1..=MOST_ATTEMPTS).map_while(wait_after).sum();
    assert_eq!((all.as_secs() / 3600, wait_after(MOST_ATTEMPTS)), (24, None));
}

#[test]
fn the_signature_is_the_hash_of_the_secret_and_the_body() {
    // SHA-256 of "abc", from FIPS 180.
    let expected = ("e2b-signature", "ungWv48Bz+pBQUDeXa4iI7ADYaOWF3qctBD/YfIAFa0".to_owned());
    assert!(message::headers(Uuid::nil(), "a", "bc").contains(&expected));
}

#[test]
fn every_spelling_of_an_address_is_checked_as_that_address() {
    for host in ["127.1", "0x7f000001", "2130706433", "0177.0.0.1.", "LOCALHOST.", "a.localhost"] {
        assert_eq!(Target::parse(&format!("http://{host}/")).unwrap().host, "127.0.0.1", "{host}");
    }
    for url in ["http://[::1]/", "file:///etc", "ftp://a.test", "http://u:p@a.test", "http://a..b"]
    {
        assert!(Target::parse(url).is_err(), "{url}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_request_names_the_host_and_port_that_are_checked(url in r"https?://[a-c0-9.:@/\\#?%]{1,16}") {
        if let Ok(Target { uri, host, port }) = Target::parse(&url) {
            prop_assert_eq!(uri.host().map(|it| it.trim_end_matches('.')), Some(&*host));
            prop_assert!(uri.port_u16().is_none_or(|it| it == port));
        }
    }
}
