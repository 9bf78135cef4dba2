//! Properties of everything that reads a guest's or a user's bytes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use simple_dns::TYPE;

use super::guest::{http, query, tls};
use super::hosts::framed;
use super::policy;
use crate::policy::normal_name;
use crate::relay::dns::{parse_query, plain_name};
use crate::relay::greeting::{self, ParseResult};
use crate::relay::packet::Held;
use crate::rules::Greeting;

const NAME: &str = "[a-zA-Z]{1,8}(\\.[a-z]{1,8}){1,3}";
/// From the guest to port 80 of 192.0.2.1, with an MSS option.
const SYN: &[u8] = b"\x45\0\0\x2c\0\0\0\0\x40\x06\0\0\xa9\xfe\0\x15\xc0\0\x02\x01\
    \x80\0\0\x50\0\0\0\x01\0\0\0\0\x60\x02\xff\xff\0\0\0\0\x02\x04\x05\xb4";

/// Changes a few bytes and may cut the end off, which gets further into a parser than noise does.
fn damage(mut bytes: Vec<u8>, edits: &[(Index, u8)], cut: Option<Index>) -> Vec<u8> {
    for (at, byte) in edits {
        *at.get_mut(&mut bytes) = *byte;
    }
    bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
    bytes
}

/// A TLS 1.2 hello with no extension but these lists of server names, in records of `size` bytes.
fn bare_hello(lists: &[&[&str]], size: usize) -> Vec<u8> {
    let name = |name: &&str| [&[0], &framed(name.as_bytes())[..]].concat();
    let extension = |names: &&[&str]| {
        [&[0, 0], &framed(&framed(&names.iter().flat_map(name).collect::<Vec<_>>()))[..]].concat()
    };
    let extensions = framed(&lists.iter().flat_map(extension).collect::<Vec<_>>());
    let hello = [&[3; 34][..], b"\0\0\x02\0\x9c\x01\0", &extensions].concat();
    let message = [&[1, 0], &framed(&hello)[..]].concat();
    message.chunks(size).flat_map(|part| [&[0x16, 3, 1], &framed(part)[..]].concat()).collect()
}

#[test]
fn a_hello_names_a_server_only_if_it_names_exactly_one() {
    for (lists, name) in [
        (&[&["one.test"][..]][..], Some("one.test".into())),
        (&[], None),
        (&[&["one.test", "two.test"]], None),
        (&[&["one.test"], &["two.test"]], None),
        (&[&["two.test\0.one.test"]], None),
    ] {
        assert_eq!(greeting::read(&bare_hello(lists, 999)), ParseResult::Done(Greeting::Web(name)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_greeting_gives_its_name_when_whole_and_none_before(name in NAME, record in 1..99usize, cut: Index) {
        for bytes in [http(&format!("{name}:80")), tls(&name), bare_hello(&[&[&name]], record)] {
            prop_assert_eq!(greeting::read(&bytes), ParseResult::Done(Greeting::Web(Some(name.to_lowercase()))));
            let part = greeting::read(&bytes[..cut.index(bytes.len())]);
            prop_assert!(matches!(part, ParseResult::Partial(Greeting::Other | Greeting::Web(None))));
        }
    }

    #[test]
    fn a_damaged_greeting_gives_at_most_a_plain_name(edits in vec(any::<(Index, u8)>(), 0..4), cut: Option<Index>) {
        for bytes in [http("one.test"), tls("one.test")] {
            if let ParseResult::Done(Greeting::Web(Some(name))) = greeting::read(&damage(bytes, &edits, cut)) {
                prop_assert_eq!(normal_name(&name), Some(name));
            }
        }
    }

    #[test]
    fn a_damaged_query_gives_at_most_a_name_of_the_same_labels(edits in vec(any::<(Index, u8)>(), 0..4), cut: Option<Index>) {
        let bytes = damage(query("www.one.test", TYPE::A).build_bytes_vec().unwrap(), &edits, cut);
        if let Some((question, _)) = parse_query(&bytes)
            && let Some(name) = plain_name(&question.qname)
        {
            prop_assert_eq!(name.split_terminator('.').count(), question.qname.get_labels().len());
        }
    }

    #[test]
    fn a_syn_is_passed_on_as_it_was_understood(edits in vec(any::<(Index, u8)>(), 0..4), cut: Option<Index>) {
        match Held::parse(&damage(SYN.to_vec(), &edits, cut)) {
            Some(Held::Syn(syn)) => {
                let Some(Held::Syn(again)) = Held::parse(&syn.packet) else { panic!("no longer a SYN") };
                prop_assert_eq!((again.port, again.to, again.sequence), (syn.port, syn.to, syn.sequence));
            }
            _ => prop_assert!(!edits.is_empty() || cut.is_some()),
        }
    }

    #[test]
    fn an_allowed_entry_opens_no_unrelated_name(entry in "[a-c0-9*./: -]{0,12}") {
        if let Ok(rules) = policy(&[&entry], &["*"]).compile() {
            prop_assert_eq!(rules.permits_lookup("x.test"), entry == "*" || entry.ends_with("/0") && !entry.contains(':'));
        }
    }
}
