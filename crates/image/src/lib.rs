//! OCI pulls, layer conversion and template builds.
