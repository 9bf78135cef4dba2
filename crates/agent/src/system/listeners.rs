//! Where the guest's servers listen.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

const LISTENING: &str = "0A";

/// The addresses that a TCP listener on `port` is bound to, other than the wildcard.
pub fn addresses_of(port: u16) -> Vec<IpAddr> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    let lines = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    let listeners = lines.filter_map(|line| listener(&line));
    listeners.filter(|it| it.1 == port && !it.0.is_unspecified()).map(|it| it.0).collect()
}

/// The kernel prints an address as hex words in its own byte order.
fn listener(line: &str) -> Option<(IpAddr, u16)> {
    let mut fields = line.split_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    let word = |digits: &[u8]| u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let words = address.as_bytes().chunks(8).map(|digits| word(digits).map(u32::to_ne_bytes));
    let bytes = words.collect::<Option<Vec<_>>>()?.concat();
    let address = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = address.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    (fields.nth(1)? == LISTENING)
        .then_some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_listener_is_found_at_the_address_that_it_was_bound_to(b: u8, c: u8, d in 1..255_u8) {
            let bound = TcpListener::bind((Ipv4Addr::new(127, b, c, d), 0)).unwrap();
            let address = bound.local_addr().unwrap();
            prop_assert!(addresses_of(address.port()).contains(&address.ip()));
        }
    }
}
