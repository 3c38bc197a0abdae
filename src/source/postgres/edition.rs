//! Tables' editions, from which the runtime works out the schema changes that the log does not have.
//!
//! It takes no lock on any table, and two queries serve any number of them.

use std::collections::HashMap;

use serde::Deserialize;

use super::catalog::oid;
use super::layout::IN_INDEX;
use super::pgoutput::Attribute;
use super::server::Server;
use super::types::Types;
use super::value::Parser;
use crate::change::{Constant, Edition, Imprint, Numbered, RowBuf, TableId, TableName};
use crate::client::postgres::fault::Outcome;
use crate::client::postgres::wire::{Connection, array};

/// A digest of each enum label and each composite type within the type of attribute `a`.
const INNARDS: &str = "
    CASE WHEN a.atttypid >= 16384 THEN ARRAY(
        WITH RECURSIVE within(id) AS (
            SELECT a.atttypid
            UNION SELECT next FROM within, unnest((
                SELECT ARRAY[typelem, typbasetype] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
                FROM pg_type WHERE oid = id)) next WHERE next >= 16384)
        SELECT hashtextextended(part, 0) FROM within, unnest(
            ARRAY(SELECT concat(oid, ' ', enumlabel) FROM pg_enum WHERE enumtypid = id)
            || (SELECT string_agg(concat(attname, ' ', atttypid), ',' ORDER BY attnum) FROM pg_attribute
                WHERE attrelid = (SELECT typrelid FROM pg_type WHERE oid = id) AND attnum > 0)) part
        WHERE part IS NOT NULL ORDER BY 1) ELSE '{}' END";

/// A digest of what index `i` keeps apart. It stays through a rename or a rebuild.
pub const UNIQUENESS: &str = "hashtextextended(concat(i.indkey, i.indexprs, i.indpred), 0)";

/// Every `ALTER` of a column gives its catalog row another `xmin`, even one that changes nothing there. Partitions hold
/// the files, and the values that old rows lack. `pg_partition_tree` would lock them.
const TABLES: &str = "
    WITH RECURSIVE part(root, id) AS (
        SELECT id, id FROM unnest($1::oid[]) id
        UNION ALL SELECT root, inhrelid FROM part JOIN pg_partitioned_table ON partrelid = id JOIN pg_inherits ON inhparent = id),
    stored AS (
        SELECT root, array_agg(id) AS parts, hashtextextended(string_agg(relfilenode::text, ',' ORDER BY id), 0) AS storage
        FROM part JOIN pg_class ON oid = id GROUP BY root)
    SELECT c.oid::int8 AS id, storage, hashtextextended(concat_ws(' ', nspname, relname,
               (SELECT string_agg(concat(a.xmin, {innards}), ',' ORDER BY attnum) FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0),
               ARRAY(SELECT {uniqueness} FROM pg_index i WHERE indrelid = c.oid AND indisunique ORDER BY 1),
               (SELECT string_agg(indkey::text, ',') FROM pg_index WHERE indrelid = c.oid AND indimmediate
                  AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END),
               CASE WHEN relkind = 'p' THEN (SELECT string_agg(DISTINCT attname, ',') FROM pg_attribute
                                             WHERE attrelid = ANY (parts) AND atthasmissing) END), 0) AS definition
           {more}
    FROM stored JOIN pg_class c ON c.oid = root JOIN pg_namespace n ON n.oid = relnamespace";

fn tables_with(more: &str) -> String {
    TABLES.replace("{innards}", INNARDS).replace("{uniqueness}", UNIQUENESS).replace("{more}", more)
}

#[derive(Deserialize)]
struct Printed {
    id: u32,
    storage: i64,
    definition: i64,
}

impl Printed {
    fn imprint(&self) -> Imprint {
        Imprint { storage: self.storage.cast_unsigned(), definition: self.definition.cast_unsigned() }
    }
}

#[derive(Deserialize)]
struct Detailed {
    #[serde(flatten)]
    printed: Printed,
    name: TableName,
    is_ordered: bool,
    unique: Vec<(String, i64)>,
    columns: Vec<Detail>,
}

#[derive(Deserialize)]
struct Detail {
    #[serde(flatten)]
    attribute: Attribute,
    number: u16,
    is_dropped: bool,
    is_sent: bool,
    missing: Option<String>,
    innards: Vec<i64>,
}

