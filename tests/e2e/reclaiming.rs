//! What a VM that nobody uses gives back to the host, and that it then works as before.

use std::fs;

use crate::harness::{Node, needs_vm, skip_if, until};

/// The resident MiB of those of a process's mappings whose line in `smaps` contains `mark`.
fn private_mib(smaps: &str, mark: &str) -> u64 {
    let (text, mut is_marked, mut kib) = (fs::read_to_string(smaps).unwrap(), false, 0);
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Anonymous:", size, _] if is_marked => kib += size.parse::<u64>().unwrap(),
            [first, ..] if !first.ends_with(':') => is_marked = line.contains(mark),
            _ => {}
        }
    }
    kib >> 10
}

#[tokio::test]
async fn an_unused_guest_gives_back_its_translated_code_and_scattered_pages_and_then_works_on() {
    if needs_vm("it measures a VMM's memory") {
        return;
    }
    let config = "sandbox = { reclaim_after_seconds = 1, metrics_interval_seconds = 1 }";
    let node = Node::with_config(config).await;
    let log = fs::read_to_string(node.log_path()).unwrap();
    let chosen = log.lines().find(|line| line.contains("running guests on")).unwrap();
    let is_supported = chosen.contains("on qemu 10.0.") && chosen.contains("(emulated");
    if skip_if(!is_supported, "only the emulator of QEMU 10.0 drops its translations") {
        return;
    }
    let guest = node.sandbox().await;
    let smaps = node.machines()[0].proc("smaps");
    let (code_mib, ram_mib) = (|| private_mib(&smaps, " rwxp "), || private_mib(&smaps, " /ram"));

    // Every other 64 KiB is freed, in blocks too small for the usual reports. Each copy of a
    // program is translated anew.
    let work = "while :; do :; done >/dev/null 2>&1 & renice 19 -p $! >/dev/null; echo $! >/spinner
        mkdir /scattered && mount -t tmpfs none /scattered && cd /scattered
        awk 'BEGIN { text = \"x\"; while (length(text) < 65536) text = text text
            for (i = 0; i < 384; i++) { printf \"%s\", text >\"kept\"; printf \"%s\", text >\"freed\" } }'
        dd if=/dev/zero of=/file bs=1M count=30 conv=fsync status=none";
    guest.sh(work).await;
    let sum = "cd $(mktemp -d) && cp /bin/busybox . && ./busybox seq 99 | ./busybox awk '{ s += $1 } END { print s }'";
    while code_mib() < 48 {
        assert_eq!(guest.sh(sum).await, "4950");
    }
    guest.sh("sync").await;
    let at_work = ram_mib();
    guest.sh("rm /scattered/freed; kill $(cat /spinner)").await;

    until("its translations are dropped", async || code_mib() < 24).await;
    until("its cache and small blocks are back", async || ram_mib() + 42 < at_work).await;
    let child = guest.fork(1).await.remove(0);
    for guest in [guest, child] {
        assert_eq!(guest.sh(sum).await, "4950");
        assert_eq!(guest.sh("tr -d x </scattered/kept | wc -c; wc -c </file").await, "0\n31457280");
        // With this on, the kernel would wake twice a second.
        assert_eq!(guest.sh("cat /proc/sys/vm/compaction_proactiveness").await, "0");
        assert_eq!(guest.sh("cat /proc/sys/vm/percpu_pagelist_high_fraction").await, "0");
    }
}
