//! The queries that read a SQL database's table: whole, in ranges of its key, or by given keys.
//!
//! The server orders and compares all keys. We only hand it back values that it gave us.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::Chunks;
use crate::change::{Row, Table, TableName};
use crate::error::{Error, Result};
use crate::sink::sql::plain_literal;

/// PostgreSQL gives no more than 1,664 values in a row.
const KEYS_AT_ONCE: usize = 500;

/// A database whose tables can be read just as they are, with no more than the right to select.
#[async_trait]
pub(crate) trait Readable: Send + Sync {
    /// None if there is no such table. With `keys` it gives at least the rows that have one of them.
    async fn scan(&self, name: &TableName, keys: Option<Keys<'_>>) -> Result<Option<(Arc<Table>, Box<dyn Chunks>)>>;
}

/// Keys of one layout, whose columns have the same names in the table that is read.
pub(crate) type Keys<'a> = &'a [Row<'a>];

/// How one table is read. `P` is what its sessions need to parse its rows.
pub(super) struct Scan<P> {
    pub table: Arc<Table>,
    pub parsing: P,
    pub from: String,
    /// SQL for each column's value.
    pub values: Vec<String>,
    pub filter: String,
    pub route: Route,
}

pub(super) enum Route {
    /// In the key's order, after the key with these literals.
    Ordered(Order, Option<Vec<String>>),
    /// In no order: the rows that meet each of these conditions.
    Parts(Vec<String>),
}

impl Route {
    pub fn whole() -> Self {
        Self::Parts(vec!["true".to_owned()])
    }

    /// Finds the keys in the table, or reads all of it if SQL cannot name them.
    pub fn by_keys(keys: Keys<'_>, table: &Table, is_postgres: bool, quote: fn(&str) -> String) -> Self {
        let terms = |key: &Row<'_>| {
            let term = |(column, value): (&crate::change::Column, _)| {
                let column = &table.columns[table.find(&column.name)?];
                let is_inexact = matches!(column.ty, crate::Type::Float32 | crate::Type::Bits { .. });
                Some((quote(&column.name), plain_literal(is_postgres, value).filter(|_| is_postgres || !is_inexact)?))
            };
            key.iter().map(term).collect::<Option<Vec<_>>>()
        };
        let part = |keys: &[Row<'_>]| {
            let keys = keys.iter().map(terms).collect::<Option<Vec<_>>>()?;
            Some(match &keys.first()?[..] {
                [(name, _)] => format!("{name} IN ({})", Vec::from_iter(keys.iter().map(|key| &*key[0].1)).join(",")),
                _ => {
                    let all = |key: &Vec<_>| Vec::from_iter(key.iter().map(|(a, b)| format!("{a}={b}"))).join(" AND ");
                    Vec::from_iter(keys.iter().map(all)).join(" OR ")
                }
            })
        };
        keys.chunks(KEYS_AT_ONCE).map(part).collect::<Option<_>>().map_or_else(Self::whole, Self::Parts)
    }
}

impl<P> Scan<P> {
    pub fn query(&self, condition: &str) -> String {
        format!("SELECT {} FROM {} WHERE {} AND ({condition})", self.values.join(","), self.from, self.filter)
    }

    /// The queries for so many rows after a key, and for just the key of the last of them.
    pub fn range(&self, order: &Order, after: Option<&[String]>, rows: usize) -> [String; 2] {
        // By the table's name, since a bare one would mean a value of the result.
        let names = Vec::from_iter(order.columns.iter().map(|column| format!("scanned.{}", column.quoted)));
        let beyond = after.map_or("true".to_owned(), |after| order.beyond(&names, after));
        let tail =
            format!("FROM {} scanned WHERE {} AND {beyond} ORDER BY {}", self.from, self.filter, names.join(","));
        let key = self.values.iter().zip(&self.table.columns).map(|(value, it)| if it.key { value } else { "NULL" });
        [
            format!("SELECT {} {tail} LIMIT {rows}", self.values.join(",")),
            format!("SELECT {} {tail} LIMIT 1 OFFSET {}", Vec::from_iter(key).join(","), rows - 1),
        ]
    }
}

/// The order of a table's key.
pub(super) struct Order {
    pub is_postgres: bool,
    pub columns: Vec<SortColumn>,
    /// It changes with a schema change that may have given rows other values, of which the log says nothing.
    pub edition: u64,
}

#[derive(Deserialize)]
pub(super) struct SortColumn {
    pub name: String,
    pub quoted: String,
    /// What stands before and after a literal, to give it the column's type and collation.
    pub cast: (String, String),
    /// The schema of its comparison operators, unless they are built in. An extension's are not on our search path,
    /// and falling back on the built-in ones would disagree with ORDER BY.
    pub operators: Option<String>,
}

/// A stored format.
#[derive(Serialize, Deserialize)]
struct Bookmark {
    /// What gives `after` its meaning.
    order: String,
    edition: u64,
    after: Vec<String>,
}

impl Order {
    fn meaning(&self) -> String {
        let columns = Vec::from_iter(self.columns.iter().map(|it| format!("{}{}{}", it.cast.0, it.quoted, it.cast.1)));
        columns.join(",")
    }

