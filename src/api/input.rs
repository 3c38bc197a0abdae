//! Reading a request: its body, its query, and the ids in it. Every mistake becomes a [`Failure`].

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::failure::Failure;
use crate::change::NodeId;
use crate::error::{Error, Result};

const DEFAULT_LIMIT: usize = 1000;
const MAX_LIMIT: usize = 10_000;

fn invalid(cause: impl Into<String>) -> Failure {
    Error::config(cause, "correct the request; /api/v2/openapi.json describes it").into()
}

/// A JSON body, whatever its content type says. An empty one is an empty object.
pub(super) struct Given<T>(pub T);

impl<T: DeserializeOwned, S: Sync + Send> FromRequest<S> for Given<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self, Failure> {
        let bytes = Bytes::from_request(request, state).await.map_err(|error| invalid(error.body_text()))?;
        let text = if bytes.trim_ascii().is_empty() { b"{}" } else { &*bytes };
        let json: Value =
            serde_json::from_slice(text).map_err(|error| invalid(format!("the body is not JSON: {error}")))?;
        if !json.is_object() {
            return Err(invalid("the body is not a JSON object"));
        }
        serde_path_to_error::deserialize(json).map(Self).map_err(|error| invalid(error.to_string()))
    }
}

/// A body that says nothing.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

/// Parameters from the query.
pub(super) struct Asked<T>(pub T);

impl<T: DeserializeOwned, S: Sync + Send> FromRequestParts<S> for Asked<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        Query::try_from_uri(&parts.uri).map(|Query(asked)| Self(asked)).map_err(|error| invalid(error.body_text()))
    }
}

/// The `{id}` in the path.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Id {
    pub id: String,
}

impl<S: Sync + Send> FromRequestParts<S> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        Path::from_request_parts(parts, state).await.map(|Path(id)| id).map_err(|error| invalid(error.body_text()))
    }
}

/// The number in an id such as `m7`, which may be given without its letter.
pub(super) fn number<T: std::str::FromStr>(what: &str, id: &str) -> Result<T> {
    let letter = &what[..1];
    let malformed = |_| Error::config(format!("{id:?} is not the id of a {what}"), format!("write it like {letter}2"));
    id.strip_prefix(letter).unwrap_or(id).parse().map_err(malformed)
}

pub(super) fn node(id: &str) -> Result<NodeId> {
    number("node", id).map(NodeId)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Page {
    /// The most items, up to 10,000; by default 1,000.
    limit: Option<usize>,
    /// How many items to leave out first.
    offset: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct List<T> {
    /// How many there are on all pages.
    total: usize,
    items: Vec<T>,
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let items = Vec::from_iter(items);
        Self { total: items.len(), items }
    }
}

impl Page {
    /// Only the items on the page are given to `view`.
    pub fn of<I, T>(&self, all: impl IntoIterator<Item = I>, view: impl FnMut(I) -> T) -> Result<List<T>> {
        let (offset, limit) = (self.offset.unwrap_or(0), self.limit.unwrap_or(DEFAULT_LIMIT));
        if limit > MAX_LIMIT {
            return Err(Error::config(
                format!("a page cannot have {limit} items"),
                format!("ask for up to {MAX_LIMIT}"),
            ));
        }
        let mut all = all.into_iter();
        let before = all.by_ref().take(offset).count();
        let items = Vec::from_iter(all.by_ref().take(limit).map(view));
        Ok(List { total: before + items.len() + all.count(), items })
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Concerning {
    /// Only what concerns this changefeed.
    pub changefeed: Option<String>,
}

impl Concerning {
    pub fn includes(&self, changefeed: &str) -> bool {
        self.changefeed.as_ref().is_none_or(|asked| asked == changefeed)
    }
}
