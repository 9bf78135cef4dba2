//! The proxy, in front of a web server in a guest.

use std::time::Duration;

use futures_util::stream;
use ortet_api::SandboxState;
use reqwest::{Body, Method, RequestBuilder};
use serde_json::json;
use tokio::sync::oneshot;

use crate::harness::{Guest, Node, Reply, in_time, needs_vm};

/// Serves on 8080, and on 8081 to the guest's loopback alone. `env` shows a request as the guest
/// saw it, and `hang` begins an answer that never ends.
const SERVE: &str = r#"
    mkdir -p /tmp/www/cgi-bin && cd /tmp/www && echo hello >index.html
    printf '#!/bin/sh\necho Content-Type: text/plain; echo; env; head -c ${CONTENT_LENGTH:-0}' >cgi-bin/env
    printf '#!/bin/sh\necho Content-Type: text/plain; echo; echo begun; sleep 3600' >cgi-bin/hang
    chmod +x cgi-bin/*
    httpd -p 8080 >/dev/null 2>&1 && httpd -p 127.0.0.1:8081 >/dev/null 2>&1"#;

async fn serving(node: &Node, options: serde_json::Value) -> Guest {
    let guest = node.sandbox_with(options).await;
    guest.sh(SERVE).await;
    guest
}

fn get(node: &Node, guest: &Guest, port: u16, path: &str) -> RequestBuilder {
    node.http(Method::GET, path)
        .header("e2b-sandbox-id", guest.id())
        .header("e2b-sandbox-port", port)
}

#[tokio::test]
async fn a_guest_sees_a_request_by_any_route_but_no_key_of_the_nodes() {
    let node = Node::start().await;
    let guest = serving(&node, json!({})).await;
    let token = guest.info.envd_access_token.as_deref().unwrap();
    let host = format!("8080-{}.{}", guest.id(), guest.info.domain.as_ref().unwrap());
    let post = |path| node.http(Method::POST, path).body("the body");
    for request in [
        post("/cgi-bin/env?a=%2F").header("host", &host),
        post("/cgi-bin/env?a=%2F")
            .header("e2b-sandbox-id", guest.id())
            .header("e2b-sandbox-port", 8081),
        post("/proxy/cgi-bin/env?a=%2F")
            .header("x-agentenv-sandbox-id", guest.id())
            .header("x-agentenv-target-port", 8080),
    ] {
        let request = request.header("x-api-key", node.key()).bearer_auth(node.key());
        let seen =
            Reply::to(request.header("x-access-token", token).header("x-mine", "kept")).await.text;
        for expected in ["REQUEST_URI=/cgi-bin/env?a=%2F\n", "HTTP_X_MINE=kept\n", "the body"] {
            assert!(seen.contains(expected), "{seen}");
        }
        assert!(!seen.contains(&node.key()) && !seen.contains(token), "{seen}");
    }
    let own_key = get(&node, &guest, 8080, "/cgi-bin/env").header("x-api-key", "the-apps");
    assert!(Reply::to(own_key).await.text.contains("HTTP_X_API_KEY=the-apps"));

    // Any address will do, such as a bridge's or another of loopback's.
    let mut addresses = vec![("127.0.1.1", 8084)];
    if !needs_vm("root in a container cannot change its network") {
        guest.sh("ip address add 172.17.0.1/32 dev lo").await;
        addresses.push(("172.17.0.1", 8083));
    }
    for (address, port) in addresses {
        guest.sh(&format!("cd /tmp/www; httpd -p {address}:{port} >/dev/null 2>&1")).await;
        assert_eq!(Reply::to(get(&node, &guest, port, "/")).await.text, "hello\n");
    }
    for closed in [8082, 49984] {
        Reply::to(get(&node, &guest, closed, "/")).await.assert_error(502, "port is not open");
    }
}

#[tokio::test]
async fn tokens_survive_a_pause_and_a_restart_and_a_parents_do_not_open_its_child() {
    let mut node = Node::start().await;
    let network = json!({
        "allowPublicTraffic": false, "exposeLocalhostPorts": false, "maskRequestHost": "inner:${PORT}",
    });
    let parent = serving(&node, json!({"network": network})).await;
    let child = parent.fork(1).await.remove(0);
    child.pause().await;
    node.restart().await;
    child.resume().await;

    let with_tokens = |request: RequestBuilder, of: &Guest| {
        let request = request.header("x-access-token", of.info.envd_access_token.as_ref().unwrap());
        Reply::to(
            request
                .header("e2b-traffic-access-token", of.info.traffic_access_token.as_ref().unwrap()),
        )
    };
    for (guest, other) in [(&parent, &child), (&child, &parent)] {
        for (port, path, refusal) in
            [(49983, "/files?path=/tmp/www/index.html", 401), (8080, "/", 403)]
        {
            assert_eq!(with_tokens(get(&node, guest, port, path), guest).await.text, "hello\n");
            with_tokens(get(&node, guest, port, path), other).await.assert_error(refusal, "");
            let with_key = get(&node, guest, port, path).header("x-api-key", node.key());
            Reply::to(with_key).await.assert_error(refusal, "");
        }
    }
    let seen = with_tokens(get(&node, &child, 8080, "/cgi-bin/env"), &child).await.text;
    assert!(seen.contains("HTTP_HOST=inner:8080\n") && !seen.contains("TRAFFIC"), "{seen}");
    with_tokens(get(&node, &child, 8081, "/"), &child).await.assert_error(502, "port is not open");
    with_tokens(get(&node, &child, 49983, "/init"), &child).await.assert_error(404, "");
}

#[tokio::test]
async fn a_response_that_a_pause_or_a_kill_cuts_short_never_looks_complete() {
    let node = Node::start().await;
    let guest = serving(&node, json!({})).await;
    for kill in [false, true] {
        guest.resume().await;
        let mut response = get(&node, &guest, 8080, "/cgi-bin/hang").send().await.unwrap();
        assert!(response.chunk().await.unwrap().is_some());
        if kill {
            guest.kill().await
        } else {
            guest.pause().await
        }
        assert!(!in_time("the abort", response.text()).await.unwrap_err().is_timeout());
        for (port, path) in [(8080, "/"), (49983, "/health")] {
            let reply = Reply::to(get(&node, &guest, port, path)).await;
            reply.assert_error(502, "The sandbox was not found");
            assert_eq!(reply.field("sandboxId"), guest.id());
        }
    }
}

#[tokio::test]
async fn only_authorised_traffic_wakes_a_sandbox() {
    let node = Node::start().await;
    let options =
        json!({"autoResume": {"enabled": true}, "network": {"allowPublicTraffic": false}});
    let guest = serving(&node, options).await;
    guest.pause().await;
    for (port, path, status) in [(8080, "/", 403), (49983, "/envs", 401), (49983, "/health", 502)] {
        Reply::to(get(&node, &guest, port, path)).await.assert_error(status, "");
    }
    assert_eq!(guest.state().await, SandboxState::Paused);

    let token = guest.info.traffic_access_token.as_ref().unwrap();
    let ask = || Reply::to(get(&node, &guest, 8080, "/").header("e2b-traffic-access-token", token));
    let (first, second) = tokio::join!(ask(), ask());
    assert_eq!([first.text, second.text], ["hello\n"; 2]);
    guest.pause().await;
    assert_eq!(guest.sh("echo awake").await, "awake");
}

/// The Python SDK stops sending a body once it sees a response.
#[tokio::test]
async fn a_stream_is_not_answered_before_its_request_has_arrived() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let (send, message) = oneshot::channel::<&[u8]>();
    let request = guest.envd().request(Method::POST, &["process.Process", "Connect"]).unwrap();
    let request = request.header("content-type", "application/connect+json");
    let mut reply = Box::pin(request.body(Body::wrap_stream(stream::once(message))).send());
    assert!(tokio::time::timeout(Duration::from_secs(2), &mut reply).await.is_err());

    send.send(b"\0\0\0\0\x15{\"process\":{\"pid\":9}}").unwrap();
    let answer = in_time("the answer", reply).await.unwrap().text().await.unwrap();
    assert!(answer.contains("not_found"), "{answer}");
}
