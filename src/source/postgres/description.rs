//! A table as today's catalog has it: the layout that the stream would show, the order of its key, and its size.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::catalog::{Node, Survey, Tree};
use super::layout::{IN_INDEX, Layout, Resolver};
use super::pgoutput::{Attribute, Relation};
use super::server::Server;
use crate::change::Table;
use crate::client::postgres::fault::Outcome;
use crate::client::postgres::wire::{Connection, array};
use crate::source::scan::{Order, SortColumn};

/// A deferred one cannot be made as unique, since rows may pass through duplicates.
const INDEXES: &str = "
    SELECT c.relname AS name, indisunique AND indimmediate AS is_unique,
           amname = 'btree' AND indexprs IS NULL AND indpred IS NULL AS is_plain,
           ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum > 0
                   AND (attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) OR (indexprs, indpred) IS DISTINCT FROM (NULL, NULL)
                        AND attnum IN (SELECT refobjsubid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = indexrelid))
                 ORDER BY array_position(indkey::int2[], attnum)) AS columns,
           substr(whole, strpos(whole, head) + length(head)) AS definition
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid JOIN pg_am a ON a.oid = relam,
         pg_get_indexdef(indexrelid) whole, format(' %s ', indrelid::regclass) head
    WHERE indrelid = $1 AND indisvalid AND NOT indisexclusion ORDER BY 1";

const COUNTERS: &str = "
    SELECT attname AS name, greatest(0, coalesce(
               CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') THEN pg_sequence_last_value(seqrelid) END::numeric
               + seqincrement, seqstart)) AS next
    FROM pg_depend JOIN pg_sequence ON seqrelid = objid JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
    WHERE classid = 'pg_class'::regclass AND refclassid = classid AND refobjid = $1 AND deptype IN ('a', 'i')
      AND seqincrement > 0";

#[derive(Deserialize)]
struct Counter {
    name: String,
    next: u64,
}

/// The layout that the stream would show with the table's indexes and counters, and the condition that its rows meet.
pub async fn layout(server: &Server, sql: &mut Connection, survey: &Survey, tree: &Tree) -> Outcome<(Layout, String)> {
    let leaf = tree.leaves().next().unwrap_or(&tree.root);
    let (filter, listed) = published(sql, survey, tree).await?;
    let relation = describe(sql, survey, leaf, listed.as_deref()).await?;
    let mut layout = Resolver::default().resolve(server, sql, &relation, None).await?;
    let (table, id) = (Arc::make_mut(&mut layout.table), tree.root.id.to_string());
    table.indexes = sql.query(INDEXES, &[&id]).await?;
    table.counters = sql.query::<Counter>(COUNTERS, &[&id]).await?.into_iter().map(|it| (it.name, it.next)).collect();
    table.edition = super::edition::read(server, sql, &[table.id]).await?.remove(&table.id).map(Arc::new);
    Ok((layout, filter))
}

/// The publication's row filters as one condition, and its column list if it has one.
async fn published(sql: &mut Connection, survey: &Survey, tree: &Tree) -> Outcome<(String, Option<Vec<String>>)> {
    #[derive(Deserialize)]
    struct Entry {
        id: u32,
        filter: Option<String>,
        columns: Option<Vec<String>>,
    }
    // The entry that counts is a partition's own, or through the root that of its highest published ancestor.
    let mut leaves: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for leaf in tree.leaves() {
        let node =
            if survey.via_root() { tree.upward(leaf).filter(|node| node.is_published()).last() } else { Some(leaf) };
        if let Some(member) = node.filter(|node| node.schema_member.is_none()).and_then(|node| node.member) {
            leaves.entry(member).or_default().push(leaf.id);
        }
    }
    let (mut filter, mut columns) = ("true".to_owned(), None);
    if sql.facts.version >= 15 {
        let query = "SELECT oid::int8 AS id, pg_get_expr(prqual, prrelid) AS filter,
                            (SELECT array_agg(attname) FROM pg_attribute
                             WHERE attrelid = prrelid AND attnum = ANY (prattrs)) AS columns
                     FROM pg_publication_rel WHERE oid = ANY ($1::oid[])";
        for entry in sql.query::<Entry>(query, &[&array(leaves.keys())]).await? {
            if let (Some(condition), Some(leaves)) = (entry.filter, leaves.get(&entry.id)) {
                filter += &format!(" AND (tableoid <> ALL ('{}') OR ({condition}))", array(leaves));
            }
            columns = columns.or(entry.columns);
        }
    }
    Ok((filter, columns))
}

