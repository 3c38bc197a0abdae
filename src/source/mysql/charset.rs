//! Turns text in any of the server's character sets into UTF-8.
//!
//! Unicode's own encodings are decoded here. For the others the server is asked what each character is, when it is
//! first met, so the result is what a query would give.

use std::collections::HashMap;

use super::server::Server;
use crate::error::{Error, Result};

/// The most characters that one query asks about.
const AT_ONCE: usize = 500;

#[derive(Clone, Debug, PartialEq)]
pub enum Charset {
    Binary,
    Utf8,
    Utf16 {
        is_little_endian: bool,
    },
    Utf32,
    /// By its index among those that are being learnt.
    Learnt(usize),
}

pub struct Collation {
    pub name: String,
    pub charset: Charset,
    /// The most bytes of a character.
    pub width: u32,
}

struct Learnt {
    name: String,
    /// By the character's bytes as a big-endian number. None if the server has no Unicode character for them.
    known: HashMap<u32, Option<char>>,
    /// Whether the bytes below 128 are known to be ASCII.
    is_ascii: bool,
    wanted: Vec<u32>,
}

#[derive(Default)]
pub struct Charsets {
    collations: HashMap<usize, Collation>,
    learnt: Vec<Learnt>,
}

/// Why text could not be decoded.
#[derive(Debug, PartialEq)]
pub enum Snag {
    /// It can be after [`Charsets::learn`].
    Unknown,
    Invalid,
}

/// How many bytes the character has that begins with these.
fn length(charset: &str, bytes: &[u8]) -> usize {
    match (charset, bytes) {
        ("gb18030", [0x81..=0xfe, 0x30..=0x39, ..]) => 4,
        ("ujis" | "eucjpms", [0x8f, ..]) => 3,
        ("ujis" | "eucjpms", [0x8e | 0xa1..=0xfe, ..])
        | ("sjis" | "cp932", [0x81..=0x9f | 0xe0..=0xfc, ..])
        | ("big5" | "gbk" | "gb2312" | "gb18030" | "euckr", [0x81..=0xfe, ..]) => 2,
        _ => 1,
    }
}

impl Charsets {
    pub async fn load(server: &Server, has_full_names: bool) -> Result<Self> {
        let query = match has_full_names {
            true => {
                "SELECT ID, FULL_COLLATION_NAME, CHARACTER_SET_NAME, MAXLEN FROM information_schema.COLLATION_CHARACTER_SET_APPLICABILITY"
            }
            false => "SELECT ID, COLLATION_NAME, CHARACTER_SET_NAME, MAXLEN FROM information_schema.COLLATIONS",
        };
        let mut all = Self::default();
        for row in
            server.rows(&format!("{query} JOIN information_schema.CHARACTER_SETS USING (CHARACTER_SET_NAME)")).await?
        {
            let charset = match row.text(2) {
                "binary" => Charset::Binary,
                "utf8" | "utf8mb3" | "utf8mb4" => Charset::Utf8,
                "ucs2" | "utf16" | "utf16le" => Charset::Utf16 { is_little_endian: row.text(2) == "utf16le" },
                "utf32" => Charset::Utf32,
                name => Charset::Learnt(all.learnt.iter().position(|it| it.name == name).unwrap_or_else(|| {
                    all.learnt.push(Learnt {
                        name: name.to_owned(),
                        known: HashMap::new(),
                        is_ascii: false,
                        wanted: Vec::new(),
                    });
                    all.learnt.len() - 1
                })),
            };
            let collation = Collation { name: row.text(1).to_owned(), charset, width: row.number(3).unwrap_or(1) };
            all.collations.extend(row.number(0).map(|id| (id, collation)));
        }
        Ok(all)
    }

    #[cfg(test)]
    pub fn unicode() -> Self {
        let collation = |charset, width| Collation { name: String::new(), charset, width };
        Self {
            collations: [(63, collation(Charset::Binary, 1)), (255, collation(Charset::Utf8, 4))].into(),
            learnt: Vec::new(),
        }
    }

    pub fn collation(&self, id: usize) -> Option<&Collation> {
        self.collations.get(&id)
    }

    /// The bytes themselves where they are UTF-8 already, or else what is written to `scratch`.
    #[inline]
    pub fn decode<'a>(&mut self, charset: &Charset, bytes: &'a [u8], scratch: &'a mut String) -> Result<&'a str, Snag> {
        let is_utf8 = match charset {
            Charset::Binary | Charset::Utf8 => true,
            Charset::Learnt(index) => self.learnt[*index].is_ascii && bytes.is_ascii(),
            _ => false,
        };
        if is_utf8 {
            return str::from_utf8(bytes).map_err(|_| Snag::Invalid);
        }
        scratch.clear();
        match *charset {
            Charset::Learnt(index) => self.learnt[index].decode(bytes, scratch)?,
            Charset::Utf16 { is_little_endian } => {
                let (units, []) = bytes.as_chunks() else { return Err(Snag::Invalid) };
                let unit = if is_little_endian { u16::from_le_bytes } else { u16::from_be_bytes };
                for c in char::decode_utf16(units.iter().copied().map(unit)) {
                    scratch.push(c.map_err(|_| Snag::Invalid)?);
                }
            }
            _ => {
                let (units, []) = bytes.as_chunks() else { return Err(Snag::Invalid) };
                for unit in units {
                    scratch.push(char::from_u32(u32::from_be_bytes(*unit)).ok_or(Snag::Invalid)?);
                }
            }
        }
        Ok(scratch)
    }

    /// Asks the server about the characters that were unknown.
    pub async fn learn(&mut self, server: &Server) -> Result<()> {
        for set in self.learnt.iter_mut().filter(|set| !set.wanted.is_empty()) {
            let mut wanted = std::mem::take(&mut set.wanted);
            wanted.extend((0..128).filter(|byte| !set.known.contains_key(byte)));
            wanted.sort_unstable();
            wanted.dedup();
            if !set.name.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                return Err(Error::data(format!("{:?} is no character set", set.name), "report this"));
            }
            for codes in wanted.chunks(AT_ONCE) {
                let convert = |code: &u32| {
                    let digits = (code.checked_ilog2().unwrap_or(0) as usize / 8 + 1) * 2;
                    format!("HEX(CONVERT(CONVERT(x'{code:0digits$x}' USING {}) USING utf32))", set.name)
                };
                let row =
                    server.one(&format!("SELECT {}", Vec::from_iter(codes.iter().map(convert)).join(","))).await?;
                for (index, &code) in codes.iter().enumerate() {
                    let found = u32::from_str_radix(row.text(index), 16).ok().and_then(char::from_u32);
                    // A question mark stands for what the server cannot convert.
                    set.known.insert(code, found.filter(|c| *c != '?' || code == u32::from(b'?')));
                }
            }
            set.is_ascii = (0..128).all(|code| set.known.get(&code) == Some(&char::from_u32(code)));
        }
        Ok(())
    }
}

impl Learnt {
    fn decode(&mut self, mut bytes: &[u8], out: &mut String) -> Result<(), Snag> {
        let wanted = self.wanted.len();
        while !bytes.is_empty() {
            let character = bytes.split_off(..length(&self.name, bytes)).ok_or(Snag::Invalid)?;
            let code = character.iter().fold(0, |code, &byte| code << 8 | u32::from(byte));
            match self.known.get(&code) {
                Some(known) => out.push(known.ok_or(Snag::Invalid)?),
                None => self.wanted.push(code),
            }
        }
        if self.wanted.len() > wanted { Err(Snag::Unknown) } else { Ok(()) }
    }
}
