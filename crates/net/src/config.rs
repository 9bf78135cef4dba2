//! The operator's settings.

use serde::Deserialize;

/// The `[network]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Whether guests may reach anything at all. When off, every policy blocks everything.
    pub egress: bool,
    /// Exceptions to what is closed by default: `address` or `CIDR`, each with an optional `:port`.
    /// A sandbox's own policy still applies to them.
    pub open: Vec<String>,
    /// More destinations to close to every guest, in the same form.
    pub closed: Vec<String>,
    /// DNS servers that answer for guests, as `address` or `address:port`. Empty means those in the
    /// host's `/etc/resolv.conf`.
    pub resolvers: Vec<String>,
    /// The most connections, datagram flows and look-ups that one sandbox may have open at once.
    pub max_connections: u32,
    /// How many namespaces are kept ready for new sandboxes.
    pub pool: u16,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            egress: true,
            open: vec![],
            closed: vec![],
            resolvers: vec![],
            max_connections: 1024,
            pool: 16,
        }
    }
}
