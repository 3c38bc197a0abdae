//! Reads a run of a table's rows from one snapshot, as the stream would show them.
//!
//! The server orders and compares the keys; we only hand back the last one. A table without a key is read by ctid.

use std::collections::BTreeMap;

use postgres_protocol::escape::escape_identifier;
use serde::{Deserialize, Serialize};

use super::catalog::{Node, Survey, Tree};
use super::layout::{IN_INDEX, Layout, Resolver};
use super::pgoutput::{Attribute, Relation};
use super::server::{Server, head};
use super::value::Parser;
use crate::change::{BlockBuilder, Op, RowBuf, Transaction, Value, Watermark};
use crate::client::postgres::fault::{Outcome, Step};
use crate::client::postgres::wire::{Connection, Values, array};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{Chunk, ChunkRequest};

/// A chunk ends with the row that takes it past this.
const CHUNK_BYTES: usize = 4 << 20;

/// Where a chunk ended.
#[derive(Serialize, Deserialize)]
struct Bookmark {
    /// What gives `after` its meaning: the key's columns, or the files that ctids point into.
    order: String,
    after: Vec<String>,
}

/// A column by which rows are ordered.
#[derive(Deserialize)]
struct SortColumn {
    /// Quoted, as are the others.
    name: String,
    type_name: String,
    /// The schema of its comparison operators. An extension's are not on our search path, and falling back on the
    /// built-in ones would disagree with ORDER BY.
    operators: String,
}

pub async fn copy_chunk(server: &Server, request: ChunkRequest) -> Outcome<Chunk> {
    let sql = &mut *server.sql().await?;
    let tables = Some(std::slice::from_ref(&request.table));
    let target = |root: &Node| format!("{}{}", if root.is_partitioned() { "" } else { "ONLY " }, root.quoted());
    let from = target(&Survey::take(server, sql, tables).await?.require(request.table)?.root);
    // The lock comes before the snapshot, to which a table rewritten in between would look empty.
    let begin = format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK TABLE {from} IN ACCESS SHARE MODE");
    sql.execute(Step::Copy, &begin).await?;
    let snapshot = sql.execute(Step::Query, "SELECT pg_current_snapshot()").await?.concat();
    let survey = Survey::take(server, sql, tables).await?;
    let tree = survey.require(request.table)?;
    if target(&tree.root) != from {
        return Err(
            Error::new(ErrorKind::Unavailable, format!("{} was just renamed", tree.root.name()), "try again").into()
        );
    }

    let mut found = None;
    if let Some((layout, filter)) = layout(server, sql, &survey, tree).await? {
        let mut scan = Scan::new(sql, tree, layout, &request).await?;
        scan.run(sql, &from, &filter).await?;
        found = Some(scan);
    }
    sql.execute(Step::Query, "COMMIT").await?;

    let end = head(sql).await?;
    let mut chunk = Chunk { blocks: Vec::new(), position: end.position, snapshot, next: None };
    if let Some(scan) = found.filter(|scan| !scan.rows.is_empty()) {
        chunk.next = scan.is_full().then(|| serde_json::to_string(&scan.bookmark).unwrap_or_default());
        let mut builder = BlockBuilder::new(Watermark::default());
        builder.begin(Transaction { position: end.position, commit_micros: end.time_micros, id: 0 })?;
        scan.rows.into_iter().try_for_each(|row| builder.push(Op::Read, &scan.layout.table, None, Some(&row)))?;
        builder.commit(end)?;
        chunk.blocks.extend(std::iter::from_fn(|| builder.flush()));
    }
    Ok(chunk)
}

