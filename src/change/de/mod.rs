//! Rows as serde types. A value arrives exactly or not at all: what does not fit, and what the source did not send,
//! is an error that names the table and the column.

mod failure;
mod field;
mod row;
mod shape;
#[cfg(test)]
mod tests;
mod value;

use failure::Failure;
pub use field::Field;
use row::{NoRow, RowDeserializer};
use serde::Deserialize;
pub(crate) use shape::{Shape, non_finite};

use super::record::Change;
use super::row::Row;
use crate::error::{Error, Result};

impl<'a> Row<'a> {
    /// The row as a `T`: a struct or map by column name, a tuple in column order, or a lone value if the row has
    /// one column. Text and bytes may be borrowed.
    ///
    /// A column that `T` asks for and the source did not send is an error, unless its field is a [`Field`].
    /// A map asks for every column, and so does a type with `#[serde(flatten)]` or `#[serde(untagged)]`.
    pub fn deserialize<T: Deserialize<'a>>(&self) -> Result<T> {
        T::deserialize(RowDeserializer(*self)).map_err(|failure| failure.into_error(self.table()))
    }
}

impl<'a> Change<'a> {
    /// The row's key as a `T`; see [`Row::deserialize`]. Where there may be none, ask for an `Option`.
    pub fn key_as<T: Deserialize<'a>>(&self) -> Result<T> {
        self.image_as(self.key(), "key")
    }

    /// The old row as a `T`; see [`Row::deserialize`]. Where there may be none, ask for an `Option`.
    pub fn before_as<T: Deserialize<'a>>(&self) -> Result<T> {
        self.image_as(self.before(), "old row")
    }

    /// The new row as a `T`; see [`Row::deserialize`]. Where there may be none, ask for an `Option`.
    pub fn after_as<T: Deserialize<'a>>(&self) -> Result<T> {
        self.image_as(self.after(), "new row")
    }

    fn image_as<T: Deserialize<'a>>(&self, image: Option<Row<'a>>, what: &str) -> Result<T> {
        match image {
            Some(row) => row.deserialize(),
            None => T::deserialize(NoRow).map_err(|_: Failure| {
                let cause = format!("this {} of {} has no {what}", self.op().as_str(), self.table());
                Error::data(cause, "ask for an Option, or look at the change's op() first")
            }),
        }
    }
}
