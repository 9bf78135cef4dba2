//! Random stacks of layers give a guest the tree that `umoci unpack` gives the host.
//!
//! Each stack has a folder of its own, so that one image and one sandbox serve for all of them.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::process::Command;

use ortet_api::client::Exec;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tar::{EntryType, Header};

use crate::harness::{Image, Layer, Node, in_containers, sha256};

const STACKS: usize = 24;
const LAYERS: usize = 5;
const CHANGES_PER_LAYER: usize = 12;

/// Lists a tree with all that it holds. The same GNU tar runs on both sides.
const SURVEY: &str = "--create --format=posix --sort=name --numeric-owner --xattrs \
    --xattrs-include=* --pax-option=delete=atime,delete=ctime stacks";

/// Makes layers that are valid on top of each other.
struct Generator {
    random: TestRng,
    /// What the layers so far leave, with each entry's header.
    tree: BTreeMap<PathBuf, Header>,
    /// What the present layer has named. Naming a path twice, or hiding it, has no agreed meaning.
    touched: Vec<PathBuf>,
    tar: tar::Builder<Vec<u8>>,
}

impl Generator {
    fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(..choices.len())].clone()
    }

    fn existing(&self, stack: &str, wanted: EntryType) -> Vec<PathBuf> {
        let entries = self.tree.iter().filter(|(_, header)| header.entry_type() == wanted);
        entries.map(|(path, _)| path.clone()).filter(|path| path.starts_with(stack)).collect()
    }

    fn layer(&mut self, first: bool) -> Vec<u8> {
        if first {
            self.add("stacks".into(), EntryType::Directory);
        }
        for stack in (0..STACKS).map(|index| format!("stacks/{index}")) {
            if first {
                self.add(stack.as_str().into(), EntryType::Directory);
            }
            (0..CHANGES_PER_LAYER).for_each(|_| self.change(&stack));
        }
        self.touched.clear();
        std::mem::replace(&mut self.tar, tar::Builder::new(Vec::new())).into_inner().unwrap()
    }

    fn change(&mut self, stack: &str) {
        let folder = self.choose(&self.existing(stack, EntryType::Directory));
        let path = folder.join(self.choose(&["a", "b", "c", "é f", &"long".repeat(30)]));
        if self.touched.iter().any(|touched| touched.starts_with(&path)) {
            return;
        }
        let files = self.existing(stack, EntryType::Regular);
        let files: Vec<_> = files.into_iter().filter(|file| !file.starts_with(&path)).collect();
        let is_folder = self.tree.get(&path).is_some_and(|found| found.entry_type().is_dir());
        match self.random.random_range(0..14) {
            0 | 1 if self.tree.contains_key(&path) => {
                self.marker(folder.join(format!(".wh.{}", path.file_name().unwrap().display())));
                self.tree.retain(|known, _| !known.starts_with(&path));
                self.touched.push(path);
            }
            2..=4 if is_folder => {
                self.add(path.clone(), EntryType::Directory);
                self.marker(path.join(".wh..wh..opq"));
                self.tree.retain(|known, _| *known == path || !known.starts_with(&path));
            }
            5 | 6 if !files.is_empty() => {
                let target = self.choose(&files);
                let mut header = self.tree[&target].clone();
                self.record(path.clone(), &header);
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                self.tar.append_link(&mut header, path, &target).unwrap();
                self.touched.push(target);
            }
            7 => self.add(path, EntryType::Symlink),
            8 => {
                let kind = self.choose(&[EntryType::Fifo, EntryType::Char, EntryType::Block]);
                // A container has no devices, no ids this high and no `trusted.` attributes.
                self.add(path, if in_containers() { EntryType::Fifo } else { kind });
            }
            9..=11 => self.add(path, EntryType::Regular),
            _ => self.add(path, EntryType::Directory),
        }
    }

    fn marker(&mut self, path: PathBuf) {
        let mut header = Header::new_gnu();
        header.set_mode(0);
        header.set_size(0);
        self.tar.append_data(&mut header, path, &[][..]).unwrap();
    }

    fn add(&mut self, path: PathBuf, kind: EntryType) {
        let size = if kind.is_file() { self.choose(&[0, 1, 512, 5000]) } else { 0 };
        let content: Vec<u8> = (0..size).map(|_| self.choose(&[0, 0, b'x', 0xff])).collect();
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(self.choose(&[0o755, 0o640, 0, 0o4755, 0o2775, 0o1777]));
        header.set_uid(self.choose(&[0, 1000, if in_containers() { 524_287 } else { 3_000_000 }]));
        header.set_gid(self.choose(&[0, 42, 65534]));
        header.set_mtime(self.random.random_range(1..4_000_000_000));
        header.set_device_major(self.choose(&[1, 240])).unwrap();
        header.set_device_minor(self.choose(&[3, 300])).unwrap();

        let time = format!("{}.123456789", header.mtime().unwrap());
        let capability = [[1, 0, 0, 2, 0, 32].as_slice(), &[0; 14]].concat();
        let mut records = vec![("mtime", time.as_bytes()), ("SCHILY.xattr.trusted.t", b"\0\xff")];
        if kind.is_file() || kind.is_dir() {
            records
                .extend([("SCHILY.xattr.user.a", b"1".as_slice()), ("SCHILY.xattr.user.b", b"=")]);
        }
        if kind.is_file() {
            records.push(("SCHILY.xattr.security.capability", &capability));
        }
        records.retain(|_| self.random.random_ratio(1, 3));
        records.retain(|(name, _)| !(in_containers() && name.contains("trusted")));
        self.tar.append_pax_extensions(records).unwrap();

        self.record(path.clone(), &header);
        if kind.is_symlink() {
            let long = "far/".repeat(40);
            let target = self.choose(&["a", "../b", "/stacks", "/no/where", &long]);
            self.tar.append_link(&mut header, path, target).unwrap();
        } else {
            self.tar.append_data(&mut header, path, &content[..]).unwrap();
        }
    }

    /// A folder merges with a folder. Anything else replaces all that was there.
    fn record(&mut self, path: PathBuf, header: &Header) {
        if !header.entry_type().is_dir() {
            self.tree.retain(|known, _| !known.starts_with(&path));
        }
        self.tree.insert(path.clone(), header.clone());
        self.touched.push(path);
    }
}

