//! Calls that choose a node, for a sandbox or as the home of a build or a request.

use super::NodeEndpoint;

/// Asks for a node to start a sandbox on.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// A hash of what it starts from.
    pub template: Option<u64>,
    /// The class that the node must have.
    pub class: Option<String>,
    /// Whose sandbox it is, if it takes a runtime.
    pub team: Option<String>,
    /// The runtime that the node must allow that team. Without one, a node that allows the team its
    /// default runtime is preferred.
    pub runtime: Option<String>,
    /// Nodes that have refused.
    pub except: Vec<String>,
}

/// Asks which node holds the state that goes by the first known of these names.
#[derive(Clone, Debug)]
pub struct FindHome(pub Vec<String>);

/// The answer to a [`FindHome`].
#[derive(Clone, Debug, PartialEq)]
pub enum Home {
    /// The node.
    At(NodeEndpoint),
    /// The id of a node that is away, and may yet come back.
    Away(String),
    /// There is none, or it is lost.
    Unknown,
}

/// Gives a name a node, unless it has one that takes work. Builds and idempotency keys are kept by
/// one node, so all requests about one must meet there.
#[derive(Clone, Debug)]
pub struct MakeHome {
    /// The name.
    pub name: String,
    /// How a node is chosen. A home on a node that it excepts is replaced.
    pub place: Place,
    /// The node, if it is chosen already.
    pub node: Option<String>,
    /// For how many hours, at least, it is remembered: 1 to 48.
    pub hours: u32,
}
