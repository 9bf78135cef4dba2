use super::*;
use crate::model::DEFAULT_TAG;
use crate::testing::{Parts, SIZE, TEAM, blank_image};

fn open(parts: &Parts) -> Arc<Catalog> {
    Catalog::open(&parts.records, &parts.layers, false).unwrap()
}

/// Adds a ready build, and gives its template's id.
async fn add(catalog: &Catalog, team: &str, name: &str, public: bool) -> String {
    let add = |template: &mut Template| {
        template.head.public = public;
        let build = template.add_build(vec![DEFAULT_TAG.into()], SIZE)?.info.id;
        template.finish(build, blank_image()).map(|()| template.head.id.clone())
    };
    catalog.change(Target::Named(team, Some(name)), add).await.unwrap()
}

fn id_of(catalog: &Catalog, team: &str, reference: &str) -> Option<String> {
    catalog.lookup(team, reference).ok().map(|(template, _)| template.head.id.clone())
}

#[tokio::test]
async fn a_change_is_in_the_feed_and_in_the_records() {
    let parts = Parts::new();
    let catalog = open(&parts);
    let feed = catalog.changes.follow();
    let id = add(&catalog, TEAM, "tools", false).await;
    assert!(feed.next().await.contains(&id));
    assert_eq!(id_of(&open(&parts), TEAM, "tools"), Some(id.clone()));

    let delete = |template: &mut Template| {
        template.builds.clear();
        Ok(())
    };
    catalog.change(Target::Id(&id), delete).await.unwrap();
    assert!(feed.next().await.contains(&id));
    assert_eq!(id_of(&open(&parts), TEAM, "tools"), None);
}

#[tokio::test]
async fn a_change_that_fails_changes_nothing() {
    let parts = Parts::new();
    let catalog = open(&parts);
    let id = add(&catalog, TEAM, "tools", false).await;
    let fail = |template: &mut Template| {
        template.builds.clear();
        Err::<(), _>(Error::Invalid("no".into()))
    };
    assert!(catalog.change(Target::Id(&id), fail).await.is_err());
    assert!(catalog.still_offers(&id, &blank_image()));
    assert!(open(&parts).still_offers(&id, &blank_image()));
}

#[tokio::test]
async fn a_bare_name_means_the_teams_own_or_else_the_operators() {
    let parts = Parts::new();
    let catalog = open(&parts);
    let rivals = add(&catalog, "rival", BASE, true).await;
    assert_eq!(id_of(&catalog, TEAM, BASE), None);
    assert_eq!(id_of(&catalog, TEAM, "rival/base"), Some(rivals));
    let operators = add(&catalog, ADMIN_TEAM, BASE, true).await;
    assert_eq!(id_of(&catalog, TEAM, BASE), Some(operators));
    let own = add(&catalog, TEAM, BASE, false).await;
    assert_eq!(id_of(&catalog, TEAM, BASE), Some(own.clone()));
    assert_eq!(id_of(&catalog, "rival", &own), None);
}
