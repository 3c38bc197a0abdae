//! Why a row does not fit a type, and the remedy for each reason.

use std::fmt;

use serde::de::{self, Expected, Unexpected};

use crate::change::Table;
use crate::error::Error;

#[derive(Debug)]
pub(super) struct Failure {
    reason: Reason,
    column: Option<String>,
}

#[derive(Debug)]
enum Reason {
    Unchanged,
    Absent,
    Null,
    Mismatch(String),
}

impl Failure {
    pub const UNCHANGED: Self = Self { reason: Reason::Unchanged, column: None };
    pub const ABSENT: Self = Self { reason: Reason::Absent, column: None };

    pub fn in_column(self, name: &str) -> Self {
        Self { column: Some(name.to_owned()), ..self }
    }

    pub fn into_error(self, table: &Table) -> Error {
        let place = self.column.as_ref().map_or_else(|| "a row".to_owned(), |name| format!("column {name:?}"));
        let remedy = match self.reason {
            Reason::Unchanged | Reason::Absent => {
                "make the field a tidemill::Field<T>, leave it out of the type, or have the source send whole rows \
                 (REPLICA IDENTITY FULL in PostgreSQL)"
            }
            Reason::Null => "make the field an Option",
            Reason::Mismatch(_) => "change the type to match the table",
        };
        Error::data(format!("cannot read {place} of {table}: {self}"), remedy)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match &self.reason {
            Reason::Unchanged => "the update left it unchanged, and the source did not send it",
            Reason::Absent => "the source did not send it with this row",
            Reason::Null => "it holds a NULL",
            Reason::Mismatch(message) => message,
        })
    }
}

impl std::error::Error for Failure {}

impl de::Error for Failure {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { reason: Reason::Mismatch(message.to_string()), column: None }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        match found {
            Unexpected::Unit => Self { reason: Reason::Null, column: None },
            // Errors are logged, and a column's text may be private or huge.
            Unexpected::Str(_) => Self::custom(format_args!("found text, expected {expected}")),
            _ => Self::custom(format_args!("found {found}, expected {expected}")),
        }
    }
}
