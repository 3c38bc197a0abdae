//! The body that creates or updates a changefeed.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::gateway::check_keyspace;
use crate::change::Position;
use crate::config::{Changefeed, ExistingRows, Snapshot};
use crate::error::{Error, Result};

/// A position such as `"0/16B3748"`, or 0 for none.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a position is a string such as \"0/16B3748\", or 0")]
pub(super) enum Place {
    Text(String),
    Number(u64),
}

impl Place {
    pub fn is_unset(&self) -> bool {
        matches!(self.position(), Ok(None))
    }

    fn position(&self) -> Result<Option<Position>> {
        match self {
            Self::Number(0) => Ok(None),
            Self::Text(text) if matches!(&**text, "" | "0") => Ok(None),
            Self::Text(text) => text.parse().map(Some),
            Self::Number(number) => Err(Error::config(
                format!("the timestamp {number} only makes sense on TiKV"),
                "give a position in the source's log as a string, such as \"0/16B3748\"",
            )),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    /// Letters, digits, `-` and `_`. One is made up if it is left out.
    changefeed_id: Option<String>,
    /// Only `default`.
    #[serde(alias = "namespace")]
    keyspace: Option<String>,
    source_uri: Option<String>,
    sink_uri: Option<String>,
    /// `schema.table` globs, in place of `filter.rules`.
    tables: Option<Vec<String>>,
    /// `initial`, `never` or `only`.
    #[schema(value_type = Option<String>)]
    snapshot: Option<Snapshot>,
    /// `refuse` or `replace`.
    #[schema(value_type = Option<String>)]
    on_existing_rows: Option<ExistingRows>,
    /// The most bytes a second for copies and catch-up; 0 for no limit.
    catch_up_rate: Option<u64>,
    #[serde(alias = "start_position")]
    start_ts: Option<Place>,
    #[serde(alias = "target_position")]
    target_ts: Option<Place>,
    /// The settings, with the keys of the TOML in `snake_case`. An update changes only those that it gives, and
    /// `null` sets one back to its default.
    #[schema(value_type = Option<Object>)]
    replica_config: Option<Map<String, Value>>,
    /// The settings as the text of a TOML file, in place of `replica_config`. It replaces all settings.
    config_toml: Option<String>,
}

impl Order {
    pub fn into_changefeed(mut self) -> Result<(String, Changefeed)> {
        for (key, uri) in [("source_uri", &self.source_uri), ("sink_uri", &self.sink_uri)] {
            if uri.as_ref().is_none_or(String::is_empty) {
                return Err(Error::config(
                    format!("{key} is missing"),
                    "a changefeed needs a source_uri and a sink_uri",
                ));
            }
        }
        let id = self.changefeed_id.take().filter(|id| !id.is_empty());
        let id = id.unwrap_or_else(|| format!("{:012x}", fastrand::u64(..1 << 48)));
        let changefeed = self.into_edit(&id)?(Changefeed::new(&id, ""));
        Ok((id, changefeed))
    }

    pub fn into_edit(self, id: &str) -> Result<impl FnOnce(Changefeed) -> Changefeed + Send + use<>> {
        check_keyspace(self.keyspace.as_deref().unwrap_or_default())?;
        if self.changefeed_id.as_ref().is_some_and(|given| !given.is_empty() && given != id) {
            return Err(Error::config("a changefeed's id cannot be changed", "leave changefeed_id out"));
        }
        if self.replica_config.is_some() && self.config_toml.is_some() {
            return Err(Error::config("replica_config and config_toml are both given", "give only one of them"));
        }
        let start = self.start_ts.as_ref().map(Place::position).transpose()?.flatten();
        let target = self.target_ts.as_ref().map(Place::position).transpose()?;
        Ok(move |mut it: Changefeed| {
            it = given(it, self.source_uri.filter(|uri| !uri.is_empty()), Changefeed::source);
            it = given(it, self.sink_uri.filter(|uri| !uri.is_empty()), Changefeed::sink);
            it = given(it, self.tables, Changefeed::tables);
            it = given(it, self.snapshot, Changefeed::snapshot);
            it = given(it, self.on_existing_rows, Changefeed::on_existing_rows);
            it = given(it, self.catch_up_rate.map(|rate| (rate > 0).then_some(rate)), Changefeed::catch_up_rate);
            it = given(it, start, Changefeed::start_position);
            it = given(it, target, Changefeed::target_position);
            it = given(it, self.replica_config, Changefeed::patch_settings);
            given(it, self.config_toml, Changefeed::settings)
        })
    }
}

fn given<V>(changefeed: Changefeed, value: Option<V>, set: fn(Changefeed, V) -> Changefeed) -> Changefeed {
    value.into_iter().fold(changefeed, set)
}
