//! The statements that change a target's rows. Every name in them is quoted, and every value is a literal or data.

use std::sync::atomic::Ordering::Relaxed;

use super::session::{Engine, Expectation, Script};
use super::target::{Kind, Place, Target};
use super::text::{Text, text};
use crate::change::{Row, Value};
use crate::error::Result;

/// A statement takes no more rows once it is this long.
const STATEMENT_BYTES: usize = 256 << 10;
/// Servers plan longer lists of keys badly.
const KEYS_AT_ONCE: usize = 1000;
const COMPOSITE_KEYS_AT_ONCE: usize = 100;

/// Writes statements about one table into a script.
pub(super) struct Statements<'a> {
    target: &'a Target,
    script: &'a mut Script,
    scratch: String,
}

impl Target {
    pub fn statements<'a>(&'a self, script: &'a mut Script) -> Statements<'a> {
        Statements { target: self, script, scratch: String::new() }
    }

    /// Each value that has a place in the target, with the index of its column.
    #[inline]
    pub fn placed<'a>(&'a self, row: Row<'a>) -> impl Iterator<Item = (usize, &'a Place, Value<'a>)> + Clone {
        row.indexed().filter_map(|(index, _, value)| Some((index, self.columns.get(index)?.as_ref()?, value)))
    }

    pub fn literal(&self, place: &Place, value: Value<'_>) -> Result<String> {
        let mut script = Script::default();
        self.statements(&mut script).value(place, value)?;
        Ok(script.sql)
    }

    pub fn names<'a>(places: impl Iterator<Item = &'a Place>) -> String {
        Vec::from_iter(places.map(|place| &*place.quoted)).join(",")
    }

    /// Up to the values. `more` are further columns.
    pub fn insert_head(&self, more: &[String]) -> String {
        let overriding = if self.engine == Engine::Postgres { " OVERRIDING SYSTEM VALUE" } else { "" };
        let names =
            Vec::from_iter(self.places().map(|place| &*place.quoted).chain(more.iter().map(|it| &**it))).join(",");
        format!("INSERT INTO {} ({names}){overriding} ", self.quoted)
    }
}

