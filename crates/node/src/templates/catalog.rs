//! All templates, by id and by name. Reads come from memory; each change is one durable record.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use ortet_store::{Layers, Stack};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use uuid::Uuid;

use super::names::{Reference, shortened};
use super::template::Template;
use crate::db::{Change, Db, Kind};
use crate::error::{Error, Result, to_completion};
use crate::records::TemplateRecord;
use crate::{ADMIN_TEAM, TemplateInfo, random};

pub(super) struct Catalog {
    db: Db,
    /// Whether other nodes make templates too.
    shared: bool,
    index: Arc<RwLock<Index>>,
    /// Held from reading a template to showing its successor.
    writing: Arc<tokio::sync::Mutex<()>>,
    changed: watch::Sender<()>,
    spawns: Mutex<HashMap<String, (u64, Timestamp)>>,
}

#[derive(Default)]
struct Index {
    by_id: HashMap<String, Arc<Template>>,
    /// From team and name to ids. A template made before its node had a repository has a random
    /// id, so another node's can have the same name.
    by_name: HashMap<(String, String), BTreeSet<String>>,
}

/// Which template a change is for.
pub(super) enum Target<'a> {
    Id(&'a str),
    /// The template of this id, or else a blank one whose head the change fills in.
    IdOrNew(&'a str),
    /// The team's template of this name, or a new one. Without a name, always a new one.
    Named(&'a str, Option<&'a str>),
}

impl Index {
    /// Of several, the one that was built last, which is the same on every node.
    fn named(&self, team: &str, name: &str) -> Option<&Arc<Template>> {
        self.holding(team, name, None)
    }

    /// The same, except that the template which holds `build` comes first.
    fn holding(&self, team: &str, name: &str, build: Option<Uuid>) -> Option<&Arc<Template>> {
        let ids = self.by_name.get(&(team.to_owned(), name.to_owned()))?;
        ids.iter().filter_map(|id| self.by_id.get(id)).max_by_key(|template| {
            let latest = template.builds.iter().map(|build| build.info.created_at).max();
            (build.is_some_and(|id| template.build(id).is_ok()), template.exists(), latest)
        })
    }

    /// A template without builds is removed.
    fn put(&mut self, template: Template) {
        // A snapshot's upper layers are its sandbox's own, and must stay open to compaction.
        if !template.head.is_snapshot {
            template.stacks().for_each(Stack::mark_shared);
        }
        let head = &template.head;
        let name = head.name.clone().map(|name| (head.team.clone(), name));
        if template.builds.is_empty() {
            self.by_id.remove(&head.id);
            if let Some(Entry::Occupied(mut ids)) = name.map(|name| self.by_name.entry(name)) {
                ids.get_mut().remove(&head.id);
                if ids.get().is_empty() {
                    ids.remove();
                }
            }
        } else {
            template.mark_shared();
            if let Some(name) = name {
                self.by_name.entry(name).or_default().insert(head.id.clone());
            }
            self.by_id.insert(head.id.clone(), Arc::new(template));
        }
    }
}

fn blank(team: &str, name: Option<&str>, id: Option<String>) -> Arc<Template> {
    let mut template = Template::new(team, name.map(Into::into));
    template.head.id = id.unwrap_or(template.head.id);
    Arc::new(template)
}

pub(super) fn no_template(reference: &str) -> Error {
    Error::NotFound(format!("template {:?} was not found", shortened(reference)))
}

impl Catalog {
    pub(super) fn open(db: Db, layers: &Layers, shared: bool) -> Result<Self> {
        let mut index = Index::default();
        for record in db.all::<TemplateRecord>(Kind::Template)? {
            index.put(record.hold(layers));
        }
        Ok(Self {
            db,
            shared,
            index: Arc::new(RwLock::new(index)),
            writing: Arc::default(),
            changed: watch::Sender::default(),
            spawns: Mutex::default(),
        })
    }

    pub(super) fn all(&self) -> Vec<Arc<Template>> {
        self.index.read().by_id.values().cloned().collect()
    }

    pub(super) fn get(&self, id: &str) -> Result<Arc<Template>> {
        self.index.read().by_id.get(id).cloned().ok_or_else(|| no_template(id))
    }

    /// What `text` means to `team`, and the tag in it. A bare name is the team's own template or
    /// else a public one of the operator's, so no team can put its own in the place of `base`.
    pub(super) fn lookup(&self, team: &str, text: &str) -> Result<(Arc<Template>, Option<String>)> {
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

    /// Wakes after each change.
    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Applies `change` to a template, all or nothing, and returns once that is durable. Layers
    /// that it adds must be durable already. Taking every build away deletes the template.
    pub(super) async fn change<T>(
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
                let id = name
                    .filter(|_| self.shared)
                    .map(|name| random::id_of(&format!("{team}/{name}")));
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
        let (db, index, changed) = (self.db.clone(), self.index.clone(), self.changed.clone());
        to_completion(async move {
            db.write(changes).await?;
            index.write().put(after);
            drop(writing);
            changed.send_replace(());
            db.sync().await.inspect(|()| drop(before))
        })
        .await?;
        Ok(result)
    }

    pub(super) fn count_spawn(&self, id: &str) {
        let mut spawns = self.spawns.lock();
        let count = spawns.get(id).map_or(0, |(count, _)| *count);
        spawns.insert(id.to_owned(), (count + 1, Timestamp::now()));
    }

    pub(super) fn describe(&self, template: &Template) -> TemplateInfo {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Size;

    #[test]
    fn deleting_one_of_two_templates_of_a_name_leaves_the_name_to_the_other() {
        for [deleted, kept] in [["a", "b"], ["b", "a"]] {
            let empty = |id: &str| Template::clone(&blank("team", Some("name"), Some(id.into())));
            let mut index = Index::default();
            for mut template in ["a", "b"].map(empty) {
                template.add_build(Vec::new(), Size { vcpus: 1, memory_mib: 256 }).unwrap();
                index.put(template);
            }
            index.put(empty(deleted));
            assert_eq!(index.named("team", "name").unwrap().head.id, kept);
            index.put(empty(kept));
            assert!(index.by_name.is_empty());
        }
    }
}
