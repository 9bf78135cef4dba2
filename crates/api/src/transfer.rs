//! Snapshots and files that leave a node, or come to one.

use serde::{Deserialize, Serialize};

/// An image that was written to a registry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct PushedImage {
    /// Its full name.
    pub image: String,
    /// The digest of its manifest.
    pub digest: String,
}

/// The body of `POST /templates/{ref}/export`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ExportRequest {
    /// Whether its RAM goes too, with its processes and its secrets. A snapshot that has RAM needs this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// Give a plain OCI image with this `name[:tag]`, in place of a file that a node imports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

/// The query of `POST /snapshots/import`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
pub struct ImportQuery {
    /// A name to create sandboxes by. Reusing one points it at the new snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// The body of `POST /sandboxes/{id}/download`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DownloadRequest {
    /// A file or folder. A relative path starts at the user's home.
    pub path: String,
    /// That user; by default the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
}
