//! The replication of pauses alone: real records, layers and repository, and a map for sandboxes.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use jiff::Timestamp;
use ortet_store::Version;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::meters::Meters;
use crate::ownership::{Handover, PausedSandbox, handovers};
use crate::records::{Change, Kind as Row, SandboxRecord};
use crate::repository::RECORD_WORKERS;
use crate::testing::{Parts, SIZE, TEAM, blank_image, config, until};
use crate::{Error, Paused, RuntimeName, SandboxInfo, Settings};

const ID: &str = "isandbox";

#[derive(Default)]
struct Table {
    by_id: Mutex<HashMap<String, Shown>>,
    changes: Feed<String>,
}

impl SandboxView for Table {
    fn ids(&self) -> Vec<String> {
        self.by_id.lock().keys().cloned().collect()
    }

    fn shown(&self, id: &str) -> Shown {
        self.by_id.lock().get(id).cloned().unwrap_or(Shown::Absent)
    }
}

impl Table {
    fn show(&self, shown: Shown) {
        self.by_id.lock().insert(ID.into(), shown);
        self.changes.send(&ID.to_owned());
    }

    fn pause(&self) -> Option<PausedSandbox> {
        self.shown(ID).pause().cloned()
    }
}

struct TestNode {
    parts: Parts,
    table: Arc<Table>,
    repository: RepositoryClient,
    pauses: Pauses,
}

impl TestNode {
    fn new(name: &str, share: &Path) -> Self {
        Self::open(name, share, Parts::new(), Arc::default())
    }

    fn open(name: &str, share: &Path, parts: Parts, table: Arc<Table>) -> Self {
        let mut store = ortet_store::Config::default();
        store.backend.posix_fs.snapshot_store = Some(share.into());
        let repository = Repository::open(&store, &parts.layers, name).unwrap().unwrap();
        let (repository, (sender, mut feed)) = (RepositoryClient::new(repository), handovers());
        let sandboxes = table.clone();
        tokio::spawn(async move {
            while let Some((handover, _done)) = feed.recv().await {
                sandboxes.show(match handover {
                    Handover::Arrived(pause) => Shown::Paused(pause),
                    Handover::Left { .. } => Shown::Absent,
                });
            }
        });
        let pauses = Pauses::open(PauseServices {
            node_id: name.into(),
            repository: repository.clone(),
            sandboxes: table.clone(),
            handovers: sender,
            journal: Journal { records: parts.records.clone(), meters: Meters::new() },
            layers: parts.layers.clone(),
            runtimes: config().runtime,
            cluster: Membership::default(),
            lifetime: Lifetime::default(),
            default_retention: None,
        });
        Self { parts, table, repository, pauses: pauses.unwrap() }
    }

    /// The next server of a node that had nothing under way.
    fn restart(self, share: &Path) -> Self {
        Self::open(&self.pauses.driver.services.node_id, share, self.parts, self.table)
    }

    fn follow(&self) {
        tokio::spawn(self.pauses.clone().follow(self.table.changes.follow()));
    }

    async fn pause_and_publish(&self) {
        self.table.show(Shown::Paused(pause(None)));
        assert!(!self.pauses.publish(ID).await.unwrap() && self.pauses.is_published(ID));
    }

    /// Gives whether the sandbox is then here.
    async fn take_over(&self, team: &str) -> bool {
        let adoption = Adoption { id: ID.into(), team: team.into(), from: None, run_for: None };
        assert_eq!(self.pauses.take_over(adoption).await.unwrap(), None);
        self.table.pause().is_some()
    }

    /// Gives whether the sandbox then runs here.
    async fn resume(&self) -> bool {
        let claim = self.pauses.claim(ID).await.unwrap();
        claim.inspect(|_| self.table.show(Shown::Running)).is_some()
    }

    async fn record(&self) -> Option<(Value, Version)> {
        let found = self.repository.call(|store| store.peek(Kind::Sandbox, ID)).await;
        found.unwrap().map(|found| (found.body, found.version))
    }

    fn rows(&self) -> Vec<Value> {
        self.parts.records.all(Row::Offer).unwrap()
    }
}

