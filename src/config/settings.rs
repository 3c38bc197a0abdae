//! The changefeed TOML. Keys that TiCDC also has keep its names.

use std::time::Duration;

use serde::Deserialize;

use super::places::Places;
use super::scheduling::{DEADLINE, SchedulerSettings, checked, deadline};
use super::shaping::{self, WrittenEventFilter};
use super::sink::WrittenOptions;
use super::{Filter, Ordering, Scheduling, SinkOptions, foreign};
use crate::error::{Error, Result};

/// Far above any real file.
const MAX_BYTES: usize = 1 << 20;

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

/// Settings that are all known and in range.
#[derive(Debug)]
pub(super) struct Settings {
    pub memory_quota: Option<usize>,
    pub case_sensitive: bool,
    pub rules: Vec<String>,
    pub ordering: Option<Ordering>,
    pub scheduling: Scheduling,
    pub sink_options: SinkOptions,
    pub retry_limit: Option<Duration>,
    pub max_retained_bytes: Option<u64>,
    /// The keys that have an effect, and a warning for each other.
    pub table: toml::Table,
    pub warnings: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct File {
    memory_quota: Option<toml::Value>,
    case_sensitive: bool,
    filter: FilterSettings,
    source: SourceSettings,
    sink: SinkSettings,
    scheduler: SchedulerSettings,
}

/// `[sink]` is read a second time for these, because flattening them into it would lose the line of a mistake.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    sink: WrittenOptions,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct FilterSettings {
    rules: Vec<String>,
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
    /// If the text `is_generated`, a mistake is named by its key and not by its line.
    pub fn parse(text: &str, is_generated: bool) -> Result<Self> {
        if text.len() > MAX_BYTES {
            let cause = format!("the changefeed settings are longer than {MAX_BYTES} bytes");
            return Err(Error::config(cause, "select tables with globs"));
        }
        let places = Places::of(text, is_generated)?;
        let invalid = |error| places.invalid(&error);
        let option_keys: Vec<_> = WrittenOptions::keys().chain(shaping::keys()).collect();
        let known: Vec<_> = KEYS.iter().copied().chain(option_keys.iter().map(String::as_str)).collect();
        let mut sieve = Sieve { known: &known, places: &places, warnings: Vec::new() };
        let table = sieve.sift("", "", text.parse().map_err(invalid)?)?;

        let File { memory_quota, case_sensitive, filter, source, sink, scheduler } =
            toml::from_str(text).map_err(invalid)?;
        let options: Options = toml::from_str(text).map_err(invalid)?;
        places.each("filter.rules", &filter.rules, |rule| Filter::new(std::slice::from_ref(rule), case_sensitive))?;
        let event_filters =
            places.each("filter.event-filters", &filter.event_filters, |it| it.check(case_sensitive))?;
        let by_key = scheduler.enable_table_across_nodes.then_some(Ordering::Key);
        let bytes = |key, given| {
            let read = |value: &toml::Value| u64::try_from(value.as_integer()?).ok().filter(|bytes| *bytes > 0);
            checked(&places, key, given, read, "a whole number of bytes above 0")
        };
        Ok(Self {
            memory_quota: bytes("memory-quota", &memory_quota)?.map(|bytes| bytes.try_into().unwrap_or(usize::MAX)),
            case_sensitive,
            rules: filter.rules,
            ordering: sink.ordering.or(by_key).or(sink.transaction_atomicity.map(|_| Ordering::Table)),
            scheduling: scheduler.check(&places)?,
            sink_options: SinkOptions { event_filters, ..options.sink.check(case_sensitive, &places)? },
            retry_limit: checked(&places, "sink.retry-limit", &sink.retry_limit, deadline, DEADLINE)?,
            max_retained_bytes: bytes("source.max-retained-bytes", &source.max_retained_bytes)?,
            table,
            warnings: sieve.warnings,
        })
    }
}

