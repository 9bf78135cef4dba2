//! Layers written by containerd's overlaybd tools.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::*;

fn fixture(name: &str) -> Option<PathBuf> {
    let dir = std::env::var_os("ORTET_FIXTURES").filter(|dir| !dir.is_empty());
    if dir.is_none() {
        // Straight to stderr, which the test harness does not swallow.
        writeln!(std::io::stderr(), "SKIPPED: {name} is not checked without ORTET_FIXTURES")
            .unwrap();
    }
    Some(PathBuf::from(dir?).join("overlaybd").join(name))
}

fn check(file: Vec<u8>, stream_len: u64, stream_sha256: &str) {
    let layer = open(file).unwrap();
    assert_eq!((layer.size(), layer.stream().size()), (64 << 30, stream_len));
    let mut hash = Sha256::new();
    // An odd step, so that reads start and end inside blocks.
    for offset in (0..stream_len).step_by(1_000_003) {
        hash.update(layer.stream().read_vec(offset, 1_000_003.min(stream_len - offset)).unwrap());
    }
    assert_eq!(hex::encode(hash.finalize()), stream_sha256);

    let mut ext4_magic = [0; 2];
    Image::new([layer]).unwrap().read(1080, &mut ext4_magic).unwrap();
    assert_eq!(ext4_magic, [0x53, 0xef]);
}

#[test]
fn a_wrapped_layer_from_a_registry_decodes_to_its_hash() {
    let Some(path) = fixture("hello.blob") else { return };
    let sha256 = "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea";
    check(fs::read(path).unwrap(), 71_528_448, sha256);
}

#[test]
fn a_layer_from_before_header_checksums_decodes_to_its_hash() {
    let Some(path) = fixture("ext4_64.tar.gz") else { return };
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(File::open(path).unwrap()));
    let mut entries = archive.entries().unwrap().map(Result::unwrap);
    let mut file = Vec::new();
    let mut member = entries.find(|entry| entry.path().unwrap().ends_with("ext4_64")).unwrap();
    member.read_to_end(&mut file).unwrap();
    check(file, 541_937_664, "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7");
}
