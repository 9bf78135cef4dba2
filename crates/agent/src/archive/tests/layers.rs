use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tar_core::EntryType;
use tar_core::builder::EntryBuilder;
use tempfile::{TempDir, tempdir};

use super::{entry_in, names, run, survey, tar, unpack_into};
use crate::archive::Rules;
use crate::archive::reader::parse_time;

fn stack(layers: &[&[&str]]) -> TempDir {
    let root = tempdir().unwrap();
    for layer in layers {
        unpack_into(root.path(), &tar(layer), Rules::Layer).unwrap();
    }
    root
}

fn refusal(tar: &[u8]) -> String {
    unpack_into(tempdir().unwrap().path(), tar, Rules::Layer).unwrap_err().message
}

#[test]
fn whiteouts_hide_only_lower_layers_wherever_they_stand() {
    let root = stack(&[
        &["d/", "d/old=", "d/sub/old=", "gone=", "back=1"],
        &[
            "d/sub/new=",
            "d/.wh..wh..opq=",
            ".wh.gone=",
            ".wh.back=",
            "same=",
            ".wh.same=",
            "nowhere/.wh.x=",
        ],
        &["back=3"],
    ]);
    assert_eq!(names(root.path()), ["back", "d", "d/sub", "d/sub/new", "same"]);
}

#[test]
fn links_are_stored_as_they_are_and_lead_nowhere_outside() {
    let outside = tempdir().unwrap();
    let link = format!("out->../../../../../..{}", outside.path().display());
    let root = stack(&[&[&link], &["out/file=x", "hard=>out/file"]]);
    assert!(names(outside.path()).is_empty());
    assert_eq!(fs::read_link(root.path().join("out")).unwrap(), Path::new(&link[5..]));
    let landed = root.path().join(outside.path().strip_prefix("/").unwrap()).join("file");
    assert_eq!(fs::metadata(landed).unwrap().nlink(), 2);
}

#[test]
fn a_folder_keeps_its_time_when_a_later_layer_adds_below_it() {
    let root = stack(&[&["d/"], &["d/implied/file="]]);
    assert_eq!(fs::metadata(root.path().join("d")).unwrap().mtime(), 1_600_000_000);
}

#[test]
fn a_layer_replaces_a_folders_extended_attributes() {
    let root = tempdir().unwrap();
    for name in ["user.old", "user.new"] {
        let mut header = EntryBuilder::new_ustar();
        header.mode(0o755).unwrap().add_pax(&format!("SCHILY.xattr.{name}"), b"a\n\0");
        unpack_into(root.path(), &entry_in(header, "d", EntryType::Directory, ""), Rules::Layer)
            .unwrap();
    }
    assert_eq!(
        survey(root.path())[Path::new("d")].xattrs,
        [(b"user.new".to_vec(), b"a\n\0".to_vec())]
    );
}

#[test]
fn bad_entries_are_refused_by_name() {
    for (entries, name) in [
        (&["a/../../b="][..], "a/../../b"),
        (&["a=>../secret"], "../secret"),
        (&["d/", "d/.wh...="], "d/.wh..."),
        (&["loop->loop", "loop/x="], "/loop/x"),
        (&["a=>missing"], "/missing"),
    ] {
        let message = refusal(&tar(entries));
        assert!(message.contains(&format!("'{name}'")), "{message}");
    }
}

#[test]
fn a_cut_or_foreign_stream_is_refused() {
    let whole = tar(&["a=0123456789"]);
    assert!(refusal(&whole[..515]).contains("middle of a file"));
    assert!(refusal(&whole[..100]).contains("middle of a header"));
    assert!(refusal(&[b'x'; 2048]).contains("not a valid tar"));
}

#[test]
fn gnu_tars_sparse_files_stay_sparse_in_every_format() {
    let source = tempdir().unwrap();
    let name = "sparse-".repeat(20);
    let file = File::create(source.path().join(&name)).unwrap();
    for island in 0..40 {
        file.write_all_at(b"data", island << 17).unwrap();
    }
    file.set_len(8 << 20).unwrap();
    let expected = fs::read(source.path().join(&name)).unwrap();
    for format in
        ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"]
    {
        let posix = (format != "--format=gnu").then_some("--format=posix");
        let archive = run(Command::new("tar")
            .args(posix)
            .args([format, "-Scf-", "-C"])
            .arg(source.path())
            .arg(&name));
        let root = tempdir().unwrap();
        unpack_into(root.path(), &archive, Rules::Layer).unwrap();
        assert_eq!(names(root.path()), [name.as_str()], "{format}");
        assert!(fs::read(root.path().join(&name)).unwrap() == expected, "{format}");
        assert!(fs::metadata(root.path().join(&name)).unwrap().blocks() < 2048, "{format}");
    }
}

#[test]
fn times_keep_their_nanoseconds_and_their_sign() {
    let parse = |text| parse_time(text).map(|time| (time.tv_sec, time.tv_nsec));
    assert_eq!(
        ["5", "5.25", "5.1234567899", "-0.25", "5.x"].map(parse),
        [
            Some((5, 0)),
            Some((5, 250_000_000)),
            Some((5, 123_456_789)),
            Some((-1, 750_000_000)),
            None
        ]
    );
}

#[derive(Clone, Debug)]
struct Seed {
    path: String,
    kind: u8,
    other: String,
    pick: Index,
    number: u32,
}

