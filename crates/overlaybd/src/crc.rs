//! CRC-32C, the checksum of every format in this crate.

pub(crate) use crc_fast::crc32_iscsi as crc32c;
use crc_fast::{CrcAlgorithm, Digest};

/// The checksum of some bytes whose checksum is `crc`, followed by `more`.
#[expect(clippy::cast_possible_truncation, reason = "a CRC-32 has 32 bits")]
pub(crate) fn crc32c_append(crc: u32, more: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!crc).into());
    digest.update(more);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_can_be_continued_at_any_byte() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        let bytes: Vec<u8> = (0..=255).cycle().take(1000).collect();
        for (start, rest) in (0..=bytes.len()).map(|at| bytes.split_at(at)) {
            assert_eq!(crc32c_append(crc32c(start), rest), crc32c(&bytes));
        }
    }
}
