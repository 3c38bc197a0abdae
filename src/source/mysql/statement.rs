//! What a statement in the log means for transactions and tables. Decoding rows never depends on this.

use super::ddl::{Context, Ddl, Parser};
use super::query::Query;
use super::words::Words;
use crate::change::TableName;
use crate::config::lexer::{Quoting, Token, placed_tokens, tokens};

/// A statement that steers a transaction.
#[derive(Debug, PartialEq)]
pub enum Control {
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
}

impl Control {
    pub fn of(query: &Query<'_>) -> Option<Self> {
        if *query.text == *b"BEGIN" {
            return Some(Self::Begin);
        }
        let text = String::from_utf8_lossy(&query.text);
        let first = Vec::from_iter(tokens(&text, query.session().quoting()).take(4).map(|token| (token, 0..0)));
        let (mut words, xid) = (Words { rest: &first }, || text.split_whitespace().nth(2).map(str::to_lowercase));
        Some(match () {
            () if words.take("BEGIN") => Self::Begin,
            () if words.take("COMMIT") => Self::Commit,
            () if words.take("SAVEPOINT") => Self::Savepoint(words.name()?),
            () if words.take_any(&["ROLLBACK TO SAVEPOINT", "ROLLBACK TO"]) => Self::RollbackTo(words.name()?),
            () if words.take("ROLLBACK") => Self::Rollback,
            () if words.take("XA START") => Self::XaStart,
            () if words.take("XA END") => Self::XaEnd(xid()?),
            () if words.take("XA COMMIT") => Self::XaCommit(xid()?),
            () if words.take("XA ROLLBACK") => Self::XaRollback(xid()?),
            () => return None,
        })
    }
}

/// Any other statement.
#[derive(Debug, PartialEq)]
pub enum Statement {
    Truncate(TableName),
    /// None if it is about no table.
    Changes(Vec<Ddl>),
    /// It may have changed the rows of any table without an event for them. The text reads like "may have been…".
    Breaks(&'static str),
}

pub const AS_STATEMENT: &str =
    "may have been written by a statement that was logged as text, with binlog_format other than ROW";
const ILLEGIBLE: &str = "may have been changed by a statement that is not valid in its character set";

impl Statement {
    /// Unless `is_exact`, the text has U+FFFD for what could not be decoded.
    pub fn parse(text: &str, is_exact: bool, quoting: Quoting, context: &Context) -> Self {
        let mut all = Vec::from_iter(placed_tokens(text, quoting));
        all.pop_if(|(token, _)| token.is(";"));
        let (mut words, mut start) = (Words { rest: &all }, 0);
        if words.take("SET STATEMENT") {
            let (prefix, rest) = (words, words.after("FOR").unwrap_or(words));
            (words, start) = (rest, prefix.up_to(&rest).end);
        }
        let (whole, parser, schema) = (words, || Parser::new(text, start, context), &context.statement.schema);
        let read = match () {
            () if words.take_any(&["TRUNCATE TABLE", "TRUNCATE"]) => words.table(schema).map(Self::Truncate),
            () if words.take_any(&["INSERT", "REPLACE", "UPDATE", "DELETE"]) => return write(words, schema),
            () if words.take_any(&["SELECT", "WITH", "DO", "CALL", "LOAD"]) => return Self::Breaks(AS_STATEMENT),
            () if words.take_any(&["CREATE", "ALTER", "DROP", "RENAME"]) => parser().read(whole).map(Self::Changes),
            () if words.take_any(&[
                "GRANT",
                "REVOKE",
                "SET",
                "FLUSH",
                "ANALYZE",
                "OPTIMIZE",
                "REPAIR",
                "RELEASE",
                "INSTALL",
                "UNINSTALL",
            ]) =>
            {
                Some(Self::Changes(Vec::new()))
            }
            () => None,
        };
        let is_illegible = |token: &Token<'_>| token.name().is_some_and(|name| name.contains('\u{fffd}'));
        match read {
            Some(Self::Changes(changes)) if changes.is_empty() => Self::Changes(changes),
            Some(statement) if is_exact => statement,
            _ if !is_exact && all.iter().any(|(token, _)| is_illegible(token)) => Self::Breaks(ILLEGIBLE),
            _ => Self::Changes(parser().suspect(whole)),
        }
    }
}

/// Triggers and views could lead anywhere. Managed services write their heartbeats to the system's tables this way.
fn write(mut words: Words<'_>, schema: &str) -> Statement {
    while words.take_any(&["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE", "INTO", "FROM"]) {}
    let is_system = words.table(schema).is_some_and(|name| super::catalog::is_system(&name.schema));
    let is_alone = words.peek().is_none() || words.take_any(&["(", "SET", "VALUES", "WHERE"]);
    if is_system && is_alone { Statement::Changes(Vec::new()) } else { Statement::Breaks(AS_STATEMENT) }
}
