//! Files in real guests: transfers, the filesystem service and watches.

use std::io::Write;

use flate2::write::GzEncoder;
use futures_util::{FutureExt, StreamExt, stream};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};

use crate::harness::{Guest, Node, Ran, in_containers, in_time, needs_vm, until};

const SERVICE: &str = "filesystem.Filesystem";

fn files(guest: &Guest, method: Method, query: &[(&str, &str)]) -> RequestBuilder {
    guest.envd().request(method, &["files"]).unwrap().query(query)
}

async fn rpc(
    guest: &Guest,
    method: &str,
    request: Value,
) -> Result<Value, ortet_api::client::Error> {
    guest.envd().as_user(Some("user")).rpc(SERVICE, method, &request).await
}

fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap_or_default()).collect()
}

#[tokio::test]
async fn a_large_file_goes_both_ways_in_flat_memory_and_in_ranges() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let content: Vec<u8> = (0..12u32 << 20).flat_map(u32::to_le_bytes).collect();
    in_time("the upload", guest.envd().write_file("/big", content.clone())).await.unwrap();
    assert!(in_time("the download", guest.envd().read_file("/big")).await.unwrap() == content);
    let peak_kib: u32 =
        guest.sh("awk '/VmHWM/ { print $2 }' /proc/1/status").await.parse().unwrap();
    assert!(peak_kib < 16 << 10, "the agent has held {peak_kib} KiB");

    let end = content.len();
    for (asked, range) in [
        ("5-9", 5..10),
        ("0-299999", 0..300_000),
        ("1000-300999", 1000..301_000),
        ("-7", end - 7..end),
    ] {
        let reply = files(&guest, Method::GET, &[("path", "/big")])
            .header("range", format!("bytes={asked}"))
            .send()
            .await
            .unwrap();
        assert_eq!(reply.status(), StatusCode::PARTIAL_CONTENT);
        assert_eq!(
            reply.headers()["content-range"],
            format!("bytes {}-{}/{end}", range.start, range.end - 1)
        );
        assert!(reply.bytes().await.unwrap() == content[range], "{asked}");
    }
}

#[tokio::test]
async fn a_gzipped_multipart_upload_makes_folders_for_its_user_and_replaces_metadata() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let part = |name| {
        format!(
            "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n{name}\r\n"
        )
    };
    let mut body = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    write!(body, "{}{}--b--\r\n", part("new/a b"), part("/tmp/é")).unwrap();
    let request = files(&guest, Method::POST, &[("username", "user")])
        .header("content-type", "multipart/form-data; boundary=b")
        .header("content-encoding", "gzip")
        .header("X-Metadata-Kind", "test");
    let written: Value =
        request.body(body.finish().unwrap()).send().await.unwrap().json().await.unwrap();
    assert_eq!(column(&written, "path"), ["/home/user/new/a b", "/tmp/é"]);
    assert_eq!(
        guest.sh("cd /home/user; cat new/*; stat -c ' %U %a' new new/*").await,
        "new/a b user 755\n user 644"
    );

    let stat =
        async || rpc(&guest, "Stat", json!({"path": "/tmp/é"})).await.unwrap()["entry"].take();
    assert_eq!(stat().await["metadata"], json!({"kind": "test"}));
    guest.sh("chmod 600 /tmp/é").await;
    guest.envd().write_file("/tmp/é", "x").await.unwrap();
    let entry = stat().await;
    assert_eq!(
        [&entry["metadata"], &entry["permissions"], &entry["size"]],
        [&Value::Null, &json!("-rw-------"), &json!("1")]
    );
}

