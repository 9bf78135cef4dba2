//! Random changes, made in a sandbox and in a folder on the host. The host's two trees say what the
//! diff must be, and git says whether the patch leads from one to the other.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use ortet_api::client::DiffOf;

use crate::harness::{Guest, Node, Ran, full_size, in_containers};

const NAMES: &[&[u8]] = &[
    b"a",
    b"a.txt",
    b"a b ",
    b"b",
    b"-rf",
    b"line\nbreak",
    b"tab\t\"quote\"\\",
    b"\xff\xfe",
    b"\xfe\xff",
    b"\x1b[2J<img src=x>",
    "näme 日本".as_bytes(),
    b"100%+&=#",
    &[b'n'; 120],
];

#[derive(Clone, Debug, PartialEq)]
struct Found {
    kind: &'static str,
    /// A file's content, or a link's target.
    bytes: Vec<u8>,
    mode: u32,
    owner: (u32, u32),
}

type Tree = BTreeMap<PathBuf, Found>;

fn read_tree(top: &Path) -> Tree {
    let (mut tree, mut pending) = (Tree::new(), vec![PathBuf::new()]);
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(top.join(&folder)).unwrap().map(Result::unwrap) {
            let (path, about) = (folder.join(entry.file_name()), entry.metadata().unwrap());
            let (kind, bytes) = if about.is_dir() {
                pending.push(path.clone());
                ("folder", Vec::new())
            } else if about.is_file() {
                ("file", fs::read(entry.path()).unwrap())
            } else if about.is_symlink() {
                ("symlink", fs::read_link(entry.path()).unwrap().as_os_str().as_bytes().into())
            } else {
                ("fifo", Vec::new())
            };
            let (mode, owner) = (about.mode() & 0o7777, (about.uid(), about.gid()));
            tree.insert(path, Found { kind, bytes, mode, owner });
        }
    }
    tree
}

