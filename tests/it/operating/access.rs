//! Who may call.

use base64::prelude::{BASE64_STANDARD, Engine};
use tidemill::Runtime;
use tidemill::api::{Access, Api, MAX_BODY_BYTES};

use super::{Mounted, Server, command};
use crate::support::http::{self, request};
use crate::support::process::Process;
use crate::support::tls::certify;

#[tokio::test]
async fn a_foreign_host_or_origin_is_refused_on_every_route() {
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let api = Mounted(Api::new(runtime.clone(), Access::without_token().allow_host("cdc.example:8300")));
    for host in ["localhost:8300", "127.0.0.1", "[::1]:80", "CDC.example:443"] {
        api.send("GET health", &[("host", host), ("origin", &format!("https://{host}"))], "").await.ok();
    }
    for route in ["GET /", "GET /metrics", "POST captures/n1/drain", "GET nowhere"] {
        for host in ["other.example", "localhost.other.example", "127.0.0.1.example", "192.0.2.1", "a@localhost", ""] {
            api.send(route, &[("host", host)], "").await.assert_refused(403, "Forbidden", "Host");
        }
        for origin in ["http://other.example", "http://localhost:3000", "null"] {
            api.send(route, &[("origin", origin)], "").await.assert_refused(403, "Forbidden", "origin");
        }
    }
    assert_eq!(runtime.decisions().iter().find(|event| event.kind.to_string().contains("draining")), None);
}

#[tokio::test]
async fn a_token_is_taken_as_a_bearer_or_as_a_password() {
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let api = Mounted(Api::new(runtime, Access::token("hunter2").unwrap()));
    for given in ["Bearer hunter2", &format!("basic {}", BASE64_STANDARD.encode("anyone:hunter2"))] {
        api.send("GET status", &[("authorization", given)], "").await.ok();
    }
    for given in ["", "Bearer ", "Bearer hunter", "Bearer hunter22", "hunter2", "Basic hunter2"] {
        let reply = api.send("GET /", &[("authorization", given)], "").await;
        reply.assert_refused(401, "Unauthorized", "token");
        assert!(reply.headers.contains_key("www-authenticate"));
    }
    assert!(["", " a", "a\nb"].iter().all(|token| Access::token(token).is_err()));
}

#[tokio::test]
async fn the_server_listens_beyond_loopback_only_with_a_token() {
    let folder = tempfile::tempdir().unwrap();
    for line in ["server", "demo", "run --source-uri postgres://127.0.0.1:1/none"] {
        let ended = Process::run(command(folder.path(), &format!("{line} --addr 0.0.0.0:0"))).await;
        assert!(ended.status.code() == Some(1) && ended.stderr.contains("TIDEMILL_TOKEN"), "{ended:?}");
    }
    assert!(folder.path().read_dir().unwrap().next().is_none());
}

#[tokio::test]
async fn the_commands_reach_a_server_over_tls_with_its_token() {
    let folder = tempfile::tempdir().unwrap();
    certify(folder.path(), "ca", "ca", "sha256", None);
    certify(folder.path(), "server", "server", "sha256", Some("ca"));
    std::fs::write(folder.path().join("token"), "\u{feff}hunter2\r\n").unwrap();
    let server = Server::start(folder.path(), "server --cert server.crt --key server.key --token-file token").await;
    assert!(server.url.starts_with("https://"));
    server.says("node list --ca ca.crt --token-file token", &["n1", "n2"]).await;
    server.refuses("node list --ca ca.crt", "token is missing").await;
    server.refuses("node list --token-file token", "--ca").await;
    assert!(!server.stop().await.stderr.contains("hunter2"));

    let mismatched =
        Process::run(command(folder.path(), "server --addr 127.0.0.1:0 --cert server.crt --key ca.key")).await;
    assert!(mismatched.stderr.contains("the key that belongs to the certificate"), "{mismatched:?}");
}

#[tokio::test]
async fn a_caller_who_sends_too_much_gets_to_read_the_refusal() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start(folder.path(), "server").await;
    let (url, body) = (format!("{}/api/v2/changefeeds", server.url), " ".repeat(16 * MAX_BODY_BYTES));
    for headers in [&[][..], &[("transfer-encoding", "chunked")]] {
        http::send(request("POST", &url, headers, &body)).await.assert_refused(413, "APIInvalidParam", "1048576");
    }
}
