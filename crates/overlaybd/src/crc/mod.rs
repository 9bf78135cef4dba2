//! CRC-32C, the checksum of every format in this crate.

#[cfg(target_arch = "x86_64")]
mod zen5;

use crc_fast::{CrcAlgorithm, Digest};

pub(crate) fn crc32c(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(crc) = bytes.try_into().ok().and_then(zen5::crc32c) {
        return crc;
    }
    crc_fast::crc32_iscsi(bytes)
}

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

    /// A CRC is linear, so two that agree as each bit is set in turn agree on every block.
    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_checksum_for_zen_5_is_that_of_the_library() {
        use std::io::Write;

        let mut block = [0; crate::BLOCK_LEN];
        let Some(of_zeros) = zen5::where_possible(&block) else {
            // Straight to stderr, which the test harness does not swallow.
            let why = "SKIPPED: the checksum for Zen 5 needs a CPU with AVX-512 and VPCLMULQDQ";
            return writeln!(std::io::stderr(), "{why}").unwrap();
        };
        assert_eq!(of_zeros, crc_fast::crc32_iscsi(&block));
        for bit in 0..8 * block.len() {
            block[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(zen5::where_possible(&block), Some(crc_fast::crc32_iscsi(&block)), "{bit}");
        }
    }
}
