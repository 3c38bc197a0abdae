//! Partitions appear under their root. The log names only the partition, and says nothing of ATTACH, DETACH or DROP,
//! so this holds the questions that the catalog must answer instead. Where it cannot, the table is reported broken.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::catalog::{Node, Tree, schema_members};
use super::pgoutput::Relation;
use super::server::Server;
use crate::change::{TableId, TableName};
use crate::client::postgres::fault::{Outcome, state};
use crate::client::postgres::wire::{Connection, array};
use crate::error::Error;

/// The runtime audits about once a second.
const FIRST_AUDIT_DEADLINE: Duration = Duration::from_secs(3);
/// Rows that a table had when it was attached lie at the start of its heap.
const ROWS_EXAMINED: usize = 10_000;

/// What audits and streams tell each other about tables that the catalog may have forgotten.
#[derive(Default)]
pub struct Lineage {
    /// Every table that a capture has named.
    captured: HashSet<u32>,
    /// The root of every partition that a capture has named.
    roots: HashMap<u32, (u32, TableName)>,
    /// By root, the partitions whose rows were streamed. One may come and go between two audits.
    streamed: HashMap<u32, BTreeMap<u32, TableName>>,
}

impl Lineage {
    /// Whether no capture is known.
    pub fn is_empty(&self) -> bool {
        self.captured.is_empty()
    }

    pub fn learn(&mut self, root: u32, name: &TableName, partitions: impl Iterator<Item = u32>) {
        self.captured.insert(root);
        self.roots.extend(partitions.map(|partition| (partition, (root, name.clone()))));
    }

    pub fn saw(&mut self, partition: &Relation, root: u32) {
        self.streamed.entry(root).or_default().insert(partition.id, partition.name.clone());
    }

    pub fn streamed(&self) -> HashMap<u32, BTreeMap<u32, TableName>> {
        self.streamed.clone()
    }

    /// A new capture is not answerable for partitions that left before it.
    pub fn forget_departed(&mut self, tree: &Tree) {
        if let Some(streamed) = self.streamed.get_mut(&tree.root.id) {
            streamed.retain(|id, _| tree.partitions.contains_key(id));
        }
    }
}

/// The root that a dropped relation had. After a restart only the stored captures know, and an audit brings them.
pub async fn former_root(server: &Server, relation: u32) -> Option<(u32, TableName)> {
    let deadline = Instant::now() + FIRST_AUDIT_DEADLINE;
    while server.lineage.lock().is_empty() && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
    server.lineage.lock().roots.get(&relation).cloned()
}

/// A relation that the publication does not cover now, and that was never captured, was in the stream as a
/// partition. Gives the published tables that it can have belonged to: those with its columns.
pub async fn possible_roots(
    server: &Server,
    sql: &mut Connection,
    relation: &Relation,
) -> Outcome<Vec<(TableId, Error)>> {
    #[derive(Deserialize)]
    struct Root {
        id: u64,
        #[serde(flatten)]
        name: TableName,
    }
    if server.lineage.lock().captured.contains(&relation.id) {
        return Ok(Vec::new());
    }
    let query = format!(
        "SELECT c.oid::int8 AS id, nspname AS schema, relname AS table
         FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
         JOIN pg_namespace n ON n.oid = relnamespace
         WHERE pubname = $1 AND NOT pubviaroot AND relkind = 'p'
           AND NOT EXISTS (SELECT FROM {} s WHERE pnpubid = p.oid)
           AND $2::jsonb <@ (SELECT jsonb_agg(attname) FROM pg_attribute WHERE attrelid = c.oid)
           AND $2::jsonb @> (SELECT jsonb_agg(attname) FROM pg_attribute
                             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '')",
        schema_members(sql)
    );
    let columns: serde_json::Value = relation.columns.iter().map(|column| column.name.as_str()).collect();
    let roots: Vec<Root> = sql.query(&query, &[&server.publication(sql), &columns.to_string()]).await?;
    Ok(roots.into_iter().map(|root| (TableId(root.id), departed(&relation.name, &root.name))).collect())
}

pub fn departed(partition: &TableName, root: &TableName) -> Error {
    Error::needs_copy(format!(
        "partition {partition} of {root} was detached or dropped, and the log has no deletes for its rows"
    ))
}

/// A partition of `root` that transaction `xid` left alone when it truncated `truncated`.
///
/// One that joined later does not count, unless the stream has `met` it already.
pub async fn spared_by_truncate(
    sql: &mut Connection,
    root: TableId,
    truncated: &[u32],
    xid: u32,
    met: impl Fn(u32) -> bool,
) -> Outcome<Option<String>> {
    #[derive(Deserialize)]
    struct Leaf {
        id: u32,
        name: String,
        later: bool,
    }
    let query = "
        WITH RECURSIVE tree(id, later) AS (
            SELECT $1::oid, false
            UNION ALL
            SELECT inhrelid, later OR age(i.xmin) BETWEEN 0 AND age($3::xid)
            FROM tree JOIN pg_inherits i ON inhparent = id WHERE inhrelid <> ALL ($2::oid[]))
        SELECT id::int8, id::regclass::text AS name, later FROM tree JOIN pg_class c ON c.oid = id WHERE relkind <> 'p'";
    let leaves: Vec<Leaf> = sql.query(query, &[&root.0.to_string(), &array(truncated), &xid.to_string()]).await?;
    Ok(leaves.into_iter().find(|leaf| !leaf.later || met(leaf.id)).map(|leaf| leaf.name))
}

/// Whether a new partition may hold rows that the log does not have under its root. If it is not `covered` by the
/// publication from the moment that it joined, any row may be one.
pub async fn brought_rows(sql: &mut Connection, partition: &Node, covered: bool) -> Outcome<bool> {
    #[derive(Deserialize)]
    struct Answer {
        yes: bool,
    }
    let id = partition.id.to_string();
    // ATTACH rewrites the catalog row of every column but the system ones. CREATE TABLE … PARTITION OF writes all at once.
    let born_there = "
        SELECT EXISTS (SELECT FROM pg_attribute a JOIN pg_attribute system USING (attrelid)
                       WHERE attrelid = $1 AND a.attnum > 0 AND system.attnum = -1
                         AND a.xmin = system.xmin AND a.cmin = system.cmin) AS yes";
    if covered && sql.one::<Answer>(born_there, &[&id]).await?.yes {
        return Ok(false);
    }
    // Ids order the rows against the ATTACH only if its transaction is no older than the table.
    let older_rows = format!(
        "SELECT EXISTS (
            SELECT FROM (SELECT xmin AS writer, cmin AS command FROM {} LIMIT {ROWS_EXAMINED}) r,
                        pg_inherits i JOIN pg_attribute system ON attrelid = inhrelid AND attnum = -1
            WHERE inhrelid = $1
              AND (NOT $2 OR age(system.xmin) < age(i.xmin) OR age(writer) NOT BETWEEN 0 AND age(i.xmin)
                   OR writer = i.xmin AND command::text::int8 < i.cmin::text::int8)) AS yes",
        partition.quoted()
    );
    match sql.one::<Answer>(&older_rows, &[&id, &covered.to_string()]).await {
        Err(fault) if fault.is(state::NO_PRIVILEGE) => Ok(true),
        answer => Ok(answer?.yes),
    }
}
