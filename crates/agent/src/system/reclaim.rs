//! Gives an idle VM's memory back to the host: it frees pages, and has the kernel report them.
//!
//! The settings that this changes only make it go further, and an operator's own kernel may lack them.

use std::fs;
use std::time::Duration;

use ortet_agent_proto::control::Reclaim;

use super::{Isolation, set};
use crate::error::{Result, blocking};

/// File cache that an idle guest keeps: enough for a shell and an interpreter.
const KEPT_CACHE_BYTES: u64 = 32 << 20;
/// What it keeps when nobody is using it: enough for the agent and a shell.
const LEAST_CACHE_BYTES: u64 = 12 << 20;

const REPORTED_ORDER: &str = "/sys/module/page_reporting/parameters/page_reporting_order";
/// Every 2 s, the kernel reports at least a sixteenth of its free blocks.
const REPORTING_TIME: Duration = Duration::from_secs(36);

const CPU_LIST_FRACTION: &str = "vm/percpu_pagelist_high_fraction";
/// Each takes up to an eighth off a CPU's list of free pages.
const CPU_LIST_STEPS: usize = 32;

pub async fn reclaim(isolation: Isolation, how: Reclaim) -> Result<()> {
    // A container's cache is the host's to drop.
    let Isolation::Machine(cgroups) = isolation else { return Ok(()) };
    if how.single_pages {
        report_single_pages();
    }
    let kept_bytes = if how.thorough { LEAST_CACHE_BYTES } else { KEPT_CACHE_BYTES };
    blocking(move || {
        cgroups.drop_file_cache(kept_bytes)?;
        let _ = empty_cpu_lists();
        Ok(())
    })
    .await
}

/// Only for a while, since a guest at work would soon fault those pages in again. Compaction would
/// also make them reportable, but it copies pages that are shared with other guests.
fn report_single_pages() {
    let Ok(usual) = fs::read_to_string(REPORTED_ORDER) else { return };
    if usual.trim() != "0" && fs::write(REPORTED_ORDER, "0").is_ok() {
        tokio::task::spawn_local(async move {
            tokio::time::sleep(REPORTING_TIME).await;
            let _ = fs::write(REPORTED_ORDER, usual);
        });
    }
}

/// Each CPU holds on to tens of MiB of freed pages, which are not reported, and lets go of them
/// only while it runs. This blocks.
fn empty_cpu_lists() -> Result<()> {
    let Ok(usual) = fs::read_to_string(format!("/proc/sys/{CPU_LIST_FRACTION}")) else {
        return Ok(());
    };
    set(CPU_LIST_FRACTION, &i32::MAX.to_string())?;
    let emptied = (0..CPU_LIST_STEPS).try_for_each(|_| set("vm/stat_refresh", "1"));
    set(CPU_LIST_FRACTION, &usual).and(emptied)
}
