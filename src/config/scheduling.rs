//! A changefeed's `[scheduler]` settings: as they are written, and as they are stored once they are in range.

use std::fmt::Debug;
use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::places::Places;
use crate::error::{Error, Result};

/// Deadlines are checked ten times a second, so a shorter one could not be kept.
const SHORTEST_DEADLINE: Duration = Duration::from_millis(100);
const LONGEST_DEADLINE: Duration = Duration::from_secs(3600);
pub(super) const DEADLINE: &str = r#"a duration from "100ms" to "1h", such as "10s""#;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Scheduling {
    /// A node at or below this part of the average is too empty. A larger value balances more often.
    pub min_traffic_percentage: f64,
    /// A node at or above this multiple of the average is too busy. A smaller value balances more often.
    pub max_traffic_percentage: f64,
    /// For how many windows in a row an imbalance must last.
    pub balance_score_threshold: u32,
    /// Nothing is balanced unless some node delivers this many bytes per second.
    pub min_balance_traffic: u64,
    /// A span above this many bytes per second is split; 0 is off.
    pub write_key_threshold: u64,
    /// How long a move's destination may prepare without making progress.
    pub move_deadline: Duration,
    /// How long the origin may take to stop, and the destination to start.
    pub switch_deadline: Duration,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self {
            min_traffic_percentage: 0.8,
            max_traffic_percentage: 1.25,
            balance_score_threshold: 20,
            min_balance_traffic: 1 << 20,
            write_key_threshold: 0,
            move_deadline: Duration::from_secs(10),
            switch_deadline: Duration::from_secs(2),
        }
    }
}

impl Scheduling {
    pub fn split_threshold(&self) -> Option<f64> {
        (self.write_key_threshold > 0).then_some(self.write_key_threshold as f64)
    }
}

/// Any value is taken in here, so that a wrong type is answered like a wrong number: with the key and its range.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct SchedulerSettings {
    pub enable_table_across_nodes: bool,
    min_traffic_percentage: Option<toml::Value>,
    max_traffic_percentage: Option<toml::Value>,
    balance_score_threshold: Option<toml::Value>,
    min_balance_traffic: Option<toml::Value>,
    write_key_threshold: Option<toml::Value>,
    move_deadline: Option<toml::Value>,
    switch_deadline: Option<toml::Value>,
}

impl SchedulerSettings {
    pub fn check(&self, places: &Places<'_>) -> Result<Scheduling> {
        const RATE: &str = "a whole number of bytes per second, 0 or more";
        let number = |value: &toml::Value| value.as_float().or(value.as_integer().map(|whole| whole as f64));
        let below_one = |value: &_| number(value).filter(|share| *share > 0.0 && *share < 1.0);
        let above_one = |value: &_| number(value).filter(|share| *share > 1.0 && share.is_finite());
        let count = |value: &toml::Value| u32::try_from(value.as_integer()?).ok().filter(|count| *count > 0);
        let rate = |value: &toml::Value| u64::try_from(value.as_integer()?).ok();

        let mut checked = Scheduling::default();
        let (min, max) = (&mut checked.min_traffic_percentage, &mut checked.max_traffic_percentage);
        set(
            places,
            min,
            "min-traffic-percentage",
            &self.min_traffic_percentage,
            below_one,
            "a number above 0 and below 1",
        )?;
        set(places, max, "max-traffic-percentage", &self.max_traffic_percentage, above_one, "a number above 1")?;
        let (score, range) = (&mut checked.balance_score_threshold, "a whole number from 1 to 4294967295");
        set(places, score, "balance-score-threshold", &self.balance_score_threshold, count, range)?;
        set(places, &mut checked.min_balance_traffic, "min-balance-traffic", &self.min_balance_traffic, rate, RATE)?;
        set(places, &mut checked.write_key_threshold, "write-key-threshold", &self.write_key_threshold, rate, RATE)?;
        set(places, &mut checked.move_deadline, "move-deadline", &self.move_deadline, deadline, DEADLINE)?;
        set(places, &mut checked.switch_deadline, "switch-deadline", &self.switch_deadline, deadline, DEADLINE)?;
        Ok(checked)
    }
}

