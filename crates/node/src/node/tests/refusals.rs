//! Guests whose memory cannot be captured.

use super::*;
use crate::runtime::fake::UNRESTORABLE;
use crate::{Error, Pause};

const WHY: &str = "process 7 has an io_uring";
const REFUSED: (EventKind, Blame) = (EventKind::CaptureRefused, Blame::Guest);
const PAUSED: (EventKind, Blame) = (EventKind::Paused, Blame::Guest);

async fn create_stubborn(server: &Server<'_>) -> String {
    let id = server.create().await;
    server.guest(&id).refuse_captures(Some(WHY));
    id
}

#[test]
fn a_refused_capture_says_why_and_loses_nothing() {
    Site::new().serve(async |server| {
        let id = create_stubborn(server).await;
        let fork = server.fork(&id, false).await;
        assert!(matches!(fork, Err(Error::NotCapturable { message, .. }) if message == WHY));
        let pause = server.node.sandboxes.pause(TEAM, &id, Pause::default()).await;
        assert!(matches!(pause, Err(Error::NotPaused(message)) if message == WHY));
        assert_eq!(server.mishaps(&id).await, [REFUSED, REFUSED]);
        assert!(server.guest(&id).runs());

        assert_eq!(server.fork(&id, true).await.unwrap().read(), (0, 2));
        server.guest(&id).refuse_captures(None);
        assert_eq!(server.fork(&id, false).await.unwrap().read(), (1, 2));
    });
}

#[test]
fn a_pause_that_could_never_be_resumed_is_refused() {
    Site::new().serve(async |server| {
        let id = server.create().await;
        server.guest(&id).write((UNRESTORABLE, 2));
        let pause = server.node.sandboxes.pause(TEAM, &id, Pause::default()).await;
        assert!(matches!(pause, Err(Error::NotPaused(message)) if message.contains("unlucky")));
        assert_eq!(server.mishaps(&id).await, [REFUSED]);
        assert!(server.guest(&id).runs());
        assert_eq!(server.guest(&id).read(), (UNRESTORABLE, 2));
    });
}

#[test]
fn at_its_deadline_it_is_frozen_until_a_resume_even_across_a_restart() {
    let site = Site::new();
    let id = site.serve(async |server| {
        let id = create_stubborn(server).await;
        server.expire(&id).await;
        assert_eq!(server.mishaps(&id).await, [REFUSED, PAUSED]);
        assert!(!server.guest(&id).runs());
        id
    });
    site.serve(async |server| {
        // Its disk can be graded, and that leaves it frozen.
        assert_eq!(server.fork(&id, true).await.unwrap().read(), (0, 2));
        assert!(!server.guest(&id).runs());
        assert!(server.node.sandboxes.route(&id).await.is_err());
        assert_eq!(server.counted_as_running(), 2);

        let guest = server.resume(&id, false).await.unwrap();
        assert!(guest.runs() && server.node.sandboxes.route(&id).await.is_ok());
        assert_eq!(guest.read(), (1, 2));
    });
}

#[test]
fn a_frozen_sandbox_can_be_resumed_from_its_disk() {
    Site::new().serve(async |server| {
        let id = create_stubborn(server).await;
        server.expire(&id).await;
        assert_eq!(server.resume(&id, true).await.unwrap().read(), (0, 2));
        assert!(!server.node.sandboxes.get(TEAM, &id).unwrap().is_at_rest());
    });
}

#[test]
fn a_shutdown_keeps_its_disk() {
    let site = Site::new();
    let id = site.serve_until(Shutdown::PauseSandboxes, create_stubborn);
    assert!(site.guests.of(&id).is_none());
    site.serve(async |server| {
        assert_eq!(server.mishaps(&id).await, [REFUSED, PAUSED]);
        assert_eq!(server.resume(&id, false).await.unwrap().read(), (0, 2));
    });
}
