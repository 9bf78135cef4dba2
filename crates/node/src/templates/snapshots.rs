//! Builds that are snapshots of sandboxes: filing them, and finding them again.

use jiff::{SignedDuration, Timestamp};
use ortet_store::Digest;
use uuid::Uuid;

use super::Templates;
use crate::catalog::{BASE, OwnName, Target};
use crate::error::{Error, Result};
use crate::model::family::{self, Member};
use crate::model::snapshot::{Snapshot, sync_stacks};
use crate::model::{Build, DEFAULT_TAG, Head, LayerUse, SourceSettings, Template};
use crate::{ADMIN_TEAM, IdempotencyKey, MemberState, SandboxInfo, SnapshotInfo};

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// Where a snapshot is to be filed.
pub(crate) struct NewSnapshot {
    team: String,
    name: Option<OwnName>,
    /// The ids that a request with this `Idempotency-Key` gives its snapshot today and gave it
    /// yesterday. So a repeat finds the snapshot, and a key that has expired makes a new one.
    ids: Vec<Uuid>,
}

impl NewSnapshot {
    pub(crate) fn parse(
        team: &str,
        name: Option<&str>,
        idempotency_key: Option<&IdempotencyKey>,
    ) -> Result<Self> {
        let today = Timestamp::now().as_second() / DAY.as_secs();
        let ids = idempotency_key.into_iter().flat_map(|IdempotencyKey { key, request }| {
            [today, today - 1].map(|day| {
                let hash = Digest::of(format!("{team}/{key}/{request}/{day}"));
                uuid::Builder::from_random_bytes(hash.0.as_chunks().0[0]).into_uuid()
            })
        });
        let name = name.map(|name| OwnName::parse(team, name)).transpose()?;
        Ok(Self { team: team.into(), name, ids: ids.collect() })
    }
}

fn name_is_shared(head: &Head) -> Error {
    Error::Conflict(format!(
        "{:?} is a shared or public template, and other teams would get this sandbox's files and \
         memory from it. Use another name, or unshare the template first",
        head.name.as_deref().unwrap_or_default()
    ))
}

fn describe_snapshot(template: &Template, build: &Build) -> Option<SnapshotInfo> {
    let head = &template.head;
    let tags = &build.info.tags;
    let names: Vec<_> = (head.name.iter())
        .flat_map(|name| tags.iter().map(move |tag| format!("{}/{name}:{tag}", head.team)))
        .collect();
    let id = match &head.name {
        Some(name) => format!("{}/{name}:{}", head.team, build.info.id),
        // A template without a name can get no second build.
        None => format!("{}:{DEFAULT_TAG}", head.id),
    };
    Some(SnapshotInfo {
        id,
        names,
        sandbox_id: build.info.sandbox_id.clone()?,
        created_at: build.info.created_at,
        cost: None,
        metadata: build.source.as_ref().map(|it| it.metadata.clone()).unwrap_or_default(),
    })
}