pub(super) fn deadline(value: &toml::Value) -> Option<Duration> {
    let duration = Duration::try_from(value.as_str()?.parse::<SignedDuration>().ok()?).ok()?;
    (SHORTEST_DEADLINE..=LONGEST_DEADLINE).contains(&duration).then_some(duration)
}

fn set<T>(
    places: &Places<'_>,
    setting: &mut T,
    key: &str,
    given: &Option<toml::Value>,
    read: impl Fn(&toml::Value) -> Option<T>,
    range: &str,
) -> Result<()> {
    if let Some(value) = checked(places, &format!("scheduler.{key}"), given, read, range)? {
        *setting = value;
    }
    Ok(())
}

/// The value of a key, if it is given and `read` takes it.
pub(super) fn checked<T>(
    places: &Places<'_>,
    key: &str,
    given: &Option<toml::Value>,
    read: impl Fn(&toml::Value) -> Option<T>,
    range: &str,
) -> Result<Option<T>> {
    let Some(value) = given else { return Ok(None) };
    let shown: &dyn Debug = match value {
        toml::Value::Integer(number) => number,
        toml::Value::Float(number) => number,
        toml::Value::String(text) => text,
        other => &format_args!("this {}", other.type_str()),
    };
    let invalid = || Error::config(format!("{key} cannot be {shown:?}"), format!("give {range}"));
    places.blame(key, read(value).map(Some).ok_or_else(invalid))
}

#[cfg(test)]
mod tests {
    use super::super::settings::Settings;
    use super::*;

    fn check(lines: &str) -> Result<Scheduling> {
        Settings::parse(&format!("[scheduler]\n{lines}"), false).map(|settings| settings.scheduling)
    }

    #[test]
    fn every_key_is_read() {
        let lines = "min-traffic-percentage = 0.9\nmax-traffic-percentage = 2\nbalance-score-threshold = 1\n\
            min-balance-traffic = 0\nwrite-key-threshold = 5\nmove-deadline = '1m 30s'\nswitch-deadline = '100ms'";
        let expected = Scheduling {
            min_traffic_percentage: 0.9,
            max_traffic_percentage: 2.0,
            balance_score_threshold: 1,
            min_balance_traffic: 0,
            write_key_threshold: 5,
            move_deadline: Duration::from_secs(90),
            switch_deadline: Duration::from_millis(100),
        };
        assert_eq!(check(lines).unwrap(), expected);
        assert_eq!(check("").unwrap(), Scheduling::default());
        assert_eq!(serde_json::from_str::<Scheduling>("{}").unwrap(), Scheduling::default());
    }

    #[test]
    fn a_value_out_of_range_is_an_error_with_the_key_and_the_range() {
        let cases: [(_, &[_], _); 7] = [
            ("min-traffic-percentage", &["0", "1.0", "80", "-0.5", "nan", "'0.8'"], "above 0 and below 1"),
            ("max-traffic-percentage", &["1", "0.9", "inf", "nan"], "above 1"),
            ("balance-score-threshold", &["0", "-1", "1.5", "4294967296"], "from 1 to"),
            ("min-balance-traffic", &["-1", "true"], "0 or more"),
            ("write-key-threshold", &["-1", "'1MiB'"], "0 or more"),
            ("move-deadline", &["10", "'0s'", "'-5s'", "'soon'", "'61m'"], r#""100ms" to "1h""#),
            ("switch-deadline", &["'99ms'"], r#""100ms" to "1h""#),
        ];
        for (key, values, range) in cases {
            for value in values {
                let error = check(&format!("{key} = {value}")).unwrap_err();
                assert!(error.cause().contains(key) && error.remedy().contains(range), "{key} = {value}: {error}");
            }
        }
    }
}
