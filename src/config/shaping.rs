//! What a changefeed leaves out and renames on the way to any sink: event filters, column selectors and routing.
//! Every matcher goes by the source's names.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::filter::Part;
use super::predicate::{Doubt, Predicate};
use super::{Filter, SinkOptions, unknown};
use crate::change::{Change, Op, Row, SchemaChangeKind, Table, TableName, Value};
use crate::error::{Error, Result};

/// TiCDC's events, with what each stands for here.
const EVENTS: &[(&str, &[&str])] = &[
    ("insert", &["insert"]),
    ("update", &["update"]),
    ("delete", &["delete"]),
    ("all dml", &["insert", "update", "delete"]),
    ("truncate table", &["truncate"]),
    ("create table", &["create"]),
    ("alter table", &["alter"]),
    ("rename table", &["rename"]),
    ("drop table", &["drop"]),
    ("create schema", &["create_schema"]),
    ("create database", &["create_schema"]),
    ("modify schema charset and collate", &["alter_schema"]),
    ("drop schema", &["drop_schema"]),
    ("drop database", &["drop_schema"]),
    ("all ddl", &["truncate", "ddl"]),
    ("all", &["insert", "update", "delete", "truncate", "ddl"]),
];

/// The keys of `[[filter.event-filters]]` that hold conditions, in the order of [`EventFilter::conditions`].
const CONDITIONS: [(&str, Op, Image); 4] = [
    ("ignore-insert-value-expr", Op::Insert, Image::New),
    ("ignore-delete-value-expr", Op::Delete, Image::Old),
    ("ignore-update-old-value-expr", Op::Update, Image::Old),
    ("ignore-update-new-value-expr", Op::Update, Image::New),
];

#[derive(Clone, Copy, PartialEq)]
enum Image {
    Old,
    New,
}

/// Every one that matches a table applies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EventFilter {
    matcher: Filter,
    /// As [`Op::as_str`] or [`SchemaChangeKind::as_str`] names them.
    ignored: Vec<String>,
    conditions: [Option<String>; 4],
}

