//! The protocols in which event sinks write changes.
//!
//! Encoding is the hot path. Bytes go straight into the caller's buffer, and whatever a layout, a transaction or a
//! batch has in common is rendered once.

mod debezium;
mod json;
mod layouts;
mod scalar;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use debezium::Debezium;
use json::Json;
pub(crate) use layouts::LayoutCache;

use crate::change::{Change, Position};
use crate::config::{Uri, unknown};
use crate::error::Result;

/// What `?protocol=` selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Json,
    Debezium,
}

impl Protocol {
    pub fn of(uri: &Uri) -> Result<Self> {
        match uri.param("protocol") {
            None | Some("json") => Ok(Self::Json),
            Some("debezium") => Ok(Self::Debezium),
            Some(other) => Err(unknown("protocol", other, &["json", "debezium"])),
        }
    }
}

/// Where changes come from, for the protocols that say so.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub changefeed: &'a str,
    /// The scheme of the source's URI.
    pub scheme: &'a str,
    pub database: &'a str,
}

/// Appends changes to a buffer as JSON documents without line breaks.
pub(crate) struct Encoder(Dialect);

enum Dialect {
    Json(Json),
    Debezium(Debezium),
}

impl Encoder {
    /// A buffer that one large row has grown past this is not worth keeping.
    const SPARE_BYTES: usize = 1 << 20;

    pub fn new(protocol: Protocol, origin: Origin<'_>) -> Self {
        Self(match protocol {
            Protocol::Json => Dialect::Json(Json::default()),
            Protocol::Debezium => Dialect::Debezium(Debezium::new(origin)),
        })
    }

    /// Reads the clock for the changes that follow.
    pub fn start_batch(&mut self) {
        if let Dialect::Debezium(debezium) = &mut self.0 {
            debezium.set_clock(std::time::SystemTime::now());
        }
    }

    /// Appends the message for a change. False if the protocol has none for it.
    #[inline]
    pub fn value(&mut self, change: Change<'_>, out: &mut Vec<u8>) -> bool {
        match &mut self.0 {
            Dialect::Json(json) => {
                json.value(change, out);
                true
            }
            Dialect::Debezium(debezium) => debezium.value(change, out),
        }
    }

    /// Appends the key of that message. False if it has none.
    ///
    /// A `qualified` key names its table too, so that it differs from every key of another table.
    #[inline]
    pub fn key(&mut self, change: Change<'_>, qualified: bool, out: &mut Vec<u8>) -> bool {
        match &mut self.0 {
            Dialect::Json(json) => json.key(change, qualified, out),
            Dialect::Debezium(debezium) => debezium.key(change, qualified, out),
        }
    }

    /// Empties a buffer for reuse.
    #[inline]
    pub fn recycle(buffer: &mut Vec<u8>) {
        buffer.clear();
        buffer.shrink_to(Self::SPARE_BYTES);
    }
}

/// What tells one transaction's fragments from another's.
type TransactionKey = (Position, i64, u64);

#[inline]
fn transaction_key(change: Change<'_>) -> Option<TransactionKey> {
    Some((change.position(), change.commit_micros(), change.transaction_id()))
}
