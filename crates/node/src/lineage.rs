//! Families of sandboxes and snapshots.
//!
//! Each member carries the list of its own ancestors. So a family needs no record of its own, holds
//! together when members in the middle are deleted, and is gone with its last member. Sandboxes that
//! have ended are members for as long as their histories are kept, for those who ask for them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::history::{EndedSandbox, HistoryLogs};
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
    /// Its labels.
    pub metadata: BTreeMap<String, String>,
    /// When it started or was taken, unless it is known only as an ancestor.
    pub started_at: Option<Timestamp>,
    /// When it ended.
    pub ended_at: Option<Timestamp>,
}

/// Lists families.
pub struct Lineage {
    pub(crate) history: Arc<HistoryLogs>,
    pub(crate) sandboxes: Arc<SandboxTable>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) machines: Arc<Machines>,
}

impl Lineage {
    /// The family of the sandbox `id`, or all of the team's families. Each comes after its parent.
    pub async fn list(
        &self,
        team: &str,
        id: Option<&str>,
        with_ended: bool,
    ) -> Result<Vec<Relative>> {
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
                ended_at: None,
                ancestors: info.ancestors.clone(),
                metadata: info.settings.metadata.clone(),
                layers: layer_sizes(&sandbox.stacks()),
            });
        }
        let mut wanted = None;
        if let Some(id) = id {
            let root = |member: &Member| member.ancestors.first().unwrap_or(&member.key).clone();
            let of_it =
                |member: &&Member| member.key == id || member.ancestors.iter().any(|it| it == id);
            let first = match members.iter().find(of_it) {
                Some(member) => root(member),
                // It may be the first ancestor of sandboxes that have ended here.
                None if with_ended => {
                    self.history.ended(team, id).await?.map_or(id.into(), |it| root(&ended(it)))
                }
                None => return Err(Error::no_sandbox(id)),
            };
            members.retain(|member| root(member) == first);
            wanted = Some(first);
        }
        if with_ended {
            let all = self.history.ended_members(team, wanted.as_deref()).await?;
            // One may have ended since it was listed above.
            let listed: HashSet<_> = members.iter().map(|member| member.key.clone()).collect();
            members.extend(all.into_iter().map(ended).filter(|it| !listed.contains(&it.key)));
        }
        if let Some(id) = id.filter(|_| members.is_empty()) {
            return Err(Error::no_sandbox(id));
        }
        let mut given = self.catalog.template_layers();
        given.extend(layer_sizes(&self.machines.own_stacks()));
        Ok(relatives(members, &given))
    }
}

fn ended(EndedSandbox { summary, .. }: EndedSandbox) -> Member {
    Member {
        key: summary.id.clone(),
        id: summary.id,
        state: MemberState::Deleted,
        since: summary.started_at,
        ended_at: summary.ended_at,
        ancestors: summary.ancestors,
        metadata: summary.metadata,
        layers: LayerSizes::default(),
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
                started_at: found.map(|(member, _)| member.since),
                ended_at: found.and_then(|(member, _)| member.ended_at),
            });
        }
    }
    all
}
