//! Serves the HTTP API on a socket, with or without TLS.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tidemill::api::{Access, Api};
use tidemill::{Error, ErrorKind, Result, Runtime};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{args, unavailable};

pub const ADDRESS: &str = "127.0.0.1:8300";
/// Callers must not use up the files that the stores and sinks need. More wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// For the handshake, and for the head of each request.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const LINGER: Duration = Duration::from_secs(2);

#[derive(clap::Args, Default)]
pub struct ListenArgs {
    /// A file that holds the token which callers must give. TIDEMILL_TOKEN may hold it instead
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Other names that callers know this server by
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    allow_host: Vec<String>,
}

pub struct Listener {
    socket: std::net::TcpListener,
    access: Access,
    tls: Option<TlsAcceptor>,
}

impl ListenArgs {
    pub fn bind(&self, address: &str) -> Result<Listener> {
        let unusable =
            |error, remedy| Error::new(ErrorKind::Config, format!("cannot listen on {address}: {error}"), remedy);
        let found = address.to_socket_addrs().map_err(|error| unusable(error, "give --addr as HOST:PORT"))?;
        let found: Vec<SocketAddr> = found.collect();
        let (token, is_local) =
            (args::token(self.token_file.as_deref())?, found.iter().all(|it| it.ip().is_loopback()));
        let access = match token {
            Some(token) => Access::token(&token)?,
            None if is_local => Access::without_token(),
            None => {
                let cause = format!("{address} can be reached from other machines, and no token is set");
                return Err(Error::new(
                    ErrorKind::Config,
                    cause,
                    "set TIDEMILL_TOKEN or --token-file, or listen on 127.0.0.1",
                ));
            }
        };
        let tls = self.cert.as_deref().zip(self.key.as_deref()).map(|(cert, key)| acceptor(cert, key)).transpose()?;
        if !is_local && tls.is_none() {
            tracing::warn!(
                "without --cert and --key, the token and the passwords in requests cross the network in the clear"
            );
        }
        let names = found.iter().map(ToString::to_string).chain([address.to_owned()]).chain(self.allow_host.clone());
        let access = names.fold(access, |access, name| access.allow_host(&name));
        let socket = std::net::TcpListener::bind(&*found).map_err(|error| unusable(error, "choose another --addr"))?;
        Ok(Listener { socket, access, tls })
    }
}

pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(args::read(file)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| not_pem(file, "certificate"))
}

fn not_pem(file: &Path, what: &str) -> Error {
    Error::new(
        ErrorKind::Config,
        format!("{} holds no {what}", file.display()),
        "give one in PEM, without a passphrase",
    )
}

// It lacks post-quantum key exchange, and is the one that the database clients bring.
#[allow(deprecated)]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = certificates(cert)?;
    let key = PrivateKeyDer::from_pem_slice(args::read(key)?.as_bytes()).map_err(|_| not_pem(key, "private key"))?;
    let config = rustls::ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
    let config =
        config.and_then(|config| config.with_no_client_auth().with_single_cert(chain, key)).map_err(|error| {
            Error::new(
                ErrorKind::Config,
                format!("cannot serve TLS: {error}"),
                "give the key that belongs to the certificate",
            )
        })?;
    Ok(Arc::new(config).into())
}

impl Listener {
    /// Serves in the background for as long as the command runs, and gives the URL.
    pub fn serve(self, runtime: &Runtime) -> Result<String> {
        let Self { socket, access, tls } = self;
        let open = || {
            socket
                .set_nonblocking(true)
                .and(socket.local_addr())
                .and_then(|at| Ok((at, TcpListener::from_std(socket)?)))
        };
        let (address, socket) = open().map_err(|error| unavailable("listen", &error))?;
        let url = format!("{}://{address}/", if tls.is_some() { "https" } else { "http" });
        tokio::spawn(accept(socket, tls, Api::new(runtime.clone(), access)));
        Ok(url)
    }
}

async fn accept(socket: TcpListener, tls: Option<TlsAcceptor>, api: Api) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = socket.accept().await else {
            // Out of files, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, api, _) = (tls.clone(), api.clone(), stream.set_nodelay(true));
        tokio::spawn(async move {
            match tls {
                None => converse(stream, api).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(GREETING_LIMIT, tls.accept(stream)).await {
                        converse(stream, api).await;
                    }
                }
            }
            drop(permit);
        });
    }
}

async fn converse(mut stream: impl AsyncRead + AsyncWrite + Unpin + Send, api: Api) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(GREETING_LIMIT);
    let _ = http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(api.router())).await;
    // Closing on a caller who is still sending would reset the connection before they have read the refusal.
    let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}