/// Those of the tables that exist.
pub async fn read(server: &Server, sql: &mut Connection, tables: &[TableId]) -> Outcome<HashMap<TableId, Edition>> {
    // Through `jsonb`, since older servers have neither column lists nor generated columns in a publication.
    let more = format!(
        ", json_build_object('schema', nspname, 'table', relname) AS name, relkind <> 'p' AS is_ordered,
         ARRAY(SELECT json_build_array((SELECT relname FROM pg_class WHERE oid = indexrelid), {UNIQUENESS})
               FROM pg_index i WHERE indrelid = c.oid AND indisunique) AS unique,
         ARRAY(SELECT json_build_object('name', attname, 'type_id', atttypid::int8, 'modifier', atttypmod, 'number', attnum,
                   'is_dropped', attisdropped, 'innards', {INNARDS},
                   'identity', EXISTS (SELECT FROM pg_index i WHERE {IN_INDEX} AND indimmediate
                                       AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END),
                   'is_sent', NOT attisdropped AND coalesce(
                       (SELECT attnum::text = ANY (string_to_array(to_jsonb(r) ->> 'prattrs', ' '))
                               OR to_jsonb(r) -> 'prattrs' @> to_jsonb(attnum)
                        FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid AND pubname = $2),
                       attgenerated = '' OR attgenerated = 's' AND EXISTS (SELECT FROM pg_publication p
                           WHERE pubname = $2 AND to_jsonb(p) @> '{{\"pubgencols\": \"s\"}}')),
                   'missing', (SELECT array_to_string(attmissingval, '') FROM pg_attribute m
                               WHERE m.attrelid = ANY (parts) AND m.attname = a.attname AND m.atthasmissing LIMIT 1))
               FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum) AS columns"
    );
    let (wanted, publication) = (array(tables.iter().filter_map(|table| oid(*table))), server.publication(sql));
    let found: Vec<Detailed> = sql.query(&tables_with(&more), &[&wanted, &publication]).await?;
    let (mut types, mut parser, mut editions) = (Types::default(), Parser::default(), HashMap::new());
    for Detailed { printed, name, is_ordered, unique, mut columns } in found {
        let highest = columns.last().map_or(0, |it| it.number);
        let highest_dropped = columns.iter().rfind(|it| it.is_dropped).map_or(0, |it| it.number);
        columns.retain(|it| it.is_sent);
        let attributes = Vec::from_iter(columns.iter().map(|it| it.attribute.clone()));
        let mut numbered = Vec::new();
        for (detail, (mut column, shape)) in columns.iter().zip(types.describe(sql, &attributes, None).await?.0) {
            let mut missing = RowBuf::new();
            detail.missing.iter().for_each(|text| parser.push(&shape, text.as_bytes(), &mut missing));
            column.key = detail.attribute.identity;
            numbered.push(Numbered {
                number: detail.number,
                column,
                missing: Constant::new(missing),
                innards: detail.innards.clone(),
            });
        }
        let edition = Edition {
            name,
            columns: numbered,
            highest,
            highest_dropped,
            is_ordered,
            unique,
            imprint: printed.imprint(),
        };
        editions.insert(TableId(printed.id.into()), edition);
    }
    Ok(editions)
}

pub async fn changed(
    server: &Server,
    sql: &mut Connection,
    known: &[(TableId, Option<Imprint>)],
) -> Outcome<Vec<(TableId, Option<Edition>)>> {
    let wanted = array(known.iter().filter_map(|(table, _)| oid(*table)));
    let printed: Vec<Printed> = sql.query(&tables_with(""), &[&wanted]).await?;
    let printed = HashMap::<_, _>::from_iter(printed.iter().map(|it| (TableId(it.id.into()), it.imprint())));
    let differing = known.iter().filter(|(table, imprint)| imprint.is_none() || printed.get(table) != imprint.as_ref());
    let differing = Vec::from_iter(differing.map(|(table, _)| *table));
    let mut editions = if differing.is_empty() { HashMap::new() } else { read(server, sql, &differing).await? };
    Ok(differing.into_iter().map(|table| (table, editions.remove(&table))).collect())
}
