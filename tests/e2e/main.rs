//! End-to-end tests: the real `ortet` binary, with real VMs. They need root.
//! `docs/testing.md` lists the variables that they read.

mod api;
mod both_vmms;
mod chain;
mod cli;
mod core;
mod faults;
mod harness;
mod jail;
mod lifecycle;
mod network;
mod proxy;
mod registry;
mod safeguards;
mod terminal;
