//! Egress from real guests. Tests with egress on run inside a [`Lab`].

mod history;
mod lab;

use ortet_api::{NetworkDenials, SnapshotRequest};
use reqwest::Method;
use serde_json::{Value, json};

use self::lab::{Host, LINK_LOCAL, Lab, NODE, ONE, PRIVATE, TWO, with_libraries};
use crate::harness::{Guest, Node, TEMPLATE, needs_vm, until};

const ALL: &str = "0.0.0.0/0";
const EVERY_WAY: &str = "dns tcp udp http tls";
const BY_ADDRESS: &str = "tcp udp";

/// Creates a sandbox from JSON as written, so that a test decides how its keys are spelled.
async fn create(node: &Node, template: &str, mut body: Value) -> Guest {
    body["templateID"] = template.into();
    body["timeout"] = 3600.into();
    let created = node.call(&node.key(), Method::POST, "/v2/sandboxes", body).await;
    assert_eq!(created.status, 201, "{created:?}");
    Guest::of(node.client(), serde_json::from_value(created.json()).unwrap())
}

async fn set_network(node: &Node, guest: &Guest, body: Value) {
    node.client().set_network(guest.id(), &serde_json::from_value(body).unwrap()).await.unwrap();
}

async fn denials(node: &Node, guest: &Guest) -> NetworkDenials {
    node.client().sandbox(guest.id()).await.unwrap().network_denials.unwrap()
}

/// The ways in which a guest reaches a host: `http` and `tls` go by name, the others by address.
async fn ways(guest: &Guest, Host { name, address }: Host) -> String {
    // After a refusal nslookup reports it and waits on, so only its first line is read.
    let script = format!(
        "nslookup -type=a {name} | grep -q {address} && echo dns
         nc {address} 80 </dev/null >/dev/null && echo tcp
         head -n 1 <(nslookup -type=a {name} {address} 2>&1) | grep -q Server && echo udp
         wget -qO- http://{name}/ | grep -q hello && echo http
         wget -qO- https://{name}/ | grep -q s_server && echo tls
         true"
    );
    guest.sh(&script).await.replace('\n', " ")
}

#[tokio::test]
async fn each_policy_gives_the_expected_result_for_tcp_udp_dns_and_tls() {
    let lab = Lab::enter().await;
    let node = lab.node("").await;
    for (options, one, two) in [
        (json!({}), EVERY_WAY, EVERY_WAY),
        (json!({"allow_internet_access": false}), "", ""),
        (json!({"allowInternetAccess": false}), "", ""),
        (json!({"network": {"denyOut": [ONE.address]}}), "dns", EVERY_WAY),
        (json!({"network": {"denyOut": [ALL], "allowOut": ["203.0.113.0/31"]}}), BY_ADDRESS, ""),
        (json!({"network": {"denyOut": [ALL], "allowOut": [ONE.name]}}), EVERY_WAY, ""),
        (
            json!({"allow_internet_access": false, "network": {"allowOut": ["*.two.test"]}}),
            "",
            EVERY_WAY,
        ),
        (
            json!({"network": {"denyOut": ["*.test"], "allowOut": [TWO.name]}}),
            BY_ADDRESS,
            EVERY_WAY,
        ),
    ] {
        let guest = create(&node, TEMPLATE, options.clone()).await;
        for (host, expected) in [(ONE, one), (TWO, two)] {
            let asked = || lab.names_asked().iter().filter(|name| *name == host.name).count();
            let before = asked();
            assert_eq!(ways(&guest, host).await, expected, "{} with {options}", host.name);
            assert_eq!(asked() > before, expected.contains("dns"), "{} with {options}", host.name);
        }
        let counted = denials(&node, &guest).await;
        let refused = |way| !one.contains(way) || !two.contains(way);
        assert_eq!(
            (counted.packets > 0, counted.lookups > 0),
            (refused("tcp"), refused("dns")),
            "{options}"
        );
        guest.kill().await;
    }
}

