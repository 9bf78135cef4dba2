//! Cuts each kind of request short at every point where it has waited for something.
//!
//! At its most talkative, a node logs the end of each stage of a start or a capture, and the start
//! and the end of each write to its records.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use ortet_api::{SandboxQuery, SandboxState, SnapshotQuery};
use reqwest::Method;
use serde_json::{Value, json};

use super::tripwire::Tripwire;
use crate::harness::{Guest, Node, Reply, Stop, in_time, until};

const FORKS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cut {
    KillServer,
    HangUp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Request {
    Create,
    Fork,
    Pause,
    Resume,
    Snapshot,
    Rollback,
    Delete,
}

/// All that one of these requests can change.
#[derive(Clone, Debug, PartialEq)]
struct State {
    subject: Option<SandboxState>,
    is_rolled_back: bool,
    other_sandboxes: usize,
    new_snapshots: usize,
}

/// A node, and a snapshot with a process in it that every sandbox here starts from.
struct Scene {
    node: Node,
    start: String,
    pid: u32,
}

impl Request {
    const ALL: [Self; 7] = [
        Self::Create,
        Self::Fork,
        Self::Pause,
        Self::Resume,
        Self::Snapshot,
        Self::Rollback,
        Self::Delete,
    ];

    fn on_the_wire(self, id: &str, start: &str) -> (Method, String, Value) {
        let post = |action, body| (Method::POST, format!("/sandboxes/{id}/{action}"), body);
        match self {
            Self::Create => (
                Method::POST,
                "/v2/sandboxes".into(),
                json!({"templateID": start, "timeout": 3600}),
            ),
            Self::Fork => post("fork", json!({"count": FORKS})),
            Self::Pause => post("pause", json!({})),
            Self::Resume => post("resume", json!({"timeout": 3600})),
            Self::Snapshot => post("snapshots", json!({})),
            Self::Rollback => post("rollback", json!({"snapshotID": start})),
            Self::Delete => (Method::DELETE, format!("/sandboxes/{id}"), json!({})),
        }
    }

    fn applied_to(self, mut state: State) -> State {
        match self {
            Self::Create => state.other_sandboxes += 1,
            Self::Fork => state.other_sandboxes += FORKS,
            Self::Pause => state.subject = Some(SandboxState::Paused),
            Self::Resume => state.subject = Some(SandboxState::Running),
            Self::Snapshot => state.new_snapshots += 1,
            Self::Rollback => state.is_rolled_back = true,
            Self::Delete => state.subject = None,
        }
        state
    }
}

impl Scene {
    async fn new() -> Self {
        let mut node = Node::start().await;
        node.log_filter = Some("warn,ortet=info,ortet_node=trace");
        node.restart().await;
        let guest = node.sandbox().await;
        let pid = guest.spawn("exec sleep 100000").await;
        guest.sh("echo then | tee /unsynced >/dev/shm/file").await;
        let start = guest.snapshot(None).await.snapshot_id;
        guest.kill().await;
        Self { node, start, pid }
    }

    /// The word that a guest has both on its disk and in its RAM, once its process is found alive.
    async fn word_in(&self, guest: &Guest) -> String {
        guest
            .sh(&format!("kill -0 {} && cmp /unsynced /dev/shm/file && cat /unsynced", self.pid))
            .await
    }

    /// The state, once the node has no VM beyond those of its sandboxes.
    async fn settled(&self, subject: &Guest) -> State {
        let client = self.node.client();
        // This waits for all that the sandbox was asked earlier.
        let _ = in_time("a refresh", client.refresh(subject.id(), 1)).await;
        let mut all = Vec::new();
        until("each VM is a sandbox's", async || {
            let vmms = self.node.machines().len();
            all = client.sandboxes(&SandboxQuery::default()).await.unwrap();
            let running = all.iter().filter(|it| it.state == SandboxState::Running).count();
            running == vmms && running == self.node.machines().len()
        })
        .await;
        let state = all.iter().find(|it| it.sandbox_id == subject.id()).map(|it| it.state);
        let is_running = state == Some(SandboxState::Running);
        State {
            subject: state,
            is_rolled_back: is_running && self.word_in(subject).await == "then",
            other_sandboxes: all.len() - usize::from(state.is_some()),
            new_snapshots: client.snapshots(&SnapshotQuery::default()).await.unwrap().len() - 1,
        }
    }

    /// Checks that every sandbox and snapshot works, and deletes all but the first snapshot.
    async fn check_and_clear(&self, word: &str) {
        let client = self.node.client();
        for snapshot in client.snapshots(&SnapshotQuery::default()).await.unwrap() {
            if snapshot.snapshot_id != self.start {
                self.node.sandbox_from(&snapshot.snapshot_id).await;
                client.delete_template(&snapshot.snapshot_id).await.unwrap();
            }
        }
        for listed in client.sandboxes(&SandboxQuery::default()).await.unwrap() {
            let info = client.connect(&listed.sandbox_id, &Default::default()).await.unwrap();
            let guest = Guest::of(client.clone(), info);
            assert_eq!(self.word_in(&guest).await, word);
            let mut events = guest.events().await;
            events.retain(|it| !it.ends_with("client") && it != "connections_cut platform");
            assert_eq!(events, [""; 0]);
            guest.kill().await;
        }
    }

    /// Cuts a request short at its `point`, and gives whether it has that many.
    async fn try_cut(&mut self, request: Request, cut: Cut, point: usize) -> bool {
        let subject = self.node.sandbox_from(&self.start).await;
        if request != Request::Create {
            subject.sh("echo now | tee /unsynced >/dev/shm/file").await;
        }
        if request == Request::Resume {
            subject.pause().await;
        }
        let old = self.settled(&subject).await;
        let new = request.applied_to(old.clone());
        let (method, path, body) = request.on_the_wire(subject.id(), &self.start);
        let send = |node: &Node| {
            let http = node.http(method.clone(), &path).header("x-api-key", node.key()).json(&body);
            // With a key, a request goes on after a hang-up, and would test less.
            if cut == Cut::KillServer { http.header("idempotency-key", subject.id()) } else { http }
        };

        let (tripwire, mut stops) = (Tripwire::on(&self.node), 0);
        let sent = tokio::spawn(send(&self.node).send());
        while stops < point && !sent.is_finished() {
            tokio::time::sleep(Duration::from_millis(2)).await;
            if tripwire.has_stopped() {
                stops += 1;
                if stops < point {
                    tripwire.go_on();
                }
            }
        }
        let was_cut = stops == point;
        sent.abort();
        let _ = sent.await;
        if was_cut && cut == Cut::KillServer {
            self.node.stop(Stop::Crash).await;
            drop(tripwire);
            self.node.serve().await;
        } else {
            // The connection's own task closes it.
            tokio::time::sleep(Duration::from_millis(20)).await;
            drop(tripwire);
        }

        let place = format!("{cut:?} at point {point} of {request:?}");
        // A start that nobody waits for goes on, and may not have its VM yet.
        let goes_on = matches!(request, Request::Create | Request::Fork) && cut == Cut::HangUp;
        let mut found = self.settled(&subject).await;
        if goes_on {
            until(&place, async || {
                found = self.settled(&subject).await;
                found != old
            })
            .await;
        }
        assert!(found == new || was_cut && found == old, "{place} left {found:?}");
        if request == Request::Fork && cut == Cut::HangUp {
            let events = async || self.node.client().events(subject.id()).await.unwrap();
            until("the fork has its event", async || events().await.len() == 2).await;
            assert_eq!(events().await[1].detail, format!("into {FORKS}"));
        }
        if cut == Cut::KillServer {
            // If the server died between the work and its receipt, the repeat finds the work done.
            let Reply { status, text, .. } = Reply::to(send(&self.node)).await;
            let finds_it_done =
                matches!(request, Request::Pause | Request::Resume | Request::Delete);
            let is_done = was_cut && found == new && finds_it_done && [404, 409].contains(&status);
            assert!(status < 300 || is_done, "the repeat after {place}: {text}");
            assert_eq!(self.settled(&subject).await, new, "the repeat after {place}");
        }
        let is_as_at_start =
            request == Request::Create || self.settled(&subject).await.is_rolled_back;
        self.check_and_clear(if is_as_at_start { "then" } else { "now" }).await;
        was_cut
    }

    /// An upload waits only for its next bytes.
    async fn cut_uploads(&mut self, cut: Cut) {
        const SIZE: usize = 3 << 20;
        let guest = self.node.sandbox().await;
        guest.sh("echo old >/old").await;
        let mut tar = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(SIZE as u64);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, "root", &vec![b'n'; SIZE][..]).unwrap();
        let tar = tar.into_inner().unwrap();
        for (is_tree, path) in [(false, "/old"), (false, "/new"), (true, "/old"), (true, "/new")] {
            for sent in [600, SIZE / 2, SIZE - 1] {
                let chunk = stream::iter([std::io::Result::Ok(tar[..sent].to_vec())]);
                let (body, envd) =
                    (reqwest::Body::wrap_stream(chunk.chain(stream::pending())), guest.envd());
                let upload = tokio::spawn(async move {
                    if is_tree {
                        envd.write_tree(path, body).await
                    } else {
                        envd.write_file(path, body).await
                    }
                });
                let is_open = async |node: &Node| {
                    let files = guest.agents_files(node).await.concat();
                    ["/old", "/new", "/.ortet-"].iter().any(|name| files.contains(name))
                };
                until("the upload has begun", async || is_open(&self.node).await).await;
                if cut == Cut::KillServer {
                    self.node.stop(Stop::Crash).await;
                    self.node.serve().await;
                }
                upload.abort();
                until("the upload has ended", async || !is_open(&self.node).await).await;
                guest
                    .expect(&[("cat /old; ls -A / | grep -E '^(new|.ortet-)' || true", "old")])
                    .await;
            }
        }
    }
}

async fn cut_every_request(cut: Cut) {
    let mut scene = Scene::new().await;
    scene.cut_uploads(cut).await;
    scene.node.cli(&["rm", "--state=running"]).await.ok();
    for request in Request::ALL {
        let mut points = 0;
        while scene.try_cut(request, cut, points + 1).await {
            points += 1;
        }
        println!("{cut:?}: {points} points of {request:?}");
        assert!(points >= if request == Request::Delete { 3 } else { 7 }, "{request:?}");
    }
}

#[tokio::test]
async fn a_server_that_is_killed_at_any_point_leaves_the_old_state_or_the_new() {
    cut_every_request(Cut::KillServer).await;
}

#[tokio::test]
async fn a_client_that_hangs_up_at_any_point_leaves_the_old_state_or_the_new() {
    cut_every_request(Cut::HangUp).await;
}