impl Statements<'_> {
    #[inline]
    fn raw(&mut self, sql: &str) -> &mut Self {
        self.script.sql.push_str(sql);
        self
    }

    #[inline]
    fn value(&mut self, place: &Place, value: Value<'_>) -> Result<()> {
        let (engine, out) = (self.target.engine, &mut self.script.sql);
        match text(engine, &place.slot, value, &mut self.scratch).map_err(|why| place.misfit(why))? {
            Text::Null => out.push_str("NULL"),
            Text::Bare(text) if engine != Engine::Postgres => out.push_str(text),
            Text::Bare(text) | Text::Quoted(text) => engine.push_literal(out, text),
        }
        Ok(())
    }

    /// The same, so that an error at this place in the script can be traced to the column.
    fn marked(&mut self, index: usize, place: &Place, value: Value<'_>) -> Result<()> {
        self.script.marks.push((self.script.sql.len(), index));
        self.value(place, value)
    }

    /// Writes `each` for the items, with `separator` between them.
    #[inline]
    fn list<T>(
        &mut self,
        items: impl Iterator<Item = T>,
        separator: &str,
        mut each: impl FnMut(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        items.enumerate().try_for_each(|(index, item)| each(self.raw(if index > 0 { separator } else { "" }), item))
    }

    /// The condition that finds a row: its key, or all its values.
    fn find(&mut self, row: Row<'_>) -> Result<()> {
        let target = self.target;
        if let Some(key) = row.key() {
            return self.list(target.placed(key), " AND ", |this, (index, place, value)| {
                this.raw(&place.quoted).raw("=").marked(index, place, value)
            });
        }
        if target.engine == Engine::Postgres {
            self.script.write(format_args!("(tableoid, ctid) = (SELECT tableoid, ctid FROM {} WHERE ", target.only));
        }
        self.list(target.placed(row), " AND ", |this, (index, place, value)| {
            let (name, declared) = (&place.quoted, &place.slot.declared);
            // Equality may be looser than sameness, and some types have none.
            let (before, after) = match (target.engine, &place.slot.kind) {
                _ if value == Value::Null && target.engine == Engine::Postgres => {
                    (format!("{name}::text IS "), String::new())
                }
                _ if value == Value::Null => (format!("{name} IS "), String::new()),
                (_, &Kind::INTEGER | Kind::Date | Kind::Timestamp(_)) => (format!("{name}="), String::new()),
                (Engine::Postgres, _) => (format!("{name}::text COLLATE \"C\"="), format!("::{declared}::text")),
                (Engine::MySql, Kind::Json) => (format!("{name}=CAST("), " AS JSON)".to_owned()),
                (_, Kind::Text(_) | Kind::Json) => {
                    let trim = if declared.starts_with("char") { "RTRIM" } else { "" };
                    (format!("CAST(CONVERT({name} USING utf8mb4) AS BINARY)=CAST({trim}("), ") AS BINARY)".to_owned())
                }
                _ => (format!("{name}="), String::new()),
            };
            this.raw(&before).marked(index, place, value)?;
            this.raw(&after);
            Ok(())
        })?;
        self.raw(if target.engine == Engine::Postgres { " LIMIT 1)" } else { " LIMIT 1" });
        Ok(())
    }

    pub fn insert(&mut self, row: Row<'_>) -> Result<()> {
        let target = self.target;
        self.raw(&target.insert_head(&[])).raw("VALUES (");
        self.list(target.placed(row), ",", |this, (index, place, value)| this.marked(index, place, value))?;
        self.script.add(")");
        Ok(())
    }

    /// Columns that were not sent stay as they are. The row must be there.
    pub fn update(&mut self, old: Row<'_>, new: Row<'_>) -> Result<()> {
        let target = self.target;
        let is_kept = |index| old.at(index).is_some_and(|before| Some(before) == new.at(index));
        let written = target
            .placed(new)
            .filter(|(index, place, value)| value.was_sent() && !(place.slot.is_write_once && is_kept(*index)));
        if written.clone().any(|(_, place, _)| place.slot.is_write_once) {
            self.script.write(format_args!("WITH gone AS (DELETE FROM {} WHERE ", target.only));
            self.find(old)?;
            self.raw(" RETURNING *) ").raw(&target.insert_head(&target.extras)).raw("SELECT ");
            self.list(target.placed(new), ",", |this, (index, place, value)| match value.was_sent() {
                true => this.marked(index, place, value),
                false => Ok(_ = this.raw(&place.quoted)),
            })?;
            target.extras.iter().for_each(|extra| _ = self.raw(",").raw(extra));
            self.raw(" FROM gone");
        } else if written.clone().next().is_some() {
            self.script.write(format_args!("UPDATE {} SET ", target.only));
            self.list(written, ",", |this, (index, place, value)| {
                this.raw(&place.quoted).raw("=").marked(index, place, value)
            })?;
            self.raw(" WHERE ").find(old)?;
        } else {
            return Ok(());
        }
        self.script.end_expecting(Expectation::Row, 1);
        Ok(())
    }

    /// `TRUNCATE` would commit in MySQL, and in PostgreSQL show an empty table to older snapshots.
    pub fn clear(&mut self) {
        self.script.add(format_args!("DELETE FROM {}", self.target.only));
    }

    /// A row that is not there is as good as deleted.
    pub fn delete(&mut self, rows: &[Row<'_>]) -> Result<()> {
        let target = self.target;
        let key: Vec<_> = target.places().filter(|place| place.is_key).collect();
        let at_once = *[1, KEYS_AT_ONCE].get(key.len()).unwrap_or(&COMPOSITE_KEYS_AT_ONCE);
        for rows in rows.chunks(at_once) {
            self.script.write(format_args!("DELETE FROM {} WHERE ", target.only));
            if let ([place], [_, _, ..]) = (&key[..], rows) {
                let values = rows.iter().flat_map(|row| row.key_columns().iter());
                self.raw(&place.quoted).raw(" IN (").list(values, ",", |this, (_, value)| this.value(place, value))?;
                self.raw(")");
            } else {
                self.list(rows.iter(), " OR ", |this, row| this.find(*row))?;
            }
            self.script.end();
        }
        Ok(())
    }

    pub fn insert_all(&mut self, rows: &[Row<'_>]) -> Result<()> {
        if rows.is_empty() || self.target.load(rows, self.script)? { Ok(()) } else { self.values(rows, "") }
    }

    /// Writes each row over the one with its key. The table must have no other unique key.
    pub fn upsert_all(&mut self, rows: &[Row<'_>]) -> Result<()> {
        let target = self.target;
        if rows.is_empty() || !target.may_lack_rows.load(Relaxed) && target.overwrite(rows, self.script) {
            return Ok(());
        }
        let assign = |place: &Place| match target.engine {
            Engine::Postgres => format!("{0}=excluded.{0}", place.quoted),
            Engine::MySql | Engine::MariaDb => format!("{0}=VALUES({0})", place.quoted),
        };
        // MySQL would set a key that is a timestamp to the present, if it were left out.
        let assigned = target.places().filter(|place| !place.is_key || target.engine != Engine::Postgres);
        let (assignments, key) =
            (Vec::from_iter(assigned.map(assign)).join(","), target.places().filter(|it| it.is_key));
        let tail = match target.engine {
            Engine::Postgres if assignments.is_empty() => " ON CONFLICT DO NOTHING".to_owned(),
            Engine::Postgres => format!(" ON CONFLICT ({}) DO UPDATE SET {assignments}", Target::names(key)),
            Engine::MySql | Engine::MariaDb => format!(" ON DUPLICATE KEY UPDATE {assignments}"),
        };
        self.values(rows, &tail)
    }

    fn values(&mut self, rows: &[Row<'_>], tail: &str) -> Result<()> {
        let (target, mut rows) = (self.target, rows.iter().copied().peekable());
        while rows.peek().is_some() {
            let (start, mut separator) = (self.script.sql.len(), "VALUES (");
            self.raw(&target.insert_head(&[]));
            while let Some(row) = rows.next_if(|_| separator != ",(" || self.script.sql.len() - start < STATEMENT_BYTES)
            {
                self.raw(std::mem::replace(&mut separator, ",("));
                self.list(target.placed(row), ",", |this, (_, place, value)| this.value(place, value))?;
                self.raw(")");
            }
            self.script.add(tail);
        }
        Ok(())
    }
}
