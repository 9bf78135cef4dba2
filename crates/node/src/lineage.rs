//! Families of sandboxes and snapshots.
//!
//! Each member carries the list of its own ancestors. So a family needs no record of its own, holds
//! together when members in the middle are deleted, and is gone with its last member.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::Timestamp;
use ortet_store::Stack;

use crate::Node;
use crate::error::{Error, Result};

/// A longer list keeps the first ancestor and the nearest ones.
const MOST_ANCESTORS: usize = 256;

/// Where a member of a family stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// A snapshot that exists.
    Stored,
    /// A sandbox that is paused.
    Paused,
    /// A sandbox that runs.
    Running,
    /// It is known only as an ancestor.
    Deleted,
}

/// A member of a family, as its owner sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relative {
    /// A sandbox's or snapshot's id.
    pub id: String,
    /// What it came from.
    pub parent: Option<String>,
    /// A snapshot's build. A sandbox has none.
    pub build_id: Option<uuid::Uuid>,
    /// Where it stands.
    pub standing: Standing,
    /// The size of the layers that it was the first to have.
    pub stored_bytes: u64,
    /// A sandbox's labels, or those that a snapshot's sandbox had.
    pub metadata: BTreeMap<String, String>,
}

pub(crate) struct Member {
    /// How its descendants name it, which unlike a snapshot's name never changes.
    pub key: String,
    pub id: String,
    pub standing: Standing,
    pub since: Timestamp,
    pub ancestors: Vec<String>,
    pub metadata: BTreeMap<String, String>,
    pub stacks: Vec<Stack>,
}

/// The ancestors of what comes from `parent`, given that one's own.
pub(crate) fn below(ancestors: &[String], parent: &str) -> Vec<String> {
    let mut all = [ancestors, &[parent.to_owned()]].concat();
    if all.len() > MOST_ANCESTORS {
        all.remove(1);
    }
    all
}

impl Node {
    /// The family of the sandbox `id`, or all of the team's families. Each comes after its parent.
    pub fn lineage(&self, team: &str, id: Option<&str>) -> Result<Vec<Relative>> {
        let mut members = self.snapshot_members(team);
        let sandboxes: Vec<_> = self.0.sandboxes.read().values().cloned().collect();
        for (sandbox, info) in
            sandboxes.iter().map(|it| (it, it.info())).filter(|it| it.1.team == team)
        {
            members.push(Member {
                key: info.id.clone(),
                id: info.id.clone(),
                standing: info.paused.map_or(Standing::Running, |_| Standing::Paused),
                since: info.started_at,
                ancestors: info.ancestors.clone(),
                metadata: info.settings.metadata.clone(),
                stacks: sandbox.stacks(),
            });
        }
        if let Some(id) = id {
            let root = |member: &Member| member.ancestors.first().unwrap_or(&member.key).clone();
            let of_it =
                |member: &&Member| member.key == id || member.ancestors.iter().any(|it| it == id);
            let wanted = root(members.iter().find(of_it).ok_or_else(|| Error::no_sandbox(id))?);
            members.retain(|member| root(member) == wanted);
        }
        let mut given = self.plain_stacks();
        given.extend(self.0.host.runtimes.own_stacks());
        Ok(relatives(members, &given))
    }
}

/// The layers of `given` cost nothing.
fn relatives(mut members: Vec<Member>, given: &[Stack]) -> Vec<Relative> {
    members.sort_by_key(|member| (member.standing, member.since));
    let mut counted: HashSet<_> = given.iter().flat_map(|stack| stack.record().layers).collect();
    let mut cost = |member: &Member| -> u64 {
        let layers = member.stacks.iter().flat_map(|stack| &stack.layers);
        layers.filter(|layer| counted.insert(layer.id())).map(|layer| layer.stored_bytes()).sum()
    };
    let living: HashMap<_, _> = members.iter().map(|it| (&it.key, (it, cost(it)))).collect();
    let id = |key: &String| living.get(key).map_or(key, |(member, _)| &member.id).clone();

    // The nearer the top that a member is, the more whole its list of ancestors.
    let mut by_depth: Vec<_> = members.iter().collect();
    by_depth.sort_by_key(|member| (member.ancestors.len(), member.since));
    let (mut listed, mut all) = (HashSet::new(), Vec::new());
    for member in by_depth {
        let line: Vec<_> = member.ancestors.iter().chain([&member.key]).collect();
        for (depth, key) in line.iter().enumerate().filter(|(_, key)| listed.insert(**key)) {
            let found = living.get(key);
            all.push(Relative {
                id: id(key),
                parent: depth.checked_sub(1).map(|above| id(line[above])),
                build_id: uuid::Uuid::try_parse(key).ok(),
                standing: found.map_or(Standing::Deleted, |(member, _)| member.standing),
                stored_bytes: found.map_or(0, |(_, bytes)| *bytes),
                metadata: found.map(|(member, _)| member.metadata.clone()).unwrap_or_default(),
            });
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_very_long_line_keeps_its_first_and_its_nearest_ancestors() {
        let line = (0..1000).fold(Vec::new(), |line, number| below(&line, &number.to_string()));
        assert_eq!(
            (line.len(), &*line[0], &*line[MOST_ANCESTORS - 1]),
            (MOST_ANCESTORS, "0", "999")
        );
    }
}
