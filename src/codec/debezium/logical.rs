//! Debezium's default encoding of each type. A value that it has no room for is written as the `json` protocol would.

use std::cell::Cell;
use std::io::Write;

use super::geometry::{Figure, write_spatial};
use super::{decimal, hstore};
use crate::change::{Array, Column, Interval, Iso, Record, Time, Timestamp, Type, Value};
use crate::codec::json::write_value;
use crate::codec::scalar::{Put, nested};

const UNAVAILABLE: &str = "__debezium_unavailable_value";
/// The version 3 UUID of that text, which stands for it in an array of UUIDs.
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
/// Debezium's month is a twelfth of 365.25 days.
const MONTH_MICROS: i64 = Time::DAY / 16 * 487;

/// A column's type as Kafka Connect knows it.
pub(super) enum Logical {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    Year,
    Float32,
    Float64,
    Decimal {
        scale: i16,
        precision: Option<u16>,
    },
    /// In a key it drops the zeros that end its fraction, as Debezium's does everywhere.
    VariableDecimal {
        in_key: bool,
    },
    /// With the name of its logical type, if it has one.
    Text(Option<&'static str>),
    Uuid,
    /// With its labels between commas.
    Enum(String),
    EnumSet(String),
    Hstore,
    Bytes,
    Bit,
    Bits {
        length: u32,
        is_varying: bool,
        /// It keeps the zero bytes at its high end.
        is_padded: bool,
    },
    Date,
    Time(Unit),
    Timestamp(Unit),
    ZonedTime,
    ZonedTimestamp {
        digits: u8,
    },
    Duration,
    Figure(Figure),
    /// MySQL's geometry, which is a point or may be any.
    Spatial {
        is_point: bool,
    },
    /// Of one dimension.
    Array(Box<Logical>),
    Record(Vec<(String, Logical)>),
}

/// What a time or a timestamp is counted in.
#[derive(Clone, Copy)]
pub(super) enum Unit {
    Millis,
    Micros,
}

impl Logical {
    pub fn of(column: &Column, in_key: bool) -> Self {
        Self::of_type(&column.ty, column, in_key)
    }

    /// As Debezium's connector for MySQL has it.
    pub fn of_mysql(column: &Column, in_key: bool) -> Self {
        let labels = || Vec::from_iter(column.declared.labels.iter().map(|label| label.replace(',', "\\,"))).join(",");
        match &*column.source_type {
            "tinyint" => Self::Int8,
            "year" => Self::Year,
            "time" => Self::Time(Unit::Micros),
            "enum" => Self::Enum(labels()),
            "set" => Self::EnumSet(labels()),
            "point" => Self::Spatial { is_point: true },
            name if ["geometry", "multi", "line", "polygon"].iter().any(|it| name.starts_with(it)) => {
                Self::Spatial { is_point: false }
            }
            _ => match Self::of(column, in_key) {
                Self::Bits { length, .. } => Self::Bits { length, is_varying: false, is_padded: true },
                other => other,
            },
        }
    }

    fn of_type(ty: &Type, column: &Column, in_key: bool) -> Self {
        let name = column.source_type.trim_start_matches('_').trim_end_matches("[]");
        let unit = |precision| if precision <= 3 { Unit::Millis } else { Unit::Micros };
        let size = column.declared.size;
        match *ty {
            Type::Bool => Self::Bool,
            Type::Int16 => Self::Int16,
            Type::Int32 => Self::Int32,
            Type::Int64 | Type::UInt64 => Self::Int64,
            Type::Float32 => Self::Float32,
            Type::Float64 => Self::Float64,
            Type::Decimal { scale: Some(scale), precision } => {
                Self::Decimal { scale, precision: precision.filter(|_| name != "money") }
            }
            Type::Decimal { scale: None, .. } => Self::VariableDecimal { in_key },
            Type::Text => Self::Text(None),
            Type::Bytes => Self::Bytes,
            Type::Json => Self::Text(Some("data.Json")),
            Type::Uuid => Self::Uuid,
            Type::Enum => Self::Enum(column.declared.labels.join(",")),
            Type::Bits { length } => match length.or(size).unwrap_or(i32::MAX.cast_unsigned()) {
                1 => Self::Bit,
                most => Self::Bits { length: most, is_varying: length.is_none(), is_padded: false },
            },
            Type::Date => Self::Date,
            Type::Time { precision } => Self::Time(unit(precision)),
            Type::TimeTz => Self::ZonedTime,
            Type::Timestamp { precision } => Self::Timestamp(unit(precision)),
            Type::TimestampTz => Self::ZonedTimestamp { digits: size.map_or(6, |digits| digits.min(6) as u8) },
            Type::Interval => Self::Duration,
            Type::Array(ref element) => match Self::of_type(element, column, in_key) {
                array @ Self::Array(_) => array,
                element => Self::Array(Box::new(element)),
            },
            Type::Record(ref fields) => {
                Self::Record(fields.iter().map(|field| (field.name.clone(), Self::of(field, in_key))).collect())
            }
            Type::Other => match name {
                "hstore" => Self::Hstore,
                "xml" => Self::Text(Some("data.Xml")),
                "ltree" => Self::Text(Some("data.Ltree")),
                "tsvector" => Self::Text(Some("data.Tsvector")),
                _ => Figure::named(name).map_or(Self::Text(None), Self::Figure),
            },
        }
    }

