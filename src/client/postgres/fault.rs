//! The one place where a server's SQLSTATE becomes an error kind and a remedy.

use std::fmt::Display;

use postgres_protocol::escape::escape_identifier;

use super::settings::Settings;
use crate::client::START_OVER;
use crate::error::{Error, ErrorKind};

/// The SQLSTATEs that callers act on.
pub mod state {
    pub const NOT_AUTHORIZED: &str = "28000";
    pub const NO_PRIVILEGE: &str = "42501";
    pub const UNDEFINED_OBJECT: &str = "42704";
    pub const IN_USE: &str = "55006";
    pub const LOCK_TIMEOUT: &str = "55P03";
    pub const CANCELED: &str = "57014";
    pub const NOT_ACCEPTING: &str = "57P03";
}

/// What a statement was for. One SQLSTATE has different remedies in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Connect,
    Query,
    CreatePublication,
    AlterPublication,
    Slot,
    Stream,
    Copy,
    /// Writing to a target.
    Apply,
}

/// An error, with its SQLSTATE if the server raised it.
#[derive(Debug)]
pub struct Fault {
    state: String,
    error: Error,
    /// The character of the statement at which it arose, counted from 1.
    pub position: Option<usize>,
}

pub type Outcome<T> = Result<T, Fault>;

impl Fault {
    /// Reads the body of an ErrorResponse.
    pub fn from_server(body: &[u8], step: Step, settings: &Settings) -> Self {
        let field = |tag: u8| {
            let value = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[tag]));
            value.map(|value| String::from_utf8_lossy(value).into_owned())
        };
        let state = field(b'C').unwrap_or_default();
        let mut cause = format!("PostgreSQL says: {}", field(b'M').unwrap_or_default());
        if let Some(detail) = field(b'D') {
            cause += &format!(" ({})", detail.trim_end_matches('.'));
        }
        let (kind, remedy) = classify(&state, step, settings);
        Self { state, error: Error::new(kind, cause, remedy), position: field(b'P').and_then(|it| it.parse().ok()) }
    }

    pub fn is(&self, state: &str) -> bool {
        self.state == state
    }

    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Names the table and the statement, if the fault is that its rows may not be read.
    pub fn about_reading(self, table: &str, role: &str) -> Self {
        if !self.is(state::NO_PRIVILEGE) {
            return self;
        }
        let schema = table.split_once("\".\"").map_or(table.to_owned(), |(schema, _)| format!("{schema}\""));
        let remedy = format!(
            "GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON {table} TO {role}; and if the table has row \
             security, ALTER ROLE {role} BYPASSRLS"
        );
        Self { error: Error::new(ErrorKind::Denied, self.error.cause(), remedy), ..self }
    }

    /// Not a `From`, since a second conversion to `Error` would stop `?` from inferring it in every host.
    pub fn into_error(self) -> Error {
        self.error
    }
}

fn classify(state: &str, step: Step, settings: &Settings) -> (ErrorKind, String) {
    use ErrorKind::{Config, Data, Denied, NeedsCopy, Prerequisite, Unavailable};
    let (role, database) = (escape_identifier(&settings.user), escape_identifier(&settings.database));
    match (state, step) {
        ("28P01", _) => (Denied, "correct the user or the password in the URI".into()),
        (state::NOT_AUTHORIZED, _) => (
            Denied,
            format!("check that role {role} exists and has LOGIN, and that pg_hba.conf admits it with this sslmode"),
        ),
        ("3D000", _) => (Config, "correct the database name in the URI".into()),
        (state::NO_PRIVILEGE, Step::Connect) => (Denied, format!("GRANT CONNECT ON DATABASE {database} TO {role}")),
        (state::NO_PRIVILEGE, Step::Slot | Step::Stream) => (Denied, format!("ALTER ROLE {role} REPLICATION")),
        (state::NO_PRIVILEGE, Step::CreatePublication) => (
            Denied,
            format!("GRANT CREATE ON DATABASE {database} TO {role}, or name a publication with ?publication=NAME"),
        ),
        (state::NO_PRIVILEGE, Step::AlterPublication) => {
            (Denied, format!("make {role} a member of the owning role, and grant it USAGE on the schema"))
        }
        (state::NO_PRIVILEGE, Step::Copy) => (
            Denied,
            format!("GRANT SELECT on the table TO {role}, and give it BYPASSRLS if the table has row security"),
        ),
        (state::NO_PRIVILEGE, Step::Query | Step::Apply) => (Denied, format!("grant that privilege to {role}")),
        ("53400", Step::Slot) => (
            Prerequisite,
            "drop unused slots (see `tidemill source list`), or raise max_replication_slots and restart the server"
                .into(),
        ),
        ("53300", Step::Slot) => (Unavailable, "raise max_wal_senders, or end unused replication connections".into()),
        ("53300", _) => (Unavailable, "raise max_connections or the role's connection limit".into()),
        (state::IN_USE, Step::Slot) => (Unavailable, "stop the other consumer of that slot".into()),
        // The only object that decoding looks up by name is the publication.
        (state::UNDEFINED_OBJECT, Step::Stream) => (NeedsCopy, START_OVER.into()),
        (state::LOCK_TIMEOUT, Step::Apply) => (Unavailable, "end the transaction that holds the lock".into()),
        (state::CANCELED, Step::Apply) => (Unavailable, "if it persists, raise write-timeout in the URI".into()),
        ("42P01" | "42703" | "3F000", Step::Apply) => (Prerequisite, "put it back, and resume".into()),
        (state::LOCK_TIMEOUT, _) => {
            (Unavailable, "try again once the VACUUM, index build or schema change on the table has ended".into())
        }
        // A table was dropped or renamed between two of our statements.
        ("42P01" | "3F000", _) => (Unavailable, "try again".into()),
        _ => match state.get(..2) {
            Some("08" | "40" | "53" | "55" | "57" | "58" | "XX") => {
                (Unavailable, "if it persists, see the server's log".into())
            }
            Some("21" | "22" | "23" | "44" | "54" | "P0") if step == Step::Apply => {
                (Data, "change the target so that it takes the row, and resume".into())
            }
            Some("22" | "54") if step != Step::Connect => (Data, "exclude the table that holds the value".into()),
            _ if step == Step::Connect => (Config, "check the parameters of the URI".into()),
            _ => (Prerequisite, format!("see the server's log for SQLSTATE {state}")),
        },
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { state: String::new(), error, position: None }
    }
}

pub fn lost(why: impl Display) -> Error {
    let cause = format!("the connection to PostgreSQL was lost: {why}");
    Error::new(ErrorKind::Unavailable, cause, "check the server and the network")
}

pub fn garbled(what: impl Display) -> Error {
    Error::data(format!("PostgreSQL sent {what}"), "connect to the server itself, not through a pooler or proxy")
}
