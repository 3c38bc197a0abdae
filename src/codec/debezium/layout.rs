//! One table's rows and keys, and the schemas that describe them.
//!
//! A schema never lies about its payload. A value that its column's type has no room for is a misfit: with schemas on
//! it is written as a string, and that one message's schema says so.

use super::default;
use super::logical::Logical;
use super::schema::{Additions, Schema, required};
use super::source::Source;
use crate::change::{Column, Row, Table, Value};
use crate::codec::json::write_value;
use crate::codec::scalar::{Put, fragment};
use crate::codec::{Extent, Format};

/// The field that Debezium's topic routing adds to a key.
const QUALIFIER: &str = "__dbz__physicalTableIdentifier";

pub(super) struct Layout {
    /// Debezium's topic for the table, which the names of its schemas start with.
    stem: String,
    fields: Vec<Field>,
    /// In the key's own order.
    key: Vec<Field>,
    /// The table's part of the source block.
    pub names: [Box<[u8]>; 2],
    additions: Additions,
    /// With schemas on, how messages without misfits start.
    heads: Option<Heads>,
}

struct Field {
    /// The column's, in the table.
    index: usize,
    /// `"name":`.
    label: Box<[u8]>,
    logical: Logical,
}

#[derive(Default)]
struct Heads {
    value: Vec<u8>,
    /// Of a plain and of a qualified key.
    keys: [Vec<u8>; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Image {
    Old,
    New,
}

/// The columns of a row that hold misfits, by index.
pub(super) type Misfits = Vec<usize>;

impl Layout {
    pub fn new(table: &Table, prefix: &str, format: Format, is_mysql: bool) -> Self {
        let field = |(index, column): (usize, &Column), in_key| Field {
            index,
            label: fragment(|out| out.string(&column.name).raw(":")),
            logical: if is_mysql { Logical::of_mysql(column, in_key) } else { Logical::of(column, in_key) },
        };
        let fields: Vec<_> = table.columns.iter().enumerate().map(|column| field(column, false)).collect();
        let exact = fields.iter().any(|field| field.logical.is_lossy());
        let mut layout = Self {
            stem: format!("{prefix}.{table}").replace(|c| !super::is_legal_in_topic(c), "_"),
            fields,
            key: table.key_in_order().map(|column| field(column, true)).collect(),
            names: Source::names(&table.name),
            additions: Additions { commit_ts: format.extension, exact, stub_marks: false, is_mysql },
            heads: None,
        };
        layout.heads = format.schemas.then(|| Heads {
            value: layout.value_head(table, &Default::default(), Extent::Whole),
            keys: [false, true].map(|qualified| layout.key_head(table, &[], qualified)),
        });
        layout
    }

    /// Appends a message whose payload `write` appends.
    #[inline]
    pub fn message(
        &self,
        table: &Table,
        extent: Extent<'_>,
        out: &mut Vec<u8>,
        write: impl FnOnce(&mut Vec<u8>) -> [Misfits; 2],
    ) {
        let Some(heads) = &self.heads else { return drop(write(out)) };
        let head = out.len()..out.raw(&heads.value).len();
        let misfits = write(out);
        if extent != Extent::Whole || misfits.iter().any(|misfits| !misfits.is_empty()) {
            out.splice(head, self.value_head(table, &misfits, extent));
        }
        out.push(b'}');
    }

    #[inline]
    pub fn row(&self, row: Option<Row<'_>>, image: Image, extent: Extent<'_>, out: &mut Vec<u8>) -> Misfits {
        let mut misfits = Misfits::new();
        let Some(row) = row else {
            out.raw("null");
            return misfits;
        };
        out.push(b'{');
        for (field, (column, value)) in self.fields.iter().zip(row.iter()) {
            let value = match value {
                // Not in a new row, where null would overwrite the consumer's value.
                Value::Absent if image == Image::Old => Value::Null,
                _ if extent != Extent::Whole && !column.key => Value::Unchanged,
                _ => value,
            };
            self.field(field, value, column.key, &mut misfits, out);
        }
        out.close(b'}');
        misfits
    }

    pub fn key(&self, key: Row<'_>, qualified: bool, out: &mut Vec<u8>) {
        let head = self.heads.as_ref().map(|heads| out.len()..out.raw(&heads.keys[usize::from(qualified)]).len());
        let mut misfits = Misfits::new();
        out.push(b'{');
        for field in &self.key {
            self.field(field, key.at(field.index).unwrap_or(Value::Null), true, &mut misfits, out);
        }
        if qualified {
            out.string(QUALIFIER).raw(":").string(&self.stem);
        }
        out.close(b'}');
        if let Some(head) = head {
            if !misfits.is_empty() {
                out.splice(head, self.key_head(key.table(), &misfits, qualified));
            }
            out.push(b'}');
        }
    }

    #[inline]
    fn field(&self, field: &Field, value: Value<'_>, is_required: bool, misfits: &mut Misfits, out: &mut Vec<u8>) {
        let start = out.raw(&field.label).len();
        let fits =
            if value.was_sent() { field.logical.write(out, value) } else { field.logical.write_unavailable(out) };
        let is_null = matches!(value, Value::Null);
        if self.heads.is_some() && (!fits || is_required && is_null) {
            misfits.push(field.index);
            if !is_null {
                out.make_string(start);
            }
        }
        out.push(b',');
    }

    /// The `exact` field: what the `json` protocol has for the columns whose form loses something.
    #[inline]
    pub fn exact(&self, before: Option<Row<'_>>, after: Option<Row<'_>>, out: &mut Vec<u8>) {
        if !self.additions.exact {
            return;
        }
        out.raw(r#","exact":{"#);
        for (name, row) in [("before", before), ("after", after)] {
            let Some(row) = row else { continue };
            out.string(name).raw(":{");
            for (index, _, value) in row.indexed() {
                let Some(field) = self.fields.get(index) else { continue };
                if field.logical.is_lossy() && value.was_sent() && !matches!(value, Value::Null) {
                    let start = out.raw(&field.label).len();
                    write_value(out, value).make_string(start).push(b',');
                }
            }
            out.close(b'}').push(b',');
        }
        out.close(b'}');
    }

    fn value_head(&self, table: &Table, misfits: &[Misfits; 2], extent: Extent<'_>) -> Vec<u8> {
        let rows = misfits.each_ref().map(|misfits| Schema::structure(schemas(&self.fields, table, misfits)));
        Schema::envelope(&self.stem, rows, Additions { stub_marks: extent != Extent::Whole, ..self.additions }).head()
    }

    fn key_head(&self, table: &Table, misfits: &[usize], qualified: bool) -> Vec<u8> {
        let fields = schemas(&self.key, table, misfits).chain(qualified.then(|| (QUALIFIER, required("string"))));
        Schema::structure(fields).required().named(format!("{}.Key", self.stem)).head()
    }
}

/// Only a key's columns are required and have defaults. A reader would put another column's default in place of NULL.
fn schemas<'t>(fields: &[Field], table: &'t Table, misfits: &[usize]) -> impl Iterator<Item = (&'t str, Schema)> {
    fields.iter().filter_map(|Field { index, logical, .. }| {
        let column = table.columns.get(*index)?;
        let schema = if misfits.contains(index) {
            Schema::plain("string")
        } else if column.key {
            Schema::of(logical).required().with_default(default::of(column, logical))
        } else {
            Schema::of(logical)
        };
        Some((column.name.as_str(), schema))
    })
}
