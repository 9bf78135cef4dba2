use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::process::Command;

use proptest::prelude::*;

use super::*;
use crate::testing::{blob, index, seeded, tar};

fn unpacked(bytes: &[u8], most: u64) -> Result<Vec<u8>, ArchiveError> {
    let mut output = Vec::new();
    unpack(&blob(bytes), &UnpackBudget::new(most), &mut output, drop).map(|()| output)
}

fn refusal(bytes: &[u8]) -> String {
    index(bytes).err().expect("it was accepted").to_string()
}

/// Name, link target and content of each entry that [`write_members`] writes for `folder`.
fn rewritten(tarball: &Tarball, folder: &str) -> Vec<(String, String, Vec<u8>)> {
    let mut bytes = Vec::new();
    write_members(tarball.under(Path::new(folder)), &mut bytes).unwrap();
    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
    let mut archive = tar::Archive::new(&bytes[..]);
    let entries = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut content) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut content).unwrap();
        (text(&entry.path_bytes()), text(&entry.link_name_bytes().unwrap_or_default()), content)
    });
    entries.collect()
}

#[test]
fn every_compression_is_told_by_content_and_may_come_in_several_pieces() {
    let plain = tar(&["a", "b"]);
    let folder = tempfile::tempdir().unwrap();
    let through = |program: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join("in"), bytes).unwrap();
        Command::new(program).arg("-c").arg(folder.path().join("in")).output().unwrap().stdout
    };
    let bzip2 = |bytes: &[u8]| {
        let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let (first, second) = plain.split_at(700);
    let pieces = [first, second].map(|bytes| {
        let zstd = zstd::encode_all(bytes, 1).unwrap();
        [bytes.to_vec(), through("gzip", bytes), through("xz", bytes), zstd, bzip2(bytes)]
    });
    for (first, second) in pieces[0].iter().zip(&pieces[1]) {
        let packed = [&first[..], second].concat();
        assert_eq!(unpacked(&packed, 1 << 20).unwrap(), plain);
        assert!(holds_tar(&blob(&packed)));
    }
    assert!(!holds_tar(&blob(&through("gzip", &[b'x'; 2000]))));
}

#[test]
fn a_bomb_is_refused_before_it_is_written_but_a_large_blank_file_is_not() {
    let piece = zstd::encode_all(&vec![0; 32 << 20][..], 1).unwrap();
    assert_eq!(unpacked(&piece, u64::MAX).unwrap().len(), 32 << 20);

    let mut output = Vec::new();
    let error = unpack(&blob(&piece.repeat(4096)), &UnpackBudget::new(u64::MAX), &mut output, drop);
    assert!(matches!(error, Err(ArchiveError::Bomb { .. })), "{error:?}");
    assert!(output.len() <= 32 << 20);
}

#[test]
fn streams_draw_on_one_allowance() {
    let budget = UnpackBudget::new(1500);
    let attempt = || unpack(&blob(&[1; 1000]), &budget.clone(), &mut io::sink(), drop);
    attempt().unwrap();
    assert!(matches!(attempt(), Err(ArchiveError::TooLarge(1500))));
}

#[test]
fn hostile_and_damaged_tars_are_refused_by_name() {
    assert!(refusal(&tar(&["a/../../b"])).contains("\"a/../../b\" has a '..'"));
    assert!(refusal(&tar(&["a => ../secret"])).contains("'..'"));
    assert!(refusal(&tar(&["a => /etc/passwd"])).contains("is a hard link to no file"));
    assert!(refusal(&tar(&["name"])[..514]).contains("is cut short"));
    assert!(refusal(&[b'x'; 1024]).contains("not a tar"));

    let mut long = tar::Builder::new(Vec::new());
    long.append_pax_extensions([("comment", &vec![b'x'; 2 << 20][..])]).unwrap();
    assert!(refusal(&long.into_inner().unwrap()).contains("exceed"));
}

#[test]
fn links_resolve_inside_the_tar() {
    let links = ["up -> ../../../etc", "abs -> /etc/passwd", "loop -> loop", "d/e -> ../up"];
    let tarball = index(&tar(&links)).unwrap();
    let resolve = |path| tarball.resolve(Path::new(path));
    assert_eq!(resolve("up/passwd").unwrap(), Path::new("etc/passwd"));
    assert_eq!(resolve("abs").unwrap(), Path::new("etc/passwd"));
    assert_eq!(resolve("d/e/x").unwrap(), Path::new("etc/x"));
    assert_eq!(resolve("loop"), None);
}

#[test]
fn a_folder_is_rewritten_with_its_links_as_they_are() {
    let entries = ["outside", "./d/", "d/a => outside", "d/b => outside", "d/c -> .//x", "d.txt"];
    let entry = |name: &str, link: &str, content: &str| (name.into(), link.into(), content.into());
    assert_eq!(
        rewritten(&index(&tar(&entries)).unwrap(), "d"),
        [entry("a", "", "outside"), entry("b", "a", ""), entry("c", ".//x", "")]
    );
}

#[test]
fn long_names_attributes_and_sparse_files_survive_rewriting() {
    let (name, target) = ("n".repeat(200), "t".repeat(300));
    let mut file = tempfile::tempfile().unwrap();
    file.seek(SeekFrom::Start(1 << 20)).and_then(|_| file.write_all(b"end")).unwrap();
    file.rewind().unwrap();
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_pax_extensions([("SCHILY.xattr.user.a", &b"two\nlines"[..])]).unwrap();
    builder.append_file(&name, &mut file).unwrap();
    let mut link = tar::Header::new_gnu();
    link.set_entry_type(tar::EntryType::Symlink);
    link.set_mode(0o777);
    link.set_size(0);
    builder.append_link(&mut link, "z", &target).unwrap();

    let content = [&vec![0; 1 << 20][..], b"end"].concat();
    let tarball = index(&builder.into_inner().unwrap()).unwrap();
    let mut bytes = Vec::new();
    write_members(tarball.under(Path::new("")), &mut bytes).unwrap();
    assert!(String::from_utf8_lossy(&bytes[..1024]).contains("user.a=two\nlines\n"));
    let found = rewritten(&tarball, "");
    assert!(found == [(name, String::new(), content), ("z".into(), target, Vec::new())]);
}

/// Bytes that mean something in a header.
const TELLING: &[u8] = b"./0178a\0\xffxLKS";

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_tar_never_yields_a_path_that_escapes(
        edits in prop::collection::vec((0..3usize, 0..260usize, prop::sample::select(TELLING)), 1..6),
    ) {
        let mut bytes = tar(&["dir/", "dir/link -> ../x", "dir/file"]);
        for (entry, offset, byte) in edits {
            let block = &mut bytes[entry * 512..][..512];
            block[offset] = byte;
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        if let Ok(tarball) = index(&bytes) {
            for (path, _) in tarball.under(Path::new("")) {
                prop_assert!(path.iter().all(|part| part != ".." && part != "/"), "{path:?}");
            }
        }
    }
}
