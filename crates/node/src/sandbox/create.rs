//! New sandboxes: from a template, from images, or from another sandbox.

use std::collections::HashSet;
use std::path::{Component, Path};
use std::sync::Arc;
use std::time::Duration;

use super::fresh::FreshSource;
use super::launch::Order;
use crate::error::{Error, Result, to_completion};
use crate::events::{Event, EventKind};
use crate::meters::Operation;
use crate::snapshot::{Mount, Snapshot};
use crate::templates::WHY_TRUST_MATTERS;
use crate::{
    AttachedDrive, Child, ColdStart, Create, Fork, MAX_DRIVES, MAX_FORKS, Node, RuntimeName,
    SandboxInfo, Settings, StartingState, lineage,
};

/// The least time that a child inherits: E2B's default for a fork.
const LEAST_TIME: Duration = Duration::from_secs(15);
/// The same if its parent is paused or is being graded, which may be because its time ran out.
const LEAST_TIME_AFTERWARDS: Duration = Duration::from_secs(300);

/// Where a new sandbox comes from.
#[derive(Clone)]
pub(crate) struct Descent {
    pub team: String,
    pub template_id: String,
    pub alias: Option<String>,
    pub parent: Option<String>,
    pub ancestors: Vec<String>,
    pub start: Option<StartingState>,
}

impl Node {
    /// Starts a sandbox from a template, a snapshot or an image name, and returns once its agent
    /// answers. Waits for a template that is still building.
    pub async fn create(
        &self,
        team: &str,
        template: &str,
        mut request: Create,
    ) -> Result<Arc<SandboxInfo>> {
        self.check_new(team, &request.settings)?;
        let start = self.startable(team, template, request.size, request.runtime).await?;
        start.source.hand_down(&mut request);
        let descent = Descent {
            start: Some(StartingState::of_build(template, &start)),
            team: team.to_owned(),
            template_id: start.template_id,
            alias: start.name,
            parent: None,
            ancestors: start.ancestors,
        };
        let Create { settings, timeout, repeat, .. } = request;
        self.launch(Order { descent, from: start.snapshot, settings, timeout, repeat }).await
    }

    /// Boots a sandbox straight from images, leaving no template behind.
    pub async fn create_cold(
        &self,
        team: &str,
        images: ColdStart,
        request: Create,
    ) -> Result<Arc<SandboxInfo>> {
        self.check_new(team, &request.settings)?;
        let size = self.size(request.size, self.default_size())?;
        let mounts = mounts(&images.drives)?;
        let root_size = self.disk_size(images.disk_mib, None)?;
        let runtime = match request.runtime {
            None => self.template_runtime(team, &images.image).await,
            chosen => chosen,
        };
        let runtime = self.runtime_for(team, runtime)?;
        let root = self.pull(team, &images.image, images.credentials, root_size, runtime).await?;
        let mut snapshot = Snapshot::of_disk(root, size, runtime);
        snapshot.layout.mounts = mounts;
        for drive in images.drives {
            let disk_size = self.disk_size(None, drive.read_only.then_some(0))?;
            let built =
                self.pull(team, &drive.image, drive.credentials, disk_size, runtime).await?;
            snapshot.layout.trusted &= built.trusted;
            snapshot.disks.push(built.disk);
        }
        let (team, template_id) = (team.to_owned(), images.image);
        let start = Some(StartingState::of_images(&template_id, &snapshot));
        let descent =
            Descent { team, template_id, alias: None, parent: None, ancestors: Vec::new(), start };
        let Create { settings, timeout, repeat, .. } = request;
        self.launch(Order { descent, from: Arc::new(snapshot), settings, timeout, repeat }).await
    }

