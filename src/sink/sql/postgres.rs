//! The PostgreSQL dialect: pipelined statements and `COPY`, its catalog, and the types of the tables that it makes.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::BytesMut;
use postgres_protocol::escape::escape_identifier;
use postgres_protocol::message::frontend;
use serde::Deserialize;

use super::binary::Wire;
use super::quirk::Quirk;
use super::session::{Database, Engine, Failure, LONG_LIMIT, MAKER, MAKER_OWES_KEY, Payload, Reason, Script, Session};
use super::target::{Described, KeyState, Kind, Slot};
use super::{WRITE_TIMEOUT, cascade, cutover};
use crate::change::{Column, Table, TableName, Type};
use crate::client::postgres::connect::{Purpose, connect};
use crate::client::postgres::fault::{Fault, Step, state};
use crate::client::postgres::settings::Settings;
use crate::client::postgres::wire::{BINARY, Connection, Outbox, Values, statement};
use crate::error::{Error, ErrorKind, Result};
use crate::sink::SinkContext;

/// The server answers only at the end of a request, so a long one would look like silence.
const STATEMENTS_AT_ONCE: usize = 64;
/// The server starts on a message only once it has all of it.
const COPY_MESSAGE_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 63;

pub(super) struct Postgres {
    settings: Arc<Settings>,
    timeout: Duration,
}

impl Postgres {
    pub fn new(context: &SinkContext, timeout: Duration) -> Result<Self> {
        Ok(Self { settings: Arc::new(Settings::parse(&context.uri, &[WRITE_TIMEOUT])?), timeout })
    }
}

struct Link {
    connection: Connection,
    /// Ordinary triggers and foreign keys are off.
    is_replica: bool,
    timeout: Duration,
}

#[async_trait]
impl Database for Postgres {
    async fn connect(&self) -> Result<Box<dyn Session>> {
        let mut connection = connect(&self.settings, Purpose::Apply).await.map_err(Fault::into_error)?;
        // A commit that a crash could take back must not move the checkpoint.
        let setup = "SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";
        connection.execute(Step::Apply, setup).await.map_err(Fault::into_error)?;
        let is_replica = match connection.execute(Step::Apply, "SET session_replication_role = replica").await {
            Err(fault) if !fault.is(state::NO_PRIVILEGE) => return Err(fault.into_error()),
            outcome => outcome.is_ok(),
        };
        let mut link = Link { connection, is_replica, timeout: self.timeout };
        link.relax(false).await.map(|()| Box::new(link) as _)
    }

    fn name(&self) -> String {
        let hosts = Vec::from_iter(self.settings.hosts.iter().map(ToString::to_string)).join(",");
        format!("postgres://{hosts}/{}", self.settings.database)
    }
}

impl Link {
    /// Sends all the requests without waiting, and hands each message of the answers to `hear`.
    async fn exchange<'a>(
        &mut self,
        requests: impl Iterator<Item = (&'a str, Option<&'a Payload>)>,
        data: &[u8],
        mut hear: impl FnMut(u8, &[u8]),
    ) -> Result<(), Failure> {
        let requests = Vec::from_iter(requests);
        let mut pending = requests.len();
        let Connection { inbox, outbox, settings, .. } = &mut self.connection;
        let mut fault = None;
        let listen = async {
            while pending > 0 {
                match inbox.next().await? {
                    (b'Z', _) => pending -= 1,
                    _ if fault.is_some() => {}
                    (b'E', body) => fault = Some(Fault::from_server(body, Step::Apply, settings)),
                    (tag, body) => hear(tag, body),
                }
            }
            Ok(())
        };
        let outcome = tokio::try_join!(send(outbox, &requests, data), listen);
        match fault {
            Some(fault) => Err(Failure {
                reason: if fault.is(state::LOCK_TIMEOUT) { Reason::Locked } else { Reason::Other },
                position: fault.position.and_then(|position| position.checked_sub(1)),
                error: fault.into_error(),
            }),
            None => Ok(outcome.map(drop)?),
        }
    }
}

