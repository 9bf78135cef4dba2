//! Lets time pass for a guest that is only a capture.
//!
//! Linux lets nobody set the monotonic clock, and neither VMM has a call that advances the counters
//! behind it. So those counters are changed in the saved state. A state in which they are not found
//! beyond doubt is refused.

use std::sync::OnceLock;
use std::time::Duration;

use crc_fast::{CrcAlgorithm, checksum};
use ortet_boot::TscMeter;

use crate::{Fingerprint, firecracker};

/// The name, instance and version of the section in which QEMU keeps an emulated guest's time.
const QEMU_TIMER_SECTION: &[u8] = b"\x05timer\0\0\0\0\0\0\0\x02";
const QEMU_SECTION_END: u8 = 0x7e;

/// KVM lists each vCPU's TSC just before its PAT.
const MSR_TSC_AND_PAT: [u64; 2] = [0x10, 0x277];
const MSR_ENTRY_BYTES: usize = 16;

/// Firecracker stores `kvm_clock_data` behind the padding at the end of `kvm_pit_state2`, and after
/// two bytes that give its length and say that it is not packed.
const PIT_PADDING_BYTES: usize = 36;
const KVM_CLOCK_HEAD: [u8; 2] = [48, 0];
/// How the length of the next, longer struct begins.
const LONG_LENGTH: u8 = 0xff;

/// Advances the clocks in captures' device state.
#[derive(Default)]
pub struct Clocks {
    tsc_khz: OnceLock<u128>,
}

impl Clocks {
    /// Whether [`Self::advance`] knows the states of this VMM.
    pub fn can_advance(vmm: &Fingerprint) -> bool {
        matches!(
            (&*vmm.vmm, &*vmm.accelerator),
            ("qemu", "emulated") | (firecracker::PROGRAM, "kvm")
        )
    }

    /// The state that `vmm` would have saved if the guest had idled for `time` more. The first call
    /// blocks, to measure the rate of the host's TSC, which is the guest's too.
    pub fn advance(
        &self,
        vmm: &Fingerprint,
        vcpus: u32,
        mut state: Vec<u8>,
        time: Duration,
    ) -> Option<Vec<u8>> {
        let khz = *self.tsc_khz.get_or_init(|| TscMeter::start().tsc_khz());
        let step = Step {
            ticks: (time.as_nanos() * khz / 1_000_000).try_into().ok()?,
            nanos: time.as_nanos().try_into().ok()?,
        };
        match &*vmm.vmm {
            _ if !Self::can_advance(vmm) => return None,
            firecracker::PROGRAM => advance_firecracker(&mut state, vcpus as usize, step)?,
            _ => advance_emulator(&mut state, step)?,
        }
        Some(state)
    }
}

#[derive(Clone, Copy)]
struct Step {
    ticks: u64,
    nanos: u64,
}

fn word(bytes: &mut [u8], at: usize) -> Option<&mut [u8; 8]> {
    bytes.get_mut(at..)?.first_chunk_mut()
}

/// The section comes before all that a guest can write. It holds the TSC, an unused word, and the
/// clock of the emulated timers.
fn advance_emulator(state: &mut [u8], step: Step) -> Option<()> {
    let length = QEMU_TIMER_SECTION.len();
    let start = state.windows(length).position(|it| it == QEMU_TIMER_SECTION)? + length;
    state.get(start + 24).filter(|byte| **byte == QEMU_SECTION_END)?;
    for (at, more) in [(start, step.ticks), (start + 16, step.nanos)] {
        let word = word(state, at)?;
        *word = u64::from_be_bytes(*word).wrapping_add(more).to_be_bytes();
    }
    Some(())
}