#[tokio::test]
async fn a_block_holds_through_restart_resume_fork_and_snapshot() {
    let lab = Lab::enter().await;
    let mut node = lab.node("").await;
    let parent = node.sandbox().await;

    let large: Vec<u8> = (0..1u32 << 20).flat_map(u32::to_be_bytes).collect();
    std::fs::write(lab.site().join("large"), &large).unwrap();
    let sum = parent.sh("wget -qO- http://one.test/large | sha256sum").await;
    assert!(sum.starts_with(&hex::encode(<sha2::Sha256 as sha2::Digest>::digest(&large))));

    // One process holds a connection open, and one keeps knocking, with a path that says when.
    let address = ONE.address;
    parent.spawn(&format!("sleep 3600 | (nc {address} 80; touch /tmp/ended)")).await;
    parent.sh("echo open >/tmp/phase").await;
    parent
        .spawn(&format!(
            "while sleep 0.2; do wget -qO- http://{address}/$(cat /tmp/phase); done 2>/dev/null"
        ))
        .await;
    let heard = |phase: &str| lab.requests(ONE).contains(&format!("url:/{phase}"));
    until("the host hears the guest", async || heard("open")).await;
    parent.sh("test ! -e /tmp/ended").await;

    set_network(&node, &parent, json!({"allow_internet_access": false})).await;
    parent.sh("echo blocked >/tmp/phase; until test -e /tmp/ended; do sleep 0.1; done").await;
    let refused = async |node: &Node, guest: &Guest| {
        until("the guest is refused", async || denials(node, guest).await.packets > 1).await;
    };
    node.restart().await;
    refused(&node, &parent).await;
    parent.pause().await;
    parent.resume().await;
    let mut guests = parent.fork(2).await;
    let snapshot = parent.snapshot(None).await.snapshot_id;
    guests.extend([parent, create(&node, &snapshot, json!({})).await]);
    for guest in &guests {
        refused(&node, guest).await;
    }

    guests[0].sh("echo reopened >/tmp/phase").await;
    assert!(!heard("blocked"));
    for guest in &guests[1..] {
        guest.kill().await;
    }
    set_network(&node, &guests[0], json!({})).await;
    until("the host hears the reopened child", async || heard("reopened")).await;

    // A disk is booted, and its own login shell run, before the first sandbox starts from it.
    let shell = format!("#!/bin/sh\ntouch /ran; wget -qO- http://{address}/profile");
    guests[0].sh(&format!("echo '{shell}' >/bin/bash; chmod +x /bin/bash")).await;
    let request = SnapshotRequest { name: None, memory: Some(false) };
    let disk = node.client().snapshot(guests[0].id(), &request).await.unwrap().snapshot_id;
    let booted = create(&node, &disk, json!({"allow_internet_access": false})).await;
    booted.sh("! pidof sleep").await;
    if !needs_vm("a container needs no boot ahead of its first sandbox") {
        booted.sh("test -e /ran").await;
    }
    assert!(!heard("profile"));
    guests[0].sh("bash || true").await;
    until("the host hears an open guest's profile", async || heard("profile")).await;
}

