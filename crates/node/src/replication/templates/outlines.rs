//! Gives the catalog the outlines of the templates that only other nodes hold.
//!
//! Only lists and storage quotas need them. So a node reads all records once, when it is first
//! asked for either, and from then on only those that the repository's feed names.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use ortet_store::Kind::Template as TEMPLATE;
use parking_lot::Mutex;

use super::merge::Published;
use super::rounds::Rounds;
use crate::catalog::Catalog;
use crate::error::Result;
use crate::records::Versioned;
use crate::repository::RepositoryClient;

/// How many records are read in one call.
const RECORDS_PER_BATCH: usize = 256;

pub(super) struct Outlines {
    repository: RepositoryClient,
    catalog: Arc<Catalog>,
    wanted: OnceLock<()>,
    /// Set once all records have been read.
    complete: OnceLock<()>,
    /// The records to read, or `None` for all.
    unread: Mutex<Option<HashSet<String>>>,
    rounds: Rounds<()>,
}

impl Outlines {
    pub(super) fn new(repository: &RepositoryClient, catalog: &Arc<Catalog>) -> Arc<Self> {
        Arc::new(Self {
            repository: repository.clone(),
            catalog: catalog.clone(),
            wanted: OnceLock::new(),
            complete: OnceLock::new(),
            unread: Mutex::default(),
            rounds: Rounds::default(),
        })
    }

    /// From now on, keeps the outlines.
    pub(super) fn want(&self) {
        self.wanted.get_or_init(|| ());
    }

    pub(super) fn are_complete(&self) -> bool {
        self.complete.get().is_some()
    }

    /// Notes that these records have changed. With `None`, any may have.
    pub(super) fn mark_changed(&self, ids: Option<&[String]>) {
        match (&mut *self.unread.lock(), ids) {
            (Some(unread), Some(ids)) => unread.extend(ids.iter().cloned()),
            (unread, _) => *unread = None,
        }
    }

    /// Reads the records that have changed, if the outlines are wanted.
    pub(super) fn update(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        let outlines = self.clone();
        self.rounds.ask((), move || outlines.clone().round())
    }

    async fn round(self: Arc<Self>) -> Result<()> {
        if self.wanted.get().is_none() {
            return Ok(());
        }
        let unread = self.unread.lock().replace(HashSet::new());
        let ids = match unread {
            Some(ids) => Vec::from_iter(ids),
            None => self.all_ids().await.inspect_err(|_| self.mark_changed(None))?,
        };
        for (number, batch) in ids.chunks(RECORDS_PER_BATCH).enumerate() {
            let rest = &ids[number * RECORDS_PER_BATCH..];
            let damaged = self.read(batch).await.inspect_err(|_| self.mark_changed(Some(rest)))?;
            damaged
                .iter()
                .for_each(|error| tracing::warn!(%error, "a template is left out of lists"));
        }
        self.complete.get_or_init(|| ());
        Ok(())
    }

    /// Those of all records, and those of outlines whose record may be gone.
    async fn all_ids(&self) -> Result<Vec<String>> {
        let listed = self.repository.call(|repository| repository.list(TEMPLATE)).await?;
        let all: HashSet<_> = listed.into_keys().chain(self.catalog.outline_ids()).collect();
        Ok(Vec::from_iter(all))
    }

    /// Brings one template's outline up to date.
    pub(super) async fn read_one(&self, id: &str) -> Result<()> {
        self.read(&[id.to_owned()]).await?.pop().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Brings the outlines of these templates up to date, and gives the errors of those that are damaged.
    async fn read(&self, ids: &[String]) -> Result<Vec<ortet_store::Error>> {
        let ids: Vec<_> = ids.iter().filter(|id| !self.catalog.holds(id)).cloned().collect();
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let catalog = self.catalog.clone();
        let read = self.repository.call(move |repository| {
            let records = repository.peek_all::<Versioned<Published>>(TEMPLATE, &ids)?;
            let mut damaged = Vec::new();
            for (id, record) in ids.iter().zip(records) {
                match record {
                    Ok(Some(it)) => catalog.put_outline(it.body.0.outline(&it.layer_sizes)),
                    Ok(None) => catalog.remove_outline(id),
                    Err(error) => damaged.push(error),
                }
            }
            Ok(damaged)
        });
        read.await
    }
}
