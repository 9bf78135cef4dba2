//! A server and a daemon of different releases.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::launch::Launcher;
use crate::options::DaemonDir;
use crate::protocol::{OLDEST_VERSION, OpenedRam, Request, VERSION};
use crate::{Holding, Stats, Trouble};

const LAYER: &str = "b10a94c6-9782-4133-8c57-c8e6b16dda35";

fn hello(version: u32) -> Value {
    json!({"Hello": {"version": version, "frontend": "fuse", "store": {
        "snapshot": {"repository_backend": "posix_fs", "prefetch_seconds": 10,
            "keep_local_gb": 100.0, "refresh_seconds": 5, "gc_interval_seconds": 21600,
            "node_timeout_hours": 168},
        "backend": {"posix_fs": {"snapshot_store": null},
            "oss": {"endpoint": null, "bucket": "", "region": null, "prefix": "",
                "addressing_style": "path", "access_key_id": null, "access_key_secret": null,
                "security_token": null}},
        "cache": {"remote_blocks": {"max_size_gb": 100.0}}}}})
}

fn read_line(stream: &UnixStream) -> Value {
    serde_json::from_str(&BufReader::new(stream).lines().next().unwrap().unwrap()).unwrap()
}

#[track_caller]
fn assert_unchanged<T: Serialize + DeserializeOwned>(released: Value) {
    let message: T = serde_json::from_value(released.clone()).unwrap();
    assert_eq!(serde_json::to_value(message).unwrap(), released);
}

/// The released daemon refuses a setting that it does not know, so not even a field may be added.
#[test]
fn the_messages_of_version_2_are_as_released() {
    let stack = json!({"layers": [LAYER], "size": 4096});
    assert_unchanged::<Vec<Request>>(json!([
        hello(2),
        {"OpenRam": {"holder": "a", "stack": stack}},
        {"OpenDisk": {"holder": "a", "slot": 1, "stack": stack, "read_only": true}},
        {"Restack": {"holder": "a", "slot": 1, "stack": stack}},
        {"Cut": {"holder": "a"}},
        {"Seal": {"holder": "a"}},
        {"Release": {"holder": "a"}},
        {"LikelyReads": {"holder": "a"}},
        {"IsWaiting": {"holder": "a"}},
        "Holders", "Stats", "Cached", "Watch",
    ]));
    assert_unchanged::<OpenedRam>(json!({"path": "/mnt/1", "has_likely_reads": true}));
    assert_unchanged::<Holding>(json!({"holder": "a", "ram": stack, "disks": [[0, stack]]}));
    assert_unchanged::<Trouble>(json!({"holder": "a", "detail": "no space"}));
    assert_unchanged::<Stats>(json!({"restarts": 1, "reads": {"cached_bytes": 2, "hits": 3,
        "misses": 4, "requests": 5, "failures": 6, "fetched_bytes": 7, "peer_bytes": 8}}));
}

#[test]
fn a_later_server_steps_down_to_the_version_of_a_running_daemon() {
    let node = Node::new(Frontend::Fuse);
    let home = DaemonDir::open(&node.options.dir).unwrap();
    let listener = UnixListener::bind(home.socket()).unwrap();
    // As the released daemon does, this accepts its own version alone.
    std::thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            let accepted = read_line(&stream) == hello(2);
            let reply = if accepted { json!({"Ok": null}) } else { json!({"Err": "it speaks 2"}) };
            writeln!(&stream, "{reply}").unwrap();
        }
    });
    let greet = |versions| {
        Launcher::new(&node.options, Command::new("false"), versions).unwrap().ensure_running()
    };
    greet(OLDEST_VERSION..=VERSION).unwrap();
    greet(2..=4).unwrap();
    let refusal = greet(3..=4).unwrap_err().to_string();
    assert!(refusal.contains("it speaks 2"), "{refusal}");
}

#[tokio::test]
async fn a_daemon_refuses_a_server_of_another_version_by_number() {
    let node = Node::new(Frontend::Fuse);
    let _client = node.connect().await;
    let home = DaemonDir::open(&node.options.dir).unwrap();
    for version in OLDEST_VERSION - 1..=VERSION + 1 {
        let stream = UnixStream::connect(home.socket()).unwrap();
        writeln!(&stream, "{}", hello(version)).unwrap();
        let reply = read_line(&stream);
        if version == VERSION {
            assert_eq!(reply, json!({"Ok": null}));
        } else {
            let why = reply["Err"].as_str().unwrap();
            assert!(why.contains(&format!("this server version {version}")), "{why}");
        }
    }
}
