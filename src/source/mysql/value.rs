//! One value of a row event, from the bytes that the server stores.

use std::fmt::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use super::charset::{Charset, Charsets, Snag};
use super::cursor::Cursor;
use super::json;
use crate::change::{Date, RowBuf, Time, Timestamp, Value};

/// How a column's values are stored.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    Integer {
        bytes: usize,
        is_unsigned: bool,
    },
    Year,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bits(usize),
    Date,
    /// Each with the bytes of its fraction.
    Time(usize),
    DateTime(usize),
    Timestamp(usize),
    OldTime,
    OldDateTime,
    OldTimestamp,
    /// Text or bytes behind a length of `width` bytes. The log drops the zeros that fill a `BINARY` up to `pad`.
    Counted {
        width: usize,
        charset: Charset,
        pad: usize,
        is_compressed: bool,
    },
    Enum {
        bytes: usize,
        labels: Vec<String>,
    },
    Set {
        bytes: usize,
        labels: Vec<String>,
    },
    /// With the width of its length.
    Json(usize),
    /// MariaDB's types that it logs as `BINARY`.
    Uuid,
    Inet4,
    Inet6,
}

pub const ZERO_DATE: Date = Date { year: 0, month: 0, day: 0 };

/// Reads values, reusing its memory.
#[derive(Default)]
pub struct Values {
    pub charsets: Charsets,
    text: String,
}

impl Values {
    /// Takes a value off the front of `data`, and appends it to the row. Damaged bytes are `Invalid`.
    #[inline]
    pub fn read(&mut self, form: &Form, data: &mut Cursor<'_>, row: &mut RowBuf) -> Result<(), Snag> {
        let Form::Counted { width, charset, pad, is_compressed } = form else {
            self.text.clear();
            row.push(fixed(form, data, &mut self.text).ok_or(Snag::Invalid)?);
            return Ok(());
        };
        let (mut bytes, mut owned) = (data.counted(*width).ok_or(Snag::Invalid)?, Vec::new());
        match bytes {
            [0, plain @ ..] if *is_compressed => bytes = plain,
            [_, ..] if *is_compressed => {
                owned = Cursor(bytes).inflate().ok_or(Snag::Invalid)?;
                bytes = &owned;
            }
            _ if bytes.len() < *pad => {
                owned.extend(bytes.iter().chain(std::iter::repeat(&0)).take(*pad));
                bytes = &owned;
            }
            _ => {}
        }
        match charset {
            Charset::Binary => row.push(Value::Bytes(bytes)),
            _ => row.push(Value::Text(self.charsets.decode(charset, bytes, &mut self.text)?)),
        }
        Ok(())
    }

    /// Appends a JSON document with the changes that a partial update brings.
    pub fn patch(&mut self, document: &[u8], changes: &[u8], row: &mut RowBuf) -> Option<()> {
        self.text.clear();
        json::write(document, changes, &mut self.text)?;
        row.push(Value::Json(&self.text));
        Some(())
    }
}

#[inline]
fn fixed<'a>(form: &'a Form, data: &mut Cursor<'_>, text: &'a mut String) -> Option<Value<'a>> {
    Some(match *form {
        Form::Integer { bytes: 8, is_unsigned: true } => Value::UInt(data.le(8)?),
        Form::Integer { bytes, is_unsigned: true } => Value::Int(data.le(bytes)?.cast_signed()),
        Form::Integer { bytes, .. } => Value::Int(signed(data.le(bytes)?, bytes)),
        Form::Year => Value::Int(data.byte().map(|year| if year == 0 { 0 } else { 1900 + i64::from(year) })?),
        Form::Float => Value::Float32(f32::from_bits(data.le(4)? as u32)),
        Form::Double => Value::Float64(f64::from_bits(data.le(8)?)),
        Form::Decimal { precision, scale } => {
            decimal(precision, scale, data, text)?;
            Value::Decimal(text)
        }
        Form::Bits(bits) => {
            write!(text, "{:0bits$b}", data.be(bits.div_ceil(8))?).ok()?;
            Value::Text(text)
        }
        Form::Date => {
            let packed = data.le(3)?;
            Value::Date(Date { year: (packed >> 9) as i32, month: (packed >> 5 & 15) as u8, day: (packed & 31) as u8 })
        }
        Form::Time(bytes) => {
            let stored = data.be(3 + bytes)?.cast_signed() - (0x80_0000 << (8 * bytes));
            let size = stored.unsigned_abs();
            let micros = clock(size >> (8 * bytes)) + fraction(size & ((1 << (8 * bytes)) - 1), bytes);
            Value::Time(Time { micros: micros * stored.signum() })
        }
        Form::DateTime(bytes) => {
            Value::Timestamp(moment(data.be(5)? & ((1 << 39) - 1), fraction(data.be(bytes)?, bytes)))
        }
        Form::Timestamp(bytes) => instant(data.be(4)?, fraction(data.be(bytes)?, bytes))?,
        Form::OldTime => {
            let digits = signed(data.le(3)?, 3);
            Value::Time(Time { micros: decimal_clock(digits.unsigned_abs()) * digits.signum() })
        }
        Form::OldDateTime => {
            let digits = data.le(8)?;
            let day = digits / 1_000_000;
            let date = Date { year: (day / 10_000) as i32, month: (day / 100 % 100) as u8, day: (day % 100) as u8 };
            Value::Timestamp(Timestamp { date, time: Time { micros: decimal_clock(digits % 1_000_000) } })
        }
        Form::OldTimestamp => instant(data.le(4)?, 0)?,
        // 0 is the empty string that stands for a value that was not among the labels.
        Form::Enum { bytes, ref labels } => match (data.le(bytes)? as usize).checked_sub(1) {
            Some(index) => Value::Text(labels.get(index)?),
            None => Value::Text(""),
        },
        Form::Set { bytes, ref labels } => {
            let members = data.le(bytes)?;
            for (count, (_, label)) in (0..64).zip(labels).filter(|(index, _)| members >> index & 1 == 1).enumerate() {
                text.extend([if count > 0 { "," } else { "" }, label]);
            }
            Value::Text(text)
        }
        Form::Json(width) => {
            json::write(data.counted(width)?, &[], text)?;
            Value::Json(text)
        }
        Form::Uuid | Form::Inet4 | Form::Inet6 => {
            let (stored, mut bytes) = (data.counted(1)?, [0; 16]);
            bytes.get_mut(..stored.len())?.copy_from_slice(stored);
            let hex = format!("{:032x}", u128::from_be_bytes(bytes));
            match form {
                Form::Uuid => {
                    write!(text, "{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
                }
                Form::Inet4 => write!(text, "{}", Ipv4Addr::from(*bytes.first_chunk::<4>()?)),
                _ => write!(text, "{}", Ipv6Addr::from(bytes)),
            }
            .ok()?;
            Value::Text(text)
        }
        Form::Counted { .. } => return None,
    })
}

