//! Code in a frozen process that does the rest of a call, and then returns as that call would have.
//!
//! It lives in areas that the process is made to map. An area has 16 slots, and three parts:
//!
//! ```text
//! r-x  a copy of the stub for each slot
//! rw-  a record for each slot: the interrupted call, where it returns to, and small data
//! rw-  room for each slot's `iovec`s, untouched unless they are many
//! ```
//!
//! A stub frees its slot as it leaves. It uses no stack, which may be a goroutine's small one, and
//! only the registers that a system call overwrites anyway. A thread that is found in a stub again
//! keeps its slot, so calls do not nest deeper with each capture.

use std::io;

use crate::call::{Call, Data, Ending, INSTRUCTION, Remainder};
use crate::memory::Memory;
use crate::procfs;
use crate::tracee::Tracee;
use crate::transfer::{MAX_VECTORS, MESSAGE_VECTOR_COUNT, MESSAGE_VECTORS, MESSAGE_WORDS};

const SLOTS: usize = 16;
/// The size of a stub, and of a record.
const STRIDE: usize = 256;
/// The size of all stubs, which is one page, and so the distance from each to its record.
const CODE: u64 = (SLOTS * STRIDE) as u64;
const ROOM: u64 = ((MESSAGE_WORDS + MAX_VECTORS * 2) * 8) as u64;
const AREA: u64 = (2 * CODE + SLOTS as u64 * ROOM).next_multiple_of(CODE);
/// From the start of a stub to just after its `syscall`.
const RESUME: u64 = 16 + INSTRUCTION;

// The words of a record.
const STATE: usize = 0;
const DONE: usize = 1;
const RETURN: usize = 2;
const NUMBER: usize = 3;
const ARGUMENTS: usize = 4;
/// The call that the stub itself makes.
const OWN_NUMBER: usize = 10;
const DATA: usize = 11;

// Its states. All but the first are an `Ending`.
const FREE: u64 = 0;
const SAME: u64 = 1;
const SUM: u64 = 2;
const WHEN_READY: u64 = 3;

// Snapshots hold stubs. One that differs from this is taken for the program's own code, which is
// safe, so change the number in the text whenever the layout changes.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl ortet_freezer_stub",
    ".hidden ortet_freezer_stub",
    "ortet_freezer_stub:",
    "2:  .ascii \"ortet call stub1\"",
    "    syscall",
    "    lea r11, [rip + 2b + {code}]",
    "    mov rcx, [r11 + 8 * {returns}]",
    "    cmp qword ptr [r11 + 8 * {state}], {sum}",
    "    jne 4f",
    "    test rax, rax",
    "    jns 3f",
    "    xor eax, eax",
    "3:  add rax, [r11 + 8 * {done}]",
    "4:  cmp qword ptr [r11 + 8 * {state}], {when_ready}",
    "    jne 5f",
    "    test rax, rax",
    "    js 5f",
    "    mov rax, -{eagain}",
    "    jz 5f",
    "    mov rax, [r11 + 8 * {number}]",
    "    sub rcx, {instruction}",
    "5:  mov rdi, [r11 + 8 * {arguments}]",
    "    mov rsi, [r11 + 8 * {arguments} + 8]",
    "    mov rdx, [r11 + 8 * {arguments} + 16]",
    "    mov r10, [r11 + 8 * {arguments} + 24]",
    "    mov r8, [r11 + 8 * {arguments} + 32]",
    "    mov r9, [r11 + 8 * {arguments} + 40]",
    "    mov qword ptr [r11 + 8 * {state}], {free}",
    "    jmp rcx",
    ".org 2b + {stride}, 0xcc",
    ".popsection",
    code = const CODE,
    stride = const STRIDE,
    state = const STATE,
    done = const DONE,
    returns = const RETURN,
    number = const NUMBER,
    arguments = const ARGUMENTS,
    free = const FREE,
    sum = const SUM,
    when_ready = const WHEN_READY,
    eagain = const libc::EAGAIN,
    instruction = const INSTRUCTION,
);

// SAFETY: the assembly above defines this symbol as that many constant bytes.
unsafe extern "C" {
    #[link_name = "ortet_freezer_stub"]
    safe static STUB: [u8; STRIDE];
}

/// A slot, by the address of its stub and of its room.
#[derive(Clone, Copy)]
pub struct Slot {
    stub: u64,
    room: u64,
}

impl Slot {
    fn new(area: u64, index: usize) -> Self {
        Self { stub: area + (index * STRIDE) as u64, room: area + 2 * CODE + index as u64 * ROOM }
    }

