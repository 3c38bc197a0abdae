//! What the protocols say of a schema change.

use serde_json::{Value, json};

use super::json::write_value;
use super::scalar::Put;
use crate::change::{Column, ColumnChange, RowEffect, SchemaChange, SchemaChangeKind as Kind, Table, TableName};

/// The `ddl` field of the `json` protocol.
pub(super) fn write_json(table: &Table, change: &SchemaChange, out: &mut Vec<u8>) {
    let name = |name: &TableName| json!({"schema": name.schema, "table": name.table});
    let renames = Vec::from_iter(change.renames.iter().map(|(old, new)| json!({"from": name(old), "to": name(new)})));
    out.raw(r#","ddl":{"kind":"#).string(change.kind.as_str()).raw(r#","sql":"#).string(&change.describe(&table.name));
    out.raw(r#","columns":["#);
    let created = table.columns.iter().filter(|_| change.kind == Kind::Create && change.like.is_none());
    for step in
        created.map(|it| ColumnChange::Add(it.clone(), Default::default())).chain(change.columns.iter().cloned())
    {
        let action = |out: &mut Vec<u8>, action, name| {
            _ = out.raw(r#"{"action":"#).string(action).raw(r#","name":"#).string(name)
        };
        action(out, action_of(&step), step.names()[0]);
        match &step {
            ColumnChange::Add(column, value) => {
                write_value(out.raw(r#","type":"#).string(&column.source_type).raw(r#","value":"#), value.value())
            }
            ColumnChange::Retype(_, column) => out.raw(r#","type":"#).string(&column.source_type),
            ColumnChange::Rename(_, new) => out.raw(r#","to":"#).string(new),
            ColumnChange::Drop(_) => out,
        }
        .raw("},");
    }
    let rows = match change.rows {
        RowEffect::Described => "described",
        RowEffect::ByStatement => "by_statement",
        RowEffect::Unknown => "copied_again",
    };
    out.close(b']')
        .raw(r#","renames":"#)
        .raw(Value::from(renames).to_string())
        .raw(r#","rows":"#)
        .string(rows)
        .push(b'}');
}

fn action_of(step: &ColumnChange) -> &'static str {
    match step {
        ColumnChange::Add(..) => "add",
        ColumnChange::Drop(_) => "drop",
        ColumnChange::Rename(..) => "rename",
        ColumnChange::Retype(..) => "retype",
    }
}

/// Canal's `type`.
pub(super) fn canal_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Create => "CREATE",
        Kind::Alter => "ALTER",
        Kind::Rename => "RENAME",
        Kind::Drop => "ERASE",
        Kind::CreateSchema | Kind::AlterSchema | Kind::DropSchema => "QUERY",
    }
}

/// Debezium's `tableChanges`. The columns are known for a new table, and from PostgreSQL.
pub(super) fn debezium_changes(table: &Table, change: &SchemaChange) -> Value {
    let id = |name: &TableName| format!("\"{}\".\"{}\"", name.schema, name.table);
    let kind = match change.kind {
        Kind::Create => "CREATE",
        Kind::Alter | Kind::Rename => "ALTER",
        Kind::Drop => "DROP",
        Kind::CreateSchema | Kind::AlterSchema | Kind::DropSchema => return json!([]),
    };
    let column = |(index, it): (usize, &Column)| json!({"name": it.name, "typeName": it.source_type.to_uppercase(), "length": it.declared.size, "position": index + 1});
    let described = (!table.columns.is_empty() && change.kind != Kind::Drop).then(|| {
        let key = Vec::from_iter(table.key_in_order().map(|(_, column)| &column.name));
        json!({"primaryKeyColumnNames": key, "columns": Vec::from_iter(table.columns.iter().enumerate().map(column))})
    });
    let entry = |id: String| json!({"type": kind, "id": id, "table": described});
    match &*change.renames {
        [] => json!([entry(id(&table.name))]),
        renames => renames.iter().map(|(old, new)| entry(format!("{},{}", id(old), id(new)))).collect(),
    }
}
