//! The routes about the server as a whole.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::failure::Reply;
use super::input::Nothing;
use crate::error::{Error, ErrorKind};
use crate::runtime::Runtime;

const HEALTH_LIMIT: Duration = Duration::from_secs(10);

pub(super) fn routes() -> OpenApiRouter<Runtime> {
    OpenApiRouter::new().routes(routes!(server_status)).routes(routes!(health)).routes(routes!(metrics))
}

#[derive(Serialize, ToSchema)]
struct ServerStatus {
    version: &'static str,
    /// Empty: the version names the build.
    git_hash: &'static str,
    /// The node that is listed as the owner.
    id: String,
    /// The id of the data directory.
    cluster_id: String,
    pid: u32,
    /// False while this replica stands by.
    is_owner: bool,
    /// 0: alive.
    liveness: u8,
}

/// The server's version and identity.
#[utoipa::path(get, path = "/api/v2/status", tag = "server", responses((status = 200, body = ServerStatus)))]
async fn server_status(State(runtime): State<Runtime>) -> Json<ServerStatus> {
    Json(ServerStatus {
        version: env!("CARGO_PKG_VERSION"),
        git_hash: "",
        id: runtime.nodes().first().map(|node| node.id.to_string()).unwrap_or_default(),
        cluster_id: runtime.id().to_owned(),
        pid: std::process::id(),
        is_owner: runtime.check_active().is_ok(),
        liveness: 0,
    })
}

/// Succeeds if the control plane runs or this replica stands by, whatever the state of the changefeeds.
#[utoipa::path(get, path = "/api/v2/health", tag = "server", responses((status = 200, body = Nothing)))]
async fn health(State(runtime): State<Runtime>) -> Reply<Nothing> {
    if runtime.check_active().is_ok() && runtime.board().silence() > HEALTH_LIMIT {
        let cause = format!("the control plane has not run for {HEALTH_LIMIT:?}");
        return Err(
            Error::new(ErrorKind::Unavailable, cause, "see the log, and restart the process if it stays so").into()
        );
    }
    Ok(Json(Nothing {}))
}

/// The metrics, for Prometheus.
#[utoipa::path(get, path = "/metrics", tag = "server", responses((status = 200, body = String)))]
async fn metrics(State(runtime): State<Runtime>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], runtime.metrics())
}
