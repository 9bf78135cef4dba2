//! A compiled policy, and the decisions that follow from it. Nothing here does I/O.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;

/// A domain rule. Names are in the form that `normal_name` gives.
#[derive(Debug)]
pub(crate) enum Pattern {
    Any,
    Exact(String),
    /// Every name below this one, at any depth, but not the name itself.
    Under(String),
}

/// One list of a policy.
#[derive(Debug)]
pub(crate) struct Destinations {
    pub nets: Vec<Ipv4Net>,
    pub names: Vec<Pattern>,
}

impl Destinations {
    fn has_address(&self, address: Ipv4Addr) -> bool {
        self.nets.iter().any(|net| net.contains(&address))
    }

    fn has_every_address(&self) -> bool {
        self.nets.contains(&Ipv4Net::default())
    }

    fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|pattern| match pattern {
            Pattern::Any => true,
            Pattern::Exact(exact) => name == exact,
            Pattern::Under(parent) => {
                name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
            }
        })
    }
}

/// What a flow's first bytes say about whom the guest means to talk to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Greeting {
    /// The guest has sent nothing yet.
    Silent,
    /// TLS or HTTP, with the server name if it gave exactly one.
    Web(Option<String>),
    /// A protocol whose server name we cannot read.
    Other,
}

/// All that is known of where a flow goes.
#[derive(Debug)]
pub(crate) struct Target {
    pub to: SocketAddrV4,
    /// The names for which the node's resolver gave this guest that address.
    pub names: Vec<String>,
    pub greeting: Greeting,
}

impl Target {
    /// Whether the port is one where a single address commonly serves many unrelated names.
    pub fn is_web_port(&self) -> bool {
        matches!(self.to.port(), 80 | 443)
    }
}

#[derive(Debug)]
pub(crate) struct Rules {
    pub allow: Destinations,
    pub deny: Destinations,
}

impl Rules {
    /// Whether the flow may exist, given what is known of it so far.
    pub fn permits(&self, target: &Target) -> bool {
        let address = *target.to.ip();
        if self.allow.has_address(address) {
            return true;
        }
        if self.deny.has_address(address) {
            // Both must match the rule: the name that the address was resolved from, and the server
            // name in the first bytes. With only one of them, the guest could reach another site.
            return target.names.iter().any(|name| self.allow.has_name(name))
                && match &target.greeting {
                    Greeting::Silent => true,
                    Greeting::Web(name) => {
                        name.as_ref().is_some_and(|name| self.allow.has_name(name))
                    }
                    Greeting::Other => !target.is_web_port(),
                };
        }
        let greets_denied =
            matches!(&target.greeting, Greeting::Web(Some(name)) if self.denies_name(name));
        let only_denied =
            !target.names.is_empty() && target.names.iter().all(|name| self.denies_name(name));
        !greets_denied && !only_denied
    }

    /// Whether a name could change the decision for this address.
    pub fn asks_name(&self, address: Ipv4Addr) -> bool {
        let deciding = if self.deny.has_address(address) { &self.allow } else { &self.deny };
        !self.allow.has_address(address) && !deciding.names.is_empty()
    }

    /// Whether a look-up may leave the node. A query is itself a message to whoever runs the name's
    /// zone, so a sandbox that is denied every address may ask only for the names it is allowed.
    pub fn permits_lookup(&self, name: &str) -> bool {
        self.allow.has_every_address()
            || self.allow.has_name(name)
            || !(self.deny.has_every_address() || self.deny.has_name(name))
    }

    /// Whether the answer for `name` may be given when it is an alias of `canonical`.
    pub fn permits_alias(&self, name: &str, canonical: &str) -> bool {
        self.allow.has_every_address() || self.allow.has_name(name) || !self.denies_name(canonical)
    }

    /// The allowed names that can be looked up without the guest's asking.
    pub fn exact_names(&self) -> impl Iterator<Item = &str> {
        self.allow.names.iter().filter_map(|pattern| match pattern {
            Pattern::Exact(name) => Some(name.as_str()),
            Pattern::Any | Pattern::Under(_) => None,
        })
    }

    fn denies_name(&self, name: &str) -> bool {
        self.deny.has_name(name) && !self.allow.has_name(name)
    }
}
