//! The machine that a Firecracker guest boots on.
//!
//! Firecracker's snapshots describe their own machine, processor included. So a change here
//! reaches only new boots, and strands no snapshot.

use serde_json::{Value, json};

use crate::jail::disk_name;
use crate::machine::{KERNEL_ARGS, SMALLEST_REPORTED_ORDER, reporting_argument};
use crate::memory::PAGE;
use crate::{Disk, VmSpec};

/// Linux lets a process have 65,530 mappings by default. The rest are for Firecracker itself and
/// for the runs of a [`RamMap`](crate::RamMap). The host's own setting does not count,
/// since a snapshot may be restored on another host.
const MAX_RAM_MAPPINGS: u64 = 60_000;
/// The guest's kernel has no free block of more than 2^10 pages.
const LARGEST_ORDER: u32 = 10;

/// Both buckets are always given, since one of size zero lifts a limit that a snapshot brought.
pub(super) fn rate_limiter(disk: &Disk) -> Value {
    let bucket = |rate: Option<u64>| json!({"size": rate.unwrap_or(0), "refill_time": 1000});
    let limit = disk.limit.unwrap_or_default();
    json!({"bandwidth": bucket(limit.bytes_per_second), "ops": bucket(limit.ops_per_second)})
}

pub(crate) fn boot_config(spec: &VmSpec, extra_kernel_args: &str) -> Value {
    let drives = spec.disks.iter().enumerate().map(|(slot, disk)| {
        json!({
            "drive_id": disk_name(slot),
            "path_on_host": format!("/{}", disk_name(slot)),
            "is_root_device": false,
            "is_read_only": disk.read_only,
            // A pause flushes the disks whatever this says, and only a snapshot outlives the host.
            "cache_type": "Unsafe",
            "io_engine": "Sync",
            "rate_limiter": rate_limiter(disk),
        })
    });
    let nics = spec.nics.iter().enumerate().map(|(index, nic)| {
        let id = format!("net{index}");
        json!({"iface_id": id, "host_dev_name": nic.tap, "guest_mac": nic.mac_text()})
    });
    let order = reported_order(spec.memory_bytes());
    let reporting = reporting_argument(order.unwrap_or(LARGEST_ORDER));
    json!({
        "boot-source": {
            "kernel_image_path": "/kernel",
            "initrd_path": "/initramfs",
            "boot_args": format!("reboot=k {KERNEL_ARGS} {reporting} {extra_kernel_args}"),
        },
        "machine-config": {
            "vcpu_count": spec.vcpus,
            "mem_size_mib": spec.memory_mib,
            "track_dirty_pages": true,
        },
        "cpu-config": without_virtualization(),
        "drives": Vec::from_iter(drives),
        "network-interfaces": Vec::from_iter(nics),
        "balloon": {
            "amount_mib": 0,
            "deflate_on_oom": false,
            "free_page_reporting": order.is_some(),
        },
        "entropy": {},
    })
}

/// A CPU template that hides Intel's `vmx` and AMD's `svm`, which Firecracker otherwise passes on.
/// With them a guest would reach the host's code for nested VMs, and lose its own VMs in a capture.
fn without_virtualization() -> Value {
    let clear_in_ecx = |leaf: &str, bit: usize| {
        let bitmap = format!("0b{}0{}", "x".repeat(31 - bit), "x".repeat(bit));
        let modifiers = [json!({"register": "ecx", "bitmap": bitmap})];
        json!({"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": modifiers})
    };
    json!({"cpuid_modifiers": [clear_in_ecx("0x1", 5), clear_in_ecx("0x80000001", 2)]})
}

/// The guest reports free blocks of 2^order pages and more. `None` if it must report none.
///
/// After a restore, Firecracker maps anonymous memory over each reported block, which splits its
/// mapping of the RAM image. At the kernel's limit on mappings it could no longer allocate. Blocks
/// are aligned to their size, so their size bounds the number of pieces.
fn reported_order(memory_bytes: u64) -> Option<u32> {
    (SMALLEST_REPORTED_ORDER..=LARGEST_ORDER)
        .find(|order| memory_bytes / (PAGE << order) <= MAX_RAM_MAPPINGS)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size of the smallest block that a guest is told to report, if it reports any.
    fn smallest_block(memory_mib: u32) -> Option<u64> {
        let netns = std::fs::File::open("/dev/null").unwrap().into();
        let (id, ram, ram_map, disks, nics) = Default::default();
        let spec =
            VmSpec { id, vcpus: 1, memory_mib, ram, ram_map, disks, spare_disks: 0, nics, netns };
        let config = boot_config(&spec, "");
        let mut args = config["boot-source"]["boot_args"].as_str().unwrap().split(' ');
        let order = args.find_map(|arg| arg.strip_prefix("page_reporting.page_reporting_order="));
        let order: u32 = order.unwrap().parse().unwrap();
        assert!(order <= 10, "the guest's kernel would ignore an order of {order}");
        (config["balloon"]["free_page_reporting"] == true).then_some(4096 << order)
    }

    #[test]
    fn no_guest_can_free_more_separate_blocks_than_a_process_may_have_mappings() {
        for gib in 1..=512 {
            let blocks = smallest_block(gib << 10).map_or(0, |size| (u64::from(gib) << 30) / size);
            // A run can split a mapping in three.
            let runs = crate::RamMap::max_runs(u64::from(gib) << 30) as u64;
            assert!(blocks + 2 * runs < 65_530 - 1000, "{gib} GiB has {blocks} blocks");
        }
        assert_eq!(smallest_block(4 << 10), Some(128 << 10));
        assert_eq!(smallest_block(128 << 10), Some(4 << 20));
    }
}