async fn send(outbox: &mut Outbox, requests: &[(&str, Option<&Payload>)], data: &[u8]) -> Result<()> {
    let unsendable = |why: io::Error| Error::config(format!("a statement cannot be sent: {why}"), "exclude the table");
    let mut out = BytesMut::new();
    for (sql, payload) in requests {
        match payload {
            None => frontend::query(sql, &mut out).map_err(unsendable)?,
            // After an error the server drops the rows unread.
            Some(Payload::Rows(rows)) => {
                frontend::query(sql, &mut out).map_err(unsendable)?;
                for piece in data[rows.clone()].chunks(COPY_MESSAGE_BYTES) {
                    frontend::CopyData::new(piece).map_err(unsendable)?.write(&mut out);
                    if out.len() >= COPY_MESSAGE_BYTES {
                        outbox.write(&out).await?;
                        out.clear();
                    }
                }
                frontend::copy_done(&mut out);
            }
            Some(Payload::Parameters(values)) => {
                statement(sql, BINARY, values.iter().map(|it| &data[it.clone()]), &mut out).map_err(unsendable)?
            }
        }
    }
    outbox.write(&out).await
}

#[derive(Deserialize)]
struct Relation {
    kind: char,
    is_logged: bool,
    has_heirs: bool,
    comment: Option<String>,
    removable_key: Option<String>,
    columns: Vec<Attribute>,
    unique: Vec<Vec<String>>,
    /// The first that fires in an ordinary session, foreign keys included, and whether any fires for a replica.
    ordinary_trigger: Option<String>,
    is_watched: bool,
}

#[derive(Deserialize)]
struct Attribute {
    name: String,
    declared: String,
    is_nullable: bool,
    has_default: bool,
    is_generated: bool,
    is_write_once: bool,
    is_deterministic: bool,
    is_array: bool,
    sequence: Option<u32>,
    /// These are of the type under any domains, or of its elements.
    base: String,
    base_id: u32,
    category: char,
    delimiter: char,
    modifier: i32,
}

const DESCRIPTION: &str = "
    SELECT relkind AS kind, relpersistence = 'p' AS is_logged, relkind = 'r' AND relhassubclass AS has_heirs,
           obj_description(c.oid, 'pg_class') AS comment,
           (SELECT conname FROM pg_constraint k WHERE conrelid = c.oid AND contype = 'p' AND pg_has_role(relowner, 'USAGE')
              AND NOT EXISTS (SELECT FROM pg_depend WHERE refobjid IN (k.oid, conindid) AND deptype = 'n'
                              AND refclassid IN ('pg_constraint'::regclass, 'pg_class'::regclass))
              AND NOT EXISTS (SELECT FROM pg_publication)) AS removable_key,
           ARRAY(SELECT json_build_object(
                     'name', attname, 'declared', format_type(atttypid, atttypmod), 'is_nullable', NOT attnotnull,
                     'has_default', atthasdef OR attidentity <> '', 'is_generated', attgenerated <> '',
                     'is_write_once', attidentity = 'a', 'is_array', base.is_array, 'base', base.typname, 'base_id', base.id::int8,
                     'is_deterministic', coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true),
                     'sequence', (SELECT seqrelid::int8 FROM pg_sequence
                         WHERE seqincrement > 0 AND base.typcategory = 'N' AND NOT base.is_array AND seqrelid = ANY (ARRAY(
                             SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refclassid = classid
                                AND refobjid = attrelid AND refobjsubid = attnum AND deptype = 'i'
                             UNION ALL SELECT refobjid FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
                             WHERE classid = 'pg_attrdef'::regclass AND adrelid = attrelid AND adnum = attnum))
                           AND has_sequence_privilege(seqrelid, 'UPDATE') AND has_sequence_privilege(seqrelid, 'SELECT, USAGE') LIMIT 1),
                     'category', base.typcategory, 'delimiter', base.typdelim, 'modifier', base.modifier)
                 FROM pg_attribute, LATERAL (
                     WITH RECURSIVE layer(id, modifier, is_array, depth) AS (
                         SELECT atttypid, atttypmod, false, 0
                         UNION ALL
                         SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
                                CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, is_array OR typtype <> 'd', depth + 1
                         FROM layer JOIN pg_type ON oid = id WHERE typtype = 'd' OR typoutput = 'array_out'::regproc)
                     SELECT * FROM layer JOIN pg_type ON oid = id ORDER BY depth DESC LIMIT 1) base
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns,
           ARRAY(SELECT to_json(ARRAY(SELECT attname FROM pg_attribute
                     WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
                       AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL))
                 FROM pg_index WHERE indrelid = ANY (family) AND (indisunique OR indisexclusion)) AS unique,
           (SELECT coalesce((SELECT conname FROM pg_constraint WHERE oid = tgconstraint), tgname) FROM pg_trigger
            WHERE tgrelid = ANY (family) AND tgenabled = 'O' AND tgfoid <> 'unique_key_recheck'::regproc LIMIT 1) AS ordinary_trigger,
           EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (family) AND tgenabled IN ('A', 'R')) AS is_watched
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
         LATERAL (SELECT ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)) || c.oid AS family) parts
    WHERE nspname = $1 AND relname = $2";

