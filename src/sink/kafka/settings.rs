//! What a `kafka://` URI says, checked without any I/O.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;

use super::routing::TopicPattern;
use crate::codec::Format;
use crate::config::{Uri, unknown};
use crate::error::{Error, Result};
use crate::sink::SinkContext;

const DEFAULT_PORT: u16 = 9092;

pub(super) struct Settings {
    pub context: SinkContext,
    /// `host:port,host:port`.
    pub brokers: String,
    pub topic: TopicPattern,
    pub format: Format,
    /// `partition-num`.
    pub partitions: Option<i32>,
    /// How long the brokers have to answer a look-up.
    pub lookup_timeout: Duration,
    /// How long the oldest batch may wait without any of its messages being delivered.
    pub stall_timeout: Duration,
}

impl Settings {
    pub fn new(context: &SinkContext) -> Result<Self> {
        let uri = &context.uri;
        uri.allow_params(&[Format::PARAMS, &["partition-num", "delivery"]].concat())?;
        check_delivery(uri)?;
        if uri.user().is_some() || uri.password().is_some() {
            return Err(Error::config(
                "kafka:// takes no user or password",
                "remove them, and use a PLAINTEXT listener",
            ));
        }
        Ok(Self {
            context: context.clone(),
            brokers: brokers(uri)?,
            topic: uri.path().parse()?,
            format: Format::of(uri, None)?,
            partitions: uri.param("partition-num").map(partitions).transpose()?,
            lookup_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(120),
        })
    }

    /// What every client of these brokers is set up with.
    pub fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &self.brokers)
            .set("client.id", "tidemill")
            .set("socket.nagle.disable", "true")
            .set("socket.keepalive.enable", "true")
            .set("reconnect.backoff.max.ms", "2000")
            // A broker would create the topic with its own number of partitions.
            .set("allow.auto.create.topics", "false")
            .set_log_level(RDKafkaLogLevel::Info);
        config
    }
}

fn check_delivery(uri: &Uri) -> Result<()> {
    match uri.param("delivery") {
        None | Some("at-least-once") => Ok(()),
        Some("exactly-once") => Err(Error::config(
            "kafka:// does not offer delivery=exactly-once",
            "use delivery=at-least-once, and have consumers skip changes whose version they have seen",
        )),
        Some(other) => Err(unknown("delivery", other, &["at-least-once"])),
    }
}

fn brokers(uri: &Uri) -> Result<String> {
    // librdkafka would read a comma, a space or a slash as more than a name.
    let is_host = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || ".-_:%".contains(c));
    if uri.hosts().is_empty() || !uri.hosts().iter().all(|(name, _)| is_host(name)) {
        let cause = "the kafka:// URI has a missing or malformed broker";
        return Err(Error::config(cause, "write it as kafka://host:port,host:port/topic"));
    }
    let address = |(name, port): &(String, Option<u16>)| {
        let port = port.unwrap_or(DEFAULT_PORT);
        if name.contains(':') { format!("[{name}]:{port}") } else { format!("{name}:{port}") }
    };
    Ok(uri.hosts().iter().map(address).collect::<Vec<_>>().join(","))
}

fn partitions(text: &str) -> Result<i32> {
    text.parse().ok().filter(|count| (1..=100_000).contains(count)).ok_or_else(|| {
        Error::config(format!("partition-num={text} is not a number of partitions"), "give one from 1 to 100000")
    })
}
