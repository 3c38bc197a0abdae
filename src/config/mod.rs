//! What users write: URIs, changefeeds, table filters and settings.

mod changefeed;
mod filter;
mod foreign;
#[cfg(feature = "http")]
pub(crate) mod json;
pub(crate) mod lexer;
mod places;
mod predicate;
mod reshaping;
mod scheduling;
mod settings;
mod shaping;
mod sink;
mod uri;
mod written;

pub use changefeed::{Changefeed, ExistingRows, Snapshot};
pub(crate) use changefeed::{Definition, Newcomers, Request};
pub(crate) use filter::Filter;
pub(crate) use scheduling::Scheduling;
use serde::{Deserialize, Serialize};
pub(crate) use shaping::Shape;
#[cfg(feature = "kafka")]
pub(crate) use sink::{KAFKA_PARAMS, Oversized, PartitionRule};
pub(crate) use sink::{OnSchemaChange, SinkOptions};
pub use uri::Uri;

use crate::error::Error;

/// Which order a changefeed keeps, and so how many spans it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Ordering {
    /// Whole transactions in commit order, across tables: one span.
    Transaction,
    /// Commit order within each table: one span per table.
    Table,
    /// Commit order for each key.
    Key,
}

pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    const MAX_LENGTH: usize = 128;
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if (1..=MAX_LENGTH).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    Err(Error::config(
        format!("{name:?} is not a {what}"),
        format!("use 1 to {MAX_LENGTH} letters, digits, hyphens and underscores"),
    ))
}

/// The error for a `name` that is none of the `known` ones. It suggests the nearest.
pub(crate) fn unknown(what: &str, name: &str, known: &[&str]) -> Error {
    let remedy = match nearest(name, known.iter().copied()) {
        Some(nearest) => format!("did you mean {nearest:?}?"),
        None if known.is_empty() => "remove it".to_owned(),
        None => format!("use one of {}", known.join(", ")),
    };
    Error::config(format!("unknown {what} {name:?}"), remedy)
}

/// The candidate that `name` is most likely a misspelling of.
pub(crate) fn nearest<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored = candidates.map(|candidate| (strsim::normalized_damerau_levenshtein(name, candidate), candidate));
    scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// The first few items, for a message.
pub(crate) fn list(items: impl ExactSizeIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 5;
    let more = items.len().saturating_sub(SHOWN);
    let shown = items.take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}
