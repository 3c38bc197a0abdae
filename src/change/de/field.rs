//! [`Field`]: how a type says that it can do without a column.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, Visitor};

/// The name by which a `Field` makes itself known. It is answered with a unit for an unchanged column, with none for
/// an absent one, and otherwise as any newtype is, so other formats read a `Field<T>` as a `T`.
pub(super) const NAME: &str = "$tidemill::Field";

/// A column that the source may not have sent. NULL is a value: use `Field<Option<T>>` for a column that allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Field<T> {
    /// The column's value.
    Value(T),
    /// The update left the column as it was: keep the value that you have.
    Unchanged,
    /// This image of the row does not include the column, as with an old row of which only the key is known.
    Absent,
}

impl<T> Field<T> {
    /// The value, if it was sent.
    pub fn into_value(self) -> Option<T> {
        match self {
            Self::Value(value) => Some(value),
            Self::Unchanged | Self::Absent => None,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Field<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(NAME, FieldVisitor(PhantomData))
    }
}

struct FieldVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for FieldVisitor<T> {
    type Value = Field<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a column")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<Field<T>, D::Error> {
        T::deserialize(deserializer).map(Field::Value)
    }

    fn visit_unit<E: Error>(self) -> Result<Field<T>, E> {
        Ok(Field::Unchanged)
    }

    fn visit_none<E: Error>(self) -> Result<Field<T>, E> {
        Ok(Field::Absent)
    }
}
