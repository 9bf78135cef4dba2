//! Validation and the operator's boundary. These tests send nothing.

use super::{policy, strings};
use crate::boundary::ClosedRanges;
use crate::uplink::{Uplink, host_resolvers};
use crate::{Config, PolicyError};

fn admits(open: &[&str], to: &str) -> bool {
    ClosedRanges::new(&Config { open: strings(open), ..Config::default() })
        .unwrap()
        .admits(to.parse().unwrap(), |_| false)
}

#[test]
fn every_form_of_entry_is_accepted_in_both_lists() {
    let entries = [
        "192.0.2.1",
        "192.0.2.77/24",
        "::/0",
        "2001:db8::1",
        "Example.TEST.",
        "*.a.test",
        "*",
        "_x.a-b",
        "pypi",
    ];
    assert_eq!(policy(&entries, &entries).validate(), Ok(()));
}

#[test]
fn a_bad_entry_is_refused_by_name() {
    let (long_label, long_name) = ("a".repeat(64), "a.".repeat(127) + "a");
    let entries = [
        "",
        " a.test",
        "a..test",
        "*a.test",
        "a.*.test",
        "*.",
        "https://a.test",
        "a.test:443",
        "a.test/x",
        "192.0.2.256",
        "192.0.2",
        "192.0.2.01",
        "192.0.2.0/33",
        "192.0.2.0/",
        "*.192.0.2.1",
        "bücher.test",
        "a.test\n",
        &long_label,
        &long_name,
    ];
    for bad in entries {
        let Err(PolicyError::Entry { list: "denyOut", entry, .. }) = policy(&[], &[bad]).validate()
        else {
            panic!("{bad:?} was accepted");
        };
        assert!(bad.starts_with(&entry) && entry.len() == bad.len().min(253));
    }
}

#[test]
fn a_list_may_have_1024_entries() {
    assert_eq!(policy(&["a.test"; 1024], &[]).validate(), Ok(()));
    assert_eq!(
        policy(&["a.test"; 1025], &[]).validate(),
        Err(PolicyError::TooMany { list: "allowOut", count: 1025 })
    );
}

#[test]
fn metadata_services_and_the_edges_of_internal_ranges_are_closed() {
    let metadata =
        ["169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192"];
    let edges = [
        "10.255.255.255",
        "172.16.0.0",
        "172.31.255.255",
        "192.168.0.0",
        "100.127.255.255",
        "198.19.0.1",
    ];
    for address in metadata.iter().chain(&edges) {
        assert!(!admits(&[], &format!("{address}:80")), "{address}");
        assert!(admits(&[address], &format!("{address}:80")), "{address}");
    }
    for address in [
        "11.0.0.0",
        "172.15.255.255",
        "172.32.0.0",
        "100.128.0.0",
        "169.255.0.0",
        "223.255.255.255",
    ] {
        assert!(admits(&[], &format!("{address}:80")), "{address}");
    }
}

#[test]
fn nothing_opens_loopback_multicast_or_broadcast() {
    for to in
        ["127.0.0.1:80", "127.9.9.9:80", "0.0.0.0:80", "224.0.0.251:5353", "255.255.255.255:67"]
    {
        assert!(!admits(&["0.0.0.0/0"], to), "{to}");
    }
}

#[test]
fn a_bad_setting_is_refused_with_its_key_and_value() {
    let off = Config { egress: false, ..Config::default() };
    for (config, start) in [
        (
            Config { open: strings(&["mirror.test"]), ..off.clone() },
            "network.open has \"mirror.test\"",
        ),
        (
            Config { open: strings(&["127.0.0.1:80"]), ..off.clone() },
            "network.open has \"127.0.0.1:80\"",
        ),
        (
            Config { closed: strings(&["192.0.2.1:0"]), ..off.clone() },
            "network.closed has \"192.0.2.1:0\"",
        ),
        (Config { resolvers: strings(&["dns.test"]), ..off }, "network.resolvers has \"dns.test\""),
    ] {
        let error = Uplink::new(&config).err().unwrap().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

#[test]
fn the_hosts_resolvers_are_read_as_the_c_library_reads_them() {
    let read = |text| host_resolvers(text).iter().map(ToString::to_string).collect::<Vec<_>>();
    let text = "# nameserver 192.0.2.9\nsearch a.test\nnameserver\t127.0.0.53\nnameserver\nnameserver ::1 # local";
    assert_eq!(read(text), ["127.0.0.53:53", "[::1]:53"]);
    assert_eq!(read(""), ["127.0.0.1:53"]);
}
