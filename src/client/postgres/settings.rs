//! What a `postgres://` URI says, checked without I/O. Parameters have libpq's names and meanings.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::client::choice;
use crate::config::Uri;
use crate::error::{Error, Result};

const PARAMETERS: &[&str] = &[
    "host",
    "port",
    "user",
    "password",
    "dbname",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "channel_binding",
    "gssencmode",
    "connect_timeout",
    "application_name",
    "fallback_application_name",
    "options",
    "client_encoding",
    "replication",
    "target_session_attrs",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
];

/// Where distributions put the server's socket, for a URI without a host.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];
const DEFAULT_PORT: u16 = 5432;

/// It has no `Debug`, because it holds the password.
pub struct Settings {
    pub hosts: Vec<Host>,
    pub user: String,
    pub password: Option<String>,
    pub database: String,
    pub application_name: String,
    pub options: Option<String>,
    pub connect_timeout: Duration,
    pub keepalive: Option<Keepalive>,
    pub ssl_mode: SslMode,
    pub roots: Option<Roots>,
    /// The client's certificate and its key.
    pub client_identity: Option<(PathBuf, PathBuf)>,
    pub channel_binding: Binding,
    /// The user's slot.
    pub slot: Option<String>,
    /// The user's publication.
    pub publication: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Host {
    Tcp(String, u16),
    Socket(PathBuf),
}

#[derive(Clone, Copy)]
pub struct Keepalive {
    pub idle: Duration,
    pub interval: Duration,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The authorities that may sign the server's certificate.
#[derive(Debug, PartialEq, Eq)]
pub enum Roots {
    System,
    File(PathBuf),
}

/// Whether SCRAM is bound to the TLS channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    Disable,
    Prefer,
    Require,
}

impl Settings {
    /// `own` are the parameters that are allowed besides libpq's.
    pub fn parse(uri: &Uri, own: &[&str]) -> Result<Self> {
        uri.allow_params(&[PARAMETERS, own].concat())?;
        let text = |name| uri.param(name).filter(|value| !value.is_empty()).map(str::to_owned);
        // These say nothing that we would not do anyway, or ask for what we cannot do.
        choice(uri, "gssencmode", &[("disable", ()), ("prefer", ())])?;
        choice(uri, "target_session_attrs", &[("any", ()), ("read-write", ()), ("primary", ())])?;
        choice(uri, "replication", &[("database", ())])?;

        let user = (text("user").or_else(|| uri.user().map(str::to_owned)).or_else(|| std::env::var("USER").ok()))
            .ok_or_else(|| Error::config("the URI names no user", "write it as postgres://user@host/database"))?;
        let path = Some(uri.path().to_owned()).filter(|path| !path.is_empty());
        let (ssl_mode, roots) = verification(uri)?;
        let client_identity = match (text("sslcert"), text("sslkey")) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => return Err(Error::config("the URI has only one of sslcert and sslkey", "give both, or neither")),
        };
        let bindings = [("disable", Binding::Disable), ("prefer", Binding::Prefer), ("require", Binding::Require)];
        let seconds =
            |name, default| Result::<_>::Ok(Duration::from_secs(number(uri, name)?.unwrap_or(default).into()));
        let keepalive = Keepalive {
            idle: seconds("keepalives_idle", 60)?,
            interval: seconds("keepalives_interval", 10)?,
            count: number(uri, "keepalives_count")?.unwrap_or(6),
        };
        let settings = Self {
            hosts: hosts(uri)?,
            password: text("password").or_else(|| uri.password().map(str::to_owned)),
            database: text("dbname").or(path).unwrap_or_else(|| user.clone()),
            user,
            application_name: (text("application_name").or_else(|| text("fallback_application_name")))
                .unwrap_or_else(|| "tidemill".to_owned()),
            options: text("options"),
            connect_timeout: seconds("connect_timeout", 10)?,
            keepalive: choice(uri, "keepalives", &[("0", false), ("1", true)])?.unwrap_or(true).then_some(keepalive),
            ssl_mode,
            roots,
            client_identity,
            channel_binding: choice(uri, "channel_binding", &bindings)?.unwrap_or(Binding::Prefer),
            slot: text("slot"),
            publication: text("publication"),
        };
        if settings.slot.is_some() && settings.publication.is_none() {
            return Err(Error::config(
                "the URI names a slot and no publication, and a slot cannot read through a publication newer than itself",
                "add &publication=NAME, naming the one that the slot's consumer used",
            ));
        }
        Ok(settings)
    }
}

