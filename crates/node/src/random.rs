//! Ids and tokens.

const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";

fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's random source works");
    bytes
}

/// 20 characters that are safe in a host name.
pub(crate) fn id() -> String {
    bytes::<20>().iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

pub(crate) fn token() -> String {
    hex::encode(bytes::<32>())
}
