use std::net::{IpAddr, SocketAddr};

use iroh::SecretKey;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::swarm::wire::{Address, Request};

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_request_has_one_encoding_and_asks_for_a_bounded_run(
        bytes in vec(prop_oneof![any::<u8>(), Just(255)], Request::LEN - 1..Request::LEN + 2),
    ) {
        let Some(request) = Request::decode(&bytes) else {
            prop_assert!(bytes.len() != Request::LEN || bytes[64..71] == [255; 7]);
            return Ok(());
        };
        prop_assert_eq!(request.encode(), bytes);
        prop_assert_eq!(request.chunks().count(), request.wanted.count_ones() as usize);
    }

    #[test]
    fn an_address_reads_back_and_junk_around_it_is_refused(
        key: [u8; 32], ip: IpAddr, port: u16, junk in "[^0-9]\\PC{0,80}",
    ) {
        let id = SecretKey::from_bytes(&key).public();
        let address = Address { id, socket: SocketAddr::new(ip, port) };
        prop_assert_eq!(Address::parse(&address.to_string()), Some(address));
        prop_assert_eq!(Address::parse(&format!("{junk}{address}")), None);
        prop_assert_eq!(Address::parse(&format!("{address}{junk}")), None);
    }
}
