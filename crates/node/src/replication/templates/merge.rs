//! Combines what two nodes have done to one template.

use crate::model::{Template, trim_warm};
use crate::records::{BuildRecord, BuildStateRecord, HeadRecord, TemplateRecord};

/// A template as the repository has it: with its ready builds alone, and at least one.
pub(super) type Published = TemplateRecord;

pub(super) fn ready_part(template: &Template) -> Option<Published> {
    let mut record = template.record();
    record.builds.retain(|build| build.info.state == BuildStateRecord::Ready);
    Some(record).filter(|record| !record.builds.is_empty())
}

fn builds(template: &Option<Published>) -> impl Iterator<Item = &BuildRecord> {
    template.iter().flat_map(|template| &template.builds)
}

/// `theirs`, with the changes that lead from `base` to `ours`. Applying them twice does no harm.
pub(super) fn merge(
    base: &Option<Published>,
    ours: &Option<Published>,
    theirs: &Option<Published>,
) -> Option<Published> {
    let mut head = theirs.as_ref().or(ours.as_ref())?.head.clone();
    if let (Some(base), Some(ours)) = (base, ours) {
        if base.head.public != ours.head.public {
            head.public = ours.head.public;
        }
        let (had, has) = (&base.head.shared_with, &ours.head.shared_with);
        head.shared_with = &(&head.shared_with - &(had - has)) | &(has - had);
    }
    let find =
        |template, like: &BuildRecord| builds(template).find(|build| build.info.id == like.info.id);

    let mut merged = Vec::new();
    // Each tag that this node gave to a build, which all others then lose.
    let mut given = Vec::new();
    for build in builds(theirs) {
        let mut build = build.clone();
        match (find(base, &build), find(ours, &build)) {
            (Some(_), None) => continue,
            (Some(was), Some(now)) => {
                let (had, has) = (&was.info.tags, &now.info.tags);
                build.info.tags.retain(|tag| has.contains(tag) || !had.contains(tag));
                given.extend(
                    has.iter().filter(|tag| !had.contains(tag)).map(|tag| (tag, now.info.id)),
                );
                merge_labels(was, now, &mut build);
                build.warm.retain(|warm| now.warm.contains(warm) || !was.warm.contains(warm));
                for warm in &now.warm {
                    if !was.warm.contains(warm) && !build.warm.contains(warm) {
                        build.warm.push(warm.clone());
                    }
                }
                trim_warm(&mut build.warm, |warm| *warm.snapshot.layout.size() != build.info.size);
            }
            (None, _) => {}
        }
        merged.push(build);
    }
    // No snapshot may be taken under a shared name, also where the node had not heard that it is.
    let is_shared = |head: &HeadRecord| head.public || !head.shared_with.is_empty();
    let refuses_snapshots = is_shared(&head) && !ours.iter().any(|ours| is_shared(&ours.head));
    for new in builds(ours).filter(|build| find(base, build).or(find(theirs, build)).is_none()) {
        if refuses_snapshots && new.info.sandbox_id.is_some() {
            continue;
        }
        given.extend(new.info.tags.iter().map(|tag| (tag, new.info.id)));
        merged.push(new.clone());
    }
    for info in merged.iter_mut().map(|build| &mut build.info) {
        info.tags.retain(|tag| given.iter().all(|(given, _)| tag != *given));
        info.tags
            .extend(given.iter().filter(|(_, to)| *to == info.id).map(|(tag, _)| (*tag).clone()));
        info.tags.sort();
    }
    merged.sort_by_key(|build| build.info.created_at);
    (!merged.is_empty()).then_some(Published { head, builds: merged })
}

/// Makes the changes to a snapshot's labels that lead from `was` to `now`.
fn merge_labels(was: &BuildRecord, now: &BuildRecord, theirs: &mut BuildRecord) {
    let (Some(was), Some(now), Some(theirs)) = (&was.source, &now.source, &mut theirs.source)
    else {
        return;
    };
    let (had, has) = (&was.metadata, &now.metadata);
    theirs.metadata.retain(|key, _| has.contains_key(key) || !had.contains_key(key));
    let changed = has.iter().filter(|(key, value)| had.get(*key) != Some(*value));
    theirs.metadata.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
}

