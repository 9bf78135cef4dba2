//! A sandbox's egress policy as its user wrote it, and the parsing of its entries.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use crate::rules::{Destinations, Pattern, Rules};

const MAX_ENTRIES: usize = 1024;
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// Where a sandbox may connect. Allow beats deny, and what neither list names is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// Addresses, CIDRs, domains and `*.` domains that are allowed even if denied below.
    pub allow_out: Vec<String>,
    /// Addresses, CIDRs, domains and `*.` domains that are denied.
    pub deny_out: Vec<String>,
    /// `false` is the same as denying `0.0.0.0/0`.
    pub allow_internet: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self { allow_out: vec![], deny_out: vec![], allow_internet: true }
    }
}

/// Why a [`Policy`] was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    /// A list is too long.
    #[error("{list} has {count} entries, and the limit is {MAX_ENTRIES}")]
    TooMany {
        /// The list's name in the API.
        list: &'static str,
        /// How many entries it has.
        count: usize,
    },
    /// An entry cannot be understood.
    #[error(
        "{list} has {entry:?}, which is not an address, a CIDR, a domain or a *. domain: {why}"
    )]
    Entry {
        /// The list's name in the API.
        list: &'static str,
        /// The entry, cut short if it is very long.
        entry: String,
        /// What is wrong with it.
        why: &'static str,
    },
}

impl Policy {
    /// Checks every entry, as applying the policy would.
    pub fn validate(&self) -> Result<(), PolicyError> {
        self.compile().map(drop)
    }

    pub(crate) fn compile(&self) -> Result<Rules, PolicyError> {
        let allow = parse_list("allowOut", &self.allow_out)?;
        let mut deny = parse_list("denyOut", &self.deny_out)?;
        if !self.allow_internet {
            deny.nets = vec![Ipv4Net::default()];
        }
        Ok(Rules { allow, deny })
    }
}

fn parse_list(list: &'static str, entries: &[String]) -> Result<Destinations, PolicyError> {
    if entries.len() > MAX_ENTRIES {
        return Err(PolicyError::TooMany { list, count: entries.len() });
    }
    let (mut nets, mut names) = (vec![], vec![]);
    for entry in entries {
        match parse_net(entry) {
            Some(IpNet::V4(net)) => nets.push(net),
            // Guests have no IPv6, so such a rule has nothing to act on.
            Some(IpNet::V6(_)) => {}
            None => names.push(parse_pattern(entry).map_err(|why| PolicyError::Entry {
                list,
                entry: entry.chars().take(MAX_NAME).collect(),
                why,
            })?),
        }
    }
    // Merged, so that two halves of the address space are seen to be all of it.
    Ok(Destinations { nets: Ipv4Net::aggregate(&nets), names })
}

/// Parses an address or a CIDR.
pub(crate) fn parse_net(text: &str) -> Option<IpNet> {
    let (address, prefix) =
        text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    let address: IpAddr = address.parse().ok()?;
    match prefix {
        Some(prefix) => Some(IpNet::new(address, prefix.parse().ok()?).ok()?.trunc()),
        None => Some(address.into()),
    }
}

fn parse_pattern(entry: &str) -> Result<Pattern, &'static str> {
    if entry == "*" {
        return Ok(Pattern::Any);
    }
    if entry.contains(['/', ':']) {
        return Err("check the prefix length, and leave out any scheme, port or path");
    }
    if !entry.is_ascii() {
        return Err("write an international name in its xn-- form");
    }
    let parent = entry.strip_prefix("*.");
    if parent.unwrap_or(entry).contains('*') {
        return Err("* can only be the whole first label");
    }
    let name = normal_name(parent.unwrap_or(entry))
        .ok_or("a name is at most 253 characters, in labels of 1 to 63 letters, digits, - and _")?;
    if name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err("an address is four numbers from 0 to 255, without leading zeros");
    }
    Ok(if parent.is_some() { Pattern::Under(name) } else { Pattern::Exact(name) })
}

/// A domain name in lower case and without its final dot, or `None` if the text is not one.
pub(crate) fn normal_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    (name.len() <= MAX_NAME && name.split('.').all(|label| is_label(label.as_bytes())))
        .then(|| name.to_ascii_lowercase())
}

/// Whether these bytes are one plain label of a domain name.
pub(crate) fn is_label(label: &[u8]) -> bool {
    (1..=MAX_LABEL).contains(&label.len())
        && label.iter().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}
