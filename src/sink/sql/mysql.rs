//! The dialect of MySQL and MariaDB: several statements to a request, their catalog, and the types of new tables.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::alter::make_schemas;
use super::collation::nearest;
use super::quirk::Quirk;
use super::session::{Database, Engine, Failure, LONG_LIMIT, MAKER, Payload, Reason, Script, Session};
use super::target::{Described, Kind, Slot};
use super::{WRITE_TIMEOUT, cascade, cutover};
use crate::change::{Column, Table, TableName, Type};
use crate::client::mysql::fault::{Fault, code};
use crate::client::mysql::{Connection, Record, SESSION, Settings, literal, partitioning, quote_name};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::sink::SinkContext;

const STATEMENTS_AT_ONCE: usize = 256;
const PACKET_BYTES: usize = 128 << 10;
/// InnoDB's 3,072 bytes for a key, at four to a character, less room for its other columns.
const KEY_CHARACTERS: u32 = 720;
/// Longer text is kept off the row, whose size is limited.
const INLINE_CHARACTERS: u32 = 255;

pub(super) struct MySql {
    settings: Settings,
    timeout: Duration,
    is_check: bool,
}

impl MySql {
    pub fn new(context: &SinkContext, timeout: Duration) -> Result<Self> {
        if !context.uri.path().is_empty() {
            let cause = "a mysql:// sink writes each table to the database named as its schema, so its URI names none";
            return Err(Error::config(
                cause,
                "end the URI with /, and choose a database with target-schema in sink.dispatchers",
            ));
        }
        Ok(Self {
            settings: Settings::parse(&context.uri, &[WRITE_TIMEOUT])?,
            timeout,
            is_check: context.node.is_none(),
        })
    }
}

struct Link {
    connection: Connection,
    /// The server hangs up on a longer request.
    max_bytes: usize,
    may_load: Option<bool>,
    collations: Arc<HashSet<String>>,
    timeout: Duration,
}

#[async_trait]
impl Database for MySql {
    async fn connect(&self) -> Result<Box<dyn Session>> {
        let mut connection = Connection::open(&self.settings).await.map_err(|fault| fault.error)?;
        connection.patience = self.timeout;
        let setup = "SET foreign_key_checks = 0, unique_checks = 1, innodb_lock_wait_timeout = 10, completion_type = 0,
                         @tidemill = 1;
                     SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
                     SELECT @@max_allowed_packet, @@innodb_flush_log_at_trx_commit";
        let facts = connection.one(setup).await.map_err(|fault| fault.error)?;
        if self.is_check && facts.text(1) != "1" {
            tracing::warn!(
                "the target has innodb_flush_log_at_trx_commit = {}, so a crash there can undo what was delivered",
                facts.text(1)
            );
        }
        Ok(Box::new(Link {
            connection,
            max_bytes: facts.number(0).unwrap_or(usize::MAX),
            may_load: None,
            collations: Arc::default(),
            timeout: self.timeout,
        }))
    }

    fn name(&self) -> String {
        format!("mysql://{}/", self.settings.address)
    }

    /// One session inserts far more slowly than any source is read.
    fn lanes(&self) -> usize {
        4
    }
}

impl Link {
    async fn records(&mut self, sql: &str) -> Result<Vec<Record>> {
        self.connection.rows(sql).await.map_err(|fault| fault.error)
    }

    async fn collations(&mut self) -> Result<Arc<HashSet<String>>> {
        if self.collations.is_empty() {
            let known = self.records("SELECT COLLATION_NAME FROM information_schema.COLLATIONS").await?;
            self.collations = Arc::new(known.iter().map(|row| row.text(0).to_owned()).collect());
        }
        Ok(self.collations.clone())
    }