/// The first that matches a table applies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ColumnSelector {
    matcher: Filter,
    columns: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct WrittenEventFilter {
    matcher: Vec<String>,
    ignore_event: Vec<String>,
    ignore_sql: Vec<String>,
    #[serde(flatten)]
    conditions: HashMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct WrittenSelector {
    matcher: Vec<String>,
    columns: Vec<String>,
}

pub(super) fn keys() -> impl Iterator<Item = String> {
    let filter = ["matcher", "ignore-event", "ignore-sql"].into_iter().chain(CONDITIONS.map(|(key, ..)| key));
    let selector = ["matcher", "columns"].map(|key| format!("sink.column-selectors.{key}"));
    filter.map(|key| format!("filter.event-filters.{key}")).chain(selector)
}

pub(super) fn matcher(rules: &[String], case_sensitive: bool) -> Result<Filter> {
    if rules.is_empty() {
        return Err(Error::config("a rule has no matcher", "give it one, such as matcher = ['public.*']"));
    }
    Filter::new(rules, case_sensitive)
}

impl WrittenEventFilter {
    pub fn check(&self, case_sensitive: bool) -> Result<EventFilter> {
        if !self.ignore_sql.is_empty() {
            let cause = "ignore-sql is not supported, since not every source logs statements";
            return Err(Error::config(cause, "name the kind of change instead, as in ignore-event = ['drop table']"));
        }
        let mut ignored = Vec::new();
        for event in &self.ignore_event {
            let found = EVENTS.iter().find(|(name, _)| name.eq_ignore_ascii_case(event.trim()));
            let names: Vec<_> = EVENTS.iter().map(|(name, _)| *name).collect();
            ignored.extend(found.ok_or_else(|| unknown("event", event, &names))?.1.iter().map(ToString::to_string));
        }
        let conditions = CONDITIONS.map(|(key, ..)| self.conditions.get(key).filter(|it| !it.is_empty()).cloned());
        conditions.iter().flatten().try_for_each(|text| Predicate::parse(text, None).map(drop))?;
        Ok(EventFilter { matcher: matcher(&self.matcher, case_sensitive)?, ignored, conditions })
    }
}

impl WrittenSelector {
    pub fn check(&self, case_sensitive: bool) -> Result<ColumnSelector> {
        if self.columns.is_empty() {
            return Err(Error::config("a rule has no columns", "list them, as in columns = ['*', '!secret']"));
        }
        if let Some(rule) = self.columns.iter().find(|rule| column_rule(rule).is_none()) {
            let remedy = "put a name that has any of . / [ \\ in double quotes; * and ? are the only patterns";
            return Err(Error::config(format!("{rule:?} is neither a column's name nor a glob"), remedy));
        }
        Ok(ColumnSelector { matcher: matcher(&self.matcher, case_sensitive)?, columns: self.columns.clone() })
    }
}

/// Whether it includes, and what.
fn column_rule(text: &str) -> Option<(bool, Part)> {
    let (includes, name) = text.trim().strip_prefix('!').map_or((true, text.trim()), |name| (false, name));
    Part::parse(name, false).filter(|(_, rest)| rest.is_empty()).map(|(part, _)| (includes, part))
}

impl ColumnSelector {
    /// The last rule that matches decides, as in a table filter.
    pub(super) fn keeps(&self, column: &str) -> bool {
        let mut rules = self.columns.iter().filter_map(|rule| column_rule(rule));
        match rules.clone().rfind(|(_, part)| part.matches(column)) {
            Some((includes, _)) => includes,
            None => rules.all(|(includes, _)| !includes),
        }
    }

    /// Whether each column is kept.
    fn select(&self, table: &Table) -> Result<Vec<bool>> {
        let kept = Vec::from_iter(table.columns.iter().map(|column| self.keeps(&column.name)));
        let cause = match table.columns.iter().zip(&kept).find(|(column, is_kept)| column.key && !**is_kept) {
            Some((column, _)) => {
                format!("a column selector leaves out {}, which is in the key of {table}", column.name)
            }
            None if !kept.is_empty() && !kept.contains(&true) => {
                format!("a column selector leaves out every column of {table}")
            }
            None => return Ok(kept),
        };
        Err(Error::config(cause, "correct its columns in sink.column-selectors"))
    }
}

/// What the rules make of one layout of a table.
pub(crate) struct Shape {
    /// The layout that the sink sees, unless that is the source's.
    pub table: Option<Arc<Table>>,
    pub kept: Vec<bool>,
    ignored: Vec<String>,
    conditions: Vec<(Op, Image, Predicate, String)>,
}

impl SinkOptions {
    /// Whether any change could reach the sink otherwise than the source gave it.
    pub fn shapes(&self) -> bool {
        let routes = self.dispatchers.iter().any(|it| it.target_schema.is_some() || it.target_table.is_some());
        routes || !self.event_filters.is_empty() || !self.column_selectors.is_empty()
    }

    /// Whether a table could reach the sink under another name, or with other columns or rows.
    pub fn shapes_otherwise(&self, other: &Self) -> bool {
        (&self.dispatchers, &self.event_filters, &self.column_selectors)
            != (&other.dispatchers, &other.event_filters, &other.column_selectors)
    }

    /// Whether the sink may miss changes to the table's rows.
    pub fn filters(&self, table: &TableName) -> bool {
        let has_condition = |it: &EventFilter| it.matcher.matches(table) && it.conditions.iter().any(Option::is_some);
        [Op::Insert, Op::Update, Op::Delete, Op::Truncate].into_iter().any(|op| self.ignores(table, op))
            || self.event_filters.iter().any(has_condition)
    }

    fn leaves_out(&self, table: &TableName, event: &str) -> bool {
        let mut filters = self.event_filters.iter().filter(|filter| filter.matcher.matches(table));
        filters.any(|filter| filter.ignored.iter().any(|name| name == event))
    }

    /// Whether the sink gets no change of this kind to the table.
    pub fn ignores(&self, table: &TableName, op: Op) -> bool {
        self.leaves_out(table, op.as_str())
    }

    /// The same for a schema change.
    pub fn ignores_ddl(&self, table: &TableName, kind: SchemaChangeKind) -> bool {
        self.ignores(table, Op::Ddl) || self.leaves_out(table, kind.as_str())
    }

    pub(super) fn selector(&self, table: &TableName) -> Option<&ColumnSelector> {
        self.column_selectors.iter().find(|selector| selector.matcher.matches(table))
    }

    /// Whether the sink may miss some of its columns.
    pub fn selects(&self, table: &TableName) -> bool {
        self.selector(table).is_some()
    }

    /// Whether a rule can be checked only against the table's columns.
    pub fn reads_columns(&self, table: &TableName) -> bool {
        self.filters(table) || self.selects(table)
    }

    /// The name under which the sink sees a table.
    pub fn target(&self, name: &TableName) -> TableName {
        let Some(rule) = self.dispatchers.iter().find(|rule| rule.matcher.matches(name)) else { return name.clone() };
        // In one pass, so that a name which looks like a placeholder stays as it is.
        let fill = |pattern: &String| {
            Vec::from_iter(pattern.split("{schema}").map(|part| part.replace("{table}", &name.table)))
                .join(&name.schema)
        };
        TableName {
            schema: rule.target_schema.as_ref().map_or_else(|| name.schema.clone(), fill),
            table: rule.target_table.as_ref().map_or_else(|| name.table.clone(), fill),
        }
    }

    pub fn check_routes<'a>(&self, tables: impl Iterator<Item = &'a TableName>) -> Result<()> {
        let mut sources = HashMap::new();
        for table in tables {
            if let Some(other) = sources.insert(self.target(table), table) {
                let cause = format!("{other} and {table} are both routed to {}", self.target(table));
                return Err(Error::config(cause, "put {schema} or {table} in target-schema or target-table"));
            }
        }
        Ok(())
    }

    pub fn shape(&self, table: &Table) -> Result<Shape> {
        let selector = self.selector(&table.name);
        let kept = selector.map_or_else(|| Ok(vec![true; table.columns.len()]), |selector| selector.select(table))?;
        let columns =
            table.columns.iter().zip(&kept).filter(|(_, is_kept)| **is_kept).map(|(column, _)| column.clone());
        let name = self.target(&table.name);
        let routed_from = (name != table.name).then(|| table.name.clone());
        let change = table.change.as_ref().map(|change| Arc::new(self.reshape(&table.name, change)));
        let mut shaped = Table { name, routed_from, columns: columns.collect(), change, ..table.clone() };
        shaped.partitioning.take_if(|_| selector.is_some());
        let is_kept = |name: &String| table.find(name).is_none_or(|index| kept[index]);
        shaped.indexes.retain(|index| index.columns.iter().all(is_kept));

        let (mut ignored, mut conditions) = (Vec::new(), Vec::new());
        for filter in self.event_filters.iter().filter(|filter| filter.matcher.matches(&table.name)) {
            ignored.extend_from_slice(&filter.ignored);
            for (text, (_, op, image)) in filter.conditions.iter().zip(CONDITIONS) {
                // The truncation of a table that has gone since comes without its columns.
                let Some(text) = text.as_ref().filter(|_| !table.columns.is_empty()) else { continue };
                conditions.push((op, image, Predicate::parse(text, Some(table))?, text.clone()));
            }
        }
        Ok(Shape { table: (shaped != *table).then(|| Arc::new(shaped)), kept, ignored, conditions })
    }
}

