//! The private protocol between the host and the guest agent.
