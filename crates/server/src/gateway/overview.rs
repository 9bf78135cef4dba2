//! The overview of a cluster, which is the sum of its nodes'.

use axum::Json;
use axum::response::Response;
use ortet_api::Overview;

use super::forward::{ApiRequest, no_node};
use super::{Dispatcher, Result};
use crate::cluster::NodeResponse;

impl Dispatcher {
    pub(super) async fn overview(&self, call: &ApiRequest) -> Result<Response> {
        let gathered = self.on_all_nodes(call).await?;
        let each: Vec<Overview> = gathered.answers.iter().filter_map(NodeResponse::json).collect();
        let missing_nodes = (gathered.missing + gathered.answers.len() - each.len()) as u64;
        let sum = each.into_iter().reduce(Overview::merge).ok_or_else(no_node);
        gathered.or_refusal(sum.map(|sum| Json(Overview { missing_nodes, ..sum })))
    }
}
