//! Reads the statements that make, change, rename and drop tables and databases.
//!
//! It goes only as deep as it must. What it does not know of a statement is left to a target that can run it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::definition::{self, Constraint, Definition};
use super::words::{Words, pieces};
use crate::change::{
    ColumnChange, Piece, RowEffect, SchemaChange, SchemaChangeKind as Kind, Statement, Table, TableId, TableName,
};
use crate::client::mysql::{quote_name, quote_table};
use crate::config::lexer::{Quoting, placed_tokens};

/// The clauses of an `ALTER TABLE` that leave columns and rows as they are.
const OPTIONS: &[&str] = &[
    "ALTER",
    "AUTO_INCREMENT",
    "AVG_ROW_LENGTH",
    "CHARACTER SET",
    "CHARSET",
    "CHECKSUM",
    "COLLATE",
    "COMMENT",
    "COMPRESSION",
    "DEFAULT",
    "DISABLE KEYS",
    "ENABLE KEYS",
    "ENCRYPTION",
    "ENGINE",
    "FORCE",
    "KEY_BLOCK_SIZE",
    "MAX_ROWS",
    "MIN_ROWS",
    "PACK_KEYS",
    "PARTITION BY",
    "ROW_FORMAT",
    "STATS_AUTO_RECALC",
    "STATS_PERSISTENT",
    "STATS_SAMPLE_PAGES",
    "TABLESPACE",
    "WITH VALIDATION",
    "WITHOUT VALIDATION",
];
/// What may be done to partitions without changing a row.
const UPKEEP: &[&str] = &["ADD", "ANALYZE", "CHECK", "COALESCE", "OPTIMIZE", "REBUILD", "REORGANIZE", "REPAIR"];
/// A target that ran them would get other values.
const VOLATILE: &[&str] = &[
    "UUID",
    "UUID_SHORT",
    "SYS_GUID",
    "RAND",
    "RANDOM_BYTES",
    "SYSDATE",
    "NEXTVAL",
    "CONNECTION_ID",
    "USER",
    "CURRENT_USER",
];

/// One schema change. A statement may make several.
#[derive(Debug, PartialEq)]
pub struct Ddl {
    /// The first table that it touches, without an id, and with the columns and indexes that it defines.
    pub table: Table,
    /// The further ones.
    pub others: Vec<TableName>,
    pub change: SchemaChange,
}

/// What a statement is read under.
#[derive(Clone, Default)]
pub struct Context {
    /// With no pieces yet.
    pub statement: Statement,
    pub is_strict: bool,
    /// The server keeps names in lower case.
    pub lowers_names: bool,
}

