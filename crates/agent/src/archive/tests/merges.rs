use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use tempfile::{TempDir, tempdir};

use super::{inside, names, run, survey, tar, unpack_into};
use crate::archive::{ExportMode, Merge, Rules, pack};
use crate::users::Owner;

fn image() -> TempDir {
    let root = tempdir().unwrap();
    unpack_into(root.path(), &tar(&["etc/", "usr/lib/x=", "lib->usr/lib"]), Rules::Layer).unwrap();
    root
}

fn to(destination: &str) -> Merge {
    Merge {
        destination: destination.into(),
        top: None,
        owner: Some(Owner { uid: 1, gid: 2 }),
        mode: None,
        keep_folders: false,
    }
}

fn uid_and_mode(root: &TempDir, path: &str) -> (u32, u32) {
    let found = fs::metadata(root.path().join(path)).unwrap();
    (found.uid(), found.mode() & 0o7777)
}

fn packed(root: &Path, path: &str, export_mode: ExportMode) -> Vec<u8> {
    let mut archive = Vec::new();
    inside(root, || pack(Path::new(path), Path::new("root"), export_mode, &mut archive)).unwrap();
    archive
}

#[test]
fn a_copy_goes_through_links_to_folders_and_knows_no_whiteouts() {
    let root = image();
    unpack_into(root.path(), &tar(&["lib/", "lib/y=", "lib/.wh.x="]), Rules::Merge(to("/")))
        .unwrap();
    assert_eq!(
        names(root.path()),
        ["etc", "lib", "usr", "usr/lib", "usr/lib/.wh.x", "usr/lib/x", "usr/lib/y"]
    );
    assert!(root.path().join("lib").is_symlink());
}

#[test]
fn the_owner_gets_new_folders_and_the_mode_applies_only_to_what_is_copied() {
    let root = image();
    unpack_into(
        root.path(),
        &tar(&["./", "a="]),
        Rules::Merge(Merge { mode: Some(0o400), ..to("/etc/new/deep") }),
    )
    .unwrap();
    let found =
        ["etc", "etc/new", "etc/new/deep", "etc/new/deep/a"].map(|path| uid_and_mode(&root, path));
    assert_eq!(found, [(7, 0o750), (1, 0o755), (1, 0o755), (1, 0o400)]);
}

#[test]
fn existing_folders_change_hands_only_in_dockers_way() {
    for (keep_folders, uid) in [(true, 7), (false, 1)] {
        let root = image();
        unpack_into(root.path(), &tar(&["etc/"]), Rules::Merge(Merge { keep_folders, ..to("/") }))
            .unwrap();
        assert_eq!(uid_and_mode(&root, "etc").0, uid);
    }
}

#[test]
fn a_copy_never_swaps_a_folder_and_a_file() {
    let root = image();
    let before = names(root.path());
    for entry in ["usr=", "usr/lib/x/"] {
        assert!(
            unpack_into(root.path(), &tar(&[entry]), Rules::Merge(to("/"))).is_err(),
            "{entry}"
        );
    }
    assert_eq!(names(root.path()), before);
}

#[test]
fn an_exact_export_unpacks_to_the_same_tree() {
    let (source, target) = (tempdir().unwrap(), tempdir().unwrap());
    let long = format!("d/{}=content", "x".repeat(200));
    unpack_into(
        source.path(),
        &tar(&["d/", "d/a=1", "d/b=>d/a", "d/c->/nowhere", &long, "link->d"]),
        Rules::Layer,
    )
    .unwrap();
    rustix::fs::setxattr(
        source.path().join("d/a"),
        "user.k",
        b"\n\0",
        rustix::fs::XattrFlags::empty(),
    )
    .unwrap();
    let script = "mkfifo pipe && mknod null c 1 3 && touch -d @1500000000.123456789 pipe null a";
    run(Command::new("sh").args(["-c", script]).current_dir(source.path().join("d")));
    let merge = Merge { top: Some("root"), owner: None, ..to("/copy") };
    unpack_into(
        target.path(),
        &packed(source.path(), "/link", ExportMode::Exact),
        Rules::Merge(merge),
    )
    .unwrap();
    assert_eq!(survey(&target.path().join("copy")), survey(&source.path().join("d")));
}

#[test]
fn gnu_tar_reads_a_portable_export() {
    let (source, target) = (tempdir().unwrap(), tempdir().unwrap());
    unpack_into(source.path(), &tar(&["d/", "d/a=1", "d/b=>d/a"]), Rules::Layer).unwrap();
    run(Command::new("mkfifo").arg(source.path().join("d/pipe")));
    fs::write(source.path().join("out.tar"), packed(source.path(), "/d", ExportMode::Portable))
        .unwrap();
    run(Command::new("tar")
        .arg("-xf")
        .arg(source.path().join("out.tar"))
        .current_dir(target.path()));
    assert_eq!(names(target.path()), ["root", "root/a", "root/b"]);
    assert_eq!(fs::metadata(target.path().join("root/b")).unwrap().nlink(), 1);
}

#[test]
fn a_file_that_shrinks_during_a_portable_export_is_named_and_the_rest_still_comes() {
    /// Empties a file once the first of its content has been written.
    struct Shrinking(Vec<u8>, std::path::PathBuf);

    impl std::io::Write for Shrinking {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            if self.0.len() > 4096 {
                fs::write(&self.1, "")?;
            }
            self.0.write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let (source, target) = (tempdir().unwrap(), tempdir().unwrap());
    let mut out = Shrinking(Vec::new(), source.path().join("a"));
    fs::write(&out.1, vec![1; 1 << 20]).unwrap();
    fs::write(source.path().join("b"), "whole").unwrap();
    crate::archive::pack(source.path(), "root".as_ref(), ExportMode::Portable, &mut out).unwrap();
    fs::write(target.path().join("out.tar"), out.0).unwrap();
    run(Command::new("tar").args(["-xf", "out.tar"]).current_dir(target.path()));
    let read = |name| fs::read_to_string(target.path().join(name)).unwrap();
    assert!(read("problems").contains("/a': it shrank") && read("root/b") == "whole");
    assert_eq!(read("damaged"), "");
}
