//! Idle sandboxes that are set aside.

use std::time::Instant;

use super::*;
use crate::model::snapshot::MIB;
use crate::{Error, Pause, SetAside};

const BUDGET_MIB: u64 = 1000;

fn site(when: SetAside) -> Site {
    let mut site = Site::new();
    let config = &mut site.config.sandbox;
    (config.set_aside, config.set_aside_after_seconds) = (when, 0);
    config.memory_budget_mb = Some(BUDGET_MIB);
    site
}

impl Server<'_> {
    async fn create_aside(&self, next_timer: Option<Duration>) -> String {
        let id = self.create().await;
        self.guest(&id).idle(next_timer);
        self.until_aside(&id).await;
        id
    }

    async fn until_aside(&self, id: &str) {
        let is_aside = || self.node.sandboxes.is_set_aside(id) && self.guests.of(id).is_none();
        until("it is set aside", is_aside).await;
    }

    async fn reach(&self, id: &str) -> Result<Guest> {
        self.node.sandboxes.route(id).await.map(|_| self.guest(id))
    }

    async fn kinds(&self, id: &str) -> Vec<EventKind> {
        let events = self.node.sandboxes.events(TEAM, id).await.unwrap();
        events.iter().map(|event| event.kind).collect()
    }
}

#[test]
fn it_counts_as_running_through_a_restart_and_only_traffic_brings_it_back() {
    let site = site(SetAside::Always);
    let id = site.serve(async |server| server.create_aside(None).await);
    let since = Instant::now();
    site.serve(async |server| {
        let sandboxes = &server.node.sandboxes;
        sandboxes.set_timeout(TEAM, &id, 2 * HOUR).await.unwrap();
        sandboxes.metrics(TEAM, &id).await.unwrap();
        let (info, resumed) = sandboxes.wake(TEAM, &id, Wake::default()).await.unwrap();
        assert!(!resumed && !info.is_at_rest() && sandboxes.is_set_aside(&id));
        assert_eq!(server.counted_as_running(), 1);

        let away = since.elapsed();
        let guest = server.reach(&id).await.unwrap();
        assert!(guest.runs() && guest.ahead() >= away);
        assert_eq!(guest.read(), (1, 2));
        assert_eq!(server.kinds(&id).await, [EventKind::Created]);
    });
}

#[test]
fn it_is_forked_paused_and_deleted_without_a_machine_of_its_own() {
    site(SetAside::Always).serve(async |server| {
        let (id, other) = tokio::join!(server.create_aside(None), server.create_aside(None));
        let since = Instant::now();
        assert_eq!(server.fork(&id, true).await.unwrap().read(), (0, 2));
        assert_eq!(server.fork(&id, false).await.unwrap().read(), (1, 2));
        assert!(server.node.sandboxes.is_set_aside(&id));

        let away = since.elapsed();
        server.node.sandboxes.pause(TEAM, &id, Pause::default()).await.unwrap();
        server.node.sandboxes.kill(TEAM, &other).await.unwrap();
        assert_eq!(server.counted_as_running(), 2);
        let guest = server.resume(&id, false).await.unwrap();
        assert!(guest.read() == (1, 2) && guest.ahead() >= away);
    });
}

#[test]
fn its_deadline_and_a_shutdown_pause_it() {
    let site = site(SetAside::Always);
    let ids = site.serve_until(Shutdown::PauseSandboxes, async |server| {
        let (one, other) = tokio::join!(server.create_aside(None), server.create_aside(None));
        server.expire(&one).await;
        [one, other]
    });
    site.serve(async |server| {
        for id in ids {
            assert_eq!(server.resume(&id, false).await.unwrap().read(), (1, 2));
            assert_eq!(server.mishaps(&id).await, []);
        }
    });
}

#[test]
fn work_a_connection_a_near_timer_or_a_refused_capture_keeps_it_where_it_is() {
    site(SetAside::Always).serve(async |server| {
        let mut ids = Vec::new();
        for _ in 0..4 {
            ids.push(server.create().await);
        }
        let open = server.node.sandboxes.route(&ids[1]).await.unwrap();
        server.guest(&ids[1]).idle(None);
        server.guest(&ids[2]).idle(Some(Duration::from_secs(1)));
        server.guest(&ids[3]).refuse_captures(Some("no"));
        server.guest(&ids[3]).idle(None);
        // The oldest are asked first.
        server.create_aside(Some(HOUR)).await;
        for id in &ids {
            assert_eq!(server.reach(id).await.unwrap().ahead(), Duration::ZERO);
            assert_eq!(server.mishaps(id).await, []);
        }
        drop(open);
        server.until_aside(&ids[1]).await;
    });
}

#[test]
fn a_start_waits_for_the_room_and_a_wake_that_finds_none_loses_nothing() {
    let mut site = site(SetAside::WhenShort);
    let id = site.serve(async |server| {
        let id = server.create().await;
        server.guest(&id).idle(None);
        server.guest(&id).grow_to(BUDGET_MIB * MIB);
        let busy = server.create().await;
        assert!(server.node.sandboxes.is_set_aside(&id));
        server.guest(&busy).grow_to(BUDGET_MIB * MIB);
        (id, busy)
    });
    site.config.sandbox.admission_wait_seconds = 0;
    site.serve(async |server| {
        let (id, busy) = id;
        assert!(matches!(server.reach(&id).await, Err(Error::NoRoom(_))));
        assert_eq!(server.mishaps(&id).await, [(EventKind::WakeFailed, Blame::Platform)]);
        server.node.sandboxes.kill(TEAM, &busy).await.unwrap();
        assert_eq!(server.reach(&id).await.unwrap().read(), (1, 2));
    });
}