#[tokio::test]
async fn odd_paths_are_copied_in_full_or_refused_with_the_right_status() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    assert_eq!(guest.envd().read_file("/proc/sys/kernel/ostype").await.unwrap(), "Linux\n");
    assert_eq!(guest.envd().read_file("/sys/class/net/lo/mtu").await.unwrap(), "65536\n");
    assert!(guest.envd().read_file("/proc/kallsyms").await.unwrap().len() > 1 << 20);

    guest.sh("mkfifo /tmp/pipe").await;
    let read_only = if in_containers() { "/sys/fs/new" } else { "/dev/.ortet/modules/new" };
    let cases = [
        (Method::GET, "/missing", "root", 404),
        (Method::GET, "/bin/busybox/below", "root", 404),
        (Method::GET, "/tmp", "root", 400),
        (Method::GET, "/tmp/pipe", "root", 400),
        (Method::GET, "/dev/zero", "root", 400),
        (Method::GET, "~other/x", "root", 400),
        (Method::GET, "/etc/passwd", "nobody", 401),
        (Method::POST, "/tmp", "root", 400),
        (Method::POST, "/tmp/pipe", "root", 400),
        (Method::POST, "/bin/busybox/below", "root", 400),
        (Method::POST, "/tmp/nul\0", "root", 400),
        (Method::POST, "/proc/version", "root", 400),
        (Method::POST, "/sys/kernel/new", "root", 400),
        (Method::POST, read_only, "root", 400),
    ];
    for (method, path, user, status) in cases {
        let body = vec![0; if method == Method::POST { 4 << 20 } else { 0 }];
        let request = files(&guest, method, &[("path", path), ("username", user)]);
        let reply = in_time(
            path,
            request.header("content-type", "application/octet-stream").body(body).send(),
        )
        .await
        .unwrap();
        assert_eq!(reply.json::<Value>().await.unwrap()["code"], status, "{path}");
    }
    guest.envd().write_file("/proc/version", "short").await.unwrap_err();

    // The CLI copies what `cat` gives, and names what it could not copy.
    let read = |name| std::fs::read_to_string(node.path(name)).unwrap();
    for (path, name) in [("/proc/version", "version"), ("/sys/class/net/lo/mtu", "mtu")] {
        node.cli(&["download", guest.id(), path]).await.ok();
        assert_eq!(read(name).trim_end(), guest.sh(&format!("cat {path}")).await);
        node.cli(&["upload", guest.id(), path, "/copy"]).await.ok();
        assert_eq!(guest.envd().read_file("/copy").await.unwrap(), std::fs::read(path).unwrap());
    }
    if !needs_vm("a container cannot change the kernel's settings") {
        guest.envd().write_file("/proc/sys/vm/swappiness", "7").await.unwrap();
        assert_eq!(guest.sh("cat /proc/sys/vm/swappiness").await, "7");
        node.cli(&["download", guest.id(), "/proc/sys/vm"]).await.failed_with("vm/drop_caches");
        assert_eq!(read("vm/swappiness"), "7\n");
    }
    node.cli(&["upload", guest.id(), "/dev/zero", "/copy"]).await.failed_with("not a file");
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"piped").map(|()| drop(writer)).unwrap();
    Ran::from(node.command(&["upload", guest.id(), "/dev/stdin", "/copy"]).stdin(reader))
        .await
        .ok();
    assert_eq!(guest.sh("cat /copy").await, "piped");
}

#[tokio::test]
async fn folders_are_made_listed_moved_and_removed() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    assert_eq!(
        rpc(&guest, "MakeDir", json!({"path": "top/b/deep"})).await.unwrap()["entry"]["owner"],
        "user"
    );
    assert!(
        rpc(&guest, "MakeDir", json!({"path": "top"})).await.unwrap_err().is_rpc("already_exists")
    );
    guest.sh("cd /home/user/top; touch a b/deep/hidden; ln -s b c; ln -s loop loop").await;
    let entries =
        rpc(&guest, "ListDir", json!({"path": "top", "depth": 2})).await.unwrap()["entries"].take();
    assert_eq!(column(&entries, "name"), ["a", "b", "deep", "c", "loop"]);
    assert_eq!(
        [&entries[3]["type"], &entries[3]["symlinkTarget"]],
        ["FILE_TYPE_DIRECTORY", "/home/user/top/b"]
    );
    for (path, code) in
        [("top/a", "invalid_argument"), ("top/z", "not_found"), ("top/loop", "failed_precondition")]
    {
        assert!(
            rpc(&guest, "ListDir", json!({"path": path})).await.unwrap_err().is_rpc(code),
            "{path}"
        );
    }
    rpc(&guest, "Move", json!({"source": "top/a", "destination": "new/a"})).await.unwrap();
    for _ in 0..2 {
        rpc(&guest, "Remove", json!({"path": "top"})).await.unwrap();
    }
    assert_eq!(guest.sh("cd /home/user; find . | xargs").await, ". ./new ./new/a");
}

