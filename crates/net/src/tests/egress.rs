//! What a policy lets out.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;

use ortet_agent_proto::link::USER;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Label, Name, Packet, RCODE, ResourceRecord, TYPE};

use super::guest::{Guest, address_in, echo, exchange, http, passed, query, tls};
use super::hosts::{ONE, TWO, framed};
use super::lab::{Lab, eventually};
use super::{ALL, offline, policy};
use crate::{Config, Denials, Policy};

/// The ways in which the guest reaches a host, trying its name first.
fn ways(guest: &Guest, name: &str, address: &str) -> String {
    let tries = [
        ("dns", guest.look_up(name).inspect(|answer| assert_eq!(answer, address)).is_some()),
        ("tcp", guest.says(address, 7, b"\0binary")),
        ("udp", guest.udp(address, 7)),
        ("ping", guest.ping(address)),
        ("http", guest.says(address, 80, &http(name))),
        ("tls", guest.says(address, 443, &tls(name))),
    ];
    tries.iter().filter(|(_, passed)| *passed).map(|(way, _)| *way).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_policy_passes_exactly_what_it_allows() {
    const EVERY: &str = "dns tcp udp ping http tls";
    const NO_DNS: &str = "tcp udp ping http tls";
    let lab = Lab::new();
    let server = lab.server();
    for (policy, one, two) in [
        (Policy::default(), EVERY, EVERY),
        (offline(), "", ""),
        (policy(&[], &[ALL, "::/0"]), "", ""),
        (policy(&[], &["0.0.0.0/1", "128.0.0.0/1"]), "", ""),
        (policy(&[], &[ONE]), "dns", EVERY),
        (policy(&[TWO], &["203.0.113.0/24"]), "dns", EVERY),
        (policy(&["203.0.113.0/31"], &[ALL]), NO_DNS, ""),
        (policy(&[ALL], &[ALL]), EVERY, EVERY),
        (policy(&["One.Test."], &[ALL]), EVERY, ""),
        (Policy { allow_internet: false, ..policy(&["*.two.test"], &[]) }, "", EVERY),
        (policy(&["two.test", "*.one.test"], &[ALL]), "", "tcp udp ping"),
        (policy(&[], &["one.test"]), "tcp udp ping", EVERY),
        (policy(&["www.two.test"], &["*.test"]), "tcp udp ping", EVERY),
    ] {
        let (_net, guest) = server.sandbox(&policy);
        let found = (ways(&guest, "one.test", ONE), ways(&guest, "www.two.test", TWO));
        assert_eq!((&*found.0, &*found.1), (one, two), "{policy:?}");
    }
}

#[test]
fn a_blocked_guest_reaches_neither_host_nor_resolver_and_is_counted() {
    let lab = Lab::new();
    let (on, off) = (lab.server(), lab.server_with(Config { egress: false, ..Config::default() }));
    for (net, guest) in [on.sandbox(&offline()), off.sandbox(&policy(&[ALL], &[]))] {
        assert_eq!(ways(&guest, "one.test", ONE), "");
        assert_eq!(net.denials(), Denials { packets: 5, lookups: 1 });
    }
    assert_eq!((lab.hosts.visits.lock().len(), lab.hosts.names_asked().len()), (0, 0));

    let (net, guest) = on.sandbox(&Policy::default());
    ways(&guest, "one.test", ONE);
    assert_eq!((lab.hosts.visits.lock().len(), lab.hosts.names_asked().len()), (4, 1));
    assert_eq!(net.denials(), Denials::default());
}

#[test]
fn an_allowed_name_opens_no_other_address_and_its_address_no_other_name() {
    let lab = Lab::new();
    let server = lab.server();
    let (net, guest) = server.sandbox(&Policy::default());
    let absolute = b"GET http://neighbour.test/ HTTP/1.1\r\nHost: one.test\r\n\r\n";
    let attempts = |guest: &Guest| {
        [
            guest.says(TWO, 443, &tls("one.test")),
            guest.says(TWO, 80, &http("one.test")),
            guest.says(ONE, 443, &tls("neighbour.test")),
            guest.says(ONE, 7, &tls("neighbour.test")),
            guest.says(ONE, 443, &tls(ONE)),
            guest.says(ONE, 80, &http("neighbour.test")),
            guest.says(ONE, 80, &http("one.test\r\nHost: neighbour.test")),
            guest.says(ONE, 80, absolute),
            guest.says(ONE, 443, b"\0binary"),
            guest.udp(ONE, 443),
        ]
    };
    assert_eq!(attempts(&guest), [true; 10]);
    net.set_policy(&policy(&["one.test"], &[ALL])).unwrap();
    assert_eq!(guest.look_up("one.test").unwrap(), ONE);
    assert_eq!(attempts(&guest), [false; 10]);

    // A hello that comes in pieces is judged whole.
    for (name, allowed) in [("one.test", true), ("neighbour.test", false)] {
        let (mut stream, hello) = (guest.connect(ONE, 443).unwrap(), tls(name));
        hello.chunks(50).for_each(|piece| stream.write_all(piece).unwrap());
        assert_eq!(passed(stream.read_exact(&mut vec![0; hello.len()])), allowed);
    }
}

#[test]
fn a_restored_guest_may_use_an_address_that_it_looked_up_before() {
    let lab = Lab::new();
    let server = lab.server();
    let (_net, guest) = server.sandbox(&policy(&["one.test"], &[ALL]));
    assert!(guest.says(ONE, 443, &tls("one.test")));
    assert!(!guest.tcp(TWO, 443));
    assert_eq!(lab.hosts.names_asked(), ["one.test"]);
}

#[test]
fn a_new_policy_ends_the_connections_that_it_forbids_and_no_others() {
    let lab = Lab::new();
    let server = lab.server();
    let (net, guest) = server.sandbox(&Policy::default());
    guest.look_up("one.test").unwrap();
    let [mut kept, mut renamed, mut moved] =
        [(ONE, "one.test"), (ONE, "neighbour.test"), (TWO, "two.test")].map(|(at, name)| {
            let mut stream = guest.connect(at, 443).unwrap();
            echo(&mut stream, &tls(name)).unwrap();
            stream
        });
    let flow = guest.udp_socket(TWO, 7);
    exchange(&flow, b"before").unwrap();

    assert!(net.set_policy(&policy(&["not a name"], &[ALL])).is_err());
    echo(&mut moved, b"an invalid policy changes nothing").unwrap();

    net.set_policy(&policy(&["one.test"], &[ALL])).unwrap();
    assert!(!passed(exchange(&flow, b"after")));
    for ended in [&mut renamed, &mut moved] {
        assert_eq!(ended.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    echo(&mut kept, b"still here").unwrap();

    net.set_policy(&Policy::default()).unwrap();
    exchange(&flow, b"open again").unwrap();
}

#[test]
fn the_resolver_hears_only_the_question_of_a_permitted_look_up() {
    let lab = Lab::new();
    let server = lab.server();
    let (net, guest) = server.sandbox(&policy(&["*.two.test"], &[ALL]));
    let mut stuffed = query("a.two.test", TYPE::A);
    let secret = RData::TXT("secret".try_into().unwrap());
    stuffed.additional_records.push(ResourceRecord::new(
        Name::new_unchecked("x"),
        CLASS::IN,
        0,
        secret,
    ));
    assert_eq!(address_in(&guest.ask(&stuffed.build_bytes_vec().unwrap())).unwrap(), TWO);
    assert_eq!(
        lab.hosts.queries.lock()[0][4..],
        query("a.two.test", TYPE::A).build_bytes_vec().unwrap()[4..]
    );

    let mut dotted = query("", TYPE::A);
    dotted.questions[0].qname =
        Name::new_with_labels(&[&b"secret.two"[..], b"test"].map(Label::new_unchecked));
    assert_eq!(address_in(&guest.ask(&dotted.build_bytes_vec().unwrap())), None);
    assert_eq!(guest.look_up("secrettwo.test"), None);

    let reply = guest.ask(&query("a.two.test", TYPE::AAAA).build_bytes_vec().unwrap());
    let reply = Packet::parse(&reply).unwrap();
    assert_eq!((reply.rcode(), reply.answers.len()), (RCODE::NoError, 0));

    let mut stream = guest.connect(&USER.host_ip.to_string(), 53).unwrap();
    for (name, answer) in [("one.test", None), ("b.two.test", Some(TWO))] {
        stream.write_all(&framed(&query(name, TYPE::A).build_bytes_vec().unwrap())).unwrap();
        let mut length = [0; 2];
        stream.read_exact(&mut length).unwrap();
        let mut reply = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(address_in(&reply).as_deref(), answer);
    }
    assert_eq!(lab.hosts.names_asked(), ["a.two.test", "b.two.test"]);

    for (denied, answer) in [("one.test", Some(TWO)), ("two.test", None)] {
        net.set_policy(&policy(&[], &[denied])).unwrap();
        assert_eq!(guest.look_up("alias.test").as_deref(), answer);
    }
}

#[test]
fn relayed_traffic_behaves_as_direct_traffic_would() {
    let lab = Lab::new();
    let server = lab.server();
    let (net, guest) = server.sandbox(&Policy::default());

    let sent: Vec<u8> = (0..1u32 << 20).flat_map(u32::to_be_bytes).collect();
    let (stream, mut received) = (guest.connect(ONE, 7).unwrap(), vec![]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap()
        });
        (&stream).read_to_end(&mut received).unwrap();
    });
    assert!(received == sent, "{} of {} bytes came back", received.len(), sent.len());

    for length in [0, 1472, 1473, 20_001] {
        assert_eq!(exchange(&guest.udp_socket(ONE, 7), &sent[..length]).unwrap(), sent[..length]);
    }
    assert_eq!(guest.connect(ONE, 9).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_eq!(
        exchange(&guest.udp_socket(ONE, 9), b"anyone?").unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    assert_eq!(guest.look_up("missing.test"), None);
    assert_eq!(net.denials(), Denials::default());
}

#[test]
fn a_guest_at_its_connection_limit_is_refused_while_its_neighbour_is_served() {
    let lab = Lab::new();
    let server = lab.server_with(Config { max_connections: 8, ..Config::default() });
    let [(net, greedy), (_net, neighbour)] = [(); 2].map(|()| server.sandbox(&Policy::default()));
    let held: Vec<_> = (0..8).map(|_| greedy.connect(ONE, 7).unwrap()).collect();
    assert!(!greedy.tcp(ONE, 7) && !greedy.udp(ONE, 7));
    assert_eq!(net.denials().packets, 2);
    assert!(neighbour.tcp(ONE, 7));
    drop(held);
    eventually("closed connections make room", || greedy.tcp(ONE, 7));
}

#[test]
fn idle_datagram_flows_make_way_for_new_ones() {
    let lab = Lab::new();
    let server = lab.server_with(Config { max_connections: 300, ..Config::default() });
    let (_net, guest) = server.sandbox(&Policy::default());
    assert!((0..400).all(|_| guest.udp(ONE, 7)));
}
