//! Mirrors that share a repository in a folder, each with only a catalog beside it.

use std::fs;
use std::path::Path;

use ortet_store::Repository;
use tempfile::TempDir;

use super::*;
use crate::capacity::KeepsLayers;
use crate::catalog::{Target, id_for_name};
use crate::model::{DEFAULT_TAG, Template};
use crate::testing::{Parts, SIZE, TEAM, blank_image, until};

struct Member {
    mirror: Arc<TemplateMirror>,
    catalog: Arc<Catalog>,
    repository: RepositoryClient,
    parts: Parts,
}

impl Member {
    async fn start(shared: &Path, parts: Parts) -> Self {
        let repository = parts.repository_in(shared, &crate::random::id());
        let catalog = Catalog::open(&parts.records, &parts.layers, true).unwrap();
        let Parts { records, layers, .. } = &parts;
        let mirror =
            TemplateMirror::new(&repository, &catalog, records, layers, &Membership::default())
                .unwrap();
        mirror.start(false).await;
        Self { mirror, catalog, repository, parts }
    }

    async fn publish(&self, team: &str, name: Option<&str>) -> String {
        let id = add_snapshot(&self.catalog, &self.parts, team, name).await;
        self.mirror.publish(&id).await.unwrap();
        id
    }

    async fn change(&self, id: &str, change: impl FnOnce(&mut Template)) {
        let change = |template: &mut Template| {
            change(template);
            Ok(())
        };
        self.catalog.change(Target::Id(id), change).await.unwrap();
    }

    async fn find(&self, team: &str, reference: &str) -> Option<String> {
        self.mirror.look_for(team, reference).await.unwrap();
        self.catalog.existing(team, reference).ok().map(|(it, _)| it.head.id.clone())
    }

    fn listed(&self) -> Vec<String> {
        self.catalog.listed(|_| true).iter().map(|it| it.head.id.clone()).collect()
    }
}

async fn add_snapshot(catalog: &Catalog, parts: &Parts, team: &str, name: Option<&str>) -> String {
    let image = Snapshot { disks: vec![parts.stack(b"files")], ..blank_image() };
    let add = |template: &mut Template| {
        let build = template.add_build(vec![DEFAULT_TAG.into()], SIZE)?;
        build.info.sandbox_id = Some("sandbox".into());
        let build = build.info.id;
        template.finish(build, image).map(|()| template.head.id.clone())
    };
    catalog.change(Target::Named(team, name), add).await.unwrap()
}

async fn two_nodes() -> (TempDir, Member, Member) {
    let shared = TempDir::new().unwrap();
    let first = Member::start(shared.path(), Parts::new()).await;
    let second = Member::start(shared.path(), Parts::new()).await;
    (shared, first, second)
}

#[tokio::test]
async fn a_node_holds_only_the_templates_that_it_is_asked_for() {
    let (shared, first, second) = two_nodes().await;
    let (named, unnamed) = (first.publish(TEAM, Some("a")).await, first.publish(TEAM, None).await);
    first.publish(TEAM, Some("unwanted")).await;
    second.mirror.settle().await.unwrap();
    for node in [second, Member::start(shared.path(), Parts::new()).await] {
        assert_eq!(node.listed(), [""; 0]);
        assert_eq!(node.find(TEAM, "a").await.as_ref(), Some(&named));
        assert_eq!(node.find(TEAM, &unnamed).await.as_ref(), Some(&unnamed));
        assert_eq!(node.find(TEAM, "missing").await, None);
        assert_eq!(node.listed().len(), 2);
    }
}

#[tokio::test]
async fn a_refresh_brings_in_changes_to_the_templates_that_a_node_holds() {
    let (_shared, first, second) = two_nodes().await;
    for node in [&first, &second] {
        tokio::spawn(node.mirror.clone().work_in_background());
    }
    let id = first.publish(TEAM, Some("a")).await;
    second.find(TEAM, "a").await.unwrap();
    first.change(&id, |template| template.builds.clear()).await;
    first.mirror.publish(&id).await.unwrap();
    second.mirror.refresh().await.unwrap();
    until("the deletion arrives", || !second.catalog.holds(&id)).await;
}

#[tokio::test]
async fn a_teams_own_template_takes_a_name_from_the_operators_on_every_node() {
    let (shared, first, second) = two_nodes().await;
    let third = Member::start(shared.path(), Parts::new()).await;
    let public = first.publish(ADMIN_TEAM, Some("a")).await;
    first.change(&public, |template| template.head.public = true).await;
    first.mirror.publish(&public).await.unwrap();
    assert_eq!(second.find(TEAM, "a").await.as_ref(), Some(&public));
    assert_eq!(third.find("other", "a").await, Some(public));

    let own = first.publish(TEAM, Some("a")).await;
    second.mirror.settle().await.unwrap();
    assert_eq!(second.find(TEAM, "a").await.as_ref(), Some(&own));
    assert_eq!(third.find(TEAM, "a").await, Some(own));
}

