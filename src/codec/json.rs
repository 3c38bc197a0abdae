//! The `json` protocol: one object per change, for people and `jq`. It loses nothing.

use std::io::Write;

use super::scalar::{Put, fragment, hex_digit, nested};
use super::{Extent, LayoutCache, TransactionKey, transaction_key};
use crate::change::{Change, Iso, Op, Row, Table, Timestamp, Value, Watermark};

#[derive(Default)]
pub(super) struct Json {
    layouts: LayoutCache<Layout>,
    stamp: Stamp,
}

struct Layout {
    /// From the end of the operation's name to the key.
    head: Box<[u8]>,
    /// Each column's `"name":`.
    names: Vec<Box<[u8]>>,
    /// The fields that make a message's key name its table.
    qualifier: Box<[u8]>,
}

/// What follows the rows, and differs within a transaction only in the ordinal.
#[derive(Default)]
struct Stamp {
    transaction: Option<TransactionKey>,
    before_ordinal: Vec<u8>,
    after_ordinal: Vec<u8>,
}

impl Json {
    #[inline]
    pub fn value(&mut self, change: Change<'_>, extent: Extent<'_>, out: &mut Vec<u8>) {
        let layout = self.layouts.get(change.layout(), Layout::new);
        out.raw(r#"{"op":""#).raw(change.op().as_str()).raw(&layout.head);
        layout.row(change.key(), out);
        layout.row(change.before().map(|before| extent.of(before)), out.raw(r#","before":"#));
        if let Extent::Key(location) = extent {
            out.raw(r#","after":null,"unchanged":[]"#).stub_marks(location);
            return self.stamp.write(change, out);
        }
        let is_whole = layout.row(change.after(), out.raw(r#","after":"#));
        out.raw(r#","unchanged":["#);
        if let Some(after) = change.after().filter(|_| !is_whole) {
            for (column, _) in after.iter().filter(|(_, value)| matches!(value, Value::Unchanged)) {
                out.string(&column.name).push(b',');
            }
        }
        out.close(b']');
        if let Some(ddl) = change.schema_change().filter(|_| change.op() == Op::Ddl) {
            super::ddl::write_json(change.table(), ddl, out);
        }
        self.stamp.write(change, out);
    }

    /// A change to a whole table gets a key too, because a compacted topic refuses a message without one.
    pub fn key(&mut self, change: Change<'_>, qualified: bool, out: &mut Vec<u8>) -> bool {
        let layout = self.layouts.get(change.layout(), Layout::new);
        if let Some(key) = change.key() {
            layout.fields(key, out.raw("{"));
        } else if change.before().is_none() && change.after().is_none() {
            out.raw(r#"{"__op":"#).string(change.op().as_str()).push(b',');
        } else {
            return false;
        }
        if qualified {
            out.raw(&layout.qualifier);
        }
        out.close(b'}');
        true
    }
}

impl Layout {
    fn new(table: &Table) -> Self {
        let (schema, name) = (&table.name.schema, &table.name.table);
        Self {
            head: fragment(|out| {
                out.raw(r#"","schema":"#).string(schema).raw(r#","table":"#).string(name).raw(r#","key":"#)
            }),
            names: table.columns.iter().map(|column| fragment(|out| out.string(&column.name).raw(":"))).collect(),
            qualifier: fragment(|out| out.raw(r#""__schema":"#).string(schema).raw(r#","__table":"#).string(name)),
        }
    }

    /// Whether no column was left out.
    #[inline]
    fn row(&self, row: Option<Row<'_>>, out: &mut Vec<u8>) -> bool {
        let Some(row) = row else {
            out.raw("null");
            return true;
        };
        let is_whole = self.fields(row, out.raw("{"));
        out.close(b'}');
        is_whole
    }

    fn fields(&self, row: Row<'_>, out: &mut Vec<u8>) -> bool {
        let mut is_whole = true;
        for (index, _, value) in row.indexed() {
            match (value, self.names.get(index)) {
                (Value::Unchanged | Value::Absent, _) | (_, None) => is_whole = false,
                (_, Some(name)) => write_value(out.raw(name), value).push(b','),
            }
        }
        is_whole
    }
}

impl Stamp {
    #[inline]
    fn write(&mut self, change: Change<'_>, out: &mut Vec<u8>) {
        if self.transaction != Some(transaction_key(change)) {
            self.render(change);
        }
        let ordinal = [28, 24, 20, 16, 12, 8, 4, 0].map(|shift| hex_digit(change.version().ordinal >> shift));
        out.raw(&self.before_ordinal).raw(ordinal).raw(&self.after_ordinal);
    }

    fn render(&mut self, change: Change<'_>) {
        self.transaction = Some(transaction_key(change));
        let (before, after) = (&mut self.before_ordinal, &mut self.after_ordinal);
        before.clear();
        // Writing to a `Vec` cannot fail.
        let _ = write!(before, r#","position":"{}","version":"{}"#, change.position(), change.version());
        before.truncate(before.len().saturating_sub(8));
        after.clear();
        write_commit_time(change.commit_micros(), after);
    }
}

/// From the end of the version to the end of the message.
fn write_commit_time(micros: i64, out: &mut Vec<u8>) {
    out.raw(r#"","commit_time":"#);
    match Timestamp::from_unix_micros(micros.into()) {
        Some(at) => out.iso(&Iso::instant(at)),
        None => out.raw("null"),
    };
    out.push(b'}');
}

/// It has the fields of a change, and a version that sorts after every change that it covers.
pub(super) fn write_watermark(watermark: &Watermark, out: &mut Vec<u8>) {
    out.raw(r#"{"op":"watermark","schema":null,"table":null,"key":null,"before":null,"after":null,"unchanged":[]"#);
    // Writing to a `Vec` cannot fail.
    let _ = write!(out, r#","position":"{}","version":"{}"#, watermark.position, watermark.end());
    write_commit_time(watermark.time_micros, out);
}

/// A value in this protocol's form. Other protocols fall back on it where they have none of their own.
#[inline]
pub(crate) fn write_value<'o>(out: &'o mut Vec<u8>, value: Value<'_>) -> &'o mut Vec<u8> {
    match value {
        Value::Null | Value::Unchanged | Value::Absent => out.raw("null"),
        Value::Bool(value) => out.raw(if value { "true" } else { "false" }),
        Value::Int(number) => out.int(number),
        Value::UInt(number) => out.int(number),
        Value::Float32(number) => out.float(number),
        Value::Float64(number) => out.float(number),
        Value::Decimal(text) | Value::Text(text) => out.string(text),
        Value::Bytes(bytes) => out.base64(bytes),
        Value::Json(document) => on_one_line(out, document.as_bytes()),
        Value::Array(_) => nested(out, value, &write_value),
        Value::Record(record) => {
            out.push(b'{');
            for (name, value) in record.iter() {
                write_value(out.string(name).raw(":"), value).push(b',');
            }
            out.close(b'}')
        }
        Value::Date(_)
        | Value::Time(_)
        | Value::TimeTz(..)
        | Value::Timestamp(_)
        | Value::TimestampTz(_)
        | Value::Interval(_)
        | Value::Infinity
        | Value::NegInfinity => match Iso::of(value) {
            Some(iso) => out.iso(&iso),
            None => out.raw("null"),
        },
    }
}

/// In valid JSON a raw line break is only ever white space, so the document need not be parsed, which could round it.
fn on_one_line<'o>(out: &'o mut Vec<u8>, document: &[u8]) -> &'o mut Vec<u8> {
    let mut start = 0;
    for end in memchr::memchr2_iter(b'\n', b'\r', document) {
        out.raw(&document[start..end]);
        start = end + 1;
    }
    out.raw(&document[start..])
}
