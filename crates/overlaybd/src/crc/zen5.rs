//! CRC-32C of one block, on AMD's Zen 5.
//!
//! `crc-fast` uses only the vector multiplier there. But that CPU also runs three `crc32`
//! instructions a cycle, so this gives eight lanes of the block to those, and meanwhile folds the
//! rest with the multiplier. Other CPUs run one a cycle, and would be slower with this.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use crate::BLOCK_LEN;

const ROUNDS: usize = 6;
const LANES: usize = 8;
/// The words of each lane in one round.
const WORDS: usize = 6;
const LANE: usize = ROUNDS * WORDS * 8;
/// The vectors in one round.
const VECTORS: usize = 4;
const _: () = assert!(LANES * LANE + (ROUNDS + 1) * VECTORS * 64 == BLOCK_LEN);

/// `None` on any other CPU.
pub(super) fn crc32c(block: &[u8; BLOCK_LEN]) -> Option<u32> {
    // Only AMD has SSE4a, and of its CPUs only Zen 5 and later have VP2INTERSECT.
    static IS_ZEN5: LazyLock<bool> = LazyLock::new(|| {
        is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx512vp2intersect")
    });
    if *IS_ZEN5 { where_possible(block) } else { None }
}

/// `None` if the CPU lacks the instructions.
pub(super) fn where_possible(block: &[u8; BLOCK_LEN]) -> Option<u32> {
    let possible = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq");
    // SAFETY: the CPU has the features that `compute` is compiled for.
    possible.then(|| unsafe { compute(block) })
}

/// x to the power of `exponent`, modulo the polynomial, with its bits reflected.
const fn power(mut exponent: usize) -> i64 {
    let mut value = 1 << 31;
    while exponent > 0 {
        value = (value >> 1) ^ ((value & 1) * 0x82f6_3b78);
        exponent -= 1;
    }
    value
}

/// The factors that move the two halves of 16 bytes forward by `bytes`.
const fn factors(bytes: usize) -> [i64; 2] {
    [power(8 * bytes + 31), power(8 * bytes - 33)]
}

/// For each lane, the factor that moves its checksum to the last word of the block.
const LANE_FACTORS: [i64; LANES] = {
    let (mut all, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        all[lane] = factors(BLOCK_LEN - (lane + 1) * LANE)[1];
        lane += 1;
    }
    all
};

#[target_feature(enable = "avx512f,vpclmulqdq")]
#[expect(clippy::cast_possible_truncation, reason = "a CRC-32 has 32 bits")]
fn compute(block: &[u8; BLOCK_LEN]) -> u32 {
    let (words, vectors) = block.split_at(LANES * LANE);
    let (words, vectors) = (words.as_chunks::<8>().0, vectors.as_chunks::<64>().0);
    // SAFETY: the array is as long as a vector, and the load needs no alignment.
    let load = |number: usize| unsafe { _mm512_loadu_si512(vectors[number].as_ptr().cast()) };
    let spread = |[low, high]: [i64; 2]| _mm512_set4_epi64(high, low, high, low);
    let fold = |from, by, onto| {
        let low = _mm512_clmulepi64_epi128::<0x00>(from, by);
        _mm512_ternarylogic_epi64::<0x96>(low, _mm512_clmulepi64_epi128::<0x11>(from, by), onto)
    };

    let mut lanes = [0; LANES];
    lanes[0] = u32::MAX.into();
    let mut sums = [load(0), load(1), load(2), load(3)];
    for round in 0..ROUNDS {
        for (number, sum) in sums.iter_mut().enumerate() {
            let next = load((round + 1) * VECTORS + number);
            *sum = fold(*sum, spread(const { factors(VECTORS * 64) }), next);
        }
        for word in 0..WORDS {
            for (lane, crc) in lanes.iter_mut().enumerate() {
                let next = words[(lane * ROUNDS + round) * WORDS + word];
                *crc = _mm_crc32_u64(*crc, u64::from_le_bytes(next));
            }
        }
    }

    // Four vectors become one, and its four quarters become the last 16 bytes.
    let sum = fold(sums[2], spread(const { factors(64) }), sums[3]);
    let sum = fold(sums[1], spread(const { factors(128) }), sum);
    let sum = fold(sums[0], spread(const { factors(192) }), sum);
    let [[a, b], [c, d], [e, f]] = const { [factors(48), factors(32), factors(16)] };
    let by = _mm512_setr_epi64(a, b, c, d, e, f, 0, 0);
    let sum = fold(sum, by, _mm512_maskz_mov_epi64(0xc0, sum));
    let half = _mm256_xor_si256(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64::<1>(sum));
    let last = _mm_xor_si128(_mm256_castsi256_si128(half), _mm256_extracti128_si256::<1>(half));

    let mut moved = _mm_setzero_si128();
    for (crc, factor) in lanes.into_iter().zip(LANE_FACTORS) {
        let (crc, factor) = (_mm_cvtsi64_si128(crc.cast_signed()), _mm_cvtsi64_si128(factor));
        moved = _mm_xor_si128(moved, _mm_clmulepi64_si128::<0>(crc, factor));
    }
    let crc = _mm_crc32_u64(0, _mm_cvtsi128_si64(last).cast_unsigned());
    let last_word = _mm_extract_epi64::<1>(last) ^ _mm_cvtsi128_si64(moved);
    !(_mm_crc32_u64(crc, last_word.cast_unsigned()) as u32)
}
