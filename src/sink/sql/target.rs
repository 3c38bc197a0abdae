//! A table in the target, matched with one layout of the source's: where each column goes, and how changes may be folded.

use std::sync::atomic::AtomicBool;

use super::binary::Wire;
use super::quirk::Quirk;
use super::session::Engine;
use super::text::Misfit;
use crate::change::{Column, Table, TableName, Type};
use crate::error::{Error, ErrorKind, Result};

pub(super) const MISMATCH: &str = "does not match the source's table";

/// What a target's catalog says of a table.
#[derive(Default)]
pub(super) struct Described {
    pub slots: Vec<Slot>,
    /// The columns of each unique index. One that is partial, deferred, on an expression or an exclusion has none.
    pub unique: Vec<Vec<String>>,
    /// Triggers see our writes.
    pub is_watched: bool,
    /// A statement must say `ONLY`, to leave out the tables that inherit from it.
    pub has_heirs: bool,
    /// The character set under which `LOAD DATA` reads its rows just as an `INSERT` would, if any.
    pub load_charset: Option<&'static str>,
    /// The sink has made it.
    pub is_ours: bool,
    pub key: KeyState,
    /// Why it cannot be written as it is.
    pub obstacle: Option<Error>,
}

impl Described {
    /// The column with this name, or else one that differs from it only in case.
    pub fn slot(&self, name: &str) -> Option<&Slot> {
        let exact = self.slots.iter().find(|slot| slot.name == name);
        exact.or_else(|| self.slots.iter().find(|slot| slot.name.to_lowercase() == name.to_lowercase()))
    }
}

/// PostgreSQL builds an index far faster than it keeps one up, so a table of ours is filled without its primary key.
#[derive(Clone, Default, PartialEq)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(super) enum KeyState {
    #[default]
    Fixed,
    /// Nothing depends on the constraint with this name.
    Removable(String),
    Owed,
}

/// A column in the target.
#[derive(Clone)]
pub(super) struct Slot {
    pub name: String,
    /// Its type, as SQL.
    pub declared: String,
    /// The name of the type under any domains, and its binary form.
    pub base: String,
    pub wire: Option<Wire>,
    pub kind: Kind,
    pub quirk: Option<Quirk>,
    /// In MySQL, its collation, and whether it is `AUTO_INCREMENT`.
    pub collation: String,
    pub is_counter: bool,
    pub is_nullable: bool,
    pub has_default: bool,
    /// The server computes it from the others.
    pub is_generated: bool,
    /// It takes a value in an insert, and none in an update.
    pub is_write_once: bool,
    /// Different values may count as equal.
    pub is_loose: bool,
    /// The sequence that numbers new rows and does not follow the values written, as a literal, if we may set it.
    pub sequence: Option<String>,
}

/// As much of a type as it takes to write a value, and to see that the server would round or cut it.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(super) enum Kind {
    Bool,
    /// The most digits before and after the point, where the server would not name the column or would round.
    Exact {
        whole: Option<i32>,
        scale: Option<i32>,
    },
    Float32,
    Float64,
    /// The most characters.
    Text(Option<usize>),
    Bytes,
    Json,
    Bits,
    Date,
    /// The digits of a second.
    Time(u32),
    Timestamp(u32),
    /// With the character between its elements.
    Array(Box<Kind>, char),
    Other,
}

impl Kind {
    pub const INTEGER: Self = Self::Exact { whole: None, scale: Some(0) };

    /// Whether it has enough digits of a second.
    pub fn keeps(&self, micros: i64) -> bool {
        !matches!(*self, Self::Time(digits @ ..6) | Self::Timestamp(digits @ ..6) if micros % 10_i64.pow(6 - digits) != 0)
    }

