//! PostgreSQL's binary forms of the common types, which the server reads in two thirds of the time that text takes.
//!
//! Nothing is refused here. Rows with a value that has no such form, or that may not fit, are sent as text.

use bytes::BufMut;

use super::session::Engine;
use super::target::{Kind, Slot};
use super::text::{Text, text};
use crate::change::{Date, Timestamp, Value};

/// From 1970 to 2000, where PostgreSQL counts from.
const EPOCH_DAYS: i64 = 10_957;
const DAY_MICROS: i64 = 86_400_000_000;
pub(super) const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

/// A built-in type, as its OID.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(super) enum Wire {
    Bool = 16,
    Bytea = 17,
    Int8 = 20,
    Int2 = 21,
    Int4 = 23,
    Text = 25,
    Json = 114,
    Float4 = 700,
    Float8 = 701,
    Bpchar = 1042,
    Varchar = 1043,
    Date = 1082,
    Timestamp = 1114,
    TimestampTz = 1184,
    Numeric = 1700,
    Uuid = 2950,
    Jsonb = 3802,
}

impl Wire {
    #[cfg(feature = "postgres")]
    pub fn of(oid: u32) -> Option<Self> {
        use Wire::*;
        let numbers = [Bool, Int2, Int4, Int8, Float4, Float8, Numeric];
        let others = [Bytea, Text, Bpchar, Varchar, Json, Jsonb, Uuid, Date, Timestamp, TimestampTz];
        numbers.into_iter().chain(others).find(|wire| *wire as u32 == oid)
    }
}

/// Appends the value after its length.
#[inline]
pub(super) fn put(slot: &Slot, value: Value<'_>, scratch: &mut String, out: &mut Vec<u8>) -> Option<()> {
    if value == Value::Null {
        out.put_i32(-1);
        return slot.is_nullable.then_some(());
    }
    let start = out.len() + 4;
    out.put_i32(0);
    match (slot.wire?, value) {
        (Wire::Bool, Value::Bool(truth)) => out.push(truth.into()),
        (Wire::Int2, Value::Int(number)) => out.put_i16(number.try_into().ok()?),
        (Wire::Int4, Value::Int(number)) => out.put_i32(number.try_into().ok()?),
        (Wire::Int8, Value::Int(number)) => out.put_i64(number),
        (Wire::Int8, Value::UInt(number)) => out.put_i64(number.try_into().ok()?),
        (Wire::Float4, Value::Float32(number)) => out.put_f32(number),
        (Wire::Float8, Value::Float64(number)) => out.put_f64(number),
        (Wire::Bytea, Value::Bytes(bytes)) => out.extend_from_slice(bytes),
        (Wire::Date, Value::Date(date)) => out.put_i32(days(date)?.try_into().ok()?),
        (Wire::Timestamp | Wire::TimestampTz, Value::Timestamp(at) | Value::TimestampTz(at)) => {
            out.put_i64(micros(&slot.kind, at)?);
        }
        (Wire::Uuid, Value::Text(uuid)) if uuid.len() == 36 => {
            let mut digits = uuid.chars().filter(|c| *c != '-').map(|c| c.to_digit(16));
            for _ in 0..16 {
                out.push((digits.next()?? << 4 | digits.next()??) as u8);
            }
        }
        (wire @ (Wire::Text | Wire::Varchar | Wire::Bpchar | Wire::Json | Wire::Jsonb | Wire::Numeric), _) => {
            let (Text::Bare(text) | Text::Quoted(text)) = text(Engine::Postgres, slot, value, scratch).ok()? else {
                return None;
            };
            // The version of its format.
            out.extend((wire == Wire::Jsonb).then_some(1));
            match wire {
                Wire::Numeric => numeric(text, out)?,
                _ => out.extend_from_slice(text.as_bytes()),
            }
        }
        _ => return None,
    }
    let length = i32::try_from(out.len() - start).ok()?;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Some(())
}

/// Appends an array of one dimension.
pub(super) fn put_array<'a>(
    slot: &Slot,
    mut values: impl ExactSizeIterator<Item = Option<Value<'a>>>,
    scratch: &mut String,
    out: &mut Vec<u8>,
) -> Option<()> {
    // Dimensions, that there may be nulls, the type, the length and the lower bound.
    [1, 1, slot.wire? as i32, values.len().try_into().ok()?, 1].into_iter().for_each(|word| out.put_i32(word));
    values.try_for_each(|value| put(slot, value?, scratch, out))
}

fn days(date: Date) -> Option<i64> {
    (date.exists() && (1..=9999).contains(&date.year)).then(|| date.unix_days() - EPOCH_DAYS)
}

fn micros(kind: &Kind, Timestamp { date, time }: Timestamp) -> Option<i64> {
    (days(date)? * DAY_MICROS).checked_add(time.micros).filter(|_| kind.keeps(time.micros))
}

/// Digits to the base 10,000, after their count, the first one's weight, the sign and the scale.
fn numeric(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (before, after) = (whole.len().div_ceil(4), fraction.len().div_ceil(4));
    out.put_i16((before + after).try_into().ok()?);
    out.put_i16(before as i16 - 1);
    out.put_i16(if text.starts_with('-') { 0x4000 } else { 0 });
    out.put_i16(fraction.len().try_into().ok()?);
    let group =
        |digits: &[u8]| digits.iter().try_fold(0, |sum, it| Some(sum * 10 + char::from(*it).to_digit(10)? as i16));
    for digits in whole.as_bytes().rchunks(4).rev() {
        out.put_i16(group(digits)?);
    }
    for digits in fraction.as_bytes().chunks(4) {
        out.put_i16(group(digits)? * 10_i16.pow(4 - digits.len() as u32));
    }
    Some(())
}
