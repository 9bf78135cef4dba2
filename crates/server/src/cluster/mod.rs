//! What gateways and nodes say to each other over HTTP, and a node's life as a member.
//!
//! Only gateways know the cluster's API keys. A gateway replaces a request's key with a voucher,
//! which names the caller and is signed with the cluster's secret.

mod bindings;
pub(crate) mod homes;
mod member;
mod node_client;
pub(crate) mod runtimes;

use http::{HeaderMap, HeaderValue};
use ortet_cluster::{CallError, Secret, short_hash};

pub(crate) use self::member::{Link, Member};
pub(crate) use self::node_client::{
    NodeCallError, NodeClient, NodeResponse, RequestBody, full_body,
};
use crate::keys::Caller;

/// Begins the name of every header below. A gateway passes on none that a client has sent.
pub(crate) const HEADER_PREFIX: &str = "x-ortet-";
const VOUCHER: &str = "x-ortet-caller";
/// The gateway's URL and the domain of sandboxes, as the client knows them.
pub(crate) const URL: &str = "x-ortet-url";
pub(crate) const DOMAIN: &str = "x-ortet-domain";
/// On a diff: the name under which another node has published the earlier state's disks.
pub(crate) const LOAN: &str = "x-ortet-loan";
pub(crate) const HINT: &str = "x-ortet-hint";

/// The routes that only the cluster's own components call.
pub(crate) mod path {
    pub const ADOPT: &str = "/cluster/adopt";
    pub const AWAIT_BUILD: &str = "/cluster/await-build";
    pub const GROW: &str = "/cluster/grow";
    pub const LEND: &str = "/cluster/lend";
    pub const SIGNER: &str = "/cluster/signer";
}

/// How many nodes are asked for one start.
pub(crate) const NODES_TRIED: usize = 4;

/// Why another node might do what one has refused. Nothing was done on the first.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Hint {
    /// It has no room.
    Full,
    /// It does not have the sandbox.
    Absent,
    /// It takes a node of this class.
    Class(String),
    /// It takes a node that allows the team this runtime.
    Runtime(String),
}

impl Hint {
    pub fn header(&self) -> Option<HeaderValue> {
        match self {
            Self::Full => "full".parse().ok(),
            Self::Absent => "absent".parse().ok(),
            Self::Class(class) => format!("class {class}").parse().ok(),
            Self::Runtime(runtime) => format!("runtime {runtime}").parse().ok(),
        }
    }

    pub fn of(headers: &HeaderMap) -> Option<Self> {
        match headers.get(HINT)?.to_str().ok()? {
            "full" => Some(Self::Full),
            "absent" => Some(Self::Absent),
            other => match other.split_once(' ')? {
                ("class", class) => Some(Self::Class(class.into())),
                ("runtime", runtime) => Some(Self::Runtime(runtime.into())),
                _ => None,
            },
        }
    }
}

fn claim(caller: &Caller) -> String {
    format!("{} {}", if caller.is_admin { "admin" } else { "team" }, caller.team)
}

pub(crate) fn vouch(secret: &Secret, caller: &Caller, headers: &mut HeaderMap) {
    let claim = claim(caller);
    if let Ok(voucher) = format!("{claim} {}", secret.proof(&claim)).parse() {
        headers.insert(VOUCHER, voucher);
    }
}

/// Whom a request's voucher names, if it has a true one.
pub(crate) fn vouched(secret: &Secret, headers: &HeaderMap) -> Option<Caller> {
    let (claimed, proof) = headers.get(VOUCHER)?.to_str().ok()?.rsplit_once(' ')?;
    let (role, team) = claimed.split_once(' ')?;
    let caller = Caller { team: team.into(), is_admin: role == "admin" };
    secret.confirms(&claim(&caller), proof.as_bytes()).then_some(caller)
}

/// What the scheduler knows a template by. One that is spelled in two ways only misses a cache.
pub(crate) fn template_key(team: &str, reference: &str) -> u64 {
    let reference = reference.trim().to_ascii_lowercase();
    let own = reference.strip_prefix(team).and_then(|rest| rest.strip_prefix('/'));
    let name = own.unwrap_or(&reference);
    short_hash(format!("{team} {}", name.strip_suffix(":default").unwrap_or(name)))
}

fn unavailable(error: &CallError) -> ortet_node::Error {
    ortet_node::Error::Unavailable(error.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_voucher_holds_only_for_its_own_caller_and_cluster(team in "[a-z0-9_-]{1,64}") {
            let [ours, theirs] = [[b'a'; 32], [b'b'; 32]].map(|text| Secret::new(&text).unwrap());
            let caller = Caller { team: team.as_str().into(), is_admin: false };
            let mut headers = HeaderMap::new();
            vouch(&ours, &caller, &mut headers);
            prop_assert_eq!(vouched(&ours, &headers), Some(caller));
            prop_assert_eq!(vouched(&theirs, &headers), None);
            let voucher = headers[VOUCHER].to_str().unwrap().to_owned();
            for forged in ["admin ", "team x"].map(|start| voucher.replacen("team ", start, 1)) {
                headers.insert(VOUCHER, forged.parse().unwrap());
                prop_assert_eq!(vouched(&ours, &headers), None);
            }
        }
    }
}
