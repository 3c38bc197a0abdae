//! The changefeed TOML. Keys that TiCDC also has keep its names.

use std::time::Duration;

use serde::Deserialize;

use super::Ordering;
use super::scheduling::{DEADLINE, SchedulerSettings, checked, deadline};
use crate::error::{Error, Result};

/// Every key, so that an unknown one can be answered with the nearest.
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
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct FilterSettings {
    pub rules: Vec<String>,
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
        check_keys("", &text.parse().map_err(invalid)?)?;
        toml::from_str(text).map_err(invalid)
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

fn check_keys(prefix: &str, table: &toml::Table) -> Result<()> {
    for (key, value) in table {
        let path = format!("{prefix}{key}");
        match value.as_table() {
            _ if KEYS.contains(&path.as_str()) => {}
            Some(section) => check_keys(&format!("{path}."), section)?,
            None => return Err(super::unknown("changefeed setting", &path, KEYS)),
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