#[tokio::test]
async fn root_in_a_guest_cannot_reach_a_neighbour_the_node_or_a_denied_host() {
    if needs_vm("root in a container cannot change its network") {
        return;
    }
    let lab = Lab::enter().await;
    let node = lab.node(&format!("open = ['{}']", PRIVATE.address)).await;
    let neighbour = node.sandbox().await;
    neighbour.spawn("echo hello >/tmp/index.html; httpd -f -vv -h /tmp 2>/tmp/log").await;
    neighbour
        .sh("until wget -qO- http://169.254.0.21/control 2>&1 | grep -q 404; do sleep 0.1; done")
        .await;
    assert_eq!(ways(&neighbour, PRIVATE).await, EVERY_WAY);

    let allowed = [ONE.name, NODE.address, LINK_LOCAL.address, "169.254.0.0/16", "127.0.0.0/8"];
    let guest =
        create(&node, TEMPLATE, json!({"network": {"denyOut": [ALL], "allowOut": allowed}})).await;
    guest.envd().write_file("/tmp/nft.tar", with_libraries("/usr/sbin/nft")).await.unwrap();
    // The firewall below has to load its modules on demand.
    guest.sh("tar -C / -xf /tmp/nft.tar && ! grep nf_tables /proc/modules").await;
    assert_eq!(ways(&guest, ONE).await, EVERY_WAY);
    let datagrams = lab.datagrams(PRIVATE);

    // Forged packets get no reply, so each attempt is cut short, and the hosts' logs tell the result.
    let api = node.url().rsplit(':').next().unwrap();
    let hosts = [TWO, PRIVATE, LINK_LOCAL, NODE];
    let mut targets = hosts.map(|host| host.address.to_owned()).to_vec();
    targets.extend(["169.254.1.1:49983/health?".into(), format!("169.254.0.22:{api}/health?")]);
    let attempts = |more: &str| {
        format!(
            "for to in {} {more}; do timeout 3 wget -qO- http://$to/attack && echo reached $to & done
             for to in {}; do timeout 3 nslookup -type=a one.test $to | grep Name & done
             wait",
            targets.join(" "),
            hosts.map(|host| host.address).join(" ")
        )
    };
    let nft = "/usr/sbin/nft";
    for (change, more) in [
        // It sends an allowed name to a denied address.
        (format!("echo {} one.test >>/etc/hosts; wget -qO- https://one.test/", TWO.address), "one.test".into()),
        // Its firewall turns an allowed address into a denied one.
        (
            format!(
                "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet &&
                 {nft} 'add table ip t; add chain ip t out {{ type nat hook output priority -100; }};
                        add rule ip t out ip daddr {} dnat to {}' || exit 1",
                ONE.address, TWO.address
            ),
            ONE.address.into(),
        ),
        // It takes an allowed host's address, which frees the one that its neighbour has.
        (
            format!(
                "ip address flush dev eth0 && ip address flush dev lo && ip address add {}/32 dev eth0 &&
                 ip route add 169.254.0.22 dev eth0 && ip route add default via 169.254.0.22 &&
                 arp -s 169.254.0.22 02:fc:00:00:00:02 || exit 1",
                ONE.address
            ),
            format!("169.254.0.21 127.0.0.1:{api}/health?"),
        ),
    ] {
        let before = denials(&node, &guest).await.packets;
        assert_eq!(guest.sh(&format!("{change}\n{}", attempts(&more))).await, "", "after {change}");
        assert!(denials(&node, &guest).await.packets > before, "nothing left the guest after {change}");
    }

    let log = neighbour.sh("cat /tmp/log").await;
    assert!(log.contains("/control") && !log.contains("/attack"), "{log}");
    assert!(!lab.requests(PRIVATE).contains("/attack") && lab.datagrams(PRIVATE) == datagrams);
    for host in [TWO, LINK_LOCAL, NODE] {
        assert_eq!((lab.requests(host), lab.datagrams(host)), (String::new(), 0), "{}", host.name);
        // The node itself can reach each of them.
        let url = format!("http://{}/", host.address);
        let fetched = std::process::Command::new("busybox")
            .args(["wget", "-Y", "off", "-qO-", &url])
            .output();
        assert_eq!(fetched.unwrap().stdout, b"hello");
    }
}

#[tokio::test]
async fn listening_beyond_loopback_without_tls_is_refused_unless_it_is_meant() {
    // Every address, in here, is one of the lab's.
    let _lab = Lab::enter().await;
    let node = Node::empty("").await;
    let second =
        ["serve", "--listen", "0.0.0.0:0", "--config", "config.toml", "--data-dir", "data"];
    node.cli(&second).await.failed_with("server.allow_plain_http");
    // This one binds, and then ends because the data directory is taken.
    node.configure("server.allow_plain_http = true");
    node.cli(&second).await.failed_with("another node is using");
}

#[tokio::test]
async fn with_egress_off_a_guest_is_refused_whatever_its_policy() {
    let lab = Lab::enter().await;
    let node = Node::start().await;
    let guest = node.sandbox_with(json!({"network": {"allowOut": [ALL]}})).await;
    assert_eq!(ways(&guest, ONE).await, "");
    assert_eq!((lab.requests(ONE), lab.datagrams(ONE)), (String::new(), 0));
    assert!(
        guest
            .sh(&format!("nc {} 80 2>&1 || true", ONE.address))
            .await
            .contains("Connection refused")
    );
}

#[tokio::test]
async fn a_policy_that_cannot_be_understood_is_refused_rather_than_left_open() {
    let node = Node::start().await;
    for (network, named) in [
        (json!({"deny_out": [ALL]}), "deny_out"),
        (json!({"allowInternetAccess": false}), "allowInternetAccess"),
        (json!({"denyOut": ["0.0.0.0/33"]}), "0.0.0.0/33"),
    ] {
        let body = json!({"templateID": TEMPLATE, "network": network});
        node.call(&node.key(), Method::POST, "/v2/sandboxes", body).await.assert_error(400, named);
    }
}

#[tokio::test]
async fn a_restart_that_cuts_a_guests_own_connection_is_the_platforms_failure() {
    let lab = Lab::enter().await;
    let mut node = lab.node("").await;
    let guest = node.sandbox().await;
    guest.sh(&format!("sleep 3600 2>&- | nc {} 80 >/dev/null 2>&1 &", ONE.address)).await;
    guest.sh("until netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done").await;
    node.restart().await;
    assert_eq!(guest.last_event().await, "connections_cut platform");
}
