//! One template: its builds, and which of them each tag names.

use std::collections::BTreeSet;

use jiff::Timestamp;
use ortet_image::ImageConfig;
use ortet_store::Stack;
use uuid::Uuid;

use super::{Baseline, DEFAULT_TAG, LayerUse, SourceSettings};
use crate::error::{Error, Result};
use crate::model::snapshot::Snapshot;
use crate::{BuildInfo, BuildState, Failure, Size, TagInfo, random};

const MAX_BUILDS: usize = 1000;
pub(crate) const MAX_TAGS: usize = 100;

/// RAM snapshots kept for one build. One that makes way is made again if it is wanted.
const MAX_WARM: usize = 16;

/// What an imported snapshot has in place of its sandbox's id.
pub(crate) const IMPORTED: &str = "imported";

#[derive(Clone)]
pub(crate) struct Template {
    pub head: Head,
    /// Oldest first.
    pub builds: Vec<Build>,
}

#[derive(Clone)]
pub(crate) struct Head {
    pub id: String,
    pub team: String,
    pub name: Option<String>,
    pub public: bool,
    /// The other teams that may use it although it is not public.
    pub shared_with: BTreeSet<String>,
    pub is_snapshot: bool,
    pub created_at: Timestamp,
}

#[derive(Clone)]
pub(crate) struct Build {
    pub info: BuildInfo,
    pub min_free_disk_mib: Option<u64>,
    pub startup: Startup,
    /// Present once it is ready. Only a snapshot of a sandbox has memory here.
    pub image: Option<Snapshot>,
    /// RAM snapshots made from `image`, oldest first.
    pub warm: Vec<Warm>,
    /// In the outline of a template that only other nodes hold, this replaces `image` and `warm`.
    pub layers_elsewhere: Vec<LayerUse>,
    /// For a snapshot: the sandboxes and snapshots that it comes from, the first of them first.
    pub ancestors: Vec<String>,
    /// For a template that is named after an image's tag: the digest that the tag had.
    pub image_digest: Option<String>,
    /// For a snapshot: the settings of the sandbox that it was taken of.
    pub source: Option<SourceSettings>,
    /// For a snapshot: where that sandbox began. Only the owner's diffs read it.
    pub baseline: Option<Baseline>,
}

/// What runs in a freshly booted guest before its RAM is captured.
#[derive(Clone, Default)]
pub(crate) struct Startup {
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    /// Who runs them and where, if they were inherited. Otherwise the build's defaults hold.
    pub user: Option<String>,
    pub workdir: Option<String>,
}

impl Startup {
    pub(crate) fn is_empty(&self) -> bool {
        self.start_cmd.is_none() && self.ready_cmd.is_none()
    }

