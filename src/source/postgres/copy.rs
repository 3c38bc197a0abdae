//! Reads tables under one snapshot, which further sessions share, as the stream would show their rows.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryFutureExt;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::catalog::{Survey, Tree};
use super::description::{layout, order, size};
use super::layout::{Field, hidden_ids};
use super::server::{Server, head};
use super::value::Parser;
use crate::change::{Table, TableId, TableName, Value, View};
use crate::client::postgres::fault::{Fault, Outcome, Step, garbled};
use crate::client::postgres::wire::{Connection, Values, array};
use crate::error::{Error, ErrorKind, Result};
use crate::source::readers::{Outlet, PATIENCE, RANGE_BYTES, Readers, Session, hire};
use crate::source::scan::{Keys, Order, Route, Scan};
use crate::source::{Chunks, CopyRequest, TableCopy};

const WRITERS_DEADLINE: Duration = Duration::from_secs(15);

struct Reader {
    server: Arc<Server>,
    sql: Connection,
    /// It belongs to the thread that the server's kept connections do.
    is_leader: bool,
}

/// Each column's type, and the query that says whether anyone waits for the leader's lock.
struct Parsing(Vec<Field>, String);

fn source_of(tree: &Tree) -> String {
    format!("{}{}", if tree.root.is_partitioned() { "" } else { "ONLY " }, tree.root.quoted())
}

fn relations(tree: &Tree) -> impl Iterator<Item = u32> {
    [tree.root.id].into_iter().chain(tree.partitions.keys().copied())
}

/// The lock comes before the snapshot, to which a table rewritten in between would look empty.
fn beginning(snapshot: Option<&str>, tables: &str) -> String {
    let snapshot = snapshot.map(|it| format!("SET TRANSACTION SNAPSHOT {};", escape_literal(it))).unwrap_or_default();
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {snapshot} SET LOCAL lock_timeout = '2s';
         SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = {};
         SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL jit = off; LOCK TABLE {tables} IN ACCESS SHARE MODE",
        PATIENCE.as_millis()
    )
}

