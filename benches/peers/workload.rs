//! The two backlogs: their tables, their changes and how many those are.

use std::process::Command;

use crate::server::{Engine, Server};
use crate::{Options, Result, host, mysql, process};

const ROWS_PER_BULK_TRANSACTION: u64 = 1_000;
/// Two updates, a delete and an insert.
const ROWS_PER_OLTP_TRANSACTION: u64 = 4;

#[derive(Clone, Copy)]
pub enum Workload {
    /// W1: inserts of about 200 bytes.
    Bulk { transactions: u64 },
    /// W2: sysbench's `oltp_write_only`.
    Oltp { transactions: u64, table_size: u64 },
}

impl Workload {
    pub fn bulk(options: &Options) -> Self {
        Self::Bulk { transactions: options.scaled(1_000) }
    }

    pub fn oltp(options: &Options) -> Self {
        Self::Oltp { transactions: options.scaled(100_000), table_size: options.scaled(25_000) }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Bulk { .. } => "W1, bulk inserts",
            Self::Oltp { .. } => "W2, small transactions",
        }
    }

    pub fn rows(self) -> u64 {
        match self {
            Self::Bulk { transactions } => transactions * ROWS_PER_BULK_TRANSACTION,
            Self::Oltp { transactions, .. } => transactions * ROWS_PER_OLTP_TRANSACTION,
        }
    }

    pub fn deletes(self) -> u64 {
        match self {
            Self::Bulk { .. } => 0,
            Self::Oltp { transactions, .. } => transactions,
        }
    }

    pub fn host_task(self) -> host::Task {
        match self {
            Self::Bulk { .. } => host::Task::Bulk,
            Self::Oltp { .. } => host::Task::Oltp,
        }
    }

    /// Makes the tables, and the rows that are there before the backlog.
    pub fn create(self, server: &Server) -> Result {
        let timestamp = if server.engine == Engine::MySql { "datetime(6)" } else { "timestamp" };
        match self {
            Self::Bulk { .. } => server.sql(&format!(
                "CREATE TABLE bulk (id bigint PRIMARY KEY, qty int NOT NULL, amount numeric(12,2) NOT NULL,
                    created {timestamp} NOT NULL, name varchar(64) NOT NULL, payload varchar(255) NOT NULL)"
            )),
            Self::Oltp { table_size, .. } => process::run(sysbench(server, table_size)?.arg("prepare")),
        }
        .map(drop)
    }

    pub fn write(self, server: &Server) -> Result {
        match self {
            Self::Bulk { transactions } if server.engine == Engine::MySql => {
                let mut session = mysql::Session::open(&server.uri)?;
                return (0..transactions).try_for_each(|number| session.rows(&mysql_bulk_insert(number)).map(drop));
            }
            Self::Bulk { .. } => server.sql(&format!(
                "DO $$ BEGIN FOR base IN 1..{rows} BY {ROWS_PER_BULK_TRANSACTION} LOOP
                    INSERT INTO bulk
                    SELECT id, id % 1000, id % 1000000 / 100.0, timestamp '2024-01-01' + id * interval '1.000001 s',
                        md5(id::text), left(repeat(md5((-id)::text), 5), 140)
                    FROM generate_series(base, base + {ROWS_PER_BULK_TRANSACTION} - 1) id;
                    COMMIT;
                END LOOP; END $$",
                rows = self.rows()
            )),
            Self::Oltp { transactions, table_size } => process::run(sysbench(server, table_size)?.args([
                &format!("--events={transactions}"),
                "--time=0",
                "run",
            ])),
        }
        .map(drop)
    }
}

fn mysql_bulk_insert(number: u64) -> String {
    let (first, last) = (number * ROWS_PER_BULK_TRANSACTION + 1, (number + 1) * ROWS_PER_BULK_TRANSACTION);
    format!(
        "INSERT INTO bulk
        WITH RECURSIVE ids (id) AS (SELECT {first} UNION ALL SELECT id + 1 FROM ids WHERE id < {last})
        SELECT id, id % 1000, id % 1000000 / 100.0, timestamp '2024-01-01 00:00:00' + INTERVAL id * 1000001 MICROSECOND,
            md5(id), left(repeat(md5(-id), 5), 140)
        FROM ids"
    )
}

fn sysbench(server: &Server, table_size: u64) -> Result<Command> {
    let (login, driver) = (server.login()?, if server.engine == Engine::MySql { "mysql" } else { "pgsql" });
    let mut command = Command::new("sysbench");
    command.args(["oltp_write_only", "--tables=8", "--rand-type=uniform", "--rand-seed=1", "--threads=1"]).args([
        format!("--table_size={table_size}"),
        format!("--db-driver={driver}"),
        format!("--{driver}-host={}", login.host),
        format!("--{driver}-port={}", login.port),
        format!("--{driver}-user={}", login.user),
        format!("--{driver}-password={}", login.password),
        format!("--{driver}-db={}", login.database),
    ]);
    Ok(command)
}
