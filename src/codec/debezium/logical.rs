//! Debezium's default encoding of each type. A value that it has no room for is written as the `json` protocol would.

use super::decimal;
use crate::change::{Column, Interval, Iso, Time, Type, Value};
use crate::codec::json::write_value;
use crate::codec::scalar::{Put, nested};

pub(super) const UNAVAILABLE: &str = "__debezium_unavailable_value";
/// The version 3 UUID of that text, which stands for it in an array of UUIDs.
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
/// What Debezium documents for a timestamp of `infinity`, and of `-infinity`.
const INFINITE_TIMESTAMPS: (i64, i64) = (9_223_372_036_825_200_000, -9_223_372_036_832_400_000);
/// Debezium's month is a twelfth of 365.25 days.
const MONTH_MICROS: i64 = Time::DAY / 16 * 487;

/// What a value alone does not say about its encoding. An array has that of its elements.
pub(super) enum Logical {
    Plain,
    Decimal {
        scale: Option<i16>,
    },
    /// A time or a timestamp, counted in milliseconds or else in microseconds.
    Clock {
        millis: bool,
    },
    Bit,
    Bits,
    Point,
    Hstore,
    Record(Vec<(String, Logical)>),
}

impl Logical {
    pub fn of(column: &Column) -> Self {
        match innermost(&column.ty) {
            Type::Decimal { scale, .. } => Self::Decimal { scale: *scale },
            Type::Time { precision } | Type::Timestamp { precision } => Self::Clock { millis: *precision <= 3 },
            Type::Bits { length: Some(1) } => Self::Bit,
            Type::Bits { .. } => Self::Bits,
            Type::Record(fields) => Self::Record(fields.iter().map(|f| (f.name.clone(), Self::of(f))).collect()),
            Type::Other => match column.source_type.trim_start_matches('_').trim_end_matches("[]") {
                "point" => Self::Point,
                "hstore" => Self::Hstore,
                _ => Self::Plain,
            },
            _ => Self::Plain,
        }
    }

    #[inline]
    pub fn write<'o>(&self, out: &'o mut Vec<u8>, value: Value<'_>) -> &'o mut Vec<u8> {
        match (value, self) {
            (Value::Int(number), _) => out.int(number),
            (Value::Text(text), Self::Plain) | (Value::Json(text), _) => out.string(text),
            (Value::Decimal(text), Self::Decimal { scale }) => decimal::write(out, text, *scale),
            (Value::Timestamp(at), _) => self.write_micros(out, at.unix_micros()),
            _ => self.write_rare(out, value),
        }
    }

    fn write_rare<'o>(&self, out: &'o mut Vec<u8>, value: Value<'_>) -> &'o mut Vec<u8> {
        match (value, self) {
            (Value::Decimal(text), _) => decimal::write(out, text, None),
            (Value::Date(date), _) => out.int(date.unix_days()),
            (Value::Time(time), _) => self.write_micros(out, time.micros.into()),
            (Value::TimeTz(time, east), _) => write_utc_time(out, time, east),
            (Value::TimestampTz(at), _) => out.iso(&Iso::instant(at)),
            (Value::Interval(interval), _) => out.int(interval_micros(interval)),
            (Value::Infinity, Self::Clock { .. }) => out.int(INFINITE_TIMESTAMPS.0),
            (Value::NegInfinity, Self::Clock { .. }) => out.int(INFINITE_TIMESTAMPS.1),
            (Value::Text(bit @ ("0" | "1")), Self::Bit) => write_value(out, Value::Bool(bit == "1")),
            (Value::Text(bits), Self::Bits) => write_bits(out, bits.as_bytes()),
            (Value::Text(text), Self::Point) => or_string(out, text, write_point),
            (Value::Text(text), Self::Hstore) => or_string(out, text, write_hstore),
            (Value::Array(_), _) => nested(out, value, &|out, element| self.write(out, element)),
            (Value::Record(record), Self::Record(fields)) => {
                out.push(b'{');
                for (name, value) in record.iter() {
                    // By name, because a composite type can change under a layout.
                    let field = fields.iter().find(|(known, _)| known == name);
                    field.map_or(&Self::Plain, |(_, logical)| logical).write(out.string(name).raw(":"), value);
                    out.push(b',');
                }
                out.close(b'}')
            }
            _ => write_value(out, value),
        }
    }