    /// Only a target that replays the source's statements would keep them up. MySQL alone puts them in a comment.
    fn partitions_for<'a>(&self, table: &'a Table) -> Option<&'a str> {
        table.partitioning.as_deref().filter(|clause| clause.starts_with("/*!") != self.connection.is_mariadb)
    }

    /// Has the next `LOAD DATA LOCAL` read these bytes. No file is ever opened, whichever the server asks for.
    fn offer(&mut self, rows: &[u8]) {
        let packets = Vec::from_iter(rows.chunks(PACKET_BYTES).map(|packet| Ok(Bytes::copy_from_slice(packet))));
        self.connection.conn.set_infile_handler(async move { Ok(stream::iter(packets).boxed()) });
    }

    /// Only `SHOW GRANTS` counts roles.
    async fn has_right(&mut self, name: &TableName, wanted: &str) -> Result<bool> {
        let (exactly, mut sees) = (Engine::MySql.quote_table(name), false);
        for line in self.records("SHOW GRANTS").await? {
            let Some((rights, scope)) = line.text(0).split_once(" ON ") else { continue };
            if !rights.contains("ALL PRIVILEGES")
                && !rights.split_once(' ').is_some_and(|(_, all)| all.split(", ").any(|it| it == wanted))
            {
                continue;
            }
            let pattern = scope.strip_prefix('`').and_then(|rest| rest.split_once("`.* ")).map(|(pattern, _)| pattern);
            let mut applies = scope.starts_with("*.* ") || scope.starts_with(&format!("{exactly} "));
            if let Some(pattern) = pattern {
                let is_like =
                    format!("SELECT 1 WHERE {} LIKE {}", literal(&name.schema), literal(&pattern.replace("``", "`")));
                applies = !self.records(&is_like).await?.is_empty();
            }
            // What is taken back from a global grant follows it.
            sees = if applies { rights.starts_with("GRANT") } else { sees };
        }
        Ok(sees)
    }
}

fn slot(row: &Record) -> Slot {
    let (digits, scale) = (row.number(8).unwrap_or(0), row.number::<i32>(7));
    let exact =
        Kind::Exact { whole: row.number::<i32>(6).zip(scale).map(|(precision, scale)| precision - scale), scale };
    let kind = match row.text(1) {
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "year" => Kind::INTEGER,
        "decimal" => exact,
        "float" => Kind::Float32,
        "double" => Kind::Float64,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => Kind::Text(row.number(5)),
        "enum" | "set" => Kind::Text(None),
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Kind::Bytes,
        "json" => Kind::Json,
        "bit" => Kind::Bits,
        "date" => Kind::Date,
        "time" => Kind::Time(digits),
        "datetime" | "timestamp" => Kind::Timestamp(digits),
        _ => Kind::Other,
    };
    let quirk = match row.text(1) {
        "float" | "double" => row.number(7).map(Quirk::Places),
        "year" => Some(Quirk::Year),
        name @ ("enum" | "set") => Some(Quirk::Labels { is_set: name == "set" }),
        "binary" => row.number(5).map(Quirk::Width),
        "char" => Some(Quirk::Trimmed),
        _ => None,
    };
    let is_bytewise = ["", "utf8mb4_0900_bin"].contains(&row.text(9)) || row.text(9).ends_with("_nopad_bin");
    Slot {
        name: row.text(0).to_owned(),
        declared: row.text(2).to_owned(),
        base: row.text(1).to_owned(),
        wire: None,
        is_loose: !is_bytewise || matches!(kind, Kind::Float32 | Kind::Float64),
        kind,
        quirk,
        collation: row.text(9).to_owned(),
        is_counter: row.text(11) == "1",
        is_nullable: row.text(3) == "YES",
        has_default: row.text(4) == "1",
        is_generated: !row.text(10).is_empty(),
        is_write_once: false,
        sequence: None,
    }
}

/// As `binary` the server does not look at each character twice, which is right where it would store the same bytes.
fn load_charset(columns: &[Record]) -> Option<&'static str> {
    let is_text =
        |it: Slot| !matches!(it.kind, Kind::Bytes | Kind::Bits | Kind::Other) && it.quirk != Some(Quirk::Year);
    let is_raw = |row: &Record| {
        !["json", "enum", "set"].contains(&row.text(1))
            && (row.text(9).is_empty() || row.text(9).starts_with("utf8mb4"))
    };
    columns.iter().map(slot).all(is_text).then(|| if columns.iter().all(is_raw) { "binary" } else { "utf8mb4" })
}

#[async_trait]
impl Session for Link {
    fn engine(&self) -> Engine {
        if self.connection.is_mariadb { Engine::MariaDb } else { Engine::MySql }
    }

    async fn execute(&mut self, script: &Script, counts: &mut Vec<u64>) -> Result<(), Failure> {
        for (sql, payload) in script.requests(STATEMENTS_AT_ONCE) {
            if let Some(Payload::Rows(rows)) = payload {
                self.offer(&script.data[rows.clone()]);
            }
            if sql.len() + 8 > self.max_bytes {
                let cause = format!("it takes {} bytes, and max_allowed_packet is {}", sql.len(), self.max_bytes);
                return Err(Error::data(cause, "raise max_allowed_packet, and resume").into());
            }
            self.connection.run(sql, |count, _| counts.push(count)).await.map_err(|Fault { code, error }| Failure {
                reason: if code == Some(code::LOCK_TIMEOUT) { Reason::Locked } else { Reason::Other },
                ..error.into()
            })?;
            // What is an error in an `INSERT` is only a warning there.
            if payload.is_some() && self.connection.conn.get_warnings() > 0 {
                return Err(Error::data("rows were not loaded as they are", "see the server's warnings").into());
            }
        }
        Ok(())
    }

