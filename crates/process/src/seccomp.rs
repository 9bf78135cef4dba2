//! The system calls that a container may make.

/// The kernel refuses an empty filter, so no container starts yet.
pub(crate) fn filter() -> Vec<u8> {
    Vec::new()
}
