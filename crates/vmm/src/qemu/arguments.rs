//! QEMU's command line. A restore must describe the same devices as the boot did, so a change
//! here strands existing snapshots, unless it is made in a new revision of the [`Processor`].

use std::os::unix::fs::FileTypeExt;

use ortet_boot::qemu::FIRMWARE;

use super::processor::Processor;
use crate::jail::disk_name;
use crate::{Disk, VmSpec};

#[derive(Default)]
pub(crate) struct Arguments(pub(crate) Vec<String>);

impl Arguments {
    pub(crate) fn add(&mut self, option: &str, value: impl Into<String>) {
        self.0.extend([option.into(), value.into()]);
    }

    /// Everything but how the machine starts.
    pub(crate) fn machine(spec: &VmSpec, processor: Processor, control_fd: i32) -> Self {
        let mut args =
            Self(["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into());
        args.add("-display", "none");
        args.add("-serial", "stdio");
        args.add("-L", "/vmm");
        args.add("-bios", FIRMWARE[0]);
        args.add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny");
        args.add("-chardev", format!("socket,id=control,fd={control_fd},server=on,wait=off"));
        args.add("-mon", "control,mode=control");

        let features = "acpi=on,pit=off,pic=off,rtc=on,x-option-roms=on,suppress-vmdesc=on";
        args.add("-machine", format!("microvm,{features},memory-backend=ram"));
        args.add("-accel", processor.accelerator());
        args.add("-cpu", processor.model());
        args.add("-smp", spec.vcpus.to_string());
        let size = format!("{}M", spec.memory_mib);
        let ram = "memory-backend-file,id=ram,mem-path=/ram,share=off,merge=off";
        args.add("-object", format!("{ram},size={size}"));
        args.add("-m", size);

        // A capture's device state has neither of the first two sections.
        args.add("-global", "migration.send-configuration=off");
        args.add("-global", "migration.store-global-state=off");
        args.add("-global", "migration.announce-rounds=0");
        // A modern device saves 1,024 queues whatever it uses, which takes half a millisecond.
        args.add("-global", "virtio-mmio.force-legacy=true");
        for (slot, disk) in spec.disks.iter().enumerate() {
            args.disk(&disk_name(slot), disk);
        }
        for (index, nic) in spec.nics.iter().enumerate() {
            let (tap, mac) = (&nic.tap, nic.mac_text());
            args.add("-netdev", format!("tap,id=net{index},ifname={tap},script=no,downscript=no"));
            let card = format!("netdev=net{index},mac={mac},guest_announce=off");
            args.add("-device", format!("virtio-net-device,{card}"));
        }
        args.add("-device", "virtio-balloon-device,free-page-reporting=on");
        args.add("-device", "virtio-rng-device");
        args
    }

    fn disk(&mut self, name: &str, disk: &Disk) {
        // A write has reached its image when it completes: FUSE writes through, and a device is
        // opened past the page cache. So a flush has nothing to add.
        let direct = disk.path.metadata().is_ok_and(|file| file.file_type().is_block_device());
        let switch = |on| if on { "on" } else { "off" };
        let mut drive = format!(
            "if=none,id={name},file=/{name},format=raw,file.locking=off,read-only={},\
             cache.direct={},cache.no-flush=on,discard=unmap,werror=report,rerror=report",
            switch(disk.read_only),
            switch(direct),
        );
        let limit = disk.limit.unwrap_or_default();
        for (unit, rate) in [("bps", limit.bytes_per_second), ("iops", limit.ops_per_second)] {
            drive.extend(rate.map(|rate| format!(",throttling.{unit}-total={rate}")));
        }
        self.add("-drive", drive);
        self.add("-device", format!("virtio-blk-device,drive={name},num-queues=1"));
    }
}
