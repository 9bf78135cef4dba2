//! A sandbox's network settings.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What a sandbox may reach, and who may reach it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
// A misspelled key would otherwise leave the sandbox open.
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkConfig {
    /// Addresses, CIDRs, domains and `*.` domains that may be reached. Allow beats deny.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    /// Addresses, CIDRs, domains and `*.` domains that may not be reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// If false, proxied requests need the sandbox's traffic token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    /// If false, the proxy does not reach listeners bound to the guest's loopback.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    /// The `Host` of proxied requests; `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// Ports on which the guest speaks TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
    /// Not supported; refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    /// Header transforms by host. Not supported; refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Value>,
    /// Not supported; refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<Value>,
}

/// The body of `PUT /sandboxes/{id}/network`. It replaces the whole egress policy: `{}` opens it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
// A misspelled key would otherwise leave the sandbox open.
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkUpdate {
    /// What may be reached from now on. Allow beats deny.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    /// What may not be reached from now on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// False denies all that `allowOut` does not name. Also spelled `allowInternetAccess`.
    #[serde(
        rename = "allow_internet_access",
        alias = "allowInternetAccess",
        skip_serializing_if = "Option::is_none"
    )]
    pub allow_internet_access: Option<bool>,
    /// Not supported; refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    /// Header transforms by host. Not supported; refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Value>,
    /// Not supported; refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<Value>,
}

/// How much traffic a sandbox's egress policy has stopped.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NetworkDenials {
    /// Packets refused.
    pub packets: u64,
    /// DNS look-ups refused.
    pub lookups: u64,
}
