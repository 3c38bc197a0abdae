//! The settings that apply on the way into a sink, and within the built-in ones. They are stored with the changefeed.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::places::Places;
use super::shaping::{self, ColumnSelector, EventFilter, WrittenSelector};
use super::{Filter, Uri, unknown};
use crate::error::{Error, Result};

/// TiCDC's Kafka parameters, which a URI and `[sink.kafka-config]` both take. The sink refuses some with a reason.
pub(crate) const KAFKA_PARAMS: &[&str] = &[
    "delivery",
    "partition-num",
    "replication-factor",
    "auto-create-topic",
    "required-acks",
    "max-message-bytes",
    "max-retry",
    "compression",
    "dial-timeout",
    "read-timeout",
    "write-timeout",
    "kafka-version",
    "kafka-client-id",
    "output-raw-change-event",
    "enable-tls",
    "ca",
    "cert",
    "key",
    "insecure-skip-verify",
    "sasl-mechanism",
    "sasl-user",
    "sasl-password",
    "sasl-gssapi-auth-type",
    "sasl-gssapi-keytab-path",
    "sasl-gssapi-kerberos-config-path",
    "sasl-gssapi-service-name",
    "sasl-gssapi-user",
    "sasl-gssapi-password",
    "sasl-gssapi-realm",
    "sasl-gssapi-disable-pafxfast",
    "sasl-oauth-client-id",
    "sasl-oauth-client-secret",
    "sasl-oauth-token-url",
    "sasl-oauth-scopes",
    "sasl-oauth-grant-type",
    "sasl-oauth-audience",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SinkOptions {
    pub protocol: Option<String>,
    /// `[sink.kafka-config]`, as the URI parameters that it stands in for.
    pub kafka: Params,
    /// The first that matches a table applies.
    pub dispatchers: Vec<Dispatcher>,
    pub oversized: Oversized,
    pub event_filters: Vec<EventFilter>,
    pub column_selectors: Vec<ColumnSelector>,
    pub schema_changes: OnSchemaChange,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OnSchemaChange {
    #[default]
    Apply,
    /// The user changes the target, and resumes.
    Pause,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Params(pub BTreeMap<String, String>);

/// Leaves out the values, which may be passwords.
impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Where some tables' changes go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Dispatcher {
    pub matcher: Filter,
    pub topic: Option<String>,
    pub partition: Option<PartitionRule>,
    pub target_schema: Option<String>,
    pub target_table: Option<String>,
}

/// TiCDC's rules for choosing a row's partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum PartitionRule {
    Table,
    IndexValue,
    Columns(Vec<String>),
    Ts,
}

/// What becomes of a row whose message is too large.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Oversized {
    #[default]
    Fail,
    HandleKeyOnly,
    ClaimCheck {
        folder: PathBuf,
        raw_value: bool,
    },
}

