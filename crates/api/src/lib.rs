//! Wire types and client for ortet's HTTP API.
