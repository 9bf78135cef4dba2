use super::*;
use crate::testing::{Site, blank_image};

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
