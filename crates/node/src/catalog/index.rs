//! Templates in memory, by id and by name.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ortet_store::Stack;
use uuid::Uuid;

use crate::model::Template;

#[derive(Default)]
pub(super) struct Index {
    pub by_id: HashMap<String, Arc<Template>>,
    /// From team and name to ids. A template made before its node had a repository has a random
    /// id, so another node's can have the same name.
    by_name: HashMap<(String, String), BTreeSet<String>>,
    /// By team and id, the outlines of templates that only other nodes hold.
    pub outlines: HashMap<String, HashMap<String, Arc<Template>>>,
}

impl Index {
    /// Of several, the one that was built last, which is the same on every node.
    pub(super) fn named(&self, team: &str, name: &str) -> Option<&Arc<Template>> {
        self.holding(team, name, None)
    }

    /// The same, except that the template which holds `build` comes first.
    pub(super) fn holding(
        &self,
        team: &str,
        name: &str,
        build: Option<Uuid>,
    ) -> Option<&Arc<Template>> {
        let ids = self.by_name.get(&(team.to_owned(), name.to_owned()))?;
        ids.iter().filter_map(|id| self.by_id.get(id)).max_by_key(|template| {
            let latest = template.builds.iter().map(|build| build.info.created_at).max();
            (build.is_some_and(|id| template.build(id).is_ok()), template.exists(), latest)
        })
    }

    pub(super) fn remove_outline(&mut self, id: &str) {
        self.outlines.values_mut().for_each(|of_team| drop(of_team.remove(id)));
    }

    /// A template without builds is removed.
    pub(super) fn put(&mut self, template: Template) {
        self.remove_outline(&template.head.id);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Size;
    use crate::catalog::blank;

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