    /// The slot whose call returns to `address`.
    pub fn at(address: u64, memory: &Memory) -> Option<Self> {
        let stub = address.checked_sub(RESUME).filter(|stub| stub % STRIDE as u64 == 0)?;
        let index = usize::try_from(stub % CODE).ok()? / STRIDE;
        (memory.bytes(stub, STRIDE).ok()? == STUB).then(|| Self::new(stub - stub % CODE, index))
    }

    fn word(self, index: usize) -> u64 {
        self.stub + CODE + index as u64 * 8
    }

    /// Where the thread goes on, as if the stub's call had been interrupted.
    pub fn resume(self) -> u64 {
        self.stub + RESUME
    }

    pub fn own_number(self, memory: &Memory) -> Option<i64> {
        Some(memory.words(self.word(OWN_NUMBER), 1).ok()?[0].cast_signed())
    }

    /// Takes a free slot for the rest of `call`. Gives the call that the stub is to make.
    pub fn begin(
        self,
        memory: &Memory,
        call: Call,
        returns: u64,
        rest: &Remainder,
    ) -> io::Result<Call> {
        let (state, done) = match rest.ending {
            Ending::Same => (SAME, 0),
            Ending::Sum(done) => (SUM, done),
            Ending::WhenReady => (WHEN_READY, 0),
        };
        let mut record = [0; DATA];
        (record[STATE], record[DONE], record[RETURN]) = (state, done, returns);
        record[NUMBER] = call.number.cast_unsigned();
        record[ARGUMENTS..OWN_NUMBER].copy_from_slice(&call.args);
        record[OWN_NUMBER] = rest.call.number.cast_unsigned();
        memory.write_words(self.word(0), &record)?;
        self.store_data(memory, rest)
    }

    /// Like `begin`, for the rest of the stub's own call.
    pub fn go_on(self, memory: &Memory, rest: &Remainder) -> io::Result<Call> {
        if let Ending::Sum(more) = rest.ending {
            let done = memory.words(self.word(DONE), 1)?[0];
            memory.write_words(self.word(DONE), &[done.wrapping_add(more)])?;
        }
        self.store_data(memory, rest)
    }

    fn store_data(self, memory: &Memory, rest: &Remainder) -> io::Result<Call> {
        let place = |words| if DATA + words <= STRIDE / 8 { self.word(DATA) } else { self.room };
        let (index, words) = match &rest.data {
            Data::None => return Ok(rest.call),
            Data::Words(index, words) => (*index, words.clone()),
            Data::Message(vectors) => {
                let mut words = [&[0; MESSAGE_WORDS], &vectors[..]].concat();
                words[MESSAGE_VECTORS] = place(words.len()) + MESSAGE_WORDS as u64 * 8;
                words[MESSAGE_VECTOR_COUNT] = vectors.len() as u64 / 2;
                (1, words)
            }
        };
        memory.write_words(place(words.len()), &words)?;
        Ok(rest.call.with(index, place(words.len())))
    }
}

/// The free slots in the areas that the process has already.
pub fn free_slots(thread: i32, memory: &Memory) -> io::Result<Vec<Slot>> {
    let mut slots = Vec::new();
    let maps = procfs::read(thread, "maps")?;
    for area in maps.lines().filter_map(possible_area) {
        if memory.bytes(area, STRIDE).is_ok_and(|code| code == STUB)
            && let Ok(records) = memory.words(area + CODE, SLOTS * STRIDE / 8)
        {
            let is_free = |index: &usize| records[index * STRIDE / 8 + STATE] == FREE;
            slots.extend((0..SLOTS).rev().filter(is_free).map(|index| Slot::new(area, index)));
        }
    }
    Ok(slots)
}

/// The kernel may have joined an area with the mapping before it, so this counts from the end.
fn possible_area(mapping: &str) -> Option<u64> {
    let range = mapping.trim_end().strip_suffix(" r-xp 00000000 00:00 0")?;
    u64::from_str_radix(range.split_once('-')?.1, 16).ok()?.checked_sub(CODE)
}

/// Makes the thread map a new area. Its cgroup must be thawed.
pub fn new_slots(tracee: &mut Tracee, memory: &Memory) -> io::Result<Vec<Slot>> {
    let [code, data, private] = [
        libc::PROT_READ | libc::PROT_EXEC,
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    ]
    .map(|flags| u64::from(flags.cast_unsigned()));
    // In this order, because a process can forbid itself to make memory executable afterwards.
    let area = tracee
        .call(Call { number: libc::SYS_mmap, args: [0, AREA, code, private, u64::MAX, 0] })?;
    let args = [area + CODE, AREA - CODE, data, 0, 0, 0];
    tracee.call(Call { number: libc::SYS_mprotect, args })?;
    memory.write(area, &STUB.repeat(SLOTS))?;
    Ok((0..SLOTS).rev().map(|index| Slot::new(area, index)).collect())
}
