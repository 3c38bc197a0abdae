//! What a `kafka://` URI and the `[sink]` settings say, checked without any I/O.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;

use super::params::Params;
use super::routing::Router;
use super::security;
use crate::change::NodeId;
use crate::codec::Format;
use crate::config::{KAFKA_PARAMS, Uri};
use crate::error::{Error, Result};
use crate::sink::SinkContext;

const DEFAULT_PORT: u16 = 9092;
/// How long a dead writer's transaction can hold consumers up, if nobody fences it.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Settings {
    pub context: SinkContext,
    /// `host:port,host:port`, sorted.
    pub brokers: String,
    pub router: Router,
    pub format: Format,
    pub is_exactly_once: bool,
    /// `partition-num`.
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
    /// `auto-create-topic`.
    pub creates_topics: bool,
    pub max_message_bytes: Option<usize>,
    /// `dial-timeout`: how long the brokers have to answer a look-up.
    pub lookup_timeout: Duration,
    pub transaction_timeout: Duration,
    /// `write-timeout`.
    pub write_timeout: Duration,
    pub compression: &'static str,
    /// What every client is set up with. It holds the password.
    client: ClientConfig,
}

impl Settings {
    pub fn new(context: &SinkContext) -> Result<Self> {
        let options = &context.options;
        let uri = context.uri.with_defaults(options.kafka.0.clone());
        uri.allow_params(&[Format::PARAMS, KAFKA_PARAMS].concat())?;
        let params = Params(&uri);
        refuse_the_unsafe(params)?;
        let brokers = brokers(&uri)?;
        let (lookup_timeout, read_timeout) = (params.timeout("dial-timeout")?, params.timeout("read-timeout")?);
        let name = params.text("kafka-client-id").map_or(format!("tidemill-{}", context.changefeed), str::to_owned);

        let mut client = ClientConfig::new();
        client
            .set("bootstrap.servers", &brokers)
            .set("client.id", context.node.map_or(format!("{name}-check"), |node| format!("{name}-{node}")))
            .set("socket.nagle.disable", "true")
            .set("socket.keepalive.enable", "true")
            .set("socket.connection.setup.timeout.ms", lookup_timeout.as_millis().to_string())
            .set("socket.timeout.ms", read_timeout.as_millis().to_string())
            // These add up to the time that it takes to notice a broker's return.
            .set("reconnect.backoff.ms", "20")
            .set("reconnect.backoff.max.ms", "200")
            .set("retry.backoff.ms", "20")
            .set("retry.backoff.max.ms", "200")
            // Starting over from the bootstrap addresses takes up to a second after each broken connection. If the
            // brokers have really all moved, a `Vigil` notices, and the sink is rebuilt.
            .set("metadata.recovery.strategy", "none")
            // A broker would create the topic with its own number of partitions.
            .set("allow.auto.create.topics", "false")
            .set("enable.metrics.push", "false")
            .set_log_level(RDKafkaLogLevel::Info);
        security::configure(params, &mut client)?;

        Ok(Self {
            context: context.clone(),
            brokers,
            router: Router::new(uri.path(), options)?,
            format: Format::of(&uri, options.protocol.as_deref())?,
            is_exactly_once: params.choice("delivery", &["exactly-once", "at-least-once"])? != Some("at-least-once"),
            partitions: params.number("partition-num", 1..=100_000)?,
            replication_factor: params.number("replication-factor", 1..=10_000)?,
            creates_topics: params.flag("auto-create-topic")?.unwrap_or(true),
            max_message_bytes: params.number("max-message-bytes", 256..=1_000_000_000)?.map(|bytes| bytes as usize),
            lookup_timeout,
            transaction_timeout: TRANSACTION_TIMEOUT.max(read_timeout),
            write_timeout: params.timeout("write-timeout")?,
            compression: params.choice("compression", &["none", "gzip", "snappy", "lz4", "zstd"])?.unwrap_or("lz4"),
            client,
        })
    }

    pub fn client_config(&self) -> ClientConfig {
        self.client.clone()
    }

    /// The id under which a node writes. All checks share one, so that they leave no more on the brokers than that.
    pub fn transactional_id(&self, node: Option<NodeId>) -> String {
        node.map_or("tidemill-check".to_owned(), |node| format!("tidemill-{}-{node}", self.context.incarnation))
    }

    pub fn progress_topic(&self) -> String {
        format!("tidemill-progress-{}", self.context.incarnation)
    }

    /// The topics that are known to be needed before any change has come. One may be named more than once.
    pub fn topics(&self) -> impl Iterator<Item = String> {
        self.router.topics(&self.context.tables)
    }

    /// A topic to ask about where any will do, since asking for none asks for all.
    pub fn any_topic(&self) -> String {
        self.topics().next().unwrap_or_else(|| self.progress_topic())
    }

    pub fn target(&self) -> String {
        let SinkContext { uri, options, .. } = &self.context;
        let protocol = uri.param("protocol").or(options.protocol.as_deref()).unwrap_or("json");
        format!("kafka://{}/{}?protocol={protocol}", self.brokers, uri.path())
    }
}

/// TiCDC's parameters that would break a promise here.
fn refuse_the_unsafe(params: Params<'_>) -> Result<()> {
    let refuse = |cause: &str, remedy| Err(Error::config(cause, remedy));
    if params.text("required-acks").is_some_and(|acks| !["-1", "all"].contains(&acks)) {
        let cause = "required-acks must be -1: with fewer, a broker's failure loses changes and retries reorder them";
        return refuse(cause, "remove it");
    }
    if params.text("max-retry").is_some() {
        let cause = "max-retry is not supported: a message that is given up leaves a hole for later ones to pass";
        return refuse(cause, "remove it, and limit the time with sink.retry-limit");
    }
    if params.flag("output-raw-change-event")? == Some(true) {
        let cause = "output-raw-change-event is not supported: the old key's partition would keep a stale row";
        return refuse(cause, "remove it");
    }
    // The brokers tell their versions themselves. Older ones have no idempotent producer.
    params.read("kafka-version", "a version from 0.11 on, or leave it out", |text| {
        let numbers: Option<Vec<u32>> = text.trim_start_matches('v').split('.').map(|it| it.parse().ok()).collect();
        numbers.filter(|numbers| numbers[..] >= [0, 11][..])
    })?;
    Ok(())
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
    let mut addresses: Vec<_> = uri.hosts().iter().map(address).collect();
    addresses.sort();
    Ok(addresses.join(","))
}
