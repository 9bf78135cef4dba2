//! The client commands of the ortet binary.
