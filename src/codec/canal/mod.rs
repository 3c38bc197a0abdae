//! The `canal-json` protocol, in TiCDC's dialect.

mod column;
#[cfg(test)]
mod tests;

use std::time::Duration;

use column::MysqlType;

use super::scalar::{Put, fragment};
use super::{Extent, Format, LayoutCache, Origin, commit_ts};
use crate::change::{Change, Column, Op, Row, Table, Value, Watermark};

/// Stands for a value that the source did not send. Consumers read a missing column as NULL.
const UNCHANGED: &str = "__tidemill_unchanged_value";
/// The middle of a message that holds no row.
const NO_ROWS: &str = r#","sqlType":null,"mysqlType":null,"data":null,"old":null"#;

pub(super) struct Canal {
    format: Format,
    type_of: fn(&Column) -> MysqlType,
    layouts: LayoutCache<Layout>,
    /// When the batch was encoded, up to the statement.
    clock: Box<[u8]>,
}

struct Layout {
    /// From the start to the table's name.
    names: Box<[u8]>,
    /// From there to the type of a change to a row.
    key_names: Box<[u8]>,
    /// Each column's `"name":` and type.
    columns: Vec<(Box<[u8]>, MysqlType)>,
    /// `sqlType` and `mysqlType` of a whole row, unless they depend on its values.
    types: Option<Box<[u8]>>,
    content_compatible: bool,
}

impl Canal {
    pub fn new(format: Format, origin: Origin<'_>) -> Self {
        let type_of = if origin.scheme == "mysql" { MysqlType::native } else { MysqlType::of };
        Self { format, type_of, layouts: LayoutCache::default(), clock: Box::default() }
    }

