//! A query event: a statement, and what its session had set.

use std::borrow::Cow;

use super::cursor::Cursor;
use super::dump::kind;
use crate::client::mysql::literal;
use crate::config::lexer::Quoting;

const ANSI_QUOTES: u64 = 1 << 2;
const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
const STRICT: u64 = 3 << 21;
/// MariaDB's flags.
const EXPLICIT_DEFAULTS: u64 = 1 << 24;
const IF_EXISTS: u64 = 1 << 28;
/// It may log an `ALTER` as it starts, and again when it commits or is rolled back.
const STARTS_OR_UNDOES_ALTER: u8 = 2 | 8;

#[derive(Default)]
pub struct Query<'a> {
    /// In the client's character set.
    pub text: Cow<'a, [u8]>,
    /// Its default database.
    pub schema: Cow<'a, str>,
    variables: &'a [u8],
}

/// What bears on a schema change, of all that a session may have set.
#[derive(Default)]
pub struct Session {
    mode: u64,
    flags: u64,
    micros: u64,
    /// The collation that stands for the client's character set.
    pub client: Option<usize>,
    assignments: Vec<String>,
    /// The statement has not taken effect.
    pub is_void: bool,
}

impl<'a> Query<'a> {
    pub fn read(event: u8, data: &'a [u8]) -> Option<Self> {
        let mut data = Cursor(data);
        data.take(8)?;
        let (schema_length, _error) = (data.byte()?, data.take(2)?);
        let variables = data.counted(2)?;
        let (schema, _) = (data.take(schema_length.into())?, data.byte()?);
        let text = if event == kind::COMPRESSED_QUERY { data.inflate()?.into() } else { data.0.into() };
        Some(Self { text, schema: String::from_utf8_lossy(schema), variables })
    }

    /// A variable has no length, so those after one that is not known are lost, as they are to a replica.
    pub fn session(&self) -> Session {
        let (mut session, mut data) = (Session::default(), Cursor(self.variables));
        while session.take(&mut data).is_some() {}
        session
    }
}

impl Session {
    fn take(&mut self, data: &mut Cursor<'_>) -> Option<()> {
        let mut set = |name: &str, value: &dyn std::fmt::Display| self.assignments.push(format!("{name} = {value}"));
        match data.byte()? {
            0 => self.flags = data.le(4)?,
            1 => self.mode = data.le(8)?,
            3 => {
                set("auto_increment_increment", &data.le(2)?);
                set("auto_increment_offset", &data.le(2)?);
            }
            4 => {
                let (client, _connection) = (data.le(2)?, data.le(2)?);
                set("collation_server", &data.le(2)?);
                self.client = Some(client as usize);
            }
            5 => set("time_zone", &literal(str::from_utf8(data.counted(1)?).ok()?)),
            6 => drop(data.counted(1)?),
            7 | 8 => drop(data.take(2)?),
            9 | 17 | 129 => drop(data.take(8)?),
            10 => drop(data.take(4)?),
            11 => drop(data.counted(1).and(data.counted(1))?),
            12 => {
                for _ in 0..data.byte().map(|count| if count == 254 { 0 } else { count })? {
                    data.take(memchr::memchr(0, data.0)? + 1)?;
                }
            }
            13 | 128 => self.micros = data.le(3)?,
            16 => set("explicit_defaults_for_timestamp", &data.byte()?),
            19 | 20 => drop(data.byte()?),
            // It cannot be set without a privilege that few have.
            18 => drop(data.take(2)?),
            130 => {
                self.is_void = data.byte()? & STARTS_OR_UNDOES_ALTER != 0;
                return None;
            }
            131 => drop(data.byte().and_then(|count| data.take(usize::from(count) * 4))?),
            _ => return None,
        }
        Some(())
    }

    pub fn quoting(&self) -> Quoting {
        Quoting { ansi_quotes: self.mode & ANSI_QUOTES != 0, backslash_escapes: self.mode & NO_BACKSLASH_ESCAPES == 0 }
    }

    /// Whether a value that does not fit its column is an error.
    pub fn is_strict(&self) -> bool {
        self.mode & STRICT != 0
    }

    /// What follows `SET`, to give another session the same. The statement began at `seconds`.
    pub fn assignments(&self, is_mariadb: bool, seconds: u32) -> String {
        let mut all = format!("sql_mode = {}, timestamp = {seconds}.{:06}", self.mode, self.micros);
        all.extend(self.assignments.iter().map(|it| format!(", {it}")));
        if is_mariadb {
            let [explicit, if_exists] = [EXPLICIT_DEFAULTS, IF_EXISTS].map(|flag| u8::from(self.flags & flag != 0));
            all +=
                &format!(", sql_if_exists = {if_exists} /*M!101000 , explicit_defaults_for_timestamp = {explicit} */");
        }
        all
    }
}
