//! Settings as TiCDC's HTTP API has them: JSON with `snake_case` keys, and durations in nanoseconds.

use jiff::SignedDuration;
use serde_json::Value as Json;
use toml::Value as Toml;

const DURATIONS: [&str; 3] = ["retry-limit", "move-deadline", "switch-deadline"];

/// Sections are merged, and all else is replaced.
pub(super) fn patched(mut settings: toml::Table, patch: serde_json::Map<String, Json>) -> toml::Table {
    for (key, value) in patch {
        let key = key.replace('_', "-");
        let value = match (settings.remove(&key), value) {
            (Some(Toml::Table(section)), Json::Object(patch)) => Some(patched(section, patch).into()),
            (_, value) if let Some(nanos) = value.as_i64().filter(|_| DURATIONS.contains(&&*key)) => {
                Some(format!("{:#}", SignedDuration::from_nanos(nanos)).into())
            }
            // TiCDC writes what is not set as null or as an empty string.
            (_, value) => toml_value(value).filter(|value| value.as_str() != Some("")),
        };
        settings.extend(value.map(|value| (key, value)));
    }
    settings
}

fn toml_value(value: Json) -> Option<Toml> {
    Some(match value {
        Json::Null => return None,
        Json::Bool(value) => value.into(),
        Json::Number(number) => number.as_i64().map(Toml::from).or(number.as_f64().map(Toml::from))?,
        Json::String(text) => text.into(),
        Json::Array(items) => Toml::Array(items.into_iter().filter_map(toml_value).collect()),
        Json::Object(section) => patched(toml::Table::new(), section).into(),
    })
}

pub(crate) fn from_toml(settings: &str) -> Json {
    json_value(Toml::Table(settings.parse().unwrap_or_default()))
}

fn json_value(value: Toml) -> Json {
    let entry = |(key, value): (String, Toml)| {
        let duration = value.as_str().filter(|_| DURATIONS.contains(&&*key));
        let nanos = duration.and_then(|text| i64::try_from(text.parse::<SignedDuration>().ok()?.as_nanos()).ok());
        (key.replace('-', "_"), nanos.map_or_else(|| json_value(value), Json::from))
    };
    match value {
        Toml::Table(section) => section.into_iter().map(entry).collect(),
        Toml::Array(items) => items.into_iter().map(json_value).collect(),
        other => serde_json::json!(other),
    }
}