    #[inline]
    fn write_micros<'o>(&self, out: &'o mut Vec<u8>, micros: i128) -> &'o mut Vec<u8> {
        let count = if matches!(self, Self::Clock { millis: true }) { micros.div_euclid(1000) } else { micros };
        match i64::try_from(count) {
            Ok(count) => out.int(count),
            Err(_) => out.int(count),
        }
    }

    /// The placeholder for a value that was not sent, in the form that a column of type `ty` can hold.
    pub fn write_unavailable<'o>(&self, out: &'o mut Vec<u8>, ty: &Type) -> &'o mut Vec<u8> {
        let is_array = matches!(ty, Type::Array(_));
        out.raw(if is_array { "[" } else { "" });
        match (innermost(ty), self) {
            (Type::Bytes, _) | (_, Self::Bits) => out.base64(UNAVAILABLE.as_bytes()),
            (Type::Uuid, _) if is_array => out.string(UNAVAILABLE_UUID),
            (Type::Int16 | Type::Int32 | Type::Int64 | Type::Float32 | Type::Float64 | Type::Date, _)
            | (_, Self::Clock { .. })
                if is_array =>
            {
                UNAVAILABLE.bytes().fold(&mut *out, |out, byte| out.int(byte).raw(","))
            }
            (_, Self::Hstore) => out.raw(r#""{\""#).raw(UNAVAILABLE).raw(r#"\":\""#).raw(UNAVAILABLE).raw(r#"\"}""#),
            _ => out.string(UNAVAILABLE),
        };
        if is_array { out.close(b']') } else { out }
    }
}

fn innermost(ty: &Type) -> &Type {
    if let Type::Array(element) = ty { innermost(element) } else { ty }
}

fn interval_micros(Interval { months, days, micros }: Interval) -> i128 {
    i128::from(months) * i128::from(MONTH_MICROS) + i128::from(days) * i128::from(Time::DAY) + i128::from(micros)
}

fn write_utc_time(out: &mut Vec<u8>, time: Time, east: i32) -> &mut Vec<u8> {
    let shifted = time.micros.saturating_sub(i64::from(east) * 1_000_000);
    let micros = if east == 0 { shifted } else { shifted.rem_euclid(Time::DAY) };
    let iso = Iso::of(Value::Time(Time { micros }));
    out.raw("\"").raw(iso.as_ref().map_or(&[][..], Iso::as_bytes)).raw("Z\"")
}

/// The bits as a little-endian number.
fn write_bits<'o>(out: &'o mut Vec<u8>, bits: &[u8]) -> &'o mut Vec<u8> {
    out.push(b'"');
    // Three bytes at a time, which base64 writes without padding.
    for group in bits.rchunks(24) {
        let number = group.iter().fold(0, |number: u32, &bit| number << 1 | u32::from(bit == b'1'));
        out.base64_digits(&number.to_le_bytes()[..group.len().div_ceil(8)]);
    }
    out.raw("\"")
}

/// Writes `text` as a plain string if `write` cannot make sense of it.
fn or_string<'o>(out: &'o mut Vec<u8>, text: &str, write: fn(&mut Vec<u8>, &str) -> Option<()>) -> &'o mut Vec<u8> {
    let start = out.len();
    if write(out, text).is_none() {
        out.truncate(start);
        out.string(text);
    }
    out
}

/// `(x,y)` as its coordinates and its well-known binary form.
fn write_point(out: &mut Vec<u8>, text: &str) -> Option<()> {
    let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
    let (x, y): (f64, f64) = (x.parse().ok()?, y.parse().ok()?);
    let mut wkb = [0; 21];
    // Little-endian, and geometry type 1.
    wkb[..2].fill(1);
    wkb[5..13].copy_from_slice(&x.to_le_bytes());
    wkb[13..].copy_from_slice(&y.to_le_bytes());
    out.raw(r#"{"x":"#).float(x).raw(r#","y":"#).float(y).raw(r#","wkb":"#).base64(&wkb).raw(r#","srid":null}"#);
    Some(())
}

/// `"k"=>"v", "n"=>NULL` as a string that holds a JSON object.
fn write_hstore(out: &mut Vec<u8>, text: &str) -> Option<()> {
    let mut rest = text.as_bytes();
    out.raw("\"{");
    while !rest.is_empty() {
        rest = write_hstore_string(out, rest)?.strip_prefix(b"=>")?;
        out.push(b':');
        rest = match rest.strip_prefix(b"NULL") {
            Some(rest) => {
                out.raw("null");
                rest
            }
            None => write_hstore_string(out, rest)?,
        };
        out.push(b',');
        rest = rest.strip_prefix(b", ").unwrap_or(rest);
    }
    out.close(b'}').push(b'"');
    Some(())
}

/// Copies one quoted string, escaped once for the object and again for the string around it. Gives what follows.
fn write_hstore_string<'t>(out: &mut Vec<u8>, text: &'t [u8]) -> Option<&'t [u8]> {
    let mut bytes = text.strip_prefix(b"\"")?.iter();
    out.raw(r#"\""#);
    loop {
        match *bytes.next()? {
            b'"' => break,
            b'\\' => out.raw(r"\\").escaped(&[*bytes.next().filter(|byte| matches!(byte, b'"' | b'\\'))?]),
            control @ ..0x20 => out.raw("\\").escaped(&[control]),
            byte => out.raw([byte]),
        };
    }
    out.raw(r#"\""#);
    Some(bytes.as_slice())
}