    async fn may_load(&mut self) -> bool {
        if self.may_load.is_none() {
            self.offer(&[]);
            let probe = self.records("LOAD DATA LOCAL INFILE 'rows' INTO TABLE tidemill.changefeeds").await;
            self.may_load = Some(probe.is_ok());
        }
        self.may_load == Some(true)
    }

    async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        let text = |row: Record| (0..row.0.len()).map(|index| row.text(index).to_owned()).collect();
        Ok(self.records(sql).await?.into_iter().map(text).collect())
    }

    async fn relax(&mut self, is_relaxed: bool) -> Result<()> {
        self.connection.patience = if is_relaxed { LONG_LIMIT } else { self.timeout };
        if is_relaxed { Ok(()) } else { self.records("DO RELEASE_ALL_LOCKS()").await.map(drop) }
    }

    async fn grant_for(&mut self, name: &TableName, rights: &[&str]) -> Result<Option<String>> {
        for right in rights {
            if !self.has_right(name, right).await? {
                let account = self.records("SELECT CURRENT_USER()").await?.pop().unwrap_or_default();
                let (user, host) = account.text(0).rsplit_once('@').unwrap_or_default();
                let all = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, INDEX, TRIGGER";
                return Ok(Some(format!(
                    "GRANT {all} ON {}.* TO {}@{}",
                    quote_name(&name.schema),
                    literal(user),
                    literal(host)
                )));
            }
        }
        Ok(None)
    }

    async fn describe(&mut self, name: &TableName) -> Result<Option<Described>> {
        let (schema, table) = (literal(&name.schema), literal(&name.table));
        let its = self.engine().its(name);
        let engine = format!(
            "SELECT t.ENGINE, TRANSACTIONS, TABLE_COMMENT FROM information_schema.TABLES t
             LEFT JOIN information_schema.ENGINES e ON e.ENGINE = t.ENGINE WHERE {its}"
        );
        let Some(engine) = self.records(&engine).await?.pop() else { return Ok(None) };
        let columns = format!(
            "SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE,
                    COLUMN_DEFAULT IS NOT NULL OR EXTRA LIKE '%auto_increment%', CHARACTER_MAXIMUM_LENGTH, NUMERIC_PRECISION,
                    NUMERIC_SCALE, DATETIME_PRECISION, COLLATION_NAME, GENERATION_EXPRESSION, EXTRA LIKE '%auto_increment%'
             FROM information_schema.COLUMNS WHERE {its} ORDER BY ORDINAL_POSITION"
        );
        let columns = self.records(&columns).await?;
        let (slots, load_charset) = (columns.iter().map(slot).collect(), load_charset(&columns));
        let indexes =
            format!("SELECT INDEX_NAME, COLUMN_NAME FROM information_schema.STATISTICS WHERE {its} AND NON_UNIQUE = 0");
        let mut unique = BTreeMap::<_, Vec<_>>::new();
        for row in self.records(&indexes).await? {
            unique.entry(row.text(0).to_owned()).or_default().push(row.text(1).to_owned());
        }
        let triggers = format!(
            "SELECT TRIGGER_NAME, ACTION_STATEMENT FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA = {schema}
             AND EVENT_OBJECT_TABLE = {table} AND LOCATE('@tidemill', IFNULL(LOWER(ACTION_STATEMENT), '')) = 0"
        );
        let hidden = || {
            let cause = format!("the server does not show this user the triggers that may act on the rows of {name}");
            (cause, format!("GRANT TRIGGER ON {}.* to the user", quote_name(&name.schema)))
        };
        let obstacle = match self.records(&triggers).await?.pop() {
            _ if engine.text(1) != "YES" => Some((
                format!("{name} is no table that has transactions"),
                format!("ALTER TABLE {} ENGINE = InnoDB", Engine::MySql.quote_table(name)),
            )),
            Some(trigger) if trigger.text(1).is_empty() => Some(hidden()),
            Some(trigger) => Some((
                format!(
                    "{name} has the trigger {}, which would act on rows that the source has settled",
                    trigger.text(0)
                ),
                "drop it, or put its body inside IF @tidemill IS NULL THEN … END IF".to_owned(),
            )),
            // MySQL lists triggers only for a user with that privilege.
            None if !self.connection.is_mariadb && !self.has_right(name, "TRIGGER").await? => Some(hidden()),
            None => None,
        };
        let obstacle = obstacle.map(|(cause, remedy)| Error::new(ErrorKind::Prerequisite, cause, remedy));
        Ok(Some(Described {
            slots,
            unique: unique.into_values().collect(),
            load_charset,
            is_ours: engine.text(2) == MAKER,
            obstacle,
            ..Described::default()
        }))
    }

    async fn column_types(&mut self, table: &Table, source: &str) -> Result<Vec<String>> {
        let (engine, known) = (self.engine(), self.collations().await?);
        let key = Vec::from_iter(table.key_in_order().map(|(_, column)| column));
        let is_long = |column: &&&Column| matches!(column.ty, Type::Text | Type::Bytes | Type::Other);
        let is_short = |column: &&&Column| matches!(column.ty, Type::Uuid | Type::Enum | Type::TimeTz | Type::Interval);
        let room = KEY_CHARACTERS.saturating_sub(64 * key.iter().filter(is_short).count() as u32)
            / key.iter().filter(is_long).count().max(1) as u32;
        let each = |column: &Column| {
            let ty = (source == "mysql").then(|| native_type(column, room, engine)).flatten();
            let collation = column.declared.collation.as_deref().and_then(|it| nearest(it, &known));
            let collation = collation.map(|it| format!(" COLLATE {}", quote_name(it))).unwrap_or_default();
            ty.unwrap_or_else(|| mapped_type(column, room)) + &collation
        };
        Ok(table.columns.iter().map(each).collect())
    }

    async fn create(&mut self, table: &Table, source: &str) -> Result<()> {
        let (key, mut parts) = (Vec::from_iter(table.key_in_order().map(|(_, column)| column)), Vec::new());
        for (column, ty) in table.columns.iter().zip(self.column_types(table, source).await?) {
            let null = if column.key { "NOT NULL" } else { "NULL" };
            let is_integer = ty.split(' ').next().is_some_and(|name| name.ends_with("int"));
            let counter = if cutover::counts(table, &column.name) && is_integer { " AUTO_INCREMENT" } else { "" };
            parts.push(format!("{} {ty} {null}{counter}", quote_name(&column.name)));
        }
        let key = Vec::from_iter(key.iter().map(|column| quote_name(&column.name)));
        parts.extend((!key.is_empty()).then(|| format!("PRIMARY KEY ({})", key.join(", "))));
        parts.extend(cascade::lookups(table, Engine::MySql).map(|columns| format!("INDEX ({columns})")));

        let known = self.collations().await?;
        // A replayed statement gives a new column the table's collation.
        let collations = table.collation.as_deref().into_iter().chain(["utf8mb4_0900_bin", "utf8mb4_nopad_bin"]);
        let collation = collations.filter(|it| it.starts_with("utf8mb4")).find(|it| known.contains(*it));
        let statement = format!(
            "CREATE TABLE IF NOT EXISTS {} ({}) ENGINE = InnoDB COLLATE = {} COMMENT = '{MAKER}'",
            Engine::MySql.quote_table(&table.name),
            parts.join(", "),
            collation.unwrap_or("utf8mb4_bin")
        );
        let make = async {
            make_schemas(self, &[&table.name]).await?;
            if let Some(clause) = self.partitions_for(table) {
                match self.records(&format!("{statement} {clause}")).await {
                    Err(error) if error.class() == Class::Halt => {
                        tracing::warn!(%table, "it gets no partitions: {}", error.cause())
                    }
                    outcome => return outcome.map(drop),
                }
            }
            self.records(&statement).await.map(drop)
        };
        make.await.map_err(|error| {
            let cause = format!("cannot make {}: {}", table.name, error.cause());
            let is_ours = matches!(error.kind(), ErrorKind::Data | ErrorKind::Prerequisite);
            Error::new(error.kind(), cause, if is_ours { "make the table yourself" } else { error.remedy() })
        })
    }

    async fn definition(&mut self, name: &TableName) -> Result<String> {
        self.connection.definition(name).await.map_err(|fault| fault.error)
    }

    async fn repartition(&mut self, table: &Table) -> Result<Option<String>> {
        let (definition, wanted) = (self.definition(&table.name).await?, self.partitions_for(table));
        let clause = (partitioning(&definition) != wanted).then(|| wanted.unwrap_or("REMOVE PARTITIONING"));
        Ok(clause.map(|clause| format!("ALTER TABLE {} {clause}", Engine::MySql.quote_table(&table.name))))
    }

    async fn restore(&mut self) -> Result<()> {
        let others = "timestamp = DEFAULT, auto_increment_increment = DEFAULT, auto_increment_offset = DEFAULT,
                      collation_server = DEFAULT /*!80000 , explicit_defaults_for_timestamp = DEFAULT */
                      /*M! , sql_if_exists = 0 */ /*M!101000 , explicit_defaults_for_timestamp = DEFAULT */";
        self.records(&format!("{SESSION}, {others}")).await.map(drop)
    }

    async fn end(&mut self, session: u64) -> Result<()> {
        match self.connection.rows(&format!("KILL {session}")).await {
            Err(fault) if fault.code != Some(code::NO_SUCH_THREAD) => Err(fault.error),
            _ => Ok(()),
        }
    }

    async fn evict(&mut self, condition: &str) -> Result<()> {
        let read = format!("SELECT writer, table_id, hash_start, version FROM tidemill.progress WHERE {condition}");
        let written = self.query(&format!("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; {read}")).await?;
        let committed: HashSet<_> = self.query(&read).await?.into_iter().collect();
        let writers =
            written.iter().filter(|row| !committed.contains(*row)).filter_map(|row| row.first()?.parse().ok());
        for writer in writers.filter(|writer| *writer > 0).collect::<HashSet<u64>>() {
            self.end(writer).await?;
        }
        Ok(())
    }

    async fn instance(&mut self) -> Result<String> {
        self.connection.instance().await.map_err(|fault| fault.error)
    }

    async fn close(self: Box<Self>) {
        self.connection.close().await;
    }
}