impl Attribute {
    fn slot(self) -> Slot {
        let digits = u32::try_from(self.modifier).map_or(6, |modifier| (modifier & 0xffff).min(6));
        // Above a header of 4.
        let packed = (self.modifier >= 4).then(|| self.modifier - 4);
        let kind = match &*self.base {
            "bool" => Kind::Bool,
            "int2" | "int4" | "int8" => Kind::INTEGER,
            "numeric" => {
                let scale = packed.map(|packed| ((packed & 0x7ff) ^ 0x400) - 0x400);
                Kind::Exact { whole: packed.zip(scale).map(|(packed, scale)| (packed >> 16) - scale), scale }
            }
            "money" => Kind::Exact { whole: None, scale: Some(2) },
            "float4" => Kind::Float32,
            "float8" => Kind::Float64,
            "bytea" => Kind::Bytes,
            "json" | "jsonb" => Kind::Json,
            "bit" | "varbit" => Kind::Bits,
            "date" => Kind::Date,
            "time" | "timetz" | "interval" => Kind::Time(digits),
            "timestamp" | "timestamptz" => Kind::Timestamp(digits),
            "name" => Kind::Text(Some(MAX_NAME_BYTES)),
            _ if self.category == 'S' => Kind::Text(packed.and_then(|packed| packed.try_into().ok())),
            _ => Kind::Other,
        };
        // An interval's modifier has a bit for each of its fields. These are from the second up to the month.
        let steps =
            [(12, [1; 3]), (11, [1, 1, 60_000_000]), (10, [1, 1, 3_600_000_000]), (3, [1, 1, 0]), (1, [1, 0, 0])];
        let quirk = match &*self.base {
            _ if self.is_array => None,
            "name" => Some(Quirk::Bytes(MAX_NAME_BYTES)),
            "char" => Some(Quirk::Bytes(1)),
            "interval" => {
                let smallest = steps.into_iter().find(|(field, _)| self.modifier >> (16 + field) & 1 == 1);
                Some(Quirk::Steps(smallest.map_or([12, 0, 0], |(_, steps)| steps)))
            }
            _ => None,
        };
        let is_exact =
            ["text", "varchar", "uuid", "bytea", "bool", "date", "timestamp", "timestamptz"].contains(&&*self.base);
        Slot {
            is_loose: !(is_exact && self.is_deterministic || matches!(kind, Kind::Exact { scale: Some(_), .. })),
            kind: if self.is_array { Kind::Array(kind.into(), self.delimiter) } else { kind },
            quirk,
            sequence: self.sequence.map(|id| format!("'{id}'")),
            wire: Wire::of(self.base_id).filter(|_| !self.is_array),
            base: self.base,
            name: self.name,
            declared: self.declared,
            collation: String::new(),
            is_counter: false,
            is_nullable: self.is_nullable,
            has_default: self.has_default,
            is_generated: self.is_generated,
            is_write_once: self.is_write_once,
        }
    }
}

