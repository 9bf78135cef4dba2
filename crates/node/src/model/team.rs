//! The operator's team.

/// The operator's team. Every team can name its public templates, such as `base`, without a prefix.
pub const ADMIN_TEAM: &str = "admin";
