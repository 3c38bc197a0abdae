//! The routes about nodes, which TiCDC calls captures.

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::uri::Authority;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::failure::{Failure, Reply};
use super::input::{Asked, Concerning, Given, Id, List, Nothing, Page, node};
use super::views::node::{Capture, Subscription};
use crate::runtime::Runtime;

pub(super) fn routes() -> OpenApiRouter<Runtime> {
    OpenApiRouter::new()
        .routes(routes!(captures))
        .routes(routes!(drain))
        .routes(routes!(undrain))
        .routes(routes!(drain_capture))
        .routes(routes!(subscriptions))
}

/// The nodes and their load.
#[utoipa::path(get, path = "/api/v2/captures", tag = "nodes", params(Page), responses((status = 200, body = List<Capture>)))]
async fn captures(
    State(runtime): State<Runtime>,
    Extension(host): Extension<Authority>,
    Asked(page): Asked<Page>,
) -> Reply<List<Capture>> {
    let view = |(index, node)| Capture::new(node, index == 0, &host, runtime.id());
    Ok(Json(page.of(runtime.nodes().into_iter().enumerate(), view)?))
}

/// Each changefeed's load on each node, the heaviest first.
#[utoipa::path(get, path = "/api/v2/subscriptions", tag = "nodes", params(Concerning, Page), responses((status = 200, body = List<Subscription>)))]
async fn subscriptions(
    State(runtime): State<Runtime>,
    Asked(asked): Asked<Concerning>,
    Asked(page): Asked<Page>,
) -> Reply<List<Subscription>> {
    let nodes = runtime.nodes();
    let all = nodes.iter().flat_map(|node| node.subscriptions.iter().map(move |it| (node, it)));
    let mut all = Vec::from_iter(all.filter(|(_, it)| asked.includes(&it.changefeed)));
    all.sort_by_key(|(_, it)| std::cmp::Reverse(it.input_rate));
    Ok(Json(page.of(all, |(node, it)| Subscription::new(node, it))?))
}

#[derive(Serialize, ToSchema)]
struct Draining {
    /// The spans that the node still has. Ask again until it is 0.
    current_table_count: usize,
}

async fn start_draining(runtime: &Runtime, id: &str) -> Reply<Draining> {
    let node = node(id)?;
    runtime.drain_node(node).await?;
    Ok(Json(Draining { current_table_count: runtime.board().owned_by(node) }))
}

/// Has a node's spans moved away, and keeps new ones off it.
#[utoipa::path(post, path = "/api/v2/captures/{id}/drain", tag = "nodes", params(Id), responses((status = 200, body = Draining)))]
async fn drain(State(runtime): State<Runtime>, Id { id }: Id, _: Given<Nothing>) -> Reply<Draining> {
    start_draining(&runtime, &id).await
}

/// Lets a drained node take spans again.
#[utoipa::path(post, path = "/api/v2/captures/{id}/undrain", tag = "nodes", params(Id), responses((status = 200, body = Nothing)))]
async fn undrain(State(runtime): State<Runtime>, Id { id }: Id, _: Given<Nothing>) -> Reply<Nothing> {
    runtime.undrain_node(node(&id)?).await?;
    Ok(Json(Nothing {}))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Drain {
    capture_id: String,
}

/// Drains a node, by TiCDC's route.
#[utoipa::path(put, path = "/api/v1/captures/drain", tag = "nodes", request_body = Drain, responses((status = 202, body = Draining)))]
async fn drain_capture(
    State(runtime): State<Runtime>,
    Given(given): Given<Drain>,
) -> Result<(StatusCode, Json<Draining>), Failure> {
    Ok((StatusCode::ACCEPTED, start_draining(&runtime, &given.capture_id).await?))
}
