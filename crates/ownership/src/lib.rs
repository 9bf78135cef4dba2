//! Decides which node owns a paused sandbox, when several nodes share a repository.
//!
//! This crate does no I/O. [`Ownership::step`] says what to store, when to sync and what to ask the
//! repository, and the node does it. So a test can do the same against a model, and cut the power
//! between any two effects. The protocol and its reasons are at the top of `protocol.rs`.

mod messages;
mod protocol;

pub use self::messages::{
    Answer, Call, Effect, Goal, Next, Offer, PauseId, Record, RepositoryId, Sandbox, Stage, Step,
};
pub use self::protocol::Ownership;
