//! Snapshots that leave a node: pushed, exported, and imported elsewhere.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ortet_store::Layers;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{Guest, Node, Ran, Registry, Reply, TEMPLATE, needs_vm, sha256, skopeo};

const SECRET: &str = "hunter2-f00dfeed";
const KEPT: &str = "a-file-that-stays";

/// Describes each entry of the root disk that no filesystem is mounted on, nor in.
const SURVEY: &str = r#"cd /; for top in bin home root tmp work etc/passwd; do find $top; done | sort |
    while read -r name; do stat -c '%N %F %a %u %g %h %Y %t %T' "$name"
    if [ -f "$name" ] && ! [ -L "$name" ]; then sha256sum "$name"; fi; done"#;

fn holds(bytes: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(text)
}

/// Each of these files, and the blocks of those that are overlaybd layers.
fn unpacked(node: &Node, folder: &Path) -> Vec<u8> {
    let (layers, mut all) = (Layers::open(&node.path("unpacked")).unwrap(), Vec::new());
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            all.extend(unpacked(node, &path));
            continue;
        }
        all.extend(fs::read(&path).unwrap());
        if let Ok((layer, _)) = layers.convert(File::open(path).unwrap(), u64::MAX) {
            all.extend(fs::read(layer.id().path_in(layers.dir())).unwrap());
        }
    }
    all
}

async fn on_host(node: &Node, script: &str) -> String {
    Ran::from(Command::new("sh").args(["-ec", script]).current_dir(node.path(""))).await.ok()
}

#[tokio::test]
async fn a_pushed_or_exported_disk_has_its_files_and_nothing_else() {
    let node = Node::start().await;
    let guest = node.sandbox_with(json!({"envVars": {"TOKEN": SECRET}})).await;
    let write = "mkdir /work; cd /work; echo $TOKEN >deleted; echo $TOKEN >overwritten; : >$TOKEN";
    guest.sh(&format!("{write}; sync")).await;
    // This seals them in a layer of their own.
    guest.snapshot(None).await;
    guest
        .sh(&format!(
            "cd /work; rm deleted $TOKEN; echo {KEPT} | dd of=overwritten conv=notrunc status=none
             ln overwritten hard; ln -s /no/where 'é link'; mkfifo pipe; mknod null c 1 3
             echo end | dd of=sparse bs=1M seek=3 status=none; chown 1000:42 hard; chmod 4750 hard"
        ))
        .await;
    let tree = guest.sh(SURVEY).await;
    guest.snapshot(Some("mine")).await;
    guest.kill().await;

    let registry = Registry::start_open(&node).await;
    node.cli(&["snapshot", "push", "mine", &format!("{}/pushed", registry.address)]).await.ok();
    node.cli(&["snapshot", "push", "mine", "oci-archive:image.tar:app:v1"]).await.ok();
    node.cli(&["snapshot", "export", "mine", "disk.tar", "--disk-only"]).await.ok();
    let unpack = "mkdir image disk; tar -C image -xf image.tar; tar -C disk -xf disk.tar";
    on_host(&node, &format!("{unpack}; cd disk; sha256sum -c SHA256SUMS")).await;
    let own = unpacked(&node, &node.data_dir().join("layers"));
    assert!(holds(&own, SECRET), "this test cannot see into layers");
    for place in ["registry", "image", "disk"] {
        let all = unpacked(&node, &node.path(place));
        assert!(holds(&all, KEPT) && holds(&all, "PATH=") | holds(&all, "\"env\""), "{place}");
        assert!(!holds(&all, SECRET), "{place}");
    }

    on_host(&node, "umoci unpack --image image:v1 bundle").await;
    let mut survey = Command::new("chroot");
    survey.arg(node.path("bundle/rootfs")).args(["/bin/sh", "-c", SURVEY]);
    assert_eq!(Ran::from(&mut survey).await.ok(), tree);
    let [saved, copy] = ["image.tar:app:v1", "copy"].map(|it| node.path(it).display().to_string());
    skopeo(&[&format!("docker-archive:{saved}"), &format!("dir:{copy}")]).await;

    if needs_vm("an imported disk is never trusted") {
        return;
    }
    // A team needs nobody's leave to import a disk.
    let key =
        node.call(&node.key(), Method::POST, "/keys", json!({"team": "red"})).await.field("key");
    let mut import = node.command(&["snapshot", "import", "disk.tar", "--name=back"]);
    Ran::from(import.env("ORTET_API_KEY", &key)).await.ok();
    let red = ortet_api::client::Client::new(node.url(), &key).unwrap();
    let back = Guest::create(red, "back", Default::default()).await;
    assert_eq!(back.sh(&format!("{SURVEY}; echo $TOKEN")).await, tree);
}

