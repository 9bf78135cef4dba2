//! All templates as lists and quotas see them: those that the node holds, and the outlines of those
//! that only other nodes hold.

use std::sync::Arc;

use super::Catalog;
use crate::ADMIN_TEAM;
use crate::capacity::{Charge, KeepsLayers};
use crate::model::{Build, LayerSizes, LayerUse, Template};

impl Catalog {
    /// Does nothing if the node holds the template itself.
    pub(crate) fn put_outline(&self, outline: Template) {
        let mut index = self.index.write();
        if !index.by_id.contains_key(&outline.head.id) {
            let of_team = index.outlines.entry(outline.head.team.clone()).or_default();
            of_team.insert(outline.head.id.clone(), Arc::new(outline));
        }
    }

    pub(crate) fn remove_outline(&self, id: &str) {
        self.index.write().remove_outline(id);
    }

    pub(crate) fn has_outline(&self, id: &str) -> bool {
        self.index.read().outlines.values().any(|of_team| of_team.contains_key(id))
    }

    pub(crate) fn outline_ids(&self) -> Vec<String> {
        self.index.read().outlines.values().flat_map(|of_team| of_team.keys()).cloned().collect()
    }

    /// The templates and outlines of each team that `is_wanted`.
    pub(crate) fn listed(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Arc<Template>> {
        let index = self.index.read();
        let held = index.by_id.values().filter(|template| is_wanted(&template.head.team));
        let teams = index.outlines.iter().filter(|(team, _)| is_wanted(team));
        held.chain(teams.flat_map(|(_, of_team)| of_team.values())).cloned().collect()
    }

    /// The layers of every template that is not a snapshot.
    pub(crate) fn template_layers(&self) -> LayerSizes {
        let all = self.listed(|_| true);
        LayerUse::sizes(all.iter().filter(|it| !it.head.is_snapshot).flat_map(|it| it.layers()))
    }

    /// The layers of all teams' snapshots.
    pub(crate) fn snapshot_layers(&self) -> LayerSizes {
        let all = self.listed(|_| true);
        let builds = all.iter().flat_map(|template| &template.builds);
        LayerUse::sizes(builds.filter(|it| it.info.sandbox_id.is_some()).flat_map(Build::layers))
    }
}

impl KeepsLayers for Catalog {
    fn charge(&self, team: &str) -> Charge {
        let [own, operators] = [team, ADMIN_TEAM].map(|team| self.listed(|owner| owner == team));
        let charged = own.iter().flat_map(|it| it.layers()).filter(|layer| layer.is_charged);
        let public = operators.iter().filter(|it| it.head.public).flat_map(|it| it.layers());
        Charge { own: LayerUse::sizes(charged), unsealed_bytes: 0, free: LayerUse::sizes(public) }
    }
}