fn pause(expires_at: Option<Timestamp>) -> PausedSandbox {
    let (disk_only, time_left) = (true, Duration::ZERO);
    let info = SandboxInfo {
        id: ID.into(),
        team: TEAM.into(),
        template_id: "template".into(),
        alias: None,
        parent: None,
        ancestors: Vec::new(),
        size: SIZE,
        disk_mib: 1,
        runtime: RuntimeName::Process,
        started_at: Timestamp::UNIX_EPOCH,
        end_at: Timestamp::now(),
        access_token: None,
        traffic_token: None,
        settings: Settings::default(),
        pauses_at_deadline: false,
        paused: Some(Paused {
            disk_only,
            unresponsive: false,
            crashed: false,
            expires_at,
            time_left,
        }),
        frozen: false,
        moves: 0,
        start: None,
        fork_point: None,
    };
    PausedSandbox { info: Arc::new(info), snapshot: Arc::new(blank_image()) }
}

fn two_nodes() -> (TempDir, TestNode, TestNode) {
    let share = TempDir::new().unwrap();
    let [first, second] = ["first", "second"].map(|name| TestNode::new(name, share.path()));
    (share, first, second)
}

#[tokio::test]
async fn the_repository_follows_a_pause_and_keeps_nothing_after_its_resume() {
    let (_share, node, _) = two_nodes();
    node.follow();
    node.table.show(Shown::Paused(pause(None)));
    until("it is published", || node.pauses.is_published(ID)).await;
    assert_eq!(node.record().await.unwrap().0["held"], false);

    // As after a resume that failed.
    let claim = node.pauses.claim(ID).await.unwrap().unwrap();
    assert!(!node.pauses.is_published(ID));
    assert_eq!(node.record().await.unwrap().0["held"], true);
    drop(claim);
    until("it is published again", || node.pauses.is_published(ID)).await;

    assert!(node.resume().await);
    until("its row is deleted", || node.rows().is_empty()).await;
    assert_eq!(node.record().await, None);
}

#[tokio::test]
async fn only_one_of_a_claim_and_a_takeover_gets_the_pause() {
    let (_share, first, second) = two_nodes();
    first.pause_and_publish().await;
    assert!(first.resume().await && !second.take_over(TEAM).await);

    first.pause_and_publish().await;
    assert!(!second.take_over("another team").await);
    assert!(second.take_over(TEAM).await && second.pauses.is_published(ID));
    let stored: SandboxRecord = second.parts.records.get(Row::Sandbox, ID).unwrap().unwrap();
    assert_eq!((stored.info.moves, second.rows().len()), (1, 1));
    assert!(!first.resume().await && second.resume().await);
}

#[tokio::test]
async fn a_refresh_or_a_check_ends_the_copy_of_a_pause_that_was_taken() {
    let (_share, first, second) = two_nodes();
    first.pause_and_publish().await;
    first.pauses.refresh().await.unwrap();
    assert!(second.take_over(TEAM).await);
    first.pauses.refresh().await.unwrap();
    until("the feed tells of the takeover", || first.table.pause().is_none()).await;

    assert!(first.take_over(TEAM).await);
    second.pauses.check(ID).await;
    until("the check finds the takeover", || second.table.pause().is_none()).await;
}

#[tokio::test]
async fn a_refresh_reads_no_record_that_the_feed_does_not_name() {
    let (share, node, _) = two_nodes();
    node.pause_and_publish().await;
    node.repository.call(Repository::leave).await.unwrap();
    node.pauses.refresh().await.unwrap();
    // A node that looked would find the record missing, and queue the sandbox.
    std::fs::remove_file(share.path().join("records/sandboxes").join(ID)).unwrap();
    let _no_worker =
        node.pauses.background.workers.acquire_many(BACKGROUND_WORKERS.try_into().unwrap()).await;
    node.pauses.refresh().await.unwrap();
    assert!(node.pauses.background.queued.lock().is_empty());

    *node.pauses.background.cursor.lock() = Cursor::default();
    node.pauses.refresh().await.unwrap();
    assert!(node.pauses.background.queued.lock().contains(ID));
}

