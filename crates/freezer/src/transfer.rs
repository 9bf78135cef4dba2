//! What is left of a transfer that would not have stopped halfway without the freeze.
//!
//! A transfer that may be short anyway is left alone, because asking for more could block for ever.

#![expect(non_upper_case_globals, reason = "the numbers of system calls have libc's names")]

use libc::{
    SYS_copy_file_range, SYS_getrandom, SYS_pread64, SYS_preadv, SYS_preadv2, SYS_pwritev2,
    SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_sendfile, SYS_sendmsg, SYS_sendto,
    SYS_splice, SYS_write, SYS_writev,
};

use crate::call::{Call, Data, Ending, Remainder};
use crate::descriptor::Kind;
use crate::plan::{Interrupted, Plan};

/// Linux moves no more than this in one call.
const MAX_BYTES: u64 = 0x7fff_f000;
pub const MAX_VECTORS: usize = 1024;
/// The words of a `msghdr`, and the indices of some.
pub const MESSAGE_WORDS: usize = 7;
pub const MESSAGE_VECTORS: usize = 2;
pub const MESSAGE_VECTOR_COUNT: usize = 3;
const MESSAGE_CONTROL: usize = 4;

/// `done` is the result that the call is about to return.
pub fn plan(thread: &Interrupted, done: u64) -> Option<Plan> {
    let Interrupted { call, memory, .. } = *thread;
    let left = |index: usize| call.args[index].min(MAX_BYTES).checked_sub(done).filter(|&n| n > 0);
    let shorter = |length| Some(call.with(length, left(length)?));
    let further = |at: usize| Some(shorter(at + 1)?.with(at, call.args[at].wrapping_add(done)));
    let vectors = |address, count| {
        let count = usize::try_from(count).ok().filter(|&count| count <= MAX_VECTORS)?;
        skip(&memory.words(address, count * 2).ok()?, done)
    };
    let (mut next, data) = match call.number {
        SYS_read | SYS_pread64 | SYS_write => (further(1)?, Data::None),
        SYS_getrandom => (further(0)?, Data::None),
        // The address has been used or filled in already.
        SYS_sendto | SYS_recvfrom => (further(1)?.with(4, 0).with(5, 0), Data::None),
        SYS_readv | SYS_preadv | SYS_preadv2 | SYS_writev | SYS_pwritev2 => {
            let vectors = vectors(call.args[1], call.args[2])?;
            (call.with(2, vectors.len() as u64 / 2), Data::Words(1, vectors))
        }
        SYS_sendmsg | SYS_recvmsg => {
            let header = memory.words(call.args[1], MESSAGE_WORDS).ok()?;
            // Control data is sent with the first byte. But where it is received, it ends a call.
            if call.number == SYS_recvmsg && header[MESSAGE_CONTROL] != 0 {
                return None;
            }
            (call, Data::Message(vectors(header[MESSAGE_VECTORS], header[MESSAGE_VECTOR_COUNT])?))
        }
        // The kernel has moved the offsets of these.
        SYS_sendfile => (shorter(3)?, Data::None),
        SYS_copy_file_range => (shorter(4)?, Data::None),
        // It ends when the pipe that it reads is empty.
        SYS_splice => {
            (shorter(4)?.with(5, call.args[5] | u64::from(libc::SPLICE_F_NONBLOCK)), Data::None)
        }
        _ => return None,
    };
    if !goes_on_to_the_end(thread) {
        return None;
    }
    if let Some(index) = socket_flags(&call) {
        // A `MSG_PEEK` has consumed no data.
        if call.int(index) & libc::MSG_PEEK != 0 {
            return Some(Plan::Repeat);
        }
        next.args[index] &= !(libc::MSG_FASTOPEN as u64);
        if matches!(call.number, SYS_sendto | SYS_sendmsg) {
            // A call that has sent something raises no SIGPIPE.
            next.args[index] |= libc::MSG_NOSIGNAL as u64;
        }
    }
    Some(Plan::Finish(Remainder { call: next, data, ending: Ending::Sum(done) }))
}

/// The index of the argument that holds the `MSG_` flags.
fn socket_flags(call: &Call) -> Option<usize> {
    match call.number {
        SYS_sendto | SYS_recvfrom => Some(3),
        SYS_sendmsg | SYS_recvmsg => Some(2),
        _ => None,
    }
}

/// Whether only a signal, an error or the end of the input makes this call return less.
fn goes_on_to_the_end(thread: &Interrupted) -> bool {
    let call = thread.call;
    let is = |index, kinds: &[Kind]| {
        let descriptor = thread.descriptor(index);
        descriptor.kind().is_some_and(|kind| {
            kinds.contains(&kind)
                && (matches!(kind, Kind::File | Kind::InfiniteSource) || descriptor.blocks())
        })
    };
    let flags = socket_flags(&call).map_or(0, |index| call.int(index));
    let waits = match call.number {
        SYS_preadv2 | SYS_pwritev2 => call.int(5) & libc::RWF_NOWAIT == 0,
        _ => flags & libc::MSG_DONTWAIT == 0,
    };
    waits
        && match call.number {
            SYS_getrandom | SYS_copy_file_range => true,
            SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 => {
                is(0, &[Kind::InfiniteSource])
            }
            SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg => {
                is(0, &[Kind::Pipe, Kind::Socket, Kind::Device, Kind::InfiniteSource])
            }
            SYS_recvfrom | SYS_recvmsg => {
                flags & (libc::MSG_WAITALL | libc::MSG_OOB | libc::MSG_ERRQUEUE)
                    == libc::MSG_WAITALL
                    && is(0, &[Kind::Socket])
                    && thread.descriptor(0).is_stream_socket()
            }
            // Into a pipe, these two move what fits and return.
            SYS_sendfile => {
                is(0, &[Kind::File, Kind::Socket, Kind::Device])
                    && is(1, &[Kind::File, Kind::InfiniteSource])
            }
            SYS_splice => is(2, &[Kind::File, Kind::Socket, Kind::Device]),
            _ => false,
        }
}

/// The `iovec`s, as pairs of words, without their first `done` bytes. `None` if that is all.
fn skip(vectors: &[u64], mut done: u64) -> Option<Vec<u64>> {
    let mut allowed = MAX_BYTES.checked_sub(done)?;
    let mut rest = Vec::new();
    for &[start, length] in vectors.as_chunks().0 {
        let skipped = done.min(length);
        let left = (length - skipped).min(allowed);
        (done, allowed) = (done - skipped, allowed - left);
        if left > 0 {
            rest.extend([start.wrapping_add(skipped), left]);
        }
    }
    (!rest.is_empty()).then_some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_some_vectors_begins_at_the_first_byte_that_was_not_moved() {
        let vectors = [100, 10, 200, 0, 300, 5];
        assert_eq!(skip(&vectors, 4).unwrap(), [104, 6, 300, 5]);
        assert_eq!(skip(&vectors, 12).unwrap(), [302, 3]);
        assert_eq!(skip(&vectors, 15), None);
        assert_eq!(skip(&[0, u64::MAX], 1).unwrap(), [1, MAX_BYTES - 1]);
    }
}