    /// Whether different values can have the same form.
    pub fn is_lossy(&self) -> bool {
        match self {
            Self::Duration | Self::ZonedTime | Self::Bits { is_varying: true, .. } => true,
            Self::Array(element) => element.is_lossy(),
            Self::Record(fields) => fields.iter().any(|(_, field)| field.is_lossy()),
            _ => false,
        }
    }

    /// Writes any value. Gives whether what it wrote is of this type.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, value: Value<'_>) -> bool {
        match (value, self) {
            (Value::Int(number), Self::Int64) => out.int(number),
            (Value::Int(number), Self::Int32 | Self::Year) => return write_as::<i32>(out, number.into()),
            (Value::Text(text) | Value::Json(text), Self::Text(_) | Self::Uuid | Self::Enum(_) | Self::EnumSet(_)) => {
                out.string(text)
            }
            (Value::Decimal(text), Self::Decimal { scale, .. }) => return decimal::write(out, text, Some(*scale)),
            (Value::Timestamp(at), Self::Timestamp(unit)) if at.date.exists() => {
                return write_as::<i64>(out, unit.count(at.unix_micros()));
            }
            (Value::Null, _) => out.raw("null"),
            _ => return self.write_rare(out, value),
        };
        true
    }

    fn write_rare(&self, out: &mut Vec<u8>, value: Value<'_>) -> bool {
        match (value, self) {
            (Value::Bool(_), Self::Bool)
            | (Value::Bytes(_), Self::Bytes)
            | (Value::Infinity | Value::NegInfinity, Self::ZonedTimestamp { .. }) => write_value(out, value),
            (Value::Int(number), Self::Int8) => return write_as::<i8>(out, number.into()),
            (Value::Int(number), Self::Int16) => return write_as::<i16>(out, number.into()),
            (Value::UInt(number), Self::Int64) => return write_as::<i64>(out, number.into()),
            (Value::Float32(number), Self::Float32) if number.is_finite() => write_float(out, number),
            (Value::Float64(number), Self::Float64) if number.is_finite() => write_float(out, number),
            (Value::Decimal(text), Self::VariableDecimal { in_key }) => {
                let is_trimmed = *in_key && text.contains('.');
                return decimal::write(out, if is_trimmed { text.trim_end_matches('0') } else { text }, None);
            }
            (Value::Date(date), Self::Date) if date.exists() => return write_as::<i32>(out, date.unix_days().into()),
            (Value::Time(time), Self::Time(unit)) => return write_as::<i64>(out, unit.count(time.micros.into())),
            (Value::TimeTz(time, east), Self::ZonedTime) => write_utc_time(out, time, east),
            (Value::TimestampTz(at), Self::ZonedTimestamp { digits }) => write_instant(out, at, *digits),
            (Value::Interval(interval), Self::Duration) => return write_as::<i64>(out, interval_micros(interval)),
            (Value::Infinity, Self::Timestamp(unit)) => out.int(unit.infinities().1),
            (Value::NegInfinity, Self::Timestamp(unit)) => out.int(unit.infinities().0),
            (Value::Text(bit @ ("0" | "1")), Self::Bit) => write_value(out, Value::Bool(bit == "1")),
            (Value::Text(bits), Self::Bits { is_padded: true, .. }) => write_bits(out, bits),
            (Value::Text(bits), Self::Bits { .. }) => write_bits(out, bits.trim_start_matches('0')),
            (Value::Bytes(bytes), Self::Spatial { is_point }) if write_spatial(out, bytes, *is_point).is_some() => out,
            (Value::Text(text), Self::Hstore) => return or_string(out, text, hstore::write),
            (Value::Text(text), Self::Figure(figure)) => {
                return or_string(out, text, |out, text| figure.write(out, text));
            }
            (Value::Array(array), Self::Array(element)) => return write_array(out, array, element),
            (Value::Record(record), Self::Record(fields)) => return write_record(out, record, fields),
            _ => {
                write_value(out, value);
                return false;
            }
        };
        true
    }

    /// Writes the placeholder for a value that was not sent. Gives whether this type has a form for it.
    pub fn write_unavailable(&self, out: &mut Vec<u8>) -> bool {
        match self {
            Self::Bytes | Self::Bits { .. } => out.base64(UNAVAILABLE.as_bytes()),
            Self::Hstore => out.raw(r#""{\""#).raw(UNAVAILABLE).raw(r#"\":\""#).raw(UNAVAILABLE).raw(r#"\"}""#),
            Self::Array(element) => match **element {
                Self::Uuid => out.raw("[").string(UNAVAILABLE_UUID).raw("]"),
                Self::Int16
                | Self::Int32
                | Self::Int64
                | Self::Float32
                | Self::Float64
                | Self::Date
                | Self::Time(_)
                | Self::Timestamp(_) => {
                    UNAVAILABLE.bytes().fold(out.raw("["), |out, byte| out.int(byte).raw(",")).close(b']')
                }
                _ => {
                    let fits = element.write_unavailable(out.raw("["));
                    out.push(b']');
                    return fits;
                }
            },
            _ => return self.write(out, Value::Text(UNAVAILABLE)),
        };
        true
    }
}

impl Unit {
    #[inline]
    fn count(self, micros: i128) -> i128 {
        match self {
            Self::Millis => micros.div_euclid(1000),
            Self::Micros => micros,
        }
    }

