//! The host's client for the guest agent.
