//! What today's catalog says: which tables there are, their columns, and the foreign keys that cascade.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use super::column::Spec;
use super::place;
use super::server::{Facts, Server};
use crate::change::{Cascade, Reaction, Table, TableId, TableName};
use crate::client::mysql::fault::code;
use crate::client::mysql::{Connection, Record, literal, quote_name, quote_table};
use crate::config::lexer::{Quoting, Token, tokens};
use crate::error::{Error, ErrorKind, Result};
use crate::source::TableInfo;

const SYSTEM: [&str; 5] = ["mysql", "sys", "information_schema", "performance_schema", "tidemill"];
/// The bits of a table's id that come from its own name. Those above come from its schema's.
const TABLE_BITS: u32 = 47;

pub fn is_system(schema: &str) -> bool {
    SYSTEM.contains(&schema)
}

/// FNV-1a, mixed. Ids are stored, so it must never change.
fn hash(facts: &Facts, parts: &[&str]) -> u64 {
    let name = if facts.folds_case { parts.join("\0").to_lowercase() } else { parts.join("\0") };
    let hash = name
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The log has no lasting id for a table, so it is a function of the name.
pub fn id(facts: &Facts, name: &TableName) -> TableId {
    TableId(ids(facts, &name.schema).start().0 | hash(facts, &[&name.schema, &name.table]) >> (64 - TABLE_BITS))
}

/// Those that the tables of a schema can have.
pub fn ids(facts: &Facts, schema: &str) -> RangeInclusive<TableId> {
    let first = hash(facts, &[schema]) >> (TABLE_BITS + 1) << TABLE_BITS;
    TableId(first)..=TableId(first + (1 << TABLE_BITS) - 1)
}

/// SQL that is true if the column names a schema that the source reads.
fn is_read(server: &Server, column: &str) -> String {
    let only = server.database.as_ref().map(|name| format!(" AND {column} = {}", literal(name))).unwrap_or_default();
    format!("{column} NOT IN ({}){only}", SYSTEM.map(literal).join(","))
}

pub async fn tables(server: &Server) -> Result<Vec<TableInfo>> {
    let facts = server.facts().await?;
    let (_, [logged, unlogged]) = server.with_sql(async |sql| place::status_through(sql, &facts).await).await?;
    check_not_a_silent_replica(server, &facts).await?;
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, TABLE_TYPE FROM information_schema.TABLES
         WHERE TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED') AND {}",
        is_read(server, "TABLE_SCHEMA")
    );
    let (rows, keys) = (server.rows(&query).await?, ForeignKeys::load(server, &facts).await?);
    let (mut names, mut follows) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    keys.cascades.iter().for_each(|key| follows.entry(&key.child).or_default().push(id(&facts, &key.parent)));
    let mut tables = Vec::new();
    for row in rows {
        let name = TableName::new(row.text(0), row.text(1));
        let (id, quoted) = (id(&facts, &name), quote_table(&name));
        let lists = |schemas: &str| schemas.split(',').any(|schema| schema == name.schema);
        let obstacle = match names.insert(id, name.clone()) {
            Some(other) => Some((format!("{name} and {other} have the same id"), "rename one of them".to_owned())),
            None if lists(&unlogged) || !logged.is_empty() && !lists(&logged) => Some((
                format!("the server leaves {name} out of its binary log"),
                "change its binlog-do-db or binlog-ignore-db, or exclude the table".to_owned(),
            )),
            None if row.text(2) != "BASE TABLE" => Some((
                format!("{name} is system-versioned, so its log has history rows that are no changes"),
                "exclude the table".to_owned(),
            )),
            None if keys.hidden.contains(&name) => Some((
                format!("this user cannot see whether the foreign keys of {name} cascade"),
                format!("GRANT REFERENCES ON {quoted} TO its account"),
            )),
            None => None,
        };
        let obstacle = obstacle.map(|(cause, remedy)| Error::new(ErrorKind::Prerequisite, cause, remedy));
        tables.push(TableInfo { id, follows: follows.remove(&name).unwrap_or_default(), name, obstacle });
    }
    *server.names.lock() = names;
    tables.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(tables)
}

