use proptest::prelude::*;

use super::*;
use crate::Error::{Corrupt, Unsupported};

fn forms(plain: &[u8]) -> [Vec<u8>; 3] {
    let compressed = compress(plain, Algorithm::Zstd, 4096);
    [plain.to_vec(), compress(plain, Algorithm::Lz4, 4096), wrap(&compressed)]
}

#[test]
fn a_flipped_bit_anywhere_is_an_error_or_changes_nothing() {
    let (plain, content) = sample();
    for file in forms(&plain) {
        let mut noticed = 0;
        for at in 0..file.len() {
            let mut damaged = file.clone();
            damaged[at] ^= 1 << (at % 8);
            match read_sample(damaged) {
                Ok(read) => assert!(read == content, "a flip in byte {at} gave wrong data"),
                Err(_) => noticed += 1,
            }
        }
        assert!(noticed > 0);
    }
}

#[test]
fn a_layer_cut_short_anywhere_is_an_error() {
    let (plain, _) = sample();
    for file in &forms(&plain)[..2] {
        assert!((0..file.len()).all(|len| open(file[..len].to_vec()).is_err()));
    }
    let wrapped = wrap(&plain);
    assert!((0..1536 + plain.len()).all(|len| open(wrapped[..len].to_vec()).is_err()));
}

#[test]
fn a_cut_that_ends_on_a_layer_stored_by_the_guest_is_still_an_error() {
    let (inner, _) = sample();
    let mut writer = LayerWriter::new(Vec::new(), Uuid::from_u128(2), SAMPLE_SIZE).unwrap();
    writer.write(0, &inner[4096..]).unwrap();
    let outer = writer.finish().unwrap();
    assert!(outer[4096..inner.len()] == inner[4096..]);
    assert!(open(outer[..inner.len()].to_vec()).is_err());
}

#[test]
fn checksums_of_a_later_version_are_refused() {
    let (mut file, _) = sample();
    let trailer = file.len() - 4096;
    [0, trailer].into_iter().for_each(|block| file[block + 140] = b'2');
    assert!(read_sample(file).unwrap_err().to_string().contains("newer version"));
}

proptest! {
    #![proptest_config(seeded(2000))]

    /// Without checksums nothing stops bad values early, so this reaches the code behind them.
    #[test]
    fn hostile_metadata_never_panics(
        edits in prop::collection::vec((0..3_usize, 24..96_usize, prop_oneof![Just(0xff), any::<u8>()]), 1..6),
    ) {
        let (mut plain, _) = sample();
        let trailer = plain.len() - 4096;
        [0, trailer].into_iter().for_each(|block| plain[block + 134..block + 390].fill(0));
        let mut zfile = compress(&plain, Algorithm::Lz4, 4096);
        let zfile_trailer = zfile.len() - 512;
        zfile[zfile_trailer + 32] &= !16;
        for (part, at, byte) in edits {
            match part {
                0 => plain[trailer + at] = byte,
                1 => plain[trailer - 4096 + at - 24] = byte,
                _ => zfile[zfile_trailer + at] = byte,
            }
        }
        for outcome in [read_sample(plain), read_sample(zfile)] {
            let blamed_on_the_layer = matches!(outcome, Ok(_) | Err(Corrupt(_) | Unsupported(_)));
            prop_assert!(blamed_on_the_layer);
        }
    }
}
