//! The control plane on the wire: errors, limits, repeats, teams and quotas.

use std::fs;

use ortet_api::client::Client;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Guest, Node, Reply, TEMPLATE, in_time};

/// Makes a key for `team`, and gives the reply.
async fn new_key(node: &Node, team: &str) -> Reply {
    node.call(&node.key(), Method::POST, "/keys", json!({"team": team})).await
}

async fn create(node: &Node, key: &str) -> Reply {
    let body = json!({"templateID": TEMPLATE, "timeout": 3600});
    node.call(key, Method::POST, "/v2/sandboxes", body).await
}

/// A node whose template every team may use.
async fn shared_node(config: &str) -> Node {
    let node = Node::with_config(config).await;
    let path = format!("/v2/templates/{TEMPLATE}");
    assert_eq!(
        node.call(&node.key(), Method::PATCH, &path, json!({"public": true})).await.status,
        200
    );
    node
}

/// Sends the start of a request and no more, and gives all that comes back.
async fn send_and_stall(node: &Node, sent: String) -> String {
    let mut stream = TcpStream::connect(node.url().rsplit('/').next().unwrap()).await.unwrap();
    stream.write_all(sent.as_bytes()).await.unwrap();
    let mut answer = String::new();
    in_time("the node to hang up", stream.read_to_string(&mut answer)).await.unwrap();
    answer
}

#[tokio::test]
async fn every_refusal_has_e2bs_shape_and_names_its_cause() {
    let node = Node::empty("").await;
    let create = "/v2/sandboxes";
    for (method, path, body, status, words) in [
        (Method::GET, "/nowhere", Value::Null, 404, "openapi.json"),
        (Method::PUT, create, Value::Null, 405, "PUT"),
        (Method::POST, create, json!([]), 400, "object"),
        (Method::POST, create, json!({}), 400, "templateID"),
        (Method::POST, create, json!({"templateID": "a", "timeout": "soon"}), 400, "timeout"),
        (Method::POST, create, json!({"templateID": "absent"}), 404, "absent"),
        (Method::POST, create, json!({"pad": "x".repeat(5 << 20)}), 413, "limit"),
        (Method::GET, "/v2/sandboxes?limit=101", Value::Null, 400, "1 to 100"),
        (Method::GET, "/v2/sandboxes?state=dead", Value::Null, 400, "state"),
        (Method::GET, "/v2/sandboxes?nextToken=x", Value::Null, 400, "nextToken"),
        (Method::GET, "/sandboxes/%ff", Value::Null, 400, "UTF-8"),
        (Method::GET, "/templates/a/builds/b/status", Value::Null, 400, "UUID"),
        (Method::POST, "/volumes", json!({"name": "a/b"}), 400, "volume's name"),
        (Method::GET, "/secrets/a", Value::Null, 404, "secret"),
        (Method::GET, "/proxy/a", Value::Null, 400, "E2b-Sandbox-Id"),
    ] {
        node.call(&node.key(), method, path, body).await.assert_error(status, words);
    }
    let huge = node.http(Method::GET, "/health").header("x-pad", "x".repeat(100_000));
    Reply::to(huge).await.assert_error(431, "limit");
}