#[async_trait]
impl Session for Link {
    fn engine(&self) -> Engine {
        Engine::Postgres
    }

    async fn execute(&mut self, script: &Script, counts: &mut Vec<u64>) -> Result<(), Failure> {
        let hear = |tag, body: &[u8]| {
            if tag == b'C' {
                let count =
                    str::from_utf8(body).ok().and_then(|it| it.trim_end_matches('\0').rsplit(' ').next()?.parse().ok());
                counts.push(count.unwrap_or(0));
            }
        };
        self.exchange(script.requests(STATEMENTS_AT_ONCE), &script.data, hear).await
    }

    async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        let mut rows = Vec::new();
        let hear = |tag, body: &[u8]| {
            let text = |value: Option<&[u8]>| String::from_utf8_lossy(value.unwrap_or_default()).into_owned();
            rows.extend((tag == b'D').then(|| Values::of(body).map(text).collect()));
        };
        self.exchange([(sql, None)].into_iter(), &[], hear).await.map_err(|failure| failure.error)?;
        Ok(rows)
    }

    async fn relax(&mut self, is_relaxed: bool) -> Result<()> {
        let limit = if is_relaxed { LONG_LIMIT } else { self.timeout };
        self.connection.inbox.patience = limit + Duration::from_secs(2);
        self.query(&format!(
            "SET statement_timeout = {}; SET lock_timeout = {}",
            limit.as_millis(),
            self.timeout.as_millis() * u128::from(is_relaxed)
        ))
        .await
        .map(drop)
    }

    async fn grant_for(&mut self, name: &TableName, rights: &[&str]) -> Result<Option<String>> {
        let (engine, settings) = (Engine::Postgres, self.connection.settings.clone());
        let (schema, role) = (engine.quote(&name.schema), engine.quote(&settings.user));
        let (table, all) = (engine.quote_table(name), rights.join(", "));
        let on_schema = |right| format!("has_schema_privilege({}, '{right}')", engine.literal(&name.schema));
        let on_table = |right: &&str| format!("has_table_privilege({}, '{right}')", engine.literal(&table));
        let (usage, create) = (on_schema("USAGE"), on_schema("CREATE"));
        let has_all =
            if rights == ["CREATE"] { create } else { Vec::from_iter(rights.iter().map(on_table)).join(" AND ") };
        let query = format!(
            "SELECT CASE WHEN to_regnamespace({}) IS NULL THEN CASE WHEN NOT has_database_privilege(current_database(), 'CREATE')
                    THEN 'database' END WHEN NOT {usage} THEN 'schema' WHEN NOT ({has_all}) THEN 'schema' END",
            engine.literal(&schema)
        );
        Ok(match &*self.query(&query).await?.concat().concat() {
            "" => None,
            "database" => Some(format!("GRANT CREATE ON DATABASE {} TO {role}", engine.quote(&settings.database))),
            _ if rights == ["CREATE"] => Some(format!("GRANT USAGE, CREATE ON SCHEMA {schema} TO {role}")),
            _ => Some(format!("GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT {all} ON {table} TO {role}")),
        })
    }

    async fn describe(&mut self, name: &TableName) -> Result<Option<Described>> {
        check_name(&name.schema).and(check_name(&name.table))?;
        let found =
            self.connection.query(DESCRIPTION, &[&name.schema, &name.table]).await.map_err(Fault::into_error)?;
        let Some::<Relation>(found) = found.into_iter().next() else { return Ok(None) };
        let refuse = |cause: String, remedy: String| Some(Error::new(ErrorKind::Prerequisite, cause, remedy));
        let money = found.columns.iter().find(|it| it.base == "money" && self.connection.facts.money_scale != 2);
        let obstacle = match found.ordinary_trigger.filter(|_| !self.is_replica) {
            _ if !matches!(found.kind, 'r' | 'p') => {
                refuse(format!("{name} is not a table"), "route the table to another name".into())
            }
            _ if !found.is_logged => refuse(
                format!("{name} is unlogged, so a crash would empty it"),
                format!("ALTER TABLE {} SET LOGGED", Engine::Postgres.quote_table(name)),
            ),
            _ if let Some(column) = money => refuse(
                format!("column {} of {name} is money, in a currency without two decimals", column.name),
                "make it numeric".into(),
            ),
            Some(trigger) => refuse(
                format!(
                    "{name} has the trigger or foreign key {trigger}, which would act on rows that the source has settled"
                ),
                format!(
                    "GRANT SET ON PARAMETER session_replication_role TO {} (on PostgreSQL 14, use a superuser), or drop it",
                    escape_identifier(&self.connection.settings.user)
                ),
            ),
            None => None,
        };
        let key = match (found.comment.as_deref(), found.removable_key) {
            (Some(MAKER_OWES_KEY), None) => KeyState::Owed,
            (Some(MAKER), Some(name)) => KeyState::Removable(name),
            _ => KeyState::Fixed,
        };
        let slots = found.columns.into_iter().map(Attribute::slot).collect();
        Ok(Some(Described {
            slots,
            unique: found.unique,
            is_watched: found.is_watched,
            has_heirs: found.has_heirs,
            is_ours: found.comment.is_some_and(|comment| comment.starts_with(MAKER)),
            key,
            load_charset: None,
            obstacle,
        }))
    }

    async fn column_types(&mut self, table: &Table, source: &str) -> Result<Vec<String>> {
        let (engine, is_native) = (Engine::Postgres, source.starts_with("postgres"));
        let names = Vec::from_iter(table.columns.iter().map(|column| engine.literal(&column.source_type))).join(",");
        let query = format!(
            "SELECT typname, format_type(oid, -1) FROM pg_type WHERE typname IN ({names}) AND {is_native}
             ORDER BY typnamespace = 'pg_catalog'::regnamespace, pg_type_is_visible(oid)"
        );
        let known: HashMap<_, _> = self
            .query(&query)
            .await?
            .into_iter()
            .filter_map(|mut row| Some((row.swap_remove(0), row.pop()?)))
            .collect();
        let each = |column: &Column| {
            check_name(&column.name).map(|()| column_type(column, &column.ty, known.get(&column.source_type)))
        };
        table.columns.iter().map(each).collect()
    }

    async fn create(&mut self, table: &Table, source: &str) -> Result<()> {
        let (engine, mut parts) = (Engine::Postgres, Vec::new());
        for (column, ty) in table.columns.iter().zip(self.column_types(table, source).await?) {
            let counts = cutover::counts(table, &column.name) && ["smallint", "integer", "bigint"].contains(&&*ty);
            let identity = if counts { " GENERATED BY DEFAULT AS IDENTITY" } else { "" };
            parts.push(format!("{} {ty}{identity}", engine.quote(&column.name)));
        }
        let key = Vec::from_iter(table.key_in_order().map(|(_, column)| engine.quote(&column.name)));
        parts.extend((!key.is_empty()).then(|| format!("PRIMARY KEY ({})", key.join(", "))));

        let (name, schema) = (engine.quote_table(&table.name), &table.name.schema);
        // `IF NOT EXISTS` needs the right to create, even if there is nothing to do.
        let exists = format!(
            "BEGIN; SELECT pg_advisory_xact_lock(hashtext('tidemill'));
             SELECT to_regnamespace({}) IS NULL, to_regclass({}) IS NULL",
            engine.literal(&engine.quote(schema)),
            engine.literal(&name)
        );
        let mut script = Script::default();
        let missing = self.query(&exists).await?.pop().unwrap_or_default();
        if missing.first().is_some_and(|it| it == "t") {
            script.add(format_args!("CREATE SCHEMA {}", engine.quote(schema)));
        }
        if missing.last().is_some_and(|it| it == "t") {
            script.add(format_args!("CREATE TABLE {name} ({})", parts.join(", ")));
            script.add(format_args!("COMMENT ON TABLE {name} IS '{MAKER}'"));
            cascade::lookups(table, engine)
                .for_each(|columns| script.add(format_args!("CREATE INDEX ON {name} ({columns})")));
        }
        script.add("COMMIT");
        self.run(&script).await.map_err(|failure| failure.error.about(&format!("cannot make {}", table.name)))
    }

    async fn evict(&mut self, condition: &str) -> Result<()> {
        let query = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE backend_xid IN (SELECT xmax FROM tidemill.progress WHERE {condition})"
        );
        self.query(&query).await.map(drop)
    }

    async fn instance(&mut self) -> Result<String> {
        self.connection.instance().await.map_err(Fault::into_error)
    }

    async fn close(self: Box<Self>) {
        self.connection.close().await;
    }
}