async fn check_not_a_silent_replica(server: &Server, facts: &Facts) -> Result<()> {
    let is_silent = match (facts.logs_replicated_changes(), facts.is_mariadb) {
        (true, _) => false,
        (false, true) => server.one("SHOW GLOBAL STATUS LIKE 'Slave_running'").await?.text(1) == "ON",
        (false, false) if facts.version >= (8, 0, 22) => !server.rows("SHOW REPLICA STATUS").await?.is_empty(),
        (false, false) => !server.rows("SHOW SLAVE STATUS").await?.is_empty(),
    };
    let cause = "the server is a replica, and does not log the changes that it replicates";
    let remedy = "start it with log-replica-updates (on MariaDB, log-slave-updates), or name the primary in the URI";
    if is_silent { Err(Error::new(ErrorKind::Prerequisite, cause, remedy)) } else { Ok(()) }
}

pub async fn name_of(server: &Server, table: TableId) -> Result<TableName> {
    if !server.names.lock().contains_key(&table) {
        tables(server).await?;
    }
    let name = server.names.lock().get(&table).cloned();
    name.ok_or_else(|| dropped("a table"))
}

/// The condition that finds a table's rows in `information_schema`.
pub fn its(name: &TableName) -> String {
    format!("TABLE_SCHEMA = {} AND TABLE_NAME = {}", literal(&name.schema), literal(&name.table))
}

/// The catalog hides a table that this user may not read, and a query tells that from one which is not there.
pub async fn has(server: &Server, name: &TableName) -> Result<bool> {
    let probe = format!(
        "SELECT 1 FROM {} LIMIT 0; SELECT 1 FROM information_schema.TABLES WHERE {}
         AND TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')",
        quote_table(name),
        its(name)
    );
    let ask = async |sql: &mut Connection| match sql.rows(&probe).await {
        Err(fault) if fault.code.is_some_and(|it| code::NOT_THERE.contains(&it)) => Ok(false),
        outcome => outcome.map(|rows| !rows.is_empty()),
    };
    server.with_sql(ask).await
}

/// What a new table of the schema gets today. Empty if the schema has gone.
pub async fn collation(server: &Server, schema: &str) -> Result<String> {
    let query = "SELECT DEFAULT_COLLATION_NAME FROM information_schema.SCHEMATA WHERE SCHEMA_NAME =";
    Ok(server.one(&format!("{query} {}", literal(schema))).await?.text(0).to_owned())
}

pub fn dropped(name: impl std::fmt::Display) -> Error {
    let cause = format!("{name} was dropped meanwhile, or this user may no longer see it");
    Error::new(ErrorKind::Unavailable, cause, "GRANT SELECT on it, or leave it out of the table filter")
}

/// The foreign keys that change rows without the log saying so.
#[derive(Default)]
pub struct ForeignKeys {
    cascades: Vec<Cascade>,
    /// The tables with a foreign key whose actions this user may not see.
    hidden: HashSet<TableName>,
}

impl ForeignKeys {
    pub async fn load(server: &Server, facts: &Facts) -> Result<Self> {
        if facts.logs_cascades() {
            return Ok(Self::default());
        }
        let columns = format!(
            "SELECT TABLE_SCHEMA, TABLE_NAME, CONSTRAINT_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME,
                    REFERENCED_COLUMN_NAME, COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE
             WHERE REFERENCED_TABLE_NAME IS NOT NULL AND {} ORDER BY ORDINAL_POSITION",
            is_read(server, "TABLE_SCHEMA")
        );
        let constraint = |row: &Record| (TableName::new(row.text(0), row.text(1)), row.text(2).to_owned());
        let mut keys = BTreeMap::new();
        for row in server.rows(&columns).await? {
            let (parent, child) = (TableName::new(row.text(3), row.text(4)), constraint(&row).0);
            let (columns, collations, derived, on_delete, on_update) = Default::default();
            let new = Cascade { parent, child, columns, collations, derived, on_delete, on_update };
            keys.entry(constraint(&row)).or_insert(new).columns.push((row.text(5).to_owned(), row.text(6).to_owned()));
        }
        if keys.is_empty() {
            return Ok(Self::default());
        }
        let rules = format!(
            "SELECT CONSTRAINT_SCHEMA, TABLE_NAME, CONSTRAINT_NAME, DELETE_RULE, UPDATE_RULE
             FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE {} ORDER BY 1, 2, 3",
            is_read(server, "CONSTRAINT_SCHEMA")
        );
        let reaction = |rule: &str| match rule {
            "CASCADE" => Some(Reaction::Follow),
            "SET NULL" => Some(Reaction::SetNull),
            _ => None,
        };
        let details = format!(
            "SELECT TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME, COLLATION_NAME, GENERATION_EXPRESSION
             FROM information_schema.COLUMNS WHERE {} AND (COLLATION_NAME IS NOT NULL OR GENERATION_EXPRESSION <> '')",
            is_read(server, "TABLE_SCHEMA")
        );
        let mut by_table = HashMap::<_, Vec<_>>::new();
        for row in server.rows(&details).await? {
            by_table.entry(constraint(&row).0).or_default().push(row);
        }
        let in_detail = |mut key: Cascade| {
            let rows = by_table.get(&key.child).map_or(&[][..], |rows| rows);
            for (_, name) in &key.columns {
                let collation = rows.iter().find(|row| row.text(2) == name).map(|row| row.text(3).to_owned());
                key.collations.push(collation.filter(|it| !it.is_empty()));
                let derived = rows.iter().filter(|row| row.text(4).contains(&quote_name(name)));
                key.derived.extend(derived.map(|row| row.text(2).to_owned()));
            }
            key
        };
        let mut cascades = Vec::new();
        for row in &server.rows(&rules).await? {
            let [on_delete, on_update] = [3, 4].map(|index| reaction(row.text(index)));
            let key = keys.remove(&constraint(row)).filter(|_| on_delete.or(on_update).is_some());
            cascades.extend(key.map(|key| Cascade { on_delete, on_update, ..in_detail(key) }));
        }
        Ok(Self { cascades, hidden: keys.into_keys().map(|(table, _)| table).collect() })
    }