/// A path as one word of a shell script that is ASCII.
fn word(path: &Path) -> String {
    let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() {
        true => char::from(byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    format!(
        "\"$(printf './{}')\"",
        String::from_iter(path.as_os_str().as_bytes().iter().map(spell))
    )
}

/// A command that changes `tree`. It never writes through a link.
fn random_change(random: &mut Rng, tree: &Tree) -> Option<String> {
    let of_kind = |kind| Vec::from_iter(tree.iter().filter(|it| it.1.kind == kind).map(|it| it.0));
    let top = PathBuf::new();
    let folder = random.choice([of_kind("folder"), vec![&top]].concat())?;
    let new = folder.join(OsStr::from_bytes(random.choice(NAMES)?));
    let any = random.choice(Vec::from_iter(tree.keys()));
    let file = random.choice(of_kind("file")).map(|path| word(path));
    let (n, clear) = (random.u32(1..3000), format!("rm -rf {}", word(&new)));
    let is_apart = |other: &&PathBuf| !new.starts_with(other) && !other.starts_with(&new);
    let (apart, new) = (any.filter(is_apart).map(|path| word(path)), word(&new));
    Some(match random.u32(..21) {
        0..3 => format!("{clear}; mkdir {new}"),
        3..6 => format!("{clear}; seq {n} >{new}"),
        6 => format!(
            "{clear}; printf '{}' >{new}",
            random.choice(["", "no end", "a\\r\\nb\\377\\n"])?
        ),
        7 => format!("{clear}; seq {n}0 | tr '1\\n' '\\000\\377' >{new}"),
        8 => format!("{clear}; ln -s {} {new}", "far".repeat(random.usize(1..40))),
        9 => format!("{clear}; mkfifo {new}"),
        10 => format!("{clear}; test ! -f {0} || ln {0} {new}", file?),
        11 | 12 => format!("{clear}; mv {} {new}", apart?),
        13 => format!("rm -rf {}", word(any?)),
        14 => format!("chmod {} {}", random.choice(["644", "755", "600", "4711"])?, file?),
        15 => format!("chown -h {n}:7 {}", word(any?)),
        16 => format!("sed -i '/{}$/d; {n}s/^/x/' {}", n % 100, file?),
        17 => format!("truncate -s {} {}", n * 40, file?),
        // The same bytes in other blocks, and with another time, are no change.
        18 => format!("cp -p {0} copy; mv copy {0}; touch {0}", file?),
        // The size and the time stay as they were.
        _ => format!(
            "touch -r {0} time; printf Z | dd of={0} bs=1 seek={1} conv=notrunc 2>/dev/null
            touch -r time {0}; rm time",
            file?,
            n % 9
        ),
    })
}

/// Changes the host's folder and the guest's `/tree` alike.
async fn change_both(random: &mut Rng, host: &Path, guest: &Guest) -> Tree {
    let (mut tree, mut script) = (read_tree(host), String::new());
    for _ in 0..random.usize(1..40) {
        let Some(change) = random_change(random, &tree) else { continue };
        let change = format!("umask 22; {change}\n");
        let mut shell = Command::new("/bin/busybox");
        Ran::of(&shell.args(["sh", "-ec", &change]).current_dir(host).output().unwrap()).ok();
        script += &change;
        tree = read_tree(host);
    }
    guest.sh(&format!("set -e; cd /tree\n{script}")).await;
    tree
}

/// Each change as its exact path, percent-encoded, and how it has changed.
fn expected(before: &Tree, after: &Tree) -> Vec<(String, String)> {
    let describe = |path: &PathBuf| {
        let how = match (before.get(path), after.get(path)) {
            (None, Some(new)) => format!("added {}", new.kind),
            (Some(old), None) => format!("removed {}", old.kind),
            (Some(old), Some(new)) if old.kind != new.kind => "changed type".into(),
            (Some(old), Some(new)) if old != new => {
                let bytes = if old.kind == "file" { "content" } else { "target" };
                let differs = [
                    (bytes, old.bytes != new.bytes),
                    ("mode", old.mode != new.mode),
                    ("owner", old.owner != new.owner),
                ];
                let differs = differs.into_iter().filter(|it| it.1).map(|it| it.0);
                format!("changed {}", Vec::from_iter(differs).join(" "))
            }
            _ => return None,
        };
        let path = Path::new("/tree").join(path);
        let encode = |&byte: &u8| match byte.is_ascii_alphanumeric() {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let raw = || path.as_os_str().as_bytes().iter().map(encode).collect();
        Some((path.to_str().map_or_else(raw, Into::into), how))
    };
    BTreeSet::from_iter(before.keys().chain(after.keys()))
        .into_iter()
        .filter_map(describe)
        .collect()
}

/// What a checkout of git has of a tree.
fn checkout(tree: &Tree) -> Tree {
    let kept = tree.iter().filter(|(_, found)| matches!(found.kind, "file" | "symlink"));
    let plain = |found: &Found| Found {
        mode: if found.mode & 0o100 == 0 { 0o644 } else { 0o755 },
        owner: (0, 0),
        ..found.clone()
    };
    kept.map(|(path, found)| (path.clone(), plain(found))).collect()
}

/// Gives the number of changes.
async fn check(
    node: &Node,
    (from, before): (Option<&str>, &Tree),
    (to, after): (&str, &Tree),
) -> usize {
    let of = DiffOf { from: from.map(Into::into), to: to.into(), paths: Vec::new() };
    let changes = node.client().diff(&of).await.unwrap().changes;
    let in_tree = changes.into_iter().filter(|change| change.path.starts_with("/tree"));
    let found = Vec::from_iter(in_tree.map(|change| {
        let how = match (change.before, change.after) {
            (Some(info), None) | (None, Some(info)) => info.kind,
            _ => change.differs.join(" "),
        };
        (change.raw_path.unwrap_or(change.path), format!("{} {how}", change.change))
    }));
    assert_eq!(found, expected(before, after), "{of:?}");

    let folder = tempfile::tempdir().unwrap();
    let (copy, file) = (folder.path().join("copy"), folder.path().join("patch"));
    fs::create_dir(&copy).unwrap();
    for (path, found) in checkout(before) {
        let path = copy.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if found.kind == "symlink" {
            symlink(OsStr::from_bytes(&found.bytes), path).unwrap();
        } else {
            fs::write(&path, found.bytes).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(found.mode)).unwrap();
        }
    }
    let arguments = Vec::from_iter(["diff", "--patch", "--relative=/tree"].into_iter().chain(from));
    let printed = node.command(&arguments).arg(to).output().await.unwrap();
    fs::write(&file, &printed.stdout).unwrap();
    Ran::of(&printed).ok();
    let mut git = Command::new("git");
    git.args(["apply", "--allow-empty"]).arg(&file).current_dir(&copy);
    git.env("GIT_CEILING_DIRECTORIES", folder.path()).env("GIT_CONFIG_GLOBAL", "/dev/null");
    Ran::of(&git.output().expect("the tests need the package git")).ok();
    let (applied, wanted) = (checkout(&read_tree(&copy)), checkout(after));
    assert_eq!(expected(&applied, &wanted), [], "{of:?}");
    found.len()
}

#[tokio::test]
async fn diffs_and_patches_match_two_real_trees_after_random_changes() {
    let rounds = if full_size() {
        150
    } else if in_containers() {
        10
    } else {
        4
    };
    let (node, host, mut random) =
        (Node::start().await, tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let mut guest = node.sandbox().await;
    guest.sh("mkdir /tree").await;
    let (mut kept, mut changes) = (Vec::<(String, Tree)>::new(), 0);
    for _ in 0..rounds {
        let at_fork = change_both(&mut random, host.path(), &guest).await;
        let child = guest.fork(1).await.remove(0);
        std::mem::replace(&mut guest, child).kill().await;
        let now = change_both(&mut random, host.path(), &guest).await;
        let snapshot = guest.snapshot(None).await.snapshot_id;
        let name = if random.bool() { &*snapshot } else { guest.id() };
        changes += check(&node, (None, &at_fork), (name, &now)).await;
        if let Some((older, then)) = random.choice(&kept) {
            changes += check(&node, (Some(name), &now), (older, then)).await;
        }
        kept.push((snapshot, now));
    }
    assert!(changes > 5 * rounds, "only {changes} changes were compared");
}
