//! Freezing a container, dumping it, and letting it go on. All of this blocks.

use std::fs;
use std::os::fd::AsFd;
use std::time::Duration;

use ortet_agent_proto::container::Kind;
use ortet_freezer::Calls;
use ortet_net::PacketHold;

use crate::container::State;
use crate::criu::{Progress, Session};
use crate::disk::Mounted;
use crate::error::{Context, Error, Result};
use crate::obstacles::{self, refusal};
use crate::tmpfs::Tmpfs;
use crate::{Dump, Record, network, volumes};

/// How long the container runs before the next attempt, each time that it was frozen in a state
/// that would soon pass.
const WAITS_MS: [u64; 12] = [1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 32, 32];

/// A dump is in the host's memory, and may take twice the container's own and this much more. It
/// holds shared pages once for each process, and the content of unlinked files.
const SPARE_DUMP_MIB: u64 = 1024;

const MAX_DUMPS: u32 = 8;

/// How far a capture has come.
#[derive(Default)]
pub(crate) struct Capture {
    /// The system calls that the frozen threads are in.
    pub(crate) calls: Option<Calls>,
    /// CRIU has written its dump, and waits. It has given each open file that has lost its name a
    /// link on the disk, and removes those when it goes on, so the disks are cut meanwhile.
    pub(crate) criu: Option<Session>,
    /// Whether CRIU has touched the threads.
    dumped: bool,
    /// No packet may pass between the dumps of a connection's two ends.
    packets: Option<PacketHold>,
}

impl State {
    pub(crate) fn freeze(&mut self) -> Result<()> {
        let cgroup = &self.record.cgroup.v2;
        let mut calls = ortet_freezer::freeze(cgroup)?;
        for wait in WAITS_MS {
            if !obstacles::should_freeze_again(&self.record, &calls) {
                break;
            }
            ortet_freezer::thaw(cgroup)?;
            std::thread::sleep(Duration::from_millis(wait));
            calls = ortet_freezer::freeze(cgroup)?;
        }
        self.capture.calls = Some(calls);
        Ok(())
    }

    pub(crate) fn freeze_anyway(&mut self) -> Result<()> {
        self.undo_capture()?;
        ortet_freezer::freeze_anyway(&self.record.cgroup.v2)?;
        Ok(())
    }

    /// CRIU reads a process's signals, and later its timers. It would lose an alarm that goes off in
    /// between. That alarm is still pending afterwards, so the next dump has it.
    pub(crate) fn dump(&mut self) -> Result<Dump> {
        for _ in 0..MAX_DUMPS {
            let (calls, before) =
                (self.capture.calls.clone(), self.record.cgroup.pending_signals());
            let dump = self.dump_once()?;
            if self.record.cgroup.pending_signals() == before {
                return Ok(dump);
            }
            self.undo_capture()?;
            self.capture.calls = calls;
        }
        Err(refusal(None, "its timers keep going off while it is copied"))
    }

    fn dump_once(&mut self) -> Result<Dump> {
        const DUMP: &str = "dump the sandbox's processes";
        let (host, record) = (&self.host, &self.record);
        let calls =
            self.capture.calls.clone().ok_or_else(|| Error::host(DUMP, "it is not frozen"))?;
        let most_mib = 2 * record.limits.memory_mib + SPARE_DUMP_MIB;
        let (criu, folder) = (host.criu()?, Tmpfs::new(most_mib << 20).doing(DUMP)?);
        obstacles::check(record, host.launcher.pid())?;
        let shared = volumes::mount_points(record)?;
        volumes::check_locks(record, &shared)?;
        let hold = ortet_net::hold_packets(network::namespace_of(record.pid)?.as_fd());
        self.capture.packets = Some(hold.map_err(|error| Error::host(DUMP, error))?);
        self.capture.dumped = true;
        record.cgroup.widen(record.limits).doing(DUMP)?;
        let container = (record.pid, record.cgroup.v2.as_path());
        let points = [mount_points(record)?, shared.clone()].concat();
        let session = criu.dump(&host.launcher, container, &points, &folder.path());
        let mut session = session.doing(DUMP)?;
        loop {
            match session.advance().map_err(Error::unclear(DUMP))? {
                Progress::At(stage, _) if stage == "post-dump" => break,
                Progress::At(..) => {}
                Progress::Done => return Err(Error::host(DUMP, "CRIU left a stage out")),
                Progress::Failed(_) if folder.is_full() => {
                    let why =
                        format!("its processes and unlinked files would take over {most_mib} MiB");
                    return Err(refusal(None, &why));
                }
                Progress::Failed(failure) if failure.began => {
                    return Err(refusal(failure.pid, &failure.reason));
                }
                Progress::Failed(failure) => return Err(Error::host(DUMP, failure.reason)),
            }
        }
        self.capture.criu = Some(session);
        volumes::allow_changes(&folder.path(), &shared).doing(DUMP)?;
        let loop_numbers = record.disks.iter().map(|disk| disk.loop_number).collect();
        Dump::new(folder, &record.agent, calls, loop_numbers).doing(DUMP)
    }

    pub(crate) fn hold_disks(&mut self) -> Result<()> {
        let hold = if self.capture.dumped { Mounted::flush } else { Mounted::hold };
        self.resources.disks.iter().try_for_each(hold).doing("flush a disk")
    }

    pub(crate) fn thaw(&mut self) -> Result<()> {
        let undone = self.undo_capture();
        ortet_freezer::thaw(&self.record.cgroup.v2)?;
        undone
    }

    /// Undoes all but the freeze.
    fn undo_capture(&mut self) -> Result<()> {
        let Capture { calls, criu, dumped, packets } = std::mem::take(&mut self.capture);
        let disks = self.resources.disks.iter().map(Mounted::release);
        disks.fold(Ok(()), std::io::Result::and).doing("thaw a disk")?;
        drop(packets);
        if let Some(mut session) = criu {
            // The dump is complete by now, so it does not matter how CRIU exits.
            while let Progress::At(..) = session.advance().doing("let go of the sandbox")? {}
        }
        let Some(calls) = calls.filter(|_| dumped) else { return Ok(()) };
        let Record { cgroup, limits, .. } = &self.record;
        calls.put_back(&cgroup.v2)?;
        cgroup.narrow(*limits).doing("limit the sandbox")
    }
}

/// Where the container has each of the host's mounts now, but its volumes. A drive moves with the
/// folders above it.
fn mount_points(record: &Record) -> Result<Vec<String>> {
    let table =
        fs::read(format!("/proc/{}/mounts", record.pid)).doing("list the sandbox's mounts")?;
    let table = String::from_utf8_lossy(&table);
    let points = record.mounts().into_iter().filter(|it| it.kind != Kind::Volume).map(|mount| {
        let source = format!("{} ", mount.source.display());
        let found = table.lines().find_map(|line| line.strip_prefix(&source)?.split(' ').next());
        found.map_or(mount.path, volumes::unescape)
    });
    Ok(points.collect())
}
