use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use jiff::Timestamp;
use tokio::sync::{Mutex, mpsc};

use super::*;
use crate::cluster::Adoption;
use crate::node::Foundation;
use crate::ownership::Claim;
use crate::testing::{HOUR, Site, TEAM, blank_image, new_sandboxes, until};

fn sandboxes(site: &Site, foundation: &Foundation) -> Arc<Sandboxes> {
    sandboxes_with(site, foundation, None)
}

fn sandboxes_with(
    site: &Site,
    foundation: &Foundation,
    ownership: Option<Arc<dyn PauseSharing>>,
) -> Arc<Sandboxes> {
    let Foundation { id, records, machines, layers, capacity, meters, lifetime, .. } = foundation;
    let (table, cluster) = (Arc::new(SandboxTable::default()), Membership::default());
    let services = Services {
        node_id: id.clone(),
        layers: layers.clone(),
        config: site.config.sandbox.clone(),
        meters: meters.clone(),
        table: table.clone(),
        journal: Journal { records: records.clone(), meters: meters.clone() },
        history: foundation.history.clone(),
        capacity: capacity.clone(),
        machines: machines.clone(),
        cluster: cluster.clone(),
        summaries: Summaries {
            table,
            capacity: capacity.clone(),
            records: records.clone(),
            machines: machines.clone(),
            cluster,
        },
        ownership,
        lifetime: lifetime.clone(),
    };
    Sandboxes::new(services, &site.pool(foundation, Box::new(|_, _| false)))
}

#[test]
fn each_change_is_in_the_history_and_in_the_feed() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let sandboxes = sandboxes(&site, foundation);
        let feed = sandboxes.services.table.changes.follow();
        let id = sandboxes.launch(new_sandboxes(blank_image())).await.unwrap().id.clone();
        sandboxes.pause(TEAM, &id, Pause::default()).await.unwrap();
        while !feed.next().await.contains(&id) {}
        sandboxes.wake(TEAM, &id, Wake { timeout: HOUR, ..Wake::default() }).await.unwrap();
        sandboxes.kill(TEAM, &id).await.unwrap();

        let events = sandboxes.events(TEAM, &id).await.unwrap();
        let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
        use EventKind::{Created, Killed, Paused, Resumed};
        assert_eq!(kinds, [Created, Paused, Resumed, Killed]);
        assert_eq!(foundation.capacity.leased().sandboxes, 0);
    });
}

#[test]
fn another_team_finds_nothing() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let sandboxes = sandboxes(&site, foundation);
        let id = sandboxes.launch(new_sandboxes(blank_image())).await.unwrap().id.clone();
        assert!(matches!(sandboxes.get("other", &id), Err(Error::NotFound(_))));
        assert!(matches!(sandboxes.kill("other", &id).await, Err(Error::NotFound(_))));
        assert!(matches!(sandboxes.events("other", &id).await, Err(Error::NotFound(_))));
        assert!(site.guests.of(&id).unwrap().runs());
    });
}

/// Each claim waits until the test says whether the repository answers.
struct SlowClaims {
    begun: AtomicUsize,
    answers: Mutex<mpsc::UnboundedReceiver<bool>>,
}

fn slow_claims() -> (Arc<SlowClaims>, mpsc::UnboundedSender<bool>) {
    let (answer, answers) = mpsc::unbounded_channel();
    (Arc::new(SlowClaims { begun: AtomicUsize::new(0), answers: Mutex::new(answers) }), answer)
}

#[async_trait::async_trait]
impl PauseSharing for SlowClaims {
    async fn claim(&self, _: &str) -> Result<Option<Claim>> {
        self.begun.fetch_add(1, SeqCst);
        match self.answers.lock().await.recv().await {
            Some(true) => Ok(Some(Box::new(()))),
            _ => Err(Error::RepositoryAway("no answer".into())),
        }
    }

    async fn check(&self, _: &str) {}

    async fn publish(&self, _: &str) -> Result<bool> {
        Ok(false)
    }

    async fn take_over(&self, _: Adoption) -> Result<Option<String>> {
        Ok(None)
    }

    fn is_published(&self, _: &str) -> bool {
        true
    }
}

#[test]
fn resumes_that_wait_for_the_repository_take_no_room_and_fail_together() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let (claims, answer) = slow_claims();
        let sandboxes = sandboxes_with(&site, foundation, Some(claims.clone()));
        let id = sandboxes.launch(new_sandboxes(blank_image())).await.unwrap().id.clone();
        sandboxes.pause(TEAM, &id, Pause::default()).await.unwrap();
        let resume = || sandboxes.wake(TEAM, &id, Wake { timeout: HOUR, ..Wake::default() });
        let (first, second, ()) = tokio::join!(resume(), resume(), async {
            until("the claim has begun", || claims.begun.load(SeqCst) == 1).await;
            assert_eq!(foundation.capacity.leased().sandboxes, 0);
            answer.send(false).unwrap();
            answer.send(true).unwrap();
        });
        assert!([first, second].iter().all(|it| matches!(it, Err(Error::RepositoryAway(_)))));
        assert!(resume().await.unwrap().1, "a later request asks again, and finds the pause");
    });
}

#[test]
fn a_pause_expires_only_once_it_is_claimed() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let (claims, answer) = slow_claims();
        let sandboxes = sandboxes_with(&site, foundation, Some(claims.clone()));
        let mut request = new_sandboxes(blank_image());
        request.settings.retention = Retention::Seconds(0);
        let id = sandboxes.launch(request).await.unwrap().id.clone();
        sandboxes.pause(TEAM, &id, Pause::default()).await.unwrap();
        until("the claim has begun", || claims.begun.load(SeqCst) == 1).await;
        answer.send(false).unwrap();

        let try_again_now = sandboxes.ask(TEAM, &id, |actor| {
            actor.expiry_put_off_until = Timestamp::MIN;
            Box::pin(async { Ok(()) })
        });
        try_again_now.await.expect("it is still there, and takes requests");
        answer.send(true).unwrap();
        until("it has ended", || sandboxes.get(TEAM, &id).is_err()).await;
        let events = sandboxes.events(TEAM, &id).await.unwrap();
        assert_eq!(events.last().unwrap().kind, EventKind::Expired);
    });
}

#[test]
fn a_pause_that_lacks_a_layer_is_claimed_only_to_be_killed() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let (claims, answer) = slow_claims();
        let sandboxes = sandboxes_with(&site, foundation, Some(claims.clone()));
        let id = sandboxes.launch(new_sandboxes(blank_image())).await.unwrap().id.clone();
        sandboxes.pause(TEAM, &id, Pause::default()).await.unwrap();
        let record = serde_json::json!({"layers": [uuid::Uuid::from_u128(1)], "size": 4096});
        let lost = foundation.layers.hold(&serde_json::from_value(record).unwrap());
        let damage = sandboxes.ask(TEAM, &id, |actor| {
            let snapshot = Snapshot { disks: vec![lost], ..blank_image() };
            actor.state = actor::State::Paused(Arc::new(snapshot));
            Box::pin(async { Ok(()) })
        });
        damage.await.unwrap();

        (0..3).for_each(|_| answer.send(true).unwrap());
        assert!(sandboxes.wake(TEAM, &id, Wake::default()).await.is_err());
        assert!(sandboxes.set_retention(TEAM, &id, Retention::Forever).await.is_err());
        assert_eq!(claims.begun.load(SeqCst), 0);
        sandboxes.kill(TEAM, &id).await.unwrap();
    });
}
