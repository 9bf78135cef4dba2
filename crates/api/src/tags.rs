//! E2B's views of the tags that name a ready build.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The reply to `GET /templates/{ref}/tags/count`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TagCount {
    /// How many tags name a ready build.
    pub total: u64,
}

/// The query of `GET /templates/{ref}/tags/exists`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct TagQuery {
    /// The tag.
    pub tag: String,
}

/// The reply to `GET /templates/{ref}/tags/exists`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TagExists {
    /// Whether it names a ready build.
    pub exists: bool,
    /// The tag as it is stored.
    pub normalized_tag: String,
}

/// A tag's build. ortet keeps only the present one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TagAssignment {
    /// The same for as long as the tag names this build.
    pub assignment_id: Uuid,
    /// The build.
    pub build_id: Uuid,
    /// When the build was asked for, since ortet does not note when a tag was moved.
    pub assigned_at: Timestamp,
    /// When the build was asked for.
    pub build_created_at: Timestamp,
    /// When it became ready.
    pub build_finished_at: Timestamp,
}

/// The reply to `GET /templates/{ref}/tags/{tag}/assignments`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TagAssignments {
    /// One, or none if the tag names no ready build.
    pub data: Vec<TagAssignment>,
    /// Always `null`.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub next_cursor: Option<String>,
}

/// An order of tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum TagOrder {
    /// By the time of their build, oldest first.
    LatestAsc,
    /// The same, newest first.
    LatestDesc,
    /// By name.
    NameAsc,
    /// By name, backwards.
    NameDesc,
}

/// The query of `GET /templates/{ref}/tags/groups`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct TagGroupsQuery {
    /// The page's size: 1 to 100, and 25 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags_limit: Option<u32>,
    /// The last page's `nextCursor`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags_cursor: Option<String>,
    /// Only tags that contain this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub search: Option<String>,
    /// By default, `latest_desc`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sort: Option<TagOrder>,
}

/// A tag with its build.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TagGroup {
    /// Its name.
    pub tag: String,
    /// Always one.
    pub assignments: Vec<TagAssignment>,
    /// Always false.
    pub has_more: bool,
}

/// The reply to `GET /templates/{ref}/tags/groups`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TagGroups {
    /// A page.
    pub tags: Vec<TagGroup>,
    /// The `tagsCursor` of the next page, if there is one.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub next_cursor: Option<String>,
}