#[tokio::test]
async fn both_kinds_of_watch_see_an_upload_and_a_polled_one_outlives_a_pause() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let watch = json!({"path": "/tmp", "recursive": true, "includeEntry": true});
    let watcher = rpc(&guest, "CreateWatcher", watch.clone()).await.unwrap();
    guest.pause().await;
    guest.resume().await;
    let mut stream = guest.stream(SERVICE, "WatchDir", &watch, None).await;
    assert_eq!(stream.next().await, json!({"start": {}}));

    guest.envd().write_file("/tmp/a", "x").await.unwrap();
    let expected = ["EVENT_TYPE_CREATE", "EVENT_TYPE_CHMOD", "EVENT_TYPE_WRITE"];
    let events = rpc(&guest, "GetWatcherEvents", watcher.clone()).await.unwrap()["events"].take();
    assert_eq!(column(&events, "type"), expected);
    for kind in expected {
        let event = stream.next().await["filesystem"].take();
        assert_eq!(
            [&event["type"], &event["name"], &event["entry"]["path"]],
            [kind, "a", "/tmp/a"]
        );
    }
    rpc(&guest, "RemoveWatcher", watcher.clone()).await.unwrap();
    assert!(rpc(&guest, "GetWatcherEvents", watcher).await.unwrap_err().is_rpc("not_found"));
    let (_, last) = guest.stream(SERVICE, "WatchDir", &watch, Some(100)).await.rest().await;
    assert_eq!(last["error"]["code"], "deadline_exceeded");
}

#[tokio::test]
async fn writes_to_one_file_at_once_leave_one_of_the_contents() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let envd = guest.envd();
    guest.sh("touch /file; ln /file /link").await;
    // The first stops halfway, until the second has had every chance to overtake it.
    let (go_on, told) = tokio::sync::oneshot::channel::<()>();
    let half = || Ok::<_, std::io::Error>(vec![b'a'; 1 << 20]);
    let halves = stream::iter([half()]).chain(stream::once(told.map(move |_| half())));
    let first = envd.write_file("/file", reqwest::Body::wrap_stream(halves));
    let second = async {
        until("the first has begun", async || guest.sh("stat -c %s /file").await != "0").await;
        let opened = async {
            until("the second has opened the file, or has ended", async || {
                guest.agents_files(&node).await.contains(&"/link".into())
                    || guest.sh("stat -c %s /file").await == "5"
            })
            .await;
            drop(go_on);
        };
        tokio::join!(envd.write_file("/link", "short"), opened).0
    };
    tokio::try_join!(first, second).unwrap();
    assert_eq!(envd.read_file("/file").await.unwrap(), "short");
}

#[tokio::test]
async fn a_slow_upload_of_a_hundred_thousand_files_finishes() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    for number in 0..100_000 {
        let folder = node.path(&format!("tree/{}", number / 1000));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(number.to_string()), number.to_string()).unwrap();
    }
    // Longer than the 30 s after which an HTTP client's own default gives up.
    guest
        .spawn("fsfreeze --freeze /; touch /dev/shm/frozen; sleep 45; fsfreeze --unfreeze /")
        .await;
    guest.sh("until [ -e /dev/shm/frozen ]; do sleep 0.1; done").await;
    node.cli(&["upload", guest.id(), "tree", "/"]).await.ok();
    guest
        .expect(&[("find /tree -type f | wc -l", "100000"), ("cat /tree/99/99999", "99999")])
        .await;
}
