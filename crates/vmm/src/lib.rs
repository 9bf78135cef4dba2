//! Jailed virtual machine monitors behind one trait.
