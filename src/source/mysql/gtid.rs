//! Sets of global transaction ids. The size of the set that a transaction completes is its position.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Gtids {
    /// MySQL's: the numbers for each server's UUID and tag, in order and apart.
    numbers: BTreeMap<(u128, String), Vec<Range<u64>>>,
    /// MariaDB's: the last server and sequence number in each domain.
    domains: BTreeMap<u32, (u32, u64)>,
}

/// One transaction's.
pub enum Gtid<'a> {
    MySql { server: u128, tag: &'a str, number: u64 },
    MariaDb { domain: u32, server: u32, sequence: u64 },
}

impl Gtids {
    /// Reads either server's notation.
    pub fn parse(text: &str) -> Option<Self> {
        let mut set = Self { numbers: BTreeMap::new(), domains: BTreeMap::new() };
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let Some((server, rest)) = entry.split_once(':') else {
                let mut parts = entry.splitn(3, '-');
                let mut next = || parts.next()?.parse::<u64>().ok();
                set.domains.insert(next()?.try_into().ok()?, (next()?.try_into().ok()?, next()?));
                continue;
            };
            let (server, mut tag) = (u128::from_str_radix(&server.replace('-', ""), 16).ok()?, "");
            for part in rest.split(':') {
                if !part.starts_with(|c: char| c.is_ascii_digit()) {
                    tag = part;
                    continue;
                }
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                set.insert(server, tag, first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?);
            }
        }
        Some(set)
    }

    pub fn size(&self) -> u64 {
        let numbers = self.numbers.values().flatten().map(|range| range.end.saturating_sub(range.start));
        numbers.chain(self.domains.values().map(|(_, sequence)| *sequence)).fold(0, u64::saturating_add)
    }

    pub fn add(&mut self, gtid: &Gtid<'_>) {
        match *gtid {
            Gtid::MySql { server, tag, number } => self.insert(server, tag, number..number.saturating_add(1)),
            Gtid::MariaDb { domain, server, sequence } => drop(self.domains.insert(domain, (server, sequence))),
        }
    }

    fn insert(&mut self, server: u128, tag: &str, mut new: Range<u64>) {
        let ranges = self.numbers.entry((server, tag.to_owned())).or_default();
        let first = ranges.partition_point(|range| range.end < new.start);
        let touching = first..ranges.partition_point(|range| range.start <= new.end).max(first);
        for range in ranges.drain(touching) {
            new = new.start.min(range.start)..new.end.max(range.end);
        }
        ranges.insert(first, new);
    }
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for ((server, tag), ranges) in &self.numbers {
            let hex = format!("{server:032x}");
            let comma = std::mem::replace(&mut separator, ",");
            write!(f, "{comma}{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])?;
            if !tag.is_empty() {
                write!(f, ":{tag}")?;
            }
            ranges.iter().try_for_each(|range| write!(f, ":{}-{}", range.start, range.end.saturating_sub(1)))?;
        }
        self.domains.iter().try_for_each(|(domain, (server, sequence))| {
            write!(f, "{}{domain}-{server}-{sequence}", std::mem::replace(&mut separator, ","))
        })
    }
}

impl From<Gtids> for String {
    fn from(set: Gtids) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for Gtids {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a set of GTIDs")
    }
}
