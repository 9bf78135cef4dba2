use super::*;
use crate::node::Base;
use crate::testing::{HOUR, Site, TEAM, blank_image, new_sandboxes};

fn sandboxes(Base { id, records, machines, .. }: &Base) -> Arc<Sandboxes> {
    let (table, cluster) = (Arc::new(SandboxTable::default()), Membership::default());
    let services = Services {
        node_id: id.clone(),
        table: table.clone(),
        journal: Journal { records: records.clone(), meters: machines.meters.clone() },
        capacity: machines.capacity.clone(),
        machines: machines.clone(),
        cluster: cluster.clone(),
        summaries: Summaries {
            table,
            records: records.clone(),
            machines: machines.clone(),
            cluster,
        },
        ownership: None,
        lifetime: machines.lifetime.clone(),
    };
    Sandboxes::new(services, &Pool::new(machines, Box::new(|_, _| false)))
}

#[test]
fn each_change_is_in_the_history_and_in_the_feed() {
    Site::new().with_machines(async |base| {
        let sandboxes = sandboxes(base);
        let feed = sandboxes.services.table.changes.follow();
        let id = sandboxes.launch(new_sandboxes(blank_image())).await.unwrap().id.clone();
        sandboxes.pause(TEAM, &id, Pause::default()).await.unwrap();
        while !feed.next().await.contains(&id) {}
        sandboxes.wake(TEAM, &id, Wake { timeout: HOUR, ..Wake::default() }).await.unwrap();
        sandboxes.kill(TEAM, &id).await.unwrap();

        let events = sandboxes.events(TEAM, &id).await.unwrap();
        let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
        use EventKind::{Created, Killed, Paused, Resumed};
        assert_eq!(kinds, [Created, Paused, Resumed, Killed]);
        assert_eq!(base.machines.capacity.leased().sandboxes, 0);
    });
}

#[test]
fn another_team_finds_nothing() {
    let site = Site::new();
    site.with_machines(async |base| {
        let sandboxes = sandboxes(base);
        let id = sandboxes.launch(new_sandboxes(blank_image())).await.unwrap().id.clone();
        assert!(matches!(sandboxes.get("other", &id), Err(Error::NotFound(_))));
        assert!(matches!(sandboxes.kill("other", &id).await, Err(Error::NotFound(_))));
        assert!(matches!(sandboxes.events("other", &id).await, Err(Error::NotFound(_))));
        assert!(site.guests.of(&id).unwrap().runs());
    });
}
