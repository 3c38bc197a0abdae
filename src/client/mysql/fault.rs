//! The one place where a server's error number becomes an error kind and a remedy.

use std::fmt::Display;
use std::io;

use mysql_async::{DriverError, IoError};

use super::Settings;
use crate::client::START_OVER;
use crate::error::{Error, ErrorKind};

/// The error numbers that callers act on.
pub mod code {
    pub const LOCK_TIMEOUT: u16 = 1205;
    pub const NO_SUCH_THREAD: u16 = 1094;
    /// There is no such database, or no such table.
    pub const NOT_THERE: [u16; 2] = [1049, 1146];
}

/// An error, with its number if the server raised it.
#[derive(Debug)]
pub struct Fault {
    pub code: Option<u16>,
    pub error: Error,
}

pub type Outcome<T> = Result<T, Fault>;

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { code: None, error }
    }
}

impl From<mysql_async::Error> for Fault {
    fn from(error: mysql_async::Error) -> Self {
        let mysql_async::Error::Server(error) = error else { return lost(error).into() };
        let (kind, remedy) = classify(error.code, &error.state);
        Self { code: Some(error.code), error: Error::new(kind, format!("MySQL says: {}", error.message), remedy) }
    }
}

fn classify(code: u16, state: &str) -> (ErrorKind, &'static str) {
    use ErrorKind::{Data, Denied, HistoryGone, Prerequisite, Unavailable};
    match code {
        1045 | 1698 => (Denied, "correct the user or the password in the URI, and check the user's privileges"),
        1130 | 1251 | 1820 | 1862 | 3118 | 4151 => (Denied, "let this user log in from this host"),
        3159 => (Denied, "use TLS, with ssl-mode=REQUIRED"),
        1044 | 1142 | 1143 | 1227 => (Denied, "grant that privilege to the user"),
        1040 | 1203 | 1226 => (Unavailable, "raise max_connections or the user's limits"),
        code::LOCK_TIMEOUT => (Unavailable, "end the transaction that holds the lock"),
        1290 | 1836 => (Unavailable, "name the primary in the URI"),
        3948 | 4166 => (Unavailable, "none is needed: rows are sent in another way from now on"),
        1153 | 1301 => (Data, "raise the server's max_allowed_packet, and resume"),
        1236 => (HistoryGone, START_OVER),
        1049 | 1054 | 1146 => (Prerequisite, "put it back, and resume"),
        // A full disk, a shutdown, a killed or timed-out statement, a storage engine's failure.
        1021 | 1030 | 1037 | 1041 | 1114 | 1180 | 1317 | 1412 | 1927 | 1969 | 3024 | 3100 | 3101 | 4031 | 4052 => {
            (Unavailable, "if it persists, see the server's log")
        }
        _ if state.starts_with("08") || state.starts_with("40") => {
            (Unavailable, "if it persists, see the server's log")
        }
        _ if state.starts_with("42") => (Prerequisite, "change the table on the server, and resume"),
        _ => (Data, "change the table so that it takes the row, and resume"),
    }
}

pub(super) fn connecting(error: mysql_async::Error, settings: &Settings) -> Fault {
    let at = &settings.address;
    let tls = |why: &dyn Display| {
        let remedy = "check ssl-ca, ssl-cert and ssl-key, and use a host name that the server's certificate has";
        Error::new(ErrorKind::Denied, format!("TLS with MySQL at {at} failed: {why}"), remedy)
    };
    Fault::from(match error {
        mysql_async::Error::Server(_) => return error.into(),
        mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer) => {
            let remedy = "set up TLS there, or use ssl-mode=PREFERRED without ssl-ca";
            Error::new(ErrorKind::Prerequisite, format!("MySQL at {at} does not offer TLS"), remedy)
        }
        mysql_async::Error::Driver(
            why @ (DriverError::UnknownAuthPlugin { .. }
            | DriverError::MysqlOldPasswordDisabled
            | DriverError::CleartextPluginDisabled),
        ) => {
            let remedy = "give the user caching_sha2_password or mysql_native_password";
            Error::new(ErrorKind::Denied, format!("cannot log in to MySQL at {at}: {why}"), remedy)
        }
        mysql_async::Error::Io(IoError::Tls(why)) => tls(&why),
        mysql_async::Error::Io(IoError::Io(why)) => match why.kind() {
            io::ErrorKind::InvalidData if settings.options.ssl_opts().is_some() => tls(&why),
            io::ErrorKind::NotFound if settings.options.socket().is_none() => tls(&why),
            _ => unreachable(settings, why),
        },
        why => unreachable(settings, why),
    })
}

pub(super) fn unreachable(settings: &Settings, why: impl Display) -> Error {
    let cause = format!("cannot connect to MySQL at {}: {why}", settings.address);
    Error::new(ErrorKind::Unavailable, cause, "check the host and port in the URI, and that the server runs")
}

pub fn lost(why: impl Display) -> Error {
    let cause = format!("the connection to MySQL was lost: {why}");
    Error::new(ErrorKind::Unavailable, cause, "check the server and the network")
}
