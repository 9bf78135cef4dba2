//! The lifecycle of sandboxes and templates on one machine.
