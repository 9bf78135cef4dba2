//! Families of sandboxes and snapshots.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::LayerSizes;

/// A longer list keeps the first ancestor and the nearest ones.
const MOST_ANCESTORS: usize = 256;

/// The state of a member of a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemberState {
    /// A snapshot that exists.
    Stored,
    /// A sandbox that is paused.
    Paused,
    /// A sandbox that runs.
    Running,
    /// It has ended, or is known only as an ancestor.
    Deleted,
}

pub(crate) struct Member {
    /// How its descendants name it, which unlike a snapshot's name never changes.
    pub key: String,
    pub id: String,
    pub state: MemberState,
    pub since: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub ancestors: Vec<String>,
    pub metadata: BTreeMap<String, String>,
    pub layers: LayerSizes,
}

/// The ancestors of what comes from `parent`, given that one's own.
pub(crate) fn below(ancestors: &[String], parent: &str) -> Vec<String> {
    let mut all = [ancestors, &[parent.to_owned()]].concat();
    if all.len() > MOST_ANCESTORS {
        all.remove(1);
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
