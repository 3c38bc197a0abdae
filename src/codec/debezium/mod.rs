//! The `debezium` protocol: the keys and envelopes of Debezium's PostgreSQL connector, with schemas off.

mod decimal;
mod logical;
#[cfg(test)]
mod tests;

use std::time::Duration;

use logical::Logical;

use super::scalar::{Put, fragment};
use super::{Extent, Format, LayoutCache, Origin, TransactionKey, commit_ts, transaction_key};
use crate::change::{Change, Op, Row, Table, Value, Watermark};

pub(super) struct Debezium {
    layouts: LayoutCache<Layout>,
    changefeed: String,
    source: Source,
    /// The end of the envelope: when the batch was encoded.
    clock: Vec<u8>,
}

struct Layout {
    /// Each column's `"name":` and encoding.
    columns: Vec<(Box<[u8]>, Logical)>,
    /// The table's part of the source block.
    names: Box<[u8]>,
    /// The field that Debezium's topic routing adds to a key.
    qualifier: Box<[u8]>,
}

/// The source block, in the pieces that lie around a change's ordinal and its table's names.
#[derive(Default)]
struct Source {
    connector: Box<[u8]>,
    database: Box<[u8]>,
    extension: bool,
    /// The transaction that the pieces are for, and whether it is a copy.
    rendered: (Option<TransactionKey>, bool),
    before_ordinal: Vec<u8>,
    before_names: Vec<u8>,
    after_names: Vec<u8>,
}

impl Debezium {
    pub fn new(format: Format, origin: Origin<'_>) -> Self {
        let connector = fragment(|out| {
            out.raw(r#","source":{"version":"#).string(env!("CARGO_PKG_VERSION")).raw(r#","connector":"#);
            out.string(if origin.scheme == "postgres" { "postgresql" } else { origin.scheme });
            out.raw(r#","name":"#).string(origin.name).raw(r#","ts_ms":"#)
        });
        let database = fragment(|out| out.raw(r#"","db":"#).string(origin.database).raw(r#","sequence":"[\""#));
        let source = Source { connector, database, extension: format.extension, ..Source::default() };
        Self { layouts: LayoutCache::default(), changefeed: origin.name.into(), source, clock: Vec::new() }
    }

    pub fn set_clock(&mut self, now: Duration) {
        self.clock.clear();
        self.clock.raw(r#"","ts_ms":"#).int(now.as_millis()).raw(r#","ts_us":"#).int(now.as_micros());
        self.clock.raw(r#","ts_ns":"#).int(now.as_nanos());
    }

    pub fn value(&mut self, change: Change<'_>, extent: Extent<'_>, out: &mut Vec<u8>) -> bool {
        let (op, before) = match change.op() {
            Op::Insert => (b'c', None),
            Op::Read => (b'r', None),
            Op::Update => (b'u', change.before()),
            Op::Delete => (b'd', change.before()),
            Op::Truncate | Op::Reset => (b't', None),
            Op::Ddl | Op::ReadDone => return false,
        };
        let layout = self.layouts.get(change.layout(), |table| Layout::new(table, &self.changefeed));
        let (old, new) = if extent == Extent::Whole { (Image::Old, Image::New) } else { (Image::Key, Image::Key) };
        layout.row(before, old, out.raw(r#"{"before":"#));
        layout.row(change.after(), new, out.raw(r#","after":"#));
        self.source.write(change, &layout.names, out);
        out.raw([op]).raw(&self.clock);
        if let Extent::Key(location) = extent {
            out.stub_marks(location);
        }
        out.push(b'}');
        true
    }

    pub fn watermark(&mut self, watermark: &Watermark, out: &mut Vec<u8>) {
        self.source.rendered = (None, false);
        self.source.render((watermark.position, watermark.time_micros, 0), false);
        self.source.write_rendered(u32::MAX, br#""","table":"""#, out.raw(r#"{"before":null,"after":null"#));
        out.raw("m").raw(&self.clock).push(b'}');
    }

    pub fn key(&mut self, change: Change<'_>, qualified: bool, out: &mut Vec<u8>) -> bool {
        let Some(key) = change.key() else { return false };
        let layout = self.layouts.get(change.layout(), |table| Layout::new(table, &self.changefeed));
        let start = out.len();
        layout.fields(key, Image::New, out.raw("{"));
        if qualified {
            out.raw(&layout.qualifier);
        }
        escape_astral(out.close(b'}'), start);
        true
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Image {
    Old,
    New,
    Key,
}

impl Layout {
    fn new(table: &Table, changefeed: &str) -> Self {
        let name = |name| fragment(|out| out.string(name).raw(":"));
        Self {
            columns: table.columns.iter().map(|column| (name(&column.name), Logical::of(column))).collect(),
            names: fragment(|out| out.string(&table.name.schema).raw(r#","table":"#).string(&table.name.table)),
            qualifier: fragment(|out| {
                out.raw(r#""__dbz__physicalTableIdentifier":"#).string(&format!("{changefeed}.{table}"))
            }),
        }
    }

    #[inline]
    fn row(&self, row: Option<Row<'_>>, image: Image, out: &mut Vec<u8>) {
        let Some(row) = row else { return out.extend_from_slice(b"null") };
        self.fields(row, image, out.raw("{"));
        out.close(b'}');
    }

    fn fields(&self, row: Row<'_>, image: Image, out: &mut Vec<u8>) {
        for (index, column, value) in row.indexed() {
            let Some((name, logical)) = self.columns.get(index) else { continue };
            out.raw(name);
            let out = match value {
                _ if image == Image::Key && !column.key => out.string(logical::UNAVAILABLE),
                Value::Absent if image == Image::Old => out.raw("null"),
                // In a new row, null would overwrite the consumer's value.
                Value::Absent | Value::Unchanged => logical.write_unavailable(out, &column.ty),
                _ => logical.write(out, value),
            };
            out.push(b',');
        }
    }
}

impl Source {
    #[inline]
    fn write(&mut self, change: Change<'_>, names: &[u8], out: &mut Vec<u8>) {
        let wanted = (transaction_key(change), change.op() == Op::Read);
        if self.rendered != wanted {
            self.rendered = wanted;
            self.render((change.position(), change.commit_micros(), change.transaction_id()), wanted.1);
        }
        self.write_rendered(change.version().ordinal, names, out);
    }

    fn write_rendered(&self, ordinal: u32, names: &[u8], out: &mut Vec<u8>) {
        out.raw(&self.before_ordinal).int(ordinal);
        out.raw(&self.before_names).raw(names).raw(&self.after_names);
    }

    fn render(&mut self, (position, micros, id): TransactionKey, is_copy: bool) {
        let lsn = position.offset();
        let out = &mut self.before_ordinal;
        out.clear();
        out.raw(&self.connector).int(micros.div_euclid(1000)).raw(r#","snapshot":""#);
        out.raw(if is_copy { "true" } else { "false" }).raw(&self.database).int(lsn).raw(r#"\",\""#);
        let out = &mut self.before_names;
        out.clear();
        out.raw(r#"\"]","ts_us":"#).int(micros).raw(r#","ts_ns":"#).int(i128::from(micros) * 1000).raw(r#","schema":"#);
        let out = &mut self.after_names;
        out.clear();
        out.raw(r#","txId":"#).int(id).raw(r#","lsn":"#).int(lsn);
        out.raw(r#","xmin":null,"origin":null,"origin_lsn":null"#);
        if self.extension {
            out.raw(r#","commit_ts":"#).int(commit_ts(position));
        }
        out.raw(r#"},"transaction":null,"op":""#);
    }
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
