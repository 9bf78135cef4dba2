//! The route of the overview.

use super::{Client, Result, call};
use crate::{Overview, OverviewQuery};

impl Client {
    /// Gets the team's load, start times and platform failures.
    pub async fn overview(&self, query: &OverviewQuery) -> Result<Overview> {
        call(self.get(&["overview"])?.query(query)).await
    }
}