#[inline]
fn signed(number: u64, bytes: usize) -> i64 {
    (number << (64 - 8 * bytes)).cast_signed() >> (64 - 8 * bytes)
}

/// Each byte holds two digits.
#[inline]
fn fraction(stored: u64, bytes: usize) -> i64 {
    stored.cast_signed() * 100_i64.pow(3 - bytes as u32)
}

/// The microseconds of hours, minutes and seconds that are packed into bits.
#[inline]
pub fn clock(packed: u64) -> i64 {
    (((packed >> 12 & 0x3ff) * 3600 + (packed >> 6 & 63) * 60 + (packed & 63)) * 1_000_000).cast_signed()
}

fn decimal_clock(digits: u64) -> i64 {
    ((digits / 10_000 * 3600 + digits / 100 % 100 * 60 + digits % 100) * 1_000_000).cast_signed()
}

/// A date and time that are packed into bits, the year and month as thirteen months to a year.
#[inline]
pub fn moment(packed: u64, micros: i64) -> Timestamp {
    let (months, day) = (packed >> 22, (packed >> 17 & 31) as u8);
    let date = Date { year: (months / 13) as i32, month: (months % 13) as u8, day };
    Timestamp { date, time: Time { micros: clock(packed & 0x1_ffff) + micros } }
}

#[inline]
fn instant(seconds: u64, micros: i64) -> Option<Value<'static>> {
    let zero = Timestamp { date: ZERO_DATE, time: Time { micros: 0 } };
    let since_1970 = i128::from(seconds) * 1_000_000 + i128::from(micros);
    Some(Value::TimestampTz(if since_1970 == 0 { zero } else { Timestamp::from_unix_micros(since_1970)? }))
}

/// Nine digits go to four bytes. The first bit is inverted, and all of them in a negative number.
pub fn decimal(precision: u8, scale: u8, data: &mut Cursor<'_>, out: &mut String) -> Option<()> {
    const BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
    let (whole, scale) = (usize::from(precision.checked_sub(scale)?), usize::from(scale));
    let is_negative = *data.0.first()? < 0x80;
    let mut is_first = true;
    let mut group = |digits: usize| {
        let bits = 8 * BYTES[digits];
        let sign = if std::mem::take(&mut is_first) { 1 << (bits - 1) } else { 0 };
        Some(data.be(BYTES[digits])? ^ sign ^ if is_negative { (1 << bits) - 1 } else { 0 })
    };
    let push = |out: &mut String, number: u64, digits: usize| {
        let mut buffer = itoa::Buffer::new();
        let text = buffer.format(number);
        out.extend(["000000000".get(..digits.saturating_sub(text.len())).unwrap_or_default(), text]);
    };
    out.push_str(if is_negative { "-" } else { "" });
    let start = out.len();
    for digits in [whole % 9].into_iter().chain(std::iter::repeat_n(9, whole / 9)).filter(|digits| *digits > 0) {
        match group(digits)? {
            number if out.len() > start => push(out, number, digits),
            0 => {}
            number => push(out, number, 0),
        }
    }
    out.push_str(if out.len() == start { "0" } else { "" });
    out.push_str(if scale > 0 { "." } else { "" });
    for digits in std::iter::repeat_n(9, scale / 9).chain([scale % 9]).filter(|digits| *digits > 0) {
        push(out, group(digits)?, digits);
    }
    Some(())
}
