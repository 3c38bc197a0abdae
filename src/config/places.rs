//! Where each key stands in a changefeed's settings, so that a mistake can be given its line.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};

pub(super) struct Places<'a> {
    text: &'a str,
    /// The user never saw the text, and knows only the keys.
    is_generated: bool,
    /// Each key's path, such as `sink.dispatchers.0.topic`, and the text from the key to the end of its value.
    keys: Vec<(String, Range<usize>)>,
}

impl<'a> Places<'a> {
    pub fn of(text: &'a str, is_generated: bool) -> Result<Self> {
        let mut places = Self { text, is_generated, keys: Vec::new() };
        let table = DeTable::parse(text).map_err(|error| places.invalid(&error))?.into_inner();
        places.note("", &DeValue::Table(table));
        Ok(places)
    }

    fn note(&mut self, prefix: &str, value: &DeValue<'_>) {
        let keyed = value.as_table().into_iter().flatten().map(|(key, it)| (key.to_string(), key.span().start, it));
        let listed = value.as_array().into_iter().flat_map(|all| all.iter().enumerate());
        for (name, start, inner) in keyed.chain(listed.map(|(index, it)| (index.to_string(), it.span().start, it))) {
            self.keys.push((format!("{prefix}{name}"), start..inner.span().end));
            self.note(&format!("{prefix}{name}."), inner.get_ref());
        }
    }

    fn line(&self, offset: usize) -> String {
        let before = self.text.get(..offset).unwrap_or_default();
        format!("line {} of the changefeed settings", before.matches('\n').count() + 1)
    }

    pub fn invalid(&self, error: &toml::de::Error) -> Error {
        let (offset, message) = (error.span().map_or(0, |span| span.start), error.message());
        // The text may be a password that was given in the wrong place.
        let expected = message.strip_prefix("invalid type: string \"").and_then(|rest| rest.rsplit_once(", expected "));
        let message = expected.map_or(message.to_owned(), |(_, it)| format!("invalid type: a string, expected {it}"));
        match self.keys.iter().rfind(|(_, span)| span.contains(&offset)).filter(|_| self.is_generated) {
            Some((path, _)) => Error::config(format!("{path}: {message}"), "correct that setting"),
            None => Error::config(message, "correct that line").about(&self.line(offset)),
        }
    }

    /// Puts the line of a key in front of an error about it.
    pub fn blame<T>(&self, path: &str, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match self.keys.iter().find(|(key, _)| key == path).filter(|_| !self.is_generated) {
            Some((_, span)) => error.about(&self.line(span.start)),
            None => error,
        })
    }

    /// Checks each section of a list.
    pub fn each<T, U>(&self, path: &str, sections: &[T], check: impl Fn(&T) -> Result<U>) -> Result<Vec<U>> {
        let check = |(index, it)| self.blame(&format!("{path}.{index}"), check(it).map_err(|error| error.about(path)));
        sections.iter().enumerate().map(check).collect()
    }
}
