//! Carries out what the source's foreign keys did and its log does not say.
//!
//! The target's own foreign keys are off, and need not exist: they would refuse rows whose parents were never copied.

use std::collections::HashMap;

use super::Sql;
use super::collation::comparable;
use super::session::{Engine, Failure, Script, Session};
use super::target::{Kind, Place, Target};
use crate::change::{Cascade, Change, Op, Reaction, Row, Span, TableName};
use crate::error::{Error, ErrorKind, Result};

const NULL: &str = "NULL";

/// Some of a row's values as literals, by their columns' names in lower case.
type Literals = HashMap<String, String>;

/// A row that was deleted or changed, and may have children.
struct Parent<'a> {
    table: &'a TableName,
    old: Literals,
    /// The columns that have changed. None for a delete.
    new: Option<Literals>,
}

pub(super) struct Cascader<'a> {
    pub sink: &'a Sql,
    pub span: &'a Span,
    pub session: &'a mut dyn Session,
    pub script: &'a mut Script,
}

fn from<'a>(cascades: &'a [Cascade], parent: &'a TableName) -> impl Iterator<Item = &'a Cascade> {
    cascades.iter().filter(move |cascade| cascade.parent == *parent)
}

/// Whether the change may have changed other rows.
#[inline]
pub(super) fn follows(change: Change<'_>) -> bool {
    let table = change.table();
    from(&table.cascades, table.source_name()).any(|cascade| match (change.op(), change.before(), change.after()) {
        (Op::Delete, ..) => cascade.on_delete.is_some(),
        (Op::Update, Some(old), Some(new)) => {
            cascade.on_update.is_some() && cascade.columns.iter().any(|(name, _)| is_changed(name, old, new))
        }
        _ => false,
    })
}

/// A column that a selector has left out may be.
fn is_changed(name: &str, old: Row<'_>, new: Row<'_>) -> bool {
    let index = old.table().find(name);
    index.is_none_or(|index| new.at(index).is_some_and(|value| value.was_sent() && Some(value) != old.at(index)))
}

impl Cascader<'_> {
    /// Adds the statements to the script, and runs it as far as it must to learn of the children's children.
    pub async fn follow(self, target: &Target, change: Change<'_>) -> Result<(), Failure> {
        let (table, Some(before)) = (change.table(), change.before()) else { return Ok(()) };
        // The keys are today's. A column that is yet to get its name comes with a schema change, which calls for a copy.
        let options = &self.sink.context.options;
        let is_later =
            |table: &TableName, target: &Target, column: &str| !options.selects(table) && target.place(column).is_err();
        let (mut old, mut new) = (Literals::new(), change.after().map(|_| Literals::new()));
        for (name, _) in from(&table.cascades, table.source_name()).flat_map(|cascade| &cascade.columns) {
            if is_later(table.source_name(), target, name) {
                continue;
            }
            let (index, place) = target.place(name)?;
            let literal = |row: Row<'_>| target.literal(place, row.at(index).unwrap_or(crate::change::Value::Absent));
            old.insert(name.to_lowercase(), literal(before)?);
            if let Some((new, after)) = new.as_mut().zip(change.after()).filter(|(_, it)| is_changed(name, before, *it))
            {
                new.insert(name.to_lowercase(), literal(after)?);
            }
        }
        let mut parents = vec![Parent { table: table.source_name(), old, new }];
        while let Some(parent) = parents.pop() {
            for cascade in from(&table.cascades, parent.table) {
                let Some(child) = self.sink.follower(&cascade.child).await? else { continue };
                let Some(above) = self.sink.follower(&cascade.parent).await? else { continue };
                if cascade.columns.iter().any(|(_, name)| is_later(&cascade.child, &child, name)) {
                    continue;
                }
                let Some((condition, new)) = reaction(cascade, &parent, &above, &child)? else { continue };
                if self
                    .sink
                    .context
                    .options
                    .ignores(&cascade.child, if new.is_some() { Op::Update } else { Op::Delete })
                {
                    continue;
                } else if new.is_some() {
                    check_derived(cascade, &child)?;
                }
                if !self.span.is_whole() || !self.span.tables.iter().any(|(_, name)| *name == cascade.child) {
                    let cause = format!(
                        "a new foreign key ties {} to {}, which is written apart",
                        cascade.child, cascade.parent
                    );
                    let remedy = "set sink.ordering = \"transaction\", and resume";
                    return Err(Error::new(ErrorKind::Prerequisite, cause, remedy).into());
                }

                let referred = from(&table.cascades, &cascade.child).flat_map(|next| &next.columns);
                let referred: Vec<_> = referred
                    .map(|(name, _)| name.to_lowercase())
                    .filter(|name| !is_later(&cascade.child, &child, name))
                    .collect();
                if referred.iter().any(|name| new.as_ref().is_none_or(|new| new.contains_key(name))) {
                    self.session.run(&std::mem::take(self.script)).await?;
                    let values = referred.iter().map(|name| Ok(as_literal(child.engine, child.place(name)?.1)));
                    let values = values.collect::<Result<Vec<_>>>()?.join(",");
                    for row in
                        self.session.query(&format!("SELECT {values} FROM {} WHERE {condition}", child.only)).await?
                    {
                        let old = referred.iter().cloned().zip(row).collect();
                        parents.push(Parent { table: &cascade.child, old, new: new.clone() });
                    }
                }
                match new {
                    None => self.script.add(format_args!("DELETE FROM {} WHERE {condition}", child.only)),
                    Some(new) => {
                        let assignments = assignments(&child, &new)?;
                        self.script.add(format_args!("UPDATE {} SET {assignments} WHERE {condition}", child.only));
                    }
                }
            }
        }
        Ok(())
    }
}