/// A guest counts on its TSC or on kvmclock, and checks one by the other, so both must move.
/// Firecracker's own `clock_realtime` moves only kvmclock, and only on some hosts.
fn advance_firecracker(state: &mut [u8], vcpus: usize, step: Step) -> Option<()> {
    let own = state.get_mut(firecracker::STATE_HEADER.len() + 1..)?;
    let (body, sum) = own.split_last_chunk_mut::<8>()?;
    let sum_of = |body: &[u8]| checksum(CrcAlgorithm::Crc64Redis, body).to_le_bytes();
    let (counters, clocks) = (find_tscs(body), find_kvm_clocks(body));
    if sum_of(body) != *sum || counters.len() != vcpus || clocks.len() != 1 {
        return None;
    }
    let counters = counters.into_iter().map(|at| (at, step.ticks));
    for (at, more) in counters.chain([(clocks[0], step.nanos)]) {
        let word = word(body, at)?;
        *word = u64::from_le_bytes(*word).wrapping_add(more).to_le_bytes();
    }
    *sum = sum_of(body);
    Some(())
}

/// An entry is a register's number in eight bytes, and then its value.
fn find_tscs(body: &[u8]) -> Vec<usize> {
    let numbers = MSR_TSC_AND_PAT.map(u64::to_le_bytes);
    let is_found = |two: &[u8]| {
        two.chunks(MSR_ENTRY_BYTES).zip(&numbers).all(|(entry, it)| entry.starts_with(it))
    };
    let found = body.windows(2 * MSR_ENTRY_BYTES).enumerate().filter(|(_, it)| is_found(it));
    found.map(|(at, _)| at + 8).collect()
}

/// The struct begins with the clock, and ends with 16 bytes of padding.
fn find_kvm_clocks(body: &[u8]) -> Vec<usize> {
    const CLOCK: usize = PIT_PADDING_BYTES + KVM_CLOCK_HEAD.len();
    let is_zero = |bytes: &[u8]| bytes.iter().all(|byte| *byte == 0);
    let is_found = |it: &[u8]| {
        it[PIT_PADDING_BYTES..CLOCK] == KVM_CLOCK_HEAD
            && it[CLOCK + 48] == LONG_LENGTH
            && is_zero(&it[..PIT_PADDING_BYTES])
            && is_zero(&it[CLOCK + 32..CLOCK + 48])
    };
    let found = body.windows(CLOCK + 49).enumerate().filter(|(_, it)| is_found(it));
    found.map(|(at, _)| at + CLOCK).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Step = Step { ticks: 30, nanos: 10 };

    fn emulator(ticks: u64, nanos: u64) -> Vec<u8> {
        let words = [ticks, 0, nanos].map(u64::to_be_bytes).concat();
        [b"QEVM", QEMU_TIMER_SECTION, &words, &[QEMU_SECTION_END]].concat()
    }

    fn firecracker(tscs: &[u64], nanos: u64) -> Vec<u8> {
        let clock = [nanos, 0, 0, 0, 0, 0].map(u64::to_le_bytes).concat();
        let mut body = [&[0; PIT_PADDING_BYTES][..], &KVM_CLOCK_HEAD, &clock, &[0xff]].concat();
        let [own, next] = MSR_TSC_AND_PAT;
        let entries = tscs.iter().flat_map(|tsc| [own, *tsc, next, 2]);
        body.extend(entries.flat_map(u64::to_le_bytes));
        let sum = checksum(CrcAlgorithm::Crc64Redis, &body).to_le_bytes();
        [firecracker::STATE_HEADER, &[0], &body, &sum].concat()
    }

    #[test]
    fn only_the_counters_change() {
        let mut state = emulator(1, 2);
        advance_emulator(&mut state, STEP).unwrap();
        assert_eq!(state, emulator(31, 12));
        let mut state = firecracker(&[1, 2], 3);
        advance_firecracker(&mut state, 2, STEP).unwrap();
        assert_eq!(state, firecracker(&[31, 32], 13));
    }

    #[test]
    fn a_state_that_is_cut_short_or_has_a_counter_too_many_is_refused() {
        let (mut one, mut other) = (emulator(1, 2), firecracker(&[1, 2], 3));
        assert!((0..one.len()).all(|end| advance_emulator(&mut one[..end], STEP).is_none()));
        for end in 0..other.len() {
            assert!(advance_firecracker(&mut other[..end], 2, STEP).is_none());
        }
        assert!(advance_firecracker(&mut other, 1, STEP).is_none());
    }
}