    pub fn literals(&self, row: Row<'_>) -> Result<Vec<String>> {
        let literal = |SortColumn { name, cast: (before, after), .. }: &SortColumn| {
            Some(format!("{before}{}{after}", plain_literal(self.is_postgres, row.get(name)?)?))
        };
        let literals = self.columns.iter().map(literal).collect::<Option<_>>();
        literals.ok_or_else(|| Error::needs_copy(format!("a key of {} cannot be written in SQL", row.table())))
    }

    pub fn bookmark(&self, row: Row<'_>) -> Result<String> {
        Ok(serde_json::to_string(&Bookmark {
            order: self.meaning(),
            edition: self.edition,
            after: self.literals(row)?,
        })
        .unwrap_or_default())
    }

    /// The literals of a bookmark from which a copy is to go on.
    pub fn resume(order: Option<&Self>, bookmark: &str, table: &TableName) -> Result<Vec<String>> {
        let Bookmark { edition, after, .. } = Self::read(order, bookmark, table)?;
        let is_same = order.is_some_and(|order| order.edition == edition);
        is_same.then_some(after).ok_or_else(|| Error::needs_copy(format!("{table} was altered in mid-copy")))
    }

    fn read(order: Option<&Self>, bookmark: &str, table: &TableName) -> Result<Bookmark> {
        let bookmark = serde_json::from_str::<Bookmark>(bookmark).ok();
        let usable = bookmark.filter(|bookmark| order.is_some_and(|order| bookmark.order == order.meaning()));
        usable.ok_or_else(|| Error::needs_copy(format!("the key of {table} changed in mid-copy")))
    }

    /// SQL that is true if the first key comes after the second.
    fn beyond(&self, first: &[String], second: &[String]) -> String {
        // MariaDB uses no index for a comparison of rows.
        if self.is_postgres && self.columns.iter().all(|column| column.operators.is_none()) {
            return format!("({}) > ({})", first.join(","), second.join(","));
        }
        self.columns.iter().zip(first.iter().zip(second)).rfold("false".to_owned(), |rest, (column, (a, b))| {
            let compare = |sign| match &column.operators {
                Some(schema) => format!("{a} OPERATOR({schema}.{sign}) {b}"),
                None => format!("{a} {sign} {b}"),
            };
            format!("({} OR {} AND {rest})", compare(">"), compare("="))
        })
    }

    /// Queries of one row each, whose values together are the answer to [`locate`](super::Source::locate).
    pub fn locating(order: Option<&Self>, keys: Keys<'_>, bookmarks: &[&str]) -> Result<Vec<String>> {
        let Some(table) = keys.first().map(Row::table) else { return Ok(Vec::new()) };
        let bounds =
            bookmarks.iter().map(|it| Ok(Self::read(order, it, &table.name)?.after)).collect::<Result<Vec<_>>>()?;
        let Some(order) = order else { return Ok(Vec::new()) };
        let place = |key: &Row<'_>| {
            let key = order.literals(*key)?;
            let case = |(index, bound): (_, &Vec<_>)| format!("WHEN NOT {} THEN {index} ", order.beyond(&key, bound));
            Ok(format!("CASE {}ELSE {} END", String::from_iter(bounds.iter().enumerate().map(case)), bounds.len()))
        };
        let query =
            |keys: Keys<'_>| Ok(format!("SELECT {}", keys.iter().map(place).collect::<Result<Vec<_>>>()?.join(",")));
        keys.chunks(KEYS_AT_ONCE).map(query).collect()
    }
}
