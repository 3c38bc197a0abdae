//! A changefeed's settings as the user gave them, kept so that they can be shown and changed.

use std::fmt;

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::uri::{MASK, is_secret};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Written {
    /// Only the keys that have an effect, with those that stand for the changefeed's other methods.
    pub(super) toml: String,
    pub warnings: Vec<String>,
}

/// Leaves out the values, which may be passwords.
impl fmt::Debug for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Written").finish_non_exhaustive()
    }
}

/// The one section that can hold secrets.
fn secrets(table: &mut Table) -> impl Iterator<Item = (&String, &mut Value)> {
    let section = table.get_mut("sink").and_then(|sink| sink.get_mut("kafka-config")?.as_table_mut());
    section.into_iter().flatten().filter(|(key, _)| is_secret(key))
}

impl Written {
    fn table(&self) -> Table {
        self.toml.parse().unwrap_or_default()
    }

    pub fn masked(&self) -> String {
        let mut table = self.table();
        secrets(&mut table).for_each(|(_, value)| *value = MASK.into());
        table.to_string()
    }

    /// Other settings with these secrets in place of their masks, if they have any.
    pub(super) fn unmask(&self, other: &str) -> Option<String> {
        let (mut own, mut other, mut is_masked) = (self.table(), other.parse().ok()?, false);
        for (key, value) in secrets(&mut other).filter(|(_, value)| value.as_str() == Some(MASK)) {
            (*value, is_masked) = (secrets(&mut own).find(|(own, _)| *own == key)?.1.clone(), true);
        }
        is_masked.then(|| other.to_string())
    }
}

/// Sets a key, which may be in a section.
pub(super) fn set(table: &mut Table, path: &str, value: impl Into<Value>) {
    match path.split_once('.') {
        None => drop(table.insert(path.to_owned(), value.into())),
        Some((section, rest)) => {
            if let Value::Table(section) = table.entry(section).or_insert_with(|| Table::new().into()) {
                set(section, rest, value);
            }
        }
    }
}