impl Shape {
    pub fn ignores(&self, change: Change<'_>) -> Result<bool> {
        // A copied row is one that was inserted earlier.
        let kind = if change.op() == Op::Read { Op::Insert } else { change.op() };
        if self.ignored.iter().any(|name| name == kind.as_str()) {
            return Ok(true);
        }
        for (_, image, predicate, text) in self.conditions.iter().filter(|(op, ..)| *op == kind) {
            // An update that leaves the key alone may come without an old row.
            let row: Option<Row<'_>> =
                if *image == Image::New { change.after() } else { change.before().or(change.key()) };
            let (cause, remedy) =
                match predicate.holds(&|index| row.and_then(|row| row.at(index)).unwrap_or(Value::Absent)) {
                    Ok(false) => continue,
                    Ok(true) => return Ok(true),
                    Err(Doubt::Incomparable(why)) => (why, "correct the condition"),
                    Err(Doubt::Unsent(index)) => (
                        format!("the source did not send the value of {}", change.table().columns[index].name),
                        "take the column out of the condition until this change has passed. Later changes bring every \
                     value under REPLICA IDENTITY FULL, or binlog_row_image=FULL",
                    ),
                };
            let cause = format!("the event filter {text:?} has no answer for a change to {}: {cause}", change.table());
            return Err(Error::data(cause, remedy).at(change));
        }
        Ok(false)
    }
}