    /// Captures a sandbox once and starts children from that. The parent goes on as it was, and
    /// each child succeeds or fails by itself. They have the parent's settings, as `adjust` leaves them.
    pub async fn fork(
        &self,
        team: &str,
        id: &str,
        request: Fork,
        adjust: impl Fn(&mut Settings),
    ) -> Result<Vec<Result<Child>>> {
        let Fork { count, timeout, disk_only, fresh, runtime, repeat } = request;
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!("count is {count}; it must be 1 to {MAX_FORKS}")));
        }
        self.check_storage(team)?;
        let is_fresh = fresh.is_some();
        let (captured, parent) = self
            .ask(team, id, move |actor| {
                Box::pin(async move {
                    actor.node.check_fork_runtime(&actor.info, runtime, disk_only, is_fresh)?;
                    let captured = match is_fresh {
                        true => None,
                        false => Some(actor.clone_source(disk_only, Operation::Fork).await?.0),
                    };
                    Ok((captured, actor.info.clone()))
                })
            })
            .await?;
        let mut settings = parent.settings.clone();
        adjust(&mut settings);
        self.check_new(team, &settings)?;
        let least =
            if is_fresh || parent.paused.is_some() { LEAST_TIME_AFTERWARDS } else { LEAST_TIME };
        let timeout = timeout.unwrap_or_else(|| parent.time_left().max(least));
        let runtime = runtime.unwrap_or(parent.runtime);
        let (snapshot, start, how) = match captured {
            Some(mut snapshot) => {
                snapshot.layout.runtime = runtime;
                (snapshot, parent.start.clone(), String::new())
            }
            None => {
                let source = self.fresh_source(parent.clone(), fresh.unwrap_or_default(), runtime);
                let FreshSource { snapshot, start, detail } = Box::pin(source).await?;
                let inherited = start.build().and_then(|build| self.source_settings(team, build));
                inherited.inspect(|inherited| inherited.hand_down_env(&mut settings));
                (snapshot, Some(start), format!(", {detail}"))
            }
        };
        let descent = Descent {
            team: parent.team.clone(),
            template_id: parent.template_id.clone(),
            alias: parent.alias.clone(),
            parent: Some(parent.id.clone()),
            ancestors: lineage::below(&parent.ancestors, &parent.id),
            start,
        };
        let node = self.clone();
        let order = Order { descent, from: Arc::new(snapshot), settings, timeout, repeat };
        // The event says what became of the fork, even if nobody waits for it.
        to_completion(async move {
            let children = node.launch_children(order, count).await;
            let started = children.iter().flatten().count();
            if started > 0 {
                let detail = format!("into {started}{how}");
                node.note(&parent, Event::asked(EventKind::Forked, detail)).await;
            }
            let mut errors = children.iter().filter_map(|child| child.as_ref().err());
            if let Some(error) = errors.find(|error| error.cause().is_some()) {
                let error = match error {
                    // A fresh child runs the starting state's kernel, and not its parent's.
                    Error::GuestUnresponsive(why) if is_fresh => super::fresh::unknown_cause(why),
                    error => error.clone(),
                };
                node.note_failure(&parent, "a fork", &error).await;
            }
            Ok(children)
        })
        .await
    }

    /// Refuses, ahead of any capture, children that could not start on the runtime `chosen`.
    fn check_fork_runtime(
        &self,
        parent: &SandboxInfo,
        chosen: Option<RuntimeName>,
        disk_only: bool,
        is_fresh: bool,
    ) -> Result<()> {
        let (id, own, runtime) = (&parent.id, parent.runtime, chosen.unwrap_or(parent.runtime));
        // In a cluster, children go to a node that allows their runtime.
        if self.cluster().is_none() {
            self.runtime_rules().check(&parent.team, runtime)?;
        }
        if is_fresh || runtime == own {
            return Ok(());
        }
        if runtime == RuntimeName::Process {
            return Err(Error::Invalid(format!(
                "{WHY_TRUST_MATTERS}, and sandbox {id:?} has run in a VM. Fork it on the vm \
                 runtime, or take its files into a fresh fork"
            )));
        }
        if !disk_only && parent.paused.is_none_or(|paused| !paused.disk_only) {
            return Err(Error::Invalid(format!(
                "only the {own} runtime can restore the memory of sandbox {id:?}; a fork with \
                 memory set to false (--disk-only) can start on the {runtime} runtime"
            )));
        }
        Ok(())
    }

    async fn launch_children(&self, order: Order, count: u32) -> Vec<Result<Child>> {
        let order = Arc::new(order);
        let launched = self.launch_many(order.clone(), count).await;
        let mut children = launched.unwrap_or_else(|error| vec![Err(error); count as usize]);
        self.spread(&order, &mut children).await;
        if let Some(repeat) = &order.repeat
            && children.iter().flatten().any(|child| child.node != self.0.id)
        {
            let receipt = repeat.receipt(&order.descent.team, children.iter().flatten());
            if let Err(error) = self.0.db.write(vec![receipt]).await {
                tracing::warn!(%error, "a fork's receipt lacks the children on other nodes");
            }
        }
        children
    }

    fn check_new(&self, team: &str, settings: &Settings) -> Result<()> {
        settings.egress.validate().map_err(|error| Error::Invalid(error.to_string()))?;
        if settings.auto_resume && settings.auto_pause_disk_only {
            return Err(Error::Invalid(
                "auto-resume needs the sandbox's memory, so it cannot go with a disk-only auto-pause"
                    .into(),
            ));
        }
        self.check_storage(team)
    }
}

