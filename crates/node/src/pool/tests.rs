use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::Error;
use crate::machine::{Afterwards, Capture};
use crate::testing::{Site, blank_image, until};

/// A snapshot that has 1 in its memory and 2 on its disk.
async fn snapshot(site: &Site, machines: &Arc<Machines>) -> Arc<Snapshot> {
    let launch = Launch::builder("template");
    let mut machine = Machine::start(machines, &blank_image(), &launch).await.unwrap();
    site.guests.of(&launch.id).unwrap().write((1, 2));
    let captured = machine.capture(Capture::of_builder(false, Afterwards::Hold)).await.unwrap();
    machine.stop().await;
    Arc::new(captured.snapshot)
}

fn launch() -> Launch {
    Launch { operation: Operation::Create, ..Launch::builder("template") }
}

fn site() -> Site {
    let mut site = Site::new();
    (site.config.sandbox.pool_size, site.config.sandbox.admission_wait_seconds) = (1, 0);
    site
}

#[test]
fn a_template_in_demand_has_a_machine_waiting_until_the_template_goes() {
    let site = site();
    site.with_machines(async |foundation| {
        let (from, offered) =
            (snapshot(&site, &foundation.machines).await, Arc::new(AtomicBool::new(true)));
        let asked = offered.clone();
        let pool = site.pool(foundation, Box::new(move |_, _| asked.load(SeqCst)));
        foundation.lifetime.tasks.spawn(pool.clone().keep_filled());
        for _ in 0..DEMAND {
            assert!(pool.lowest_stock().is_none());
            assert!(pool.take(&mut launch(), &from).is_none());
        }
        until("the pool is filled", || pool.len() == 1).await;
        assert!(pool.take(&mut Launch { operation: Operation::Fork, ..launch() }, &from).is_none());

        let mut launch = launch();
        let pooled = pool.take(&mut launch, &from);
        let guest = site.guests.of(&launch.id).unwrap();
        assert!(!guest.runs());
        let machine = pool.start(pooled, &from, &launch).await.unwrap();
        assert!(guest.runs());
        assert_eq!(guest.read(), (1, 2));
        machine.stop().await;

        until("the pool is filled again", || pool.len() == 1).await;
        offered.store(false, SeqCst);
        until("the pool is empty", || pool.len() == 0).await;
    });
}

#[test]
fn on_a_full_host_a_waiting_machine_is_refused_and_stays_in_the_pool() {
    let mut site = site();
    site.config.sandbox.memory_budget_mb = Some(1000);
    site.with_machines(async |foundation| {
        let from = snapshot(&site, &foundation.machines).await;
        let pool = site.pool(foundation, Box::new(|_, _| true));
        (0..DEMAND).for_each(|_| drop(pool.take(&mut launch(), &from)));
        let (key, from) = pool.lowest_stock().unwrap();
        pool.clone().refill(key, from.clone()).await;

        // Starts that are under way use up the budget.
        let mut starts = Vec::new();
        while let Ok(start) = foundation.capacity.admit(false).await {
            starts.push(start);
        }
        let mut launch = launch();
        let pooled = pool.take(&mut launch, &from);
        assert!(matches!(pool.start(pooled, &from, &launch).await, Err(Error::NoRoom(_))));
        assert!(!site.guests.of(&launch.id).unwrap().runs());
        assert_eq!(pool.len(), 1);
    });
}