    pub fn is_empty(&self) -> bool {
        self.cascades.is_empty()
    }

    /// Those that lead into the table, and those that lead on from it, however far.
    pub fn around(&self, table: &TableName) -> Vec<Cascade> {
        let mut reached = HashSet::from([table]);
        while let Some(next) =
            self.cascades.iter().find(|it| reached.contains(&it.parent) && !reached.contains(&it.child))
        {
            reached.insert(&next.child);
        }
        self.cascades.iter().filter(|key| key.child == *table || reached.contains(&key.parent)).cloned().collect()
    }
}

/// Empty if there is no such table. The second is true for a column in MariaDB's old format with fractions of a second.
pub async fn columns(server: &Server, name: &TableName) -> Result<Vec<(Spec, bool)>> {
    let its = its(name);
    let key = format!(
        "SELECT COLUMN_NAME FROM information_schema.STATISTICS WHERE {its} AND INDEX_NAME = 'PRIMARY' ORDER BY SEQ_IN_INDEX"
    );
    let query = format!(
        "SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, COALESCE(DATETIME_PRECISION, NUMERIC_PRECISION, CHARACTER_MAXIMUM_LENGTH),
                NUMERIC_SCALE, COLLATION_NAME, COLUMN_KEY FROM information_schema.COLUMNS WHERE {its} ORDER BY ORDINAL_POSITION"
    );
    let (key, rows) = (server.rows(&key).await?, server.rows(&query).await?);
    // Without a primary key, the first unique one over columns that cannot be NULL stands in.
    let stand_in = || rows.iter().filter(|row| row.text(6) == "PRI");
    let key: Vec<_> = if key.is_empty() { stand_in().collect() } else { key.iter().collect() };
    let spec = |row: &Record| {
        let declared: Vec<_> = tokens(row.text(2), Quoting { ansi_quotes: false, backslash_escapes: true }).collect();
        let label = |token: &Token<'_>| if let Token::Text(label) = token { Some(label.clone()) } else { None };
        let spec = Spec {
            name: row.text(0).to_owned(),
            ty: row.text(1).to_owned(),
            is_unsigned: declared.iter().any(|token| token.is("unsigned")),
            size: row.number(3).unwrap_or(0),
            scale: row.number(4).unwrap_or(0),
            collation: Some(row.text(5).to_owned()).filter(|name| !["", "binary"].contains(&&**name)),
            labels: declared.iter().filter_map(label).collect(),
            key_rank: (0..).zip(&key).find(|(_, part)| part.text(0) == row.text(0)).map(|(rank, _)| rank),
        };
        let is_old = row.text(2).ends_with("/* mariadb-5.3 */") && spec.size > 0;
        (spec, is_old)
    };
    Ok(rows.iter().map(spec).collect())
}

/// None if there is no such table.
pub async fn layout(server: &Server, name: &TableName) -> Result<Option<Table>> {
    let (facts, columns) = (server.facts().await?, columns(server, name).await?);
    let table = Table::new(id(&facts, name), name.clone(), columns.into_iter().map(|(spec, _)| spec.column()));
    let cascades = ForeignKeys::load(server, &facts).await?.around(name);
    Ok((!table.columns.is_empty()).then_some(Table { cascades, ..table }))
}