/// Zero asks for the default, so that no wait is without a deadline.
fn number(uri: &Uri, name: &str) -> Result<Option<u32>> {
    let parse = |text: &str| {
        text.parse().map_err(|_| Error::config(format!("{name}={text} is not a number"), "give a whole number"))
    };
    Ok(uri.param(name).map(parse).transpose()?.filter(|number| *number != 0))
}

fn verification(uri: &Uri) -> Result<(SslMode, Option<Roots>)> {
    let modes = [
        ("disable", SslMode::Disable),
        ("allow", SslMode::Allow),
        ("prefer", SslMode::Prefer),
        ("require", SslMode::Require),
        ("verify-ca", SslMode::VerifyCa),
        ("verify-full", SslMode::VerifyFull),
    ];
    match (choice(uri, "sslmode", &modes)?, uri.param("sslrootcert")) {
        (None | Some(SslMode::VerifyFull), Some("system")) | (Some(SslMode::VerifyFull), None) => {
            Ok((SslMode::VerifyFull, Some(Roots::System)))
        }
        // Anyone can get a certificate from a public authority, so only the name in it proves anything.
        (Some(_), Some("system")) | (Some(SslMode::VerifyCa), None) => Err(Error::config(
            "the system's certificate authorities prove a server only together with its name",
            "use sslmode=verify-full, or name your own authority with sslrootcert=FILE",
        )),
        (mode, file) => Ok((mode.unwrap_or(SslMode::Prefer), file.map(|file| Roots::File(file.into())))),
    }
}

fn hosts(uri: &Uri) -> Result<Vec<Host>> {
    let bad_port = || Error::config("the port parameter does not fit the hosts", "give one port, or one for each host");
    let mut hosts: Vec<(&str, Option<u16>)> = uri.hosts().iter().map(|(name, port)| (name.as_str(), *port)).collect();
    let first_port = hosts.first().and_then(|(_, port)| *port);
    if let Some(names) = uri.param("host") {
        hosts = names.split(',').map(|name| (name, first_port)).collect();
    }
    if hosts.iter().all(|(name, _)| name.is_empty()) {
        hosts = SOCKET_FOLDERS.map(|folder| (folder, first_port)).into();
    }
    if let Some(ports) = uri.param("port") {
        let ports: Vec<u16> = ports.split(',').map(str::parse).collect::<Result<_, _>>().map_err(|_| bad_port())?;
        if ports.len() != 1 && ports.len() != hosts.len() {
            return Err(bad_port());
        }
        hosts.iter_mut().zip(ports.iter().cycle()).for_each(|(host, port)| host.1 = Some(*port));
    }
    let host = |(name, port): (&str, Option<u16>)| match (name.starts_with('/'), port.unwrap_or(DEFAULT_PORT)) {
        (true, port) => Host::Socket(PathBuf::from(name).join(format!(".s.PGSQL.{port}"))),
        (false, port) => Host::Tcp(name.to_owned(), port),
    };
    Ok(hosts.into_iter().map(host).collect())
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(name, port) if name.contains(':') => write!(f, "[{name}]:{port}"),
            Self::Tcp(name, port) => write!(f, "{name}:{port}"),
            Self::Socket(path) => path.display().fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(uri: &str) -> Result<Settings> {
        Settings::parse(&uri.parse()?, &["slot", "publication"])
    }

    #[test]
    fn hosts_come_from_the_authority_or_the_parameters() {
        let hosts = |uri| parse(uri).unwrap().hosts.iter().map(Host::to_string).collect::<Vec<_>>();
        assert_eq!(hosts("postgres://u@a,[::1]:6/d"), ["a:5432", "[::1]:6"]);
        assert_eq!(hosts("postgres://u@/d?host=a,b&port=1,2"), ["a:1", "b:2"]);
        assert_eq!(hosts("postgres://u@%2Frun%2Fpg:7/d"), ["/run/pg/.s.PGSQL.7"]);
        assert_eq!(hosts("postgres://u@/d"), ["/var/run/postgresql/.s.PGSQL.5432", "/tmp/.s.PGSQL.5432"]);
    }

    #[test]
    fn a_wrong_parameter_is_refused_with_its_fix() {
        for (query, fix) in [
            ("sslmod=require", "sslmode"),
            ("sslmode=required", "\"require\""),
            ("sslmode=verify-ca", "sslrootcert=FILE"),
            ("sslmode=require&sslrootcert=system", "verify-full"),
            ("sslcert=a", "both"),
            ("connect_timeout=soon", "whole number"),
            ("port=1,2", "one for each host"),
            ("slot=s", "publication=NAME"),
            ("target_session_attrs=standby", "primary"),
        ] {
            let error = parse(&format!("postgres://u@h/d?{query}")).err().unwrap();
            assert!(error.remedy().contains(fix), "{query}: {error}");
        }
    }
}
