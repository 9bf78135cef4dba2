//! Network namespaces and egress policy for sandboxes.