/// The layout that the stream would show, and the condition that its rows meet. A table without partitions has none.
pub async fn layout(
    server: &Server,
    sql: &mut Connection,
    survey: &Survey,
    tree: &Tree,
) -> Outcome<Option<(Layout, String)>> {
    let Some(leaf) = tree.leaves().next() else { return Ok(None) };
    let (filter, listed) = published(sql, survey, tree).await?;
    let relation = describe(sql, survey, leaf, listed.as_deref()).await?;
    Ok(Some((Resolver::default().resolve(server, sql, &relation, None).await?, filter)))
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

struct Scan {
    layout: Layout,
    order: Vec<SortColumn>,
    /// For a table read by ctid, the pages of its largest partition.
    pages: Option<u64>,
    bookmark: Bookmark,
    max_rows: usize,
    rows: Vec<RowBuf>,
    bytes: usize,
    parser: Parser,
}

impl Scan {
    async fn new(sql: &mut Connection, tree: &Tree, layout: Layout, request: &ChunkRequest) -> Outcome<Self> {
        #[derive(Deserialize)]
        struct Size {
            pages: u64,
        }
        let query = "
            SELECT quote_ident(attname) AS name, format_type(atttypid, atttypmod) AS type_name,
                   opcnamespace::regnamespace::text AS operators
            FROM (SELECT * FROM pg_index WHERE indrelid = $1 AND indisvalid AND (indisprimary OR indisreplident)
                  ORDER BY indisprimary DESC LIMIT 1) i
            CROSS JOIN unnest(indkey::int2[], indclass::oid[]) WITH ORDINALITY k(number, class, rank)
            JOIN pg_attribute ON attrelid = indrelid AND attnum = number JOIN pg_opclass o ON o.oid = class
            ORDER BY rank";
        let mut order: Vec<SortColumn> = sql.query(query, &[&tree.root.id.to_string()]).await?;
        let mut meaning = order.iter().map(|column| format!("{} {},", column.name, column.type_name)).collect();
        let mut pages = None;
        if order.is_empty() {
            let query = "SELECT coalesce(max(pg_relation_size(id)), 0) / current_setting('block_size')::int8 AS pages
                         FROM unnest($1::oid[]) id";
            pages = Some(sql.one::<Size>(query, &[&array(tree.leaves().map(|leaf| leaf.id))]).await?.pages);
            meaning = array(tree.leaves().map(|leaf| leaf.file));
            order.extend([("ctid", "tid"), ("tableoid", "oid")].map(|(name, type_name)| SortColumn {
                name: name.to_owned(),
                type_name: type_name.to_owned(),
                operators: "pg_catalog".to_owned(),
            }));
        }
        let bookmark = match request.after.as_deref().map(serde_json::from_str::<Bookmark>) {
            None => Bookmark { order: meaning, after: Vec::new() },
            Some(Ok(bookmark)) if bookmark.order == meaning && bookmark.after.len() == order.len() => bookmark,
            Some(_) => {
                let cause = format!("{} was rewritten, or its key changed, while it was being copied", layout.table);
                return Err(Error::new(ErrorKind::NeedsCopy, cause, "copy the table again from its start").into());
            }
        };
        let max_rows = request.max_rows.max(1);
        Ok(Self { layout, order, pages, bookmark, max_rows, rows: Vec::new(), bytes: 0, parser: Parser::default() })
    }

    fn is_full(&self) -> bool {
        self.rows.len() >= self.max_rows || self.bytes >= CHUNK_BYTES
    }

    async fn run(&mut self, sql: &mut Connection, from: &str, filter: &str) -> Outcome<()> {
        let Some(pages) = self.pages else { return self.read(sql, from, filter).await };
        // Nothing is indexed by ctid, so the server sorts. Windows of pages keep that small.
        let page_of = |ctid: &String| ctid.strip_prefix('(')?.split_once(',')?.0.parse::<u64>().ok();
        let (mut start, mut width) = (self.bookmark.after.first().and_then(page_of).unwrap_or(0), 8);
        while start < pages && !self.is_full() {
            let end = pages.min(start + width);
            self.read(sql, from, &format!("{filter} AND ctid >= '({start},0)' AND ctid < '({end},0)'")).await?;
            (start, width) = (end, (width * 2).min(512));
        }
        Ok(())
    }

    /// The condition for rows after the bookmark, whose values are the parameters.
    fn beyond_bookmark(&self) -> String {
        let value = |index: usize, column: &SortColumn| format!("${}::{}", index + 1, column.type_name);
        let columns = || self.order.iter().enumerate();
        if self.bookmark.after.is_empty() {
            return "true".to_owned();
        }
        if columns().all(|(_, column)| column.operators == "pg_catalog") {
            let values: Vec<_> = columns().map(|(index, column)| value(index, column)).collect();
            return format!("({}) > ({})", self.sort_list(), values.join(", "));
        }
        columns().rev().fold("false".to_owned(), |rest, (index, column)| {
            let compare =
                |sign| format!("{} OPERATOR({}.{sign}) {}", column.name, column.operators, value(index, column));
            format!("{} AND ({} OR {rest})", compare(">="), compare(">"))
        })
    }

    fn sort_list(&self) -> String {
        self.order.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
    }

    async fn read(&mut self, sql: &mut Connection, from: &str, filter: &str) -> Outcome<()> {
        let order = self.sort_list();
        let columns: String =
            self.layout.table.columns.iter().map(|column| format!(", {}", escape_identifier(&column.name))).collect();
        let declare = format!(
            "DECLARE chunk NO SCROLL CURSOR FOR SELECT {order}{columns} FROM {from}
             WHERE {filter} AND {} ORDER BY {order} LIMIT {}",
            self.beyond_bookmark(),
            (self.max_rows - self.rows.len()).min(CHUNK_BYTES),
        );
        let parameters: Vec<&str> = self.bookmark.after.iter().map(String::as_str).collect();
        sql.each(Step::Copy, &declare, &parameters, |_| Ok(())).await?;
        while !self.is_full() {
            // As many as should still fit, judging by those so far, and at first only a few.
            let before = self.rows.len();
            let fitting = (CHUNK_BYTES - self.bytes) / (self.bytes / before.max(1)).max(1) + 1;
            let count = fitting.min(8 * before + 4);
            sql.each(Step::Copy, &format!("FETCH {count} FROM chunk"), &[], |values| self.take(values)).await?;
            if self.rows.len() < before + count {
                break;
            }
        }
        sql.execute(Step::Copy, "CLOSE chunk").await?;
        Ok(())
    }

    fn take(&mut self, mut values: Values<'_>) -> Result<()> {
        if self.is_full() {
            return Ok(());
        }
        self.bookmark.after.resize_with(self.order.len(), String::new);
        for (kept, value) in self.bookmark.after.iter_mut().zip(&mut values) {
            let not_text = |_| Error::data(format!("a key of {} is not UTF-8", self.layout.table), "exclude the table");
            str::from_utf8(value.unwrap_or_default()).map_err(not_text)?.clone_into(kept);
        }
        let mut row = RowBuf::new();
        self.bytes += size_of::<RowBuf>();
        for (field, value) in self.layout.fields.iter().zip(values) {
            self.bytes += size_of::<u64>() + value.map_or(0, <[u8]>::len);
            match value {
                Some(text) => self.parser.push(&field.shape, text, &mut row),
                None => row.push(Value::Null),
            }
        }
        self.rows.push(row);
        Ok(())
    }
}