/// Refuses unknown keys, and takes TiCDC's own out.
struct Sieve<'a> {
    known: &'a [&'a str],
    places: &'a Places<'a>,
    warnings: Vec<String>,
}

impl Sieve<'_> {
    /// `place` is `prefix` with the numbers of the sections in lists.
    fn sift(&mut self, prefix: &str, place: &str, table: toml::Table) -> Result<toml::Table> {
        let mut kept = toml::Table::new();
        for (key, mut value) in table {
            let (path, place) = (format!("{prefix}{key}"), format!("{place}{key}"));
            if let Some(warning) = foreign::judge(&path, &value) {
                self.warnings.push(self.places.blame(&place, warning)?);
                continue;
            }
            let prefix = format!("{path}.");
            let is_own = self.known.iter().any(|key| key.starts_with(&prefix));
            let is_section = is_own || foreign::keys().any(|key| key.starts_with(&prefix));
            match &mut value {
                toml::Value::Table(section) if is_section || !section.is_empty() && !self.known.contains(&&*path) => {
                    *section = self.sift(&prefix, &format!("{place}."), std::mem::take(section))?;
                    if section.is_empty() {
                        continue;
                    }
                }
                toml::Value::Array(sections) if is_own => {
                    for (index, section) in sections.iter_mut().enumerate() {
                        let Some(section) = section.as_table_mut() else { continue };
                        *section = self.sift(&prefix, &format!("{place}.{index}."), std::mem::take(section))?;
                    }
                }
                // Reading it will say what it should have been.
                _ if is_own || self.known.contains(&&*path) => {}
                _ => return self.places.blame(&place, Err(super::unknown("changefeed setting", &path, self.known))),
            }
            kept.insert(key, value);
        }
        Ok(kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticdc_keys_select_an_ordering() {
        let ordering = |text| Settings::parse(text, false).unwrap().ordering;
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
        let error = |text| Settings::parse(text, false).unwrap_err();
        assert_eq!(error("[sink]\norderng = 'table'").remedy(), r#"did you mean "sink.ordering"?"#);
        let cases = [
            ("[sink]\norderng = 'table'", 2),
            ("\n[sink]\nordering = 'tables'", 3),
            ("memory-quota = -1", 1),
            ("\u{feff}# saved on Windows\r\n[scheduler]\r\nmin-traffic-percentage = 80\r\n", 3),
            ("[filter]\nrules = [\n'a.b',\n'orders',\n]", 4),
            ("[[sink.dispatchers]]\nmatcher = ['a.b']\n[[sink.dispatchers]]\nmatcher = ['a.c']\ntopik = 'x'", 5),
            ("[[sink.dispatchers]]\nmatcher = ['a.b']\n[[sink.dispatchers]]\nmatcher = ['a.c']\npartition = 'x'", 3),
            ("[filter]\nignore-txn-start-ts = [1]", 2),
        ];
        for (text, line) in cases {
            assert!(error(text).cause().starts_with(&format!("line {line} ")), "{text}: {}", error(text));
        }
        let generated = Settings::parse("[filter]\nrules = 7", true).unwrap_err();
        assert!(generated.cause().starts_with("filter.rules: invalid type"), "{generated}");
    }

    #[test]
    fn a_key_for_tikv_is_ignored_unless_it_would_change_what_is_delivered() {
        let settings =
            Settings::parse("bdr-mode = false\n[scheduler]\nregion-threshold = 1\n[mounter]\nworker-num = 8", false)
                .unwrap();
        assert_eq!((settings.warnings.len(), settings.table), (3, toml::Table::new()));
        assert!(settings.warnings.iter().all(|warning| warning.contains("only makes sense on TiKV")));
        let error = Settings::parse("bdr-mode = true", false).unwrap_err();
        assert!(error.cause().ends_with("bdr-mode only makes sense on TiKV"), "{error}");
    }
}
