//! Turns a type's text output into a [`Value`], without loss and without allocating once warm.
//!
//! Nothing fails here: what does not parse as its type stays text, and what is not UTF-8 stays bytes.

use super::calendar::{self, skip};
use crate::change::{RowBuf, Value};

/// PostgreSQL's own limit.
const MAX_DIMENSIONS: usize = 6;
/// A scratch buffer that one large value grew beyond this is not kept.
const SPARE_BYTES: usize = 256 << 10;

/// How a type's text is read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    Text,
    /// An enum, with its labels in sorted order.
    Label(Vec<String>),
    Bool,
    Int,
    UInt,
    Float32,
    Float64,
    Decimal,
    Money {
        scale: u8,
    },
    Bytes,
    Json,
    Date,
    Time,
    TimeTz,
    Timestamp,
    TimestampTz,
    Interval,
    Array {
        element: Box<Shape>,
        delimiter: u8,
    },
    Record(Vec<(String, Shape)>),
}

#[derive(Default)]
pub struct Parser {
    /// Scratch buffers, one for each level of quoting that has been met.
    spare: Vec<Vec<u8>>,
    /// A record did not have the fields of its type, which may have been altered.
    pub misfit: bool,
    /// The labels that were not among their enums'.
    pub strays: Vec<String>,
}

impl Parser {
    /// Appends exactly one value.
    #[inline]
    pub fn push(&mut self, shape: &Shape, text: &[u8], row: &mut RowBuf) {
        if self.typed(shape, text, row).is_none() {
            row.push(str::from_utf8(text).map_or(Value::Bytes(text), Value::Text));
        }
    }

    #[inline]
    fn typed(&mut self, shape: &Shape, text: &[u8], row: &mut RowBuf) -> Option<()> {
        let string = || str::from_utf8(text).ok();
        let infinity = || match text {
            b"infinity" => Some(Value::Infinity),
            b"-infinity" => Some(Value::NegInfinity),
            _ => None,
        };
        row.push(match shape {
            Shape::Text => Value::Text(string()?),
            Shape::Label(labels) => {
                let label = string()?;
                self.strays
                    .extend(labels.binary_search_by(|it| it.as_str().cmp(label)).err().map(|_| label.to_owned()));
                Value::Text(label)
            }
            Shape::Bool => Value::Bool(text == b"t" || (text == b"f").then_some(false)?),
            Shape::Int => Value::Int(string()?.parse().ok()?),
            Shape::UInt => Value::UInt(string()?.parse().ok()?),
            Shape::Float32 => Value::Float32(string()?.parse().ok()?),
            Shape::Float64 => Value::Float64(string()?.parse().ok()?),
            Shape::Decimal => Value::Decimal(string().filter(|text| is_decimal(text))?),
            Shape::Json => Value::Json(string()?),
            Shape::Date => calendar::date(text).map(Value::Date).or_else(infinity)?,
            Shape::Time => Value::Time(calendar::time(text)?),
            Shape::TimeTz => calendar::time_with_zone(text).map(|(time, offset)| Value::TimeTz(time, offset))?,
            Shape::Timestamp => calendar::timestamp(text, b"").map(Value::Timestamp).or_else(infinity)?,
            Shape::TimestampTz => calendar::timestamp(text, b"+00").map(Value::TimestampTz).or_else(infinity)?,
            Shape::Interval => calendar::interval(text).map(Value::Interval).or_else(infinity)?,
            Shape::Money { scale } => return self.with_scratch(|_, scratch| money(text, *scale, scratch, row)),
            Shape::Bytes => return self.with_scratch(|_, scratch| bytea(text, scratch, row)),
            Shape::Array { element, delimiter } => return self.array(element, *delimiter, text, row),
            Shape::Record(fields) => {
                let parsed = row.push_record(|row| self.fields(fields, text, row).ok_or(())).ok();
                self.misfit |= parsed.is_none();
                return parsed;
            }
        });
        Some(())
    }

    fn with_scratch(&mut self, work: impl FnOnce(&mut Self, &mut Vec<u8>) -> Option<()>) -> Option<()> {
        let mut scratch = self.spare.pop().unwrap_or_default();
        let outcome = work(self, &mut scratch);
        scratch.clear();
        scratch.shrink_to(SPARE_BYTES);
        self.spare.push(scratch);
        outcome
    }

    /// `{{1,2},{3,NULL}}`, after `[0:1][1:2]=` if any lower bound is not 1.
    fn array(&mut self, element: &Shape, delimiter: u8, mut text: &[u8], row: &mut RowBuf) -> Option<()> {
        let mut bounds = [1; MAX_DIMENSIONS];
        if text.starts_with(b"[") {
            let ranges = str::from_utf8(text.split_off(..=memchr::memchr(b'=', text)?)?).ok()?;
            for (bound, range) in bounds.iter_mut().zip(ranges.split('[').skip(1)) {
                *bound = range.split_once(':')?.0.parse().ok()?;
            }
        }
        self.dimension(element, delimiter, &bounds, &mut text, row)
    }

