//! What other readers require of the bytes that this crate writes.

use std::io::Read;

use super::*;
use crate::{Error, MAX_LAYERS, le32, le64, zfile};

#[test]
fn the_zfile_checksum_has_no_inversions() {
    assert_eq!(zfile::checksum(0, b"123456789"), 0x58e3_fa20);
    assert_eq!(zfile::checksum(100_007, b"123456789"), 0x3c9b_d4e0);
}

#[test]
fn every_form_of_a_layer_reads_the_same() {
    let (plain, content) = sample();
    for algorithm in [Algorithm::Lz4, Algorithm::Zstd] {
        for block_size in [4096, 65536] {
            let compressed = compress(&plain, algorithm, block_size);
            assert!(compressed.len() < plain.len());
            assert!(read_sample(wrap(&compressed)).unwrap() == content);
            assert!(read_sample(compressed).unwrap() == content);
        }
    }
    assert!(read_sample(wrap(&plain)).unwrap() == content);
}

#[test]
fn the_wrapper_is_an_archive_that_tar_reads() {
    for len in [0, 9, 10, 99, 100, 512, 100_000] {
        let (payload, mut found) = (pattern(0, len), Vec::new());
        let wrapped = wrap(&payload);
        let mut archive = tar::Archive::new(&wrapped[..]);
        let mut member = archive.entries().unwrap().next().unwrap().unwrap();
        member.read_to_end(&mut found).unwrap();
        assert_eq!(member.path().unwrap().to_str(), Some("overlaybd.commit"));
        assert!(found == payload && wrapped[1536..][..len] == payload);
    }
}

#[test]
fn long_runs_are_split_and_every_entry_points_into_the_data() {
    let mut writer = LayerWriter::new(Vec::new(), Uuid::nil(), 1 << 30).unwrap();
    writer.write(0, &vec![1; 9 << 20]).unwrap();
    writer.write(9 << 20, &vec![0; 9 << 20]).unwrap();
    let file = writer.finish().unwrap();
    assert!(file.len() < 10 << 20);

    let trailer = &file[file.len() - 4096..];
    assert_eq!((le32(&file, 28), le32(trailer, 28)), (7, 6));
    let (index_at, entries) = (le64(trailer, 32), le64(trailer, 40));
    assert_eq!((index_at % 512, entries), (0, 256));
    let entry = |number: usize| {
        let [low, high] = [0, 8].map(|word| le64(&file, to_usize(index_at) + 16 * number + word));
        (low & ((1 << 50) - 1), low >> 50, high & ((1 << 55) - 1), high >> 55)
    };
    let expected = [
        (0, 16376, 8, 0),
        (16376, 2056, 16384, 0),
        (18432, 16376, 8, 1),
        (34808, 2056, 8, 1),
        ((1 << 50) - 1, 0, 0, 0),
    ];
    assert_eq!([0, 1, 2, 3, 4].map(entry), expected);
}

#[test]
fn a_stack_ends_at_the_formats_depth() {
    let layer = open(sample().0).unwrap();
    let full = Image::new(vec![layer.clone(); MAX_LAYERS]).unwrap();
    assert!(matches!(full.with([layer]), Err(Error::TooDeep)));
}
