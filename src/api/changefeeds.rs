//! The routes about changefeeds.

use std::time::Duration;

use axum::extract::State;
use axum::http::uri::Authority;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::failure::Reply;
use super::input::{Asked, Concerning, Given, Id, List, Nothing, Page};
use super::order::{Order, Place};
use super::views::changefeed::{Brief, Detail, Explanation, Fault, Sample, Skip, Summary, Synced};
use crate::config::unknown;
use crate::control::{self, Status};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::Runtime;

/// How long `synced` waits for what was committed before it.
const SYNC_LIMIT: Duration = Duration::from_secs(3);

pub(super) fn routes() -> OpenApiRouter<Runtime> {
    OpenApiRouter::new()
        .routes(routes!(list_changefeeds, create))
        .routes(routes!(query, update, remove))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(resync))
        .routes(routes!(skip))
        .routes(routes!(status))
        .routes(routes!(synced))
        .routes(routes!(explain))
        .routes(routes!(history))
        .routes(routes!(faults))
}

fn missing(id: &str) -> Error {
    Error::new(
        ErrorKind::UnknownChangefeed,
        format!("there is no changefeed {id:?}"),
        "list the changefeeds, to see their ids",
    )
}

pub(super) fn find(runtime: &Runtime, id: &str) -> Result<Status> {
    runtime.status(id).ok_or_else(|| missing(id))
}

