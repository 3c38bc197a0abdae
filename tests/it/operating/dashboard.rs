//! The dashboard in a browser. The pictures are left in `target/tmp`.

use serde_json::json;

use super::{Server, column};
use crate::support::browser::Browser;
use crate::support::postgres::Database;

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn it_shows_the_overloaded_node_its_cause_and_the_moves_that_rolled_back() {
    let (browser, folder) = (Browser::start().await, tempfile::tempdir().unwrap());
    let demo = Server::start(folder.path(), "demo --linger 60").await;
    browser.open(&demo.url).await;
    browser.sees(".node.bad", &["n3", "overloaded", "C is catching up"]).await;
    browser
        .sees("#why", &["Changefeed C is", "on node n3", "are for changefeed C", "update -c C --catch-up-rate"])
        .await;
    browser.sees("#moves tr", &["A move app.a", "→ n3", "prepare", "to its deadline"]).await;
    browser.photograph("dashboard-stuck.png").await;
    browser.sees("#moves tr", &["B move app.b", "→ n3", "rolled back", "n3 made no progress"]).await;
    browser.photograph("dashboard.png").await;
    browser.sees("#decisions li", &["n3", "overloaded", "C is catching up"]).await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.chart polyline').length").await, 6);
    assert_eq!(browser.complaints().await, json!([]));
    demo.says("move list", &["rolled-back after", "n3 made no progress"]).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn its_buttons_work_and_names_and_errors_stay_text() {
    const NAME: &str = "<img src=x onerror=alert(1)>";
    let (source, target, folder) = (Database::create().await, Database::create().await, tempfile::tempdir().unwrap());
    source.execute(&format!(r#"CREATE TABLE "{NAME}" (id int PRIMARY KEY)"#)).await;
    target.execute(&format!(r#"CREATE TABLE "{NAME}" (id int PRIMARY KEY CHECK (id > 0))"#)).await;
    let (browser, server) = (Browser::start().await, Server::start(folder.path(), "server").await);
    server
        .says(&format!("changefeed create -c a --source-uri {} --sink-uri {}", source.uri(), target.uri()), &[])
        .await;
    server.synced("a").await;
    browser.open(&server.url).await;

    browser.click("[data-post='changefeeds/a/pause']").await;
    browser.sees("#changefeeds tr", &["stopped", "Resume"]).await;
    browser.click("[data-post='changefeeds/a/resume']").await;
    let from = column(&server.json("changefeed spans -c a").await, "node_id");
    let (from, to) = if from == json!(["n1"]) { ("n1", "n2") } else { ("n2", "n1") };
    browser.click("[data-move=a]").await;
    browser.type_into("#mover[open] [name=subject]", &format!("public.{NAME}")).await;
    browser.type_into("#destinations", to).await;
    browser.click("#mover [name=force]").await;
    browser.click("#mover .primary").await;
    browser.sees("#moves tr", &[NAME, &format!("{from} → {to}"), "done"]).await;
    browser.click(&format!("[data-post='captures/{to}/drain']")).await;
    browser.sees("#moves tr", &[&format!("{to} → {from}"), "done"]).await;
    assert_eq!(browser.complaints().await, json!([]));
    browser.click(&format!("[data-post='captures/{from}/drain']")).await;
    browser.sees("#outcome", &["last node that is not draining"]).await;

    source.execute(&format!(r#"INSERT INTO "{NAME}" VALUES (0)"#)).await;
    browser.sees("#faults li", &["halt", NAME]).await;
    browser.sees("#why", &["has failed", NAME, "changefeed skip"]).await;
    browser.photograph("dashboard-failed.png").await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);
    assert!(!browser.evaluate("document.body.innerText").await.as_str().unwrap().contains(Database::PASSWORD));
    server.stop().await;
    browser.sees("#connection", &["No answer"]).await;
}