/// An export with its files as `change` leaves them, and with true checksums.
fn forged(export: &[u8], change: impl FnOnce(&mut Value, &mut Vec<Vec<u8>>)) -> Vec<u8> {
    let read = |entry: std::io::Result<tar::Entry<'_, _>>| {
        let mut bytes = Vec::new();
        entry.unwrap().read_to_end(&mut bytes).map(|_| bytes).unwrap()
    };
    let mut layers: Vec<_> =
        tar::Archive::new(export).entries().unwrap().map(read).skip(1).collect();
    let mut description: Value = serde_json::from_slice(&layers.remove(0)).unwrap();
    change(&mut description["snapshot"], &mut layers);
    let layers = layers.into_iter().enumerate().map(|(index, it)| (format!("layers/{index}"), it));
    let description = ("snapshot.json".to_owned(), description.to_string().into_bytes());
    let files: Vec<_> = [description].into_iter().chain(layers).collect();
    let sums: String = files.iter().map(|(name, it)| format!("{}  {name}\n", sha256(it))).collect();
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in [("SHA256SUMS".to_owned(), sums.into_bytes())].into_iter().chain(files) {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    tar.into_inner().unwrap()
}

#[tokio::test]
async fn an_exported_snapshot_goes_on_elsewhere_and_a_damaged_or_hostile_one_is_refused() {
    if needs_vm("a container's memory is never exported") {
        return;
    }
    let (first, second) = tokio::join!(Node::start(), Node::empty(""));
    let options = json!({"envVars": {"TOKEN": SECRET}, "allow_internet_access": false});
    let guest = first.sandbox_with(options).await;
    let pid = guest.spawn("exec sleep 100000").await;
    guest.sh("echo unsynced >/file; echo in-ram >/dev/shm/file").await;
    let id = guest.snapshot(None).await.snapshot_id;
    guest.kill().await;
    let path = second.path("export").display().to_string();
    first.cli(&["snapshot", "export", &id, &path]).await.failed_with("--with-memory");
    first.cli(&["snapshot", "export", TEMPLATE, &path, "--with-memory"]).await.failed_with("none");
    assert!(!Path::new(&path).exists());
    first.cli(&["snapshot", "export", &id, &path, "--with-memory"]).await.ok();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);

    let (export, layers) = (fs::read(&path).unwrap(), second.data_dir().join("layers"));
    let (count, mut flipped) = (|| fs::read_dir(&layers).unwrap().count(), export.clone());
    let before = count();
    flipped[export.len() / 2] ^= 1;
    let with = |pointer: &str, value: Value| {
        forged(&export, |snapshot, _| *snapshot.pointer_mut(pointer).unwrap() = value)
    };
    let own_layer = fs::read_dir(&layers).unwrap().next().unwrap().unwrap().file_name();
    for (file, cause) in [
        (Vec::new(), "ends before SHA256SUMS"),
        (vec![b'x'; 4096], "no tar"),
        (export[..export.len() / 2].to_vec(), "cut short"),
        (flipped, "is damaged"),
        (with("/disks/0/layers", json!([own_layer.to_str()])), "names layers"),
        (with("/disks/0/size", json!(1_u64 << 60)), "a disk has"),
        (with("/disks/0/size", json!(4096)), "unpacks to"),
        (with("/disks", json!([])), "one disk for the root"),
        (with("/layout/size/vcpus", json!(1000)), "cpuCount is 1000"),
        (with("/layout/mounts", json!([{"path": "/proc", "read_only": true}])), "mounted"),
        (with("/memory/ram/size", json!(4096)), "does not fit"),
        (with("/memory/devices", json!("AAAA")), "device state"),
        (with("/memory/origin/vmm/cpu_model", json!("Z80")), "Z80"),
        (forged(&export, |_, layers| layers[0].truncate(5000)), "layers/0"),
        (forged(&export, |_, layers| layers.truncate(1)), "ends before layers/1"),
    ] {
        fs::write(second.path("bad"), file).unwrap();
        second.cli(&["snapshot", "import", "bad"]).await.failed_with(cause);
    }
    let key = second.call(&second.key(), Method::POST, "/keys", json!({"team": "red"})).await;
    let import = second.http(Method::POST, "/snapshots/import").body(export.clone());
    Reply::to(import.header("x-api-key", key.field("key"))).await.assert_error(403, "admin key");
    assert_eq!(second.cli(&["snapshot", "ls", "-q"]).await.ok(), "");
    crate::harness::until("the refused layers are gone", async || count() == before).await;

    let import = async |file: Vec<u8>| {
        let request = second.http(Method::POST, "/snapshots/import?name=moved").body(file);
        Reply::to(request.header("x-api-key", second.key()).header("idempotency-key", "k")).await
    };
    let (one, repeat) = tokio::join!(import(export.clone()), import(export));
    assert_eq!(one.field("snapshotID"), repeat.field("snapshotID"));
    import(b"another".into()).await.assert_error(422, "different request");
    let moved = second.sandbox_from("moved").await;
    let check = format!("cat /proc/{pid}/comm /file /dev/shm/file; echo $TOKEN");
    moved.expect(&[(&check, &format!("sleep unsynced in-ram {SECRET}"))]).await;
    let detail = second.client().sandbox(moved.id()).await.unwrap();
    assert_eq!(detail.allow_internet_access, Some(false));
}