/// The host's GNU tar, with its libraries.
fn gnu_tar() -> Layer {
    let needs = Command::new("ldd").arg("/bin/tar").output().unwrap().stdout;
    let libraries = str::from_utf8(&needs).unwrap().split_whitespace();
    let layer = Layer::default().file("gnutar", 0o755, fs::read("/bin/tar").unwrap());
    libraries
        .filter_map(|word| word.strip_prefix('/'))
        .fold(layer, |layer, path| layer.file(path, 0o755, fs::read(format!("/{path}")).unwrap()))
}

/// One line for each entry. A second name of a file shows as a link to its first.
fn describe(survey: &[u8]) -> Vec<String> {
    let mut archive = tar::Archive::new(survey);
    let lines = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut content) = (entry.unwrap(), Vec::new());
        let records = entry.pax_extensions().unwrap().into_iter().flatten().map(Result::unwrap);
        let records = records.filter(|record| !record.key().unwrap().ends_with("path"));
        let mut records: Vec<_> = records
            .map(|record| {
                format!("{}={}", record.key().unwrap(), record.value_bytes().escape_ascii())
            })
            .collect();
        records.sort();
        entry.read_to_end(&mut content).unwrap();
        let header = entry.header();
        let device = (header.device_major().ok(), header.device_minor().ok());
        let owner = (header.uid().unwrap(), header.gid().unwrap());
        format!(
            "{} {:?} {:o} {owner:?} {} {device:?} -> {} {records:?} {}",
            entry.path_bytes().escape_ascii(),
            header.entry_type(),
            header.mode().unwrap(),
            header.mtime().unwrap(),
            entry.link_name_bytes().unwrap_or_default().escape_ascii(),
            sha256(content),
        )
    });
    lines.collect()
}

#[tokio::test]
async fn random_stacks_of_layers_unpack_as_umoci_unpacks_them() {
    let seed = std::env::var("ORTET_TEST_SEED").unwrap_or_default();
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &hex::decode(sha256(seed)).unwrap());
    let tar = tar::Builder::new(Vec::new());
    let mut generator = Generator { random, tree: BTreeMap::new(), touched: Vec::new(), tar };
    let layers = (0..LAYERS).map(|index| generator.layer(index == 0));
    let image = layers.fold(Image::busybox().layer(gnu_tar()), Image::tar);

    let node = Node::start().await;
    node.pull(&image, "random").await;
    let survey = format!(
        "set -f; $TAR {SURVEY} && busybox find stacks ! -type d -exec busybox stat -c '%n %h' {{}} + >&2"
    );
    let guest = node.sandbox_from("random").await;
    let found = guest.envd().run(&Exec::shell(&format!("TAR=/gnutar; {survey}"))).await.unwrap();
    assert_eq!(found.exit.code, 0, "{}", String::from_utf8_lossy(&found.stderr));

    let unpack = "umoci unpack --image image-random:latest bundle && cd bundle/rootfs";
    let mut host = Command::new("sh");
    host.arg("-c").arg(format!("{unpack} || exit; TAR=tar; {survey}")).env("LC_ALL", "C");
    let expected = host.current_dir(node.path("")).output().unwrap();
    assert!(expected.status.success(), "{}", String::from_utf8_lossy(&expected.stderr));

    let (entries, expected_entries) = (describe(&found.stdout), describe(&expected.stdout));
    assert_eq!(expected_entries.len(), generator.tree.len());
    for (entry, expected) in entries.iter().zip(&expected_entries) {
        assert_eq!(entry, expected);
    }
    assert_eq!(entries.len(), expected_entries.len());
    let link_counts = |listing: &[u8]| {
        let mut lines: Vec<_> =
            str::from_utf8(listing).unwrap().lines().map(String::from).collect();
        lines.sort();
        lines
    };
    assert_eq!(link_counts(&found.stderr), link_counts(&expected.stderr));
}
