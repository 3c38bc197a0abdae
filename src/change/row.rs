//! A row: [`RowBuf`] for the source that writes one, [`Row`] for the sink that reads it.

use super::table::{Column, Table};
use super::value::{COUNTED_HEADER, Cell, Cells, Value, tag};

/// One image of a row, or only its key, borrowed from a block.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    table: &'a Table,
    cells: Cells<'a>,
    key_only: bool,
}

impl<'a> Row<'a> {
    pub(super) fn new(table: &'a Table, bytes: &'a [u8]) -> Self {
        Self { table, cells: Cells(bytes), key_only: false }
    }

    /// The table that it belongs to.
    pub fn table(&self) -> &'a Table {
        self.table
    }

    /// Only the key's columns, if the table has a key.
    pub fn key(&self) -> Option<Self> {
        self.table.has_key().then_some(self.key_columns())
    }

    /// Only the key's columns, which may be none.
    pub(crate) fn key_columns(self) -> Self {
        Self { key_only: true, ..self }
    }

    /// The index of each of its columns that has another value in `other`.
    pub(crate) fn differences(self, other: Self) -> impl Iterator<Item = usize> + use<'a> {
        let other = Self { key_only: self.key_only, ..other };
        let pairs = self.cells().zip(other.cells());
        pairs.filter(|((.., ours), (.., theirs))| ours != theirs).map(|((index, ..), _)| index)
    }

    /// Each column with its value, in the table's order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&'a Column, Value<'a>)> + Clone + use<'a> {
        self.indexed().map(|(_, column, value)| (column, value))
    }

    /// As [`iter`](Self::iter), with each column's index in the table.
    #[inline]
    pub(crate) fn indexed(&self) -> impl Iterator<Item = (usize, &'a Column, Value<'a>)> + Clone + use<'a> {
        self.cells().map_while(|(index, column, cell)| Some((index, column, cell.value()?)))
    }

    /// The value of the column called `name`.
    pub fn get(&self, name: &str) -> Option<Value<'a>> {
        self.cells().find(|(_, column, _)| column.name == name)?.2.value()
    }

    /// The value of the column at `index` in the table.
    #[inline]
    pub(crate) fn at(&self, index: usize) -> Option<Value<'a>> {
        self.cells().find(|(found, ..)| *found == index)?.2.value()
    }

    /// The bytes that the whole row takes in its block.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn encoded_len(&self) -> usize {
        self.cells.0.len()
    }

    /// Bytes that are equal exactly when the values are.
    pub(crate) fn fingerprint(&self) -> Vec<u8> {
        self.cells().flat_map(|(_, _, cell)| cell.0).copied().collect()
    }

    #[inline]
    pub(super) fn cells(&self) -> impl Iterator<Item = (usize, &'a Column, Cell<'a>)> + Clone + use<'a> {
        let key_only = self.key_only;
        let columns = self.table.columns.iter().enumerate().zip(self.cells);
        columns
            .map(|((index, column), cell)| (index, column, cell))
            .filter(move |(_, column, _)| column.key || !key_only)
    }
}

impl std::fmt::Debug for Row<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.iter().map(|(column, value)| (&column.name, value))).finish()
    }
}

/// A row being written: one value per column, in the table's order. Clear and reuse it to avoid allocating.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RowBuf {
    pub(super) bytes: Vec<u8>,
    pub(super) len: usize,
    pub(super) has_unchanged: bool,
}

impl RowBuf {
    /// An empty row.
    pub fn new() -> Self {
        Self::default()
    }

    /// Empties the row and keeps its memory.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.len = 0;
        self.has_unchanged = false;
    }

    /// Appends a value.
    #[inline]
    pub fn push(&mut self, value: Value<'_>) {
        self.has_unchanged |= matches!(value, Value::Unchanged);
        value.encode(&mut self.bytes);
        self.len += 1;
    }

    /// Appends an array whose elements `fill` pushes. If `fill` fails, nothing is appended.
    pub fn push_array<E>(&mut self, lower_bound: i32, fill: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        self.nest(tag::ARRAY, &lower_bound.to_le_bytes(), fill)
    }

    /// Appends a record. For each field `fill` pushes the name as [`Value::Text`], then the value.
    /// If `fill` fails, nothing is appended.
    pub fn push_record<E>(&mut self, fill: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        self.nest(tag::RECORD, &[], fill)
    }

    fn nest<E>(&mut self, tag: u8, prefix: &[u8], fill: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        let (start, len) = (self.bytes.len(), self.len);
        self.bytes.extend_from_slice(&[tag, 0, 0, 0, 0]);
        self.bytes.extend_from_slice(prefix);
        let filled = fill(self);
        self.len = len;
        match (&filled, self.bytes.get_mut(start..).and_then(|cell| cell.split_at_mut_checked(COUNTED_HEADER))) {
            (Ok(()), Some((header, payload))) => {
                header[1..].copy_from_slice(&(payload.len() as u32).to_le_bytes());
                self.len += 1;
            }
            _ => self.bytes.truncate(start),
        }
        filled
    }

    /// Reads the row as one of `table`.
    pub fn as_row<'a>(&'a self, table: &'a Table) -> Row<'a> {
        Row::new(table, &self.bytes)
    }
}

impl<'a> FromIterator<Value<'a>> for RowBuf {
    fn from_iter<I: IntoIterator<Item = Value<'a>>>(values: I) -> Self {
        let mut row = Self::new();
        values.into_iter().for_each(|value| row.push(value));
        row
    }
}
