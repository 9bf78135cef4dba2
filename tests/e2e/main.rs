//! End-to-end tests: the real `ortet` binary, with real VMs. They need root.
//! `docs/testing.md` lists the variables that they read.

mod api;
mod blame;
mod both_vmms;
mod branching;
mod builds;
mod captures;
mod chain;
mod chaos;
mod cli;
mod commands;
mod core;
mod dockerfile;
mod faults;
mod files;
mod grading;
mod guest;
mod harness;
mod images;
mod jail;
mod layers;
mod lifecycle;
mod names;
mod network;
mod operations;
mod power;
mod proxy;
mod registry;
mod repository;
mod safeguards;
mod speed;
mod terminal;
mod upgrade;
mod vmms;
