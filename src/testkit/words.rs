//! One line of a scenario: its words, its `key=value` options, and the values that they can have.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::config::unknown;
use crate::error::{Error, Result};
use crate::protocol::NodeId;

/// Longer than any history worth simulating, and short enough that no sum of them overflows.
const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);

/// What has not been taken of a line yet.
pub(super) struct Words<'a> {
    words: std::vec::IntoIter<&'a str>,
    options: Vec<(&'a str, &'a str)>,
    asked: Vec<&'static str>,
}

impl<'a> Words<'a> {
    pub fn new(line: &'a str) -> Self {
        let words: Vec<_> = line.split_whitespace().filter(|word| !word.contains('=')).collect();
        let options = line.split_whitespace().filter_map(|word| word.split_once('=')).collect();
        Self { words: words.into_iter(), options, asked: Vec::new() }
    }

    pub fn next(&mut self) -> Option<&'a str> {
        self.words.next()
    }

    pub fn word(&mut self, what: &str) -> Result<&'a str> {
        self.next().ok_or_else(|| Error::config(format!("{what} is missing"), "add it"))
    }

    pub fn option<T>(&mut self, key: &'static str, parse: impl FnOnce(&'a str) -> Result<T>) -> Result<Option<T>> {
        self.asked.push(key);
        let given: Vec<_> = self.options.extract_if(.., |(name, _)| *name == key).collect();
        match given[..] {
            [] => Ok(None),
            [(_, value)] => parse(value).map(Some).map_err(|error| error.about(key)),
            _ => Err(Error::config(format!("{key} is given more than once"), "keep one")),
        }
    }

    pub fn required<T>(&mut self, key: &'static str, parse: impl FnOnce(&'a str) -> Result<T>) -> Result<T> {
        self.option(key, parse)?.ok_or_else(|| Error::config(format!("{key} is missing"), format!("add {key}=…")))
    }

    /// Fails if an option is left.
    pub fn check_options(&self) -> Result<()> {
        self.options.first().map_or(Ok(()), |(key, _)| Err(unknown("option", key, &self.asked)))
    }

    /// Fails if anything is left.
    pub fn end(mut self) -> Result<()> {
        self.check_options()?;
        self.next().map_or(Ok(()), |word| Err(Error::config(format!("{word:?} is one word too many"), "remove it")))
    }
}

fn not(text: &str, what: &str, example: &str) -> Error {
    Error::config(format!("{text:?} is not {what}"), format!("write it like {example}"))
}

pub(super) fn text(text: &str) -> Result<String> {
    Ok(text.to_owned())
}

pub(super) fn duration(text: &str) -> Result<Duration> {
    let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|parsed| Duration::try_from(parsed).ok());
    parsed
        .filter(|parsed| *parsed <= LONGEST)
        .ok_or_else(|| not(text, "a duration of up to 30 days", "250ms or 15h45m"))
}

pub(super) fn bytes(text: &str) -> Result<usize> {
    let parsed = text.parse::<bytesize::ByteSize>().ok().map(|size| size.0).filter(|size| (1..=1 << 30).contains(size));
    parsed.map(|size| size as usize).ok_or_else(|| not(text, "a size of 1 byte to 1 GiB", "200 or 64KiB"))
}

pub(super) fn number(range: RangeInclusive<u64>) -> impl Fn(&str) -> Result<u64> {
    move |text| {
        text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let remedy = format!("give a number from {} to {}", range.start(), range.end());
            Error::config(format!("{text:?} is out of range, or no number"), remedy)
        })
    }
}

pub(super) fn node(text: &str) -> Result<NodeId> {
    text.strip_prefix('n').and_then(|number| number.parse().ok()).map(NodeId).ok_or_else(|| not(text, "a node", "n2"))
}

pub(super) fn one_of<T: Copy>(what: &str, choices: &[(&str, T)]) -> impl Fn(&str) -> Result<T> {
    move |text| {
        let found = choices.iter().find(|(name, _)| *name == text).map(|(_, value)| *value);
        found.ok_or_else(|| unknown(what, text, &choices.iter().map(|(name, _)| *name).collect::<Vec<_>>()))
    }
}

pub(super) fn list<T>(item: impl Fn(&str) -> Result<T>) -> impl Fn(&str) -> Result<Vec<T>> {
    move |text| text.split(',').map(&item).collect()
}
