//! What every request passes through: the check of its access, the limits on its body, and the making of its error.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Query, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::Access;
use super::failure::Failure;
use crate::config::Uri;
use crate::error::Error;
use crate::runtime::Runtime;

/// The longest body that a request may have.
pub const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_LIMIT: Duration = Duration::from_secs(10);
/// The most of an error that is sent. It may quote the request.
const MAX_MESSAGE_BYTES: usize = 8 << 10;

pub(super) async fn pass(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    let (target, body) = (head.uri.clone(), receive(&access, &mut head, body).await);
    let mut response = match body.clone() {
        Ok(body) => next.run(Request::from_parts(head, body.into())).await,
        Err(failure) => failure.into_response(),
    };
    if let Some(mut failure) = response.extensions_mut().remove::<Failure>() {
        // A URI that was given in the wrong place is quoted back.
        let pieces = target.path().split('/').chain(target.query().unwrap_or_default().split(['&', '=']));
        let pieces = pieces.map(|piece| percent_decode_str(piece).decode_utf8_lossy());
        let body = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
        failure.error_msg = mask(&Value::Array(vec![pieces.collect(), body]), failure.error_msg);
        failure.error_msg.truncate(failure.error_msg.floor_char_boundary(MAX_MESSAGE_BYTES));
        let challenge = (failure.status == StatusCode::UNAUTHORIZED)
            .then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"Tidemill\"")]);
        response = (failure.status, challenge, axum::Json(failure)).into_response();
    }
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// A replica that stands by knows of no changefeed, and must not say that there are none.
pub(super) async fn if_active(
    State(runtime): State<Runtime>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    runtime.check_active()?;
    Ok(next.run(request).await)
}

async fn receive(access: &Access, head: &mut Parts, body: Body) -> Result<Bytes, Failure> {
    let host = access.admit(head)?;
    head.extensions.insert(host);
    let Query(pairs) = Query::<Vec<(String, String)>>::try_from_uri(&head.uri).unwrap_or_default();
    for (_, keyspace) in pairs.iter().filter(|(name, _)| name == "keyspace" || name == "namespace") {
        check_keyspace(keyspace)?;
    }
    let too_long = || {
        let cause = format!("the request's body is longer than {MAX_BODY_BYTES} bytes, or is cut short");
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "CDC:ErrAPIInvalidParam", &cause, "select tables with globs")
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_long());
    }
    let body = tokio::time::timeout(BODY_LIMIT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await.map_err(|_| {
        let cause = format!("the request's body did not arrive within {BODY_LIMIT:?}");
        Failure::new(StatusCode::REQUEST_TIMEOUT, "CDC:ErrAPIInvalidParam", &cause, "send it again")
    })?;
    body.map_err(|_| too_long())
}

pub(super) fn check_keyspace(keyspace: &str) -> Result<(), Error> {
    match keyspace {
        "" | "default" => Ok(()),
        _ => Err(Error::config("a keyspace only makes sense on TiKV", "give \"default\", or leave it out")),
    }
}

fn mask(given: &Value, message: String) -> String {
    match given {
        Value::String(text) => Uri::mask(text, message),
        Value::Array(items) => items.iter().fold(message, |message, item| mask(item, message)),
        Value::Object(map) => map.iter().fold(message, |message, (key, item)| mask(item, Uri::mask(key, message))),
        _ => message,
    }
}