/// The type that a column of a MySQL source has. `room` is the most characters that it may have in a key.
fn native_type(column: &Column, room: u32, engine: Engine) -> Option<String> {
    let (name, declared) = (&*column.source_type, &column.declared);
    let is_name = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b' ');
    Some(match (&column.ty, name) {
        // The catalog shows a character of four bytes as that, so the label is not known.
        (_, "enum") if declared.labels.iter().any(|label| label.contains('?')) => "varchar(255)".to_owned(),
        (_, "set") if declared.labels.iter().any(|label| label.contains('?')) => return None,
        (_, "enum" | "set") => {
            format!("{name}({})", Vec::from_iter(declared.labels.iter().map(|it| literal(it))).join(","))
        }
        (_, "char" | "varchar" | "binary" | "varbinary") => {
            format!(
                "{name}({})",
                declared.size?.min(if column.key && name.starts_with("var") { room.max(768) } else { u32::MAX })
            )
        }
        (_, "uuid" | "inet4" | "inet6") if engine == Engine::MariaDb => name.to_owned(),
        (Type::TimestampTz, _) => format!("timestamp({})", declared.size?),
        (Type::Text | Type::Bytes, _) if column.key || name == "vector" => return None,
        (Type::Int16 | Type::Int32 | Type::Int64 | Type::Text | Type::Bytes, _) if is_name => name.to_owned(),
        _ => return None,
    })
}

