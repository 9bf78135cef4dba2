//! Finds the ids that a name may have in the repository.
//!
//! Nodes that share a repository derive a template's id from its team and name, so a name needs no
//! index. The exception is a template that a node made before it had a repository, whose id is
//! random. One record lists those. An id stays in it after its template is deleted, which costs a
//! lookup of that name one more request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ortet_store::{Kind, Repository, Version};
use parking_lot::RwLock;

use super::merge::Published;
use super::rounds::{Marks, Rounds};
use crate::catalog::{Catalog, id_for_name};
use crate::error::Result;
use crate::records::{HeadRecord, Versioned};
use crate::repository::RepositoryClient;

const RECORD: &str = "index";
const RECORDS_PER_BATCH: usize = 1000;

/// From `<team>/<name>` to random ids.
type Ids = BTreeMap<String, BTreeSet<String>>;

pub(super) struct NameIndex {
    repository: RepositoryClient,
    catalog: Arc<Catalog>,
    /// As the repository had them when they were last read.
    ids: RwLock<Ids>,
    outdated: Marks,
    rounds: Rounds<()>,
}

fn key(team: &str, name: &str) -> String {
    format!("{team}/{name}")
}

/// The key of a template that its name does not lead to.
fn key_if_needed(id: &str, team: &str, name: Option<&str>) -> Option<String> {
    name.filter(|name| id_for_name(team, name) != id).map(|name| key(team, name))
}

impl NameIndex {
    pub(super) fn new(repository: &RepositoryClient, catalog: &Arc<Catalog>) -> Arc<Self> {
        Arc::new(Self {
            repository: repository.clone(),
            catalog: catalog.clone(),
            ids: RwLock::default(),
            outdated: Marks::default(),
            rounds: Rounds::default(),
        })
    }

    /// The ids that a template of this name may have.
    pub(super) fn ids_of(&self, team: &str, name: &str) -> Vec<String> {
        let random = self.ids.read().get(&key(team, name)).cloned().unwrap_or_default();
        [id_for_name(team, name)].into_iter().chain(random).collect()
    }

    /// Returns once other nodes can get from this template's name to its id.
    pub(super) async fn add(self: &Arc<Self>, head: &HeadRecord) -> Result<()> {
        let key = key_if_needed(&head.id, &head.team, head.name.as_deref());
        if key.is_none_or(|key| self.ids.read().get(&key).is_some_and(|it| it.contains(&head.id))) {
            return Ok(());
        }
        self.mark_outdated();
        self.update().await
    }

    pub(super) fn mark_outdated(&self) {
        self.outdated.set(RECORD);
    }

    /// If the index is outdated, reads it and adds all of this node's templates that it lacks.
    pub(super) fn update(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        let index = self.clone();
        self.rounds.ask((), move || index.clone().round())
    }

    async fn round(self: Arc<Self>) -> Result<()> {
        let Some(mark) = self.outdated.get(RECORD) else { return Ok(()) };
        let own = self.catalog.all().into_iter().filter_map(|template| {
            let head = &template.head;
            Some((key_if_needed(&head.id, &head.team, head.name.as_deref())?, head.id.clone()))
        });
        let own: Vec<_> = own.collect();
        let ids = self.repository.call(move |repository| extend(repository, &own)).await?;
        *self.ids.write() = ids;
        self.outdated.clear(RECORD, Some(mark));
        Ok(())
    }
}

/// Adds keys with their ids to the repository's index, and gives all of it.
fn extend(repository: &Repository, entries: &[(String, String)]) -> ortet_store::Result<Ids> {
    loop {
        let (mut ids, version): (_, Option<Version>) =
            match repository.peek::<Versioned<Ids>>(Kind::Name, RECORD)? {
                Some(record) => (record.body.0, Some(record.version)),
                None => (from_all_templates(repository)?, None),
            };
        let mut is_stored = version.is_some();
        for (key, id) in entries {
            is_stored &= !ids.entry(key.clone()).or_default().insert(id.clone());
        }
        let body = Versioned(&ids);
        if is_stored
            || repository.put(Kind::Name, RECORD, version.as_ref(), &body, &[], None)?.is_some()
        {
            return Ok(ids);
        }
    }
}

/// The index of a repository that has none, because it is new or an earlier release wrote it.
fn from_all_templates(repository: &Repository) -> ortet_store::Result<Ids> {
    let (all, mut ids) = (Vec::from_iter(repository.list(Kind::Template)?.into_keys()), Ids::new());
    for batch in all.chunks(RECORDS_PER_BATCH) {
        let records = repository.peek_all::<Versioned<Published>>(Kind::Template, batch)?;
        // A damaged record is left to `ortet fsck`.
        for head in records.into_iter().flatten().flatten().map(|record| record.body.0.head) {
            if let Some(key) = key_if_needed(&head.id, &head.team, head.name.as_deref()) {
                ids.entry(key).or_default().insert(head.id);
            }
        }
    }
    Ok(ids)
}
