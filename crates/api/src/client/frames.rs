//! Connect's stream framing: a flag byte, a big-endian `u32` length, then that much JSON.

use bytes::{Buf, Bytes, BytesMut};

use super::{Error, Result};

const HEADER: usize = 5;
const END_OF_STREAM: u8 = 2;
/// Far above the agent's largest chunk, and small enough that a guest cannot exhaust memory.
const MAX_FRAME: usize = 16 << 20;

/// One message of a stream.
#[derive(Debug, PartialEq)]
pub(super) struct Frame {
    /// Whether this is the stream's trailer.
    pub last: bool,
    pub json: Bytes,
}

/// Frames one message.
pub(super) fn encode(json: &[u8]) -> Result<Vec<u8>> {
    let length = u32::try_from(json.len()).map_err(|_| too_long(json.len()))?;
    Ok([&[0][..], &length.to_be_bytes(), json].concat())
}

/// Takes a frame off the front of `buffer`, if all of it has arrived.
pub(super) fn decode(buffer: &mut BytesMut) -> Result<Option<Frame>> {
    let Some(&[flags, length @ ..]) = buffer.first_chunk::<HEADER>() else { return Ok(None) };
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_FRAME {
        return Err(too_long(length));
    }
    if buffer.len() < HEADER + length {
        return Ok(None);
    }
    buffer.advance(HEADER);
    Ok(Some(Frame { last: flags & END_OF_STREAM != 0, json: buffer.split_to(length).freeze() }))
}

fn too_long(length: usize) -> Error {
    Error::Protocol(format!("a message of {length} bytes is over the limit of {MAX_FRAME}"))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_chunking(messages in vec(vec(any::<u8>(), 0..40), 0..8), step in 1..50usize) {
            let wire: Vec<u8> = messages.iter().flat_map(|m| encode(m).unwrap()).collect();
            let (mut buffer, mut decoded) = (BytesMut::new(), Vec::new());
            for chunk in wire.chunks(step) {
                buffer.extend_from_slice(chunk);
                while let Some(frame) = decode(&mut buffer).unwrap() {
                    decoded.push(frame.json.to_vec());
                }
            }
            prop_assert_eq!(decoded, messages);
        }
    }

    #[test]
    fn a_huge_length_is_refused_before_its_bytes_arrive() {
        assert!(decode(&mut BytesMut::from(&[0, 255, 255, 255, 255][..])).is_err());
    }
}