    fn dimension(
        &mut self,
        element: &Shape,
        delimiter: u8,
        bounds: &[i32],
        text: &mut &[u8],
        row: &mut RowBuf,
    ) -> Option<()> {
        let (&bound, inner) = bounds.split_first()?;
        let mut elements = |row: &mut RowBuf| {
            skip(text, b'{').then_some(())?;
            let mut more = !text.starts_with(b"}");
            while more {
                match text.first()? {
                    b'{' => self.dimension(element, delimiter, inner, text, row)?,
                    b'"' => self.quoted(element, text, row)?,
                    _ => match text.split_off(..memchr::memchr2(delimiter, b'}', text)?)? {
                        b"NULL" => row.push(Value::Null),
                        bare => self.push(element, bare, row),
                    },
                }
                more = skip(text, delimiter);
            }
            (skip(text, b'}') && (bounds.len() < MAX_DIMENSIONS || text.is_empty())).then_some(())
        };
        row.push_array(bound, |row| elements(row).ok_or(())).ok()
    }

    /// `(1,"a ""b""",)`, where nothing at all is NULL.
    fn fields(&mut self, fields: &[(String, Shape)], text: &[u8], row: &mut RowBuf) -> Option<()> {
        let text = &mut text.strip_prefix(b"(")?;
        for (index, (name, shape)) in fields.iter().enumerate() {
            (index == 0 || skip(text, b',')).then_some(())?;
            row.push(Value::Text(name));
            match text.first()? {
                b'"' => self.quoted(shape, text, row)?,
                _ => match text.split_off(..memchr::memchr2(b',', b')', text)?)? {
                    b"" => row.push(Value::Null),
                    bare => self.push(shape, bare, row),
                },
            }
        }
        (*text == b")").then_some(())
    }

    /// Takes a value in double quotes off the front. Arrays escape with a backslash, and records by doubling.
    fn quoted(&mut self, shape: &Shape, text: &mut &[u8], row: &mut RowBuf) -> Option<()> {
        text.split_off_first();
        self.with_scratch(|parser, scratch| {
            loop {
                scratch.extend_from_slice(text.split_off(..memchr::memchr2(b'"', b'\\', text)?)?);
                if text.split_off_first() == Some(&b'"') && !text.starts_with(b"\"") {
                    parser.push(shape, scratch, row);
                    return Some(());
                }
                scratch.push(*text.split_off_first()?);
            }
        })
    }
}

#[inline]
fn is_decimal(text: &str) -> bool {
    let digits = |part: &[u8]| !part.is_empty() && part.iter().all(u8::is_ascii_digit);
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    unsigned.splitn(2, |&byte| byte == b'.').all(digits) || matches!(text, "NaN" | "Infinity" | "-Infinity")
}

/// The C locale prints the stored integer as `-$1,234.56`, whatever its true scale.
fn money(text: &[u8], scale: u8, scratch: &mut Vec<u8>, row: &mut RowBuf) -> Option<()> {
    let mut text = text;
    let negative = skip(&mut text, b'-');
    (skip(&mut text, b'$') && text.iter().all(|byte| byte.is_ascii_digit() || b",.".contains(byte))).then_some(())?;
    let digits = text.iter().filter(|byte| byte.is_ascii_digit()).skip_while(|&&digit| digit == b'0');
    let scale = usize::from(scale);
    scratch.extend(negative.then_some(b'-'));
    scratch.extend(std::iter::repeat_n(b'0', (scale + 1).saturating_sub(digits.clone().count())));
    scratch.extend(digits);
    if scale > 0 {
        scratch.insert(scratch.len() - scale, b'.');
    }
    row.push(Value::Decimal(str::from_utf8(scratch).ok()?));
    Some(())
}

/// `\x00ff`.
fn bytea(text: &[u8], scratch: &mut Vec<u8>, row: &mut RowBuf) -> Option<()> {
    let (pairs, []) = text.strip_prefix(b"\\x")?.as_chunks::<2>() else { return None };
    // Checked apart from the conversion, so that both loops are free of branches.
    pairs.as_flattened().iter().fold(true, |valid, digit| valid & digit.is_ascii_hexdigit()).then_some(())?;
    let nibble = |digit: u8| (digit & 0xf) + (digit >> 6) * 9;
    scratch.extend(pairs.iter().map(|&[high, low]| nibble(high) << 4 | nibble(low)));
    row.push(Value::Bytes(scratch));
    Some(())
}
