//! A URI's parameters as typed values. An error quotes the value, so no secret is read through here.

use std::ops::RangeInclusive;
use std::time::Duration;

use jiff::SignedDuration;

use crate::config::{Uri, unknown};
use crate::error::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(super) struct Params<'a>(pub &'a Uri);

impl<'a> Params<'a> {
    pub fn read<T>(self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let invalid = |text| Error::config(format!("{name} cannot be {text:?}"), format!("give {expected}"));
        self.0.param(name).map(|text| parse(text).ok_or_else(|| invalid(text))).transpose()
    }

    pub fn flag(self, name: &str) -> Result<Option<bool>> {
        self.read(name, "true or false", |text| text.parse().ok())
    }

    pub fn number(self, name: &str, range: RangeInclusive<i32>) -> Result<Option<i32>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(name, &expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    pub fn timeout(self, name: &str) -> Result<Duration> {
        let parse = |text: &str| Duration::try_from(text.parse::<SignedDuration>().ok()?).ok();
        let timeout = self.read(name, "a time from 1s to 5m", |text| parse(text).filter(|it| TIMEOUTS.contains(it)));
        Ok(timeout?.unwrap_or(DEFAULT_TIMEOUT))
    }

    /// One of `known`, however it is capitalized.
    pub fn choice(self, name: &str, known: &[&'static str]) -> Result<Option<&'static str>> {
        let find = |text| known.iter().copied().find(|it| it.eq_ignore_ascii_case(text));
        self.0.param(name).map(|text| find(text).ok_or_else(|| unknown(name, text, known))).transpose()
    }

    /// A value that is not empty.
    pub fn text(self, name: &str) -> Option<&'a str> {
        self.0.param(name).filter(|text| !text.is_empty())
    }
}
