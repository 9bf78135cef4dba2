//! Layers and their lifetimes.
