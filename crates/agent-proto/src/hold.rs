//! Orders on the hold port, which keep user processes still around a capture and let them go again.
//!
//! This is not HTTP, because the agent must read these orders while its other threads are held too,
//! perhaps inside the allocator. So they can be decoded without allocating.
//!
//! The host sends one order and waits for its [`Answer`]. A new connection replaces the last one,
//! and a connection that ends releases nothing: in a clone, every old connection ends.
//!
//! ```text
//!  order   length of the rest (u32) │ kind (u8) │ for Wake, the following
//!  Wake    entropy (32 bytes) │ now (u64, ns) │ tolerance (u64, ns) │ identity (JSON)
//! ```
//!
//! Numbers are little-endian.

use std::time::Duration;

/// The longest order, with its length.
pub const MAX_ORDER_BYTES: usize = 32 << 20;

/// What the host asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order<'a> {
    /// Keep every user process from running, in a way that none can notice.
    Hold,
    /// Let them run again, in the guest that was captured.
    Release,
    /// Keep them held, and run commands beside them until the next [`Order::Wake`].
    Rehearse,
    /// Kill them, so that none runs again. The hold goes on.
    Kill,
    /// Make the guest distinct from its clones, and then let its processes run.
    Wake(Wake<'a>),
}

/// What makes a guest distinct.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wake<'a> {
    /// Fresh randomness for the kernel.
    pub entropy: [u8; 32],
    /// The host's time since the Unix epoch, read after the last thing it heard on this connection.
    pub now: Duration,
    /// The agent takes `now` only if it can tell that it is no older than this.
    pub tolerance: Duration,
    /// An [`Identity`](crate::control::Identity), as JSON.
    pub identity: &'a [u8],
}

/// The agent's answer, which is one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Answer {
    /// The order was carried out.
    Done = b'y',
    /// Nothing has changed: the time was too old, or this guest cannot rehearse.
    Declined = b'n',
    /// The cause follows as text, up to the end of the connection.
    Failed = b'!',
}

/// Bytes that are no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

impl<'a> Order<'a> {
    /// The order as it is sent.
    pub fn encode(&self) -> Vec<u8> {
        let nanoseconds = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let rest = match self {
            Self::Hold => b"h".to_vec(),
            Self::Release => b"r".to_vec(),
            Self::Rehearse => b"p".to_vec(),
            Self::Kill => b"k".to_vec(),
            Self::Wake(Wake { entropy, now, tolerance, identity }) => {
                let [now, tolerance] = [now, tolerance].map(|it| nanoseconds(*it).to_le_bytes());
                [b"w".as_slice(), entropy, &now, &tolerance, identity].concat()
            }
        };
        [&u32::try_from(rest.len()).unwrap_or(u32::MAX).to_le_bytes(), rest.as_slice()].concat()
    }

    /// The order that `bytes` hold, or `None` if more of it is still to come.
    pub fn decode(bytes: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let wanted = u32::from_le_bytes(*length) as usize;
        if wanted > MAX_ORDER_BYTES - length.len() || rest.len() > wanted {
            return Err(Malformed);
        }
        Ok(Some(match rest {
            _ if rest.len() < wanted => return Ok(None),
            b"h" => Self::Hold,
            b"r" => Self::Release,
            b"p" => Self::Rehearse,
            b"k" => Self::Kill,
            [b'w', wake @ ..] => Self::Wake(Wake::decode(wake).ok_or(Malformed)?),
            _ => return Err(Malformed),
        }))
    }
}

impl<'a> Wake<'a> {
    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (entropy, rest) = bytes.split_first_chunk()?;
        let (now, rest) = rest.split_first_chunk()?;
        let (tolerance, identity) = rest.split_first_chunk()?;
        let [now, tolerance] =
            [now, tolerance].map(|it| Duration::from_nanos(u64::from_le_bytes(*it)));
        Some(Self { entropy: *entropy, now, tolerance, identity })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Agents that read these bytes live on in snapshots.
    #[test]
    fn the_encoding_stays_as_it_is() {
        let plain =
            [Order::Hold, Order::Release, Order::Rehearse, Order::Kill].map(|it| it.encode());
        assert_eq!(plain, [b"\x01\0\0\0h", b"\x01\0\0\0r", b"\x01\0\0\0p", b"\x01\0\0\0k"]);
        let (now, tolerance) = (Duration::from_nanos(0x0102), Duration::MAX);
        let wake = Order::Wake(Wake { entropy: [7; 32], now, tolerance, identity: b"{}" });
        let parts: [&[u8]; 5] =
            [b"\x33\0\0\0w", &[7; 32], b"\x02\x01\0\0\0\0\0\0", &[0xff; 8], b"{}"];
        assert_eq!(wake.encode(), parts.concat());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_order_is_read_only_once_it_is_whole(entropy: [u8; 32], now: u64, identity: Vec<u8>) {
            let (now, tolerance) = (Duration::from_nanos(now), Duration::from_millis(250));
            let order = Order::Wake(Wake { entropy, now, tolerance, identity: &identity });
            let bytes = order.encode();
            prop_assert_eq!(Order::decode(&bytes), Ok(Some(order)));
            prop_assert!((0..bytes.len()).all(|end| Order::decode(&bytes[..end]) == Ok(None)));
        }

        #[test]
        fn whatever_is_read_is_written_back_the_same(kind in prop::sample::select(b"hrpkwx"), mut rest: Vec<u8>) {
            rest.insert(0, kind);
            let bytes = [&u32::try_from(rest.len()).unwrap().to_le_bytes(), rest.as_slice()].concat();
            if let Ok(order) = Order::decode(&bytes) {
                prop_assert_eq!(order.unwrap().encode(), bytes);
            }
        }
    }
}