impl Templates {
    /// The team's snapshots, newest first; only those of one sandbox, name or id if that is given.
    pub async fn snapshots(
        &self,
        team: &str,
        sandbox_id: Option<&str>,
        name: Option<&str>,
    ) -> Result<Vec<SnapshotInfo>> {
        match name {
            Some(name) => self.look_for(team, name).await?,
            None => self.prepare_list().await?,
        }
        let (templates, tag) = match name.map(|name| self.catalog.lookup(team, name)) {
            None => (self.catalog.listed(|owner| owner == team), None),
            Some(Ok((template, tag))) => (vec![template], tag),
            Some(Err(_)) => return Ok(Vec::new()),
        };
        let mut found = Vec::new();
        for template in templates.iter().filter(|template| template.head.team == team) {
            let builds = match &tag {
                Some(tag) => template.find(tag).map(std::slice::from_ref).unwrap_or_default(),
                None => &template.builds,
            };
            found.extend(builds.iter().filter_map(|build| describe_snapshot(template, build)));
        }
        found.retain(|snapshot| sandbox_id.is_none_or(|id| snapshot.sandbox_id == id));
        found.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.created_at));
        Ok(found)
    }

    /// The team's snapshots, as members of their families.
    pub(crate) fn snapshot_members(&self, team: &str) -> Vec<Member> {
        let own = self.catalog.listed(|owner| owner == team);
        let member = |template: &Template, build: &Build| {
            Some(Member {
                key: build.info.id.to_string(),
                id: describe_snapshot(template, build)?.id,
                state: MemberState::Stored,
                since: build.info.created_at,
                ended_at: None,
                ancestors: build.ancestors.clone(),
                metadata: build.source_for(team, &template.head).metadata,
                layers: LayerUse::sizes(build.layers()),
            })
        };
        own.iter().flat_map(|it| it.builds.iter().filter_map(|build| member(it, build))).collect()
    }

    /// The snapshot that an earlier try of the same request made, once it is published.
    pub(crate) async fn made_earlier(&self, new: &NewSnapshot) -> Result<Option<SnapshotInfo>> {
        // The name may be one that only other nodes have used so far.
        if let Some(OwnName { name, .. }) = &new.name {
            self.look_briefly_for(&new.team, &format!("{}/{name}", new.team)).await;
        }
        let find = |&id| {
            let all = self.catalog.all();
            let found = all.iter().find_map(|it| describe_snapshot(it, it.build(id).ok()?));
            found.filter(|snapshot| Timestamp::now().duration_since(snapshot.created_at) < DAY)
        };
        let found = new.ids.iter().find_map(find);
        if let Some(snapshot) = &found {
            self.publish_snapshot(&new.team, &snapshot.id).await?;
        }
        Ok(found)
    }

    /// Returns once a snapshot that was just stored is durable in the repository, if there is one.
    pub(crate) async fn publish_snapshot(&self, team: &str, reference: &str) -> Result<()> {
        let Ok((template, _)) = self.catalog.lookup(team, reference) else { return Ok(()) };
        self.publish(&template.head.id).await.map_err(|error| {
            let message = format!("snapshot {reference} is only on this node so far: {error}");
            Error::of_storage(&error, message)
        })?;
        // Publishing drops a snapshot whose name another node turns out to have shared.
        match self.catalog.lookup(team, reference) {
            Ok((now, Some(tag))) if now.head.is_shared() && now.find(&tag).is_none() => {
                Err(name_is_shared(&now.head))
            }
            _ => Ok(()),
        }
    }

    /// Makes a capture of `source` durable and files it as a ready build.
    pub(crate) async fn keep_snapshot_of(
        &self,
        source: &SandboxInfo,
        new: NewSnapshot,
        snapshot: Snapshot,
    ) -> Result<SnapshotInfo> {
        let baseline = source.baseline(&self.layers);
        if let Some(baseline) = &baseline {
            sync_stacks(&self.layers, baseline.state.stacks().to_vec()).await?;
        }
        let describe = |build: &mut Build| {
            build.baseline = baseline;
            build.info.sandbox_id = Some(source.id.clone());
            build.ancestors = family::below(&source.ancestors, &source.id);
            build.source = Some(SourceSettings::of(&source.settings));
        };
        self.keep_snapshot(new, snapshot, describe).await
    }

    /// `describe` must say which sandbox it comes from.
    pub(crate) async fn keep_snapshot(
        &self,
        NewSnapshot { team, name, ids }: NewSnapshot,
        snapshot: Snapshot,
        describe: impl FnOnce(&mut Build),
    ) -> Result<SnapshotInfo> {
        snapshot.sync(&self.layers).await?;
        let id = ids.first().copied();
        let (name, tag) = name.map_or((None, None), |own| (Some(own.name), own.tag));
        let add = |template: &mut Template| {
            if let Some(build) = id.and_then(|id| template.build(id).ok()) {
                return Ok(describe_snapshot(template, build).expect("the build is a snapshot"));
            }
            let Head { team, name, .. } = &template.head;
            let is_base = team == ADMIN_TEAM && name.as_deref() == Some(BASE);
            // A `base` that is not built yet will be public.
            if template.head.is_shared() || is_base && !template.exists() {
                return Err(name_is_shared(&template.head));
            }
            template.head.is_snapshot |= template.builds.is_empty();
            let tags = vec![tag.unwrap_or_else(|| DEFAULT_TAG.into())];
            let build = template.add_build(tags, snapshot.layout.size)?;
            build.info.id = id.unwrap_or(build.info.id);
            build.info.runtime = Some(snapshot.layout.runtime);
            describe(build);
            let id = build.info.id;
            template.finish(id, snapshot)?;
            let described = describe_snapshot(template, template.build(id)?);
            Ok(described.expect("the build is a snapshot"))
        };
        self.catalog.change(Target::Named(&team, name.as_deref()), add).await
    }
}