    pub fn takes(&self, ty: &Type) -> bool {
        let is_number = matches!(self, Self::Exact { .. } | Self::Float32 | Self::Float64);
        match (ty, self) {
            (Type::Bytes, _) => matches!(self, Self::Bytes | Self::Other),
            (_, Self::Text(_)) => true,
            (Type::Bool | Type::Int16 | Type::Int32 | Type::Int64 | Type::UInt64, _) => {
                is_number || matches!(self, Self::Bool | Self::Other)
            }
            (Type::Float32 | Type::Float64 | Type::Decimal { .. }, _) => is_number,
            (Type::Date, _) => matches!(self, Self::Date | Self::Timestamp(_)),
            (Type::Time { .. } | Type::TimeTz | Type::Interval, _) => matches!(self, Self::Time(_)),
            (Type::Timestamp { .. } | Type::TimestampTz, _) => matches!(self, Self::Timestamp(_)),
            (Type::Bits { .. }, _) => *self == Self::Bits,
            (Type::Array(element), Self::Array(kind, _)) => kind.takes(element),
            (Type::Array(_), _) => *self == Self::Json,
            _ => matches!(self, Self::Json | Self::Other),
        }
    }
}

/// How changes to one key may be joined, and those to different keys reordered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Folding {
    /// Rows are independent, so each key's last row is written over whatever is there.
    InPlace,
    /// Rows may collide on the way, and nothing is lost by deleting all the old ones before inserting the new.
    Replace,
    /// Only consecutive inserts go together.
    None,
}

pub(super) struct Target {
    pub engine: Engine,
    pub name: TableName,
    pub quoted: String,
    /// The same for an update, a delete or a query.
    pub only: String,
    /// For each of the source's columns, unless the target computes it.
    pub columns: Vec<Option<Place>>,
    /// The target's columns that the source does not have, quoted.
    pub extras: Vec<String>,
    pub has_key: bool,
    pub folding: Folding,
    /// Triggers see our writes, and may look at other tables.
    pub is_watched: bool,
    /// Event filters leave changes out, so an insert may find its key taken.
    pub is_filtered: bool,
    /// Whether several writers may share it by key.
    pub is_divisible: bool,
    /// It has no unique key but the source's.
    pub are_independent: bool,
    pub is_ours: bool,
    pub key: KeyState,
    pub load_charset: Option<&'static str>,
    /// Only an upsert will do: an update has missed a row, as one from before the changefeed's start.
    pub may_lack_rows: AtomicBool,
}

pub(super) struct Place {
    pub slot: Slot,
    pub quoted: String,
    pub is_key: bool,
}

impl Place {
    pub fn misfit(&self, why: Misfit) -> Error {
        let cause = format!("column {} is {}, and the value has {why}", self.slot.name, self.slot.declared);
        let remedy =
            "change the column in the target so that the value fits, or leave it out with sink.column-selectors";
        Error::data(cause, remedy)
    }
}

