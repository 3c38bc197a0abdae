//! Whether a changefeed's tables fit its rules and its sink, and which of them must be written together.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::TableRecord;
use crate::actor::within;
use crate::advice::Advice;
use crate::change::TableId;
use crate::config::{Definition, list};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::CALL_LIMIT;
use crate::sink::{Expected, Sink};
use crate::source::{Source, TableInfo};

#[derive(Default)]
pub(super) struct Fit {
    /// For a table that cascades tie to others, a lower one of those, or itself if it is the lowest.
    ties: BTreeMap<TableId, TableId>,
    pub indivisible: BTreeSet<TableId>,
}

impl Fit {
    /// For the `chosen` ones of the source's `tables`. Also gives why they cannot be delivered together.
    pub fn find(
        definition: &Definition,
        keeps_tables: bool,
        tables: &[TableInfo],
        chosen: &BTreeSet<TableId>,
        advice: &mut Vec<Advice>,
    ) -> (Self, Vec<Error>) {
        let (mut fit, ours) = (Self::default(), || tables.iter().filter(|table| chosen.contains(&table.id)));
        let mut errors = Vec::from_iter(definition.sink_options.check_routes(ours().map(|table| &table.name)).err());
        let followers: Vec<_> = ours().filter(|table| !table.follows.is_empty()).collect();
        if keeps_tables {
            for (child, parent) in followers.iter().flat_map(|child| child.follows.iter().map(move |it| (child, *it))) {
                match chosen.contains(&parent) {
                    true => fit.tie(child.id, parent),
                    false => errors.push(orphan(child, tables.iter().find(|table| table.id == parent))),
                }
            }
        } else if !followers.is_empty() {
            advice.push(Advice::risk(
                format!(
                    "the source does not log what foreign keys do to {}",
                    list(followers.iter().map(|it| &it.name))
                ),
                "a consumer gets the change to the parent row, and must carry the cascade out itself",
            ));
        }
        (fit, errors)
    }

    /// Fails if the sink would write to what the changefeed reads.
    pub async fn check_apart(
        definition: &Definition,
        source: &dyn Source,
        sink: &dyn Sink,
        tables: &[TableInfo],
        chosen: &BTreeSet<TableId>,
    ) -> Result<()> {
        let ours = tables.iter().filter(|table| chosen.contains(&table.id));
        let mut targets = ours.map(|table| definition.sink_options.target(&table.name));
        if let Some(instance) = within(CALL_LIMIT, "sink", sink.instance()).await?
            && within(CALL_LIMIT, "source", source.instance()).await? == Some(instance)
            && let Some(target) = targets.find(|it| source.may_have(it) && definition.filter.matches(it))
        {
            let cause = format!("the sink would write to {target}, which the changefeed reads from the same database");
            let remedy = "write to another database or server, or route the tables with target-schema in \
                          sink.dispatchers to a schema that the table filter leaves out";
            return Err(Error::config(cause, remedy));
        }
        Ok(())
    }

    /// Has the sink make the tables that it lacks.
    pub async fn prepare(&mut self, sink: &dyn Sink, tables: &[Expected]) -> Result<()> {
        for expected in tables {
            if !within(CALL_LIMIT, "sink", sink.prepare_table(expected)).await? {
                self.indivisible.insert(expected.table.id);
            }
        }
        Ok(())
    }

    pub fn apply(&self, table: TableRecord) -> TableRecord {
        let group = self.ties.contains_key(&table.id).then(|| self.lowest(table.id));
        TableRecord { group, is_indivisible: group.is_some() || self.indivisible.contains(&table.id), ..table }
    }

    fn lowest(&self, table: TableId) -> TableId {
        let lower = |table: &TableId| self.ties.get(table).copied().filter(|lower| lower != table);
        std::iter::successors(Some(table), lower).last().unwrap_or(table)
    }

    fn tie(&mut self, a: TableId, b: TableId) {
        let tied = [a, b, self.lowest(a), self.lowest(b)];
        self.ties.extend(tied.map(|table| (table, tied[2].min(tied[3]))));
    }
}

fn orphan(child: &TableInfo, parent: Option<&TableInfo>) -> Error {
    let parent = parent.map_or("a table that this user cannot see".to_owned(), |parent| parent.name.to_string());
    let cause =
        format!("a foreign key carries changes from {parent} into {}, and the log has only the first", child.name);
    Error::new(
        ErrorKind::Prerequisite,
        cause,
        format!("include {parent} in the table filter, or exclude {}", child.name),
    )
}
