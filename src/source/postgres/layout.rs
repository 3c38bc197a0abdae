//! From a relation in the stream to the [`Table`] that its rows appear under, and how its tuples become rows.
//!
//! Names, types and the replica identity come from the stream, and so are those of the row's own time. The catalog
//! adds only what the log lacks: a partition's root, the primary key under REPLICA IDENTITY FULL, the order and
//! the defaults of the key's columns, and which unique indexes there are.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::edition::UNIQUENESS;
use super::partition;
use super::pgoutput::{Datum, Relation, Tuple};
use super::server::{CLOCK, Server};
use super::types::{Composites, Types};
use super::value::{Parser, Shape};
use crate::change::{RowBuf, Table, TableId, TableName, Value};
use crate::client::postgres::fault::{Outcome, garbled};
use crate::client::postgres::wire::Connection;
use crate::error::{Error, ErrorKind, Result};

const VISIBILITY_DEADLINE: Duration = Duration::from_secs(20);

pub struct Layout {
    pub table: Arc<Table>,
    /// One for each of the table's columns.
    pub fields: Vec<Field>,
    /// The relation is a partition of the table.
    pub partition: bool,
    /// Tables that a change to this relation leaves incomplete.
    pub breaks: Vec<(TableId, Error)>,
    pub composites: Composites,
    /// When the catalog was read, by the server's clock.
    pub read_micros: i64,
    reordered: bool,
}

pub struct Field {
    /// Its index in the relation's tuples.
    index: usize,
    identity: bool,
    pub shape: Shape,
}

/// Builds rows, reusing its memory.
#[derive(Default)]
pub struct RowWriter {
    pub parser: Parser,
    offsets: Vec<usize>,
}

impl RowWriter {
    #[inline]
    pub fn write(&mut self, layout: &Layout, tuple: Tuple<'_>, row: &mut RowBuf) -> Result<()> {
        if tuple.len != layout.fields.len() {
            return Err(garbled(format_args!("a row that does not fit the columns of {}", layout.table)));
        }
        row.clear();
        let mut push = |field: &Field, datum| match datum {
            Datum::Text(text) => self.parser.push(&field.shape, text, row),
            Datum::Null if tuple.identity_only && !field.identity => row.push(Value::Absent),
            Datum::Null => row.push(Value::Null),
            Datum::Unchanged => row.push(Value::Unchanged),
        };
        if !layout.reordered {
            layout.fields.iter().zip(tuple.iter()).for_each(|(field, (_, datum))| push(field, datum));
            return Ok(());
        }
        self.offsets.clear();
        self.offsets.extend(tuple.iter().map(|(offset, _)| offset));
        let found = layout.fields.iter().filter_map(|field| Some((field, tuple.at(*self.offsets.get(field.index)?)?)));
        found.for_each(|(field, datum)| push(field, datum));
        Ok(())
    }
}

/// What today's catalog says of a relation.
#[derive(Deserialize)]
struct Placement {
    snapshot: String,
    clock: i64,
    /// The relation's root, or itself; none if it has been dropped.
    root: Option<u32>,
    name: Option<TableName>,
    /// The root's columns, in order.
    columns: Vec<String>,
    primary_key: Vec<String>,
    /// The columns of the root's identity index, in its order.
    key_columns: Vec<KeyColumn>,
    /// The generated columns of the relation's identity index.
    generated_identity: Vec<String>,
    /// The publication names it.
    listed: bool,
    uniqueness: Vec<i64>,
}

#[derive(Deserialize)]
struct KeyColumn {
    name: String,
    default: Option<String>,
}

/// SQL that is true if attribute `a` is a key column of index `i`, and not merely included in it.
pub const IN_INDEX: &str = "a.attrelid = i.indrelid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])";

#[derive(Default)]
pub struct Resolver {
    types: Types,
    /// Each layout in use, so that partitions and repeated descriptions share one allocation.
    tables: HashMap<TableId, Vec<Arc<Table>>>,
}

impl Resolver {
    /// The layout of `relation` for transaction `xid`, or for a copy if there is none.
    pub async fn resolve(
        &mut self,
        server: &Server,
        sql: &mut Connection,
        relation: &Relation,
        xid: Option<u32>,
    ) -> Outcome<Layout> {
        let placement = place(server, sql, relation.id, xid).await?;
        let root = match (placement.root, placement.name.clone()) {
            (Some(root), Some(name)) if root != relation.id => {
                server.lineage.lock().saw(relation, root);
                Some((root, name))
            }
            (Some(_), _) => None,
            (None, _) => partition::former_root(server, relation.id).await,
        };
        let mut breaks = Vec::new();
        if root.is_none() && !placement.listed && xid.is_some() {
            breaks = partition::possible_roots(server, sql, relation).await?;
        }
        let partition = root.is_some();
        let (id, name) = root.unwrap_or_else(|| (relation.id, relation.name.clone()));
        // A partition that has since left its table must still have the table's key.
        let key_columns = match placement.root {
            found if partition && found != Some(id) => place(server, sql, id, None).await?.key_columns,
            _ => placement.key_columns,
        };
        let id = TableId(id.into());

        let sent = |name: &String| relation.columns.iter().any(|column| column.name == *name);
        if let Some(column) = placement.generated_identity.iter().find(|name| !relation.full && !sent(name)) {
            breaks.push((
                id,
                Error::needs_copy(format!("the key of {name} has the generated column {column}, which is not sent")),
            ));
        }
        // Part of a key is no key.
        let primary_key = if placement.primary_key.iter().all(sent) { &placement.primary_key[..] } else { &[] };
        let (described, composites) = self.types.describe(sql, &relation.columns, xid).await?;
        let mut columns = Vec::new();
        for (index, (attribute, (mut column, shape))) in relation.columns.iter().zip(described).enumerate() {
            column.key = if relation.full { primary_key.contains(&column.name) } else { attribute.identity };
            if let Some((rank, known)) = (0..).zip(&key_columns).find(|(_, known)| known.name == column.name) {
                (column.declared.key_rank, column.declared.default) = (rank, known.default.clone());
            }
            columns.push((column, Field { index, identity: attribute.identity, shape }));
        }
        if partition {
            let rank = |name: &String| placement.columns.iter().position(|known| known == name).unwrap_or(usize::MAX);
            columns.sort_by_cached_key(|(column, _)| rank(&column.name));
        }
        let (columns, fields): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let reordered = !fields.is_sorted_by_key(|field| field.index);
        let table = self
            .share(Table { uniqueness: placement.root.map(|_| placement.uniqueness), ..Table::new(id, name, columns) });
        Ok(Layout { table, fields, partition, breaks, composites, read_micros: placement.clock, reordered })
    }

