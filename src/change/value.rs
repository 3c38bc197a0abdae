//! The value model, lossless and borrowed, and its form in a block: a tag byte, then a fixed or counted payload.

use bytes::BufMut;

use super::time::{Date, Interval, Time, Timestamp};

/// One column's value, borrowed from its block.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// SQL NULL.
    Null,
    /// The update left this column as it was, and the source did not send it.
    Unchanged,
    /// This image of the row does not include the column, as with an old row of which only the key is known.
    Absent,
    /// A boolean.
    Bool(bool),
    /// A signed integer.
    Int(i64),
    /// An unsigned integer.
    UInt(u64),
    /// A single-precision float, perhaps NaN or infinite.
    Float32(f32),
    /// A double-precision float, perhaps NaN or infinite.
    Float64(f64),
    /// An exact number in plain digits (`-19.90`), or `NaN`, `Infinity` or `-Infinity`.
    Decimal(&'a str),
    /// Text.
    Text(&'a str),
    /// Binary data.
    Bytes(&'a [u8]),
    /// A valid JSON document, as the source spells it.
    Json(&'a str),
    /// A date.
    Date(Date),
    /// A time of day.
    Time(Time),
    /// A time of day, and its zone's offset in seconds east of UTC.
    TimeTz(Time, i32),
    /// A date and time in no zone.
    Timestamp(Timestamp),
    /// An instant, in UTC.
    TimestampTz(Timestamp),
    /// A length of time.
    Interval(Interval),
    /// A date, timestamp or interval beyond all others.
    Infinity,
    /// A date, timestamp or interval before all others.
    NegInfinity,
    /// One dimension of an array; further dimensions nest.
    Array(Array<'a>),
    /// A value of a composite type.
    Record(Record<'a>),
}

/// One dimension of an array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Array<'a> {
    lower_bound: i32,
    cells: Cells<'a>,
}

impl<'a> Array<'a> {
    /// The index of the first element; usually 1.
    pub fn lower_bound(&self) -> i32 {
        self.lower_bound
    }

    /// The elements.
    pub fn iter(&self) -> impl Iterator<Item = Value<'a>> + Clone + use<'a> {
        self.cells.map_while(Cell::value)
    }
}

/// A value of a composite type. It carries its own field names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record<'a> {
    cells: Cells<'a>,
}

impl<'a> Record<'a> {
    /// Each field's name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> + Clone + use<'a> {
        let mut cells = self.cells;
        std::iter::from_fn(move || match cells.next()?.value()? {
            Value::Text(name) => Some((name, cells.next()?.value()?)),
            _ => None,
        })
    }
}

pub(super) mod tag {
    pub const NULL: u8 = 0;
    pub const UNCHANGED: u8 = 1;
    pub const ABSENT: u8 = 2;
    pub const FALSE: u8 = 3;
    pub const TRUE: u8 = 4;
    pub const INFINITY: u8 = 5;
    pub const NEG_INFINITY: u8 = 6;
    pub const INT: u8 = 7;
    pub const UINT: u8 = 8;
    pub const FLOAT64: u8 = 9;
    pub const TIME: u8 = 10;
    pub const FLOAT32: u8 = 11;
    pub const DATE: u8 = 12;
    pub const TIME_TZ: u8 = 13;
    pub const TIMESTAMP: u8 = 14;
    pub const TIMESTAMP_TZ: u8 = 15;
    pub const INTERVAL: u8 = 16;
    pub const DECIMAL: u8 = 17;
    pub const TEXT: u8 = 18;
    pub const BYTES: u8 = 19;
    pub const JSON: u8 = 20;
    pub const ARRAY: u8 = 21;
    pub const RECORD: u8 = 22;
}

/// A tag and a 32-bit length.
pub(super) const COUNTED_HEADER: usize = 5;

impl Value<'_> {
    /// False where the source left the value out.
    #[inline]
    pub(crate) fn was_sent(self) -> bool {
        !matches!(self, Self::Unchanged | Self::Absent)
    }

    /// Lengths past 32 bits wrap here; the builder refuses such a row by its total size.
    #[inline]
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        fn cell<const N: usize>(out: &mut Vec<u8>, tag: u8, payload: [u8; N]) {
            out.push(tag);
            out.extend_from_slice(&payload);
        }
        fn counted(out: &mut Vec<u8>, tag: u8, payload: &[u8]) {
            cell(out, tag, (payload.len() as u32).to_le_bytes());
            out.extend_from_slice(payload);
        }
        fn date(out: &mut Vec<u8>, tag: u8, date: Date) {
            cell(out, tag, date.year.to_le_bytes());
            out.extend_from_slice(&[date.month, date.day]);
        }
        fn timestamp(out: &mut Vec<u8>, tag: u8, at: Timestamp) {
            date(out, tag, at.date);
            out.put_i64_le(at.time.micros);
        }
        match *self {
            Self::Null => out.push(tag::NULL),
            Self::Unchanged => out.push(tag::UNCHANGED),
            Self::Absent => out.push(tag::ABSENT),
            Self::Bool(false) => out.push(tag::FALSE),
            Self::Bool(true) => out.push(tag::TRUE),
            Self::Infinity => out.push(tag::INFINITY),
            Self::NegInfinity => out.push(tag::NEG_INFINITY),
            Self::Int(n) => cell(out, tag::INT, n.to_le_bytes()),
            Self::UInt(n) => cell(out, tag::UINT, n.to_le_bytes()),
            Self::Float32(n) => cell(out, tag::FLOAT32, n.to_le_bytes()),
            Self::Float64(n) => cell(out, tag::FLOAT64, n.to_le_bytes()),
            Self::Decimal(text) => counted(out, tag::DECIMAL, text.as_bytes()),
            Self::Text(text) => counted(out, tag::TEXT, text.as_bytes()),
            Self::Bytes(bytes) => counted(out, tag::BYTES, bytes),
            Self::Json(text) => counted(out, tag::JSON, text.as_bytes()),
            Self::Date(day) => date(out, tag::DATE, day),
            Self::Time(time) => cell(out, tag::TIME, time.micros.to_le_bytes()),
            Self::TimeTz(time, offset) => {
                cell(out, tag::TIME_TZ, time.micros.to_le_bytes());
                out.put_i32_le(offset);
            }
            Self::Timestamp(at) => timestamp(out, tag::TIMESTAMP, at),
            Self::TimestampTz(at) => timestamp(out, tag::TIMESTAMP_TZ, at),
            Self::Interval(interval) => {
                cell(out, tag::INTERVAL, interval.months.to_le_bytes());
                out.put_i32_le(interval.days);
                out.put_i64_le(interval.micros);
            }
            Self::Array(array) => {
                cell(out, tag::ARRAY, ((array.cells.0.len() + 4) as u32).to_le_bytes());
                out.put_i32_le(array.lower_bound);
                out.extend_from_slice(array.cells.0);
            }
            Self::Record(record) => counted(out, tag::RECORD, record.cells.0),
        }
    }
}

