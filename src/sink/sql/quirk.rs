//! The types in which a server stores another value than it was given, and says nothing, even in strict mode.

use super::text::Misfit;
use crate::change::Value;

/// What such a type keeps as it is.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(not(all(feature = "postgres", feature = "mysql")), allow(dead_code))]
pub(super) enum Quirk {
    /// A float with so many digits after the point.
    Places(usize),
    /// 0, and 1901 to 2155. It reads 5 as 2005.
    Year,
    /// The labels of an `enum`, or of a `set` in their order. It reads a number as a place among them.
    Labels { is_set: bool },
    /// Just so many bytes. It fills fewer up.
    Width(usize),
    /// Text without a space at its end.
    Trimmed,
    /// Text of at most so many bytes.
    Bytes(usize),
    /// Intervals in whole multiples of these months, days and microseconds, where 0 stands for none at all.
    Steps([i64; 3]),
}

impl Quirk {
    /// `declared` is the column's type, and `text` the value as it would be sent.
    pub fn check(&self, declared: &str, value: Value<'_>, text: &str) -> Result<(), Misfit> {
        let (is_kept, why) = match (self, value) {
            (&Self::Places(places), _) => {
                let rounded = text.parse::<f64>().map(|number| format!("{number:.places$}")).unwrap_or_default();
                let is_kept = match value {
                    Value::Float32(number) => rounded.parse() == Ok(number),
                    _ => rounded.parse::<f64>() == text.parse(),
                };
                (is_kept, "more digits than the column")
            }
            (Self::Year, _) => (matches!(text.parse(), Ok(0 | 1901..=2155)), "no year from 1901 to 2155"),
            (&Self::Labels { is_set }, _) => {
                let (labels, mut rest) = (text.split(|c| is_set && c == ','), declared);
                let follows = |label| rest.split_once(&as_declared(label)).map(|(_, after)| rest = after).is_some();
                (text.is_empty() || { labels }.all(follows), "other labels, or another order")
            }
            (&Self::Width(width), Value::Bytes(bytes)) => (bytes.len() == width, "another number of bytes"),
            (Self::Trimmed, _) => (!text.ends_with(' '), "a space at its end, which the column would drop"),
            // As `"char"` spells a byte above 127.
            (Self::Bytes(1), _) if text.len() == 4 && text.starts_with('\\') => return Ok(()),
            (&Self::Bytes(most), _) => (text.len() <= most, "too many bytes"),
            (Self::Steps(steps), Value::Interval(it)) => {
                let mut parts = [it.months.into(), it.days.into(), it.micros].into_iter().zip(steps);
                (
                    parts.all(|(part, step)| part.checked_rem(*step).unwrap_or(part) == 0),
                    "smaller units than the column",
                )
            }
            _ => return Ok(()),
        };
        if is_kept { Ok(()) } else { Err(why) }
    }
}

/// As MySQL's catalog spells a label, which has no room for characters of four bytes.
fn as_declared(label: &str) -> String {
    let escapes = [("\\", r"\\"), ("'", "''"), ("\n", r"\n"), ("\r", r"\r"), ("\0", r"\0")];
    let label = escapes.iter().fold(label.to_owned(), |label, (from, to)| label.replace(from, to));
    format!("'{}'", label.replace(|c: char| c.len_utf8() == 4, "?"))
}
