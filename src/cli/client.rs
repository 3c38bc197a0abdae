//! Calls the HTTP API: of a server, or of a runtime that is opened on a stopped data directory for one call.

use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tidemill::api::http::{Method, Request, Response, header};
use tidemill::api::{Access, Api};
use tidemill::{Error, ErrorKind, Result, Runtime};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::listener::{ADDRESS, certificates, crypto};
use super::{args, block_on, show, show_json};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// For a call that only looks. One that acts may wait for a source, a sink or a move, each with its own deadline.
const LOOK_LIMIT: Duration = Duration::from_secs(30);
const PAGE: usize = 10_000;

/// A command that is given to a server.
#[derive(clap::Args)]
pub struct Remote<C: clap::Subcommand> {
    #[command(flatten)]
    pub client: Client,
    #[command(subcommand)]
    pub command: C,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server and output")]
pub struct Client {
    /// The server; TIDEMILL_SERVER may name it instead [default: http://127.0.0.1:8300]
    #[arg(long, global = true, value_name = "URL")]
    server: Option<String>,
    /// A file that holds the server's token. TIDEMILL_TOKEN may hold it instead
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The authority of the server's certificate, in PEM [default: the system's]
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The API's JSON instead of a table
    #[arg(long, global = true)]
    pub json: bool,
    /// Set to open this in place of calling a server.
    #[arg(skip)]
    pub data_dir: Option<PathBuf>,
}

/// A text as one segment of a path, or one value of a query.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub fn items(list: &Value) -> &[Value] {
    list["items"].as_array().map_or(&[], Vec::as_slice)
}

impl Client {
    pub fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, &json!({}))
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value> {
        self.call(Method::POST, path, body)
    }

    /// All pages of a list, as one. `query` is empty, or ends in `&`.
    pub fn list(&self, path: &str, query: &str) -> Result<Value> {
        let mut all = Vec::new();
        loop {
            let page = self.get(&format!("{path}?{query}limit={PAGE}&offset={}", all.len()))?;
            all.extend_from_slice(items(&page));
            if items(&page).len() < PAGE {
                return Ok(json!({"total": all.len(), "items": all}));
            }
        }
    }

    /// Prints a reply as it is for scripts, or as `text` puts it for people.
    pub fn print(&self, reply: &Value, text: impl FnOnce(&Value) -> String) {
        if self.json { show_json(reply) } else { show(text(reply)) }
    }

    /// The flags that a command needs to reach the same server, each after a space.
    pub fn flags(&self) -> String {
        let files = [("--token-file", &self.token_file), ("--ca", &self.ca)];
        let files = files.map(|(flag, file)| (flag, file.as_ref().map(|file| file.display().to_string())));
        let given = [("--server", self.server.clone())].into_iter().chain(files);
        given.filter_map(|(flag, value)| Some(format!(" {flag} {}", shlex::try_quote(&value?).ok()?))).collect()
    }

    /// `path` follows `/api/v2/`.
    pub fn call(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let server = self.url()?;
        let mut request = Request::builder().method(&method).uri(format!("{server}/api/v2/{path}"));
        if let Some(token) = args::token(self.token_file.as_deref())? {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let body = if matches!(method, Method::GET | Method::DELETE) { String::new() } else { body.to_string() };
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body).map_err(|error| {
            let cause = format!("the server's address or its token cannot be used: {error}");
            Error::new(ErrorKind::Config, cause, "give --server as http://HOST:PORT, and a token of printable ASCII")
        })?;
        let response = match &self.data_dir {
            Some(folder) => block_on(at_rest(folder, request))?,
            None => self.send(request, &server)?,
        };
        let reply: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        match reply["error_msg"].as_str().and_then(|message| message.split_once(". Fix: ")) {
            _ if response.status().is_success() && reply.is_object() => Ok(reply),
            Some((cause, remedy)) => Err(Error::new(ErrorKind::Config, cause, remedy)),
            None => {
                let cause = format!("{server} answered with {}, and not as Tidemill does", response.status());
                Err(Error::new(ErrorKind::Unavailable, cause, "check --server"))
            }
        }
    }

    fn url(&self) -> Result<String> {
        let named = self.server.clone().or(std::env::var("TIDEMILL_SERVER").ok().filter(|server| !server.is_empty()));
        let server =
            named.as_deref().filter(|_| self.data_dir.is_none()).unwrap_or(ADDRESS).trim().trim_end_matches('/');
        let (scheme, rest) = server.split_once("://").unwrap_or(("http", server));
        if !matches!(scheme, "http" | "https") || rest.contains(['@', '?', '#']) {
            let remedy = "give --server as http://HOST:PORT or https://HOST:PORT, and the token in TIDEMILL_TOKEN";
            return Err(Error::new(ErrorKind::Config, "that is not the address of a Tidemill server", remedy));
        }
        Ok(format!("{scheme}://{rest}"))
    }

    fn send(&self, request: Request<String>, server: &str) -> Result<Response<Vec<u8>>> {
        let roots = match &self.ca {
            Some(file) => certificates(file)?,
            None if server.starts_with("https") => rustls_native_certs::load_native_certs().certs,
            None => Vec::new(),
        };
        let roots = Vec::from_iter(roots.iter().map(|root| Certificate::from_der(root).to_owned()));
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(crypto());
        let looks = request.method() == Method::GET && !request.uri().path().ends_with("/outcome");
        // The token and the passwords go to this server and to no other.
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .tls_config(tls.build());
        let config = config.timeout_connect(Some(CONNECT_LIMIT)).timeout_global(looks.then_some(LOOK_LIMIT));
        let exchange = || {
            let (head, body) = config.build().new_agent().run(request)?.into_parts();
            body.into_with_config().limit(1 << 30).read_to_vec().map(|body| Response::from_parts(head, body))
        };
        exchange().map_err(|error| {
            let remedy = match error.to_string() {
                text if text.contains("CaUsedAsEndEntity") => {
                    "make the server's certificate with -addext basicConstraints=CA:FALSE"
                }
                text if text.contains("certificate") => {
                    "give the authority of its certificate with --ca, and call it by a name in that certificate"
                }
                _ => "start one with `tidemill server`, or say where it is with --server",
            };
            Error::new(ErrorKind::Unavailable, format!("cannot reach a server at {server}: {error}"), remedy)
        })
    }
}

async fn at_rest(folder: &Path, request: Request<String>) -> Result<Response<Vec<u8>>> {
    if !folder.join("format.json").exists() {
        let cause = format!("{} is not a data directory", folder.display());
        return Err(Error::new(ErrorKind::DataDir, cause, "give the --data-dir that the server or the run had"));
    }
    let runtime = Runtime::builder().data_dir(folder).nodes(1).resume_stored(false).start().await.map_err(|error| {
        Error::new(error.kind(), error.cause(), format!("{}; a running one is asked with --server", error.remedy()))
    })?;
    let response = Api::new(runtime.clone(), Access::without_token()).respond(request).await;
    runtime.shutdown().await.map(|()| response.map(Vec::from))
}
