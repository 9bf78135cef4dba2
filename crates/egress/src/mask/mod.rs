//! Keeps secrets out of replies.
//!
//! Each byte of a secret is replaced by `*`. So lengths stay true, in HTTP and in whatever framing
//! the body has of its own.

mod reply;
mod search;
mod spellings;

pub(crate) use reply::{ask_for_plain_reply, cover_reply};
pub(crate) use search::{Mask, StreamMask};
pub use spellings::spellings;
