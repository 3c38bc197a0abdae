//! The one place where Kafka's errors get their kind, cause and remedy.

use std::fmt::Display;
use std::path::Path;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::change::{Change, Table};
use crate::config::nearest;
use crate::error::{Error, ErrorKind};

/// The most of a key that an error quotes.
const QUOTED_KEY_CHARS: usize = 200;
const NO_TRANSACTIONS: &str = "use delivery=at-least-once, or set the brokers up for transactions: with fewer than \
                               three, lower transaction.state.log.replication.factor and transaction.state.log.min.isr";

pub(super) fn code(error: &KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => *code,
        KafkaError::Transaction(error) => error.code(),
        _ => error.rdkafka_error_code().unwrap_or(Code::Fail),
    }
}

pub(super) fn is_oversized(code: Code) -> bool {
    matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge)
}

/// Whether a message failed only because something else had.
pub(super) fn is_consequence(code: Code) -> bool {
    matches!(code, Code::PurgeQueue | Code::PurgeInflight | Code::State | Code::Fatal)
}

/// The code for a connection that failed because one side does not accept the other's credentials, if it did.
///
/// librdkafka gives the same codes to a handshake that was merely cut off, so only its words tell them apart.
pub(super) fn rejection(code: Code, reason: &str) -> Option<Code> {
    const OPENSSL: [&str; 4] =
        ["certificate verify failed", "alert bad certificate", "alert certificate", "unknown ca"];
    match code {
        _ if OPENSSL.iter().any(|words| reason.contains(words)) => Some(Code::SSL),
        Code::Authentication if !reason.contains("Local: ") => Some(code),
        _ => None,
    }
}

/// The topic that a line of librdkafka's log calls forbidden. Within a transaction, nothing else names it.
pub(super) fn forbidden_topic<'a>(facility: &str, line: &'a str) -> Option<&'a str> {
    (facility == "ADDPARTS" && line.contains("Topic authorization failed")).then(|| line.split('"').nth(1))?
}

/// The kind and remedy of the codes that trying again cannot mend.
fn verdict(code: Code) -> Option<(ErrorKind, &'static str)> {
    Some(match code {
        Code::Authentication | Code::SaslAuthenticationFailed => {
            (ErrorKind::Denied, "check sasl-mechanism, sasl-user and the password")
        }
        Code::SSL => (ErrorKind::Denied, "give the brokers' authority in ca, and in cert and key one that they trust"),
        Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => (
            ErrorKind::Denied,
            "allow this user to Write to the topic and to Create it if it is missing; on topics that start with \
             tidemill-progress- also allow Read and Delete",
        ),
        Code::TransactionalIdAuthorizationFailed => (
            ErrorKind::Denied,
            "allow this user to Write to transactional ids that start with tidemill-, or use delivery=at-least-once",
        ),
        Code::InvalidTopic => (ErrorKind::Config, "choose another topic; Kafka takes . and _ for the same character"),
        Code::InvalidPartitions | Code::InvalidReplicationFactor | Code::InvalidConfig | Code::PolicyViolation => {
            (ErrorKind::Prerequisite, "check partition-num and replication-factor, or create the topic yourself")
        }
        Code::UnsupportedFeature | Code::UnsupportedVersion | Code::UnsupportedForMessageFormat => {
            (ErrorKind::Prerequisite, "upgrade the brokers; if they only lack transactions, use delivery=at-least-once")
        }
        Code::InvalidTransactionTimeout => (
            ErrorKind::Prerequisite,
            "raise the brokers' transaction.max.timeout.ms to 15 s and to read-timeout, or use delivery=at-least-once",
        ),
        Code::UnsupportedCompressionType => (ErrorKind::Prerequisite, "choose another compression"),
        Code::TopicDeletionDisabled => (ErrorKind::Prerequisite, "set delete.topic.enable on the brokers"),
        Code::InvalidRecord => (
            ErrorKind::Data,
            "a compacted topic refuses messages without a key, as in canal-json, watermarks, Debezium's truncates and \
             tables without one: set its cleanup.policy to delete, then resume",
        ),
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => {
            (ErrorKind::Data, "raise the topic's max.message.bytes, then resume")
        }
        // Kafka's list of codes keeps growing, and a new producer with a replay is safe for any of them.
        _ => return None,
    })
}

pub(super) fn is_final(code: Code) -> bool {
    verdict(code).is_some()
}

/// The error for a request that failed. `action` reads like "write to topic orders".
pub(super) fn failed(brokers: &str, action: &str, code: Code, detail: Option<&str>) -> Error {
    let remedy =
        "check that the brokers are up, and that these addresses and their advertised.listeners can be reached";
    let (kind, remedy) = verdict(code).unwrap_or((ErrorKind::Unavailable, remedy));
    let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
    Error::new(kind, format!("cannot {action} on Kafka at {brokers}: {code}{detail}"), remedy)
}