#[tokio::test]
async fn clients_that_stall_or_announce_too_much_are_dropped_while_others_are_served() {
    let node = Node::empty("server.stall_timeout_seconds = 3").await;
    let build = node.call(&node.key(), Method::POST, "/v3/templates", json!({"name": "a"})).await;
    let files = format!("/templates/{}/files/{}", build.field("templateID"), "0".repeat(64));
    // With two builds waiting, a refused upload fails neither.
    node.call(&node.key(), Method::POST, "/v3/templates", json!({"name": "a"})).await;
    let url = node.call(&node.key(), Method::GET, &files, Value::Null).await.field("url");
    let upload = format!("PUT {}", url.strip_prefix(node.url()).unwrap());
    let head = |line: &str, length: u64| {
        format!(
            "{line} HTTP/1.1\r\nx-api-key: {}\r\ncontent-length: {length}\r\n\r\n{{",
            node.key()
        )
    };
    let cases = [
        (String::new(), ""),
        ("GET /health HTTP/1.1\r\nhost".to_owned(), ""),
        (head("POST /v2/sandboxes", 100), "408"),
        (head("POST /v2/sandboxes", 1 << 30), "413"),
        (head(&upload, 100), "408"),
        (head(&upload, 1 << 50), "413"),
    ];
    let stall = async |(sent, status): &(String, &str)| {
        let answer = send_and_stall(&node, sent.clone()).await;
        assert_eq!(answer.split(' ').nth(1).unwrap_or_default(), *status, "{answer}");
    };
    let crowd = futures_util::future::join_all(cases.iter().cycle().take(120).map(stall));
    let (_, health) = tokio::join!(biased; crowd, Reply::to(node.http(Method::GET, "/health")));
    assert_eq!(health.status, 204);

    let present = async || {
        node.call(&node.key(), Method::GET, &files, Value::Null).await.json()["present"].clone()
    };
    assert_eq!(present().await, false);
    let put = |path: &str| Reply::to(node.http(Method::PUT, path).body("whole"));
    put(&upload[4..].replace("team=admin", "team=other")).await.assert_error(401, "invalid");
    assert_eq!(put(&upload[4..]).await.status, 200);
    assert_eq!(present().await, true);
}

#[tokio::test]
async fn creates_with_one_idempotency_key_make_one_sandbox() {
    let node = Node::start().await;
    let create = |timeout: u32| {
        let request = node.http(Method::POST, "/v2/sandboxes").header("idempotency-key", "once");
        let body = json!({"templateID": TEMPLATE, "timeout": timeout});
        Reply::to(request.bearer_auth(node.key()).json(&body))
    };
    let (first, second) = tokio::join!(create(3600), create(3600));
    for repeat in [second, create(3600).await] {
        assert_eq!((repeat.status, repeat.json()), (201, first.json()));
    }
    create(60).await.assert_error(422, "different request");
    assert_eq!(node.machines().len(), 1);
}

fn has_field(document: &Value, schema: &Value, field: &str) -> bool {
    let named = schema["$ref"].as_str().and_then(|to| document.pointer(&to[1..]));
    let mut parts = schema["allOf"].as_array().into_iter().flatten().chain(named);
    schema["properties"].get(field).is_some() || parts.any(|part| has_field(document, part, field))
}

