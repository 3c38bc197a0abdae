//! TLS, SASL and access rights, on the broker's secured listeners.

use std::time::{Duration, Instant};

use bytes::BufMut;
use tidemill::ErrorKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Shop, assert_says, ids};
use crate::support::kafka::Topic;
use crate::support::postgres::Database;
use crate::support::process::{Process, tidemill};
use crate::support::server_setting;

const APP: &str = "sasl-user=app&sasl-password=app-secret";
/// Less than the time for which brokers that do not answer are tried again.
const PROMPT: Duration = Duration::from_secs(9);

/// Kafka's numbers for kinds of resource, and for operations.
const TOPIC: u8 = 2;
const TRANSACTIONAL_ID: u8 = 5;
const READ: u8 = 3;
const WRITE: u8 = 4;
const CREATE: u8 = 5;
const DELETE: u8 = 6;

fn setting(ending: &str) -> String {
    server_setting(&format!("TIDEMILL_TEST_KAFKA_{ending}"))
}

/// Lets the user `app` do this to all that starts with `prefix`. rust-rdkafka has no call for CreateAcls.
async fn allow(topic: &Topic, resource: u8, prefix: &str, operations: &[u8]) {
    const PREFIXED: u8 = 4;
    const ALLOW: u8 = 3;
    let string = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    // The API's key and version, a correlation id, and an empty client id.
    let mut request = vec![0, 30, 0, 1, 0, 0, 0, 0, 0, 0];
    request.put_u32(operations.len() as u32);
    for &operation in operations {
        let (name, user, host) = (string(prefix), string("User:app"), string("*"));
        request.extend([&[resource][..], &name, &[PREFIXED], &user, &host, &[operation, ALLOW]].concat());
    }
    let mut broker = TcpStream::connect(&topic.brokers).await.unwrap();
    broker.write_all(&[&(request.len() as u32).to_be_bytes(), &request[..]].concat()).await.unwrap();
    let mut response = vec![0; broker.read_u32().await.unwrap() as usize];
    broker.read_exact(&mut response).await.unwrap();
    assert_eq!(response[12..14], [0, 0], "{}", String::from_utf8_lossy(&response));
}

/// A fresh topic. `app` has these rights to it, and those that the manual lists for delivering exactly once.
async fn topic_with_rights(operations: &[u8]) -> Topic {
    let topic = Topic::fresh();
    allow(&topic, TOPIC, &topic.name, operations).await;
    allow(&topic, TOPIC, "tidemill-progress-", &[CREATE, WRITE, READ, DELETE]).await;
    allow(&topic, TRANSACTIONAL_ID, "tidemill-", &[WRITE]).await;
    topic
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn every_way_to_authenticate_delivers() {
    let (cert, key) = (setting("CERT"), setting("KEY"));
    for (listener, params) in [
        ("SASL", format!("sasl-mechanism=plain&{APP}")),
        ("SASL", format!("sasl-mechanism=SCRAM-SHA-256&{APP}")),
        ("SASL_TLS", format!("sasl-mechanism=scram-sha-512&{APP}&ca={cert}")),
        ("SASL_TLS", format!("sasl-mechanism=plain&{APP}&enable-tls=true&insecure-skip-verify=true")),
        ("TLS", format!("ca={cert}&cert={cert}&key={key}")),
    ] {
        let topic = topic_with_rights(&[CREATE, WRITE]).await;
        let shop = Shop::open(topic.at(setting(listener)).uri_with(&params)).await.unwrap();
        shop.insert(&shop.orders, [1], "x");
        shop.caught_up().await.unwrap();
        assert_eq!(ids(&topic.read().await.concat()), [1], "{params}");
        shop.runtime.remove("feed").await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn wrong_credentials_fail_at_once_and_the_right_ones_resume_with_nothing_lost() {
    let topic = topic_with_rights(&[CREATE, WRITE]).await;
    let (secured, right) =
        (topic.at(setting("SASL_TLS")), format!("sasl-mechanism=plain&{APP}&ca={}", setting("CERT")));
    let shop = Shop::open(secured.uri_with(&format!("{right}&partition-num=1"))).await.unwrap();
    shop.insert(&shop.orders, [1], "x");
    shop.caught_up().await.unwrap();
    shop.runtime.pause("feed").await.unwrap();
    shop.insert(&shop.orders, [2], "x");

    for (wrong, kind, words) in [
        ("sasl-password=hunter2", ErrorKind::Denied, "password"),
        ("sasl-password=hunter2&sasl-mechanism=scram-sha-256", ErrorKind::Denied, "password"),
        ("ca=&enable-tls=true", ErrorKind::Denied, "certificate verify failed"),
        ("ca=missing.pem", ErrorKind::Config, "ca, cert and key"),
    ] {
        let started = Instant::now();
        let error = shop.create(secured.uri_with(&format!("{right}&{wrong}")), "").await.unwrap_err();
        assert_says(&error, kind, &[words]);
        assert!(started.elapsed() < PROMPT && !error.to_string().contains("hunter2"), "{error}");
    }
    shop.create(secured.uri_with(&right), "").await.unwrap();
    shop.caught_up().await.unwrap();
    assert_eq!(ids(&topic.read().await.concat()), [1, 2]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_missing_client_certificate_fails_at_once() {
    let uri = Topic::fresh().at(setting("TLS")).uri_with(&format!("ca={}", setting("CERT")));
    assert_says(&Shop::open(uri).await.err().unwrap(), ErrorKind::Denied, &["cert and key"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_forbidden_topic_is_named_at_once_and_resumes_with_nothing_lost() {
    for delivery in ["exactly-once", "at-least-once"] {
        let topic = topic_with_rights(&[CREATE]).await;
        topic.create(1, &[]).await;
        let uri = topic.at(setting("SASL")).uri_with(&format!("sasl-mechanism=plain&{APP}&delivery={delivery}"));
        let error = Shop::open(uri.clone()).await.err().unwrap();
        assert_says(&error, ErrorKind::Denied, &[&format!("topic {}", topic.name)]);

        // Now it may see the topic, and so finds out only by writing.
        allow(&topic, TOPIC, &topic.name, &[READ]).await;
        let shop = Shop::open(uri).await.unwrap();
        let started = Instant::now();
        shop.insert(&shop.orders, 0..100, "x");
        assert_says(&shop.failure().await, ErrorKind::Denied, &[&format!("write to topic {}", topic.name)]);
        assert!(started.elapsed() < PROMPT);

        allow(&topic, TOPIC, &topic.name, &[WRITE]).await;
        shop.runtime.resume("feed").await.unwrap();
        shop.caught_up().await.unwrap();
        assert_eq!(ids(&topic.read().await.concat()), Vec::from_iter(0..100));
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_command_takes_its_password_and_the_systems_roots_from_the_environment() {
    let (database, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    database.execute("CREATE TABLE orders (id int PRIMARY KEY)").await;
    let topic = topic_with_rights(&[CREATE, WRITE]).await.at(setting("SASL_TLS"));
    for (params, password) in [("", "app-secret"), ("sasl-password=app-secret", "hunter2")] {
        let sink = topic.uri_with(&format!("enable-tls=true&sasl-mechanism=plain&sasl-user=app&{params}"));
        let args = ["run", "--source-uri", &database.uri(), "--sink-uri", &sink, "--until-caught-up"];
        let mut command = tidemill(folder.path(), &args);
        command.env("TIDEMILL_SINK_PASSWORD", password).env("SSL_CERT_FILE", setting("CERT"));
        let ended = Process::run(command).await;
        assert!(ended.status.success() && !ended.stderr.contains("app-secret"), "{ended:?}");
    }
}