#[tokio::test]
async fn without_an_answer_a_name_means_the_operators_only_for_a_team_known_to_have_none() {
    let (shared, first, second) = two_nodes().await;
    let public = first.publish(ADMIN_TEAM, Some("a")).await;
    first.change(&public, |template| template.head.public = true).await;
    first.mirror.publish(&public).await.unwrap();
    first.publish(TEAM, Some("a")).await;
    assert_eq!(second.find("other", "a").await.as_ref(), Some(&public));

    for team in [TEAM, "other"] {
        let record = shared.path().join("records/templates").join(id_for_name(team, "a"));
        fs::write(record, "unreadable").unwrap();
    }
    assert!(second.mirror.look_for(TEAM, "a").await.is_err());
    let restarted = Member::start(shared.path(), second.parts).await;
    assert!(restarted.mirror.look_for(TEAM, "a").await.is_err());
    assert_eq!(restarted.find("other", "a").await, Some(public));
}

#[tokio::test]
async fn lists_and_quotas_count_the_templates_of_other_nodes_without_holding_them() {
    let (_shared, first, second) = two_nodes().await;
    let early = first.publish(TEAM, None).await;
    second.mirror.prepare_list().await.unwrap();
    assert_eq!(second.listed(), [&*early]);

    let late = first.publish(TEAM, None).await;
    first.change(&early, |template| template.builds.clear()).await;
    first.mirror.publish(&early).await.unwrap();
    second.mirror.refresh().await.unwrap();
    until("the list follows", || second.listed() == [&*late]).await;
    let charged = second.catalog.charge(TEAM).own;
    assert_eq!((charged.len(), charged), (1, first.catalog.charge(TEAM).own));
    assert!(second.catalog.all().is_empty());
}

#[tokio::test]
async fn a_name_from_before_the_repository_is_found_also_where_an_earlier_release_wrote_no_index() {
    let (shared, parts) = (TempDir::new().unwrap(), Parts::new());
    let early = Member::start(shared.path(), Parts::new()).await;
    let alone = Catalog::open(&parts.records, &parts.layers, false).unwrap();
    let id = add_snapshot(&alone, &parts, TEAM, Some("a")).await;
    Member::start(shared.path(), parts).await.mirror.settle().await.unwrap();
    assert_eq!(early.find(TEAM, "a").await.as_ref(), Some(&id));

    for folder in ["records/names", "feed"] {
        fs::remove_dir_all(shared.path().join(folder)).unwrap();
    }
    assert_eq!(Member::start(shared.path(), Parts::new()).await.find(TEAM, "a").await, Some(id));
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_not_taken_for_a_template_that_does_not_exist() {
    let (shared, first, second) = two_nodes().await;
    let id = first.publish(TEAM, Some("a")).await;
    fs::write(shared.path().join("records/templates").join(&id), "damaged").unwrap();
    assert!(second.mirror.look_for(TEAM, "a").await.is_err());
    first.mirror.look_for_latest(TEAM, "a").await.unwrap();
}

#[tokio::test]
async fn a_list_that_may_lack_templates_is_an_error() {
    let (shared, first, second) = two_nodes().await;
    let id = first.publish(TEAM, None).await;
    let (folder, aside) = (shared.path().join("records/templates"), shared.path().join("aside"));
    fs::rename(&folder, &aside).and_then(|()| fs::write(&folder, "")).unwrap();
    assert!(second.mirror.prepare_list().await.is_err());
    fs::remove_file(&folder).and_then(|()| fs::rename(aside, folder)).unwrap();
    second.mirror.prepare_list().await.unwrap();
    assert_eq!(second.listed(), [id]);
}

#[tokio::test]
async fn a_restarted_node_catches_up_both_ways() {
    let (shared, first, second) = two_nodes().await;
    let (deleted_here, deleted_there) =
        (first.publish(TEAM, None).await, first.publish(TEAM, None).await);
    second.find(TEAM, &deleted_there).await.unwrap();
    second.change(&deleted_there, |template| template.builds.clear()).await;
    second.mirror.publish(&deleted_there).await.unwrap();
    second.repository.call(Repository::leave).await.unwrap();
    first.change(&deleted_here, |template| template.builds.clear()).await;
    let added = add_snapshot(&first.catalog, &first.parts, TEAM, None).await;

    let first = Member::start(shared.path(), first.parts).await;
    first.mirror.settle().await.unwrap();
    second.mirror.prepare_list().await.unwrap();
    assert_eq!([first.listed(), second.listed()], [[&*added]; 2]);
}

#[tokio::test]
async fn a_snapshot_under_a_name_that_another_node_has_shared_is_not_published() {
    let (_shared, first, second) = two_nodes().await;
    let id = first.publish(TEAM, Some("a")).await;
    first.change(&id, |template| template.head.public = true).await;
    first.mirror.publish(&id).await.unwrap();
    second.publish(TEAM, Some("a")).await;
    first.mirror.settle().await.unwrap();
    let builds = [first, second].map(|node| node.catalog.get(&id).unwrap().record().builds);
    assert!(builds[0].len() == 1 && builds[0] == builds[1]);
}
