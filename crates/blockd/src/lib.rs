//! The storage daemon, which shows layer stacks as paths.