    pub fn set_clock(&mut self, since_1970: Duration) {
        self.clock = fragment(|out| out.raw(r#","ts":"#).int(since_1970.as_millis()).raw(r#","sql":"#));
    }

    #[inline]
    pub fn value(&mut self, change: Change<'_>, extent: Extent<'_>, out: &mut Vec<u8>) -> bool {
        let layout = self.layouts.get(change.layout(), |table| Layout::new(table, self.format, self.type_of));
        let kind = match change.op() {
            Op::Insert | Op::Read => r#"INSERT","es":"#,
            Op::Update => r#"UPDATE","es":"#,
            Op::Delete => r#"DELETE","es":"#,
            Op::Truncate | Op::Reset => "TRUNCATE",
            Op::Ddl => super::ddl::canal_type(change.schema_change().map(|it| it.kind).unwrap_or_default()),
            Op::ReadDone => return false,
        };
        let row = change.after().or_else(|| change.before());
        match row {
            Some(_) => out.raw(&layout.names).raw(&layout.key_names).raw(kind),
            None => out.raw(&layout.names).raw(r#","pkNames":null,"isDdl":true,"type":"#).string(kind).raw(r#","es":"#),
        };
        out.int(change.commit_micros().div_euclid(1000)).raw(&self.clock);
        match row {
            Some(row) => layout.rows(change, row, extent, out.raw(r#""""#)),
            None if let Some(ddl) = change.schema_change().filter(|_| change.op() == Op::Ddl) => {
                out.string(&ddl.describe(&change.table().name)).raw(NO_ROWS);
            }
            None => write_truncate(change.table(), out),
        }
        if self.format.extension || extent != Extent::Whole {
            out.raw(r#","_tidb":{"commitTs":"#).int(commit_ts(change.position()));
            match extent {
                Extent::Whole => out.raw("}"),
                Extent::Key(None) => out.raw(r#","onlyHandleKey":true}"#),
                Extent::Key(Some(location)) => out.raw(r#","claimCheckLocation":"#).string(location).raw("}"),
            };
        }
        out.push(b'}');
        true
    }

    pub fn watermark(&self, watermark: &Watermark, out: &mut Vec<u8>) {
        out.raw(r#"{"id":0,"database":"","table":"","pkNames":null,"isDdl":false,"type":"TIDB_WATERMARK","es":"#);
        out.int(watermark.time_micros.div_euclid(1000)).raw(&self.clock).raw(r#""""#).raw(NO_ROWS);
        out.raw(r#","_tidb":{"watermarkTs":"#).int(commit_ts(watermark.position)).raw("}}");
    }
}

fn write_truncate(table: &Table, out: &mut Vec<u8>) {
    let [schema, name] = [&table.name.schema, &table.name.table].map(|name| name.replace('`', "``"));
    out.string(&format!("TRUNCATE TABLE `{schema}`.`{name}`")).raw(NO_ROWS);
}

impl Layout {
    fn new(table: &Table, format: Format, type_of: fn(&Column) -> MysqlType) -> Self {
        let column = |column: &Column| (fragment(|out| out.string(&column.name).raw(":")), type_of(column));
        let mut layout = Self {
            names: fragment(|out| {
                out.raw(r#"{"id":0,"database":"#).string(&table.name.schema);
                out.raw(r#","table":"#).string(&table.name.table)
            }),
            key_names: fragment(|out| {
                out.raw(r#","pkNames":"#);
                if table.has_key() {
                    table
                        .key_in_order()
                        .fold(out.raw("["), |out, (_, column)| out.string(&column.name).raw(","))
                        .close(b']');
                } else {
                    out.raw("null");
                }
                out.raw(r#","isDdl":false,"type":""#)
            }),
            columns: table.columns.iter().map(column).collect(),
            types: None,
            content_compatible: format.content_compatible,
        };
        if layout.columns.iter().all(|(_, ty)| ty.has_one_code()) {
            let all = (0..table.columns.len()).map(|index| (index, Value::Null));
            layout.types = Some(fragment(|out| layout.write_types(all, out)));
        }
        layout
    }

    fn write_types<'o, 'v>(
        &self,
        values: impl Iterator<Item = (usize, Value<'v>)> + Clone,
        out: &'o mut Vec<u8>,
    ) -> &'o mut Vec<u8> {
        let columns = values.filter_map(|(index, value)| Some((self.columns.get(index)?, value)));
        out.raw(r#","sqlType":{"#);
        for ((name, ty), value) in columns.clone() {
            out.raw(name).int(ty.code(value)).push(b',');
        }
        out.close(b'}').raw(r#","mysqlType":{"#);
        for ((name, ty), _) in columns {
            ty.write_name(out.raw(name), self.content_compatible).push(b',');
        }
        out.close(b'}')
    }

    /// Everything from `sqlType` to `data`, which holds `row`.
    #[inline]
    fn rows(&self, change: Change<'_>, row: Row<'_>, extent: Extent<'_>, out: &mut Vec<u8>) {
        let data = extent.of(row);
        match &self.types {
            Some(types) if extent == Extent::Whole => out.raw(types),
            _ => self.write_types(data.indexed().map(|(index, _, value)| (index, value)), out),
        };
        out.raw(r#","old":"#);
        if change.op() == Op::Update {
            // Without an old row only the key is known, which has not changed.
            self.old(change.before().map_or(row.key_columns(), |before| extent.of(before)), data, out);
        } else {
            out.raw("null");
        }
        let mut has_unchanged = false;
        out.raw(r#","data":[{"#);
        for (index, _, value) in data.indexed() {
            let Some((name, ty)) = self.columns.get(index) else { continue };
            if value.was_sent() {
                ty.write(out.raw(name), value).push(b',');
            } else if change.op() != Op::Delete {
                has_unchanged = true;
                out.raw(name).string(UNCHANGED).push(b',');
            }
        }
        out.close(b'}').push(b']');
        if has_unchanged {
            let unchanged = data.iter().filter(|(_, value)| !value.was_sent());
            out.raw(r#","_tidemill":{"unchanged":["#);
            unchanged.fold(out, |out, (column, _)| out.string(&column.name).raw(",")).close(b']').push(b'}');
        }
    }

    fn old(&self, old: Row<'_>, new: Row<'_>, out: &mut Vec<u8>) {
        let mut changed = self.content_compatible.then(|| old.differences(new).peekable());
        out.raw("[{");
        for (index, _, value) in old.indexed() {
            let is_wanted = changed.as_mut().is_none_or(|changed| changed.next_if_eq(&index).is_some());
            if let Some((name, ty)) = self.columns.get(index).filter(|_| is_wanted && value.was_sent()) {
                ty.write(out.raw(name), value).push(b',');
            }
        }
        out.close(b'}').push(b']');
    }
}