pub struct Parser<'a> {
    text: &'a str,
    /// Where the statement itself begins.
    start: usize,
    context: &'a Context,
    marks: Vec<(Range<usize>, Piece)>,
    statement: Statement,
    ddl: Ddl,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str, start: usize, context: &'a Context) -> Self {
        let table = Table::new(TableId(0), TableName::new("", ""), []);
        let ddl = Ddl { table, others: Vec::new(), change: SchemaChange::default() };
        Self { text, start, context, marks: Vec::new(), statement: context.statement.clone(), ddl }
    }

    /// Empty for a statement about anything else. None if it cannot be understood.
    pub fn read(mut self, mut words: Words<'_>) -> Option<Vec<Ddl>> {
        let whole = words;
        if words.take_any(&["DROP TABLE", "DROP TABLES"]) {
            words.take("IF EXISTS");
            return words.list().map(|mut it| self.table(&mut it).map(|name| self.dropping(name))).collect();
        } else if words.take_any(&["DROP DATABASE", "DROP SCHEMA"]) {
            words.take("IF EXISTS");
            self.schema(&mut words, Kind::DropSchema)?;
        } else if words.take_any(&["ALTER DATABASE", "ALTER SCHEMA"]) {
            let is_unnamed = { words }.take_any(&[
                "DEFAULT",
                "CHARACTER SET",
                "CHARSET",
                "COLLATE",
                "ENCRYPTION",
                "READ ONLY",
                "COMMENT",
            ]);
            // A target must stay writable.
            if words.after("READ ONLY").is_some() {
                return Some(Vec::new());
            } else if is_unnamed {
                let (end, schema) = (whole.up_to(&words).end, self.statement.schema.clone());
                self.marks.extend([(end..end, Piece::Text(" ".to_owned())), (end..end, Piece::Schema(schema.clone()))]);
                (self.ddl.change.kind, self.ddl.table.name.schema) = (Kind::AlterSchema, schema);
            } else {
                self.schema(&mut words, Kind::AlterSchema)?;
            }
        } else if words.take_any(&["RENAME TABLE", "RENAME TABLES"]) {
            self.rename(words)?;
        } else if words.take("DROP INDEX") {
            words.take("IF EXISTS");
            let (name, table) = (words.name()?, self.table(&mut words.after("ON")?)?);
            return self.drop_index(name, table);
        } else if words.take("CREATE") {
            return self.create(words);
        } else if words.take("ALTER") {
            let drops_duplicates = [words.take("ONLINE"), words.take("IGNORE")][1];
            if !words.take("TABLE") {
                return Some(Vec::new());
            }
            self.affect(if drops_duplicates { RowEffect::Unknown } else { RowEffect::Described });
            self.alter(words)?;
        } else {
            return Some(Vec::new());
        }
        Some(vec![self.finish()])
    }

    /// Any name in a statement that cannot be understood may be that of a table which it has changed.
    pub fn suspect(&self, mut words: Words<'_>) -> Vec<Ddl> {
        let mut names = BTreeSet::new();
        while words.peek().is_some() {
            names.extend([
                { words }.table(&self.statement.schema),
                words.name().map(|it| TableName::new(&self.statement.schema, it)),
            ]);
        }
        let change = SchemaChange { rows: RowEffect::Unknown, ..SchemaChange::default() };
        let ddl = |name| Ddl {
            table: Table::new(TableId(0), self.folded(name), []),
            others: Vec::new(),
            change: change.clone(),
        };
        names.into_iter().flatten().map(ddl).collect()
    }

    fn finish(mut self) -> Ddl {
        let statement = Statement { pieces: pieces(self.text, self.start, self.marks), ..self.statement };
        let mut seen = BTreeSet::from([self.ddl.table.name.clone()]);
        self.ddl.others.retain(|name| seen.insert(name.clone()));
        self.ddl.change.statement = Some(Arc::new(statement));
        self.ddl
    }

    fn affect(&mut self, rows: RowEffect) {
        self.ddl.change.rows = self.ddl.change.rows.max(rows);
    }

    fn folded(&self, name: TableName) -> TableName {
        if self.context.lowers_names {
            TableName::new(name.schema.to_lowercase(), name.table.to_lowercase())
        } else {
            name
        }
    }

    fn table_in(&mut self, words: &mut Words<'_>, schema: &str) -> Option<TableName> {
        let (start, name) = (*words, self.folded(words.table(schema)?));
        self.marks.push((start.up_to(words), Piece::Table(name.clone())));
        Some(name)
    }

    fn table(&mut self, words: &mut Words<'_>) -> Option<TableName> {
        self.table_in(words, &self.context.statement.schema)
    }

    fn schema(&mut self, words: &mut Words<'_>, kind: Kind) -> Option<()> {
        let (start, name) = (*words, self.folded(TableName::new(words.name()?, "")));
        self.marks.push((start.up_to(words), Piece::Schema(name.schema.clone())));
        (self.ddl.change.kind, self.ddl.table.name) = (kind, name);
        Some(())
    }

    /// Marks a clause, unless a comment begins or ends in it.
    fn mark(&mut self, range: Range<usize>, piece: impl FnOnce(String) -> Piece) {
        let text = self.text.get(range.clone()).filter(|text| !text.contains("/*") && !text.contains("*/"));
        self.marks.extend(text.map(|text| (range, piece(text.to_owned()))));
    }

    /// Marks the tables that foreign keys refer to, and the storage engine.
    fn mark_options(&mut self, mut words: Words<'_>) {
        while let (start, Some(token)) = (words, words.next()) {
            if token.is("REFERENCES") {
                self.table_in(&mut words, &self.ddl.table.name.schema.clone());
            } else if token.is("ENGINE") && { words.take("=") || !{ words }.take_any(&[",", ")"]) } {
                let engine = words.peek().and_then(|it| it.name()).unwrap_or_default().to_lowercase();
                if ["myisam", "aria", "memory", "heap", "archive", "csv", "blackhole"].contains(&&*engine) {
                    words.next();
                    self.mark(start.up_to(&words), Piece::Engine);
                    self.affect(if engine == "blackhole" { RowEffect::Unknown } else { RowEffect::Described });
                }
            }
        }
    }

    fn dropping(&self, name: TableName) -> Ddl {
        let statement = Some(self.statement.about("DROP TABLE IF EXISTS", &name));
        let change = SchemaChange { statement, ..SchemaChange::new(Kind::Drop) };
        Ddl { table: Table::new(TableId(0), name, []), others: Vec::new(), change }
    }

    fn drop_index(self, index: String, table: TableName) -> Option<Vec<Ddl>> {
        let text = format!("ALTER TABLE {} DROP INDEX {}", quote_table(&table), quote_name(&index));
        let tokens = Vec::from_iter(placed_tokens(&text, Quoting { ansi_quotes: false, backslash_escapes: true }));
        Parser::new(&text, 0, self.context).read(Words { rest: &tokens })
    }

    fn rename(&mut self, mut words: Words<'_>) -> Option<()> {
        words.take("IF EXISTS");
        let pair = |mut pair: Words<'_>| Some((self.table(&mut pair)?, self.table(&mut pair.after("TO")?)?));
        let renames: Arc<[_]> = words.list().map(pair).collect::<Option<_>>()?;
        // A name that is free before and after stands for no table.
        let (mut had_rows, mut has_rows) = (BTreeSet::new(), BTreeSet::new());
        for (old, new) in renames.iter() {
            had_rows.extend((!has_rows.remove(old)).then_some(old));
            has_rows.insert(new);
        }
        let names = renames.iter().flat_map(|(old, new)| [old, new]);
        self.ddl.others = names.filter(|name| had_rows.contains(name) || has_rows.contains(name)).cloned().collect();
        self.ddl.table.name = self.ddl.others.first()?.clone();
        self.statement.swaps_rows = had_rows == has_rows;
        (self.ddl.change.kind, self.ddl.change.renames) = (Kind::Rename, renames);
        Some(())
    }

    fn create(mut self, mut words: Words<'_>) -> Option<Vec<Ddl>> {
        let (start, replaces) = (words, words.take("OR REPLACE"));
        let is_schema = { words }.take_any(&["DATABASE", "SCHEMA"]);
        let is_unique = [words.take("UNIQUE"), words.take_any(&["FULLTEXT", "SPATIAL", "VECTOR"])];
        if words.take("INDEX") {
            words.take("IF NOT EXISTS");
            let (name, mut rest) = (words.name()?, words.after("ON")?);
            self.ddl.table.name = self.table(&mut rest)?;
            let plain = definition::index(Some(name), rest.group()?).filter(|_| !is_unique[1]);
            self.constrain(Constraint::Index { is_unique: is_unique[0], plain });
            return Some(vec![self.finish()]);
        }
        let replacing = start.up_to(&words);
        if !words.take_any(&["TABLE", "DATABASE", "SCHEMA"]) {
            return Some(Vec::new());
        }
        self.marks.extend(replaces.then(|| (replacing, Piece::Text(String::new()))));
        self.ddl.change.is_conditional = words.take("IF NOT EXISTS");
        let replaced = if is_schema {
            self.schema(&mut words, Kind::CreateSchema)?;
            let pieces =
                vec![Piece::Text("DROP DATABASE ".to_owned()), Piece::Schema(self.ddl.table.name.schema.clone())];
            let statement = Some(Arc::new(Statement { pieces, ..self.statement.clone() }));
            Ddl {
                change: SchemaChange { statement, ..SchemaChange::new(Kind::DropSchema) },
                ..self.dropping(self.ddl.table.name.clone())
            }
        } else {
            self.define(words)?;
            self.dropping(self.ddl.table.name.clone())
        };
        Some(replaces.then_some(replaced).into_iter().chain([self.finish()]).collect())
    }

    fn define(&mut self, mut words: Words<'_>) -> Option<()> {
        (self.ddl.change.kind, self.ddl.table.name) = (Kind::Create, self.table(&mut words)?);
        self.mark_options(words);
        self.ddl.change.rows = RowEffect::Described;
        if let Some(mut model) =
            Some(words).filter(|it| { *it }.take("LIKE")).or({ words }.group().filter(|it| { *it }.take("LIKE")))
        {
            model.next();
            self.ddl.change.like = Some(self.table(&mut model)?);
            self.ddl.others.extend(self.ddl.change.like.clone());
            return Some(());
        }
        let (start, parts) = (words, words.group()?);
        // Only a session that logs statements leaves the query in.
        words.after("SELECT").is_none().then_some(())?;
        if ["CHARSET", "CHARACTER SET", "CHAR SET", "COLLATE"].iter().all(|option| words.after(option).is_none()) {
            let end = start.up_to(&words).end;
            self.marks.push((end..end, Piece::Inherited(String::new())));
        }
        if let Some(last) = words.rest.len().checked_sub(2).map(|at| Words { rest: &words.rest[at..] })
            && { last }.take("START TRANSACTION")
        {
            self.marks.push((last.range(), Piece::Text(String::new())));
        }
        let (mut key, mut has_unique) = (Vec::new(), false);
        for part in parts.list() {
            match (definition::constraint(part), definition::column(part, self.statement.is_mariadb)) {
                (Some(Constraint::Primary(Some(columns))), _) => key = columns,
                (Some(constraint), _) => {
                    has_unique |= matches!(constraint, Constraint::Index { is_unique: true, .. });
                    self.constrain(constraint);
                }
                (None, Some(Definition { column, is_unique, is_counter, .. })) => {
                    has_unique |= is_unique;
                    self.ddl.table.counters.extend(is_counter.then(|| (column.name.clone(), 1)));
                    self.ddl.table.columns.push(column);
                }
                (None, None) => self.affect(RowEffect::ByStatement),
            }
        }
        for (rank, name) in (0..=u16::MAX).zip(key) {
            let Some(index) = self.ddl.table.find(&name) else { continue };
            let column = &mut self.ddl.table.columns[index];
            (column.key, column.declared.key_rank) = (true, rank);
        }
        // A unique index may stand in for the key, and a setting may add one.
        if has_unique && !self.ddl.table.has_key() || words.after("SYSTEM VERSIONING").is_some() {
            self.affect(RowEffect::ByStatement);
        }
        Some(())
    }

    fn constrain(&mut self, constraint: Constraint) {
        match constraint {
            Constraint::Primary(_) => self.affect(RowEffect::ByStatement),
            Constraint::Temporal => self.affect(RowEffect::Unknown),
            Constraint::Index { plain, is_unique } => {
                self.ddl.change.may_gain_key |= is_unique;
                self.ddl.table.indexes.extend(plain);
            }
            Constraint::Other => {}
        }
    }

    fn alter(&mut self, mut words: Words<'_>) -> Option<()> {
        words.take("IF EXISTS");
        self.ddl.table.name = self.table(&mut words)?;
        if words.take("WAIT") {
            words.next();
        }
        words.take("NOWAIT");
        self.mark_options(words);
        for mut clause in words.list() {
            if clause.take("ORDER BY") || self.partitions(clause)? {
                break;
            }
            self.clause(clause)?;
        }
        let change = &mut self.ddl.change;
        change.kind = if words.list().count() == 1 && !change.renames.is_empty() { Kind::Rename } else { Kind::Alter };
        Some(())
    }

    /// Whether it is about partitions, and so the last clause.
    fn partitions(&mut self, mut clause: Words<'_>) -> Option<bool> {
        let mut does = |verb: &str| clause.take(&format!("{verb} PARTITION"));
        if ["DROP", "TRUNCATE"].into_iter().any(&mut does) {
            self.affect(RowEffect::ByStatement);
        } else if does("EXCHANGE") {
            let other = self.table(&mut clause.after("WITH TABLE")?)?;
            self.ddl.others.push(other);
            self.statement.swaps_rows = true;
            self.affect(RowEffect::ByStatement);
        } else if !UPKEEP.iter().copied().any(does) && !clause.take("REMOVE PARTITIONING") {
            // These bring or take rows that are in no other table, or make or drop one.
            return (!clause.take_any(&["DISCARD", "IMPORT", "CONVERT PARTITION", "CONVERT TABLE"])).then_some(false);
        }
        self.statement.needs_partitions = true;
        Some(true)
    }

    fn clause(&mut self, mut words: Words<'_>) -> Option<()> {
        const OBJECTS: [&str; 5] = ["INDEX", "KEY", "FOREIGN KEY", "CHECK", "CONSTRAINT"];
        let (range, mut ahead) = (words.range(), words);
        let drops = words.take("DROP");
        if (drops || words.take_any(&["RENAME", "ALTER"]))
            && let Some(object) = OBJECTS.into_iter().find(|it| words.take(it))
        {
            let object = match object {
                "KEY" => "INDEX",
                "CHECK" => "CONSTRAINT",
                other => other,
            };
            words.take("IF EXISTS");
            let name = words.name()?;
            if name.eq_ignore_ascii_case("PRIMARY") {
                self.affect(RowEffect::ByStatement);
            }
            self.ddl.change.dropped_indexes.extend((drops && object != "FOREIGN KEY").then(|| name.clone()));
            self.ddl.change.unsettles_cascades |= drops && object != "INDEX";
            self.mark(range, |text| Piece::About(format!("{object} {name}"), text));
        } else if ahead.take_any(&["ALGORITHM", "LOCK"]) {
            self.mark(range, Piece::Hint);
        } else if ahead.take_any(&["DROP SYSTEM VERSIONING", "DROP PERIOD"]) {
            self.affect(RowEffect::Unknown);
        } else if ahead.take("DROP PRIMARY KEY") {
            self.affect(RowEffect::ByStatement);
        } else if ahead.take("DROP") {
            self.column_follows(&mut ahead);
            self.ddl.change.columns.push(ColumnChange::Drop(ahead.name()?));
        } else if ahead.take("RENAME COLUMN") {
            self.column_follows(&mut ahead);
            self.ddl.change.columns.push(ColumnChange::Rename(ahead.name()?, ahead.after("TO")?.name()?));
        } else if ahead.take("RENAME") {
            ahead.take_any(&["TO", "AS", "="]);
            let (old, new) = (self.ddl.table.name.clone(), self.table(&mut ahead)?);
            self.ddl.change.renames = Some((old, new.clone())).into_iter().filter(|(old, new)| old != new).collect();
            self.ddl.others = vec![new];
        } else if ahead.take("ADD") {
            self.add(ahead)?;
        } else if let Some(renames) = ["MODIFY", "CHANGE"].iter().position(|verb| ahead.take(verb)) {
            self.column_follows(&mut ahead);
            let old = if renames == 1 { ahead.name()? } else { { ahead }.name()? };
            self.modify(old, ahead)?;
        } else {
            let keeps_text =
                ahead.take("CONVERT TO").then(|| self.context.is_strict && ahead.after("binary").is_none());
            let is_harmless = keeps_text.unwrap_or_else(|| ahead.take_any(OPTIONS));
            self.affect(if is_harmless { RowEffect::Described } else { RowEffect::ByStatement });
        }
        Some(())
    }

    fn column_follows(&mut self, words: &mut Words<'_>) {
        words.take("COLUMN");
        self.ddl.change.is_conditional |= words.take_any(&["IF EXISTS", "IF NOT EXISTS"]);
    }

    fn add(&mut self, mut words: Words<'_>) -> Option<()> {
        let is_column = { words }.take("COLUMN");
        self.column_follows(&mut words);
        for part in { words }.group().unwrap_or(words).list() {
            if let Some(constraint) =
                definition::constraint(part).filter(|_| !is_column || part.range() != words.range())
            {
                self.constrain(constraint);
                continue;
            }
            self.check_repeatable(part);
            match definition::column(part, self.statement.is_mariadb) {
                Some(Definition { column, value: Some(value), is_unique, .. }) => {
                    self.ddl.change.may_gain_key |= is_unique;
                    self.ddl.change.columns.push(ColumnChange::Add(column, value));
                }
                _ => self.affect(RowEffect::ByStatement),
            }
        }
        Some(())
    }

    /// Rows are numbered in the order in which they are stored, which a target need not share.
    fn check_repeatable(&mut self, definition: Words<'_>) {
        let is_call =
            |pair: &[super::words::Placed<'_>]| pair[1].0.is("(") && VOLATILE.iter().any(|name| pair[0].0.is(name));
        let numbers = ["AUTO_INCREMENT", "SERIAL", "NEXT VALUE"].iter().any(|it| definition.after(it).is_some());
        if numbers || definition.rest.windows(2).any(is_call) {
            self.affect(RowEffect::Unknown);
        }
    }

    fn modify(&mut self, old: String, words: Words<'_>) -> Option<()> {
        let new = { words }.name()?;
        self.ddl.change.columns.extend((old != new).then(|| ColumnChange::Rename(old.clone(), new)));
        match definition::column(words, self.statement.is_mariadb) {
            Some(Definition { column, is_unique, is_derived, is_counter, .. }) => {
                self.ddl.table.counters.extend(is_counter.then(|| (column.name.clone(), 1)));
                self.statement.derived.extend(is_derived.then(|| old.clone()));
                // Without strict mode the server cuts what does not fit.
                if is_derived || column.key || !self.context.is_strict {
                    self.affect(RowEffect::ByStatement);
                }
                self.ddl.change.may_gain_key |= is_unique;
                self.ddl.change.columns.push(ColumnChange::Retype(old, column));
            }
            None => self.affect(RowEffect::ByStatement),
        }
        Some(())
    }
}