    /// The next layouts are to have the enums' labels of today.
    pub fn forget_types(&mut self) {
        self.types = Types::default();
    }

    fn share(&mut self, table: Table) -> Arc<Table> {
        let layouts = self.tables.entry(table.id).or_default();
        if let Some(known) = layouts.iter().find(|known| ***known == table) {
            return known.clone();
        }
        layouts.retain(|layout| Arc::strong_count(layout) > 1);
        let table = Arc::new(table);
        layouts.push(table.clone());
        table
    }
}

/// A commit reaches the stream before it is visible, so this waits until the catalog shows what `xid` did.
async fn place(server: &Server, sql: &mut Connection, relation: u32, xid: Option<u32>) -> Outcome<Placement> {
    // Given the table's OID, `pg_get_expr` would wait for a lock on it.
    let query = format!(
        "SELECT pg_current_snapshot()::text AS snapshot, {CLOCK} AS clock, root.oid::int8 AS root,
                (SELECT json_build_object('schema', nspname, 'table', root.relname)
                 FROM pg_namespace WHERE oid = root.relnamespace) AS name,
                ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = root.oid AND attnum > 0 ORDER BY attnum) AS columns,
                ARRAY(SELECT attname FROM pg_index i JOIN pg_attribute a ON {IN_INDEX}
                      WHERE indrelid = root.oid AND indisprimary AND indimmediate) AS primary_key,
                ARRAY(SELECT json_build_object('name', attname, 'default', pg_get_expr(adbin, 0))
                      FROM pg_index i JOIN pg_attribute a ON {IN_INDEX}
                      LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum AND attgenerated = ''
                      WHERE indrelid = root.oid
                        AND CASE root.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
                      ORDER BY array_position(indkey::int2[], attnum)) AS key_columns,
                ARRAY(SELECT attname FROM pg_index i JOIN pg_attribute a ON {IN_INDEX}
                      WHERE indrelid = c.oid AND attgenerated <> ''
                        AND CASE c.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END) AS generated_identity,
                EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
                        WHERE prrelid = c.oid AND pubname = $2) AS listed,
                ARRAY(SELECT {UNIQUENESS} FROM pg_index i WHERE indrelid = root.oid AND indisunique ORDER BY 1) AS uniqueness
         FROM (SELECT) always
         LEFT JOIN pg_class c ON c.oid = $1
         LEFT JOIN pg_class root ON root.oid = coalesce(pg_partition_root(c.oid), c.oid)"
    );
    let (publication, deadline) = (server.publication(sql), Instant::now() + VISIBILITY_DEADLINE);
    loop {
        let placement: Placement = sql.one(&query, &[&relation.to_string(), &publication]).await?;
        let Some(xid) = xid.filter(|&xid| is_running(&placement.snapshot, xid)) else { return Ok(placement) };
        if Instant::now() >= deadline {
            let cause = format!("transaction {xid} is in the log and does not become visible");
            return Err(Error::new(ErrorKind::Unavailable, cause, "check the server's synchronous standbys").into());
        }
        sleep(Duration::from_millis(2)).await;
    }
}

/// Whether `xid` is `other` or was assigned after it. Transaction ids wrap around.
pub fn is_at_or_after(xid: u32, other: u32) -> bool {
    xid.wrapping_sub(other).cast_signed() >= 0
}

/// The transactions that a snapshot does not show. It has the form `xmin:xmax:running,running`, and its ids carry an
/// epoch in their high half.
pub fn hidden_ids(snapshot: &str) -> Vec<RangeInclusive<u64>> {
    let mut ids = snapshot.split([':', ',']).skip(1).filter_map(|id| id.parse::<u64>().ok()).map(|id| id as u32);
    let later = ids.next().map(u64::from).map(|xmax| (xmax, xmax + (1 << 31) - 1));
    let wrapped = later.and_then(|(_, last)| Some(0..=last.checked_sub(1 << 32)?));
    let running = ids.map(|id| id.into()..=id.into());
    later.map(|(first, last)| first..=last).into_iter().chain(wrapped).chain(running).collect()
}

fn is_running(snapshot: &str, xid: u32) -> bool {
    hidden_ids(snapshot).iter().any(|ids| ids.contains(&xid.into()))
}
