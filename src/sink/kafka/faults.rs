//! The one place where Kafka's errors get their kind, cause and remedy.

use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::change::Change;
use crate::error::{Error, ErrorKind};

/// The most of a key that an error quotes.
const QUOTED_KEY_BYTES: usize = 200;

pub(super) fn code(error: &KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => *code,
        _ => error.rdkafka_error_code().unwrap_or(Code::Fail),
    }
}

pub(super) fn is_oversized(code: Code) -> bool {
    matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge)
}

/// The error for a request that failed. `action` reads like "write to topic orders".
pub(super) fn failed(brokers: &str, action: &str, code: Code) -> Error {
    let (kind, remedy) = match code {
        Code::TopicAuthorizationFailed
        | Code::ClusterAuthorizationFailed
        | Code::Authentication
        | Code::SaslAuthenticationFailed => {
            (ErrorKind::Denied, "allow this client to Write to the topic, and to Create it if it is missing")
        }
        Code::InvalidTopic => (ErrorKind::Config, "choose another topic; Kafka takes . and _ for the same character"),
        Code::InvalidPartitions | Code::InvalidReplicationFactor | Code::PolicyViolation => {
            (ErrorKind::Prerequisite, "create the topic yourself")
        }
        Code::InvalidRecord => (
            ErrorKind::Data,
            "a compacted topic refuses messages without a key, which tables without one and Debezium's truncates \
             have: set its cleanup.policy to delete, then resume",
        ),
        // Kafka's list of codes keeps growing, and a new producer with a replay is safe for any of them.
        _ => (ErrorKind::Unavailable, "check the brokers' health and logs"),
    };
    Error::new(kind, format!("cannot {action} on Kafka at {brokers}: {code}"), remedy)
}

/// `detail` is the last thing that went wrong with a connection, if anything did.
pub(super) fn silent(brokers: &str, what: &str, waited: Duration, detail: Option<String>) -> Error {
    let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
    Error::new(
        ErrorKind::Unavailable,
        format!("Kafka at {brokers} {what} within {waited:?}{detail}"),
        "check that the brokers are up, and that these addresses and their advertised.listeners can be reached",
    )
}

pub(super) fn oversized(change: Change<'_>, key: Option<&[u8]>, bytes: usize, topic: &str) -> Error {
    let quote = |key: &[u8]| String::from_utf8_lossy(key.get(..QUOTED_KEY_BYTES).unwrap_or(key)).into_owned();
    let key = key.map(|key| format!(" with key {}", quote(key))).unwrap_or_default();
    let (table, position) = (change.table(), change.position());
    Error::data(
        format!("the row of {table}{key} at {position} takes {bytes} bytes, more than Kafka topic {topic} accepts"),
        format!("raise the topic's max.message.bytes to {} or more, then resume", bytes.saturating_add(1024)),
    )
}

pub(super) fn too_few_partitions(topic: &str, has: i32, wanted: i32) -> Error {
    Error::config(
        format!("Kafka topic {topic} has {has} partitions, fewer than partition-num={wanted}"),
        "remove partition-num, or add partitions to the topic",
    )
}

/// A client could not be made. Its settings are our own, so the process is short of threads or files.
pub(super) fn no_client(error: impl std::fmt::Display) -> Error {
    let remedy = "check the process's limits on threads and open files";
    Error::new(ErrorKind::Unavailable, format!("cannot start a Kafka client: {error}"), remedy)
}
