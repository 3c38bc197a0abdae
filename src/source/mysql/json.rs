//! MySQL's binary JSON as text: what the server prints, without the spaces. Also the changes of a partial update.

use std::borrow::Cow;
use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::cursor::Cursor;
use super::value::{clock, decimal, moment};

/// Above the server's own limit.
const MAX_DEPTH: usize = 160;
/// No value's text is longer than this many times its bytes. Damaged offsets could make it so.
const MAX_GROWTH: usize = 16;

/// A value, taken apart only as far as has been needed.
enum Node<'a> {
    /// Its type, and its bytes with whatever follows them.
    Stored(u8, &'a [u8]),
    /// Without keys, an array.
    Open { keys: Option<Vec<Cow<'a, [u8]>>>, values: Vec<Node<'a>> },
}

pub fn write(document: &[u8], changes: &[u8], out: &mut String) -> Option<()> {
    let (mut root, mut rest) = (Node::of(document), Cursor(changes));
    while let Some(operation) = rest.byte() {
        const REMOVE: u8 = 2;
        let path = str::from_utf8(rest.packed_bytes()?).ok()?.strip_prefix('$')?;
        let value = if operation == REMOVE { None } else { Some(Node::of(rest.packed_bytes()?)) };
        root.change(path, operation == 1, value, 0)?;
    }
    let limit = out.len() + (document.len() + changes.len() + 4) * MAX_GROWTH;
    root.write(out, limit, 0)
}

impl<'a> Node<'a> {
    /// No bytes at all stand for null.
    fn of(document: &'a [u8]) -> Self {
        document.split_first().map_or(Self::Stored(4, &[0]), |(kind, bytes)| Self::Stored(*kind, bytes))
    }

    /// Takes an object or an array apart.
    fn open(&mut self) -> Option<()> {
        let &mut Self::Stored(kind @ 0..=3, bytes) = self else { return Some(()) };
        let (width, mut entries) = (if kind & 1 == 1 { 4 } else { 2 }, Cursor(bytes));
        let (count, _size) = (entries.le(width)?, entries.le(width)?);
        let mut key = |_| {
            let (offset, length) = (entries.le(width)? as usize, entries.le(2)? as usize);
            bytes.get(offset..offset + length).map(Cow::Borrowed)
        };
        let keys = if kind < 2 { Some((0..count).map(&mut key).collect::<Option<_>>()?) } else { None };
        let value = |_| match (entries.byte()?, entries.take(width)?) {
            (kind @ 4..=6, inline) => Some(Self::Stored(kind, inline)),
            (kind @ (7 | 8), inline) if width == 4 => Some(Self::Stored(kind, inline)),
            (kind, offset) => Some(Self::Stored(kind, bytes.get(Cursor(offset).le(width)? as usize..)?)),
        };
        *self = Self::Open { keys, values: (0..count).map(value).collect::<Option<_>>()? };
        Some(())
    }

    /// Replaces, inserts or, without a value, removes what lies at the path.
    fn change(&mut self, path: &str, inserts: bool, value: Option<Self>, depth: usize) -> Option<()> {
        if path.is_empty() {
            *self = value?;
            return Some(());
        }
        self.open().filter(|()| depth < MAX_DEPTH)?;
        let Self::Open { keys, values } = self else { return None };
        let (key, index, rest) = match (keys.as_ref(), path.strip_prefix('[')) {
            (None, Some(leg)) => {
                let (index, rest) = leg.split_once(']')?;
                let index = match index.strip_prefix("last") {
                    Some(back) => values
                        .len()
                        .checked_sub(1 + back.strip_prefix('-').map_or(Some(0), |it| it.trim().parse().ok())?)?,
                    None => index.parse().ok()?,
                };
                (None, if inserts && rest.is_empty() { Err(index.min(values.len())) } else { Ok(index) }, rest)
            }
            (Some(keys), None) => {
                let (key, rest) = member(path.strip_prefix('.')?)?;
                // The server keeps keys in order of their lengths, and then of their bytes.
                let index = keys.binary_search_by(|known| (known.len(), &**known).cmp(&(key.len(), key.as_bytes())));
                (Some(key), index, rest)
            }
            _ => return None,
        };
        match (index, value) {
            (Ok(index), None) if rest.is_empty() && index < values.len() => {
                keys.iter_mut().for_each(|keys| drop(keys.remove(index)));
                values.remove(index);
            }
            (Ok(index), value) => values.get_mut(index)?.change(rest, inserts, value, depth + 1)?,
            (Err(index), Some(value)) if rest.is_empty() => {
                keys.iter_mut().zip(key).for_each(|(keys, key)| keys.insert(index, key.into_bytes().into()));
                values.insert(index, value);
            }
            _ => return None,
        }
        Some(())
    }

