//! Takes the ELF kernel out of a bzImage, so that no guest spends its boot decompressing.

use std::io;

use crate::compress::decompress;

const PT_NOTE: usize = 4;
/// The end of the note that holds the PVH entry point: its type, 18, and its owner's name.
const PVH_NOTE: &[u8] = b"\x12\0\0\0Xen\0";

/// The ELF kernel in `image`, which is a bzImage or already an ELF file.
pub(crate) fn extract(image: &[u8]) -> io::Result<Vec<u8>> {
    let packed = if image.starts_with(b"\x7fELF") { Some(image) } else { payload(image) };
    let elf = decompress(packed.ok_or_else(|| io::Error::other("it is no bzImage or ELF file"))?)?;
    if pvh_note(&elf).is_none() {
        return Err(io::Error::other("it has no PVH entry point; build it with CONFIG_PVH=y"));
    }
    Ok(elf)
}

/// Follows the setup header of the x86 boot protocol.
fn payload(image: &[u8]) -> Option<&[u8]> {
    if image.get(0x202..0x206)? != b"HdrS" {
        return None;
    }
    let setup_sectors = match number(image, 0x1f1, 1)? {
        0 => 4,
        sectors => sectors,
    };
    let start = (setup_sectors + 1) * 512 + number(image, 0x248, 4)?;
    image.get(start..)?.get(..number(image, 0x24c, 4)?)
}

fn pvh_note(elf: &[u8]) -> Option<&[u8]> {
    let table = elf.get(number(elf, 0x20, 8)?..)?;
    let (entry_size, entries) = (number(elf, 0x36, 2)?, number(elf, 0x38, 2)?);
    (0..entries)
        .filter_map(|index| table.get(index * entry_size..))
        .filter(|header| number(header, 0, 4) == Some(PT_NOTE))
        .filter_map(|header| elf.get(number(header, 8, 8)?..)?.get(..number(header, 0x20, 8)?))
        .find_map(|notes| notes.windows(PVH_NOTE.len()).find(|bytes| *bytes == PVH_NOTE))
}

/// A little-endian number of `width` bytes.
fn number(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    let field = bytes.get(at..at + width)?;
    Some(field.iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn garbage_is_an_error(
            mut image in prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 0x260..0x1000),
            (at, magic) in prop::sample::select(vec![(0, b"\x7fELF"), (0x202, b"HdrS")]),
        ) {
            image[at..at + 4].copy_from_slice(magic);
            prop_assert!(extract(&image).is_err());
        }
    }
}
