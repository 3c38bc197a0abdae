//! The changefeed TOML. Keys that TiCDC also has keep its names.

use std::time::Duration;

use serde::Deserialize;

use super::scheduling::{DEADLINE, SchedulerSettings, checked, deadline};
use super::shaping::{self, WrittenEventFilter};
use super::sink::WrittenOptions;
use super::{Ordering, SinkOptions};
use crate::error::{Error, Result};

/// Every key but those of [`WrittenOptions`] and [`shaping`], so that an unknown one can be answered with the nearest.
const KEYS: &[&str] = &[
    "memory-quota",
    "case-sensitive",
    "filter.rules",
    "source.max-retained-bytes",
    "sink.retry-limit",
    "sink.ordering",
    "sink.transaction-atomicity",
    "scheduler.enable-table-across-nodes",
    "scheduler.min-traffic-percentage",
    "scheduler.max-traffic-percentage",
    "scheduler.balance-score-threshold",
    "scheduler.min-balance-traffic",
    "scheduler.write-key-threshold",
    "scheduler.move-deadline",
    "scheduler.switch-deadline",
];

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Settings {
    pub memory_quota: Option<usize>,
    pub case_sensitive: bool,
    pub filter: FilterSettings,
    source: SourceSettings,
    sink: SinkSettings,
    pub scheduler: SchedulerSettings,
    #[serde(skip)]
    pub sink_options: SinkOptions,
}

/// `[sink]` is read a second time for these, because flattening them into it would lose the line of a mistake.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    sink: WrittenOptions,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct FilterSettings {
    pub rules: Vec<String>,
    #[serde(rename = "event-filters")]
    event_filters: Vec<WrittenEventFilter>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct SourceSettings {
    max_retained_bytes: Option<toml::Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct SinkSettings {
    retry_limit: Option<toml::Value>,
    ordering: Option<Ordering>,
    transaction_atomicity: Option<Atomicity>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Atomicity {
    None,
    Table,
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |error: toml::de::Error| {
            let line =
                error.span().and_then(|span| text.get(..span.start)).map_or(0, |head| head.matches('\n').count());
            Error::config(
                format!("line {} of the changefeed settings: {}", line + 1, error.message()),
                "correct that line",
            )
        };
        let option_keys: Vec<_> = WrittenOptions::keys().chain(shaping::keys()).collect();
        let keys: Vec<_> = KEYS.iter().copied().chain(option_keys.iter().map(String::as_str)).collect();
        check_keys("", &text.parse().map_err(invalid)?, &keys)?;
        let settings: Self = toml::from_str(text).map_err(invalid)?;
        let options: Options = toml::from_str(text).map_err(invalid)?;
        let filters = settings.filter.event_filters.iter().map(|filter| filter.check(settings.case_sensitive));
        let event_filters = filters.collect::<Result<_>>().map_err(|error| error.about("filter.event-filters"))?;
        Ok(Self {
            sink_options: SinkOptions { event_filters, ..options.sink.check(settings.case_sensitive)? },
            ..settings
        })
    }

    pub fn retry_limit(&self) -> Result<Option<Duration>> {
        checked("sink.retry-limit", &self.sink.retry_limit, deadline, DEADLINE)
    }

    pub fn max_retained_bytes(&self) -> Result<Option<u64>> {
        let bytes = |value: &toml::Value| u64::try_from(value.as_integer()?).ok().filter(|bytes| *bytes > 0);
        checked("source.max-retained-bytes", &self.source.max_retained_bytes, bytes, "a whole number of bytes above 0")
    }

    pub fn ordering(&self) -> Option<Ordering> {
        let by_key = self.scheduler.enable_table_across_nodes.then_some(Ordering::Key);
        self.sink.ordering.or(by_key).or(self.sink.transaction_atomicity.as_ref().map(|_| Ordering::Table))
    }
}

fn check_keys(prefix: &str, table: &toml::Table, known: &[&str]) -> Result<()> {
    for (key, value) in table {
        let path = format!("{prefix}{key}");
        if known.contains(&path.as_str()) {
            continue;
        }
        let prefix = format!("{path}.");
        let is_section = known.iter().any(|key| key.starts_with(&prefix));
        let sections = value.as_array().filter(|_| is_section).map_or(std::slice::from_ref(value), Vec::as_slice);
        for section in sections {
            match section.as_table() {
                Some(section) => check_keys(&prefix, section, known)?,
                // Reading it will say what it should have been.
                None if is_section => {}
                None => return Err(super::unknown("changefeed setting", &path, known)),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticdc_keys_select_an_ordering() {
        let ordering = |text| Settings::parse(text).unwrap().ordering();
        assert_eq!(ordering(""), None);
        assert_eq!(ordering("[sink]\ntransaction-atomicity = 'table'"), Some(Ordering::Table));
        assert_eq!(ordering("[scheduler]\nenable-table-across-nodes = true"), Some(Ordering::Key));
        assert_eq!(
            ordering("sink.ordering = 'transaction'\nsink.transaction-atomicity = 'none'"),
            Some(Ordering::Transaction)
        );
    }

    #[test]
    fn mistakes_are_named() {
        let error = |text| Settings::parse(text).unwrap_err();
        assert_eq!(error("[sink]\norderng = 'table'").remedy(), r#"did you mean "sink.ordering"?"#);
        assert!(error("\n[sink]\nordering = 'tables'").cause().starts_with("line 3 "));
        assert!(error("memory-quota = -1").cause().starts_with("line 1 "));
    }
}
