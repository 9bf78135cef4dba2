//! Changes to the labels of a sandbox or a snapshot.

use std::collections::BTreeMap;

use crate::error::{Error, Result};

type Labels = BTreeMap<String, String>;

/// Sets some labels and removes others. The rest stay.
#[derive(Clone)]
pub struct LabelChange {
    /// `None` removes a label.
    pub values: BTreeMap<String, Option<String>>,
    /// Says why all the labels together are too much, if they are.
    pub check: fn(&Labels) -> Result<(), String>,
}

impl LabelChange {
    /// After an error, `labels` must be discarded.
    pub(crate) fn apply(&self, labels: &mut Labels) -> Result<()> {
        for (key, value) in &self.values {
            match value {
                Some(value) => labels.insert(key.clone(), value.clone()),
                None => labels.remove(key),
            };
        }
        (self.check)(labels).map_err(Error::Invalid)
    }
}
