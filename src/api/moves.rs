//! The routes about spans, their moves, and the decisions behind those.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::changefeeds::find;
use super::failure::Reply;
use super::input::{Asked, Concerning, Given, Id, List, Nothing, Page, node, number};
use super::views::moves::{Decision, Move, Span, Table};
use crate::change::SpanId;
use crate::control::ControlEventKind;
use crate::error::{Error, Result};
use crate::protocol::MoveId;
use crate::runtime::{Destination, Runtime};

pub(super) fn routes() -> OpenApiRouter<Runtime> {
    OpenApiRouter::new()
        .routes(routes!(spans))
        .routes(routes!(tables))
        .routes(routes!(move_table))
        .routes(routes!(split_table))
        .routes(routes!(merge_table))
        .routes(routes!(list_moves))
        .routes(routes!(await_move))
        .routes(routes!(cancel_move))
        .routes(routes!(decisions))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OnNode {
    /// Only those on this node.
    node_id: Option<String>,
}

/// A running changefeed's spans and their nodes.
#[utoipa::path(get, path = "/api/v2/changefeeds/{id}/spans", tag = "moves", params(Id, OnNode, Page), responses((status = 200, body = List<Span>)))]
async fn spans(
    State(runtime): State<Runtime>,
    Id { id }: Id,
    Asked(on): Asked<OnNode>,
    Asked(page): Asked<Page>,
) -> Reply<List<Span>> {
    let (spans, only) =
        (runtime.board().spans_of(&find(&runtime, &id)?.id), on.node_id.as_deref().map(node).transpose()?);
    Ok(Json(page.of(spans.values().filter(|span| only.is_none_or(|node| node == span.node)), Span::from)?))
}

/// A running changefeed's tables and their spans. A split table is listed once for each part.
#[utoipa::path(get, path = "/api/v2/changefeeds/{id}/tables", tag = "moves", params(Id, Page), responses((status = 200, body = List<Table>)))]
async fn tables(State(runtime): State<Runtime>, Id { id }: Id, Asked(page): Asked<Page>) -> Reply<List<Table>> {
    let spans = runtime.board().spans_of(&find(&runtime, &id)?.id);
    let all = spans.values().flat_map(|span| span.tables.iter().map(move |table| (table, span)));
    Ok(Json(page.of(all, |(table, span)| Table::new(table, span))?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Relocation {
    /// As `schema.table`. Its span takes all its tables along.
    table: Option<String>,
    /// In place of `table`: one span, such as a part of a split table.
    span_id: Option<String>,
    target_node_id: String,
    /// Even if that node is overloaded or cooling down.
    #[serde(default)]
    force: bool,
}

fn started(runtime: &Runtime, ids: Result<Vec<MoveId>>) -> Reply<List<Move>> {
    Ok(Json(ids?.into_iter().filter_map(|id| runtime.board().find_move(id)).map(Move::from).collect()))
}

/// Starts a move for each span of a table that is not on the node already.
#[utoipa::path(post, path = "/api/v2/changefeeds/{id}/move_table", tag = "moves", params(Id), request_body = Relocation, responses((status = 200, body = List<Move>)))]
async fn move_table(
    State(runtime): State<Runtime>,
    Id { id }: Id,
    Given(given): Given<Relocation>,
) -> Reply<List<Move>> {
    let node = node(&given.target_node_id)?;
    let to = if given.force { Destination::forced(node) } else { node.into() };
    let ids = match (given.table, given.span_id) {
        (Some(table), None) => runtime.move_table(&id, &table, to).await,
        (None, Some(span)) => runtime.move_span(&id, SpanId(number("span", &span)?), to).await,
        _ => Err(Error::config("a move needs either a table or a span_id", "give one of them")),
    };
    started(&runtime, ids)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Split {
    table: String,
    /// 2 to 64.
    parts: usize,
}

/// Starts to cut a table into parts by key hash.
#[utoipa::path(post, path = "/api/v2/changefeeds/{id}/split_table", tag = "moves", params(Id), request_body = Split, responses((status = 200, body = List<Move>)))]
async fn split_table(State(runtime): State<Runtime>, Id { id }: Id, Given(given): Given<Split>) -> Reply<List<Move>> {
    started(&runtime, runtime.split_table(&id, &given.table, given.parts).await)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Merge {
    table: String,
}

/// Starts to make one span of a split table.
#[utoipa::path(post, path = "/api/v2/changefeeds/{id}/merge_table", tag = "moves", params(Id), request_body = Merge, responses((status = 200, body = List<Move>)))]
async fn merge_table(State(runtime): State<Runtime>, Id { id }: Id, Given(given): Given<Merge>) -> Reply<List<Move>> {
    started(&runtime, runtime.merge_table(&id, &given.table).await)
}

/// The moves in flight, then the last 1,024 that have ended; each newest first.
#[utoipa::path(get, path = "/api/v2/moves", tag = "moves", params(Concerning, Page), responses((status = 200, body = List<Move>)))]
async fn list_moves(
    State(runtime): State<Runtime>,
    Asked(asked): Asked<Concerning>,
    Asked(page): Asked<Page>,
) -> Reply<List<Move>> {
    let mut all = Vec::from_iter(runtime.moves().into_iter().rev().filter(|it| asked.includes(&it.changefeed)));
    all.sort_by_key(|it| it.outcome.is_some());
    Ok(Json(page.of(all, Move::from)?))
}

/// Waits until a move has ended. Every step has a deadline, so it will.
#[utoipa::path(get, path = "/api/v2/moves/{id}/outcome", tag = "moves", params(Id), responses((status = 200, body = Move)))]
async fn await_move(State(runtime): State<Runtime>, Id { id }: Id) -> Reply<Move> {
    Ok(Json(runtime.move_ended(MoveId(number("move", &id)?)).await?.into()))
}

/// Rolls a move back, unless its destination has taken over already, and says how it ended.
#[utoipa::path(post, path = "/api/v2/moves/{id}/cancel", tag = "moves", params(Id), responses((status = 200, body = Move)))]
async fn cancel_move(State(runtime): State<Runtime>, Id { id }: Id, _: Given<Nothing>) -> Reply<Move> {
    Ok(Json(runtime.cancel_move(MoveId(number("move", &id)?)).await?.into()))
}

/// The last 1,024 choices and refusals of the scheduler, and changes to nodes, with their reasons; newest first.
#[utoipa::path(get, path = "/api/v2/decisions", tag = "moves", params(Concerning, Page), responses((status = 200, body = List<Decision>)))]
async fn decisions(
    State(runtime): State<Runtime>,
    Asked(asked): Asked<Concerning>,
    Asked(page): Asked<Page>,
) -> Reply<List<Decision>> {
    let all = runtime.board().decisions();
    let all = all.iter().rev().filter(|event| match &event.kind {
        ControlEventKind::Chosen { changefeed, .. } | ControlEventKind::Refused { changefeed, .. } => {
            asked.includes(changefeed)
        }
        _ => true,
    });
    Ok(Json(page.of(all, |event| Decision::from(&**event))?))
}
