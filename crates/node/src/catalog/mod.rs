//! The templates that a node holds, by id and by name. Reads come from memory; each change is one
//! durable record.

mod index;
mod listing;
mod names;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use ortet_store::{Layers, Stack};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use uuid::Uuid;

use self::index::Index;
pub(crate) use self::names::{
    BASE, OwnName, Place, Reference, checked_tag, checked_tags, dataset_reference, id_for_name,
    places, shortened,
};
use crate::error::{Error, Result, to_completion};
use crate::feed::Feed;
use crate::model::snapshot::Snapshot;
use crate::model::{Build, DatasetVersion, Template};
use crate::records::{Change, Kind, Records, TemplateRecord};
use crate::{ADMIN_TEAM, TemplateInfo};

pub(crate) struct Catalog {
    records: Records,
    /// Whether other nodes make templates too.
    shared: bool,
    index: Arc<RwLock<Index>>,
    /// Held from reading a template to showing its successor.
    writing: Arc<tokio::sync::Mutex<()>>,
    any_change: watch::Sender<()>,
    /// The id of each template that has changed.
    pub changes: Arc<Feed<String>>,
    spawns: Mutex<HashMap<String, (u64, Timestamp)>>,
}

/// Which template a change is for.
pub(crate) enum Target<'a> {
    Id(&'a str),
    /// The template of this id, or else a blank one whose head the change fills in.
    IdOrNew(&'a str),
    /// The team's template of this name, or a new one. Without a name, always a new one.
    Named(&'a str, Option<&'a str>),
}

fn blank(team: &str, name: Option<&str>, id: Option<String>) -> Arc<Template> {
    let mut template = Template::new(team, name.map(Into::into));
    template.head.id = id.unwrap_or(template.head.id);
    Arc::new(template)
}

pub(crate) fn no_template(reference: &str) -> Error {
    Error::NotFound(format!("template {:?} was not found", shortened(reference)))
}

impl Catalog {
    pub(crate) fn open(records: &Records, layers: &Layers, shared: bool) -> Result<Arc<Self>> {
        let mut index = Index::default();
        for record in records.all::<TemplateRecord>(Kind::Template)? {
            index.put(record.hold(layers));
        }
        Ok(Arc::new(Self {
            records: records.clone(),
            shared,
            index: Arc::new(RwLock::new(index)),
            writing: Arc::default(),
            any_change: watch::Sender::default(),
            changes: Arc::default(),
            spawns: Mutex::default(),
        }))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Template>> {
        self.index.read().by_id.values().cloned().collect()
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<Template>> {
        self.index.read().by_id.get(id).cloned().ok_or_else(|| no_template(id))
    }

    pub(crate) fn holds(&self, id: &str) -> bool {
        self.index.read().by_id.contains_key(id)
    }

    pub(crate) fn has_build(&self, template_id: &str, build: Uuid) -> bool {
        self.get(template_id).is_ok_and(|template| template.build(build).is_ok())
    }

    /// What `text` means to `team`, and the tag in it. A bare name is the team's own template or
    /// else a public one of the operator's, so no team can put its own in the place of `base`.
    /// [`places`] must name all that this looks at.
    pub(crate) fn lookup(&self, team: &str, text: &str) -> Result<(Arc<Template>, Option<String>)> {
        let index = self.index.read();
        let own_image = text.strip_prefix(team).and_then(|rest| rest.strip_prefix('/'));
        let image = [Some(text), own_image].into_iter().flatten();
        if let Some(template) = image
            .filter(|name| ortet_image::is_image_name(name))
            .find_map(|name| index.named(team, name))
        {
            return Ok((template.clone(), None));
        }
        let Reference { team: owner, name, tag } = Reference::parse(text);
        let build = tag.as_deref().and_then(|tag| Uuid::try_parse(tag).ok());
        let named = |team| index.holding(team, &name, build);
        let candidates = match &owner {
            Some(owner) => [named(owner), None, None],
            None => [index.by_id.get(&name), named(team), named(ADMIN_TEAM)],
        };
        let visible = candidates.into_iter().flatten();
        let visible = visible.filter(|template| template.head.is_open_to(team));
        let best = visible.min_by_key(|template| !template.exists());
        Ok((best.ok_or_else(|| no_template(text))?.clone(), tag))
    }

    /// Like [`Self::lookup`], but not a template whose builds have all failed.
    pub(crate) fn existing(
        &self,
        team: &str,
        reference: &str,
    ) -> Result<(Arc<Template>, Option<String>)> {
        let found = self.lookup(team, reference)?;
        if found.0.exists() { Ok(found) } else { Err(no_template(reference)) }
    }

    /// Whether `reference` names a template, and also one of its builds if it has a tag.
    pub(crate) fn resolves(&self, team: &str, reference: &str) -> bool {
        self.lookup(team, reference)
            .is_ok_and(|(template, tag)| tag.is_none_or(|tag| template.find(&tag).is_some()))
    }

    /// One of the team's own templates, even if all its builds have failed.
    pub(crate) fn with_builds(&self, team: &str, reference: &str) -> Result<Arc<Template>> {
        let (template, _) = self.lookup(team, reference)?;
        if template.head.team == team { Ok(template) } else { Err(no_template(reference)) }
    }

    /// Whether the template still has this snapshot, and the datasets that were added to it exist.
    pub(crate) fn still_offers(&self, template_id: &str, snapshot: &Snapshot) -> bool {
        let Ok(template) = self.get(template_id) else { return false };
        let mut held: Vec<_> = template.stacks().map(Stack::record).collect();
        let exists = |it: &DatasetVersion| self.has_build(&it.template_id, it.version);
        let datasets =
            snapshot.datasets().filter(|(it, _)| it.dataset.as_ref().is_some_and(exists));
        held.extend(datasets.map(|(_, disk)| disk.record()));
        snapshot.stacks().all(|stack| held.contains(&stack.record()))
    }

    /// The stacks of all templates that the node holds.
    pub(crate) fn stacks(&self) -> Vec<Stack> {
        self.all().iter().flat_map(|template| template.stacks()).cloned().collect()
    }

    /// The stacks of all snapshots that the node holds.
    pub(crate) fn snapshot_stacks(&self) -> Vec<Stack> {
        let all = self.all();
        let builds = all.iter().flat_map(|template| &template.builds);
        builds.filter(|it| it.info.sandbox_id.is_some()).flat_map(Build::stacks).cloned().collect()
    }

    /// Wakes after each change.
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.any_change.subscribe()
    }

    /// Applies `change` to a template, all or nothing, and returns once that is durable. Layers
    /// that it adds must be durable already. Taking every build away deletes the template.
    pub(crate) async fn change<T>(
        &self,
        target: Target<'_>,
        change: impl FnOnce(&mut Template) -> Result<T>,
    ) -> Result<T> {
        let writing = self.writing.clone().lock_owned().await;
        // Kept to the end, so that no layer is deleted while a durable record still names it.
        let before = match target {
            Target::Id(id) => self.get(id)?,
            Target::IdOrNew(id) => {
                self.get(id).unwrap_or_else(|_| blank("", None, Some(id.into())))
            }
            Target::Named(team, name) => {
                let known = name.and_then(|name| self.index.read().named(team, name).cloned());
                // Nodes that make one name at the same time are then making one template.
                let id = name.filter(|_| self.shared).map(|name| id_for_name(team, name));
                known.unwrap_or_else(|| blank(team, name, id))
            }
        };
        let mut after = Template::clone(&before);
        let result = change(&mut after)?;

        let id = &before.head.id;
        let dropped = before.builds.iter().filter(|build| after.build(build.info.id).is_err());
        let mut changes: Vec<_> = dropped
            .map(|build| Change::Delete(Kind::BuildLog, build.info.id.to_string()))
            .collect();
        if after.builds.is_empty() {
            changes.push(Change::Delete(Kind::Template, id.clone()));
            self.spawns.lock().remove(id);
        } else {
            changes.push(Change::put(Kind::Template, id, &after.record()));
        }
        let (records, index, any_change) =
            (self.records.clone(), self.index.clone(), self.any_change.clone());
        let (feed, id) = (self.changes.clone(), id.clone());
        to_completion(async move {
            records.write(changes).await?;
            index.write().put(after);
            drop(writing);
            any_change.send_replace(());
            feed.send(&id);
            records.sync().await.inspect(|()| drop(before))
        })
        .await?;
        Ok(result)
    }

    pub(crate) fn count_spawn(&self, id: &str) {
        let mut spawns = self.spawns.lock();
        let count = spawns.get(id).map_or(0, |(count, _)| *count);
        spawns.insert(id.to_owned(), (count + 1, Timestamp::now()));
    }

    pub(crate) fn describe(&self, template: &Template) -> TemplateInfo {
        let head = template.head.clone();
        let spawns = self.spawns.lock().get(&head.id).copied();
        TemplateInfo {
            id: head.id,
            team: head.team,
            name: head.name,
            public: head.public,
            shared_with: head.shared_with.into_iter().collect(),
            is_snapshot: head.is_snapshot,
            created_at: head.created_at,
            spawn_count: spawns.map_or(0, |(count, _)| count),
            last_spawned_at: spawns.map(|(_, time)| time),
            builds: template.builds.iter().map(|build| build.info.clone()).collect(),
        }
    }
}
