//! A system call, as the registers of a stopped thread show it.

pub type Registers = libc::user_regs_struct;

// What the kernel leaves in `rax` to decide, on the way out, whether to make the call again.
/// Again, unless a signal handler without `SA_RESTART` runs.
pub const ERESTARTSYS: i64 = -512;
/// Again, whatever happens.
pub const ERESTARTNOINTR: i64 = -513;
/// Again, unless any signal handler runs. Then the result is `EINTR`.
pub const ERESTARTNOHAND: i64 = -514;
/// The same, but through `restart_syscall`, with a deadline that only the kernel has.
pub const ERESTART_RESTARTBLOCK: i64 = -516;
pub const EINTR: i64 = -(libc::EINTR as i64);

/// The length of the `syscall` instruction.
pub const INSTRUCTION: u64 = 2;
const CODE_SEGMENT_64: u64 = 0x33;

#[derive(Clone, Copy, PartialEq)]
pub struct Call {
    pub number: i64,
    pub args: [u64; 6],
}

impl Call {
    /// The call that the thread is coming out of, and its result.
    pub fn ending_in(registers: &Registers) -> Option<(Self, i64)> {
        // `syscall` copies the return address to `rcx`. They differ once the thread has been sent
        // to a signal handler or back to the instruction, and `rax` is no result any more.
        let Registers { orig_rax, rax, rip, rcx, rdi, rsi, rdx, r10, r8, r9, .. } = *registers;
        let call = Self { number: orig_rax.cast_signed(), args: [rdi, rsi, rdx, r10, r8, r9] };
        (call.number >= 0 && rcx == rip).then_some((call, rax.cast_signed()))
    }

    /// Makes it look as if a signal had interrupted this call, made just before `address`.
    pub fn interrupt_at(&self, address: u64, registers: &mut Registers) {
        self.load_arguments(registers);
        registers.orig_rax = self.number.cast_unsigned();
        registers.rax = ERESTARTNOHAND.cast_unsigned();
        (registers.rip, registers.rcx) = (address, address);
    }

    pub fn load_arguments(&self, to: &mut Registers) {
        [to.rdi, to.rsi, to.rdx, to.r10, to.r8, to.r9] = self.args;
    }

    /// An argument of type `int`. The upper half of its register can hold anything.
    #[expect(clippy::cast_possible_truncation)]
    pub fn int(&self, index: usize) -> i32 {
        self.args[index].cast_signed() as i32
    }

    pub fn with(mut self, index: usize, value: u64) -> Self {
        self.args[index] = value;
        self
    }
}

pub fn is_64_bit(registers: &Registers) -> bool {
    registers.cs == CODE_SEGMENT_64
}

/// Whether the thread has been sent back to its `syscall` instruction, to make call `number`.
pub fn is_about_to_repeat(registers: &Registers, number: i64) -> bool {
    registers.rcx == registers.rip.wrapping_add(INSTRUCTION)
        && registers.rax.cast_signed() == number
}

/// A call that does what is left of an interrupted one.
pub struct Remainder {
    pub call: Call,
    pub data: Data,
    pub ending: Ending,
}

/// Memory that the call needs, because the program's own must not change.
pub enum Data {
    None,
    /// The argument with this index points to these words.
    Words(usize, Vec<u64>),
    /// The second argument points to a `msghdr` with these `iovec`s.
    Message(Vec<u64>),
}

/// How the result of the interrupted call follows from the result of the rest.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Same,
    /// The sum with this many bytes that were moved before. An error counts as none.
    Sum(u64),
    /// The rest is a `poll`. If it times out the result is `EAGAIN`. Else the call is made again.
    WhenReady,
}
