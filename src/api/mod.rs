//! The HTTP API, the metrics and the dashboard, for a host to mount in its own server.
//!
//! ```
//! use tidemill::api::{Access, Api, http};
//!
//! # #[tokio::main]
//! # async fn main() -> tidemill::Result<()> {
//! let runtime = tidemill::Runtime::builder().ephemeral().start().await?;
//! let api = Api::new(runtime.clone(), Access::token("a long random text")?);
//!
//! // With axum:
//! let app: axum::Router = axum::Router::new().nest_service("/cdc", api.router());
//!
//! // With any other server:
//! let request = http::Request::get("http://localhost/api/v2/changefeeds").body(Vec::new()).unwrap();
//! assert_eq!(api.respond(request).await.status(), 401);
//! # runtime.shutdown().await
//! # }
//! ```

mod access;
mod changefeeds;
mod dashboard;
mod failure;
mod gateway;
mod input;
mod metrics;
mod moves;
mod nodes;
mod order;
mod service;
mod views;

use std::sync::Arc;

pub use access::Access;
use axum::Router;
use axum::body::{Body, Bytes};
pub use axum::http;
pub use gateway::MAX_BODY_BYTES;
use tower_service::Service;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;

use crate::runtime::Runtime;

/// The routes of one runtime. Clones are cheap. Its futures need Tokio's timers, as axum and actix-web have them.
#[derive(Clone, Debug)]
pub struct Api(Router);

#[derive(OpenApi)]
#[openapi(
    info(title = "Tidemill", description = "Changefeeds, nodes and moves. Every error has the form of `Failure`."),
    components(schemas(failure::Failure)),
    security((), ("token" = []))
)]
struct Document;

impl Api {
    /// Serves this runtime to those who have access.
    pub fn new(runtime: Runtime, access: Access) -> Self {
        let if_active = axum::middleware::from_fn_with_state(runtime.clone(), gateway::if_active);
        let parts = [
            changefeeds::routes().merge(nodes::routes()).merge(moves::routes()).route_layer(if_active),
            service::routes(),
        ];
        let routes = parts.into_iter().fold(OpenApiRouter::with_openapi(Document::openapi()), OpenApiRouter::merge);
        let (routes, mut document) = routes.split_for_parts();
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme("token", bearer);
        document.info.license = None;
        failure::document(&mut document);
        let routes = routes
            .route("/", axum::routing::get(dashboard::page))
            .route("/api/v2/openapi.json", axum::routing::get(async move || axum::Json(document)))
            .fallback(failure::no_route)
            .method_not_allowed_fallback(failure::no_method)
            .layer(axum::middleware::from_fn_with_state(Arc::new(access), gateway::pass));
        Self(routes.with_state(runtime))
    }

    /// The routes for axum. They work under any prefix.
    pub fn router(&self) -> Router {
        self.0.clone()
    }

    /// Answers one request, whose path has no prefix.
    pub async fn respond(&self, request: http::Request<impl Into<Bytes>>) -> http::Response<Bytes> {
        let Ok(response) = self.router().call(request.map(|body| Body::from(body.into()))).await;
        let (head, body) = response.into_parts();
        http::Response::from_parts(head, axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default())
    }
}

impl Runtime {
    /// The metrics in Prometheus's text format, for a host to add to its own.
    pub fn metrics(&self) -> String {
        metrics::render(self)
    }
}
