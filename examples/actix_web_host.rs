//! An actix-web service that counts a database's changes, and serves the counts and the changefeed's status.
//!
//! ```sh
//! cargo run --example actix_web_host -- $URI 127.0.0.1:8080
//! curl localhost:8080/changes localhost:8080/status
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Mutex;

use actix_web::{App, HttpServer, Responder, get, web};
use tidemill::{Batches, Changefeed, Runtime, Snapshot};

/// Changes by table.
type Counts = Mutex<BTreeMap<String, u64>>;

#[get("/changes")]
async fn changes(counts: web::Data<Counts>) -> impl Responder {
    web::Json(counts.lock().unwrap().clone())
}

#[get("/status")]
async fn status(runtime: web::Data<Runtime>) -> impl Responder {
    web::Json(runtime.changefeeds())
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
    // The counts start over with the process, so there is nothing to resume.
    let runtime = Runtime::builder().ephemeral().start().await?;
    let batches = runtime.subscribe(Changefeed::new("counts", source_uri).snapshot(Snapshot::Never)).await?;
    let (counts, handle) = (web::Data::new(Counts::default()), web::Data::new(runtime.clone()));
    let counter = actix_web::rt::spawn(count(batches, counts.clone()));

    let app = move || App::new().app_data(counts.clone()).app_data(handle.clone()).service(changes).service(status);
    let server = HttpServer::new(app).workers(1).bind(address)?;
    println!("listening on {}", server.addrs()[0]);
    server.run().await?;
    runtime.shutdown().await?;
    Ok(counter.await??)
}
