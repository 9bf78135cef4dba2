//! Restores a container from a dump. All of this blocks.
//!
//! ```text
//! namespaces made ─► memory and files back ─► network free ─► threads ready ─► done
//!  connect it,                                 let packets     freeze it
//!  hold its packets                            pass
//! ```

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ortet_agent_proto::container::{Plan, Site, Task};

use crate::containers::Host;
use crate::criu::{Progress, Session};
use crate::error::{Context, Error, Result};
use crate::{Container, Record, Source, Spec, network};

const RESTORE: &str = "restore the sandbox's processes";

pub(crate) fn restore(
    host: Arc<Host>,
    spec: Spec,
    source: Source,
    later: Duration,
) -> Result<Container> {
    const READ: &str = "read the sandbox's dump";
    let criu = host.criu()?;
    let dump = host.scratch.open(source, &host.agents).doing(READ)?;
    let (index, agent) = (dump.index(), dump.agent().doing(READ)?);
    let (resources, mut record) = host.prepare(&spec, agent, &index.loop_numbers)?;
    record.cgroup.widen(record.limits).doing(RESTORE)?;
    let images = dump.prepare_images(record.first_id(), later).doing(READ)?;
    let mut dumped = record.clone();
    dumped.disks.truncate(index.loop_numbers.len());
    let site = dumped.site(host.choose_cpus(spec.vcpus));
    let mut session = criu.restore(&host.launcher, site, images.path()).doing(RESTORE)?;
    record.pid = follow(&mut session, &spec, &record)?;
    index.calls.put_back(&record.cgroup.v2)?;
    index.calls.lock_again(&record.cgroup.v2)?;
    attach_new_disks(&host, &record, dumped.disks.len())?;
    record.cgroup.narrow(record.limits).doing("limit the sandbox")?;
    Container::new(host.clone(), resources, record)
}

/// Mounts the disks that come after the `dumped` ones, which CRIU has put back.
fn attach_new_disks(host: &Host, record: &Record, dumped: usize) -> Result<()> {
    const ATTACH: &str = "mount a disk in the sandbox";
    if dumped == record.disks.len() {
        return Ok(());
    }
    let mounts = record.mounts()[dumped..record.disks.len()].to_vec();
    let plan =
        Plan { site: Site { mounts, ..Site::default() }, task: Task::Attach { pid: record.pid } };
    let launched =
        File::open("/dev/null").and_then(|null| host.launcher.launch(&plan, null.into()));
    // The cause may be what the sandbox has at that path.
    launched.doing(ATTACH)?.finish().map_err(Error::unclear(ATTACH))
}

/// Does our part at each of CRIU's stages, and gives the pid of the restored PID 1.
fn follow(session: &mut Session, spec: &Spec, record: &Record) -> Result<u32> {
    let (criu, cgroup) = (session.process.pid, &record.cgroup);
    std::thread::scope(|scope| {
        let (mut init, mut packets, mut eviction) = (0, None, None);
        loop {
            let (stage, pid) = match session.advance().map_err(Error::unclear(RESTORE))? {
                Progress::At(stage, pid) => (stage, pid),
                Progress::Done if eviction.is_none() => return Ok(init),
                Progress::Done => return Err(Error::host(RESTORE, "CRIU left a stage out")),
                Progress::Failed(failure) if failure.began => {
                    let why =
                        format!("the sandbox's processes cannot be restored: {}", failure.reason);
                    return Err(Error::Refused(why));
                }
                Progress::Failed(failure) => return Err(Error::host(RESTORE, failure.reason)),
            };
            match stage.as_str() {
                "setup-namespaces" => {
                    init = pid;
                    // CRIU must not be frozen with the container. Moving it is slow, so begin now.
                    eviction = Some(scope.spawn(move || cgroup.evict(criu)));
                    let namespace = network::namespace_of(init)?;
                    network::connect(&spec.net, &namespace, record.first_id())?;
                    let hold = ortet_net::hold_packets(namespace.as_fd());
                    packets = Some(hold.map_err(|error| Error::host(RESTORE, error))?);
                }
                "post-restore" => drop(packets.take()),
                "pre-resume" => {
                    let evicted = eviction.take().and_then(|thread| thread.join().ok());
                    evicted
                        .unwrap_or(Ok(()))
                        .and_then(|()| cgroup.begin_freeze())
                        .doing(RESTORE)?;
                }
                _ => {}
            }
        }
    })
}