/// The server would cut a longer one.
fn check_name(name: &str) -> Result<()> {
    if name.len() <= MAX_NAME_BYTES {
        return Ok(());
    }
    let cause = format!("the name {name} is longer than PostgreSQL's {MAX_NAME_BYTES} bytes");
    Err(Error::new(ErrorKind::Prerequisite, cause, "route the table to a shorter name, or leave the column out"))
}

/// `native` is the target's type of the same name as the source's, where the source is PostgreSQL too.
fn column_type(column: &Column, ty: &Type, native: Option<&String>) -> String {
    let (size, name) = (column.declared.size, column.source_type.trim_start_matches('_'));
    let sized = |name: &str, size: Option<u32>| size.map_or(name.to_owned(), |size| format!("{name}({size})"));
    match (ty, native) {
        (Type::Array(element), _) => {
            let native = native.map(|it| it.trim_end_matches("[]").to_owned());
            return format!("{}[]", column_type(column, element, native.as_ref()));
        }
        (Type::Text, _) if size.is_some_and(|size| (1..=10 << 20).contains(&size)) => {
            return sized(if name == "bpchar" { "char" } else { "varchar" }, size);
        }
        (Type::Decimal { precision: Some(precision), scale }, _) if name != "money" => {
            return format!("numeric({precision},{})", scale.unwrap_or(0));
        }
        (Type::Bits { length: Some(length) }, _) => return format!("bit({length})"),
        (Type::Bits { length: None }, _) => return sized("varbit", size),
        (Type::Timestamp { precision: precision @ ..6 }, _) => return format!("timestamp({precision})"),
        (Type::Time { precision: precision @ ..6 }, Some(_)) => return format!("time({precision})"),
        (Type::TimestampTz, _) => return sized("timestamptz", size),
        (_, Some(native)) => native,
        (Type::Bool, _) => "boolean",
        (Type::Int16, _) => "smallint",
        (Type::Int32, _) => "integer",
        (Type::Int64, _) => "bigint",
        (Type::UInt64, _) => "numeric(20)",
        (Type::Float32, _) => "real",
        (Type::Float64, _) => "double precision",
        (Type::Decimal { .. }, _) => "numeric",
        (Type::Bytes, _) => "bytea",
        (Type::Json, _) => "jsonb",
        (Type::Uuid, _) => "uuid",
        (Type::Date, _) => "date",
        // MySQL's may be negative, and longer than a day.
        (Type::Time { .. } | Type::Interval, _) => "interval",
        (Type::TimeTz, _) => "timetz",
        (Type::Timestamp { .. }, _) => "timestamp",
        (Type::Text | Type::Enum | Type::Record(_) | Type::Other, _) => "text",
    }
    .to_owned()
}
