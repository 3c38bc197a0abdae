//! Calls an HTTP server on loopback.

use serde_json::Value;
use tidemill::api::http::{HeaderMap, Request};

use super::PATIENCE;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The body of a success.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status / 100, 2, "{self:?}");
        self.json()
    }

    /// It is an error in TiCDC's form, which says these words and shows no password.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, code: &str, words: &str) {
        let error = self.json();
        assert_eq!(
            (self.status, error.as_object().unwrap().len(), &error["error_code"]),
            (status, 2, &format!("CDC:Err{code}").into()),
            "{error}"
        );
        assert!(error["error_msg"].as_str().unwrap().contains(words) && !self.text.contains("hunter2"), "{error}");
    }
}

pub fn request(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Request<String> {
    let request = headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
    request.method(method).uri(url).body(body.to_owned()).unwrap()
}

pub async fn send(request: Request<String>) -> Reply {
    let exchange = || {
        let config =
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        let (head, mut body) = config.build().new_agent().run(request).unwrap().into_parts();
        Reply { status: head.status.as_u16(), headers: head.headers, text: body.read_to_string().unwrap() }
    };
    tokio::task::spawn_blocking(exchange).await.unwrap()
}

pub async fn get(url: &str) -> Reply {
    send(request("GET", url, &[], "")).await
}
