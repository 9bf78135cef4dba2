//! What an image becomes, what it costs, and what happens to a bad one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use ortet_api::{AttachedDrive, NewColdSandbox, RegistryImage};
use serde_json::json;

use crate::harness::{Image, Layer, Node, Plan, Registry, TEMPLATE, drop_caches, gzip, sha256};

/// What GNU tar makes of a file dated 2020 that is a gibibyte of nothing and then a word.
fn sparse_layer(folder: &Path, format: &str) -> Vec<u8> {
    let script = "truncate -s 1G $0 && echo end >> $0 && touch -d @1577934245 $0 \
        && tar --sparse --format=$0 -c $0 && rm $0";
    Command::new("sh").args(["-c", script, format]).current_dir(folder).output().unwrap().stdout
}

#[tokio::test]
async fn an_image_behaves_as_it_does_under_docker_exec() {
    let node = Node::start().await;
    let canary = node.path("canary");
    let file = |layer: Layer, path: &str| layer.file(path, 0o644, path);
    let layer = |paths: &[&str]| paths.iter().copied().fold(Layer::default(), file);
    let first = layer(&["d/gone", "d/again", "o/old", "o/sub/old", "real/1"]);
    let first = first.folder("app", 0o777).symlink("via", "/real");
    let image = Image::busybox()
        .layer(first.symlink("out", &format!("../../..{}", node.path("").display())))
        .layer(layer(&["d/.wh.gone", "d/.wh.again", "o/new", "o/.wh..wh..opq", "via/2"]))
        .layer(layer(&["d/again", "real/3"]).folder(&node.path("").to_str().unwrap()[1..], 0o755))
        .layer(layer(&["out/canary"]))
        .tar(sparse_layer(&node.path(""), "gnu"))
        .tar(sparse_layer(&node.path(""), "posix"))
        .config(json!({"User": "1234:1234", "WorkingDir": "/srv", "Env": ["PATH=/opt:/bin"]}));
    node.pull(&image, "image").await;

    let guest = node.sandbox_from("image").await;
    let expected = [
        ("id; pwd; echo $HOME $PATH", "uid=1234 gid=1234 groups=1234 /srv / /opt:/bin"),
        ("stat -c %Y:%s /gnu /posix", "1577934245:1073741828 1577934245:1073741828"),
        ("du -k /gnu /posix; tail -c 4 /posix", "4\t/gnu 4\t/posix end"),
        ("find /d /o -mindepth 1", "/d/again /o/new"),
        ("ls /real; readlink /via", "1 2 3 /real"),
        (&format!("cat {}", canary.display()), "out/canary"),
        ("touch /tmp/f; stat -c %d:%i /tmp/f > /tmp/was; mv /tmp/f /app/", ""),
        ("stat -c %d:%i /app/f | cmp - /tmp/was && echo renamed", "renamed"),
    ];
    guest.expect(&expected).await;
    assert!(!canary.exists(), "a link was followed on the host");

    let script = "echo 127.0.0.9 added >> /etc/hosts
        for name in localhost $(hostname) added; do ping -4 -c 1 $name > /dev/null || exit; done";
    node.cli(&["exec", "--user=root", guest.id(), "sh", "-c", script]).await.ok();
}

#[tokio::test]
async fn an_image_with_musl_and_no_tools_takes_files_and_says_why_a_command_fails() {
    let node = Node::start().await;
    let loader = fs::read("/lib/ld-musl-x86_64.so.1").expect("the tests need the package musl");
    let layer = Layer::default().file("lib/ld-musl-x86_64.so.1", 0o755, loader);
    let needs_glibc = fs::read("/bin/true").unwrap();
    node.pull(&Image::default().layer(layer.file("true", 0o755, needs_glibc)), "bare").await;
    let plan = Plan::from_template("bare").step("WORKDIR", &["/made"]);
    let plan = plan.copy(&["f", "deep/"], Layer::default().file("f", 0o644, "copied"));
    node.build("built", &plan).await;

    let guest = node.sandbox_from("built").await;
    node.cli(&["download", guest.id(), "/made/deep/f", "back"]).await.ok();
    assert_eq!(fs::read_to_string(node.path("back")).unwrap(), "copied");
    node.cli(&["exec", guest.id(), "/lib/ld-musl-x86_64.so.1"]).await.failed_with("musl libc");
    node.cli(&["exec", guest.id(), "/true"]).await.failed_with("/true");
    let failed = node.start_build("built", &plan.step("RUN", &["ls"])).await.ended().await;
    assert!(failed.reason.as_ref().unwrap().message.contains("/bin/"), "{failed:?}");
}

fn stored_bytes(node: &Node) -> u64 {
    let mut du = Command::new("du");
    let output = du.args(["--one-file-system", "-sB1"]).arg(node.data_dir()).output().unwrap();
    str::from_utf8(&output.stdout).unwrap().split('\t').next().unwrap().parse().unwrap()
}

/// Bytes that do not compress.
fn noise(mebibytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; mebibytes << 20];
    std::io::Read::read_exact(&mut fs::File::open("/dev/urandom").unwrap(), &mut bytes).unwrap();
    bytes
}

