//! The pieces of JSON that every protocol is written from. Only `make_string` allocates.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use crate::change::{Iso, Shape, Time, Value, non_finite};

/// Appends JSON to a buffer.
pub(super) trait Put {
    fn buffer(&mut self) -> &mut Vec<u8>;

    /// Bytes that are JSON already.
    #[inline]
    fn raw(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.buffer().extend_from_slice(bytes.as_ref());
        self
    }

    #[inline]
    fn int(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    /// The shortest digits that read back as the same float.
    fn float(&mut self, number: impl Into<f64> + Serialize + Copy) -> &mut Self {
        if let Some(name) = non_finite(number.into()) {
            return self.string(name);
        }
        // Neither a float nor a `Vec` can make this fail.
        let _ = serde_json::to_writer(self.buffer(), &number);
        self
    }

    #[inline]
    fn string(&mut self, text: &str) -> &mut Self {
        self.raw("\"").escaped(text.as_bytes()).raw("\"")
    }

    /// The inside of a string.
    #[inline]
    fn escaped(&mut self, mut text: &[u8]) -> &mut Self {
        while let Some((clean, [special, rest @ ..])) = text.split_at_checked(clean_prefix(text)) {
            escape(self.raw(clean).buffer(), *special);
            text = rest;
        }
        self.raw(text)
    }

    /// A UTF-16 code unit, with the capital digits that Java's encoders write.
    fn unicode_escape(&mut self, unit: u16) -> &mut Self {
        self.raw("\\u").raw([12, 8, 4, 0].map(|shift| hex_digit(unit >> shift).to_ascii_uppercase()))
    }

    #[inline]
    fn iso(&mut self, iso: &Iso) -> &mut Self {
        self.raw("\"").raw(iso.as_bytes()).raw("\"")
    }

    /// A date or a time within a longer string.
    #[inline]
    fn bare_iso(&mut self, iso: Option<Iso>) -> &mut Self {
        self.raw(iso.as_ref().map_or(&[][..], Iso::as_bytes))
    }

    /// A time within a longer string, with at least `digits` digits of fraction.
    fn time(&mut self, time: Time, digits: u8) -> &mut Self {
        let iso = Iso::of(Value::Time(time));
        let written = iso.as_ref().and_then(|iso| iso.as_bytes().iter().rev().position(|&byte| byte == b'.'));
        self.bare_iso(iso).raw(if written.is_none() && digits > 0 { "." } else { "" });
        self.buffer().extend(std::iter::repeat_n(b'0', usize::from(digits).saturating_sub(written.unwrap_or(0))));
        self
    }

    /// Turns the JSON from `start` on into a string that holds it, unless it is a string.
    fn make_string(&mut self, start: usize) -> &mut Self {
        let out = self.buffer();
        if out.get(start).is_some_and(|&first| first != b'"') {
            let json = out.split_off(start);
            out.raw("\"").escaped(&json).push(b'"');
        }
        self
    }

    #[inline]
    fn base64(&mut self, bytes: &[u8]) -> &mut Self {
        self.raw("\"").base64_digits(bytes).raw("\"")
    }

    #[inline]
    fn base64_digits(&mut self, bytes: &[u8]) -> &mut Self {
        let out = self.buffer();
        let start = out.len();
        out.resize(start + bytes.len().div_ceil(3) * 4, 0);
        // The room is exactly what it needs.
        let _ = BASE64_STANDARD.encode_slice(bytes, &mut out[start..]);
        self
    }

    /// The fields that mark a message as holding only its row's key, each behind a comma.
    fn stub_marks(&mut self, claim_check_location: Option<&str>) -> &mut Self {
        self.raw(r#","key_only":true,"claim_check_location":"#);
        match claim_check_location {
            Some(location) => self.string(location),
            None => self.raw("null"),
        }
    }

    /// Ends a list or an object, each of whose members was followed by a comma.
    #[inline]
    fn close(&mut self, bracket: u8) -> &mut Self {
        match self.buffer().last_mut() {
            Some(last @ b',') => *last = bracket,
            _ => self.buffer().push(bracket),
        }
        self
    }
}

impl Put for Vec<u8> {
    #[inline]
    fn buffer(&mut self) -> &mut Self {
        self
    }
}

/// A piece of JSON to keep.
pub(super) fn fragment(write: impl FnOnce(&mut Vec<u8>) -> &mut Vec<u8>) -> Box<[u8]> {
    write(&mut Vec::new()).as_slice().into()
}

/// The digit for the lowest four bits.
#[inline]
pub(super) fn hex_digit(number: impl Into<u32>) -> u8 {
    b"0123456789abcdef"[(number.into() & 15) as usize]
}

/// The length of the start of `text` that needs no escape.
#[inline]
fn clean_prefix(text: &[u8]) -> usize {
    let is_special = |byte: &u8| (*byte < 0x20) | (*byte == b'"') | (*byte == b'\\');
    // With no early exit, the compiler tests a whole chunk in a few vector instructions.
    let is_clean = |chunk: &[u8; 16]| chunk.iter().fold(0, |any, byte| any | u8::from(is_special(byte))) == 0;
    let start = 16 * text.as_chunks().0.iter().take_while(|chunk| is_clean(chunk)).count();
    if text.len() - start < 16 && text.last_chunk().is_some_and(is_clean) {
        return text.len();
    }
    start + text[start..].iter().take_while(|byte| !is_special(byte)).count()
}

fn escape(out: &mut Vec<u8>, special: u8) {
    match special {
        b'"' | b'\\' => out.raw([b'\\', special]),
        b'\n' => out.raw("\\n"),
        b'\r' => out.raw("\\r"),
        b'\t' => out.raw("\\t"),
        0x08 => out.raw("\\b"),
        0x0C => out.raw("\\f"),
        _ => out.unicode_escape(special.into()),
    };
}

/// Writes an array as nested lists, with its lower bounds unless they are all 1. `element` writes what is no array.
pub(super) fn nested<'o>(out: &'o mut Vec<u8>, value: Value<'_>, element: &Element<'_>) -> &'o mut Vec<u8> {
    let Value::Array(array) = value else { return element(out, value) };
    let Some(shape) = Shape::of(array) else { return lists(out, value, 1, element) };
    out.raw("{").string(Shape::BOUNDS).raw(":[");
    for bound in shape.lower_bounds() {
        out.int(bound).push(b',');
    }
    out.close(b']').raw(",").string(Shape::ELEMENTS).push(b':');
    lists(out, value, shape.depth, element).raw("}")
}

type Element<'f> = dyn for<'o> Fn(&'o mut Vec<u8>, Value<'_>) -> &'o mut Vec<u8> + 'f;

/// Writes `depth` dimensions without their bounds.
fn lists<'o>(out: &'o mut Vec<u8>, value: Value<'_>, depth: usize, element: &Element<'_>) -> &'o mut Vec<u8> {
    let (Value::Array(array), 1..) = (value, depth) else { return nested(out, value, element) };
    out.push(b'[');
    for value in array.iter() {
        lists(out, value, depth - 1, element).push(b',');
    }
    out.close(b']')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_special_byte_is_escaped_wherever_it_lies() {
        for special in (0..0x20).chain(*b"\"\\\x7f").map(char::from).chain(['é', '😀']) {
            for (before, after) in (0..36).flat_map(|before| [0, 1, 15, 16, 17].map(|after| (before, after))) {
                let text = format!("{}{special}{}", "a".repeat(before), "z".repeat(after));
                assert_eq!(serde_json::from_slice::<String>(Vec::new().string(&text)).unwrap(), text);
            }
        }
    }
}
