//! Places in a source's commit order. Each is a function of the log alone, so every reader agrees on it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A place in a source's commit order. All changes of a transaction share one.
///
/// It prints like a PostgreSQL LSN (`0/16B3748`), behind the generation if there is one (`2:0/16B3748`).
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position {
    generation: u64,
    offset: u64,
}

impl Position {
    /// Before every transaction.
    pub const ZERO: Self = Self::at(0);

    /// A position in a log that is one run of offsets.
    pub const fn at(offset: u64) -> Self {
        Self::new(0, offset)
    }

    /// A position in a log whose offsets start over, as with numbered files. Count generations from 1.
    pub const fn new(generation: u64, offset: u64) -> Self {
        Self { generation, offset }
    }

    /// The part that is compared first.
    pub const fn generation(self) -> u64 {
        self.generation
    }

    /// The offset within the generation.
    pub const fn offset(self) -> u64 {
        self.offset
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.generation != 0 {
            write!(f, "{:X}:", self.generation)?;
        }
        write!(f, "{:X}/{:X}", self.offset >> 32, self.offset as u32)
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (generation, offset) = text.split_once(':').unwrap_or(("0", text));
            let (high, low) = offset.split_once('/')?;
            let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
            Some(Self::new(u64::from_str_radix(generation, 16).ok()?, half(high)? << 32 | half(low)?))
        };
        parse().ok_or_else(|| {
            Error::config(format!("{text:?} is not a position"), "write it as changes show it, such as 0/16B3748")
        })
    }
}

impl From<Position> for String {
    fn from(position: Position) -> Self {
        position.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

/// The place of one change. Its printed form sorts as the value does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    /// The transaction.
    pub position: Position,
    /// The change's number within the transaction.
    pub ordinal: u32,
}

impl Version {
    /// The place after every change at `position`, and before every later one.
    pub const fn end_of(position: Position) -> Self {
        Self { position, ordinal: u32::MAX }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.position.generation != 0 {
            write!(f, "{:016x}", self.position.generation)?;
        }
        write!(f, "{:016x}-{:08x}", self.position.offset, self.ordinal)
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (position, ordinal) = text.split_once('-')?;
            let position = u128::from_str_radix(position, 16).ok()?;
            let position = Position::new((position >> 64) as u64, position as u64);
            Some(Self { position, ordinal: u32::from_str_radix(ordinal, 16).ok()? })
        };
        parse().ok_or_else(|| {
            let remedy = "write it as changes show it, such as 00000000016b3748-00000002";
            Error::config(format!("{text:?} is not a change's version"), remedy)
        })
    }
}

/// A point between transactions: every transaction up to and including `position` lies before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    /// The last position that it covers.
    pub position: Position,
    /// The source's clock there, in microseconds since 1970; 0 if unknown. Lag is measured against it, so a source that is
    /// idle repeats its watermark with the present time.
    pub time_micros: i64,
    /// Whatever else the source needs to resume here. The runtime only stores it and hands it back.
    pub token: Option<Arc<str>>,
}

impl Watermark {
    /// A watermark with no time and no resume token.
    pub const fn at(position: Position) -> Self {
        Self { position, time_micros: 0, token: None }
    }

    pub(crate) fn time(&self) -> Option<SystemTime> {
        let micros = u64::try_from(self.time_micros).ok().filter(|micros| *micros > 0)?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros))
    }

    pub(crate) fn end(&self) -> Version {
        Version::end_of(self.position)
    }

    /// Moves forward to `other`, never back.
    pub(crate) fn advance(&mut self, other: &Self) {
        if other.position >= self.position {
            let known = if other.position == self.position { self.time_micros } else { 0 };
            *self = Self { time_micros: other.time_micros.max(known), ..other.clone() };
        }
    }
}
