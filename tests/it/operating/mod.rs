//! What operators use: the HTTP API, the commands, the metrics and the dashboard.

mod access;
mod api;
mod commands;
mod dashboard;
mod explaining;

use std::path::Path;

use serde_json::Value;
use tidemill::Runtime;
use tidemill::api::{Access, Api};

use crate::support::http::{Reply, request};
use crate::support::process::{Ended, Process, tidemill};

/// `tidemill server`, or another command that serves the API, on a free port.
struct Server<'a> {
    process: Process,
    url: String,
    folder: &'a Path,
}

fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

fn command(folder: &Path, line: &str) -> tokio::process::Command {
    tidemill(folder, &Vec::from_iter(words(line).iter().map(String::as_str)))
}

impl<'a> Server<'a> {
    async fn start(folder: &'a Path, line: &str) -> Self {
        let mut process = Process::start(command(folder, &format!("{line} --addr 127.0.0.1:0")));
        let line = process.line("://127.0.0.1:").await;
        let url =
            line.split([' ', '"']).find(|word| word.starts_with("http")).unwrap().trim_end_matches('/').to_owned();
        Self { process, url, folder }
    }

    /// Runs a command against it. None shows a password.
    async fn attempt(&self, line: &str) -> Ended {
        let ended = Process::run(command(self.folder, &format!("{line} --server {}", self.url))).await;
        assert!(!format!("{ended:?}").contains("hunter2"), "{line}: {ended:?}");
        ended
    }

    async fn says(&self, line: &str, words: &[&str]) -> String {
        let said = self.attempt(line).await.succeeded().stdout;
        assert!(words.iter().all(|word| said.contains(word)), "{line}: no {words:?} in\n{said}");
        said
    }

    async fn refuses(&self, line: &str, words: &str) {
        let ended = self.attempt(line).await;
        assert!(ended.status.code() == Some(1) && ended.stderr.contains(words), "{line}: {ended:?}");
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.says(&format!("{line} --json"), &[]).await).unwrap()
    }

    async fn stop(self) -> Ended {
        self.process.signal(libc::SIGTERM).await.succeeded()
    }
}

/// The API as a host mounts it.
struct Mounted(Api);

impl Mounted {
    fn on(runtime: &Runtime) -> Self {
        Self(Api::new(runtime.clone(), Access::without_token()))
    }

    /// `line` is a method and a path, which follows `/api/v2/` unless it starts with a slash.
    async fn send(&self, line: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let (method, path) = line.split_once(' ').unwrap();
        let url = format!("http://localhost{}{path}", if path.starts_with('/') { "" } else { "/api/v2/" });
        let (head, body) = self.0.respond(request(method, &url, headers, body)).await.into_parts();
        Reply { status: head.status.as_u16(), headers: head.headers, text: String::from_utf8(body.into()).unwrap() }
    }

    async fn call(&self, line: &str, body: Value) -> Reply {
        self.send(line, &[], &body.to_string()).await
    }

    async fn get(&self, path: &str) -> Value {
        self.send(&format!("GET {path}"), &[], "").await.ok()
    }

    async fn metrics(&self) -> String {
        self.send("GET /metrics", &[], "").await.text
    }
}

/// One field of each item of a list.
fn column(list: &Value, key: &str) -> Value {
    list["items"].as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}