/// Takes `N` bytes off the front.
#[inline]
pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}

/// One encoded value. Equal bytes mean equal values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Cell<'a>(pub &'a [u8]);

impl<'a> Cell<'a> {
    pub const UNCHANGED: Self = Self(&[tag::UNCHANGED]);
    pub const ABSENT: Self = Self(&[tag::ABSENT]);

    pub fn was_sent(self) -> bool {
        self != Self::UNCHANGED && self != Self::ABSENT
    }

    #[inline]
    pub fn value(self) -> Option<Value<'a>> {
        let (&tag, mut rest) = self.0.split_first()?;
        let rest = &mut rest;
        let int = |rest: &mut &[u8]| take(rest).map(i32::from_le_bytes);
        let long = |rest: &mut &[u8]| take(rest).map(i64::from_le_bytes);
        let time = |rest: &mut &[u8]| long(rest).map(|micros| Time { micros });
        let date = |rest: &mut &[u8]| {
            let (year, [month, day]) = (int(rest)?, take(rest)?);
            Some(Date { year, month, day })
        };
        let timestamp = |rest: &mut &[u8]| Some(Timestamp { date: date(rest)?, time: time(rest)? });
        let counted = || self.0.get(COUNTED_HEADER..);
        let text = || std::str::from_utf8(counted()?).ok();
        Some(match tag {
            tag::NULL => Value::Null,
            tag::UNCHANGED => Value::Unchanged,
            tag::ABSENT => Value::Absent,
            tag::FALSE => Value::Bool(false),
            tag::TRUE => Value::Bool(true),
            tag::INFINITY => Value::Infinity,
            tag::NEG_INFINITY => Value::NegInfinity,
            tag::INT => Value::Int(long(rest)?),
            tag::UINT => Value::UInt(u64::from_le_bytes(take(rest)?)),
            tag::FLOAT32 => Value::Float32(f32::from_le_bytes(take(rest)?)),
            tag::FLOAT64 => Value::Float64(f64::from_le_bytes(take(rest)?)),
            tag::TIME => Value::Time(time(rest)?),
            tag::DATE => Value::Date(date(rest)?),
            tag::TIME_TZ => Value::TimeTz(time(rest)?, int(rest)?),
            tag::TIMESTAMP => Value::Timestamp(timestamp(rest)?),
            tag::TIMESTAMP_TZ => Value::TimestampTz(timestamp(rest)?),
            tag::INTERVAL => Value::Interval(Interval { months: int(rest)?, days: int(rest)?, micros: long(rest)? }),
            tag::DECIMAL => Value::Decimal(text()?),
            tag::TEXT => Value::Text(text()?),
            tag::BYTES => Value::Bytes(counted()?),
            tag::JSON => Value::Json(text()?),
            tag::ARRAY => {
                let mut payload = counted()?;
                Value::Array(Array { lower_bound: int(&mut payload)?, cells: Cells(payload) })
            }
            tag::RECORD => Value::Record(Record { cells: Cells(counted()?) }),
            _ => return None,
        })
    }
}

/// A run of encoded values. Stepping over one costs no decoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cells<'a>(pub &'a [u8]);

impl<'a> Iterator for Cells<'a> {
    type Item = Cell<'a>;

    #[inline]
    fn next(&mut self) -> Option<Cell<'a>> {
        let (&tag, mut rest) = self.0.split_first()?;
        let length = match tag {
            tag::NULL..=tag::NEG_INFINITY => 1,
            tag::INT..=tag::TIME => 9,
            tag::FLOAT32 => 5,
            tag::DATE => 7,
            tag::TIME_TZ => 13,
            tag::TIMESTAMP | tag::TIMESTAMP_TZ => 15,
            tag::INTERVAL => 17,
            _ => COUNTED_HEADER + u32::from_le_bytes(take(&mut rest)?) as usize,
        };
        let (cell, rest) = self.0.split_at_checked(length)?;
        self.0 = rest;
        Some(Cell(cell))
    }
}
