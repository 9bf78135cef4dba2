use super::*;
use crate::node::Foundation;
use crate::testing::{HOUR, Site, TEAM, blank_image, new_sandboxes};

fn sandboxes(site: &Site, foundation: &Foundation) -> Arc<Sandboxes> {
    let Foundation { id, records, machines, layers, capacity, meters, lifetime, .. } = foundation;
    let (table, cluster) = (Arc::new(SandboxTable::default()), Membership::default());
    let services = Services {
        node_id: id.clone(),
        layers: layers.clone(),
        config: site.config.sandbox.clone(),
        meters: meters.clone(),
        table: table.clone(),
        journal: Journal { records: records.clone(), meters: meters.clone() },
        capacity: capacity.clone(),
        machines: machines.clone(),
        cluster: cluster.clone(),
        summaries: Summaries {
            table,
            capacity: capacity.clone(),
            records: records.clone(),
            machines: machines.clone(),
            cluster,
        },
        ownership: None,
        lifetime: lifetime.clone(),
    };
    Sandboxes::new(services, &site.pool(foundation, Box::new(|_, _| false)))
}

#[test]
fn each_change_is_in_the_history_and_in_the_feed() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let sandboxes = sandboxes(&site, foundation);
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
        assert_eq!(foundation.capacity.leased().sandboxes, 0);
    });
}

#[test]
fn another_team_finds_nothing() {
    let site = Site::new();
    site.with_machines(async |foundation| {
        let sandboxes = sandboxes(&site, foundation);
        let id = sandboxes.launch(new_sandboxes(blank_image())).await.unwrap().id.clone();
        assert!(matches!(sandboxes.get("other", &id), Err(Error::NotFound(_))));
        assert!(matches!(sandboxes.kill("other", &id).await, Err(Error::NotFound(_))));
        assert!(matches!(sandboxes.events("other", &id).await, Err(Error::NotFound(_))));
        assert!(site.guests.of(&id).unwrap().runs());
    });
}