/// What is wanted of the tables.
enum Wanted<'a> {
    Copy(Option<&'a str>),
    Look(Option<Keys<'a>>),
}

async fn open(server: &Arc<Server>, ids: &[TableId], wanted: Wanted<'_>) -> Outcome<TableCopy> {
    let mut sql = server.sql().await?.into_connection();
    let named = |survey: &Survey| ids.iter().map(|id| survey.require(*id).map(source_of)).collect::<Result<Vec<_>>>();
    let survey = Survey::take(server, &mut sql, Some(ids)).await?;
    let names = named(&survey)?;
    // The first pass has waited for the commits that do not come as changes.
    if matches!(wanted, Wanted::Copy(None)) {
        outwait_committers(&mut sql, &survey).await?;
    }
    let export = "SELECT pg_current_snapshot(), pg_export_snapshot(), pg_backend_pid()";
    let taken = sql.execute(Step::Copy, &format!("{}; {export}", beginning(None, &names.join(",")))).await?;
    let [snapshot, exported, pid] = &taken[..] else { return Err(garbled("no snapshot").into()) };
    let survey = Survey::take(server, &mut sql, Some(ids)).await?;
    if named(&survey)? != names {
        return Err(Error::new(ErrorKind::Unavailable, "a table was just renamed", "try again").into());
    }

    let (mut scans, mut bytes) = (Vec::new(), 0);
    for (id, from) in ids.iter().zip(&names) {
        let tree = survey.require(*id)?;
        let ((layout, filter), size) = (layout(server, &mut sql, &survey, tree).await?, size(&mut sql, tree).await?);
        let (table, width) = (layout.table, RANGE_BYTES as u64 / size.page_bytes);
        let pages = || {
            let part =
                |start: u64| format!("ctid >= '({start},0)' AND ctid < '({},0)'", (start + width).min(size.pages));
            Route::Parts((0..size.pages).step_by(width as usize).map(part).collect())
        };
        let route = match wanted {
            Wanted::Look(Some(keys)) => Route::by_keys(keys, &table, true, escape_identifier),
            Wanted::Look(None) => pages(),
            Wanted::Copy(after) => {
                let order = order(&mut sql, &table).await?;
                let after = after.map(|after| Order::resume(order.as_ref(), after, &table.name)).transpose()?;
                order.map_or_else(pages, |order| Route::Ordered(order, after))
            }
        };
        bytes += if matches!(wanted, Wanted::Look(Some(_))) { 0 } else { size.bytes };
        let values = table.columns.iter().map(|column| escape_identifier(&column.name)).collect();
        let waiters = format!(
            "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND relation = ANY ('{}') AND {pid} = ANY (pg_blocking_pids(pid)))",
            array(relations(tree))
        );
        let parsing = Parsing(layout.fields, waiters);
        scans.push(Scan { table, parsing, from: from.clone(), values, filter, route });
    }
    let join = || {
        let (server, begin) = (server.clone(), beginning(Some(exported), &names.join(",")));
        async move {
            let mut sql = server.connect(super::Purpose::Sql).await.map_err(Fault::into_error)?;
            sql.execute(Step::Copy, &begin).await.map_err(Fault::into_error)?;
            Ok(Reader { server, sql, is_leader: false })
        }
    };
    let view = async {
        let Wanted::Copy(_) = wanted else { return Ok(View::default()) };
        Ok(View { position: head(&mut *server.sql().await?).await?.position, hidden: hidden_ids(snapshot) })
    };
    let (others, view) = tokio::try_join!(hire(bytes, usize::MAX, join).map_err(Fault::from), view)?;
    let tables = scans.iter().map(|scan| scan.table.clone()).collect();
    let leader = Reader { server: server.clone(), sql, is_leader: true };
    Ok(TableCopy { view, tables, chunks: Box::new(Readers::start(leader, others, scans)) })
}

pub async fn copy(server: &Arc<Server>, request: CopyRequest) -> Outcome<TableCopy> {
    open(server, &request.tables, Wanted::Copy(request.after.as_deref())).await
}

pub async fn scan(
    server: &Arc<Server>,
    name: &TableName,
    keys: Option<Keys<'_>>,
) -> Outcome<Option<(Arc<Table>, Box<dyn Chunks>)>> {
    let quoted = format!("{}.{}", escape_identifier(&name.schema), escape_identifier(&name.table));
    let find = format!("SELECT to_regclass({})::oid", escape_literal(&quoted));
    let Ok(id) = server.sql().await?.execute(Step::Copy, &find).await?.concat().parse() else { return Ok(None) };
    let TableCopy { mut tables, chunks, .. } = open(server, &[TableId(id)], Wanted::Look(keys)).await?;
    Ok(tables.pop().map(|table| (table, chunks)))
}

/// A commit is in the log before it is visible, and keeps its locks until then. So this waits for all who are writing
/// to the tables now, except those who are known not to have asked for their commit yet.
async fn outwait_committers(sql: &mut Connection, survey: &Survey) -> Outcome<()> {
    #[derive(Deserialize)]
    struct Writer {
        id: String,
        pid: Option<i32>,
        table: String,
    }
    let query = "SELECT virtualtransaction AS id, pid, relation::regclass::text AS table
                 FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
                 WHERE granted AND mode = 'RowExclusiveLock' AND relation = ANY ($1::oid[])
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                   AND coalesce(state, '') NOT LIKE 'idle in transaction%'";
    let (tables, deadline) = (array(survey.trees.values().flat_map(relations)), Instant::now() + WRITERS_DEADLINE);
    let mut awaited: Vec<Writer> = sql.query(query, &[&tables]).await?;
    while let Some(Writer { pid, table, .. }) = awaited.first() {
        if Instant::now() >= deadline {
            let who = pid.map_or("a prepared transaction".to_owned(), |pid| format!("backend {pid}"));
            let cause = format!("the copy waits for {who}, which has written to {table} and not finished");
            let remedy = "wait for it or end it, and check the server's synchronous standbys; with GRANT pg_read_all_stats, idle transactions are not waited for";
            return Err(Error::new(ErrorKind::Unavailable, cause, remedy).into());
        }
        sleep(Duration::from_millis(10)).await;
        let still: Vec<Writer> = sql.query(query, &[&tables]).await?;
        awaited.retain(|writer| still.iter().any(|other| other.id == writer.id));
    }
    Ok(())
}

pub async fn estimate(server: &Server, table: TableId) -> Outcome<u64> {
    let sql = &mut *server.sql().await?;
    let survey = Survey::take(server, sql, Some(&[table])).await?;
    let tree = survey.require(table)?;
    // The planner scales its statistics by the table's size, and makes a guess where it has none.
    let query = format!("SELECT * FROM {}", source_of(tree));
    let explain = format!("SET LOCAL lock_timeout = '2s'; EXPLAIN (FORMAT JSON) {query}");
    let plan = sql
        .execute(Step::Copy, &explain)
        .await
        .map_err(|fault| fault.about_reading(&tree.root.quoted(), &server.role()))?;
    let plan: serde_json::Value = serde_json::from_str(&plan.concat()).unwrap_or_default();
    let has_rows = sql.execute(Step::Copy, &format!("SELECT EXISTS ({query})")).await?.concat() == "t";
    Ok(if has_rows { plan[0]["Plan"]["Plan Rows"].as_f64().map_or(1, |rows| (rows as u64).max(1)) } else { 0 })
}

pub async fn locate(server: &Server, keys: Keys<'_>, bookmarks: &[&str]) -> Outcome<Vec<usize>> {
    let (Some(first), sql, mut places) = (keys.first(), &mut *server.sql().await?, Vec::new()) else {
        return Ok(vec![]);
    };
    for query in Order::locating(order(sql, first.table()).await?.as_ref(), keys, bookmarks)? {
        places.extend(sql.execute(Step::Query, &query).await?.iter().filter_map(|place| place.parse::<usize>().ok()));
    }
    Ok(places)
}

#[async_trait]
impl Session for Reader {
    type Parsing = Parsing;
    type Server = Server;

    fn server(&self) -> Arc<Server> {
        self.server.clone()
    }

    async fn read(&mut self, sql: &str, outlet: &mut Outlet<Parsing>) -> Result<()> {
        let (scan, mut parser) = (outlet.scan.clone(), Parser::default());
        let patience = std::mem::replace(&mut self.sql.inbox.patience, PATIENCE);
        self.sql.ask(sql).await?;
        loop {
            let take = |values: Values<'_>| {
                outlet.row.clear();
                for (field, value) in scan.parsing.0.iter().zip(values) {
                    match value {
                        Some(text) => parser.push(&field.shape, text, &mut outlet.row),
                        None => outlet.row.push(Value::Null),
                    }
                }
                outlet.push()
            };
            if !self.sql.take_rows(Step::Copy, take).await.map_err(Fault::into_error)? {
                self.sql.inbox.patience = patience;
                return Ok(());
            }
            outlet.flush().await?;
        }
    }

    async fn is_in_the_way(server: &Server, scan: &Scan<Parsing>) -> Result<bool> {
        let ask = async { server.sql().await?.execute(Step::Query, &scan.parsing.1).await };
        Ok(ask.await.map_err(Fault::into_error)?.concat() == "t")
    }

    async fn finish(mut self) {
        match self.sql.execute(Step::Query, "COMMIT").await {
            Ok(_) if self.is_leader => self.server.keep(self.sql),
            _ => self.sql.close().await,
        }
    }
}