#[cfg(test)]
mod tests {
    use ortet_image::Built;

    use super::*;
    use crate::model::snapshot::Snapshot;
    use crate::records::{Record, WarmRecord};
    use crate::{BuildState, RuntimeName, Size};

    /// `from`, with one more build that takes these tags.
    fn built(from: &Option<Published>, tags: &[&str]) -> Option<Published> {
        let mut fresh = Template::new("a", None);
        let tags: Vec<String> = tags.iter().map(|&tag| tag.into()).collect();
        let size = Size { vcpus: 1, memory_mib: 256 };
        fresh.add_build(tags.clone(), size).unwrap().set_state(BuildState::Ready);
        let fresh = ready_part(&fresh)?;
        let mut all = from.clone().unwrap_or(Published { head: fresh.head, builds: Vec::new() });
        all.builds.iter_mut().for_each(|build| build.info.tags.retain(|tag| !tags.contains(tag)));
        all.builds.extend(fresh.builds);
        Some(all)
    }

    fn tags(template: &Option<Published>) -> Vec<String> {
        builds(template).map(|build| build.info.tags.join(",")).collect()
    }

    #[test]
    fn two_builds_for_one_tag_both_stay_and_the_later_writer_has_the_tag() {
        let base = built(&None, &["default"]);
        let (ours, theirs) = (built(&base, &["default"]), built(&base, &["default", "v2"]));
        let merged = merge(&base, &ours, &theirs);
        assert_eq!(tags(&merged), ["", "default", "v2"]);
        assert!(merge(&base, &ours, &merged) == merged);
    }

    #[test]
    fn a_deletion_on_either_side_takes_only_the_builds_that_it_knew() {
        let base = built(&None, &["old"]);
        let added = built(&base, &["new"]);
        assert_eq!(tags(&merge(&base, &None, &added)), ["new"]);
        assert_eq!(tags(&merge(&base, &added, &None)), ["new"]);
        assert!(merge(&base, &base, &None).is_none() && merge(&base, &None, &base).is_none());
    }

    #[test]
    fn a_ram_snapshot_that_one_node_drops_goes_and_one_that_another_adds_stays() {
        let base = built(&None, &["default"]);
        let with = |guests: &[&str]| {
            let mut template = base.clone().unwrap();
            let build = &mut template.builds[0];
            let size = build.info.size.value();
            let snapshot = Snapshot::of_disk(Built::default(), size, RuntimeName::Vm).record();
            let warm = |&guest: &&str| WarmRecord {
                guest: guest.into(),
                snapshot: snapshot.clone(),
                for_others: false,
            };
            build.warm = guests.iter().map(warm).collect();
            Some(template)
        };
        let merged = merge(&with(&["old"]), &with(&["ours"]), &with(&["old", "theirs"]));
        assert!(merged == with(&["theirs", "ours"]));
    }

    #[test]
    fn teams_that_two_nodes_add_and_remove_add_up() {
        let base = built(&None, &["default"]);
        let with = |teams: &[&str]| {
            let mut template = base.clone().unwrap();
            template.head.shared_with = teams.iter().map(|&team| team.into()).collect();
            Some(template)
        };
        let merged = merge(&with(&["a", "b"]), &with(&["b", "ours"]), &with(&["a", "theirs"]));
        assert!(merged == with(&["ours", "theirs"]));
    }

    #[test]
    fn labels_that_two_nodes_set_and_remove_add_up() {
        let base = built(&None, &["default"]);
        let with = |labels: &[(&str, &str)]| {
            let metadata = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
            let source = crate::model::SourceSettings { metadata, ..Default::default() };
            let mut template = base.clone().unwrap();
            template.builds[0].source = Some(Record::of(&source));
            Some(template)
        };
        let (ours, theirs) = (with(&[("b", "1"), ("c", "1")]), with(&[("a", "1"), ("b", "2")]));
        let merged = merge(&with(&[("a", "1"), ("b", "1")]), &ours, &theirs);
        assert!(merged == with(&[("b", "2"), ("c", "1")]));
    }

    #[test]
    fn without_a_base_nothing_is_deleted() {
        let template = built(&None, &["default"]);
        assert!(merge(&None, &template, &None) == template);
        assert!(merge(&None, &None, &template) == template);
    }
}
