//! An actix-web service that counts a database's changes, and serves the counts beside Tidemill's API and dashboard.
//!
//! ```sh
//! cargo run --example actix_web_host -- $URI 127.0.0.1:8080
//! curl localhost:8080/changes localhost:8080/cdc/api/v2/changefeeds localhost:8080/cdc/metrics
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::net::ToSocketAddrs;
use std::sync::Mutex;

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, Responder, get, web};
use tidemill::api::{Access, Api, http};
use tidemill::{Batches, Changefeed, Runtime, Snapshot};

/// Changes by table.
type Counts = Mutex<BTreeMap<String, u64>>;

#[get("/changes")]
async fn changes(counts: web::Data<Counts>) -> impl Responder {
    web::Json(counts.lock().unwrap().clone())
}

/// Hands a request under `/cdc` to Tidemill.
async fn tidemill(api: web::Data<Api>, request: HttpRequest, body: web::Bytes) -> Result<HttpResponse, Box<dyn Error>> {
    let path = request.uri().path_and_query().map_or("", |path| path.as_str()).trim_start_matches("/cdc");
    let mut passed =
        http::Request::builder().method(request.method().as_str()).uri(format!("/{}", path.trim_start_matches('/')));
    for (name, value) in request.headers() {
        passed = passed.header(name.as_str(), value.as_bytes());
    }
    let (head, body) = api.respond(passed.body(body)?).await.into_parts();
    let mut response = HttpResponse::build(head.status.as_u16().try_into()?);
    for (name, value) in &head.headers {
        response.append_header((name.as_str(), value.as_bytes()));
    }
    Ok(response.body(body))
}

async fn count(mut batches: Batches, counts: web::Data<Counts>) -> tidemill::Result<()> {
    while let Some(batch) = batches.next().await? {
        let mut counts = counts.lock().unwrap();
        for change in batch.changes() {
            *counts.entry(change.table().to_string()).or_default() += 1;
        }
        batch.ack();
    }
    Ok(())
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, source_uri, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: actix_web_host SOURCE_URI HOST:PORT".into());
    };
    let access = match std::env::var("TIDEMILL_TOKEN") {
        Ok(token) => Access::token(&token)?.allow_host(address),
        Err(_) if address.to_socket_addrs()?.all(|it| it.ip().is_loopback()) => Access::without_token(),
        Err(_) => return Err("beyond loopback, set TIDEMILL_TOKEN".into()),
    };
    // The counts start over with the process, so there is nothing to resume.
    let runtime = Runtime::builder().ephemeral().start().await?;
    let batches = runtime.subscribe(Changefeed::new("counts", source_uri).snapshot(Snapshot::Never)).await?;
    let (counts, api) = (web::Data::new(Counts::default()), web::Data::new(Api::new(runtime.clone(), access)));
    let counter = actix_web::rt::spawn(count(batches, counts.clone()));

    let app = move || {
        let cdc = web::scope("/cdc").app_data(api.clone()).default_service(web::to(tidemill));
        App::new().app_data(counts.clone()).service(changes).service(cdc)
    };
    let server = HttpServer::new(app).workers(1).bind(address)?;
    println!("listening on {}", server.addrs()[0]);
    server.run().await?;
    runtime.shutdown().await?;
    Ok(counter.await??)
}