    /// What Debezium has for `-infinity` and for `infinity`.
    fn infinities(self) -> (i64, i64) {
        match self {
            Self::Millis => (-9_223_372_036_832_400_000, 9_223_372_036_825_200_000),
            Self::Micros => (i64::MIN, i64::MAX),
        }
    }
}

/// Writes all the digits. Gives whether a `T` holds them.
#[inline]
fn write_as<T: TryFrom<i128> + itoa::Integer>(out: &mut Vec<u8>, number: i128) -> bool {
    T::try_from(number).map(|narrow| out.int(narrow)).map(drop).map_err(|_| out.int(number)).is_ok()
}

/// A finite number as Java writes it, since a key's bytes choose its partition.
pub(super) fn write_float<T>(out: &mut Vec<u8>, number: T) -> &mut Vec<u8>
where
    T: Into<f64> + serde::Serialize + std::fmt::UpperExp + Copy,
{
    let size = number.into().abs();
    if size == 0.0 || (1e-3..1e7).contains(&size) {
        return out.float(number);
    }
    let start = out.len();
    // Writing to a `Vec` cannot fail.
    let _ = write!(out, "{number:E}");
    if let Some(at) = (start..out.len()).find(|&at| matches!(out[at], b'.' | b'E')).filter(|&at| out[at] == b'E') {
        out.splice(at..at, *b".0");
    }
    out
}

fn write_array(out: &mut Vec<u8>, array: Array<'_>, element: &Logical) -> bool {
    let fits = Cell::new(array.lower_bound() == 1 && !array.iter().any(|value| matches!(value, Value::Array(_))));
    nested(out, Value::Array(array), &|out, value| {
        fits.set(element.write(out, value) & fits.get());
        out
    });
    fits.get()
}

fn write_record(out: &mut Vec<u8>, record: Record<'_>, fields: &[(String, Logical)]) -> bool {
    let mut fits = true;
    out.push(b'{');
    for (name, value) in record.iter() {
        // By name, because a composite type can change under a layout.
        let field = fields.iter().find(|(known, _)| known == name).map(|(_, logical)| logical);
        fits &= field.unwrap_or(&Logical::Text(None)).write(out.string(name).raw(":"), value) && field.is_some();
        out.push(b',');
    }
    out.close(b'}');
    fits
}

fn interval_micros(Interval { months, days, micros }: Interval) -> i128 {
    i128::from(months) * i128::from(MONTH_MICROS) + i128::from(days) * i128::from(Time::DAY) + i128::from(micros)
}

fn write_utc_time(out: &mut Vec<u8>, time: Time, east: i32) -> &mut Vec<u8> {
    let shifted = time.micros.saturating_sub(i64::from(east) * 1_000_000);
    let micros = if east == 0 { shifted } else { shifted.rem_euclid(Time::DAY) };
    out.raw("\"").time(Time { micros }, 0).raw("Z\"")
}

/// Java gives a year outside 0 to 9999 a sign, and no more than four digits unless it needs them.
fn write_instant(out: &mut Vec<u8>, Timestamp { date, time }: Timestamp, digits: u8) -> &mut Vec<u8> {
    out.push(b'"');
    if (0..=9999).contains(&date.year) {
        out.bare_iso(Iso::of(Value::Date(date)));
    } else {
        // Writing to a `Vec` cannot fail.
        let _ = write!(out, "{:+05}-{:02}-{:02}", date.year, date.month, date.day);
    }
    out.raw("T").time(time, digits).raw("Z\"")
}

/// The bits as a little-endian number.
fn write_bits<'o>(out: &'o mut Vec<u8>, bits: &str) -> &'o mut Vec<u8> {
    out.push(b'"');
    // Three bytes at a time, which base64 writes without padding.
    for group in bits.as_bytes().rchunks(24) {
        let number = group.iter().fold(0, |number: u32, &bit| number << 1 | u32::from(bit == b'1'));
        out.base64_digits(&number.to_le_bytes()[..group.len().div_ceil(8)]);
    }
    out.raw("\"")
}

/// Writes `text` as a plain string if `write` cannot make sense of it. Gives whether it could.
fn or_string(out: &mut Vec<u8>, text: &str, write: impl FnOnce(&mut Vec<u8>, &str) -> Option<()>) -> bool {
    let start = out.len();
    let is_written = write(out, text).is_some();
    if !is_written {
        out.truncate(start);
        out.string(text);
    }
    is_written
}