fn mapped_type(column: &Column, room: u32) -> String {
    let size = column.declared.size;
    match column.ty {
        Type::Bool => "boolean",
        Type::Int16 => "smallint",
        Type::Int32 => "int",
        Type::Int64 => "bigint",
        Type::UInt64 => "bigint unsigned",
        Type::Float32 => "float",
        Type::Float64 => "double",
        Type::Decimal { precision: Some(precision), scale: Some(scale @ ..=30) } => {
            let (whole, scale) = ((i32::from(precision) - i32::from(scale)).max(0), i32::from(scale).max(0));
            return format!("decimal({},{scale})", (whole + scale).min(65));
        }
        Type::Decimal { .. } => "decimal(65,30)",
        Type::Uuid => "char(36)",
        Type::Bits { length: Some(length @ 1..=64) } => return format!("bit({length})"),
        Type::Date => "date",
        Type::Time { precision } => return format!("time({precision})"),
        Type::Timestamp { precision } => return format!("datetime({precision})"),
        // Its own timestamp ends in 2038.
        Type::TimestampTz => return format!("datetime({})", size.unwrap_or(6)),
        Type::Enum | Type::TimeTz | Type::Interval => "varchar(64)",
        Type::Bytes if column.key => return format!("varbinary({})", room * 4),
        Type::Bytes => "longblob",
        _ if column.key => {
            return format!("varchar({})", size.filter(|_| column.ty == Type::Text).map_or(room, |it| it.min(room)));
        }
        Type::Json | Type::Array(_) | Type::Record(_) => "json",
        Type::Text if let Some(size @ ..=INLINE_CHARACTERS) = size => return format!("varchar({size})"),
        Type::Text | Type::Bits { .. } | Type::Other => "longtext",
    }
    .to_owned()
}
