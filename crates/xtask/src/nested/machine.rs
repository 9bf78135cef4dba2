//! Runs the nested host, and reads its results from its console.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Cursor};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::disk::{BUSYBOX, QEMU};

/// Boots `disk`, passes its console on, and returns the names of the steps that passed.
pub fn run(guest: &ortet_boot::Guest, disk: &Path, timeout: Duration) -> Result<Vec<String>> {
    // The kernel unpacks one archive after another.
    let initramfs = File::options().append(true).open(&guest.initramfs)?;
    let busybox = cpio::NewcBuilder::new("busybox").mode(0o100_755);
    cpio::write_cpio([(busybox, Cursor::new(fs::read(BUSYBOX)?))].into_iter(), initramfs)?;

    let mut qemu = Command::new(QEMU);
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"]);
    // QEMU emulates AMD's virtualization, and not Intel's.
    qemu.args([
        "-machine",
        "q35",
        "-accel",
        "tcg",
        "-cpu",
        "EPYC,+svm,+npt,erms=off,fsrm=off,check=off",
    ]);
    qemu.args(["-smp", "2", "-m", "4G", "-device", "virtio-rng-pci"]);
    qemu.arg("-kernel").arg(&guest.kernel).arg("-initrd").arg(&guest.initramfs).arg("-append").arg(
        "console=ttyS0 loglevel=3 panic=-1 mitigations=off tsc=reliable no_timer_check nowatchdog \
         rcupdate.rcu_cpu_stall_suppress=1 init_on_alloc=0",
    );
    for (path, options) in [(disk, "cache=unsafe"), (&guest.modules_image, "read-only=on")] {
        let path = path.to_string_lossy().replace(',', ",,");
        qemu.arg("-drive").arg(format!("if=virtio,format=raw,{options},file={path}"));
    }
    let mut qemu =
        qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot run QEMU")?;

    let console = BufReader::new(qemu.stdout.take().context("QEMU has no output")?);
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || console.split(b'\n').try_for_each(|line| sender.send(line)));
    let deadline = Instant::now() + timeout;
    let mut passed = Vec::new();
    while let Ok(Ok(line)) = lines.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        let line = String::from_utf8_lossy(&line);
        println!("{}", line.trim_end());
        passed.extend(passed_step(line.trim_end()).map(String::from));
    }
    if Instant::now() >= deadline {
        println!("nested: gave up after {} s", timeout.as_secs());
    }
    qemu.kill()?;
    qemu.wait()?;
    Ok(passed)
}

fn passed_step(line: &str) -> Option<&str> {
    Some(line.strip_prefix("nested: passed in ")?.split_once(" s: ")?.1)
}