#[tokio::test]
async fn no_route_gives_a_stranger_anything_of_a_teams() {
    let config = "image.allowed_registries = []\nnetwork.services.hook = '127.0.0.1:1'";
    let mut node = shared_node(config).await;
    let owner = new_key(&node, "red").await;
    let (red, blue) = (owner.field("key"), new_key(&node, "blue").await.field("key"));
    let revoked = new_key(&node, "red").await;
    node.client().revoke_key(&revoked.field("keyID")).await.unwrap();
    let sandbox = create(&node, &red).await;
    let own = format!("/sandboxes/{}", sandbox.field("sandboxID"));
    let snapshot = json!({"name": "hidden"});
    let snapshot = node.call(&red, Method::POST, &format!("{own}/snapshots"), snapshot).await;
    let secret = json!({"name": "token", "value": "the-secrets-value"});
    let secret = node.call(&red, Method::POST, "/secrets", secret).await;
    // It is disabled, so nothing is sent to it.
    let url = "http://hook.ortet.internal";
    let webhook = json!({"name": "a", "url": url, "signatureSecret": "s", "enabled": false});
    let webhook = node.call(&red, Method::POST, "/events/webhooks", webhook).await;
    let volume = node.call(&red, Method::POST, "/volumes", json!({"name": "files"})).await;
    node.restart().await;
    let build = node.call(&red, Method::POST, "/v3/templates", json!({"name": "plans"})).await;
    let before = node.call(&red, Method::GET, &own, Value::Null).await.json();

    let names = [
        ("{sandboxID}", sandbox.field("sandboxID")),
        ("{templateID}", build.field("templateID")),
        ("{buildID}", build.field("buildID")),
        ("{keyID}", owner.field("keyID")),
        ("{secretID}", secret.field("secretID")),
        ("{webhookID}", webhook.field("id")),
        ("{tag}", "reds-tag".to_owned()),
        ("tags/exists", "tags/exists?tag=reds-tag".to_owned()),
        ("{volumeID}", volume.field("volumeID")),
        ("{alias}", "red%2Fhidden".to_owned()),
        ("{snapshotID}", "red%2Fhidden".to_owned()),
        ("{serviceName}", "reds-model".to_owned()),
        // tests/sdk/test_downloads.py has a team's real recording.
        ("{name}", "reds-recording".to_owned()),
        ("{callID}", "reds-call".to_owned()),
        ("{hash}", "0".repeat(64)),
    ];
    // The fields of every route's body, which name the team's things wherever they can.
    let theirs = snapshot.field("snapshotID");
    let body = json!({
        "templateID": theirs, "image": theirs, "target": theirs, "name": "red/hidden", "tags": ["t"],
        "snapshotID": theirs, "timeout": 0, "pausedRetentionSeconds": 3600, "public": true, "team": "red",
        "path": "/", "value": "another", "metadata": {},
    });
    let document = Reply::to(node.http(Method::GET, "/openapi.json")).await.json();
    let mut walked = 0;
    for (pattern, operations) in document["paths"].as_object().unwrap() {
        let path = names.iter().fold(pattern.clone(), |path, (name, id)| path.replace(name, id));
        assert!(!path.contains('{'), "this test has no value for {path}");
        if ["/health", "/openapi.json"].contains(&path.as_str()) {
            continue;
        }
        for (method, operation) in operations.as_object().unwrap() {
            let method: Method = method.to_uppercase().parse().unwrap();
            let mut body = body.clone();
            // A name of the team's would be refused before the id in the path was looked at.
            if path != *pattern {
                body["name"].take();
            }
            // So would a field that the route does not have.
            let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
            body.as_object_mut().unwrap().retain(|field, _| has_field(&document, schema, field));
            let body = if method == Method::GET { Value::Null } else { body };
            let call = async |key: &str| node.call(key, method.clone(), &path, body.clone()).await;
            Reply::to(node.http(method.clone(), &path)).await.assert_error(401, "");
            call(&revoked.field("key")).await.assert_error(401, "");

            // These need an upgrade. tests/sdk/test_services.py keeps their teams apart.
            if operation["responses"]["101"].is_object() {
                continue;
            }
            let reply = call(&blue).await;
            let is_list = method == Method::GET && path == *pattern && reply.status == 200;
            let refusals: &[u16] =
                if path == *pattern { &[400, 403, 404] } else { &[401, 403, 404] };
            assert!(is_list || refusals.contains(&reply.status), "{method} {path}: {reply:?}");
            let leaks =
                names.iter().any(|(_, id)| reply.text.contains(id)) || reply.text.contains("red/");
            assert!(!(is_list && leaks), "{path}: {reply:?}");
            // A volume's files take its token, and not even its owner's key.
            if method == Method::GET && path != *pattern && !path.starts_with("/volumecontent") {
                assert!(call(&red).await.status < 300, "the owner cannot GET {path}");
            }
            walked += 1;
        }
    }
    assert!(walked >= 35, "only {walked} routes");
    assert_eq!(node.call(&red, Method::GET, &own, Value::Null).await.json(), before);

    let log = fs::read_to_string(node.log_path()).unwrap();
    for secret in [node.key(), red, blue, revoked.field("key"), sandbox.field("envdAccessToken")] {
        assert!(!log.contains(&secret));
    }
}

