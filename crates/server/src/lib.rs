//! HTTP routes, authentication and the sandbox proxy.
