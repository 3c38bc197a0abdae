//! One value as a serde type. A type that takes anything, such as `serde_json::Value`, gets what the `json` protocol
//! would write.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::value::{BorrowedStrDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, Visitor};
use serde::forward_to_deserialize_any;

use super::{Failure, Shape, field, non_finite};
use crate::change::{Array, Iso, Value};

type Result<T> = std::result::Result<T, Failure>;
type JsonDeserializer<'a> = serde_json::Deserializer<serde_json::de::StrRead<'a>>;

pub(super) struct ValueDeserializer<'a> {
    value: Value<'a>,
    /// How many dimensions of an array have had their lower bounds told already.
    told: usize,
}

impl<'a> ValueDeserializer<'a> {
    pub fn new(value: Value<'a>) -> Self {
        Self { value, told: 0 }
    }

    fn integer<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let Value::Decimal(text) = self.value else { return self.deserialize_any(visitor) };
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        if fraction.bytes().any(|digit| digit != b'0') {
            Err(Failure::custom(format_args!("{text} is not a whole number")))
        } else if let Ok(number) = whole.parse() {
            visitor.visit_i64(number)
        } else if let Ok(number) = whole.parse() {
            visitor.visit_u64(number)
        } else if let Ok(number) = whole.parse() {
            visitor.visit_i128(number)
        } else {
            visitor.visit_u128(whole.parse().map_err(|_| Failure::custom("the number fits no integer type"))?)
        }
    }

    /// `round` gives the nearest value of the float type that is asked for.
    fn float<V: Visitor<'a>>(self, visitor: V, round: fn(f64) -> f64) -> Result<V::Value> {
        let exact = |number: i128| match round(number as f64) {
            float if float as i128 == number => Ok(float),
            _ => Err(Failure::custom(format_args!("this float type would round {number}"))),
        };
        let in_range = |number: f64, is_finite: bool| match round(number) {
            float if float.is_finite() == is_finite => Ok(float),
            _ => Err(Failure::custom("the number is too large for this float type")),
        };
        let number = match self.value {
            Value::Int(number) => exact(number.into()),
            Value::UInt(number) => exact(number.into()),
            Value::Float32(number) => Ok(number.into()),
            Value::Float64(number) => in_range(number, number.is_finite()),
            Value::Decimal(text) => {
                in_range(text.parse().map_err(Failure::custom)?, text.ends_with(|last: char| last.is_ascii_digit()))
            }
            _ => return self.deserialize_any(visitor),
        };
        visitor.visit_f64(number?)
    }
}

fn json<'a, T>(text: &'a str, read: impl FnOnce(&mut JsonDeserializer<'a>) -> serde_json::Result<T>) -> Result<T> {
    read(&mut JsonDeserializer::from_str(text)).map_err(Failure::custom)
}

/// Whether a JSON document holds an integer that serde_json, with no type to go by, would round to a float.
fn has_wide_integer(document: &str) -> bool {
    let (mut in_string, mut escaped) = (false, false);
    let ends_number = |byte: &u8| {
        in_string ^= *byte == b'"' && !escaped;
        escaped = *byte == b'\\' && !escaped;
        in_string || !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E')
    };
    let long = document.as_bytes().split(ends_number).filter(|number| number.len() >= 20);
    long.filter_map(|number| str::from_utf8(number).ok()).any(|number| {
        !number.contains(['.', 'e', 'E'])
            && number.parse::<i64>().is_err()
            && number.parse::<u64>().is_err()
            && number.parse::<f64>().is_ok_and(|float| float.to_string() != number)
    })
}

/// The double that prints as `number` does. A plain cast would turn 0.1 into 0.10000000149011612.
fn widen(number: f32) -> f64 {
    let mut text = [b' '; 32];
    let printed = serde_json::to_writer(&mut text[..], &number);
    printed.and_then(|()| serde_json::from_slice(&text)).unwrap_or(number.into())
}

fn elements(array: Array<'_>, told: usize) -> SeqDeserializer<impl Iterator<Item = ValueDeserializer<'_>>, Failure> {
    SeqDeserializer::new(array.iter().map(move |value| ValueDeserializer { value, told: told.saturating_sub(1) }))
}

macro_rules! integers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
            match self.value {
                Value::Json(text) => json(text, |json| json.$method(visitor)),
                _ => self.integer(visitor),
            }
        }
    )*};
}