/// The Relation message that the stream would send.
async fn describe(sql: &mut Connection, survey: &Survey, leaf: &Node, listed: Option<&[String]>) -> Outcome<Relation> {
    let query = format!(
        "SELECT attname AS name, atttypid::int8 AS type_id, atttypmod AS modifier,
                EXISTS (SELECT FROM pg_index i WHERE {IN_INDEX} AND indimmediate
                        AND CASE $2 WHEN 'i' THEN indisreplident ELSE indisprimary END) AS identity
         FROM pg_attribute a
         WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND (attgenerated = '' OR attgenerated = 's' AND $3)
         ORDER BY attnum"
    );
    let generated = (survey.sends_generated || listed.is_some()).to_string();
    let mut columns: Vec<Attribute> =
        sql.query(&query, &[&leaf.id.to_string(), &leaf.identity.to_string(), &generated]).await?;
    columns.retain(|column| listed.is_none_or(|listed| listed.contains(&column.name)));
    Ok(Relation { id: leaf.id, name: leaf.name(), full: leaf.identity == 'f', columns })
}

/// None unless an index has the table's rows in the order of the key that the stream shows.
pub async fn order(sql: &mut Connection, table: &Table) -> Outcome<Option<Order>> {
    let query = "
        SELECT attname AS name, quote_ident(attname) AS quoted,
               ARRAY['CAST(', format(' AS %s)%s', format_type(atttypid, atttypmod),
                                     ' COLLATE ' || nullif(attcollation, 0)::regcollation::text)] AS cast,
               nullif(opcnamespace::regnamespace::text, 'pg_catalog') AS operators
        FROM pg_index JOIN pg_class c ON c.oid = indrelid
        CROSS JOIN unnest(indkey::int2[], indclass::oid[]) WITH ORDINALITY k(number, class, rank)
        JOIN pg_attribute ON attrelid = indrelid AND attnum = number JOIN pg_opclass o ON o.oid = class
        WHERE indrelid = $1 AND indisvalid AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
          AND 0 = ALL (indoption::int2[])
        ORDER BY rank";
    let columns: Vec<SortColumn> = sql.query(query, &[&table.id.0.to_string()]).await?;
    let is_key = table.has_key() && table.key_in_order().map(|(_, it)| &it.name).eq(columns.iter().map(|it| &it.name));
    let edition = table.edition.as_ref().map_or(0, |it| it.imprint.storage ^ it.imprint.definition);
    Ok(is_key.then_some(Order { is_postgres: true, columns, edition }))
}

#[derive(Deserialize)]
pub struct Size {
    pub bytes: u64,
    /// Of the largest partition.
    pub pages: u64,
    pub page_bytes: u64,
}

pub async fn size(sql: &mut Connection, tree: &Tree) -> Outcome<Size> {
    let query = "SELECT coalesce(sum(pg_table_size(id)), 0) AS bytes, min(page) AS page_bytes,
                        coalesce(max(pg_relation_size(id) / page), 0) AS pages
                 FROM CAST(current_setting('block_size') AS int8) page LEFT JOIN unnest($1::oid[]) id ON true";
    sql.one(query, &[&array(tree.leaves().map(|leaf| leaf.id))]).await
}
