//! The proxy that adds secrets to guests' requests, and keeps them out of the replies.
//!
//! The relay hands it only the connections that need it. Each request then goes this way:
//!
//! ```text
//!  guest ─► proxy ────► exchange ──────► downloads ──► upstream ──────────► dial ─► server
//!           ends TLS,   checks the host  (unless       adds the rule's      verifies its
//!           speaks HTTP and the policy   `direct`)     headers, and masks   certificate
//!                                                      the reply
//! ```
//!
//! So only `upstream` ever holds a secret, and the downloads see neither it nor an echo of it.

mod authority;
mod dial;
mod exchange;
mod failure;
mod headers;
mod mask;
mod meters;
mod post;
mod proxy;
mod rules;
mod secrets;
mod services;
mod target;
#[cfg(test)]
mod tests;
mod tls;
mod upstream;
mod waiting_body;
mod websocket;

pub use authority::{Authorities, Authority, AuthorityError};
pub use dial::Connect;
pub use mask::spellings;
pub use meters::ProxyMeters;
pub use post::{Poster, Posters};
pub use proxy::Proxy;
pub use rules::{RuleError, check_rules, shown_rules};
pub use secrets::{SecretError, SecretValue, Secrets, Unavailable};
pub use services::{ProxyServices, Report, Reports, ServeDownload};
pub use tls::RootsError;
