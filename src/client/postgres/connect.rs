//! Opens a connection: finds the primary among the hosts, logs in, and pins the session's settings, so that
//! values look the same whatever the server, the database or the role prefers.

use std::fmt::Display;
use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::fault::{Fault, Outcome, Step, garbled, lost, state};
use super::settings::{Binding, Host, Settings, SslMode};
use super::tls;
use super::wire::{Connection, Transport, from_json};
use crate::error::{Error, ErrorKind, Result};

const OLDEST_VERSION: u32 = 14;

/// Sent with the login, where they override the role's and the database's settings.
const PINNED: &[(&str, &str)] = &[
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "iso_8601"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("quote_all_identifiers", "off"),
    ("standard_conforming_strings", "on"),
    ("client_min_messages", "error"),
    // A policy that would hide rows raises an error instead.
    ("row_security", "off"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "25s"),
    ("idle_in_transaction_session_timeout", "60s"),
];

/// The same, on a source only.
const PINNED_ON_SOURCE: &[(&str, &str)] = &[
    ("search_path", "pg_catalog"),
    // `head` needs its commit flushed, and must not wait for a standby.
    ("synchronous_commit", "local"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Sql,
    Replication,
    /// Writing to a target.
    Apply,
}

pub async fn connect(settings: &Arc<Settings>, purpose: Purpose) -> Outcome<Connection> {
    let mut last = Fault::from(Error::config("the URI names no host", "write it as postgres://user@host/database"));
    for host in &settings.hosts {
        let attempt = tokio::time::timeout(settings.connect_timeout, Box::pin(negotiate(settings, host, purpose)));
        let late = |_| Err(unreachable(host, format_args!("no answer in {:?}", settings.connect_timeout)).into());
        match attempt.await.unwrap_or_else(late) {
            Err(fault) if fault.kind() == ErrorKind::Unavailable => last = fault,
            outcome => return outcome,
        }
    }
    Err(last)
}

fn unreachable(host: &Host, why: impl Display) -> Error {
    let cause = format!("cannot connect to PostgreSQL at {host}: {why}");
    Error::new(ErrorKind::Unavailable, cause, "check the host and port in the URI, and that the server runs")
}

/// Under `allow` and `prefer`, a server that refuses one kind of connection is offered the other.
async fn negotiate(settings: &Arc<Settings>, host: &Host, purpose: Purpose) -> Outcome<Connection> {
    let mode = settings.ssl_mode;
    let attempt = async |encrypt| log_in(open(settings, host, encrypt).await?, host, purpose).await;
    let first = attempt(mode >= SslMode::Prefer).await;
    match first {
        Err(fault) if matches!(mode, SslMode::Allow | SslMode::Prefer) && fault.is(state::NOT_AUTHORIZED) => {
            let second = attempt(mode == SslMode::Allow).await;
            second.map_err(|other| if other.is(state::NOT_AUTHORIZED) { fault } else { other })
        }
        outcome => outcome,
    }
}

/// A connection that has not logged in, and its TLS channel's binding.
type Channel = (Connection, Option<Vec<u8>>);

async fn open(settings: &Arc<Settings>, host: &Host, encrypt: bool) -> Result<Channel> {
    let over = |transport: Box<dyn Transport>, tcp| Connection::new(transport, settings.clone(), tcp);
    let (name, port) = match host {
        Host::Tcp(name, port) => (name.as_str(), *port),
        #[cfg(unix)]
        Host::Socket(path) => {
            let socket = tokio::net::UnixStream::connect(path).await.map_err(|why| unreachable(host, why))?;
            return Ok((over(Box::new(socket), None), None));
        }
        #[cfg(not(unix))]
        Host::Socket(_) => return Err(unreachable(host, "this system has no Unix sockets")),
    };
    let dial = async || {
        let socket = TcpStream::connect((name, port)).await?;
        socket.set_nodelay(true)?;
        if let Some(probes) = settings.keepalive {
            let probes =
                TcpKeepalive::new().with_time(probes.idle).with_interval(probes.interval).with_retries(probes.count);
            SockRef::from(&socket).set_tcp_keepalive(&probes)?;
        }
        std::io::Result::Ok((SockRef::from(&socket).try_clone()?, socket))
    };
    let (mut tcp, mut socket) = dial().await.map_err(|why| unreachable(host, why))?;
    if encrypt {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await.map_err(lost)?;
        let optional = settings.ssl_mode < SslMode::Require;
        // Exactly one byte is read, so that nothing sent in the clear can pass for encrypted.
        match socket.read_u8().await.map_err(|why| unreachable(host, why))? {
            b'S' => match tls::handshake(socket, name, settings).await {
                Ok((stream, binding)) => return Ok((over(Box::new(stream), Some(tcp)), binding)),
                // Whoever names certificates wants to hear that they do not work.
                Err(error) if optional && settings.roots.is_none() && settings.client_identity.is_none() => {
                    tracing::debug!(%error, "connecting without TLS");
                    (tcp, socket) = dial().await.map_err(|why| unreachable(host, why))?;
                }
                Err(error) => return Err(error),
            },
            b'N' if optional => {}
            b'N' => {
                let cause = format!("PostgreSQL at {host} does not offer TLS");
                return Err(Error::new(ErrorKind::Prerequisite, cause, "set ssl = on there, or use sslmode=prefer"));
            }
            _ => return Err(unreachable(host, "what answers there does not speak its protocol")),
        }
    }
    Ok((over(Box::new(socket), Some(tcp)), None))
}

async fn log_in((mut connection, binding): Channel, host: &Host, purpose: Purpose) -> Outcome<Connection> {
    let settings = connection.settings.clone();
    let (step, own): (_, &[_]) = match purpose {
        // Longer than the second after which autovacuum gives way, and short enough that nobody queues behind us.
        Purpose::Sql => (Step::Connect, &[("lock_timeout", "2s")]),
        Purpose::Replication => (Step::Slot, &[("lock_timeout", "0"), ("replication", "database")]),
        Purpose::Apply => (Step::Connect, &[("lock_timeout", "10s")]),
    };
    let own = own.iter().chain(PINNED_ON_SOURCE.iter().filter(|_| purpose != Purpose::Apply));
    let login = [("user", &settings.user), ("database", &settings.database)];
    let login = login.into_iter().chain([("application_name", &settings.application_name)]);
    let login = login.chain(settings.options.iter().map(|options| ("options", options)));
    let parameters = login.map(|(name, value)| (name, value.as_str())).chain(PINNED.iter().chain(own).copied());
    connection.outbox.send(|out| frontend::startup_message(parameters, out)).await?;

    let mut login = Login { settings: &settings, binding, scram: None, bound: false, done: false };
    let (mut version, mut standby, mut raw_bytes) = (0, false, false);
    loop {
        match connection.inbox.next().await? {
            (b'R', request) => {
                let answer = login.answer(request)?;
                let write = |out: &mut BytesMut| {
                    *out = answer;
                    Ok(())
                };
                connection.outbox.send(write).await?;
            }
            (b'E', body) => return Err(Fault::from_server(body, step, &settings)),
            (b'S', body) => match String::from_utf8_lossy(body).trim_end_matches('\0').split_once('\0') {
                Some(("server_version", text)) => {
                    let major = text.split(|c: char| !c.is_ascii_digit()).next();
                    version = major.and_then(|major| major.parse().ok()).unwrap_or(0);
                }
                Some(("in_hot_standby", value)) => standby = value == "on",
                Some(("server_encoding", value)) => raw_bytes = value == "SQL_ASCII",
                _ => {}
            },
            (b'K' | b'N', _) => {}
            (b'Z', _) if login.done => break,
            _ => return Err(unreachable(host, "what answers there does not speak its protocol").into()),
        }
    }
    if version < OLDEST_VERSION {
        let cause = format!("the server at {host} is PostgreSQL {version}");
        return Err(Error::new(ErrorKind::Prerequisite, cause, format!("upgrade to {OLDEST_VERSION} or later")).into());
    }
    if standby {
        // A standby may be about to be promoted, so this is worth retrying.
        let cause = format!("the server at {host} is a standby");
        return Err(Error::new(ErrorKind::Unavailable, cause, "name the primary in the URI").into());
    }

    let mut setup = "SET idle_session_timeout = 0; SET jit = off;".to_owned();
    if version >= 17 {
        setup += "SET transaction_timeout = 0;";
    }
    if raw_bytes {
        // Such a database may hold any bytes, and would fail on them for ever if asked for UTF-8.
        setup += "SET client_encoding = SQL_ASCII;";
    }
    // Only the database's own locale knows the scale of `money`, and only the C locale prints it predictably.
    setup += &format!(
        "SELECT json_build_object('version', {version}, 'pid', pg_backend_pid(), 'database_id', oid::int8,
                                  'money_scale', scale(0::money::numeric))
         FROM pg_database WHERE datname = current_database();
         SET lc_monetary = 'C'"
    );
    connection.facts = from_json(&connection.execute(Step::Query, &setup).await?.concat())?;
    Ok(connection)
}

