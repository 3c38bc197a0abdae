//! Reads tables through sessions whose snapshots all show them as they were at one known position.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mysql_async::prelude::Queryable;
use tokio::time::timeout;

use super::server::{Facts, Server};
use super::{catalog, description, place, selection};
use crate::change::{Position, Table, TableId, TableName, Value, View};
use crate::client::mysql::fault::{Fault, Outcome, code, lost};
use crate::client::mysql::{Connection, quote_name, quote_table};
use crate::error::{Error, ErrorKind, Result};
use crate::source::readers::{Outlet, PATIENCE, Readers, Session, Thread, hire};
use crate::source::scan::{Keys, Order, Route, Scan};
use crate::source::{Chunks, CopyRequest, TableCopy};

const BEGIN: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
/// How often it tries for a moment in which nothing commits, before it takes a lock.
const QUIET_TRIES: u32 = 50;

struct Reader {
    server: Arc<Server>,
    sql: Connection,
}

impl Reader {
    async fn connect(server: Arc<Server>) -> Result<Self> {
        let mut sql = server.connect().await?;
        let (seconds, limit) = (PATIENCE.as_secs(), if sql.is_mariadb { "statement" } else { "execution" });
        let setup = format!(
            "SET wait_timeout = {seconds}, net_write_timeout = {seconds}, max_{limit}_time = 0, lock_wait_timeout = 2;
             SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        );
        sql.rows(&setup).await.map_err(|fault| fault.error)?;
        Ok(Self { server, sql })
    }
}

fn scan_of(table: Table, route: Route) -> Scan<()> {
    let (from, values) = (quote_table(&table.name), table.columns.iter().map(selection::selected).collect());
    Scan { table: Arc::new(table), parsing: (), from, values, filter: "true".to_owned(), route }
}

pub async fn copy(server: &Arc<Server>, request: CopyRequest) -> Result<TableCopy> {
    let (facts, mut names, mut bytes) = (server.facts().await?, Vec::new(), 0);
    for table in &request.tables {
        let name = catalog::name_of(server, *table).await?;
        bytes += description::size(server, &name).await?.bytes;
        names.push(name);
    }
    let mut leader = Reader::connect(server.clone()).await?;
    let mut others: Vec<(Reader, Thread)> = hire(bytes, usize::MAX, || Reader::connect(server.clone())).await?;
    let mut sessions: Vec<_> = [&mut leader].into_iter().chain(others.iter_mut().map(|(it, _)| it)).collect();
    let position = synchronize(server, &facts, &names, &mut sessions).await.map_err(|fault| fault.error)?;

    let mut scans = Vec::new();
    for name in &names {
        // The lock keeps the layout from changing. A table rebuilt since the snapshot refuses to be read.
        let touch = format!("SELECT 1 FROM {} LIMIT 1", quote_table(name));
        let mut has_rows = false;
        for session in &mut sessions {
            has_rows = !session.sql.rows(&touch).await.map_err(|fault| server.explain(fault.error))?.is_empty();
        }
        let table = description::complete(server, name).await?.ok_or_else(|| catalog::dropped(name))?;
        let order = description::order(server, &table).await?;
        let after = request.after.as_ref().map(|after| Order::resume(order.as_ref(), after, name)).transpose()?;
        let route = match order {
            _ if !has_rows => Route::Parts(Vec::new()),
            Some(order) => Route::Ordered(order, after),
            None => Route::whole(),
        };
        if has_rows {
            description::size(server, name).await?.check(name)?;
        }
        scans.push(scan_of(table, route));
    }
    let tables = scans.iter().map(|scan| scan.table.clone()).collect();
    Ok(TableCopy { view: View::at(position), tables, chunks: Box::new(Readers::start(leader, others, scans)) })
}