/// Paths come from few names, so that entries collide often.
fn seeds() -> impl Strategy<Value = Seed> {
    let path = || {
        let names = select(vec!["a".to_owned(), "b".into(), "c".into(), "long-".repeat(25)]);
        prop::collection::vec(names, 1..4).prop_map(|names| names.join("/"))
    };
    (path(), 0..14u8, path(), any::<Index>(), 0..1_000_000_000u32)
        .prop_map(|(path, kind, other, pick, number)| Seed { path, kind, other, pick, number })
}

/// Makes an entry for the tree under `root`, if the seed allows one.
fn grow(seed: &Seed, root: &Path) -> Option<Vec<u8>> {
    let Seed { path, other, number, .. } = seed;
    let (folder, name) = path.rsplit_once('/').unwrap_or((".", path));
    let (path, kind, text) = match seed.kind {
        0..=2 => (format!("{path}/"), EntryType::Directory, String::new()),
        3..=5 => (format!("./{path}"), EntryType::Regular, other.repeat(*number as usize % 9)),
        6 => (path.clone(), EntryType::Symlink, format!("/{other}")),
        7 => (path.clone(), EntryType::Symlink, format!("../{other}")),
        8 => {
            let mut files = survey(root);
            files.retain(|file, facts| {
                facts.mode & libc::S_IFMT == libc::S_IFREG
                    && file.file_name() != Some(name.as_ref())
            });
            let target = files.keys().nth(seed.pick.index(files.len().max(1)))?;
            (path.clone(), EntryType::Link, target.display().to_string())
        }
        9 => (
            path.clone(),
            [EntryType::Fifo, EntryType::Char, EntryType::Block][seed.pick.index(3)],
            String::new(),
        ),
        10..=12 => (format!("{folder}/.wh.{name}"), EntryType::Regular, String::new()),
        _ => (format!("{path}/.wh..wh..opq"), EntryType::Regular, String::new()),
    };
    let pax = number % 3 > 0;
    let mut header = if pax { EntryBuilder::new_ustar() } else { EntryBuilder::new_gnu() };
    header
        .mode(number % 0o10000)
        .unwrap()
        .uid((number % 5_000_000).into())
        .unwrap()
        .gid((number % 7).into())
        .unwrap();
    header.mtime((*number).into()).unwrap().device(240, number % 200).unwrap();
    if pax {
        header.add_pax("mtime", format!("{number}.{number:09}"));
        if matches!(kind, EntryType::Regular | EntryType::Directory) {
            header.add_pax(
                &format!("SCHILY.xattr.user.k{}", number % 2),
                [b"a\nb=\0", &number.to_le_bytes()[..]].concat(),
            );
        }
    }
    Some(entry_in(header, &path, kind, &text))
}

/// Turns seeds into layers, leaving out each entry that cannot apply, such as one below a file.
fn layers(seeds: &[Vec<Seed>]) -> Vec<Vec<u8>> {
    let replay = |layers: &[Vec<u8>]| {
        let root = tempdir().unwrap();
        layers
            .iter()
            .try_for_each(|layer| unpack_into(root.path(), layer, Rules::Layer))
            .map(|()| root)
    };
    let (mut layers, mut root) = (Vec::new(), tempdir().unwrap());
    for (index, seeds) in seeds.iter().enumerate() {
        layers.push(Vec::new());
        for seed in seeds {
            let before = layers[index].len();
            layers[index].extend(grow(seed, root.path()).unwrap_or_default());
            match replay(&layers) {
                Ok(next) => root = next,
                Err(_) => layers[index].truncate(before),
            }
        }
        layers[index].extend([0; 1024]);
    }
    layers
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 200, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn random_stacks_give_the_tree_that_umoci_gives(seeds in prop::collection::vec(prop::collection::vec(seeds(), 1..16), 1..5)) {
        let (work, root) = (tempdir().unwrap(), tempdir().unwrap());
        let umoci = |arguments: &str| run(Command::new("umoci").args(arguments.split(' ')).current_dir(work.path()));
        umoci("init --layout image");
        umoci("new --image image:t");
        for layer in layers(&seeds) {
            unpack_into(root.path(), &layer, Rules::Layer).unwrap();
            fs::write(work.path().join("layer.tar"), layer).unwrap();
            umoci("raw add-layer --image image:t layer.tar");
        }
        umoci("raw unpack --image image:t rootfs");
        let (mut ours, theirs) = (survey(root.path()), survey(&work.path().join("rootfs")));
        // Where umoci lets the clock into a folder's time, we keep the time that the image gave it.
        for (path, facts) in ours.iter_mut().filter(|(_, facts)| facts.mode & libc::S_IFMT == libc::S_IFDIR) {
            facts.modified = facts.modified.filter(|_| theirs.get(path).is_none_or(|theirs| theirs.modified.is_some()));
        }
        prop_assert_eq!(ours, theirs);
    }

    #[test]
    fn damaged_archives_never_panic(damage in prop::collection::vec((any::<Index>(), any::<u8>()), 1..4)) {
        let long = format!("{}=content", "name/".repeat(30));
        let mut archive = tar(&["d/", &long, "l->d", "h=>l"]);
        for (at, byte) in damage {
            *at.get_mut(&mut archive) = byte;
        }
        let outcome = unpack_into(tempdir().unwrap().path(), &archive, Rules::Layer);
        prop_assert!(outcome.err().is_none_or(|error| error.message.contains("archive") || error.message.contains('\'')));
    }
}
