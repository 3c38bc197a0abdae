//! Headless Chromium, steered through chromedriver. It ends with the driver, which ends when this is dropped.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::process::Process;
use super::{eventually, http, server_setting};

pub struct Browser {
    session: String,
    _driver: Process,
    _profile: TempDir,
}

async fn post(url: &str, body: Value) -> http::Reply {
    http::send(http::request("POST", url, &[("content-type", "application/json")], &body.to_string())).await
}

impl Browser {
    pub async fn start() -> Self {
        let (mut command, profile) = (Command::new("chromedriver"), tempfile::tempdir().unwrap());
        command.arg("--port=0").env("TMPDIR", profile.path());
        let mut driver = Process::start(command);
        let port = driver.line("started successfully on port").await.replace(|c: char| !c.is_ascii_digit(), "");
        let flags = "headless remote-debugging-pipe window-size=1400,1500 hide-scrollbars disable-gpu disable-dev-shm-usage disable-quic \
                     no-first-run no-proxy-server disable-background-networking disable-component-update disable-sync";
        // SAFETY: it takes nothing and cannot fail.
        let as_root = (unsafe { libc::geteuid() } == 0).then_some("no-sandbox");
        let offline = "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
        let args = Vec::from_iter(flags.split(' ').chain(as_root).chain([offline]));
        let wanted = json!({
            "goog:chromeOptions": {"binary": server_setting("TIDEMILL_TEST_CHROMIUM"), "args": args},
            "goog:loggingPrefs": {"browser": "WARNING"},
        });
        let sessions = format!("http://127.0.0.1:{port}/session");
        let opened = post(&sessions, json!({"capabilities": {"alwaysMatch": wanted}})).await.ok();
        Self {
            session: format!("{sessions}/{}", opened["value"]["sessionId"].as_str().unwrap()),
            _driver: driver,
            _profile: profile,
        }
    }

    async fn order(&self, path: &str, body: Value) -> Value {
        post(&format!("{}/{path}", self.session), body).await.ok()["value"].take()
    }

    pub async fn open(&self, url: &str) {
        self.order("url", json!({"url": url})).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.order("execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// Waits until one of the elements that `selector` finds shows all these words.
    pub async fn sees(&self, selector: &str, words: &[&str]) {
        let texts = format!("[...document.querySelectorAll({selector:?})].map((it) => it.innerText)");
        eventually(&format!("{selector} shows {words:?}"), async || {
            let texts: Vec<String> = serde_json::from_value(self.evaluate(&texts).await).unwrap();
            texts.iter().any(|text| words.iter().all(|word| text.contains(word))).then_some(())
        })
        .await;
    }

    /// Waits until an element takes the action. A refresh may replace it after it was found.
    async fn act(&self, selector: &str, action: &str, body: Value) {
        eventually(&format!("{selector} takes a {action}"), async || {
            let found = post(&format!("{}/element", self.session), json!({"using": "css selector", "value": selector}))
                .await
                .json();
            let element = found["value"].as_object()?.iter().find(|(key, _)| key.starts_with("element"))?.1.as_str()?;
            (post(&format!("{}/element/{element}/{action}", self.session), body.clone()).await.status == 200)
                .then_some(())
        })
        .await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    pub async fn type_into(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({"text": text})).await;
    }

    /// The errors and warnings in its console since the last call.
    pub async fn complaints(&self) -> Value {
        self.order("se/log", json!({"type": "browser"})).await
    }

    /// Saves the window under `target/tmp`.
    pub async fn photograph(&self, name: &str) {
        let picture = http::get(&format!("{}/screenshot", self.session)).await.ok();
        let picture = BASE64_STANDARD.decode(picture["value"].as_str().unwrap()).unwrap();
        std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), picture).unwrap();
    }
}