#[tokio::test]
async fn a_pause_that_was_never_published_is_claimed_while_its_publication_hangs() {
    let (_share, node, _) = two_nodes();
    let (outage, hanging) = (Arc::new(tokio::sync::RwLock::new(())), Arc::new(AtomicUsize::new(0)));
    let away = outage.write().await;
    for _ in 0..RECORD_WORKERS {
        let (client, outage, hanging) = (node.repository.clone(), outage.clone(), hanging.clone());
        let hang = move |_: &Repository| {
            hanging.fetch_add(1, SeqCst);
            drop(outage.blocking_read());
            Ok(())
        };
        tokio::spawn(async move { client.call(hang).await });
    }
    until("all workers hang", || hanging.load(SeqCst) == RECORD_WORKERS).await;

    node.table.show(Shown::Paused(pause(None)));
    let publish = || node.pauses.driver.pursue(ID, Goal::Publish, Duration::ZERO);
    let mut under_way = Box::pin(publish());
    assert!(futures_util::FutureExt::now_or_never(&mut under_way).is_none());
    assert!(matches!(publish().await, Err(Error::RepositoryAway(_))), "it has the turn");
    assert!(node.resume().await);
    drop(away);
    under_way.await.unwrap();
    assert_eq!((node.record().await, node.rows()), (None, Vec::new()));
}

#[tokio::test]
async fn a_restart_remembers_an_offer_and_a_withdrawal() {
    let (share, node, _) = two_nodes();
    node.pause_and_publish().await;
    let node = node.restart(share.path());
    node.pauses.driver.states.notice_changes_at_start(&*node.table);
    assert!(node.pauses.is_published(ID));

    node.pauses.claim(ID).await.unwrap().unwrap();
    let node = node.restart(share.path());
    assert!(!node.pauses.is_published(ID));
    node.pauses.settle().await.unwrap();
    assert_eq!(node.record().await.unwrap().0["held"], false);
}

#[tokio::test]
async fn an_expiry_that_is_lifted_at_the_start_is_lifted_in_the_repository() {
    let (share, node, _) = two_nodes();
    let mut sandbox = pause(Some(Timestamp::now() + crate::testing::HOUR));
    node.table.show(Shown::Paused(sandbox.clone()));
    node.pauses.settle().await.unwrap();
    let (before, node) = (node.rows(), node.restart(share.path()));
    Arc::make_mut(&mut sandbox.info).paused.as_mut().unwrap().expires_at = None;
    node.table.show(Shown::Paused(sandbox));
    node.follow();
    until("it is published again", || node.rows() != before && node.pauses.is_published(ID)).await;
    let (record, _) = node.record().await.unwrap();
    assert_eq!(record["sandbox"]["info"]["paused"]["expires_at"], Value::Null);
}

#[tokio::test]
async fn a_pause_is_offered_anew_to_a_repository_that_was_replaced() {
    let (_share, node, _) = two_nodes();
    node.pause_and_publish().await;
    let (new_share, _, other) = two_nodes();
    let node = node.restart(new_share.path());
    assert!(!node.pauses.publish(ID).await.unwrap());
    assert!(other.take_over(TEAM).await);
}

/// The first release wrote no `reserved`. A row's `held` is `None` if it has no offer.
#[tokio::test]
async fn a_pause_that_the_first_release_left_in_any_stage_can_be_taken_over() {
    let stages = [None, Some(true), Some(false)];
    let reachable = |&(row, record): &(Option<bool>, Option<bool>)| match row {
        None => record != Some(false),
        Some(_) => record.is_some(),
    };
    let pairs = stages.into_iter().flat_map(|row| stages.map(|record| (row, record)));
    for (row_held, record_held) in pairs.filter(reachable) {
        let ((share, first, second), sandbox) = (two_nodes(), pause(None));
        let body = json!({"node": "first", "sandbox": sandbox.record(), "held": record_held});
        let write = move |store: &Repository| {
            let put = |expected| store.put(Kind::Sandbox, ID, expected, &body, &[], None);
            let mut version = None;
            if record_held.is_some() {
                version = put(None)?;
            }
            // The row is one write behind the record, if the two disagree.
            if row_held.is_some() && row_held != record_held {
                put(version.as_ref())?;
            }
            Ok((store.id()?, version.clone()))
        };
        let (repository, version) = first.repository.call(write).await.unwrap();
        let offer = row_held.map(|held| {
            json!({"repository": repository, "version": version, "held": held,
                "paused_at": sandbox.info.end_at, "content": "0".repeat(64)})
        });
        let row = Change::put(Row::Offer, ID, &json!({"id": ID, "standing": offer}));
        first.parts.records.write(vec![row]).await.unwrap();
        first.table.show(Shown::Paused(sandbox));

        let first = first.restart(share.path());
        assert!(!first.pauses.publish(ID).await.unwrap(), "{row_held:?}, {record_held:?}");
        assert!(second.take_over(TEAM).await && second.resume().await && !first.resume().await);
    }
}
