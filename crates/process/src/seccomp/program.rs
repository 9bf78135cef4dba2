//! A small assembler for classic BPF.
//!
//! `seccompiler`, which builds ortet's other filters, cannot express this one. It gives every listed
//! call the same answer, where this filter needs several error numbers, and it kills 32-bit
//! programs. It also spends five instructions on each call, which the kernel would have to compile
//! at every container's start.
//!
//! BPF jumps only forwards, so a program is written from its end: each method adds instructions in
//! front of those that it leads to, and gives the label where they start.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET};

/// An instruction, counted from the program's end.
#[derive(Clone, Copy, PartialEq)]
pub struct Label(usize);

/// 32 bits of the kernel's `seccomp_data`.
#[derive(Clone, Copy)]
pub enum Field {
    Number,
    Architecture,
    /// The low half of an argument. The kernel ignores or rejects the rest of those that we test.
    Argument(u32),
}

/// Each instruction is a `struct sock_filter`, and the last comes first.
#[derive(Default)]
pub struct Program(Vec<[u8; 8]>);

impl Program {
    pub fn allow(&mut self) -> Label {
        self.add(BPF_RET, libc::SECCOMP_RET_ALLOW, [0, 0])
    }

    pub fn fail(&mut self, errno: i32) -> Label {
        self.add(BPF_RET, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(), [0, 0])
    }

    /// Goes to `then` if the field has any of these bits.
    pub fn if_any(&mut self, field: Field, bits: i32, then: Label, otherwise: Label) -> Label {
        self.jump(BPF_JSET, bits.cast_unsigned(), then, otherwise);
        self.load(field, u32::MAX)
    }

    /// Goes to the label that is listed for the field's value, within `mask`.
    pub fn select(
        &mut self,
        field: Field,
        mask: u32,
        cases: impl IntoIterator<Item = (i32, Label)>,
        otherwise: Label,
    ) -> Label {
        let cases: BTreeMap<u32, Label> =
            cases.into_iter().map(|(value, label)| (value.cast_unsigned(), label)).collect();
        // Neighbouring values that go to the same label are one range, and cost one test.
        let mut ranges = BTreeMap::from([(0, otherwise)]);
        for (value, label) in cases {
            ranges.insert(value, label);
            ranges.extend(value.checked_add(1).map(|next| (next, otherwise)));
        }
        let mut ranges = Vec::from_iter(ranges);
        ranges.dedup_by_key(|(_, label)| *label);
        self.search(&ranges);
        self.load(field, mask)
    }

    /// A binary search among ranges, each given by its first value.
    fn search(&mut self, ranges: &[(u32, Label)]) -> Label {
        match *ranges {
            [(_, only)] => only,
            [(_, before), (value, label), (next, after)]
                if before == after && next - value == 1 =>
            {
                self.jump(BPF_JEQ, value, label, after)
            }
            _ => {
                let (low, high) = ranges.split_at(ranges.len() / 2);
                let (above, below) = (self.search(high), self.search(low));
                self.jump(BPF_JGE, high[0].0, above, below)
            }
        }
    }

    fn load(&mut self, field: Field, mask: u32) -> Label {
        if mask != u32::MAX {
            self.add(BPF_ALU | BPF_AND, mask, [0, 0]);
        }
        let offset = match field {
            Field::Number => 0,
            Field::Architecture => 4,
            Field::Argument(index) => 16 + 8 * index,
        };
        self.add(BPF_LD | BPF_ABS, offset, [0, 0])
    }

    fn jump(&mut self, test: u32, value: u32, then: Label, otherwise: Label) -> Label {
        let targets = [then, otherwise].map(|target| self.within_reach(target));
        let skips = targets.map(|Label(to)| u8::try_from(self.0.len() - to).expect("it is near"));
        self.add(BPF_JMP | test, value, skips)
    }

    /// A test can skip 255 instructions at most, so it gets to a far label by way of a plain jump.
    fn within_reach(&mut self, target: Label) -> Label {
        match u32::try_from(self.0.len() - target.0).expect("the program is short") {
            ..255 => target,
            far => self.add(BPF_JMP | libc::BPF_JA, far, [0, 0]),
        }
    }

    fn add(&mut self, code: u32, value: u32, [then, otherwise]: [u8; 2]) -> Label {
        let ([code, ..], [a, b, c, d]) = (code.to_le_bytes(), value.to_le_bytes());
        self.0.push([code, 0, then, otherwise, a, b, c, d]);
        Label(self.0.len())
    }

    /// The program, which starts at what was added last.
    pub fn finish(self) -> Vec<u8> {
        self.0.into_iter().rev().flatten().collect()
    }
}
