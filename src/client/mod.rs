//! Connections to databases, which sources and sinks share: the URI, TLS, logging in, and classing errors.

#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(feature = "postgres")]
pub mod postgres;

use crate::config::{Uri, unknown};
pub(crate) use crate::error::START_OVER;
use crate::error::{Error, ErrorKind, Result};

pub fn gap(cause: String) -> Error {
    Error::new(ErrorKind::HistoryGone, cause, START_OVER)
}

/// The meaning of a parameter's value, if it is given.
pub fn choice<T: Copy>(uri: &Uri, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(given) = uri.param(name) else { return Ok(None) };
    match choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(given)) {
        Some((_, value)) => Ok(Some(*value)),
        None => Err(unknown(name, given, &choices.iter().map(|(word, _)| *word).collect::<Vec<_>>())),
    }
}
