//! What a statement in the log means for the rows. Decoding rows never depends on this.

use super::cursor::Cursor;
use super::dump::kind;
use crate::change::TableName;
use crate::config::lexer::{Quoting, Token, tokens};

#[derive(Debug, PartialEq)]
pub enum Statement {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    XaStart,
    /// Each with the transaction's id, as the server spells it.
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    Truncate(TableName),
    /// It changes or moves rows without an event for them. The text reads like "was renamed".
    Breaks(Vec<Scope>, &'static str),
    /// It changes no row, and may change a table's columns or foreign keys.
    Other,
}

#[derive(Debug, PartialEq)]
pub enum Scope {
    Table(TableName),
    Schema(String),
    All,
}

pub const AS_STATEMENT: &str =
    "may have been written by a statement that was logged as text, with binlog_format other than ROW";
const ANSI_QUOTES: u64 = 1 << 2;
const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;

impl Statement {
    /// Reads a query event.
    pub fn of_event(event: u8, data: &[u8]) -> Option<Self> {
        let mut data = Cursor(data);
        data.take(8)?;
        let (schema_length, _error) = (data.byte()?, data.take(2)?);
        let variables = data.counted(2)?;
        let (schema, _) = (data.take(schema_length.into())?, data.byte()?);
        let inflated = if event == kind::COMPRESSED_QUERY { Some(data.inflate()?) } else { None };
        let text = inflated.as_deref().unwrap_or(data.0);
        if text == b"BEGIN" {
            return Some(Self::Begin);
        }
        // The flags come first if at all, and then the mode.
        let mode = match variables.strip_prefix(&[0]).map_or(Some(variables), |rest| rest.get(4..))? {
            [1, mode @ ..] => Cursor(mode).le(8)?,
            _ => 0,
        };
        let quoting =
            Quoting { ansi_quotes: mode & ANSI_QUOTES != 0, backslash_escapes: mode & NO_BACKSLASH_ESCAPES == 0 };
        Some(Self::parse(&String::from_utf8_lossy(text), &String::from_utf8_lossy(schema), quoting))
    }

    pub fn parse(text: &str, schema: &str, quoting: Quoting) -> Self {
        let all: Vec<_> = tokens(text, quoting).collect();
        let mut words = Words { rest: &all, schema };
        if words.take(&["SET", "STATEMENT"]) {
            words.skip_past("FOR");
        }
        match words.read(text) {
            // The session's character set was not UTF-8, so the name is not known.
            Some(Self::Truncate(name)) if name.to_string().contains('\u{fffd}') => unknown(),
            Some(Self::Breaks(scopes, _)) if format!("{scopes:?}").contains('\u{fffd}') => unknown(),
            known => known.unwrap_or_else(unknown),
        }
    }
}

fn unknown() -> Statement {
    Statement::Breaks(vec![Scope::All], "may have been changed by a statement that cannot be understood")
}

struct Words<'a> {
    rest: &'a [Token<'a>],
    schema: &'a str,
}

