use super::*;
use crate::{Error, Pause};

#[test]
fn a_pause_ends_the_guest_and_a_resume_has_its_memory_and_disk() {
    Site::new().serve(async |server| {
        let id = server.create().await;
        server.node.sandboxes.pause(TEAM, &id, Pause::default()).await.unwrap();
        assert!(server.guests.of(&id).is_none());
        assert_eq!(server.counted_as_running(), 0);
        let guest = server.resume(&id, false).await.unwrap();
        assert!(guest.runs());
        assert_eq!(guest.read(), (1, 2));
    });
}

#[test]
fn a_fork_begins_as_its_parent_and_then_goes_its_own_way() {
    Site::new().serve(async |server| {
        let id = server.create().await;
        let child = server.fork(&id, false).await.unwrap();
        assert_eq!(child.read(), (1, 2));
        child.write((3, 4));
        assert_eq!(server.guest(&id).read(), (1, 2));
        assert!(child.runs() && server.guest(&id).runs());
    });
}

#[test]
fn a_rollback_brings_back_the_snapshot() {
    Site::new().serve(async |server| {
        let id = server.create().await;
        let snapshot = server.node.snapshots.take(TEAM, &id, None, false, None).await.unwrap();
        let before = server.guest(&id);
        before.write((3, 4));
        server.node.snapshots.roll_back(TEAM, &id, &snapshot.id, HOUR).await.unwrap();
        assert!(!before.runs());
        assert_eq!(server.guest(&id).read(), (1, 2));
    });
}

#[test]
fn a_sandbox_pauses_at_its_deadline() {
    Site::new().serve(async |server| {
        let id = server.create().await;
        server.expire(&id).await;
        assert!(server.guests.of(&id).is_none());
        assert_eq!(server.resume(&id, false).await.unwrap().read(), (1, 2));
    });
}

#[test]
fn an_exit_is_blamed_as_the_runtime_says_and_leaves_the_disk() {
    Site::new().serve(async |server| {
        let id = server.create().await;
        server.guest(&id).end(EventKind::OomKill, Blame::Guest);
        server.until_at_rest(&id).await;
        let expected = [(EventKind::OomKill, Blame::Guest), (EventKind::Paused, Blame::Guest)];
        assert_eq!(server.mishaps(&id).await, expected);
        assert!(matches!(server.resume(&id, false).await, Err(Error::Conflict(_))));
        assert_eq!(server.resume(&id, true).await.unwrap().read(), (0, 2));
    });
}

#[test]
fn the_next_server_adopts_what_runs_and_reports_what_has_ended() {
    let site = Site::new();
    let (kept, ended) = site.serve(async |server| (server.create().await, server.create().await));
    site.guests.of(&ended).unwrap().end(EventKind::VmmExit, Blame::Platform);
    site.serve(async |server| {
        assert_eq!(server.fork(&kept, false).await.unwrap().read(), (1, 2));
        assert_eq!(server.mishaps(&kept).await, []);
        server.until_at_rest(&ended).await;
        assert_eq!(server.mishaps(&ended).await[0], (EventKind::VmmExit, Blame::Platform));
        assert_eq!(server.resume(&ended, true).await.unwrap().read(), (0, 2));
    });
}

#[test]
fn an_untrusted_disk_and_a_runtime_that_the_node_lacks_are_refused() {
    Site::new().serve(async |server| {
        let mut image = blank_image();
        image.layout.trusted = false;
        assert!(matches!(server.launch(image.clone()).await, Err(Error::Invalid(_))));
        image.layout.runtime = RuntimeName::Vm;
        let refused = server.launch(image).await;
        assert!(matches!(refused, Err(Error::Unfit { class, .. }) if class == "vm"));
    });
}
