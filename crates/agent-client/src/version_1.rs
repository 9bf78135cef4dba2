//! The calls that differ for an agent of protocol version 1, which stored snapshots still hold.
//! It freezes processes with their cgroup, at the host's request on the control port.

use ortet_agent_proto::CONTROL_PORT;
use serde::Deserialize;
use serde_json::json;

use crate::control::{json_request, read_reply};
use crate::hold::{clock_attempts, never_thawed};
use crate::{Agent, Freeze, Identity, Result};

pub(crate) async fn init(agent: &Agent, identity: &Identity, entropy: [u8; 32]) -> Result<()> {
    #[derive(Deserialize)]
    struct Initialized {
        thawed: bool,
    }
    let mut connection = agent.pool.connect(CONTROL_PORT).await?;
    for (now, tolerance) in clock_attempts() {
        let init =
            json!({"identity": identity, "entropy": entropy, "now": now, "tolerance": tolerance});
        let reply = connection.send(json_request("/init", &init)?).await?;
        if read_reply::<Initialized>(reply).await?.thawed {
            connection.ready().await?;
            agent.pool.keep(connection);
            return Ok(());
        }
    }
    Err(never_thawed())
}

pub(crate) async fn freeze(agent: &Agent, what: Freeze) -> Result<()> {
    let what = match what {
        Freeze::Processes => "Processes",
        Freeze::Disks => "Disks",
    };
    agent.call("/freeze", &what).await
}

pub(crate) async fn thaw(agent: &Agent) -> Result<()> {
    agent.call("/thaw", &()).await
}

pub(crate) async fn rehearse(agent: &Agent) -> Result<()> {
    agent.call("/rehearse", &()).await
}