/// The part of `[sink]` that becomes [`SinkOptions`], as it is written.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct WrittenOptions {
    protocol: Option<String>,
    dispatchers: Vec<WrittenDispatcher>,
    column_selectors: Vec<WrittenSelector>,
    kafka_config: KafkaConfig,
    schema_changes: OnSchemaChange,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct WrittenDispatcher {
    matcher: Vec<String>,
    topic: Option<String>,
    #[serde(alias = "dispatcher")]
    partition: Option<String>,
    columns: Vec<String>,
    index: Option<String>,
    target_schema: Option<String>,
    target_table: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct KafkaConfig {
    large_message_handle: LargeMessageHandle,
    codec_config: toml::Table,
    #[serde(flatten)]
    params: toml::Table,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct LargeMessageHandle {
    large_message_handle_option: Option<String>,
    large_message_handle_compression: Option<String>,
    claim_check_storage_uri: Option<String>,
    claim_check_raw_value: bool,
}

impl WrittenOptions {
    /// Every key under `[sink]` that is read here.
    pub fn keys() -> impl Iterator<Item = String> {
        let dispatcher =
            ["matcher", "topic", "partition", "dispatcher", "columns", "index", "target-schema", "target-table"];
        let large_message = [
            "large-message-handle-option",
            "large-message-handle-compression",
            "claim-check-storage-uri",
            "claim-check-raw-value",
        ];
        ["protocol", "schema-changes", "kafka-config.codec-config.enable-tidb-extension"]
            .into_iter()
            .map(str::to_owned)
            .chain(dispatcher.map(|key| format!("dispatchers.{key}")))
            .chain(KAFKA_PARAMS.iter().map(|key| format!("kafka-config.{key}")))
            .chain(large_message.map(|key| format!("kafka-config.large-message-handle.{key}")))
            .map(|key| format!("sink.{key}"))
    }

    pub fn check(&self, case_sensitive: bool, places: &Places<'_>) -> Result<SinkOptions> {
        let KafkaConfig { large_message_handle, codec_config, params } = &self.kafka_config;
        let text = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Ok(SinkOptions {
            protocol: self.protocol.clone(),
            kafka: Params(params.iter().chain(codec_config).map(|(key, value)| (key.clone(), text(value))).collect()),
            dispatchers: places.each("sink.dispatchers", &self.dispatchers, |it| it.check(case_sensitive))?,
            oversized: places.blame("sink.kafka-config.large-message-handle", large_message_handle.check())?,
            event_filters: Vec::new(),
            schema_changes: self.schema_changes,
            column_selectors: places
                .each("sink.column-selectors", &self.column_selectors, |it| it.check(case_sensitive))?,
        })
    }
}

/// TiCDC prints a setting that is not given as an empty string.
fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

impl WrittenDispatcher {
    fn check(&self, case_sensitive: bool) -> Result<Dispatcher> {
        let refuse = |cause, remedy| Err(Error::config(cause, remedy));
        let matcher = shaping::matcher(&self.matcher, case_sensitive)?;
        if given(&self.index).is_some() {
            let cause = "index is not supported, since a source tells of no index but the key";
            return refuse(cause, "use partition = 'columns' with the index's columns, which hashes the same way");
        }
        let [topic, target_schema, target_table] =
            [&self.topic, &self.target_schema, &self.target_table].map(|text| given(text).map(str::to_owned));
        let is_malformed = |name: &String| name.replace("{schema}", "").replace("{table}", "").contains(['{', '}']);
        if target_schema.iter().chain(&target_table).any(is_malformed) {
            return refuse("a target's name has an unknown placeholder", "use {schema} and {table}");
        }
        let partition = match given(&self.partition) {
            None => None,
            Some("default" | "table") => Some(PartitionRule::Table),
            Some("index-value") => Some(PartitionRule::IndexValue),
            Some("columns") => Some(PartitionRule::Columns(self.columns.clone())),
            Some("ts") => Some(PartitionRule::Ts),
            Some(other) => {
                return Err(unknown("partition rule", other, &["default", "table", "index-value", "columns", "ts"]));
            }
        };
        if matches!(partition, Some(PartitionRule::Columns(_))) == self.columns.is_empty() {
            return refuse("partition = 'columns' and a list of columns need each other", "give both, or neither");
        }
        Ok(Dispatcher { matcher, topic, partition, target_schema, target_table })
    }
}

impl LargeMessageHandle {
    fn check(&self) -> Result<Oversized> {
        if given(&self.large_message_handle_compression).is_some_and(|codec| codec != "none") {
            let cause = "large-message-handle-compression is not supported, since only TiCDC's consumers could undo it";
            return Err(Error::config(cause, "remove it, and use Kafka's own with compression"));
        }
        match given(&self.large_message_handle_option) {
            None | Some("none") => Ok(Oversized::Fail),
            Some("handle-key-only") => Ok(Oversized::HandleKeyOnly),
            Some("claim-check") => {
                let uri = self.claim_check_storage_uri.as_ref().and_then(|text| text.parse::<Uri>().ok());
                let is_folder = |uri: &Uri| uri.scheme() == "file" && uri.hosts().is_empty() && !uri.path().is_empty();
                let uri = uri.filter(is_folder).ok_or_else(|| {
                    let cause = "claim-check needs a claim-check-storage-uri that names a local folder";
                    Error::config(cause, "write it as file:///path/to/folder; object stores are not supported")
                })?;
                let folder = PathBuf::from("/").join(uri.path());
                Ok(Oversized::ClaimCheck { folder, raw_value: self.claim_check_raw_value })
            }
            Some(other) => {
                Err(unknown("large-message-handle-option", other, &["none", "handle-key-only", "claim-check"]))
            }
        }
    }
}