/// Brokers that answer have not let a producer start transactions in time. To a check that means that they have
/// none. A writer has passed that check, so its coordinator is more likely just away.
pub(super) fn no_transactions(error: Error, is_check: bool) -> Error {
    if error.kind() != ErrorKind::Unavailable {
        return error;
    }
    Error::new(if is_check { ErrorKind::Prerequisite } else { ErrorKind::Unavailable }, error.cause(), NO_TRANSACTIONS)
}

/// The error as it is once the enqueuer has stopped for it: opening a span again on this sink cannot help any more.
pub(super) fn terminal(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unavailable => Error::new(ErrorKind::Interrupted, error.cause(), error.remedy()),
        _ => error,
    }
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Interrupted, "the Kafka sink is not connected", "none is needed")
}

/// "the row of public.orders with key {"id":7} at 0/16B3748".
fn row(change: Change<'_>) -> String {
    let key = change.key().and_then(|_| change.key_as::<serde_json::Value>().ok());
    let key = key.map(|key| format!(" with key {:.QUOTED_KEY_CHARS$}", key.to_string())).unwrap_or_default();
    format!("the row of {}{key} at {}", change.table(), change.position())
}

/// `limit` is none where the brokers do not tell it. They then judge a whole request, which may hold many rows.
pub(super) fn oversized(change: Change<'_>, bytes: usize, topic: &str, limit: Option<usize>) -> Error {
    let (limit, other_way) = match limit {
        Some(limit) => (format!(" ({limit})"), "set large-message-handle-option"),
        None => (" together with its neighbours".to_owned(), "give the topic's limit as max-message-bytes"),
    };
    Error::data(
        format!("{} takes {bytes} bytes, more than Kafka topic {topic} accepts{limit}", row(change)),
        format!(
            "raise the topic's max.message.bytes, and max-message-bytes if it is set, to {} or more, or {other_way}; \
             then resume",
            bytes.saturating_add(1024)
        ),
    )
    .at(change)
}

pub(super) fn limit_changed(topic: &str) -> Error {
    let cause = format!("the max.message.bytes of Kafka topic {topic} has changed");
    Error::new(ErrorKind::Interrupted, cause, "none is needed")
}

pub(super) fn no_claim_check(folder: &Path, error: &std::io::Error) -> Error {
    let cause = format!("cannot write a claim check to {}: {error}", folder.display());
    Error::new(ErrorKind::Prerequisite, cause, "see that the folder exists, can be written and has room")
}

pub(super) fn no_partition_column(table: &Table, name: &str) -> Error {
    let remedy = match nearest(name, table.columns.iter().map(|column| column.name.as_str())) {
        Some(nearest) => format!("did you mean {nearest:?}?"),
        None => "correct the rule's columns or its matcher".to_owned(),
    };
    Error::config(format!("sink.dispatchers: {table} has no column {name:?} to partition by"), remedy)
}

pub(super) fn unsent_partition_column(change: Change<'_>, index: usize) -> Error {
    let column = change.table().columns.get(index).map_or("", |column| &column.name);
    Error::data(
        format!("{} has no partition, since the source did not send its column {column}", row(change)),
        "partition by columns of the key, then resume; others need whole old rows, as with REPLICA IDENTITY FULL",
    )
    .at(change)
}

pub(super) fn missing_topic(topic: &str) -> Error {
    let cause = format!("Kafka topic {topic} does not exist, and auto-create-topic is false");
    Error::new(ErrorKind::Prerequisite, cause, "create the topic")
}

pub(super) fn too_few_partitions(topic: &str, has: i32, wanted: i32) -> Error {
    Error::config(
        format!("Kafka topic {topic} has {has} partitions, fewer than partition-num={wanted}"),
        "remove partition-num, or add partitions to the topic",
    )
}

pub(super) fn unreadable_progress(topic: &str, offset: i64) -> Error {
    Error::data(
        format!("the record at offset {offset} of Kafka topic {topic} is not progress that this version can read"),
        "run the version of Tidemill that wrote it; or delete the topic, which repeats the changes since the checkpoint",
    )
}

pub(super) fn no_client(error: KafkaError) -> Error {
    let remedy = "check the sink's parameters; ca, cert and key must be readable PEM files, and the key not encrypted";
    match error {
        // It would print the value too, which may be a password.
        KafkaError::ClientConfig(_, _, name, _) => Error::config(format!("librdkafka refuses its {name}"), remedy),
        KafkaError::Nul(_) => Error::config("a parameter of the Kafka sink holds a NUL character", "remove it"),
        KafkaError::ClientCreation(why) if why.contains("ssl.") => {
            Error::config(format!("cannot set up TLS for Kafka: {why}"), remedy)
        }
        other => no_resources(other),
    }
}

pub(super) fn no_resources(error: impl Display) -> Error {
    let remedy = "check the process's limits on threads and open files";
    Error::new(ErrorKind::Unavailable, format!("cannot start a Kafka client: {error}"), remedy)
}