/// Begins the sessions' transactions, and gives the position up to which they show every change to the tables.
async fn synchronize(
    server: &Server,
    facts: &Facts,
    names: &[TableName],
    sessions: &mut [&mut Reader],
) -> Outcome<Position> {
    let mut sql = server.connect().await?;
    for _ in 0..QUIET_TRIES {
        if let Some(position) = begin_unless_busy(&mut sql, facts, sessions).await? {
            sql.close().await;
            return Ok(position);
        }
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
    // Writers may keep a read lock waiting for ever. A write lock goes ahead of them, and has to wait for readers too.
    let lock = |mode| {
        let tables = Vec::from_iter(names.iter().map(|name| format!("{} {mode}", quote_table(name)))).join(",");
        format!("SET lock_wait_timeout = 1; LOCK TABLES {tables}")
    };
    let mut locked = sql.rows(&lock("READ")).await;
    if locked.as_ref().is_err_and(|fault| fault.code == Some(code::LOCK_TIMEOUT)) {
        locked = sql.rows(&lock("WRITE")).await;
    }
    locked.map_err(|Fault { error, .. }| {
        let cause = format!("the server is busy, so the copy needs a moment's lock: {}", error.cause());
        let grant = server.lock_grant();
        // Without the privilege it can still wait for a quiet moment.
        Error::new(
            ErrorKind::Unavailable,
            cause,
            if error.kind() == ErrorKind::Denied { &grant } else { error.remedy() },
        )
    })?;
    for session in sessions {
        session.sql.rows(BEGIN).await?;
    }
    let position = place::status_through(&mut sql, facts).await?.0.position();
    sql.close().await;
    Ok(position)
}

/// None if a commit may have been under way.
async fn begin_unless_busy(
    sql: &mut Connection,
    facts: &Facts,
    sessions: &mut [&mut Reader],
) -> Outcome<Option<Position>> {
    let (before, mut is_quiet) = (place::status_through(sql, facts).await?.0, true);
    // A commit is in the log before it shows. For all that time MySQL counts it as the owner of a GTID, or as anonymous.
    if !facts.is_mariadb {
        let anonymous = sql.one("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'").await?.number(1);
        if anonymous != Some(0_u64) || !sql.one("SELECT @@GLOBAL.gtid_owned").await?.text(0).is_empty() {
            return Ok(None);
        }
    }
    for session in sessions {
        // MariaDB says where its snapshot lies.
        let ask = if facts.is_mariadb { "; SHOW STATUS LIKE 'binlog_snapshot_position'" } else { "" };
        let shown = session.sql.one(&format!("{BEGIN}{ask}")).await?;
        is_quiet &= !facts.is_mariadb || shown.number(1) == Some(before.offset);
    }
    let after = place::status_through(sql, facts).await?.0;
    let place = |it: &place::Place| (it.file.clone(), it.offset, it.position());
    Ok((is_quiet && place(&before) == place(&after)).then(|| after.position()))
}

pub async fn scan(
    server: &Arc<Server>,
    name: &TableName,
    keys: Option<Keys<'_>>,
) -> Result<Option<(Arc<Table>, Box<dyn Chunks>)>> {
    let Some(table) = catalog::layout(server, name).await? else { return Ok(None) };
    let route = keys.map_or_else(Route::whole, |keys| Route::by_keys(keys, &table, false, quote_name));
    let (scan, bytes) =
        (scan_of(table, route), if keys.is_some() { 0 } else { description::size(server, name).await?.bytes });
    let others = hire(bytes, 1, || Reader::connect(server.clone())).await?;
    let table = scan.table.clone();
    Ok(Some((table, Box::new(Readers::start(Reader::connect(server.clone()).await?, others, vec![scan])))))
}

pub async fn estimate(server: &Server, table: TableId) -> Result<u64> {
    let name = catalog::name_of(server, table).await?;
    if server
        .rows(&format!("SELECT 1 FROM {} WHERE EXISTS (SELECT * FROM {0}) LIMIT 1", quote_table(&name)))
        .await?
        .is_empty()
    {
        return Ok(0);
    }
    let size = description::size(server, &name).await?;
    size.check(&name).map(|()| size.rows.max(1))
}

pub async fn locate(server: &Server, keys: Keys<'_>, bookmarks: &[&str]) -> Result<Vec<usize>> {
    let (Some(first), mut places) = (keys.first(), Vec::new()) else { return Ok(Vec::new()) };
    let name = &first.table().name;
    let table = catalog::layout(server, name).await?.ok_or_else(|| catalog::dropped(name))?;
    for query in Order::locating(description::order(server, &table).await?.as_ref(), keys, bookmarks)? {
        let row = server.one(&query).await?;
        places.extend((0..row.0.len()).filter_map(|index| row.number::<usize>(index)));
    }
    Ok(places)
}

#[async_trait]
impl Session for Reader {
    type Parsing = ();
    type Server = Server;

    fn server(&self) -> Arc<Server> {
        self.server.clone()
    }

    async fn read(&mut self, sql: &str, outlet: &mut Outlet<()>) -> Result<()> {
        let (table, failed) = (outlet.scan.table.clone(), |error| Fault::from(error).error);
        let late = |_| lost("the server did not answer in time");
        let mut rows = timeout(PATIENCE, self.sql.conn.query_iter(sql)).await.map_err(late)?.map_err(failed)?;
        loop {
            let fill = async {
                while let Some(row) = rows.next().await.map_err(failed)? {
                    outlet.row.clear();
                    for (index, column) in table.columns.iter().enumerate() {
                        let pushed = match row.as_ref(index) {
                            Some(mysql_async::Value::Bytes(text)) => selection::push(column, text, &mut outlet.row),
                            _ => {
                                outlet.row.push(Value::Null);
                                Some(())
                            }
                        };
                        let cause = || format!("a value in column {} of {table} cannot be read", column.name);
                        pushed.ok_or_else(|| Error::data(cause(), "exclude the table"))?;
                    }
                    if !outlet.push()? {
                        return Ok::<_, Error>(true);
                    }
                }
                Ok(false)
            };
            if !timeout(PATIENCE, fill).await.map_err(late)?? {
                return rows.drop_result().await.map_err(failed);
            }
            outlet.flush().await?;
        }
    }

    /// Whoever waits for an exclusive lock holds up a newcomer.
    async fn is_in_the_way(server: &Server, scan: &Scan<()>) -> Result<bool> {
        let probe = format!("SELECT 1 FROM {} LIMIT 0", scan.from);
        timeout(Duration::from_secs(2), server.rows(&probe)).await.map_or(Ok(true), |rows| rows.map(|_| false))
    }

    async fn finish(self) {
        self.sql.close().await;
    }
}
