//! What a `mysql://` URI says, checked without I/O. Parameters have the names of the `mysql` program's options.

use std::path::PathBuf;
use std::time::Duration;

use mysql_async::{ClientIdentity, Opts, OptsBuilder, SslOpts};

use crate::client::choice;
use crate::config::Uri;
use crate::error::{Error, Result};

const PARAMETERS: &[&str] = &["ssl-mode", "ssl-ca", "ssl-cert", "ssl-key", "socket", "connect-timeout"];
const DEFAULT_PORT: u16 = 3306;
/// The most that the protocol allows. The server has its own limit on what it takes.
const MAX_PACKET_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum SslMode {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

/// It has no `Debug`, because it holds the password.
pub struct Settings {
    pub(super) options: Opts,
    pub(super) is_tls_optional: bool,
    pub(super) connect_timeout: Duration,
    /// `host:port`, or the path of a socket.
    pub address: String,
}

impl Settings {
    /// `own` are the parameters that are allowed besides those for connecting.
    pub fn parse(uri: &Uri, own: &[&str]) -> Result<Self> {
        uri.allow_params(&[PARAMETERS, own].concat())?;
        let refuse = |cause| Error::config(cause, "write it as mysql://user:password@host:port/");
        let user = uri.user().ok_or_else(|| refuse("the URI names no user"))?;
        let (socket, (host, port)) = match (uri.param("socket"), uri.hosts()) {
            (socket, [(host, port)]) => (socket, (host.as_str(), port.unwrap_or(DEFAULT_PORT))),
            (Some(socket), []) => (Some(socket), ("localhost", DEFAULT_PORT)),
            _ => return Err(refuse("the URI must name one host")),
        };
        let (mode, tls) = tls(uri)?;
        let options = OptsBuilder::default()
            .ip_or_hostname(host)
            .tcp_port(port)
            .socket(socket)
            // It would move to whatever socket the server names, which may be another server's on this machine.
            .prefer_socket(false)
            .user(Some(user))
            .pass(uri.password())
            .ssl_opts(tls.filter(|_| socket.is_none()))
            .tcp_keepalive(Some(Duration::from_secs(60)))
            .client_found_rows(true)
            .max_allowed_packet(Some(MAX_PACKET_BYTES))
            .connect_attribute("program_name", "tidemill");
        Ok(Self {
            options: options.into(),
            is_tls_optional: mode == SslMode::Preferred,
            connect_timeout: uri.duration("connect-timeout")?.unwrap_or(Duration::from_secs(10)),
            address: socket.map_or_else(|| format!("{host}:{port}"), str::to_owned),
        })
    }
}

fn tls(uri: &Uri) -> Result<(SslMode, Option<SslOpts>)> {
    let modes = [
        ("DISABLED", SslMode::Disabled),
        ("PREFERRED", SslMode::Preferred),
        ("REQUIRED", SslMode::Required),
        ("VERIFY_CA", SslMode::VerifyCa),
        ("VERIFY_IDENTITY", SslMode::VerifyIdentity),
    ];
    let file = |name| uri.param(name).map(PathBuf::from);
    let authority = file("ssl-ca");
    let mode = match (choice(uri, "ssl-mode", &modes)?, &authority) {
        (None, None) => SslMode::Preferred,
        // Whoever names an authority wants it checked.
        (None | Some(SslMode::Preferred | SslMode::Required), Some(_)) => SslMode::VerifyCa,
        (Some(SslMode::VerifyCa), None) => {
            let cause = "public certificate authorities prove a server only together with its name";
            return Err(Error::config(cause, "use ssl-mode=VERIFY_IDENTITY, or name your own with ssl-ca=FILE"));
        }
        (Some(mode), _) => mode,
    };
    let identity = match (file("ssl-cert"), file("ssl-key")) {
        (Some(certificate), Some(key)) => Some(ClientIdentity::new(certificate.into(), key.into())),
        (None, None) => None,
        _ => return Err(Error::config("the URI has only one of ssl-cert and ssl-key", "give both, or neither")),
    };
    let options = SslOpts::default()
        .with_disable_built_in_roots(authority.is_some())
        .with_root_certs(authority.into_iter().map(Into::into).collect())
        .with_client_identity(identity)
        // The name is checked under VERIFY_CA too: mysql_async's way to pass over it has no effect with our rustls.
        .with_danger_accept_invalid_certs(mode < SslMode::VerifyCa);
    Ok((mode, (mode != SslMode::Disabled).then_some(options)))
}
