use std::future::poll_fn;
use std::os::unix::fs::FileExt;
use std::task::Poll;

use super::*;
use crate::model::snapshot::Mount;
use crate::testing::{Site, blank_image, until};

#[test]
fn a_capture_starts_again_with_its_memory_and_disk_and_a_stop_releases_the_images() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let (machines, first, second) =
            (&foundation.machines, Launch::builder("t"), Launch::builder("t"));
        let mut machine = Machine::start(machines, &blank_image(), &first).await.unwrap();
        site.guests.of(&first.id).unwrap().write((1, 2));
        let captured = machine.capture(Capture::of_builder(false, Afterwards::Run)).await.unwrap();
        site.guests.of(&first.id).unwrap().write((3, 4));

        let copy = Machine::start(machines, &captured.snapshot, &second).await.unwrap();
        assert_eq!(site.guests.of(&second.id).unwrap().read(), (1, 2));
        assert_eq!(machines.blockd.holders().await.unwrap().len(), 2);
        machine.stop().await;
        copy.stop().await;
        assert!(site.guests.of(&first.id).is_none());
        assert!(machines.blockd.holders().await.unwrap().is_empty());
    });
}

#[test]
fn a_capture_that_is_dropped_just_after_its_seal_leaks_no_layer_of_any_disk() {
    Site::new().with_machines(async |foundation| {
        let (machines, mut image) = (&foundation.machines, blank_image());
        // No layer is deleted before the first sweep.
        machines.services.layers.sweep().unwrap();
        image.layout.mounts.push(Mount { path: "/drive".into(), read_only: false, dataset: None });
        image.disks.push(image.disks[0].clone());
        let mut machine = Machine::start(machines, &image, &Launch::builder("t")).await.unwrap();
        let entry = machine.link.entry.clone();
        for (slot, disk) in disk_slots().zip(&image.disks) {
            // Opening a disk again gives the path that it already has.
            let path = machines.blockd.open_disk(&entry.holder, slot, &disk.record(), false).await;
            let file = std::fs::File::options().write(true).open(path.unwrap()).unwrap();
            file.write_all_at(&[1], 0).and_then(|()| file.sync_all()).unwrap();
        }
        let layer_files = || std::fs::read_dir(machines.services.layers.dir()).unwrap().count();
        let before = layer_files();

        // The capture runs on a runtime whose only blocking thread is busy, so it cannot get past
        // the first disk's compaction.
        let mut busy = tokio::runtime::Builder::new_multi_thread();
        let busy = busy.worker_threads(1).max_blocking_threads(1).enable_all().build().unwrap();
        let (release, released) = std::sync::mpsc::channel::<()>();
        busy.spawn_blocking(move || released.recv());
        // The machine resets this count as soon as it has the daemon's reply.
        entry.unsealed_bytes.store(1, Relaxed);
        let mut capture = Box::pin(machine.last_disks());
        poll_fn(|context| {
            let _entered = busy.enter();
            assert!(capture.as_mut().poll(context).is_pending());
            if entry.unsealed_bytes.load(Relaxed) > 0 { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        drop((capture, release));
        busy.shutdown_background();
        machines.blockd.holders().await.unwrap();
        assert_eq!(layer_files(), before + 2);

        machine.stop().await;
        until("both layers are deleted", || layer_files() == before).await;
    });
}
