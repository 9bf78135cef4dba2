//! The overview that the console and `ortet top` show.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use ortet_api::{
    HostLoad, Overview, OverviewPeriod, OverviewQuery, PlatformFailure, StartTime, TeamLoad,
};
use ortet_node::{ACTIVITY_MINUTES, PERIOD_SECONDS, TeamActivity, TeamPeriod};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result};
use crate::App;
use crate::extract::Query;
use crate::keys::Caller;
use crate::limits::within;

const DEFAULT_MINUTES: u32 = 15;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_overview))
}

/// Get the team's load, start times and platform failures over the last minutes.
#[utoipa::path(get, path = "/overview", tag = "node", params(OverviewQuery),
    responses((status = 200, description = "The overview", body = Overview)))]
async fn get_overview(
    caller: Caller,
    State(app): AppState,
    Query(query): Query<OverviewQuery>,
) -> Result<Json<Overview>> {
    let minutes = query.minutes.unwrap_or(DEFAULT_MINUTES);
    let minutes = within("minutes", minutes, 1..=ACTIVITY_MINUTES)?;
    let since = Timestamp::now() - Duration::from_mins(minutes.into());
    let TeamActivity { periods, failures } = app.node.monitor.activity(&caller.team, since);
    let periods: Vec<_> = periods
        .into_iter()
        .map(|(time, team, host)| period(time, team, caller.is_admin.then_some(host)))
        .collect();
    let failures = failures.into_iter().map(|(sandbox_id, event)| PlatformFailure {
        time: event.time,
        sandbox_id,
        node_id: app.node.id.clone(),
        kind: <&str>::from(event.kind).to_owned(),
        detail: event.detail,
    });
    Ok(Json(Overview {
        team: caller.team.to_string(),
        admin: caller.is_admin,
        load: periods.last().map(|period| period.load).unwrap_or_default(),
        period_seconds: PERIOD_SECONDS,
        periods,
        failures: failures.collect(),
        missing_nodes: 0,
    }))
}

fn period(time: Timestamp, team: TeamPeriod, host: Option<ortet_node::HostLoad>) -> OverviewPeriod {
    let TeamPeriod { load, starts, refusals, failures } = team;
    OverviewPeriod {
        time,
        load: TeamLoad {
            running: load.running,
            paused: load.paused,
            cpu_count: load.vcpus,
            memory_mb: load.memory_mib,
        },
        starts: starts.into_iter().map(|(micros, count)| StartTime { micros, count }).collect(),
        refusals,
        failures,
        host: host.map(|host| HostLoad {
            cpu_count: host.cpus,
            busy_cpus: host.busy_cpus,
            memory_mb: host.memory_mib,
            used_memory_mb: host.used_memory_mib,
        }),
    }
}
