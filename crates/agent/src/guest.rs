//! The state that the agent's three ports share.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use ortet_agent_proto::control::Identity;

use crate::connections::Connections;
use crate::places::Places;
use crate::process::Processes;
use crate::system::System;

pub struct Guest {
    pub system: System,
    pub places: Rc<Places>,
    pub processes: Rc<Processes>,
    pub connections: Rc<Connections>,
    identity: RefCell<Arc<Identity>>,
}

impl Guest {
    pub fn new(system: System) -> Self {
        Self {
            processes: Rc::new(Processes::new(
                system.isolation.clone(),
                system.clock.clone(),
                system.memory_bytes,
            )),
            places: Rc::new(Places::new(system.isolation.clone())),
            system,
            connections: Rc::default(),
            identity: RefCell::default(),
        }
    }

    /// The identity, with the `E2B_` variables among its others.
    pub fn identity(&self) -> Arc<Identity> {
        self.identity.borrow().clone()
    }

    pub fn set_identity(&self, mut identity: Identity) {
        if !identity.sandbox_id.is_empty() {
            identity.env.insert("E2B_SANDBOX".into(), "true".into());
            identity.env.insert("E2B_SANDBOX_ID".into(), identity.sandbox_id.clone());
            identity.env.insert("E2B_TEMPLATE_ID".into(), identity.template_id.clone());
        }
        self.processes.set_output_limit(identity.output_limit_bytes);
        self.identity.replace(Arc::new(identity));
    }
}
