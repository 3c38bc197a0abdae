//! A whole row as a map, a sequence or a lone value. Failures learn their column here.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::forward_to_deserialize_any;

use super::Failure;
use super::value::ValueDeserializer;
use crate::change::{Column, Row, Value};

type Result<T> = std::result::Result<T, Failure>;

pub(super) struct RowDeserializer<'a>(pub Row<'a>);

impl<'a> RowDeserializer<'a> {
    fn only_column(&self) -> Option<(&'a Column, Value<'a>)> {
        let mut columns = self.0.iter();
        columns.next().filter(|_| columns.next().is_none())
    }

    fn lone<T>(self, read: impl FnOnce(ValueDeserializer<'a>) -> Result<T>) -> Result<T> {
        read_column(self.only_column().ok_or_else(|| self.wrong_width(1))?, read)
    }

    fn wrong_width(&self, wanted: usize) -> Failure {
        let names: Vec<_> = self.0.iter().map(|(column, _)| column.name.as_str()).collect();
        Failure::custom(format_args!("the type takes {wanted} of the columns, which are {}", names.join(", ")))
    }

    fn columns(&self) -> Columns<'a, impl Iterator<Item = (&'a Column, Value<'a>)> + use<'a>> {
        Columns { rest: self.0.iter(), named: None }
    }

    /// Whether a sequence is meant to be the row's one value, as with a binary key, and not the list of its values.
    fn is_lone_sequence(&self) -> bool {
        matches!(self.only_column(), Some((_, Value::Bytes(_) | Value::Array(_))))
    }
}

fn read_column<'a, T>(
    (column, value): (&Column, Value<'a>),
    read: impl FnOnce(ValueDeserializer<'a>) -> Result<T>,
) -> Result<T> {
    read(ValueDeserializer::new(value)).map_err(|failure| failure.in_column(&column.name))
}

macro_rules! forward_to_lone_column {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
            self.lone(|value| value.$method(visitor))
        }
    )*};
}

impl<'a> Deserializer<'a> for RowDeserializer<'a> {
    type Error = Failure;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(self.columns())
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &'static str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if self.is_lone_sequence() {
            return self.lone(|value| value.deserialize_seq(visitor));
        }
        visitor.visit_seq(self.columns())
    }

    fn deserialize_tuple<V: Visitor<'a>>(self, len: usize, visitor: V) -> Result<V::Value> {
        if self.0.iter().count() == len {
            visitor.visit_seq(self.columns())
        } else if self.is_lone_sequence() {
            self.lone(|value| value.deserialize_tuple(len, visitor))
        } else {
            Err(self.wrong_width(len))
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'a>>(self, _: &'static str, len: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.lone(|value| value.deserialize_enum(name, variants, visitor))
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    forward_to_lone_column! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128 deserialize_f32 deserialize_f64
        deserialize_char deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
        deserialize_identifier
    }

    forward_to_deserialize_any! { <V: Visitor<'a>> unit unit_struct map struct }
}

struct Columns<'a, I> {
    rest: I,
    /// The column whose name was just given.
    named: Option<(&'a Column, Value<'a>)>,
}

impl<'a, I: Iterator<Item = (&'a Column, Value<'a>)>> MapAccess<'a> for Columns<'a, I> {
    type Error = Failure;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.named = self.rest.next();
        self.named.map(|(column, _)| seed.deserialize(BorrowedStrDeserializer::new(&column.name))).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, seed: V) -> Result<V::Value> {
        let column = self.named.take().ok_or_else(|| Failure::custom("a value was asked for before its name"))?;
        read_column(column, |value| seed.deserialize(value))
    }
}

impl<'a, I: Iterator<Item = (&'a Column, Value<'a>)>> SeqAccess<'a> for Columns<'a, I> {
    type Error = Failure;

    fn next_element_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        self.rest.next().map(|column| read_column(column, |value| seed.deserialize(value))).transpose()
    }
}

/// An image that the change does not have. Only an `Option` accepts it.
pub(super) struct NoRow;

impl<'a> Deserializer<'a> for NoRow {
    type Error = Failure;

    fn deserialize_any<V: Visitor<'a>>(self, _: V) -> Result<V::Value> {
        Err(Failure::ABSENT)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_none()
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}
