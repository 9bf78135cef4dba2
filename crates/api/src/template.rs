//! Templates and their tags. A reference to one is its id or `[team/]name[:tag]`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{BuildStatus, Runtime};

/// A template in a list, with the sizes of its default build.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Template {
    /// Its id.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build that its `default` tag names, else its newest.
    #[serde(rename = "buildID")]
    pub build_id: Uuid,
    /// vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// The disk's size in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    /// Whether every team may use it.
    pub public: bool,
    /// Its names, without the team.
    pub aliases: Vec<String>,
    /// Its names.
    pub names: Vec<String>,
    /// When it was made.
    pub created_at: Timestamp,
    /// When it last changed.
    pub updated_at: Timestamp,
    /// Always `null`: keys belong to teams, not people.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub created_by: Option<TeamUser>,
    /// When a sandbox was last made from it.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub last_spawned_at: Option<Timestamp>,
    /// How many sandboxes were made from it.
    pub spawn_count: u64,
    /// How many builds it has had.
    pub build_count: u64,
    /// The version of E2B's envd whose protocol the guest agent speaks.
    pub envd_version: String,
    /// The runtime of sandboxes that ask for none, unless that is left to the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// The state of the build named here.
    pub build_status: BuildStatus,
    /// The most that its sandboxes may ask for.
    #[serde(flatten)]
    pub ceiling: crate::SizeCeiling,
}

/// The reply to `GET /v2/templates/{ref}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateDetail {
    /// Its id.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Its names.
    pub names: Vec<String>,
    /// Whether every team may use it.
    pub public: bool,
    /// When it was made.
    pub created_at: Timestamp,
    /// When it last changed.
    pub updated_at: Timestamp,
    /// Always `null`: keys belong to teams, not people.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub created_by: Option<TeamUser>,
    /// When a sandbox was last made from it.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub last_spawned_at: Option<Timestamp>,
    /// How many sandboxes were made from it.
    pub spawn_count: u64,
    /// How many builds it has had.
    pub build_count: u64,
    /// Whether the node provides it, as it does `base`.
    pub is_default: bool,
    /// The state of its default build, else of its newest.
    pub build_status: BuildStatus,
    /// The build that its `default` tag names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_build: Option<TemplateBuild>,
    /// The teams that it is shared with. Only its owner is told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_with: Vec<String>,
}

/// A person with an E2B account.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TeamUser {
    /// The account's id.
    pub id: Uuid,
    /// Its address.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub email: Option<String>,
}

/// One build of a template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateBuild {
    /// Its id, which also works as a tag.
    #[serde(rename = "buildID")]
    pub build_id: Uuid,
    /// How far it has come.
    pub status: BuildStatus,
    /// When it was asked for.
    pub created_at: Timestamp,
    /// When it last changed.
    pub updated_at: Timestamp,
    /// vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// The tags that name it.
    pub tags: Vec<String>,
    /// The most that its sandboxes may ask for.
    #[serde(flatten)]
    pub ceiling: crate::SizeCeiling,
    /// The runtime of sandboxes that ask for none, unless that is left to the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// When it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// The disk's size in MiB, once it is ready.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u64>,
    /// The version of E2B's envd whose protocol the guest agent speaks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_version: Option<String>,
}

/// The query of `GET /templates` and `GET /v2/templates`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct TemplateQuery {
    /// The last page's `X-Next-Token`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_token: Option<String>,
    /// The page's size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
}

/// The query of `GET /templates/{ref}/builds`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct BuildQuery {
    /// Only builds in one of these states, joined by commas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub statuses: Option<String>,
    /// Only builds with one of these tags, joined by commas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<String>,
    /// The last page's `X-Next-Token`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_token: Option<String>,
    /// The page's size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
}

/// The reply to `GET /templates/aliases/{name}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateAlias {
    /// The template with that name.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Whether every team may use it.
    pub public: bool,
}

/// The body of `PATCH /v2/templates/{ref}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateUpdate {
    /// Whether every team may use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public: Option<bool>,
    /// The teams that may use it even if it is not public, in place of those that could.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_with: Option<Vec<String>>,
    /// With either of those: share even a snapshot's RAM and deleted files, which may hold secrets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_memory: Option<bool>,
}

/// The reply to `PATCH /v2/templates/{ref}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateNames {
    /// The template's names.
    pub names: Vec<String>,
}

/// The body of `POST /templates/tags`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct AssignTags {
    /// The build to tag, as `name[:tag]`.
    pub target: String,
    /// The tags to point at it.
    pub tags: Vec<String>,
}

/// The reply to `POST /templates/tags`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct AssignedTags {
    /// The tags that were set.
    pub tags: Vec<String>,
    /// The build that they name.
    #[serde(rename = "buildID")]
    pub build_id: Uuid,
}

/// The body of `DELETE /templates/tags`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct DeleteTags {
    /// The template.
    pub name: String,
    /// The tags to remove; not `default`.
    pub tags: Vec<String>,
}

/// A tag, in the reply to `GET /templates/{ref}/tags`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateTag {
    /// Its name.
    pub tag: String,
    /// The build that it names.
    #[serde(rename = "buildID")]
    pub build_id: Uuid,
    /// When it was pointed there.
    pub created_at: Timestamp,
}

/// The largest size that the sandboxes of a template may ask for, where its build has set one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SizeCeiling {
    /// vCPUs.
    #[serde(rename = "maxCpuCount", skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
}

/// The reply to `GET /templates/{ref}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateWithBuilds {
    /// What a list shows, as keys of the same object.
    #[serde(flatten)]
    pub template: Template,
    /// Whether the node provides it, as it does `base`.
    pub is_default: bool,
    /// A page of its builds, newest first.
    pub builds: Vec<TemplateBuild>,
}
