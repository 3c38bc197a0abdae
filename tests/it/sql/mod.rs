//! The SQL sink, between real servers of either engine. The tests name the faults from the field that they stand for.

mod applying;
mod bulk;
mod contents;
mod designer;
mod fencing;
mod refusals;
mod types;
mod workload;

use tidemill::{Changefeed, Runtime, Snapshot};
use tokio_postgres::SimpleQueryMessage;

use crate::support::mysql::{self, Flavor};
use crate::support::{PATIENCE, postgres};

pub const FEED: &str = "feed";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Postgres,
    MySql,
    MariaDb,
}

/// Makes a test of an async function for each engine.
macro_rules! on_each {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            $crate::sql::cases!(super::$name: on_postgres(Postgres), on_mysql(MySql), on_mariadb(MariaDb));
        }
    )*};
}

/// Makes a test for each list of engines. The name of one that needs MySQL itself has `on_mysql` in it.
macro_rules! cases {
    ($run:path: $($name:ident($($engine:ident),*)),* $(,)?) => {$(
        #[tokio::test]
        #[ignore = "needs servers: tests/run"]
        async fn $name() {
            $run($($crate::sql::Engine::$engine),*).await;
        }
    )*};
}
pub(crate) use {cases, on_each};

/// A database with a schema `shop`, which is where names lead by default.
pub enum Db {
    Postgres(postgres::Database),
    MySql(mysql::Server),
}

pub enum Session {
    Postgres(tokio_postgres::Client),
    MySql(mysql::Session),
}

impl Db {
    pub async fn new(engine: Engine) -> Self {
        let flavor = match engine {
            Engine::MySql => Flavor::MySql,
            Engine::MariaDb => Flavor::MariaDb,
            Engine::Postgres => {
                let database = postgres::Database::create().await;
                database.execute("CREATE SCHEMA shop").await;
                return Self::Postgres(database);
            }
        };
        Self::MySql(mysql::Server::start(flavor, &[]).await)
    }

    pub async fn pair(source: Engine, target: Engine) -> (Self, Self) {
        tokio::join!(Self::new(source), Self::new(target))
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    pub fn address(&self) -> String {
        match self {
            Self::Postgres(database) => database.address().to_owned(),
            Self::MySql(server) => server.address(),
        }
    }

    /// On PostgreSQL, as an owner who is no superuser.
    pub fn uri(&self) -> String {
        match self {
            Self::Postgres(database) => database.uri(),
            Self::MySql(server) => server.admin_uri(),
        }
    }

    /// The same through a proxy, which can read what passes.
    pub fn uri_through(&self, address: &str) -> String {
        self.uri().replace(&self.address(), address) + if self.is_postgres() { "" } else { "?ssl-mode=DISABLED" }
    }

    /// As a user who may turn triggers off.
    pub fn privileged_uri(&self) -> String {
        if let Self::Postgres(database) = self { database.superuser_uri() } else { self.uri() }
    }

    pub async fn connect(&self) -> Session {
        let mut session = match self {
            Self::Postgres(database) => Session::Postgres(database.connect().await),
            Self::MySql(server) => return Session::MySql(server.connect().await),
        };
        session.rows("SET search_path = shop, public; SET TimeZone = UTC").await;
        session
    }

    pub async fn rows(&self, sql: &str) -> Vec<Vec<String>> {
        self.connect().await.rows(sql).await
    }

    pub async fn execute(&self, sql: &str) {
        self.rows(sql).await;
    }

    /// Each row of a query with commas between its values, in order.
    pub async fn lines(&self, sql: &str) -> Vec<String> {
        let mut lines = Vec::from_iter(self.rows(sql).await.iter().map(|row| row.join(",")));
        lines.sort();
        lines
    }
}

impl Session {
    /// As text, with `NULL` for NULL.
    pub async fn rows(&mut self, sql: &str) -> Vec<Vec<String>> {
        let client = match self {
            Self::Postgres(client) => client,
            Self::MySql(session) => return session.rows(sql).await,
        };
        let values = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).unwrap_or("NULL").to_owned()).collect())
            }
            _ => None,
        };
        client
            .simple_query(sql)
            .await
            .unwrap_or_else(|error| panic!("{sql:.500}: {error:?}"))
            .into_iter()
            .filter_map(values)
            .collect()
    }
}

pub fn changefeed(source: &Db, sink: &str) -> Changefeed {
    Changefeed::new(FEED, source.uri()).sink(sink).tables(["shop.*"]).snapshot(Snapshot::Never)
}

pub async fn start(changefeed: Changefeed) -> Runtime {
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    runtime.create(changefeed).await.unwrap();
    runtime
}

pub async fn try_catch_up(runtime: &Runtime) -> tidemill::Result<()> {
    let caught_up = tokio::time::timeout(PATIENCE, runtime.caught_up(FEED)).await;
    caught_up.unwrap_or_else(|_| panic!("{:?} {:?}", runtime.status(FEED), runtime.faults(FEED))).map(drop)
}

/// Runs statements on the source while the changefeed is paused, so that they reach the sink together.
pub async fn at_once(runtime: &Runtime, source: &Db, sql: &str) -> tidemill::Result<()> {
    runtime.pause(FEED).await?;
    source.execute(sql).await;
    runtime.resume(FEED).await?;
    try_catch_up(runtime).await
}

pub async fn assert_same(source: &Db, target: &Db, tables: &[&str]) {
    for table in tables {
        let query = format!("SELECT * FROM {table}");
        assert_eq!(target.lines(&query).await, source.lines(&query).await, "{table}");
    }
}
