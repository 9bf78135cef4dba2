//! What VMs cost the host while they wait, after they have done real work.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use ortet_api::client::Exec;
use tokio::time::sleep;

use crate::Bench;
use crate::captures::fill;
use crate::density::meminfo;
use crate::node::{FIRST_COMMAND, TEMPLATE};
use crate::process::WORK;
use crate::report::Bound::{AtLeast, AtMost};

/// Few work at once, so that the host is never short of memory.
const AT_ONCE: usize = 4;
/// How many are timed as they go back to work.
const WOKEN: usize = 10;
/// The unit of CPU time in `/proc`, on x86-64.
const TICKS_PER_SECOND: f64 = 100.0;

struct Process {
    pid: u32,
    parent: u32,
    is_vmm: bool,
    ticks: f64,
}

impl Process {
    fn read(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.rsplit_once(')')?;
        // By its number in the manual.
        let field = |number: usize| rest.split_whitespace().nth(number - 3);
        let ticks = field(14)?.parse::<f64>().ok()? + field(15)?.parse::<f64>().ok()?;
        let is_vmm = name.contains("(qemu") || name.contains("(firecracker");
        Some(Self { pid, parent: field(4)?.parse().ok()?, is_vmm, ticks })
    }

    fn has_argument_in(&self, folder: &Path) -> bool {
        let line = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        line.split(|byte| *byte == 0).any(|it| Path::new(OsStr::from_bytes(it)).starts_with(folder))
    }
}

/// A node's server and storage daemon, and all that they have started.
fn processes_of(data_dir: &Path) -> Result<Vec<Process>> {
    let pids =
        fs::read_dir("/proc")?.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
    let (mut ours, mut others): (Vec<_>, Vec<_>) =
        pids.filter_map(Process::read).partition(|it| it.has_argument_in(data_dir));
    let mut next = 0;
    while let Some(parent) = ours.get(next).map(|it| it.pid) {
        ours.extend(others.extract_if(.., |it| it.parent == parent));
        next += 1;
    }
    Ok(ours)
}

impl Bench {
    pub(crate) async fn overcommit(&mut self) -> Result<()> {
        let (count, files_mib, seconds) =
            self.scaled((50_u32, 200, [10, 60, 30]), (1, 2, [0, 0, 1]));
        let [rest, settling, watched] = seconds.map(Duration::from_secs);
        // A quick run may be of an image that has neither Python nor git.
        let work = self.scaled(&WORK[..], &FIRST_COMMAND[..]);
        let Self { node, report, site, .. } = self;
        let memory = || anyhow::Ok((meminfo("MemAvailable:")?, meminfo("MemFree:")?));

        sleep(rest).await;
        let before = memory()?;
        let own_files =
            format!("{} && cat /file >/dev/null", fill("/file", files_mib, "oflag=direct"));
        let guests = stream::iter(0..count).map(async |_| {
            let guest = node.create(TEMPLATE, None).await?;
            node.run(&guest, None, &Exec::new(work[0], &work[1..])).await?;
            node.sh(&guest, &own_files).await.map(|()| guest)
        });
        let guests: Vec<_> = guests.buffer_unordered(AT_ONCE).try_collect().await?;
        sleep(settling).await;

        let (began, earlier) = (Instant::now(), processes_of(&node.data_dir)?);
        sleep(watched).await;
        let (seconds, later) = (began.elapsed().as_secs_f64(), processes_of(&node.data_dir)?);
        let after = memory()?;
        let running = later.iter().filter(|it| it.is_vmm).count();
        ensure!(running == guests.len(), "{running} VMMs run for {count} sandboxes");

        let each = |all: f64| all / f64::from(count);
        let percent = |of_vmms: bool| {
            let ticks = |all: &[Process]| -> f64 {
                all.iter().filter(|it| it.is_vmm == of_vmms).map(|it| it.ticks).sum()
            };
            each(ticks(&later) - ticks(&earlier)) / TICKS_PER_SECOND / seconds * 100.0
        };
        let used_mib = each(before.0 - after.0);
        report.add("fall in MemAvailable for each waiting VM", "MiB", used_mib);
        report.add("fall in MemFree for each waiting VM", "MiB", each(before.1 - after.1));
        report.add("CPU of an idle VM: its VMM", "%", percent(true));
        report.add("CPU of an idle VM: its share of the node", "%", percent(false));
        let overcommit = f64::from(site.guest_size.1) / used_mib;
        report.hold("promised memory over host memory used", overcommit, AtLeast(12.0));
        report.hold("% of a core for an idle VM", percent(true) + percent(false), AtMost(0.5));

        for guest in guests.iter().take(WOKEN) {
            report.time("first command after waiting", node.first_command(guest)).await?;
            report.time("second command after waiting", node.first_command(guest)).await?;
        }
        node.clear().await
    }
}
