//! The examples, run as their comments say.

use crate::support::postgres::Database;
use crate::support::process::{Process, example};
use crate::support::{eventually, http};

#[tokio::test]
async fn the_custom_sink_writes_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("changes.log");
    let ended = Process::run(example("custom_sink", &[file.to_str().unwrap()])).await.succeeded();
    assert_eq!(ended.stdout, "delivered up to 0/2\n");
    let expected = [
        "0000000000000000-10000000 reset shop.orders null",
        "0000000000000000-10000001 read_done shop.orders null",
        r#"0000000000000001-00000000 insert shop.orders {"id":1,"item":"rope"}"#,
        r#"0000000000000001-00000001 insert shop.orders {"id":2,"item":"sail"}"#,
        "0000000000000002-00000000 delete shop.orders null",
    ];
    assert_eq!(std::fs::read_to_string(file).unwrap().lines().collect::<Vec<_>>(), expected);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_tokio_host_keeps_its_index_and_resumes() {
    let (database, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    database
        .execute("CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL, total numeric NOT NULL)")
        .await;
    let start = || Process::start(example("tokio_host", &[&database.uri(), folder.path().to_str().unwrap()]));
    let mut host = start();
    host.line("ready").await;
    database.execute("INSERT INTO orders VALUES (1, 'a', 19.90), (2, 'b', 5); DELETE FROM orders WHERE id = 2").await;
    database.execute("UPDATE orders SET id = 7").await;
    host.line(r#"{7: "a owes 19.90"}"#).await;
    host.signal(libc::SIGINT).await.succeeded();

    database.execute("INSERT INTO orders VALUES (8, 'c', 1)").await;
    assert_eq!(start().line("owes").await, r#"{8: "c owes 1"}"#);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_actix_web_host_serves_its_counts() {
    let database = Database::create().await;
    database.execute("CREATE TABLE t (id int PRIMARY KEY)").await;
    let mut host = Process::start(example("actix_web_host", &[&database.uri(), "127.0.0.1:0"]));
    let address = host.line("listening on ").await.replace("listening on ", "");
    let get = async |path: &str| http::get(&format!("http://{address}{path}")).await.text;
    database.execute("INSERT INTO t VALUES (1), (2), (3)").await;
    eventually("the rows are counted", async || get("/changes").await.ends_with(r#"{"public.t":3}"#).then_some(()))
        .await;
    let status = get("/cdc/api/v2/changefeeds?state=normal").await;
    assert!(status.contains(r#""state":"normal""#) && !status.contains(Database::PASSWORD), "{status}");
    assert!(get("/cdc/metrics").await.contains(r#"tidemill_changefeed_tables{changefeed="counts"} 1"#));
    assert!(get("/cdc").await.contains("<title>Tidemill"));
    host.signal(libc::SIGTERM).await.succeeded();
    assert_eq!((database.slots().await, database.publications().await), (vec![], vec![]));
}