/// The condition that finds the children and their new values, or none if they go. None at all if they stay as they are.
fn reaction(
    cascade: &Cascade,
    parent: &Parent<'_>,
    above: &Target,
    child: &Target,
) -> Result<Option<(String, Option<Literals>)>> {
    let (mut conditions, mut changed, mut nulls) = (Vec::new(), Literals::new(), Literals::new());
    for (index, (referred, referring)) in cascade.columns.iter().enumerate() {
        let (referred, referring) = (referred.to_lowercase(), referring.to_lowercase());
        let Some(old) = parent.old.get(&referred).filter(|old| *old != NULL) else { return Ok(None) };
        let Place { quoted, slot, .. } = child.place(&referring)?.1;
        let is_exact = matches!(slot.kind, Kind::Text(_)) && !slot.is_loose;
        let side = |text: &str| match collation(cascade, index).filter(|_| is_exact) {
            Some(collation) => comparable(child.engine, text, collation),
            None => text.to_owned(),
        };
        conditions.push(format!("{}={}", side(quoted), side(old)));
        // A value that is spelled just as another parent's belongs to that one.
        if child.engine == Engine::Postgres && side(quoted) != *quoted {
            let (parents, theirs, children) = (&above.only, &above.place(&referred)?.1.quoted, &child.quoted);
            let other = format!("SELECT FROM {parents} other WHERE other.{theirs}={children}.{quoted}");
            conditions.push(format!("({quoted}={old} OR NOT EXISTS ({other}))"));
        }
        let new = parent.new.as_ref().and_then(|new| new.get(&referred)).filter(|new| *new != old);
        changed.extend(new.map(|new| (referring.clone(), new.clone())));
        nulls.insert(referring, NULL.to_owned());
    }
    let reaction =
        if parent.new.is_none() { cascade.on_delete } else { cascade.on_update.filter(|_| !changed.is_empty()) };
    Ok(reaction.map(|reaction| match reaction {
        Reaction::SetNull => (conditions.join(" AND "), Some(nulls)),
        Reaction::Follow => (conditions.join(" AND "), parent.new.as_ref().map(|_| changed)),
    }))
}

/// Only the target itself could give such a column its new value.
fn check_derived(cascade: &Cascade, child: &Target) -> Result<()> {
    let mut places = cascade.derived.iter().filter_map(|name| child.place(name).ok());
    let Some((_, Place { slot, .. })) = places.find(|(_, place)| !place.slot.is_generated) else { return Ok(()) };
    let cause =
        format!("a cascade changes the generated column {} of {}, and the log lacks its value", slot.name, child.name);
    let remedy =
        "make it a generated column in the target too, or drop it there and leave it out with sink.column-selectors";
    Err(Error::new(ErrorKind::Prerequisite, cause, remedy))
}

fn collation(cascade: &Cascade, index: usize) -> Option<&str> {
    cascade.collations.get(index)?.as_deref()
}

fn assignments(child: &Target, new: &Literals) -> Result<String> {
    let mut all = Vec::new();
    for place in child.places() {
        match new.get(&place.slot.name.to_lowercase()) {
            Some(value) => all.push(format!("{}={value}", place.quoted)),
            // A cascade does not set it to the present, as an update would.
            None if child.engine != Engine::Postgres
                && matches!(place.slot.kind, Kind::Timestamp(_))
                && !place.slot.is_generated =>
            {
                all.push(format!("{0}={0}", place.quoted));
            }
            None => {}
        }
    }
    new.keys().try_for_each(|name| child.place(name).map(drop))?;
    Ok(all.join(","))
}

/// SQL that gives a column's value as a literal.
fn as_literal(engine: Engine, Place { quoted, slot, .. }: &Place) -> String {
    match (engine, &slot.kind) {
        (Engine::Postgres, _) => format!("quote_nullable({quoted})"),
        (_, Kind::Bytes) => format!("IFNULL(CONCAT('x''', HEX({quoted}), ''''), 'NULL')"),
        (_, Kind::Exact { .. } | Kind::Bits | Kind::Float32 | Kind::Float64) => format!("IFNULL({quoted} + 0, 'NULL')"),
        _ => format!("QUOTE({quoted})"),
    }
}

/// The columns of a table by which cascades look its rows up. A new table gets an index on each list.
pub(super) fn lookups(table: &crate::change::Table, engine: Engine) -> impl Iterator<Item = String> {
    let into = table.cascades.iter().filter(|cascade| cascade.child == *table.source_name());
    let names = move |cascade: &Cascade| {
        let part = |(index, (_, name)): (usize, &(String, String))| {
            let quoted = engine.quote(&table.columns[table.find(name)?].name);
            let collation = collation(cascade, index).filter(|_| engine == Engine::Postgres);
            Some(collation.map(|collation| comparable(engine, &quoted, collation)).unwrap_or(quoted))
        };
        Some(cascade.columns.iter().enumerate().map(part).collect::<Option<Vec<_>>>()?.join(","))
    };
    into.filter_map(names)
}
