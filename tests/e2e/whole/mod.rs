//! A request happens whole or not at all, whoever hangs up or dies.

mod points;
mod tripwire;

use std::collections::BTreeSet;

use ortet_api::SandboxQuery;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::harness::{Node, Reply, Stop, TEMPLATE, until};

async fn listed(node: &Node) -> BTreeSet<String> {
    let all = node.client().sandboxes(&SandboxQuery::default()).await.unwrap();
    all.into_iter().map(|sandbox| sandbox.sandbox_id).collect()
}

fn with_key(node: &Node, path: &str, key: &str, body: &Value) -> RequestBuilder {
    let request = node.http(Method::POST, path).header("x-api-key", node.key());
    request.header("idempotency-key", key).json(body)
}

#[tokio::test]
async fn a_fork_that_a_crash_cuts_short_has_all_children_or_none_and_a_repeat_gives_them() {
    let mut node = Node::start().await;
    let create = json!({"templateID": TEMPLATE, "timeout": 3600});
    let created = Reply::to(with_key(&node, "/v2/sandboxes", "parent", &create)).await.json();
    let parent = created["sandboxID"].as_str().unwrap();
    let (path, fork) = (format!("/sandboxes/{parent}/fork"), json!({"count": 4}));

    // First the server dies once a child's VM runs, and then once a child is listed.
    for waits_for_listing in [false, true] {
        let request = tokio::spawn(with_key(&node, &path, "fork", &fork).send());
        until("there is a child", async || match waits_for_listing {
            true => listed(&node).await.len() > 1,
            false => node.machines().len() > 1,
        })
        .await;
        node.stop(Stop::Crash).await;
        request.abort();
        node.serve().await;
        let children = listed(&node).await.len() - 1;
        assert!(children == 4 || children == 0 && !waits_for_listing, "{children} children");
    }

    let before = listed(&node).await;
    let repeated = Reply::to(with_key(&node, &path, "fork", &fork)).await.json();
    let ids = repeated.as_array().unwrap().iter().map(|child| &child["sandbox"]["sandboxID"]);
    let ids = ids.map(|id| id.as_str().unwrap()).chain([parent]).map(str::to_owned);
    assert_eq!(ids.collect::<BTreeSet<_>>(), before);
    assert_eq!(
        Reply::to(with_key(&node, "/v2/sandboxes", "parent", &create)).await.json(),
        created
    );
    let changed = with_key(&node, &path, "fork", &json!({"count": 1}));
    Reply::to(changed).await.assert_error(422, "different request");
    assert_eq!((listed(&node).await, node.machines().len()), (before, 5));
}

#[tokio::test]
async fn any_repeated_request_gets_its_first_answer_also_after_a_restart() {
    let mut node = Node::start().await;
    let guest = node.sandbox().await;
    let own = format!("/sandboxes/{}", guest.id());
    let requests = [
        (Method::POST, format!("{own}/snapshots")),
        (Method::POST, format!("{own}/pause")),
        (Method::DELETE, own.clone()),
    ];
    let send_all = async |node: &Node| {
        let mut answers = Vec::new();
        for (method, path) in &requests {
            let request = node.http(method.clone(), path).header("x-api-key", node.key());
            let Reply { status, text, .. } =
                Reply::to(request.header("idempotency-key", path)).await;
            answers.push((status, text));
        }
        answers
    };
    let first = send_all(&node).await;
    assert_eq!(Vec::from_iter(first.iter().map(|answer| answer.0)), [201, 204, 204]);
    node.restart().await;
    assert_eq!(send_all(&node).await, first);
    assert_eq!(node.cli(&["snapshot", "ls", "-q"]).await.ok().lines().count(), 1);
    let other = with_key(&node, &format!("{own}/resume"), &own, &json!({}));
    Reply::to(other).await.assert_error(422, "different request");
    let key = with_key(&node, "/keys", "key", &json!({"team": "red"}));
    Reply::to(key).await.assert_error(400, "Idempotency-Key");
}
