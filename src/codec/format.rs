//! What a sink's URI says about its messages.

use super::debezium::is_legal_in_topic;
use crate::config::{Uri, unknown};
use crate::error::{Error, Result};

/// What `?protocol=` selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Json,
    Debezium,
    CanalJson,
}

/// A protocol with its options. An option that the protocol has no use for is ignored, as in TiCDC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub protocol: Protocol,
    /// `enable-tidb-extension`: there are watermarks, and changes carry what is compared with them.
    pub extension: bool,
    /// `content-compatible`: Canal's own `mysqlType` and `old`, rather than TiCDC's.
    pub(super) content_compatible: bool,
    /// The opposite of `debezium-disable-schema`.
    pub(super) schemas: bool,
}

const TOPIC_PREFIX: &str = "debezium-topic-prefix";

impl Format {
    /// The URI parameters that this module reads.
    pub const PARAMS: &'static [&'static str] =
        &["protocol", "enable-tidb-extension", "content-compatible", "debezium-disable-schema", TOPIC_PREFIX];

    /// The URI's protocol comes before `default_protocol`, and that before `json`.
    pub fn of(uri: &Uri, default_protocol: Option<&str>) -> Result<Self> {
        let protocol = match uri.param("protocol").or(default_protocol) {
            None | Some("json") => Protocol::Json,
            Some("debezium") => Protocol::Debezium,
            Some("canal-json") => Protocol::CanalJson,
            Some(other) => return Err(unknown("protocol", other, &["json", "debezium", "canal-json"])),
        };
        let flag = |name, default: bool| match uri.param(name) {
            None => Ok(default),
            Some(text) => text.parse().map_err(|_| {
                Error::config(format!("{name}={text} is neither true nor false"), format!("write {name}={}", !default))
            }),
        };
        if let Some(prefix) = uri.param(TOPIC_PREFIX).filter(|it| it.is_empty() || !it.chars().all(is_legal_in_topic)) {
            let remedy = "give the connector's topic.prefix: letters, digits, dots, hyphens and underscores";
            return Err(Error::config(format!("{TOPIC_PREFIX}={prefix} is not a prefix of Debezium's"), remedy));
        }
        Ok(Self {
            protocol,
            extension: flag("enable-tidb-extension", false)?,
            content_compatible: flag("content-compatible", false)?,
            schemas: !flag("debezium-disable-schema", true)?,
        })
    }
}

/// Where changes come from, for the protocols that say so.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    /// What Debezium calls its `topic.prefix`.
    pub(super) name: &'a str,
    /// The scheme of the source's URI.
    pub(super) scheme: &'a str,
    pub(super) database: &'a str,
}

impl<'a> Origin<'a> {
    /// Where Debezium's consumers look for schema changes.
    #[cfg(feature = "kafka")]
    pub fn schema_topic(&self) -> String {
        self.name.replace(|c| !super::debezium::is_legal_in_topic(c), "_")
    }

    /// It is named after the changefeed, unless the sink's URI has another name for it.
    pub fn new(sink: &'a Uri, changefeed: &'a str, scheme: &'a str, database: &'a str) -> Self {
        Self { name: sink.param(TOPIC_PREFIX).unwrap_or(changefeed), scheme, database }
    }
}
