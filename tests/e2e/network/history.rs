//! Connections in a sandbox's history.

use ortet_api::HistoryQuery;
use serde_json::json;

use super::lab::{Lab, ONE, TWO};

#[tokio::test]
async fn connections_and_refusals_are_in_the_history_after_the_command_that_made_them() {
    let lab = Lab::enter().await;
    let node = lab.node("").await;
    let guest = node.sandbox_with(json!({"network": {"denyOut": [TWO.address]}})).await;
    let query = HistoryQuery { kind: Some("command,connection".into()), ..HistoryQuery::default() };
    let (client, fetch) = (node.client(), format!("wget -qO- http://{}/", ONE.address));
    guest.sh(&format!("{fetch}; {fetch}; true")).await;
    guest.pause().await;
    guest.resume().await;
    guest.sh(&format!("{fetch}; timeout 1 wget -qO- http://{}/; true", TWO.address)).await;
    guest.kill().await;

    let entries = client.history(guest.id(), &query).await.unwrap();
    let lines = entries.into_iter().map(|entry| match entry.connection {
        Some(it) if it.outcome == "allowed" => format!("{}:{} {}", it.address, it.port, it.count),
        Some(it) => format!("{} {}", it.address, it.outcome),
        None => entry.kind,
    });
    let expected =
        ["command", "203.0.113.1:80 2", "command", "203.0.113.1:80 1", "203.0.113.2 refused"];
    assert_eq!(Vec::from_iter(lines), expected);
}
