//! A row as bytes that are the same on both sides exactly if the target holds what the source does, whatever their engines.

use std::hash::{DefaultHasher, Hasher};
use std::io::Write;

use crate::change::{Column, Interval, Iso, Row, RowBuf, Table, Time, Type, Value};
use crate::codec::write_value;

/// What is overlooked in one column, because its two types keep it differently.
#[derive(Clone, Copy)]
struct Leniency {
    /// The order of a document's keys, and its spacing.
    as_json: bool,
    as_text: bool,
    as_number: bool,
    trims: bool,
}

/// How one side's rows are seen.
pub(super) struct Lens {
    /// For each column that is written to the target, its index on this side, unless the target does not show it.
    columns: Vec<Option<(usize, Leniency)>>,
    keys: Vec<bool>,
    /// The last row's key, or without one the whole row.
    pub identity: Vec<u8>,
    rest: Vec<u8>,
}

pub(super) fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

impl Lens {
    /// For the rows of `side`, which is `shaped` before its routing or else `target`.
    pub fn new(shaped: &Table, target: &Table, side: &Table) -> Self {
        let column = |ours: &Column| {
            let theirs = &target.columns[target.find(&ours.name)?];
            let either =
                |test: fn(&Column) -> bool| ours.source_type != theirs.source_type && (test(ours) || test(theirs));
            let leniency = Leniency {
                as_json: either(|it| matches!(it.ty, Type::Json | Type::Array(_) | Type::Record(_))),
                as_text: either(|it| it.ty == Type::Text),
                as_number: either(|it| matches!(it.ty, Type::Decimal { .. } | Type::Float32 | Type::Float64)),
                trims: either(|it| ["bpchar", "char"].contains(&&*it.source_type)),
            };
            Some((side.find(&ours.name)?, leniency))
        };
        let keys = shaped.columns.iter().map(|column| column.key || !shaped.has_key()).collect();
        Self { columns: shaped.columns.iter().map(column).collect(), keys, identity: Vec::new(), rest: Vec::new() }
    }

    /// Sets `identity`, and gives the hashes of that and of the whole row.
    pub fn look(&mut self, values: &[Value<'_>]) -> (u64, u64) {
        self.identity.clear();
        self.rest.clear();
        for (column, is_key) in self.columns.iter().zip(&self.keys) {
            let Some((value, leniency)) = column.and_then(|(index, it)| Some((*values.get(index)?, it))) else {
                continue;
            };
            let out = if *is_key { &mut self.identity } else { &mut self.rest };
            let start = out.len();
            put(value, leniency, out);
            let length = if value == Value::Null { u32::MAX } else { (out.len() - start) as u32 };
            out.extend_from_slice(&length.to_le_bytes());
        }
        let key = hash(&self.identity);
        self.rest.extend_from_slice(&key.to_le_bytes());
        (key, hash(&self.rest))
    }

    /// The row in the layout that is written to the target. Unless it is to be `whole`, only what identifies it.
    pub fn project(&self, values: &[Value<'_>], whole: bool) -> RowBuf {
        let value = |(column, is_key): (&Option<(usize, Leniency)>, &bool)| {
            column
                .filter(|_| whole || *is_key)
                .and_then(|(index, _)| values.get(index).copied())
                .unwrap_or(Value::Absent)
        };
        self.columns.iter().zip(&self.keys).map(value).collect()
    }
}

fn put(value: Value<'_>, leniency: Leniency, out: &mut Vec<u8>) {
    // Writing to a `Vec` cannot fail.
    let mut show = |text: &dyn std::fmt::Display| drop(write!(out, "{text}"));
    match value {
        Value::Null => {}
        Value::Bool(truth) => out.push(b'0' + u8::from(truth)),
        Value::Int(number) => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
        Value::Float32(number) => show(&f64::from(number)),
        Value::Float64(number) => show(&number),
        Value::Decimal(digits) if digits.contains('.') => show(&digits.trim_end_matches('0').trim_end_matches('.')),
        Value::Text(text) | Value::Json(text) if leniency.as_json => {
            match serde_json::from_str::<serde_json::Value>(text) {
                Ok(document) => put_document(&document, out),
                Err(_) => show(&text),
            }
        }
        Value::Text(text) if leniency.as_number => put(Value::Decimal(text), leniency, out),
        Value::Text(text) if leniency.trims => out.extend_from_slice(text.trim_end_matches(' ').as_bytes()),
        Value::Text(text) | Value::Json(text) | Value::Decimal(text) => out.extend_from_slice(text.as_bytes()),
        Value::Bytes(bytes) => out.extend_from_slice(bytes),
        Value::Array(_) | Value::Record(_) if leniency.as_json => {
            let mut json = Vec::new();
            put(Value::Json(&String::from_utf8_lossy(write_value(&mut json, value))), leniency, out);
        }
        Value::Interval(Interval { months: 0, days: 0, micros }) if !leniency.as_text => {
            put(Value::Time(Time { micros }), leniency, out)
        }
        Value::TimestampTz(at) => put(Value::Timestamp(at), leniency, out),
        Value::Timestamp(at) if at.time.micros == 0 => put(Value::Date(at.date), leniency, out),
        _ => match Iso::of(value) {
            Some(iso) => out.extend_from_slice(iso.as_bytes()),
            None => drop(write_value(out, value)),
        },
    }
}

fn put_document(document: &serde_json::Value, out: &mut Vec<u8>) {
    use serde_json::Value::{Array, Number, Object};
    match document {
        Number(number) if number.is_f64() => drop(write!(out, "{}", number.as_f64().unwrap_or_default())),
        Array(items) => {
            out.push(b'[');
            items.iter().for_each(|item| put_document(item, out));
        }
        Object(fields) => {
            out.push(b'{');
            for (name, field) in std::collections::BTreeMap::from_iter(fields) {
                let _ = write!(out, "{name:?}");
                put_document(field, out);
            }
        }
        other => drop(write!(out, "{other}")),
    }
    out.push(b';');
}

/// What identifies a row, as a JSON object.
pub(super) fn describe(row: Row<'_>) -> Box<serde_json::value::RawValue> {
    let mut json = vec![b'{'];
    for (index, (column, value)) in row.iter().filter(|(_, value)| value.was_sent()).enumerate() {
        json.extend((index > 0).then_some(b','));
        write_value(&mut json, Value::Text(&column.name)).push(b':');
        write_value(&mut json, value);
    }
    json.push(b'}');
    serde_json::from_slice(&json).unwrap_or_default()
}