#[tokio::test]
async fn shared_layers_are_fetched_converted_and_stored_once() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let (large, small) = (noise(12), noise(1));
    let first = || Image::busybox().layer(Layer::default().file("large", 0o644, large.clone()));
    let second = first().layer(Layer::default().file("small", 0o644, small.clone()));
    let first = registry.push(&node, &first(), "first").await;
    let second = registry.push(&node, &second, "second").await;

    // Their sizes differ, so these are two builds.
    let pull =
        async |memory| node.cli(&["pull", &first, "--name", memory, "--memory", memory]).await;
    let (one, other) = tokio::join!(pull("256"), pull("272"));
    assert_eq!((one.stderr.clone() + &other.stderr).matches("Converting").count(), 1);
    one.ok();
    other.ok();

    let before = stored_bytes(&node);
    let pulled = node.cli(&["pull", &second]).await;
    let added = stored_bytes(&node).saturating_sub(before);
    assert!(pulled.stderr.contains("2 of 3 layers are converted already"), "{pulled:?}");
    assert!((1 << 20..8 << 20).contains(&added), "the second image cost {added} bytes");
    assert_eq!(registry.blobs_served_over(8 << 20), 1);

    let hashes = node.sandbox_from("second").await.sh("sha256sum /large /small").await;
    assert_eq!(hashes, format!("{}  /large\n{}  /small", sha256(large), sha256(small)));
}

#[tokio::test]
async fn a_sandbox_starts_straight_from_an_image_and_its_drives_follow_a_pause_and_a_fork() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let image = registry.push(&node, &Image::busybox(), "busybox:v1").await;
    assert_eq!(node.sandbox_from(&image).await.sh("id -un; pwd").await, "root\n/");

    let data = Image::default().layer(Layer::default().file("set", 0o644, "given\n"));
    let data = registry.push(&node, &data, "data").await;
    let drive = |name: &str, read_only| AttachedDrive {
        drive_id: name.into(),
        source: RegistryImage { image: data.clone(), ..RegistryImage::default() },
        read_only: Some(read_only),
        mount_path: Some(format!("/{name}")),
    };
    let attached_drives = Some(vec![drive("fixed", true), drive("open", false)]);
    let parent = node.cold(NewColdSandbox { image, attached_drives, ..Default::default() }).await;
    parent.sh("! touch /fixed/x && echo parent >> /open/set").await;
    parent.pause().await;
    parent.resume().await;
    let child = parent.fork(1).await.remove(0);
    child.sh(&format!("echo child >> /open/set; {}", drop_caches())).await;
    child.expect(&[("cat /fixed/set /open/set", "given given parent child")]).await;
    parent.expect(&[("cat /open/set", "given parent")]).await;
}

/// A registry that answers every request with `status`, or with nothing at all.
fn broken_registry(status: Option<u16>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = format!("{}/app", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
            // Without a status, this reads on until the node hangs up.
            lines.find(|line| line.is_empty() && status.is_some());
            let reply = format!("HTTP/1.1 {} No\r\nretry-after: 0\r\n\r\n", status.unwrap_or(0));
            let _ = stream.write_all(reply.as_bytes());
        }
    });
    name
}

#[tokio::test]
async fn a_bad_image_or_registry_gives_its_cause_and_leaves_nothing() {
    let node = Node::with_config("image.stall_timeout_seconds = 2").await;
    let on_busybox = |name: &str, tar: Vec<u8>| Image::busybox().tar(tar).write(&node.path(name));
    let layer = |content: &str| Layer::default().file("xx/xx/escaped", 0o644, content).tar();

    let mut escaping = layer("");
    let mut header = tar::Header::from_byte_slice(&escaping[..512]).clone();
    header.as_old_mut().name[..5].copy_from_slice(b"../..");
    header.set_cksum();
    escaping[..512].copy_from_slice(header.as_bytes());
    fs::write(node.path("escaping.tar"), &escaping).unwrap();

    let mut bomb = tar::Header::new_gnu();
    bomb.set_path("zeros").unwrap();
    bomb.set_mode(0o644);
    bomb.set_size(64 << 30);
    bomb.set_cksum();
    let zeros = zstd::encode_all(&vec![0; 32 << 20][..], 1).unwrap().repeat(2048);
    let bomb = [zstd::encode_all(&bomb.as_bytes()[..], 1).unwrap(), zeros].concat();

    let forged = on_busybox("forged", layer("honest"));
    fs::write(node.path("forged/blobs/sha256").join(sha256(layer("honest"))), layer("forged"))
        .unwrap();

    let cases = [
        (on_busybox("escaping", escaping), "../../escaped"),
        (format!("docker-archive:{}", node.path("escaping.tar").display()), "has a '..'"),
        (on_busybox("bomb", bomb), "decompression bomb"),
        (forged, "wrong digest"),
        // The config gives the digest of what is stored, where that of the plain tar belongs.
        (on_busybox("diff-id", gzip(&layer(""))), "wrong digest"),
        (Image::busybox().architecture("arm64").write(&node.path("arm")), "it is for linux/arm64"),
        (broken_registry(None), "stalled"),
        (broken_registry(Some(401)), "401 Unauthorized"),
        (broken_registry(Some(404)), "404 Not Found"),
        (broken_registry(Some(429)), "429 Too Many Requests"),
    ];
    for (source, cause) in cases {
        node.cli(&["pull", &source, "--name", "bad"]).await.failed_with(cause);
    }
    let templates = node.client().templates().await.unwrap();
    assert_eq!(
        templates.into_iter().flat_map(|found| found.aliases).collect::<Vec<_>>(),
        [TEMPLATE]
    );
    node.cli(&["start", "--detach", "bad"]).await.failed_with("bad");
    assert!(node.machines().is_empty());
    let found =
        Command::new("find").arg(node.path("")).args(["-name", "escaped"]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&found.stdout), "");

    // Nothing of the forged layer was remembered under the honest one's name.
    node.cli(&["pull", &on_busybox("honest", layer("honest")), "--name", "bad"]).await.ok();
    assert_eq!(node.sandbox_from("bad").await.sh("cat /xx/xx/escaped").await, "honest");
}
