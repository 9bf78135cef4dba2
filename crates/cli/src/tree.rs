//! `ortet tree`, and finding what came from a sandbox.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indicatif::HumanBytes;
use ortet_api::client::Client;
use ortet_api::{Relative, RelativeState};

use crate::output::{Format, Row};

#[derive(Debug, clap::Args)]
pub struct Tree {
    /// Only the family of this sandbox
    id: Option<String>,
    /// Also draw the sandboxes that have ended
    #[arg(long)]
    ended: bool,
    #[command(flatten)]
    format: Format,
}

impl Tree {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let family = match self.ended {
            true => client.lineage_with_ended(self.id.as_deref()).await?,
            false => client.lineage(self.id.as_deref()).await?,
        };
        self.format.many(&if self.format.is_table() { drawn(&family) } else { family })
    }
}

/// Depth first, with the branches drawn before each id.
fn drawn(family: &[Relative]) -> Vec<Relative> {
    let mut children = HashMap::<_, Vec<_>>::new();
    family.iter().for_each(|it| children.entry(it.parent.as_deref()).or_default().push(it));
    let roots = children.remove(&None).unwrap_or_default();
    let mut due: Vec<_> =
        roots.into_iter().rev().map(|root| (root, String::new(), String::new())).collect();
    let mut rows = Vec::new();
    while let Some((relative, branch, indent)) = due.pop() {
        rows.push(Relative { id: branch + &relative.id, ..relative.clone() });
        let own = children.remove(&Some(&*relative.id)).unwrap_or_default();
        for (from_end, child) in own.into_iter().rev().enumerate() {
            let (branch, below) =
                if from_end == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            due.push((child, indent.clone() + branch, indent.clone() + below));
        }
    }
    rows
}

/// The sandboxes and the snapshots that exist among `ids` and all that came from them. An id that
/// no family knows is kept, so that deleting it says so.
pub fn with_descendants(families: Vec<Relative>, ids: Vec<String>) -> (Vec<String>, Vec<String>) {
    let mut sandboxes: Vec<_> =
        ids.iter().filter(|id| families.iter().all(|it| it.id != **id)).cloned().collect();
    let (mut doomed, mut snapshots) = (HashSet::<_>::from_iter(ids), Vec::new());
    for Relative { id, parent, state, build_id, .. } in families {
        if doomed.contains(&id) || parent.is_some_and(|parent| doomed.contains(&parent)) {
            match build_id.zip(id.rsplit_once(':')) {
                _ if state == RelativeState::Deleted => {}
                // Its tag may be another snapshot's by the time that it is deleted.
                Some((build, (name, _))) => snapshots.push(format!("{name}:{build}")),
                None => sandboxes.push(id.clone()),
            }
            doomed.insert(id);
        }
    }
    (sandboxes, snapshots)
}

impl Row for Relative {
    const COLUMNS: &[&str] = &["ID", "KIND", "STATE", "STORED", "METADATA"];

    fn cells(&self) -> Vec<String> {
        let [kind, state] =
            [format!("{:?}", self.kind), format!("{:?}", self.state)].map(|it| it.to_lowercase());
        let stored = HumanBytes(self.stored_bytes).to_string();
        vec![self.id.clone(), kind, state, stored, crate::label::cell(&self.metadata)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_are_drawn_under_their_parents() {
        let relative = |(id, parent): (&str, Option<&str>)| Relative {
            id: id.into(),
            parent: parent.map(Into::into),
            kind: ortet_api::RelativeKind::Sandbox,
            build_id: None,
            state: RelativeState::Running,
            stored_bytes: 0,
            metadata: Default::default(),
            started_at: None,
            ended_at: None,
        };
        let family =
            [("a", None), ("e", None), ("b", Some("a")), ("d", Some("a")), ("c", Some("b"))];
        let ids: Vec<_> = drawn(&family.map(relative)).into_iter().map(|row| row.id).collect();
        assert_eq!(ids, ["a", "├─ b", "│  └─ c", "└─ d", "e"]);
    }
}