/// Our side of authentication.
struct Login<'a> {
    settings: &'a Settings,
    binding: Option<Vec<u8>>,
    /// An exchange in which the server has yet to prove that it knows the password.
    scram: Option<ScramSha256>,
    bound: bool,
    done: bool,
}

impl Login<'_> {
    fn answer(&mut self, request: &[u8]) -> Result<BytesMut> {
        let denied = |cause: &str, remedy: &str| Error::new(ErrorKind::Denied, cause, remedy);
        let refused = |why| denied(&format!("logging in to PostgreSQL failed: {why}"), "check the URI");
        let settings = self.settings;
        let password = || {
            let remedy = "put it in the URI, or in TIDEMILL_SOURCE_PASSWORD or TIDEMILL_SINK_PASSWORD";
            settings
                .password
                .as_deref()
                .map(str::as_bytes)
                .ok_or_else(|| denied("PostgreSQL asks for a password", remedy))
        };
        let check_binding = |bound: bool| match settings.channel_binding {
            Binding::Require if !bound => Err(denied(
                "the URI requires channel binding, and the server does not offer it",
                "use TLS and scram-sha-256 on the server, or channel_binding=prefer",
            )),
            _ => Ok(()),
        };
        let mut out = BytesMut::new();
        let (code, data) = request.split_first_chunk().ok_or_else(|| garbled("an empty login request"))?;
        match (u32::from_be_bytes(*code), &mut self.scram) {
            (0, None) => {
                check_binding(self.bound)?;
                self.done = true;
            }
            (3, None) => {
                check_binding(false)?;
                frontend::password_message(password()?, &mut out).map_err(refused)?;
            }
            (5, None) => {
                check_binding(false)?;
                let salt = data.try_into().map_err(|_| garbled("a salt of the wrong length"))?;
                let hash = md5_hash(settings.user.as_bytes(), password()?, salt);
                frontend::password_message(hash.as_bytes(), &mut out).map_err(refused)?;
            }
            (10, None) => {
                let offered = data.split(|&byte| byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
                let (name, binding) = match self.binding.take().filter(|_| settings.channel_binding != Binding::Disable)
                {
                    Some(hash) if offered => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)),
                    Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                    None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                };
                self.bound = name == SCRAM_SHA_256_PLUS;
                check_binding(self.bound)?;
                let scram = self.scram.insert(ScramSha256::new(password()?, binding));
                frontend::sasl_initial_response(name, scram.message(), &mut out).map_err(refused)?;
            }
            (11, Some(scram)) => {
                scram
                    .update(data)
                    .and_then(|()| frontend::sasl_response(scram.message(), &mut out))
                    .map_err(refused)?;
            }
            (12, Some(scram)) => {
                scram.finish(data).map_err(refused)?;
                self.scram = None;
            }
            (_, Some(_)) => return Err(garbled("a login request in the middle of SCRAM")),
            (_, None) => {
                return Err(denied(
                    "PostgreSQL asks for a kind of authentication that is not supported, such as GSSAPI",
                    "use scram-sha-256, md5, password or cert for this role in pg_hba.conf",
                ));
            }
        }
        Ok(out)
    }
}