/// Where each drive goes in the guest.
pub(crate) fn mounts(drives: &[AttachedDrive]) -> Result<Vec<Mount>> {
    const RESERVED: [&str; 3] = ["/dev", "/proc", "/sys"];
    if drives.len() > MAX_DRIVES {
        let count = drives.len();
        return Err(Error::Invalid(format!("{count} attached drives; the limit is {MAX_DRIVES}")));
    }
    let mut ids = HashSet::new();
    let mut mounts: Vec<Mount> = Vec::new();
    for AttachedDrive { id, read_only, mount_path, .. } in drives {
        let refuse = |why: &str| Err(Error::Invalid(format!("attached drive {id:?}: {why}")));
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        if !(1..=64).contains(&id.len()) || !id.chars().all(plain) {
            return refuse("its id must be 1 to 64 letters, digits, '_' or '-'");
        }
        if !ids.insert(id) {
            return refuse("its id is used twice");
        }
        let text = mount_path.clone().unwrap_or_else(|| format!("/mnt/{id}"));
        let path = Path::new(&text);
        let climbs = path.components().any(|part| part == Component::ParentDir);
        if !path.is_absolute() || climbs || text.len() > 1024 || text.contains('\0') {
            return refuse("its mount path must be absolute, without '..', and at most 1024 bytes");
        }
        if path.parent().is_none() || RESERVED.iter().any(|reserved| path.starts_with(reserved)) {
            return refuse("it cannot be mounted on /, or under /dev, /proc or /sys");
        }
        if mounts.iter().any(|m| path.starts_with(&m.path) || Path::new(&m.path).starts_with(path))
        {
            return refuse("its mount path overlaps another drive's");
        }
        mounts.push(Mount { path: text, read_only: *read_only });
    }
    Ok(mounts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drive(id: &str, path: Option<&str>) -> AttachedDrive {
        let mount_path = path.map(str::to_owned);
        AttachedDrive {
            id: id.into(),
            image: "x".into(),
            credentials: None,
            read_only: true,
            mount_path,
        }
    }

    #[test]
    fn a_drive_without_a_path_goes_under_mnt() {
        let mounts = mounts(&[drive("data", None), drive("b", Some("/devices"))]).unwrap();
        assert_eq!([&mounts[0].path, &mounts[1].path], ["/mnt/data", "/devices"]);
    }

    #[test]
    fn drives_that_would_hide_each_other_or_the_system_are_refused() {
        for path in ["/", "//", "data", "/a/../proc", "/proc/x", "/mnt", "/mnt/a/b", "/mnt/a/"] {
            assert!(mounts(&[drive("a", None), drive("b", Some(path))]).is_err(), "{path}");
        }
        assert!(mounts(&[drive("a", None), drive("a", Some("/x"))]).is_err());
        assert!(mounts(&[drive("../a", None)]).is_err());
    }
}