impl Target {
    pub fn new(engine: Engine, table: &Table, found: Described, is_filtered: bool) -> Result<Self> {
        let (name, quoted) = (&table.name, engine.quote_table(&table.name));
        let mismatch = |what: String, remedy: String| {
            Error::new(ErrorKind::Prerequisite, format!("{name} {MISMATCH}: {what}"), remedy)
        };
        found.obstacle.map_or(Ok(()), Err)?;
        let mut slots = found.slots;
        let mut columns = Vec::new();
        for Column { name: column, ty, source_type, key, .. } in &table.columns {
            let exact = slots.iter().position(|slot| slot.name == *column);
            let index =
                exact.or_else(|| slots.iter().position(|slot| slot.name.to_lowercase() == column.to_lowercase()));
            let mut slot = slots.remove(index.ok_or_else(|| {
                let add =
                    format!("ALTER TABLE {quoted} ADD COLUMN {} with its type and its default", engine.quote(column));
                mismatch(
                    format!("it has no column {column}"),
                    format!("{add}, or leave it out with sink.column-selectors"),
                )
            })?);
            if !slot.kind.takes(ty) && !slot.is_generated {
                let what =
                    format!("column {column} is {}, which cannot hold the source's {source_type}", slot.declared);
                return Err(mismatch(what, "change the column's type".to_owned()));
            } else if slot.is_generated && *key {
                let what = format!("column {column} of the key is generated");
                return Err(mismatch(what, "make it an ordinary column".to_owned()));
            }
            // The source has filled such a value up with spaces.
            slot.quirk.take_if(|quirk| *quirk == Quirk::Trimmed && source_type == "bpchar");
            columns.push((!slot.is_generated).then(|| Place { quoted: engine.quote(&slot.name), is_key: *key, slot }));
        }
        slots.retain(|slot| !slot.is_generated);
        if let Some(slot) = slots.iter().find(|slot| !slot.is_nullable && !slot.has_default) {
            let what = format!("its column {} needs a value, and the source has none", slot.name);
            return Err(mismatch(what, "give the column a default, or allow NULL".to_owned()));
        }

        let key: Vec<_> = columns.iter().flatten().filter(|place| place.is_key).collect();
        let is_key =
            |index: &&Vec<String>| index.len() == key.len() && key.iter().all(|it| index.contains(&it.slot.name));
        let has_key = !key.is_empty();
        if has_key && found.key != KeyState::Owed && !found.unique.iter().any(|index| is_key(&index)) {
            let names = Vec::from_iter(key.iter().map(|place| &*place.quoted)).join(", ");
            let what = format!("it has no unique key on just ({names}) that is checked at once");
            return Err(mismatch(
                what,
                format!("ALTER TABLE {quoted} ADD UNIQUE ({names}), and drop any key that the source no longer has"),
            ));
        }
        let are_independent = found.unique.iter().all(|index| is_key(&index));
        let can_update = !columns.iter().flatten().any(|place| place.slot.is_write_once && !place.is_key);
        let folding = match () {
            () if !has_key || found.is_watched || is_filtered => Folding::None,
            () if are_independent && can_update => Folding::InPlace,
            () if slots.is_empty() => Folding::Replace,
            () => Folding::None,
        };
        Ok(Self {
            engine,
            name: name.clone(),
            only: format!("{}{quoted}", if found.has_heirs { "ONLY " } else { "" }),
            quoted,
            is_divisible: has_key && are_independent && !found.is_watched && !key.iter().any(|it| it.slot.is_loose),
            are_independent,
            is_ours: found.is_ours,
            key: found.key,
            columns,
            extras: slots.iter().map(|slot| engine.quote(&slot.name)).collect(),
            has_key,
            folding,
            is_watched: found.is_watched,
            is_filtered,
            load_charset: found.load_charset,
            may_lack_rows: AtomicBool::new(engine != Engine::Postgres),
        })
    }

    /// The same for a shadow, which has just the written columns and the key.
    pub fn into_shadow(mut self, shadow: &TableName) -> Self {
        self.columns
            .iter_mut()
            .flatten()
            .for_each(|place| (place.slot.is_write_once, place.slot.sequence) = (false, None));
        let (quoted, extras) = (self.engine.quote_table(shadow), Vec::new());
        let folding = if self.has_key && !self.is_filtered { Folding::InPlace } else { Folding::None };
        Self { only: quoted.clone(), quoted, extras, folding, is_watched: false, key: KeyState::Fixed, ..self }
    }

    /// With all its own columns, for statements that bring no row of the source's.
    pub fn as_it_is(engine: Engine, name: &TableName, found: Described) -> Result<Self> {
        let place = |slot: &Slot| Some(Place { quoted: engine.quote(&slot.name), is_key: false, slot: slot.clone() });
        let columns = found.slots.iter().map(place).collect();
        let bare = Table::new(crate::change::TableId(0), name.clone(), []);
        Ok(Self { columns, ..Self::new(engine, &bare, Described { slots: Vec::new(), ..found }, false)? })
    }

    pub fn places(&self) -> impl Iterator<Item = &Place> + Clone {
        self.columns.iter().flatten()
    }

    /// The place of the column with this name, and its index in the source's rows.
    pub fn place(&self, name: &str) -> Result<(usize, &Place)> {
        let mut places = self.columns.iter().enumerate().filter_map(|(index, place)| Some((index, place.as_ref()?)));
        places.find(|(_, place)| place.slot.name.to_lowercase() == name.to_lowercase()).ok_or_else(|| {
            let cause = format!("a cascade needs column {name} of {}, which is not written", self.name);
            Error::new(ErrorKind::Prerequisite, cause, "let the column selectors keep it")
        })
    }
}
