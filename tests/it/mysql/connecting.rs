//! Logging in, TLS, and servers that are not set up to be read.

use tidemill::ErrorKind::{Config, Denied, Prerequisite};
use tidemill::{Changefeed, Runtime, Source};

use super::{TABLE, Tap, source};
use crate::postgres::reader::assert_error;
use crate::support::mysql::{Flavor, PASSWORD, Server, on_both};
use crate::support::process::{Process, tidemill};

on_both!(what_is_wrong_is_refused_with_its_fix, the_binary_resumes_from_its_checkpoint);

async fn what_is_wrong_is_refused_with_its_fix(flavor: Flavor) {
    let server = Server::start(flavor, &["--binlog-ignore-db=unlogged"]).await;
    server.execute(&format!("{TABLE}; CREATE DATABASE unlogged; CREATE TABLE unlogged.t LIKE t")).await;
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let refused = async |uri: &str, kind, words: &[&str]| {
        let error = runtime.create(Changefeed::new("feed", uri).sink("blackhole://")).await.unwrap_err();
        assert_error(&error, kind, words);
        assert!(!error.to_string().contains("hunter2"));
    };
    let shop = format!("{}shop", server.uri());
    refused(&server.uri(), Prerequisite, &["leaves unlogged.t out", "binlog-ignore-db"]).await;
    refused(&shop.replace(PASSWORD, "hunter2-wrong"), Denied, &["password"]).await;
    refused(&format!("{shop}?sslmode=disable"), Config, &["did you mean \"ssl-mode\""]).await;
    for (name, wrong, right) in [
        ("binlog_format", "MIXED", "ROW"),
        ("binlog_row_image", "NOBLOB", "FULL"),
        ("binlog_row_metadata", "MINIMAL", "FULL"),
    ] {
        server.execute(&format!("SET GLOBAL {name} = {wrong}")).await;
        refused(&shop, Prerequisite, &[&format!("{name} is {wrong}"), &format!("{name} = {right}")]).await;
        server.execute(&format!("SET GLOBAL {name} = {right}")).await;
    }
    for privilege in ["REPLICATION SLAVE", "REPLICATION CLIENT"] {
        server.execute(&format!("REVOKE {privilege} ON *.* FROM cdc@'127.0.0.1'")).await;
        refused(&shop, Denied, &["GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT"]).await;
        server.execute(&format!("GRANT {privilege} ON *.* TO cdc@'127.0.0.1'")).await;
    }
    runtime.create(Changefeed::new("feed", shop).sink("blackhole://")).await.unwrap();
    runtime.shutdown().await.unwrap();
}

async fn the_binary_resumes_from_its_checkpoint(flavor: Flavor) {
    let server = Server::start(flavor, if flavor == Flavor::MySql { &["--gtid-mode=OFF"] } else { &[] }).await;
    let (folder, uri) = (tempfile::tempdir().unwrap(), server.uri());
    server.execute(&format!("{TABLE}; CREATE TABLE child (id int PRIMARY KEY, t int, FOREIGN KEY (t) REFERENCES t (id) ON DELETE CASCADE)")).await;
    server.execute("GRANT REFERENCES ON shop.* TO cdc@'127.0.0.1'").await;
    let run = async || {
        Process::run(tidemill(folder.path(), &["run", "--source-uri", &uri, "-c", "shop", "--until-caught-up"]))
            .await
            .succeeded()
    };
    // M5: a consumer of events is told.
    let first = run().await.stderr;
    assert!(first.contains("does not log what foreign keys do to shop.child") && !first.contains("slot"), "{first}");
    for id in 1..=2 {
        server.execute(&format!("INSERT INTO t VALUES ({id}, 7); FLUSH BINARY LOGS")).await;
        let changes = run().await.changes();
        assert_eq!(Vec::from_iter(changes.iter().map(|it| &it["after"])), [&serde_json::json!({"id": id, "v": 7})]);
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn tls_is_used_and_checked_as_asked_on_mysql() {
    let folder = tempfile::tempdir().unwrap();
    let [ours, key] = ["server.crt", "server.key"].map(|name| folder.path().join(name).display().to_string());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=mysql -addext subjectAltName=IP:127.0.0.1";
    let mut openssl = tokio::process::Command::new("openssl");
    openssl.args(request.split(' ')).args(["-addext", "basicConstraints=CA:FALSE", "-keyout", &key, "-out", &ours]);
    Process::run(openssl).await.succeeded();
    let server = Server::start(Flavor::MySql, &[&format!("--ssl-cert={ours}"), &format!("--ssl-key={key}")]).await;
    server.execute(&format!("{TABLE}; ALTER USER cdc@'127.0.0.1' REQUIRE SSL")).await;
    let (uri, other) = (server.uri(), crate::support::server_setting("TIDEMILL_TEST_KAFKA_CERT"));
    for (id, query) in [String::new(), format!("?ssl-mode=verify_ca&ssl-ca={ours}")].into_iter().enumerate() {
        let mut tap = Tap::new(&format!("{uri}{query}")).await;
        server.execute(&format!("INSERT INTO t VALUES ({id}, 0)")).await;
        assert_eq!(tap.lines().await, [format!("insert t (*id={id} v=0)")]);
    }
    for (query, words) in [
        ("ssl-mode=DISABLED".to_owned(), "Access denied"),
        (format!("ssl-ca={other}"), "TLS with"),
        ("ssl-ca=missing.pem".to_owned(), "TLS with"),
    ] {
        assert_error(&source(&format!("{uri}?{query}")).identify().await.unwrap_err(), Denied, &[words]);
    }
    let misnamed = format!("{}?ssl-mode=VERIFY_IDENTITY&ssl-ca={ours}", uri.replace("127.0.0.1", "localhost"));
    assert_error(&source(&misnamed).identify().await.unwrap_err(), Denied, &["not valid for name"]);
}