fn detail(runtime: &Runtime, id: &str, host: &Authority) -> Reply<Detail> {
    let description = runtime.describe(id).ok_or_else(|| missing(id))?;
    Ok(Json(Detail::new(runtime, find(runtime, id)?, description, host)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InState {
    /// `normal`, `warning`, `stopped`, `failed`, `finished`, or by default `all`.
    state: Option<String>,
}

/// The changefeeds, in the order of their ids.
#[utoipa::path(get, path = "/api/v2/changefeeds", tag = "changefeeds", params(InState, Page), responses((status = 200, body = List<Summary>)))]
async fn list_changefeeds(
    State(runtime): State<Runtime>,
    Asked(asked): Asked<InState>,
    Asked(page): Asked<Page>,
) -> Reply<List<Summary>> {
    let state = asked.state.filter(|state| !matches!(&**state, "" | "all"));
    let states = Vec::from_iter(control::State::ALL.iter().map(ToString::to_string));
    if let Some(state) = state.as_ref().filter(|state| !states.contains(state)) {
        return Err(unknown("state", state, &Vec::from_iter(states.iter().map(String::as_str).chain(["all"]))).into());
    }
    let all = runtime
        .changefeeds()
        .into_iter()
        .filter(|it| state.as_ref().is_none_or(|state| *state == it.state.to_string()));
    Ok(Json(page.of(all, |status| Summary::new(&runtime, status))?))
}

/// Creates a changefeed and starts it. It needs `source_uri` and `sink_uri`.
#[utoipa::path(post, path = "/api/v2/changefeeds", tag = "changefeeds", request_body = Order, responses((status = 200, body = Detail)))]
async fn create(
    State(runtime): State<Runtime>,
    Extension(host): Extension<Authority>,
    Given(order): Given<Order>,
) -> Reply<Detail> {
    let (id, changefeed) = order.into_changefeed()?;
    runtime.create_new(changefeed).await?;
    detail(&runtime, &id, &host)
}

/// A changefeed's detail.
#[utoipa::path(get, path = "/api/v2/changefeeds/{id}", tag = "changefeeds", params(Id), responses((status = 200, body = Detail)))]
async fn query(State(runtime): State<Runtime>, Extension(host): Extension<Authority>, Id { id }: Id) -> Reply<Detail> {
    detail(&runtime, &id, &host)
}

/// Changes what is given, and keeps the rest. A running changefeed goes on; any other stays as it is.
#[utoipa::path(put, path = "/api/v2/changefeeds/{id}", tag = "changefeeds", params(Id), request_body = Order, responses((status = 200, body = Detail)))]
async fn update(
    State(runtime): State<Runtime>,
    Extension(host): Extension<Authority>,
    Id { id }: Id,
    Given(order): Given<Order>,
) -> Reply<Detail> {
    runtime.update(&id, order.into_edit(&id)?).await?;
    detail(&runtime, &id, &host)
}

/// Deletes a changefeed and its hold on the source's history.
#[utoipa::path(delete, path = "/api/v2/changefeeds/{id}", tag = "changefeeds", params(Id), responses((status = 200, body = Nothing)))]
async fn remove(State(runtime): State<Runtime>, Id { id }: Id, _: Given<Nothing>) -> Reply<Nothing> {
    runtime.remove(&id).await?;
    Ok(Json(Nothing {}))
}

/// Stops a changefeed and stores its checkpoint.
#[utoipa::path(post, path = "/api/v2/changefeeds/{id}/pause", tag = "changefeeds", params(Id), responses((status = 200, body = Nothing)))]
async fn pause(State(runtime): State<Runtime>, Id { id }: Id, _: Given<Nothing>) -> Reply<Nothing> {
    runtime.pause(&id).await?;
    Ok(Json(Nothing {}))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Resumption {
    /// Only 0: a checkpoint is never moved past changes.
    overwrite_checkpoint_ts: Option<Place>,
}

/// Starts a paused or failed changefeed from its checkpoint.
#[utoipa::path(post, path = "/api/v2/changefeeds/{id}/resume", tag = "changefeeds", params(Id), request_body = Option<Resumption>, responses((status = 200, body = Nothing)))]
async fn resume(State(runtime): State<Runtime>, Id { id }: Id, Given(given): Given<Resumption>) -> Reply<Nothing> {
    if given.overwrite_checkpoint_ts.is_some_and(|place| !place.is_unset()) {
        let cause = "a checkpoint cannot be overwritten, since the sink would lose changes or get them twice";
        return Err(Error::config(cause, "skip the one change that fails, or resync the tables").into());
    }
    runtime.resume(&id).await?;
    Ok(Json(Nothing {}))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Resync {
    /// `schema.table` globs.
    tables: Vec<String>,
}

/// Copies tables again while the others go on, and resumes the changefeed.
#[utoipa::path(post, path = "/api/v2/changefeeds/{id}/resync", tag = "changefeeds", params(Id), request_body = Resync, responses((status = 200, body = Nothing)))]
async fn resync(State(runtime): State<Runtime>, Id { id }: Id, Given(given): Given<Resync>) -> Reply<Nothing> {
    runtime.resync(&id, given.tables).await?;
    Ok(Json(Nothing {}))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Poison {
    /// As in the changefeed's `error.change`.
    version: String,
}

/// Gives up the one change that the changefeed has failed at, keeps a record of it, and resumes.
#[utoipa::path(post, path = "/api/v2/changefeeds/{id}/skip", tag = "changefeeds", params(Id), request_body = Poison, responses((status = 200, body = Skip)))]
async fn skip(State(runtime): State<Runtime>, Id { id }: Id, Given(given): Given<Poison>) -> Reply<Skip> {
    Ok(Json(runtime.skip(&id, given.version.parse()?).await?.into()))
}

/// A changefeed's state and positions.
#[utoipa::path(get, path = "/api/v2/changefeeds/{id}/status", tag = "changefeeds", params(Id), responses((status = 200, body = Brief)))]
async fn status(State(runtime): State<Runtime>, Id { id }: Id) -> Reply<Brief> {
    Ok(Json(Brief::new(&runtime, find(&runtime, &id)?)))
}

/// Whether all that was committed before this call is delivered. It waits up to three seconds for that.
#[utoipa::path(get, path = "/api/v2/changefeeds/{id}/synced", tag = "changefeeds", params(Id), responses((status = 200, body = Synced)))]
async fn synced(State(runtime): State<Runtime>, Id { id }: Id) -> Reply<Synced> {
    let doubt = match tokio::time::timeout(SYNC_LIMIT, runtime.caught_up(&id)).await {
        Ok(outcome) => outcome.err().map(|error| error.cause().to_owned()),
        Err(_) => Some("changes are still on their way".to_owned()),
    };
    let status = find(&runtime, &id)?;
    let ended =
        (status.state == control::State::Finished).then(|| "it has finished, and takes no later changes".to_owned());
    Ok(Json(Synced::new(&runtime, &status, ended.or(doubt))))
}

/// What holds a changefeed, in plain words, and the command to run next.
#[utoipa::path(get, path = "/api/v2/changefeeds/{id}/explain", tag = "changefeeds", params(Id), responses((status = 200, body = Explanation)))]
async fn explain(State(runtime): State<Runtime>, Id { id }: Id) -> Reply<Explanation> {
    Ok(Json(Explanation::new(&find(&runtime, &id)?, runtime.explain(&id).ok_or_else(|| missing(&id))?)))
}

/// Lag and throughput in each of the last 300 seconds, oldest first.
#[utoipa::path(get, path = "/api/v2/changefeeds/{id}/history", tag = "changefeeds", params(Id, Page), responses((status = 200, body = List<Sample>)))]
async fn history(State(runtime): State<Runtime>, Id { id }: Id, Asked(page): Asked<Page>) -> Reply<List<Sample>> {
    find(&runtime, &id)?;
    Ok(Json(page.of(runtime.history(&id), Sample::from)?))
}

/// Each changefeed's last hundred faults and the responses to them, newest first.
#[utoipa::path(get, path = "/api/v2/faults", tag = "changefeeds", params(Concerning, Page), responses((status = 200, body = List<Fault>)))]
async fn faults(
    State(runtime): State<Runtime>,
    Asked(asked): Asked<Concerning>,
    Asked(page): Asked<Page>,
) -> Reply<List<Fault>> {
    let feeds =
        asked.changefeed.map_or_else(|| Ok(runtime.changefeeds()), |id| find(&runtime, &id).map(|it| vec![it]))?;
    let mut all =
        Vec::from_iter(feeds.iter().flat_map(|feed| runtime.faults(&feed.id).into_iter().map(|it| (&feed.id, it))));
    all.sort_by_key(|(_, fault)| std::cmp::Reverse(fault.time));
    Ok(Json(page.of(all, |(id, fault)| Fault::new(id, fault))?))
}