impl Words<'_> {
    fn take(&mut self, words: &[&str]) -> bool {
        let is_there =
            self.rest.len() >= words.len() && self.rest.iter().zip(words).all(|(token, word)| token.is(word));
        self.rest = &self.rest[if is_there { words.len() } else { 0 }..];
        is_there
    }

    fn take_any(&mut self, words: &[&str]) -> bool {
        words.iter().any(|word| self.take(&[word]))
    }

    fn skip_past(&mut self, word: &str) {
        while self.rest.split_off_first().is_some_and(|token| !token.is(word)) {}
    }

    fn name(&mut self) -> Option<String> {
        self.rest.split_off_first()?.name().map(str::to_owned)
    }

    fn table(&mut self) -> Option<TableName> {
        self.take(&["IF", "EXISTS"]);
        let first = self.name()?;
        Some(if self.take(&["."]) { TableName::new(first, self.name()?) } else { TableName::new(self.schema, first) })
    }

    /// Tables with commas or `TO` between them.
    fn tables(&mut self) -> Option<Vec<Scope>> {
        let mut tables = vec![Scope::Table(self.table()?)];
        while let Some(next) = self.rest.iter().position(|token| token.is(",") || token.is("TO")) {
            self.rest = &self.rest[next + 1..];
            tables.push(Scope::Table(self.table()?));
        }
        Some(tables)
    }

    fn read(&mut self, text: &str) -> Option<Statement> {
        let xid = || text.split_whitespace().nth(2).map(str::to_lowercase);
        let Token::Word(verb) = self.rest.split_off_first().unwrap_or(&Token::Word("")) else { return None };
        Some(match &*verb.to_ascii_uppercase() {
            "BEGIN" => Statement::Begin,
            "COMMIT" => Statement::Commit,
            "SAVEPOINT" => Statement::Savepoint(self.name()?),
            "ROLLBACK" if self.take(&["TO"]) => {
                self.take(&["SAVEPOINT"]);
                Statement::RollbackTo(self.name()?)
            }
            "ROLLBACK" => Statement::Rollback,
            "XA" if self.take(&["START"]) => Statement::XaStart,
            "XA" if self.take(&["END"]) => Statement::XaEnd(xid()?),
            "XA" if self.take(&["COMMIT"]) => Statement::XaCommit(xid()?),
            "XA" if self.take(&["ROLLBACK"]) => Statement::XaRollback(xid()?),
            "TRUNCATE" => {
                self.take(&["TABLE"]);
                Statement::Truncate(self.table()?)
            }
            "DROP" if self.take_any(&["TABLE", "TABLES"]) => Statement::Breaks(self.tables()?, "was dropped"),
            "DROP" if self.take_any(&["DATABASE", "SCHEMA"]) => self.schema()?,
            "RENAME" if self.take_any(&["TABLE", "TABLES"]) => {
                Statement::Breaks(self.tables()?, "was renamed, or replaced by a rename")
            }
            "CREATE" => self.create()?,
            "ALTER" => {
                let drops_duplicates = [self.take(&["ONLINE"]), self.take(&["IGNORE"])][1];
                if self.take(&["TABLE"]) { self.alter(drops_duplicates)? } else { Statement::Other }
            }
            "INSERT" | "REPLACE" | "UPDATE" | "DELETE" => self.write()?,
            "SELECT" | "WITH" | "DO" | "CALL" | "LOAD" => Statement::Breaks(vec![Scope::All], AS_STATEMENT),
            "" | "DROP" | "RENAME" | "GRANT" | "REVOKE" | "SET" | "FLUSH" | "ANALYZE" | "OPTIMIZE" | "REPAIR"
            | "RELEASE" | "INSTALL" | "UNINSTALL" => Statement::Other,
            _ => return None,
        })
    }

    fn schema(&mut self) -> Option<Statement> {
        self.take(&["IF", "EXISTS"]);
        Some(Statement::Breaks(vec![Scope::Schema(self.name()?)], "was dropped with its database"))
    }

    fn create(&mut self) -> Option<Statement> {
        Some(match self.take(&["OR", "REPLACE"]) {
            true if self.take(&["TABLE"]) => Statement::Breaks(vec![Scope::Table(self.table()?)], "was replaced"),
            true if self.take_any(&["DATABASE", "SCHEMA"]) => self.schema()?,
            _ => Statement::Other,
        })
    }

    fn alter(&mut self, drops_duplicates: bool) -> Option<Statement> {
        let (mut scopes, mut what) =
            (vec![Scope::Table(self.table()?)], drops_duplicates.then_some("may have lost rows to ALTER IGNORE"));
        while !self.rest.is_empty() {
            let moves_rows = ["DROP", "TRUNCATE", "EXCHANGE", "DISCARD", "IMPORT", "CONVERT"];
            if moves_rows.iter().any(|verb| ["PARTITION", "TABLESPACE"].iter().any(|noun| self.take(&[verb, noun]))) {
                what = Some("had rows dropped or swapped with a partition or a tablespace");
            } else if self.take(&["TABLE"]) {
                scopes.push(Scope::Table(self.table()?));
                what = Some("had rows swapped with another table");
            } else if self.take(&["RENAME"]) {
                if !self.take_any(&["COLUMN", "INDEX", "KEY"]) {
                    self.take_any(&["TO", "AS"]);
                    scopes.push(Scope::Table(self.table()?));
                    what = Some("was renamed, or replaced by a rename");
                }
            } else {
                self.rest = &self.rest[1..];
            }
        }
        Some(what.map_or(Statement::Other, |what| Statement::Breaks(scopes, what)))
    }

    /// Triggers and views could lead anywhere. Managed services write their heartbeats to the system's tables this way.
    fn write(&mut self) -> Option<Statement> {
        while self.take_any(&["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE", "INTO", "FROM"]) {}
        let is_system = super::catalog::is_system(&self.table()?.schema);
        let is_alone =
            self.rest.first().is_none_or(|next| ["(", "SET", "VALUES", "WHERE"].iter().any(|word| next.is(word)));
        Some(if is_system && is_alone { Statement::Other } else { Statement::Breaks(vec![Scope::All], AS_STATEMENT) })
    }
}
