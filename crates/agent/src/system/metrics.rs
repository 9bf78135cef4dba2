//! The guest's use of CPU, memory and disk.

use std::cell::Cell;
use std::fs;

use ortet_agent_proto::control::{Incidents, Metrics};

use super::Isolation;
use super::disk::Disk;
use crate::error::{Context, Result, on_file};

pub struct Memory {
    pub total: u64,
    pub available: u64,
    cached: u64,
    /// The part of the cache that the kernel can drop.
    pub file_cache: u64,
}

impl Memory {
    pub fn read() -> Result<Self> {
        let text = fs::read_to_string("/proc/meminfo").doing(on_file("read", "/proc/meminfo"))?;
        let bytes = |name| {
            let value = text.lines().find_map(|line| {
                line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok()
            });
            value.unwrap_or_default().saturating_mul(1024)
        };
        Ok(Self {
            total: bytes("MemTotal:"),
            available: bytes("MemAvailable:"),
            cached: bytes("Cached:"),
            file_cache: bytes("Active(file):") + bytes("Inactive(file):"),
        })
    }
}

/// How long the CPUs have been busy, and how long they could have been, in any one unit.
pub struct CpuTime {
    pub cpus: u32,
    pub busy: u64,
    pub total: u64,
}

impl CpuTime {
    fn of_machine() -> Result<Self> {
        let stat = fs::read_to_string("/proc/stat").doing(on_file("read", "/proc/stat"))?;
        let mut cpus = stat.lines().take_while(|line| line.starts_with("cpu"));
        // user, nice, system, idle, iowait, irq, softirq, steal
        let ticks: Vec<u64> = cpus
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .flat_map(str::parse)
            .take(8)
            .collect();
        let total: u64 = ticks.iter().sum();
        let busy = total - ticks.iter().skip(3).take(2).sum::<u64>();
        Ok(Self { cpus: cpus.map(|_| 1).sum(), busy, total })
    }
}

/// Remembers the busy and the total CPU time of the previous reading.
#[derive(Default)]
pub struct Meter(Cell<(u64, u64)>);

impl Meter {
    pub fn read(
        &self,
        isolation: &Isolation,
        disk: &Disk,
        incidents: Incidents,
        has_programs: bool,
    ) -> Result<Metrics> {
        let CpuTime { cpus, busy, total } = match isolation {
            Isolation::Machine(_) => CpuTime::of_machine()?,
            Isolation::Container(container) => {
                container.usage.show_memory()?;
                container.usage.cpu_time()?
            }
        };
        let (busy_before, total_before) = self.0.replace((busy, total));
        let share = busy.saturating_sub(busy_before) as f64
            / total.saturating_sub(total_before).max(1) as f64;
        let (memory, usage) = (Memory::read()?, disk.usage()?);
        Ok(Metrics {
            cpu_count: cpus,
            cpu_used_pct: (share.min(1.0) * 10_000.0).round() / 100.0,
            mem_total: memory.total,
            mem_used: memory.total.saturating_sub(memory.available),
            mem_cache: memory.cached,
            disk_used: usage.f_blocks.saturating_sub(usage.f_bfree) * usage.f_bsize,
            disk_total: usage.f_blocks * usage.f_bsize,
            incidents,
            has_programs,
        })
    }
}
