//! The `debezium` protocol: the keys and envelopes of Debezium's connectors for PostgreSQL and MySQL.

mod decimal;
mod default;
mod geometry;
mod hstore;
mod layout;
mod logical;
mod schema;
mod source;
#[cfg(test)]
mod tests;

use std::time::Duration;

use layout::{Image, Layout};
use schema::{Additions, Schema};
use source::Source;

use super::scalar::Put;
use super::{Extent, Format, LayoutCache, Origin};
use crate::change::{Change, Op, Watermark};

pub(super) struct Debezium {
    format: Format,
    layouts: LayoutCache<Layout>,
    /// `topic.prefix`.
    prefix: String,
    source: Source,
    /// What follows the operation's letter: when the batch was encoded.
    clock: Vec<u8>,
}

impl Debezium {
    pub fn new(format: Format, origin: Origin<'_>) -> Self {
        let source = Source::new(origin, format.extension);
        Self { format, layouts: LayoutCache::default(), prefix: origin.name.into(), source, clock: Vec::new() }
    }

    pub fn set_clock(&mut self, since_1970: Duration) {
        self.clock.clear();
        self.clock.raw(r#"","ts_ms":"#).int(since_1970.as_millis()).raw(r#","ts_us":"#).int(since_1970.as_micros());
        self.clock.raw(r#","ts_ns":"#).int(since_1970.as_nanos());
    }

    #[inline]
    pub fn value(&mut self, change: Change<'_>, extent: Extent<'_>, out: &mut Vec<u8>) -> bool {
        let (op, before) = match change.op() {
            Op::Insert => (b'c', None),
            Op::Read => (b'r', None),
            Op::Update => (b'u', change.before()),
            Op::Delete => (b'd', change.before()),
            Op::Truncate | Op::Reset => (b't', None),
            Op::Ddl => return self.schema_change(change, out),
            Op::ReadDone => return false,
        };
        let layout = &*self
            .layouts
            .get(change.layout(), |table| Layout::new(table, &self.prefix, self.format, self.source.is_mysql));
        layout.message(change.table(), extent, out, |out| {
            let old = layout.row(before, Image::Old, extent, out.raw(r#"{"before":"#));
            let new = layout.row(change.after(), Image::New, extent, out.raw(r#","after":"#));
            self.source.write(change, &layout.names, out);
            out.raw([op]).raw(&self.clock);
            layout.exact(before.map(|row| extent.of(row)), change.after().map(|row| extent.of(row)), out);
            if let Extent::Key(location) = extent {
                out.stub_marks(location);
            }
            out.push(b'}');
            [old, new]
        });
        true
    }

    /// Debezium's schema change event. It comes without a schema, whatever the format.
    fn schema_change(&mut self, change: Change<'_>, out: &mut Vec<u8>) -> bool {
        let (table, Some(ddl)) = (change.table(), change.schema_change()) else { return false };
        out.raw(if self.format.schemas { r#"{"schema":null,"payload":"# } else { "" });
        out.raw(r#"{"ts_ms":"#).int(change.commit_micros().div_euclid(1000));
        self.source.write_alone(change, out);
        self.source.write_database(&table.name.schema, out.raw(r#","databaseName":"#)).raw(r#","schemaName":"#);
        if self.source.is_mysql {
            out.raw("null")
        } else {
            out.string(&table.name.schema)
        };
        out.raw(r#","ddl":"#).string(&ddl.describe(&table.name));
        out.raw(r#","tableChanges":"#).raw(super::ddl::debezium_changes(table, ddl).to_string());
        out.raw(if self.format.schemas { "}}" } else { "}" });
        true
    }

    pub fn watermark(&mut self, watermark: &Watermark, out: &mut Vec<u8>) {
        if self.format.schemas {
            let (rows, stem) = ([[], []].map(Schema::structure), format!("{}.watermark", self.prefix));
            out.raw(
                Schema::envelope(
                    &stem,
                    rows,
                    Additions { commit_ts: true, is_mysql: self.source.is_mysql, ..Additions::default() },
                )
                .head(),
            );
        }
        self.source.write_watermark(watermark, out.raw(r#"{"before":null,"after":null"#));
        out.raw("m").raw(&self.clock).raw(if self.format.schemas { "}}" } else { "}" });
    }

    pub fn key(&mut self, change: Change<'_>, qualified: bool, out: &mut Vec<u8>) -> bool {
        if change.op() == Op::Ddl {
            out.raw(if self.format.schemas { r#"{"schema":null,"payload":"# } else { "" });
            self.source.write_database(&change.table().name.schema, out.raw(r#"{"databaseName":"#));
            out.raw(if self.format.schemas { "}}" } else { "}" });
            return true;
        }
        let Some(key) = change.key() else { return false };
        let start = out.len();
        let layout = self
            .layouts
            .get(change.layout(), |table| Layout::new(table, &self.prefix, self.format, self.source.is_mysql));
        layout.key(key, qualified, out);
        escape_astral(out, start);
        true
    }
}

/// Whether Debezium keeps the character in a topic's name.
pub(super) fn is_legal_in_topic(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

/// Rewrites characters beyond U+FFFF as Debezium does, as two escapes. A key's bytes choose its partition.
#[inline]
fn escape_astral(out: &mut Vec<u8>, start: usize) {
    let mut at = start;
    while let Some(offset) = out.get(at..).and_then(|rest| rest.iter().position(|&byte| byte >= 0xF0)) {
        at += offset;
        let Some(astral) = out.get(at..at + 4).and_then(|bytes| str::from_utf8(bytes).ok()?.chars().next()) else {
            return;
        };
        out.drain(at..at + 4);
        for unit in astral.encode_utf16(&mut [0; 2]) {
            out.unicode_escape(*unit);
        }
        out[at..].rotate_right(12);
    }
}
