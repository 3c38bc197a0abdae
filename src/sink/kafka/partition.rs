//! Which partition a row goes to. The hashes are Kafka's and TiCDC's, and must never change.

use std::io::Write;

use super::faults;
use crate::change::{Change, Iso, Table, Value};
use crate::codec::{Protocol, commit_ts};
use crate::config::PartitionRule;
use crate::error::Result;

/// A partition rule, worked out for one layout of a table.
pub(super) enum Partitioner {
    /// As Kafka's Java producer does it. Messages without a key all have the given hash.
    Key {
        keyless: u32,
    },
    /// TiCDC's hash of the table's name, and of the columns with these indexes.
    Columns {
        table: u32,
        columns: Vec<usize>,
    },
    Ts,
}

impl Partitioner {
    pub fn new(rule: Option<&PartitionRule>, protocol: Protocol, table: &Table) -> Result<Self> {
        let index = |name: &String| table.find(name).ok_or_else(|| faults::no_partition_column(table, name));
        let name = table.source_name();
        let columns = match rule {
            None if protocol != Protocol::CanalJson => {
                return Ok(Self::Key { keyless: java_hash(name.to_string().as_bytes()) });
            }
            Some(PartitionRule::Ts) => return Ok(Self::Ts),
            None | Some(PartitionRule::Table) => Vec::new(),
            Some(PartitionRule::IndexValue) => (0..table.columns.len()).filter(|&at| table.columns[at].key).collect(),
            Some(PartitionRule::Columns(names)) => names.iter().map(index).collect::<Result<_>>()?,
        };
        Ok(Self::Columns { table: crc32fast::hash([&*name.schema, &name.table].concat().as_bytes()), columns })
    }

    /// `key` is the key of the event's message, and `scratch` any buffer.
    pub fn partition(&self, event: Change<'_>, key: Option<&[u8]>, count: i32, scratch: &mut Vec<u8>) -> Result<i32> {
        let hash = match self {
            Self::Key { keyless } => key.map_or(*keyless, java_hash).into(),
            Self::Ts => commit_ts(event.position()),
            Self::Columns { table, columns } => {
                let mix = |hash, &index| column_hash(event, index, scratch).map(|column| hash ^ column);
                columns.iter().try_fold(*table, mix)?.into()
            }
        };
        Ok(hash.checked_rem(count.unsigned_abs().into()).unwrap_or(0) as i32)
    }
}

/// The new row counts, and the old one for a delete or for a value that has not changed. NULL adds nothing.
fn column_hash(event: Change<'_>, index: usize, scratch: &mut Vec<u8>) -> Result<u32> {
    let mut values = [event.after(), event.before()].into_iter().flatten().filter_map(|row| row.iter().nth(index));
    match values.find(|(_, value)| value.was_sent()) {
        None => Err(faults::unsent_partition_column(event, index)),
        Some((_, Value::Null)) => Ok(0),
        Some((column, value)) => {
            scratch.clear();
            scratch.extend_from_slice(column.name.as_bytes());
            write_text(value, scratch);
            Ok(crc32fast::hash(scratch))
        }
    }
}

/// Numbers, text, bytes and dates are spelt as TiCDC spells them.
fn write_text(value: Value<'_>, out: &mut Vec<u8>) {
    // Writing to a `Vec` cannot fail.
    let _ = match value {
        Value::Bool(is_true) => write!(out, "{}", u8::from(is_true)),
        Value::Int(number) => write!(out, "{number}"),
        Value::UInt(number) => write!(out, "{number}"),
        Value::Float32(number) => write!(out, "{number}"),
        Value::Float64(number) => write!(out, "{number}"),
        Value::Decimal(text) | Value::Text(text) | Value::Json(text) => out.write_all(text.as_bytes()),
        Value::Bytes(bytes) => out.write_all(bytes),
        Value::Array(array) => return array.iter().for_each(|element| write_text(element, out)),
        Value::Record(record) => return record.iter().for_each(|(_, field)| write_text(field, out)),
        other => Iso::of(other).map_or(Ok(()), |iso| out.write_all(iso.as_bytes())),
    };
}

/// What Kafka's Java producer takes modulo the number of partitions.
pub(super) fn java_hash(key: &[u8]) -> u32 {
    murmur2(key) & 0x7FFF_FFFF
}

fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_B28C;
    let spread = |word: u32| word.wrapping_mul(0x5BD1_E995);
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(SEED ^ bytes.len() as u32, |hash, word| {
        let word = spread(u32::from_le_bytes(*word));
        spread(hash) ^ spread(word ^ word >> 24)
    });
    if !tail.is_empty() {
        hash = spread(hash ^ tail.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)));
    }
    hash = spread(hash ^ hash >> 13);
    hash ^ hash >> 15
}