    fn write(mut self, out: &mut String, limit: usize, depth: usize) -> Option<()> {
        self.open().filter(|()| depth < MAX_DEPTH && out.len() <= limit)?;
        let (keys, values) = match self {
            Self::Stored(kind, bytes) => return scalar(kind, Cursor(bytes), out),
            Self::Open { keys, values } => (keys, values),
        };
        out.push(if keys.is_some() { '{' } else { '[' });
        for (index, value) in values.into_iter().enumerate() {
            out.push_str(if index > 0 { "," } else { "" });
            if let Some(keys) = &keys {
                string(keys.get(index)?, out)?;
                out.push(':');
            }
            value.write(out, limit, depth + 1)?;
        }
        out.push(if keys.is_some() { '}' } else { ']' });
        Some(())
    }
}

/// A key in a path, which may be in quotes, and what follows it.
fn member(path: &str) -> Option<(String, &str)> {
    if !path.starts_with('"') {
        let (key, rest) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
        return Some((key.to_owned(), rest));
    }
    let mut strings = serde_json::Deserializer::from_str(path).into_iter();
    Some((strings.next()?.ok()?, path.get(strings.byte_offset()..)?))
}

fn string(bytes: &[u8], out: &mut String) -> Option<()> {
    let text = str::from_utf8(bytes).ok()?;
    match text.bytes().any(|byte| byte < 0x20 || byte == b'"' || byte == b'\\') {
        true => out.push_str(&serde_json::to_string(text).ok()?),
        false => out.extend(["\"", text, "\""]),
    }
    Some(())
}

/// Bytes behind a length that has seven bits to a byte.
fn counted<'a>(data: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = data.byte()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return data.take(length);
        }
    }
    None
}

fn scalar(kind: u8, mut data: Cursor<'_>, out: &mut String) -> Option<()> {
    match kind {
        4 => out.write_str(["null", "true", "false"].get(usize::from(data.byte()?))?),
        5 => write!(out, "{}", data.le(2)? as i16),
        6 => write!(out, "{}", data.le(2)?),
        7 => write!(out, "{}", data.le(4)? as i32),
        8 => write!(out, "{}", data.le(4)?),
        9 => write!(out, "{}", data.le(8)?.cast_signed()),
        10 => write!(out, "{}", data.le(8)?),
        11 => return double(Some(f64::from_bits(data.le(8)?)).filter(|it| it.is_finite())?, out),
        12 => return string(counted(&mut data)?, out),
        15 => return opaque(data.byte()?, Cursor(counted(&mut data)?), out),
        _ => return None,
    }
    .ok()
}

fn double(number: f64, out: &mut String) -> Option<()> {
    let (size, has_fraction) = (number.abs(), number.fract() != 0.0);
    match size == 0.0 || (1e-15..1e15).contains(&size) || size >= 1.0 && has_fraction {
        true => write!(out, "{number}{}", if has_fraction { "" } else { ".0" }),
        false => write!(out, "{number:e}"),
    }
    .ok()
}

/// A value of an SQL type, by that type's number.
fn opaque(ty: u8, mut data: Cursor<'_>, out: &mut String) -> Option<()> {
    if ty == 246 {
        return decimal(data.byte()?, data.byte()?, &mut data, out);
    } else if !matches!(ty, 7 | 10..=12) {
        let lines: Vec<_> = data.0.chunks(57).map(|line| BASE64_STANDARD.encode(line)).collect();
        return write!(out, "\"base64:type{ty}:{}\"", lines.join("\\n")).ok();
    }
    let packed = data.le(8)?.cast_signed();
    let (whole, micros) = (packed.unsigned_abs() >> 24, packed.unsigned_abs() & 0xff_ffff);
    let time = |micros_of_day: i64| {
        let seconds = micros_of_day / 1_000_000;
        format!("{:02}:{:02}:{:02}.{micros:06}", seconds / 3600, seconds / 60 % 60, seconds % 60)
    };
    let at = moment(whole, 0);
    match ty {
        10 => write!(out, "\"{}\"", at.date),
        11 => write!(out, "\"{}{}\"", if packed < 0 { "-" } else { "" }, time(clock(whole))),
        _ => write!(out, "\"{} {}\"", at.date, time(at.time.micros)),
    }
    .ok()
}

/// The server's own text of a document, without its spaces.
pub fn compact(text: &str) -> String {
    let (mut in_string, mut is_escaped) = (false, false);
    let is_kept = |c: &char| {
        (in_string, is_escaped) = (in_string != (*c == '"' && !is_escaped), in_string && !is_escaped && *c == '\\');
        in_string || *c != ' '
    };
    text.chars().filter(is_kept).collect()
}
