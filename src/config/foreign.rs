//! TiCDC's settings that have no counterpart here. One that only tunes TiCDC is ignored with a warning. One that would change
//! what is delivered is refused, unless it is at TiCDC's default.

use crate::error::{Error, Result};

const TIKV: &str = "only makes sense on TiKV";
const OWN: &str = "tunes a part of TiCDC that Tidemill does not have";
const STORAGE: &str = "belongs to a sink or a protocol of TiCDC's that Tidemill does not have";
const IN_URI: &str = "is a parameter of the sink's URI here";
const UNSUPPORTED: &str = "is a feature of TiCDC's that Tidemill does not have";

/// A key or a whole section, why it has no effect, and the one value that it may have, in TOML.
const KEYS: &[(&str, &str, Option<&str>)] = &[
    ("bdr-mode", TIKV, Some("false")),
    ("check-gc-safe-point", TIKV, None),
    ("enable-sync-point", TIKV, Some("false")),
    ("sync-point-interval", TIKV, None),
    ("sync-point-retention", TIKV, None),
    ("enable-old-value", TIKV, None),
    ("sql-mode", TIKV, None),
    ("mounter", TIKV, None),
    ("filter.ignore-txn-start-ts", TIKV, Some("[]")),
    ("integrity.integrity-check-level", TIKV, Some("'none'")),
    ("integrity.corruption-handle-level", TIKV, None),
    ("scheduler.region-threshold", TIKV, None),
    ("scheduler.region-per-span", TIKV, None),
    ("scheduler.region-count-per-span", TIKV, None),
    ("scheduler.region-count-refresh-interval", TIKV, None),
    ("scheduler.scheduling-task-count-per-node", OWN, None),
    ("scheduler.enable-splittable-check", OWN, None),
    ("scheduler.force-split", OWN, None),
    ("enable-table-monitor", OWN, None),
    ("changefeed-error-stuck-duration", OWN, None),
    ("synced-status", OWN, None),
    ("sink.safe-mode", OWN, None),
    ("sink.encoder-concurrency", OWN, None),
    ("sink.advance-timeout-in-sec", OWN, None),
    ("sink.enable-kafka-sink-v2", OWN, None),
    ("sink.mysql-config.worker-count", OWN, None),
    ("sink.mysql-config.max-txn-row", OWN, None),
    ("sink.mysql-config.max-multi-update-row", OWN, None),
    ("sink.mysql-config.max-multi-update-row-size", OWN, None),
    ("sink.mysql-config.enable-batch-dml", OWN, None),
    ("sink.mysql-config.enable-multi-statement", OWN, None),
    ("sink.mysql-config.enable-cache-prepared-statement", OWN, None),
    ("sink.mysql-config.read-timeout", OWN, None),
    ("sink.mysql-config.write-timeout", OWN, None),
    ("sink.mysql-config.timeout", OWN, None),
    ("sink.mysql-config.tidb-txn-mode", TIKV, None),
    ("sink.mysql-config.ssl-ca", IN_URI, Some("''")),
    ("sink.mysql-config.ssl-cert", IN_URI, Some("''")),
    ("sink.mysql-config.ssl-key", IN_URI, Some("''")),
    ("sink.debezium-disable-schema", IN_URI, Some("true")),
    ("sink.csv", STORAGE, None),
    ("sink.open", STORAGE, None),
    ("sink.cloud-storage-config", STORAGE, None),
    ("sink.terminator", STORAGE, None),
    ("sink.date-separator", STORAGE, None),
    ("sink.file-index-digit", STORAGE, None),
    ("sink.enable-partition-separator", STORAGE, None),
    ("sink.send-bootstrap-interval-in-sec", STORAGE, None),
    ("sink.send-bootstrap-in-msg-count", STORAGE, None),
    ("sink.send-bootstrap-to-all-partition", STORAGE, None),
    ("sink.send-all-bootstrap-at-start", STORAGE, None),
    ("sink.schema-registry", STORAGE, Some("''")),
    ("force-replicate", UNSUPPORTED, Some("false")),
    ("ignore-ineligible-table", UNSUPPORTED, Some("false")),
    ("consistent.level", UNSUPPORTED, Some("'none'")),
    ("consistent.storage", UNSUPPORTED, None),
    ("consistent.max-log-size", UNSUPPORTED, None),
    ("consistent.flush-interval", UNSUPPORTED, None),
    ("consistent.meta-flush-interval", UNSUPPORTED, None),
    ("consistent.encoding-worker-num", UNSUPPORTED, None),
    ("consistent.flush-worker-num", UNSUPPORTED, None),
    ("consistent.flush-concurrency", UNSUPPORTED, None),
    ("consistent.use-file-backend", UNSUPPORTED, None),
    ("consistent.compression", UNSUPPORTED, None),
    ("consistent.memory-usage", UNSUPPORTED, None),
    ("sink.only-output-updated-columns", UNSUPPORTED, Some("false")),
    ("sink.delete-only-output-handle-key-columns", UNSUPPORTED, Some("false")),
    ("sink.content-compatible", UNSUPPORTED, Some("false")),
    ("sink.debezium.output-old-value", UNSUPPORTED, Some("true")),
];

pub(super) fn keys() -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|(key, ..)| *key)
}

/// The warning about a key, if it is one of these.
pub(super) fn judge(path: &str, value: &toml::Value) -> Option<Result<String>> {
    let (_, why, allowed) = KEYS.iter().find(|(key, ..)| *key == path)?;
    Some(match allowed {
        Some(allowed) if allowed.parse().ok().as_ref() != Some(value) => {
            Err(Error::config(format!("{path} {why}"), format!("remove it, or set it to {allowed}")))
        }
        _ => Ok(format!("{path} {why}, and is ignored")),
    })
}