    /// These commands for a child template, which may have other defaults than `config`, theirs.
    pub(crate) fn inherited(&self, config: &ImageConfig) -> Self {
        let user = self.user.as_ref().or(config.user.as_ref()).map_or("root", |user| user);
        let workdir = self.workdir.as_ref().or(config.workdir.as_ref()).map_or("~", |path| path);
        Self { user: Some(user.into()), workdir: Some(workdir.into()), ..self.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct Warm {
    /// The kernel and agent that it was booted with.
    pub guest: String,
    pub snapshot: Snapshot,
    /// Whether another team's create caused it, so that it is not charged to the owner.
    pub for_others: bool,
}

/// Drops a build's oldest RAM snapshots beyond the limit, those of its own size last.
pub(crate) fn trim_warm<W>(warm: &mut Vec<W>, has_other_size: impl Fn(&W) -> bool) {
    while warm.len() > MAX_WARM {
        warm.remove(warm.iter().position(&has_other_size).unwrap_or(0));
    }
}

impl Head {
    pub(crate) fn is_shared(&self) -> bool {
        self.public || !self.shared_with.is_empty()
    }

    pub(crate) fn is_open_to(&self, team: &str) -> bool {
        self.team == team || self.public || self.shared_with.contains(team)
    }
}

impl Template {
    pub(crate) fn new(team: &str, name: Option<String>) -> Self {
        let head = Head {
            id: random::id(),
            team: team.to_owned(),
            name,
            public: false,
            shared_with: BTreeSet::new(),
            is_snapshot: false,
            created_at: Timestamp::now(),
        };
        Self { head, builds: Vec::new() }
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = &Stack> {
        self.builds.iter().flat_map(Build::stacks)
    }

    /// Spares the layers of built disks, and of their RAM snapshots, from compaction. Snapshots
    /// of sandboxes are not spared, as they are what makes a stack deep.
    pub(crate) fn mark_shared(&self) {
        let built = self.builds.iter().filter(|build| build.info.sandbox_id.is_none());
        built.flat_map(Build::stacks).for_each(Stack::mark_shared);
    }

    /// See [`Snapshot::mark_memory`].
    pub(crate) fn mark_memory(&self) {
        for build in &self.builds {
            let warm = build.warm.iter().map(|warm| &warm.snapshot);
            build.image.iter().chain(warm).for_each(Snapshot::mark_memory);
        }
    }

    /// A template whose builds have all failed is kept only so that their logs can be read.
    pub(crate) fn exists(&self) -> bool {
        self.builds.iter().any(|build| build.info.state != BuildState::Failed)
    }

    pub(crate) fn build(&self, id: Uuid) -> Result<&Build> {
        self.builds.iter().find(|build| build.info.id == id).ok_or_else(|| no_build(id))
    }

    pub(crate) fn build_mut(&mut self, id: Uuid) -> Result<&mut Build> {
        self.builds.iter_mut().find(|build| build.info.id == id).ok_or_else(|| no_build(id))
    }

    /// Adds a build that waits for its plan.
    pub(crate) fn add_build(&mut self, tags: Vec<String>, size: Size) -> Result<&mut Build> {
        if self.builds.len() >= MAX_BUILDS {
            return Err(Error::Conflict(format!(
                "this name has {MAX_BUILDS} builds and snapshots, which is the limit; delete \
                 some, or use another name"
            )));
        }
        let now = Timestamp::now();
        let info = BuildInfo {
            id: Uuid::new_v4(),
            template_id: self.head.id.clone(),
            state: BuildState::Waiting,
            failure: None,
            tags,
            size,
            ceiling: Default::default(),
            disk_mib: 0,
            runtime: None,
            sandbox_id: None,
            created_at: now,
            updated_at: now,
        };
        let startup = Startup::default();
        let build = Build {
            info,
            min_free_disk_mib: None,
            startup,
            image: None,
            warm: Vec::new(),
            layers_elsewhere: Vec::new(),
            ancestors: Vec::new(),
            image_digest: None,
            source: None,
            baseline: None,
        };
        Ok(self.builds.push_mut(build))
    }

    /// The build with this id or tag. A ready build goes on serving its tag during a rebuild.
    pub(crate) fn find(&self, tag: &str) -> Option<&Build> {
        if let Ok(id) = Uuid::try_parse(tag) {
            return self.build(id).ok();
        }
        let tagged = self.builds.iter().filter(|build| build.info.tags.iter().any(|t| t == tag));
        tagged.max_by_key(|build| match build.info.state {
            BuildState::Ready => 3,
            BuildState::Building => 2,
            BuildState::Waiting => 1,
            BuildState::Failed => 0,
        })
    }

    pub(crate) fn tags(&self) -> Vec<TagInfo> {
        let mut tags: Vec<_> = self.builds.iter().flat_map(|build| &build.info.tags).collect();
        tags.sort();
        tags.dedup();
        let named = tags.into_iter().filter_map(|tag| Some((tag, &self.find(tag)?.info)));
        named
            .filter(|(_, build)| build.state != BuildState::Failed)
            .map(|(tag, b)| TagInfo { tag: tag.clone(), build_id: b.id, created_at: b.created_at })
            .collect()
    }

    /// Makes a build ready. It takes its tags from older builds, and leaves them to newer ones
    /// that finished first.
    pub(crate) fn finish(&mut self, id: Uuid, image: Snapshot) -> Result<()> {
        let build = self.build_mut(id)?;
        build.info.disk_mib = image.disk_mib();
        build.image = Some(image);
        build.set_state(BuildState::Ready);
        let mut taken = Vec::new();
        for build in self.builds.iter_mut().rev().filter(|b| b.info.state == BuildState::Ready) {
            build.info.tags.retain(|tag| !taken.contains(tag));
            taken.extend(build.info.tags.clone());
        }
        Ok(())
    }

    /// Deletes one build. If that leaves no tag, the other builds go too, except for snapshots
    /// and a dataset's versions: each of those stays until it is deleted itself.
    pub(crate) fn delete(&mut self, id: Uuid) -> Result<()> {
        // Withdrawing a build that never began must not cost the template its older ones.
        let withdrawn = self.build(id)?.info.state == BuildState::Waiting;
        self.builds.retain(|build| build.info.id != id);
        if self.head.dataset_name().is_some() {
            self.tag_newest_as_default();
        } else if !withdrawn && self.tags().is_empty() {
            self.builds.retain(|build| build.info.sandbox_id.is_some());
        }
        Ok(())
    }

    /// Keeps a dataset's bare name for the newest version that is left.
    fn tag_newest_as_default(&mut self) {
        let is_ready = |build: &Build| build.info.state == BuildState::Ready;
        if !self.find(DEFAULT_TAG).is_some_and(is_ready)
            && let Some(newest) = self.builds.iter_mut().rfind(|build| is_ready(build))
        {
            newest.info.tags.push(DEFAULT_TAG.into());
        }
    }

    /// Takes tags from the ready builds that hold them, and says whether any did.
    pub(crate) fn untag(&mut self, tags: &[String]) -> bool {
        let mut any = false;
        for build in self.builds.iter_mut().filter(|b| b.info.state == BuildState::Ready) {
            any |= build.info.tags.iter().any(|tag| tags.contains(tag));
            build.info.tags.retain(|tag| !tags.contains(tag));
        }
        any
    }
}

impl Build {
    pub(crate) fn stacks(&self) -> impl Iterator<Item = &Stack> {
        let warm = self.warm.iter().map(|warm| &warm.snapshot);
        self.image.iter().chain(warm).flat_map(Snapshot::stacks).chain(self.baseline_stacks())
    }

    pub(crate) fn baseline_stacks(&self) -> impl Iterator<Item = &Stack> {
        self.baseline.iter().flat_map(|baseline| baseline.state.stacks())
    }

    pub(crate) fn set_state(&mut self, state: BuildState) {
        (self.info.state, self.info.updated_at) = (state, Timestamp::now());
    }

    pub(crate) fn fail(&mut self, failure: Failure) {
        self.info.failure = Some(failure);
        self.set_state(BuildState::Failed);
    }

    pub(crate) fn add_warm(&mut self, warm: Warm) {
        self.warm.push(warm);
        trim_warm(&mut self.warm, |warm| warm.snapshot.layout.size != self.info.size);
    }
}

fn no_build(id: Uuid) -> Error {
    Error::NotFound(format!("build {id} was not found"))
}

#[cfg(test)]
mod tests {
    use ortet_image::Built;

    use super::*;

    const SIZE: Size = Size { vcpus: 1, memory_mib: 256 };

    fn add(template: &mut Template, tags: &[&str]) -> Uuid {
        template.add_build(tags.iter().map(|&tag| tag.into()).collect(), SIZE).unwrap().info.id
    }

    fn finish(template: &mut Template, id: Uuid) {
        let image = Snapshot::of_disk(Built::default(), SIZE, crate::RuntimeName::Vm);
        template.finish(id, image).unwrap();
    }

    fn named(template: &Template, tag: &str) -> Uuid {
        template.find(tag).unwrap().info.id
    }

    #[test]
    fn the_old_build_serves_a_tag_until_the_new_one_is_ready() {
        let mut template = Template::new("a", None);
        let old = add(&mut template, &["default", "v1"]);
        assert_eq!(template.tags().len(), 2, "tags are listed from the start of a build");
        finish(&mut template, old);
        let new = add(&mut template, &["default"]);
        assert_eq!(named(&template, "default"), old);
        finish(&mut template, new);
        assert_eq!((named(&template, "default"), named(&template, "v1")), (new, old));
        assert_eq!(named(&template, &old.to_string()), old);
    }

    #[test]
    fn a_slow_older_build_does_not_take_the_tag_back() {
        let mut template = Template::new("a", None);
        let (old, new) = (add(&mut template, &["default"]), add(&mut template, &["default"]));
        finish(&mut template, new);
        finish(&mut template, old);
        assert_eq!(named(&template, "default"), new);
        assert!(template.build(old).unwrap().info.tags.is_empty());
    }

    #[test]
    fn other_teams_sizes_neither_evict_the_default_nor_are_charged_to_the_owner() {
        let parts = crate::testing::Parts::new();
        let mut template = Template::new("a", None);
        let id = add(&mut template, &["default"]);
        finish(&mut template, id);
        let build = template.build_mut(id).unwrap();
        for more in 0..40 {
            let mut snapshot = build.image.clone().unwrap();
            snapshot.disks = vec![parts.stack(b"a boot's writes")];
            snapshot.layout.size.memory_mib += more;
            build.add_warm(Warm { guest: String::new(), snapshot, for_others: more > 0 });
        }
        assert_eq!(build.warm[0].snapshot.layout.size, SIZE);
        let charged = template.layers().filter(|layer| layer.is_charged);
        assert_eq!((template.layers().count(), charged.count()), (MAX_WARM, 1));
    }

    #[test]
    fn a_template_whose_only_build_failed_does_not_exist() {
        let mut template = Template::new("a", None);
        let id = add(&mut template, &["default"]);
        template.build_mut(id).unwrap().fail(Failure {
            message: "no".into(),
            step: None,
            platform_cause: None,
        });
        assert!(!template.exists());
        assert!(template.tags().is_empty());
    }
}
