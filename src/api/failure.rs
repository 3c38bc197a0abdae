//! Errors in TiCDC's form.

use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, ResponseBuilder};

use crate::error::{Error, ErrorKind};

pub(super) type Reply<T> = Result<axum::Json<T>, Failure>;

#[derive(Clone, Serialize, ToSchema)]
pub(super) struct Failure {
    #[serde(skip)]
    pub status: StatusCode,
    /// The cause, then `. Fix: ` and the remedy.
    pub error_msg: String,
    #[schema(example = "CDC:ErrChangeFeedNotExists")]
    error_code: &'static str,
}

impl Failure {
    pub fn new(status: StatusCode, error_code: &'static str, cause: &str, remedy: &str) -> Self {
        Self { status, error_code, error_msg: Error::config(cause, remedy).to_string() }
    }
}

pub(super) fn code(error: &Error) -> &'static str {
    match error.kind() {
        ErrorKind::Config => "CDC:ErrAPIInvalidParam",
        ErrorKind::UnknownChangefeed => "CDC:ErrChangeFeedNotExists",
        ErrorKind::DuplicateChangefeed => "CDC:ErrChangeFeedAlreadyExists",
        ErrorKind::Denied => "CDC:ErrAccessDenied",
        ErrorKind::Prerequisite => "CDC:ErrPrerequisite",
        ErrorKind::Unavailable => "CDC:ErrUnavailable",
        ErrorKind::Standby => "CDC:ErrNotOwner",
        ErrorKind::HistoryGone => "CDC:ErrSnapshotLostByGC",
        ErrorKind::NeedsCopy => "CDC:ErrNeedsCopy",
        ErrorKind::Data => "CDC:ErrData",
        ErrorKind::OutputClosed => "CDC:ErrOutputClosed",
        ErrorKind::DataDir => "CDC:ErrDataDir",
        ErrorKind::Interrupted => "CDC:ErrInterrupted",
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Standby => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Unavailable | ErrorKind::Interrupted | ErrorKind::DataDir => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, error_msg: error.to_string(), error_code: code(&error) }
    }
}

/// The [gateway](super::gateway) writes the body, once it has taken out the secrets that the request had.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

pub(super) async fn no_route() -> Failure {
    Failure::new(StatusCode::NOT_FOUND, "CDC:ErrNotFound", "there is no such route", "see /api/v2/openapi.json")
}

pub(super) async fn no_method(method: Method) -> Failure {
    let cause = format!("this route does not take {method}");
    Failure::new(StatusCode::METHOD_NOT_ALLOWED, "CDC:ErrMethodNotAllowed", &cause, "see /api/v2/openapi.json")
}

/// Says that every operation can fail, and gives each success the description that OpenAPI demands.
pub(super) fn document(document: &mut OpenApi) {
    let content = Content::new(Some(Ref::from_schema_name("Failure")));
    let response = ResponseBuilder::new().description("An error").content("application/json", content).build();
    let paths = document.paths.paths.values_mut();
    for operation in paths.flat_map(|it| [&mut it.get, &mut it.post, &mut it.put, &mut it.delete]).flatten() {
        for success in operation.responses.responses.values_mut() {
            if let RefOr::T(success) = success {
                "Success".clone_into(&mut success.description);
            }
        }
        operation.responses.responses.insert("default".to_owned(), response.clone().into());
    }
}
