//! Families of sandboxes and snapshots.
//!
//! Each member carries the list of its own ancestors. So a family needs no record of its own, holds
//! together when members in the middle are deleted, and is gone with its last member.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::machine::Machines;
use crate::model::family::{Member, MemberState};
use crate::model::{LayerSizes, layer_sizes};
use crate::sandbox::SandboxTable;
use crate::templates::Templates;

/// A member of a family, as its owner sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relative {
    /// A sandbox's or snapshot's id.
    pub id: String,
    /// What it came from.
    pub parent: Option<String>,
    /// A snapshot's build. A sandbox has none.
    pub build_id: Option<uuid::Uuid>,
    /// Whether it runs, is stored, or is gone.
    pub state: MemberState,
    /// The size of the layers that it was the first to have.
    pub stored_bytes: u64,
    /// A sandbox's labels, or those that a snapshot's sandbox had.
    pub metadata: BTreeMap<String, String>,
}

/// Lists families.
pub struct Lineage {
    pub(crate) sandboxes: Arc<SandboxTable>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) machines: Arc<Machines>,
}

impl Lineage {
    /// The family of the sandbox `id`, or all of the team's families. Each comes after its parent.
    pub async fn list(&self, team: &str, id: Option<&str>) -> Result<Vec<Relative>> {
        self.templates.prepare_list().await?;
        let mut members = self.templates.snapshot_members(team);
        let sandboxes = self.sandboxes.handles();
        for (sandbox, info) in
            sandboxes.iter().map(|it| (it, it.info())).filter(|it| it.1.team == team)
        {
            members.push(Member {
                key: info.id.clone(),
                id: info.id.clone(),
                state: info.paused.map_or(MemberState::Running, |_| MemberState::Paused),
                since: info.started_at,
                ancestors: info.ancestors.clone(),
                metadata: info.settings.metadata.clone(),
                layers: layer_sizes(&sandbox.stacks()),
            });
        }
        if let Some(id) = id {
            let root = |member: &Member| member.ancestors.first().unwrap_or(&member.key).clone();
            let of_it =
                |member: &&Member| member.key == id || member.ancestors.iter().any(|it| it == id);
            let wanted = root(members.iter().find(of_it).ok_or_else(|| Error::no_sandbox(id))?);
            members.retain(|member| root(member) == wanted);
        }
        let mut given = self.catalog.template_layers();
        given.extend(layer_sizes(&self.machines.runtimes.own_stacks()));
        Ok(relatives(members, &given))
    }
}

/// The layers of `given` cost nothing.
fn relatives(mut members: Vec<Member>, given: &LayerSizes) -> Vec<Relative> {
    members.sort_by_key(|member| (member.state, member.since));
    let mut counted: HashSet<_> = given.keys().copied().collect();
    let mut cost = |member: &Member| -> u64 {
        member.layers.iter().filter(|(id, _)| counted.insert(**id)).map(|(_, bytes)| bytes).sum()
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
                state: found.map_or(MemberState::Deleted, |(member, _)| member.state),
                stored_bytes: found.map_or(0, |(_, bytes)| *bytes),
                metadata: found.map(|(member, _)| member.metadata.clone()).unwrap_or_default(),
            });
        }
    }
    all
}
