//! Forks that differ from their parent, rollbacks, and families.

use std::fs;

use ortet_api::{RelativeState, SandboxState};
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Guest, Node, Reply, TEMPLATE, full_size, until};

async fn post(node: &Node, guest: &Guest, action: &str, body: Value) -> Reply {
    node.call(&node.key(), Method::POST, &format!("/sandboxes/{}/{action}", guest.id()), body).await
}

#[tokio::test]
async fn a_fork_of_a_paused_sandbox_takes_settings_of_its_own_and_may_leave_the_processes() {
    let node = Node::start().await;
    let options = json!({
        "envVars": {"A": "1", "B": "1"}, "metadata": {"job": "x"},
        "allow_internet_access": false, "network": {"allowOut": ["a.test"]},
    });
    let parent = node.sandbox_with(options).await;
    let pid = parent.spawn("exec sleep 100000").await;
    parent.sh("echo unsynced >/file").await;
    parent.pause().await;
    let fork = async |mut body: Value| {
        body["timeout"] = 3600.into();
        let child = post(&node, &parent, "fork", body).await.json()[0]["sandbox"].take();
        Guest::of(node.client(), serde_json::from_value(child).unwrap())
    };

    let network = json!({"allowOut": ["b.test"], "allowPublicTraffic": false});
    let child =
        fork(json!({"envVars": {"B": "2"}, "metadata": {"n": "1"}, "network": network})).await;
    assert_eq!(child.sh(&format!("kill -0 {pid} && echo $A $B")).await, "1 2");
    let detail = node.client().sandbox(child.id()).await.unwrap();
    assert_eq!(json!(detail.listed.metadata), json!({"job": "x", "n": "1"}));
    assert_eq!(detail.network.unwrap().allow_out.unwrap(), ["b.test"]);
    assert_eq!(detail.allow_internet_access, Some(false));
    assert!(child.info.traffic_access_token.is_some());

    let clean = fork(json!({"memory": false})).await;
    assert_eq!(clean.sh("! pidof sleep && cat /file").await, "unsynced");
    assert_eq!(parent.state().await, SandboxState::Paused);
    post(&node, &parent, "fork", json!({"envVars": {"A=": ""}})).await.assert_error(400, "envVars");

    node.cli(&["pause", "--metadata", "n=1"]).await.ok();
    assert_eq!(
        [child.state().await, clean.state().await],
        [SandboxState::Paused, SandboxState::Running]
    );
    node.cli(&["rm", "--metadata", "job=x"]).await.ok();
    assert_eq!(node.cli(&["ls", "-q"]).await.ok(), "");
}

#[tokio::test]
async fn every_node_of_a_search_tree_comes_back_as_it_was_and_deleting_the_tree_frees_it() {
    const READ: &str = "dd if=/path bs=1M iflag=direct status=none | xargs; xargs </dev/shm/path";
    let (depth, width) = if full_size() { (50, 4) } else { (4, 2) };
    let node = Node::start().await;
    let layers = || fs::read_dir(node.data_dir().join("layers")).unwrap().count();
    node.cli(&["gc"]).await.ok();
    let (client, before, guest) = (node.client(), layers(), node.sandbox().await);

    // Each snapshot with the moves that led to it. The next level branches from the last one.
    let mut tree = vec![(guest.snapshot(None).await.snapshot_id, String::new())];
    for level in 0..depth {
        let (parent, path) = tree.last().unwrap().clone();
        for branch in 0..width {
            client.rollback(guest.id(), &parent).await.unwrap();
            guest.sh(&format!("echo {level}.{branch} | tee -a /path >>/dev/shm/path")).await;
            tree.push((guest.snapshot(None).await.snapshot_id, format!("{path} {level}.{branch}")));
        }
    }
    guest.pause().await;
    for (snapshot, path) in tree[1..].iter().rev() {
        assert_eq!(client.rollback(guest.id(), snapshot).await.unwrap(), guest.info);
        assert_eq!(guest.sh(READ).await, [path.trim(); 2].join("\n"));
    }
    assert_eq!((node.machines().len(), guest.last_event().await), (1, "rolled_back client".into()));
    for wrong in ["missing", TEMPLATE] {
        post(&node, &guest, "rollback", json!({"snapshotID": wrong}))
            .await
            .assert_error(404, wrong);
    }

    // A family holds together when a member in the middle is deleted.
    let child = node.sandbox_from(&tree[1].0).await;
    let (grandchild, stranger) = (child.fork(1).await.remove(0), node.sandbox().await);
    child.kill().await;
    let family = client.lineage(Some(grandchild.id())).await.unwrap();
    let member = |id: &str| family.iter().find(|relative| relative.id == id).unwrap();
    assert_eq!(family.len(), tree.len() + 3);
    assert_eq!(member(grandchild.id()).parent.as_deref(), Some(child.id()));
    assert_eq!(member(child.id()).state, RelativeState::Deleted);
    assert_eq!(member(child.id()).parent.as_ref(), Some(&tree[1].0));
    assert_eq!(member(&tree[1].0).parent.as_deref(), Some(guest.id()));
    assert!((1..16 << 20).contains(&member(&tree[1].0).stored_bytes), "{family:?}");
    assert_eq!(node.cli(&["tree"]).await.json().as_array().unwrap().len(), family.len() + 1);

    node.cli(&["rm", "--descendants", guest.id()]).await.ok();
    assert_eq!(node.cli(&["tree", "-q"]).await.ok(), stranger.id());
    node.cli(&["gc"]).await.ok();
    until("the tree's layers are gone", async || layers() == before).await;
}
