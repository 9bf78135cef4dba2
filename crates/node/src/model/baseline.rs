//! What a diff compares a sandbox or its snapshot with, unless it is told otherwise.

use ortet_store::Layers;

use super::{SandboxInfo, StartingState};

/// The state in which a sandbox began. It keeps that state's layers alive.
#[derive(Clone)]
pub(crate) struct Baseline {
    pub kind: BaselineKind,
    pub state: StartingState,
}

#[derive(Clone, Copy)]
pub(crate) enum BaselineKind {
    Fork,
    Create,
    /// An older state, since the one in which it was forked is not kept.
    Nearest,
}

impl Baseline {
    /// For one that comes from a record. One that has lost a layer is given up, so that it cannot
    /// keep its snapshot from being published.
    pub(crate) fn held(self, layers: &Layers) -> Option<Self> {
        Self::of(self.kind, &self.state, layers)
    }

    fn of(kind: BaselineKind, state: &StartingState, layers: &Layers) -> Option<Self> {
        let files = state.snapshot.map(|stack| layers.hold(stack)).files_only();
        files.check_present(layers).ok()?;
        Some(Self { kind, state: StartingState::new(&state.name, None, false, &files) })
    }
}

impl SandboxInfo {
    pub(crate) fn baseline(&self, layers: &Layers) -> Option<Baseline> {
        let of_start =
            if self.parent.is_some() { BaselineKind::Nearest } else { BaselineKind::Create };
        [(BaselineKind::Fork, &self.fork_point), (of_start, &self.start)]
            .into_iter()
            .find_map(|(kind, state)| Baseline::of(kind, state.as_ref()?, layers))
    }
}
