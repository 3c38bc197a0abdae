//! The protocols in which event sinks write changes.
//!
//! Encoding is the hot path. Bytes go straight into the caller's buffer, and whatever a layout, a transaction or a
//! batch has in common is rendered once.

mod canal;
mod ddl;
mod debezium;
mod format;
mod json;
mod layouts;
mod scalar;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use canal::Canal;
use debezium::Debezium;
pub(crate) use format::{Format, Origin, Protocol};
use json::Json;
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub(crate) use json::write_value;
pub(crate) use layouts::LayoutCache;

use crate::change::{Change, Position, Row, Watermark};

/// Appends changes to a buffer as JSON documents without line breaks.
pub(crate) struct Encoder {
    dialect: Dialect,
    has_watermarks: bool,
}

enum Dialect {
    Json(Json),
    Debezium(Debezium),
    Canal(Canal),
}

/// How much of a row a message holds.
#[derive(Clone, Copy, PartialEq)]
enum Extent<'a> {
    Whole,
    /// Its key, and perhaps where the whole message is kept.
    Key(Option<&'a str>),
}

impl Extent<'_> {
    #[inline]
    fn of(self, row: Row<'_>) -> Row<'_> {
        if self == Self::Whole { row } else { row.key_columns() }
    }
}

impl Encoder {
    /// A buffer that one large row has grown past this is not worth keeping.
    const SPARE_BYTES: usize = 1 << 20;

    pub fn new(format: Format, origin: Origin<'_>) -> Self {
        let dialect = match format.protocol {
            Protocol::Json => Dialect::Json(Json::default()),
            Protocol::Debezium => Dialect::Debezium(Debezium::new(format, origin)),
            Protocol::CanalJson => Dialect::Canal(Canal::new(format, origin)),
        };
        let mut encoder = Self { dialect, has_watermarks: format.extension };
        encoder.set_clock(Duration::ZERO);
        encoder
    }

    /// Reads the clock for the changes that follow.
    pub fn start_batch(&mut self) {
        self.set_clock(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    }

    fn set_clock(&mut self, since_1970: Duration) {
        match &mut self.dialect {
            Dialect::Json(_) => {}
            Dialect::Debezium(debezium) => debezium.set_clock(since_1970),
            Dialect::Canal(canal) => canal.set_clock(since_1970),
        }
    }

    /// Appends the message for a change. False if the protocol has none for it.
    #[inline]
    pub fn value(&mut self, change: Change<'_>, out: &mut Vec<u8>) -> bool {
        self.message(change, Extent::Whole, out)
    }

    /// Appends what stands for a message that is too large: the row's key, marked as no more than that.
    ///
    /// False for a change to a whole table, and where neither a key nor a location would lead to the row.
    #[cfg_attr(not(feature = "kafka"), allow(dead_code))]
    pub fn stub(&mut self, change: Change<'_>, claim_check_location: Option<&str>, out: &mut Vec<u8>) -> bool {
        let has_row = change.before().is_some() || change.after().is_some();
        let can_be_found = change.key().is_some() || claim_check_location.is_some();
        has_row && can_be_found && self.message(change, Extent::Key(claim_check_location), out)
    }

    #[inline]
    fn message(&mut self, change: Change<'_>, extent: Extent<'_>, out: &mut Vec<u8>) -> bool {
        match &mut self.dialect {
            Dialect::Json(json) => {
                json.value(change, extent, out);
                true
            }
            // Their message is the statement, which a consumer must run only once.
            _ if change.op() == crate::Op::Ddl
                && change.schema_change().is_none_or(|it| it.handling == crate::Handling::Echo) =>
            {
                false
            }
            // They have only a truncation for it, which would cost a consumer the rows that it had from elsewhere.
            _ if change.op() == crate::Op::Reset && !change.replaces_rows() => false,
            Dialect::Debezium(debezium) => debezium.value(change, extent, out),
            Dialect::Canal(canal) => canal.value(change, extent, out),
        }
    }

    /// Appends the message that says all changes up to a watermark have been sent. False without the extension.
    #[cfg_attr(not(feature = "kafka"), allow(dead_code))]
    pub fn watermark(&mut self, watermark: &Watermark, out: &mut Vec<u8>) -> bool {
        if !self.has_watermarks {
            return false;
        }
        self.start_batch();
        match &mut self.dialect {
            Dialect::Json(_) => json::write_watermark(watermark, out),
            Dialect::Debezium(debezium) => debezium.watermark(watermark, out),
            Dialect::Canal(canal) => canal.watermark(watermark, out),
        }
        true
    }

    /// Appends the key of a change's message. False if it has none, as in `canal-json` none has.
    ///
    /// A `qualified` key names its table too, so that it differs from every key of another table.
    #[inline]
    pub fn key(&mut self, change: Change<'_>, qualified: bool, out: &mut Vec<u8>) -> bool {
        match &mut self.dialect {
            Dialect::Json(json) => json.key(change, qualified, out),
            Dialect::Debezium(debezium) => debezium.key(change, qualified, out),
            Dialect::Canal(_) => false,
        }
    }

    /// Empties a buffer for reuse.
    #[inline]
    pub fn recycle(buffer: &mut Vec<u8>) {
        buffer.clear();
        buffer.shrink_to(Self::SPARE_BYTES);
    }
}

/// A position as the one number that TiCDC's consumers order by.
///
/// Where offsets start over, the generation takes the high 24 bits and the offset the low 40. Beyond that room the
/// number stops growing, so that it never goes back.
pub(crate) fn commit_ts(position: Position) -> u64 {
    const ROOM: u64 = 1 << 40;
    match position.generation() {
        0 => position.offset(),
        generation => generation.saturating_mul(ROOM).saturating_add(position.offset().min(ROOM - 1)),
    }
}

/// What tells one transaction's fragments from another's.
type TransactionKey = (Position, i64, u64);

#[inline]
fn transaction_key(change: Change<'_>) -> TransactionKey {
    (change.position(), change.commit_micros(), change.transaction_id())
}