#[tokio::test]
async fn a_team_at_its_quota_gets_the_429_that_harbor_waits_on() {
    let node = shared_node("quotas.teams.red.sandboxes = 1").await;
    let red = new_key(&node, "red").await.field("key");
    let own = format!("/sandboxes/{}", create(&node, &red).await.field("sandboxID"));
    let refused = create(&node, &red).await;
    refused.assert_error(429, "maximum number of concurrent");
    assert_eq!(refused.headers["retry-after"], "1");
    let forks = node.call(&red, Method::POST, &format!("{own}/fork"), json!({})).await;
    assert_eq!(forks.json()[0]["error"]["code"], 429, "{forks:?}");
    assert_eq!(create(&node, &node.key()).await.status, 201);

    assert_eq!(
        node.call(&red, Method::POST, &format!("{own}/pause"), Value::Null).await.status,
        204
    );
    assert_eq!(create(&node, &red).await.status, 201);
    let resumed = node.call(&red, Method::POST, &format!("{own}/resume"), json!({})).await;
    resumed.assert_error(429, "maximum number of concurrent");

    // The team's two sandboxes, a page each.
    let page = async |more: &str| {
        node.call(&red, Method::GET, &format!("/v2/sandboxes?limit=1{more}"), Value::Null).await
    };
    let first = page("").await;
    let last =
        page(&format!("&nextToken={}", first.headers["x-next-token"].to_str().unwrap())).await;
    let states =
        [&first, &last].map(|page| (page.json()[0]["state"].take(), page.json()[1].clone()));
    assert_eq!(states, [(json!("running"), Value::Null), (json!("paused"), Value::Null)]);
    assert!(!last.headers.contains_key("x-next-token"));
}

#[tokio::test]
async fn a_storage_quota_bounds_uploads_and_snapshots_and_a_refused_build_is_gone() {
    let node = shared_node("quotas.teams.red.storage_mb = 1").await;
    let red = new_key(&node, "red").await.field("key");
    let new_build =
        async || node.call(&red, Method::POST, "/v3/templates", json!({"name": "a"})).await;
    let is_listed = async || {
        node.call(&red, Method::GET, "/templates", Value::Null).await.text.contains("red/a")
    };
    let template = new_build().await.field("templateID");
    // No length is announced, so only counting can tell.
    let upload = async |digit: &str, kib: usize| {
        let files = format!("/templates/{template}/files/{}", digit.repeat(64));
        let url = node.call(&red, Method::GET, &files, Value::Null).await.field("url");
        let chunks = futures_util::stream::iter([std::io::Result::Ok(vec![0u8; kib << 10])]);
        let request = node.http(Method::PUT, url.strip_prefix(node.url()).unwrap());
        Reply::to(request.body(reqwest::Body::wrap_stream(chunks))).await
    };
    assert_eq!(upload("1", 600).await.status, 200);
    upload("2", 600).await.assert_error(429, "MiB uploaded");
    assert!(is_listed().await);
    upload("3", 1100).await.assert_error(413, "storage_mb");
    assert!(!is_listed().await);

    let start = format!("/v2/templates/{template}/builds/{}", new_build().await.field("buildID"));
    let plan = json!({"fromImage": "a", "fromTemplate": "b"});
    node.call(&red, Method::POST, &start, plan).await.assert_error(400, "not both");
    let refused = node.call(&red, Method::POST, "/v2/sandboxes", json!({"templateID": "a"})).await;
    refused.assert_error(400, "not both");

    let sandbox = serde_json::from_value(create(&node, &red).await.json()).unwrap();
    let guest = Guest::of(Client::new(node.url(), &red).unwrap(), sandbox);
    guest.sh("head -c 2000000 /dev/urandom >/file").await;
    guest.snapshot(None).await;
    create(&node, &red).await.assert_error(429, "MiB stored");
    guest.pause().await;
}