impl<'a> Deserializer<'a> for ValueDeserializer<'a> {
    type Error = Failure;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.value {
            Value::Null => visitor.visit_unit(),
            Value::Unchanged => Err(Failure::UNCHANGED),
            Value::Absent => Err(Failure::ABSENT),
            Value::Bool(value) => visitor.visit_bool(value),
            Value::Int(number) => visitor.visit_i64(number),
            Value::UInt(number) => visitor.visit_u64(number),
            Value::Float32(number) => Self::new(Value::Float64(widen(number))).deserialize_any(visitor),
            Value::Float64(number) => match non_finite(number) {
                Some(name) => visitor.visit_borrowed_str(name),
                None => visitor.visit_f64(number),
            },
            Value::Decimal(text) | Value::Text(text) => visitor.visit_borrowed_str(text),
            Value::Bytes(bytes) => visitor.visit_string(BASE64_STANDARD.encode(bytes)),
            Value::Json(text) if has_wide_integer(text) => Err(Failure::custom(
                "its JSON holds an integer of more than 64 bits, which a String or a serde_json RawValue would keep",
            )),
            Value::Json(text) => json(text, |json| json.deserialize_any(visitor)),
            Value::Array(array) => match if self.told == 0 { Shape::of(array) } else { None } {
                Some(shape) => visitor.visit_map(Bounded { array, shape, fields_read: 0 }),
                None => elements(array, self.told).deserialize_any(visitor),
            },
            Value::Record(record) => {
                let fields = record.iter().map(|(name, value)| (Self::new(Value::Text(name)), Self::new(value)));
                MapDeserializer::new(fields).deserialize_any(visitor)
            }
            Value::Date(_)
            | Value::Time(_)
            | Value::TimeTz(..)
            | Value::Timestamp(_)
            | Value::TimestampTz(_)
            | Value::Interval(_)
            | Value::Infinity
            | Value::NegInfinity => visitor.visit_str(Iso::of(self.value).as_ref().map_or("", Iso::as_str)),
        }
    }

    integers! {
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
    }

    fn deserialize_f32<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.float(visitor, |number| (number as f32).into())
    }

    fn deserialize_f64<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.float(visitor, |number| number)
    }

    fn deserialize_str<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.value {
            Value::Json(text) => visitor.visit_borrowed_str(text),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.value {
            Value::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            _ => self.deserialize_str(visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if matches!(self.value, Value::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        match self.value {
            Value::Unchanged if name == field::NAME => visitor.visit_unit(),
            Value::Absent if name == field::NAME => visitor.visit_none(),
            // This is how a `RawValue` makes itself known.
            Value::Json(text) if name.starts_with("$serde_json") => {
                json(text, |json| json.deserialize_newtype_struct(name, visitor))
            }
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.value {
            Value::Bytes(bytes) => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
            Value::Json(text) => json(text, |json| json.deserialize_seq(visitor)),
            Value::Array(array) => elements(array, self.told).deserialize_any(visitor),
            Value::Record(record) => {
                SeqDeserializer::new(record.iter().map(|(_, value)| Self::new(value))).deserialize_any(visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'a>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'a>>(self, _: &'static str, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.value {
            Value::Json(text) => json(text, |json| json.deserialize_struct(name, fields, visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.value {
            Value::Text(label) => visitor.visit_enum(BorrowedStrDeserializer::new(label)),
            Value::Json(text) => json(text, |json| json.deserialize_enum(name, variants, visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! { <V: Visitor<'a>> bool char unit unit_struct map identifier }
}

impl<'a> IntoDeserializer<'a, Failure> for ValueDeserializer<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// An array with its lower bounds, as a map.
struct Bounded<'a> {
    array: Array<'a>,
    shape: Shape<'a>,
    fields_read: usize,
}

impl<'a> MapAccess<'a> for Bounded<'a> {
    type Error = Failure;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        let name = [Shape::BOUNDS, Shape::ELEMENTS].get(self.fields_read);
        name.map(|name| seed.deserialize(BorrowedStrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, seed: V) -> Result<V::Value> {
        self.fields_read += 1;
        match self.fields_read {
            1 => seed.deserialize(SeqDeserializer::new(self.shape.lower_bounds())),
            _ => seed.deserialize(elements(self.array, self.shape.depth)),
        }
    }
}
