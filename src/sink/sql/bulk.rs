//! The statements that take their rows as data beside the SQL: `COPY`, `LOAD DATA`, and an update from arrays.

use bytes::BufMut;

use super::binary::{self, COPY_HEADER};
use super::session::{Engine, Expectation, Payload, Script};
use super::target::{Place, Target};
use super::text::{Text, text};
use crate::change::Row;
use crate::error::Result;

/// `LOAD DATA` takes a further round trip, which fewer rows do not repay.
pub(super) const ROWS_TO_LOAD: usize = 100;

impl Target {
    /// Inserts the rows. False if they must go into an `INSERT`.
    pub fn load(&self, rows: &[Row<'_>], script: &mut Script) -> Result<bool> {
        let (start, table, names) = (script.data.len(), &self.quoted, Self::names(self.places()));
        script.data.reserve(rows.iter().map(|row| row.encoded_len()).sum::<usize>() * 9 / 8);
        match self.load_charset.filter(|_| script.may_load && rows.len() >= ROWS_TO_LOAD) {
            _ if self.engine == Engine::Postgres && self.binary_rows(rows, &mut script.data).is_some() => {
                script.write(format_args!("COPY {table} ({names}) FROM STDIN (FORMAT binary)"));
            }
            _ if self.engine == Engine::Postgres => {
                script.data.truncate(start);
                self.text_rows(rows, &mut script.data)?;
                script.write(format_args!("COPY {table} ({names}) FROM STDIN"));
            }
            Some(charset) => {
                self.text_rows(rows, &mut script.data)?;
                script.write(format_args!(
                    "LOAD DATA LOCAL INFILE 'rows' INTO TABLE {table} CHARACTER SET {charset} ({names})"
                ));
            }
            None => return Ok(false),
        }
        script.end_with(Some(Payload::Rows(start..script.data.len())), None);
        Ok(true)
    }

    /// Writes each row over the one with its key, which must be there. False if that takes another statement.
    pub fn overwrite(&self, rows: &[Row<'_>], script: &mut Script) -> bool {
        let (start, mut arrays, mut scratch) = (script.data.len(), Vec::new(), String::new());
        let places = || self.columns.iter().enumerate().filter_map(|(index, place)| Some((index, place.as_ref()?)));
        // Each row is walked once, however many columns it has.
        let mut values = Vec::from_iter(rows.iter().map(|row| self.placed(*row).map(|(_, _, value)| value)));
        let written = places().try_for_each(|(_, Place { slot, .. })| {
            let (from, column) = (script.data.len(), values.iter_mut().map(Iterator::next));
            binary::put_array(slot, column, &mut scratch, &mut script.data)?;
            arrays.push(from..script.data.len());
            Some(())
        });
        let list = |key: bool, separator: &str| {
            let chosen = places().filter(|(_, place)| place.is_key == key);
            let alias = if key { "old." } else { "" };
            Vec::from_iter(chosen.map(|(index, place)| format!("{alias}{}=new.c{index}", place.quoted))).join(separator)
        };
        let (assignments, condition) = (list(false, ","), list(true, " AND "));
        if written.is_none() || assignments.is_empty() {
            script.data.truncate(start);
            return false;
        }
        let column = |(number, (index, place)): (usize, (usize, &Place))| {
            format!("unnest(${number}::pg_catalog.{}[]) c{index}", place.slot.base)
        };
        // The planner would rather read the whole table, for each statement anew.
        let plans = ["enable_seqscan", "enable_hashjoin", "enable_mergejoin"];
        plans.iter().for_each(|plan| script.add(format_args!("SET LOCAL {plan} = off")));
        let columns = Vec::from_iter((1..).zip(places()).map(column)).join(",");
        script.write(format_args!(
            "UPDATE {} old SET {assignments} FROM (SELECT {columns}) new WHERE {condition}",
            self.only
        ));
        script.end_with(Some(Payload::Parameters(arrays)), Some((Expectation::Row, rows.len() as u64)));
        plans.iter().for_each(|plan| script.add(format_args!("SET LOCAL {plan} = DEFAULT")));
        true
    }

    fn binary_rows(&self, rows: &[Row<'_>], out: &mut Vec<u8>) -> Option<()> {
        let (count, mut scratch) = (self.places().count().try_into().ok()?, String::new());
        out.extend_from_slice(COPY_HEADER);
        for row in rows {
            out.put_i16(count);
            self.placed(*row).try_for_each(|(_, place, value)| binary::put(&place.slot, value, &mut scratch, out))?;
        }
        out.put_i16(-1);
        Some(())
    }

    /// Both engines read this form by default.
    fn text_rows(&self, rows: &[Row<'_>], out: &mut Vec<u8>) -> Result<()> {
        let mut scratch = String::new();
        for row in rows {
            for (_, place, value) in self.placed(*row) {
                match text(self.engine, &place.slot, value, &mut scratch).map_err(|why| place.misfit(why))? {
                    Text::Null => out.extend_from_slice(br"\N"),
                    Text::Bare(text) | Text::Quoted(text) => push_field(out, text.as_bytes()),
                }
                out.push(b'\t');
            }
            out.pop();
            out.push(b'\n');
        }
        Ok(())
    }
}

#[inline]
fn push_field(out: &mut Vec<u8>, text: &[u8]) {
    if text.iter().fold(true, |is_plain, byte| is_plain & (*byte > b'\r') & (*byte != b'\\')) {
        return out.extend_from_slice(text);
    }
    for byte in text {
        match byte {
            b'\\' => out.extend_from_slice(br"\\"),
            b'\t' => out.extend_from_slice(br"\t"),
            b'\n' => out.extend_from_slice(br"\n"),
            b'\r' => out.extend_from_slice(br"\r"),
            byte => out.push(*byte),
        }
    }
}
