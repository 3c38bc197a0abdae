//! URIs and `[sink]` settings.

use super::*;
use crate::config::Changefeed;

fn settings(uri: &str, toml: &str) -> Result<Settings> {
    let options = Changefeed::new("cdc", "memory://").settings(toml).check()?.definition.sink_options;
    Settings::new(&SinkContext { options, ..context(uri) })
}

#[track_caller]
fn assert_refused(uri: &str, toml: &str, words: &str) {
    let error = settings(uri, toml).err().unwrap();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains(words), "{error:?}");
    assert!(!error.to_string().contains("hunter2"), "{error}");
}

#[test]
fn a_wrong_uri_is_refused_with_its_fix() {
    for (uri, words) in [
        ("/t", "broker"),
        ("a%2Cb/t", "broker"),
        ("h", "no topic"),
        ("h/a/b", "not a Kafka topic"),
        ("h/{tabel}", "{table}"),
        ("u:hunter2@h/t", "no sasl-mechanism"),
        ("h/t?partition-num=0", "from 1"),
        ("h/t?partition_num=2", "did you mean \"partition-num\""),
        ("h/t?protocol=avro", "json"),
        ("h/t?delivery=exactly_once", "did you mean \"exactly-once\""),
        ("h/t?required-acks=1", "required-acks must be -1"),
        ("h/t?max-retry=5", "sink.retry-limit"),
        ("h/t?output-raw-change-event=true", "stale row"),
        ("h/t?kafka-version=0.10.2", "from 0.11"),
        ("h/t?compression=brotli", "zstd"),
        ("h/t?dial-timeout=10", "from 1s"),
        ("h/t?auto-create-topic=no", "true or false"),
        ("h/t?cert=c.pem", "cert and key"),
        ("h/t?ca=c.pem&enable-tls=false", "need TLS"),
        ("h/t?sasl-mechanism=GSSAPI", "Kerberos"),
        ("h/t?sasl-gssapi-password=hunter2", "sasl-gssapi-password is not supported"),
        ("h/t?sasl-mechanism=plain&sasl-password=hunter2", "needs a user"),
    ] {
        assert_refused(&format!("kafka://{uri}"), "", words);
    }
}

#[test]
fn wrong_settings_are_refused_with_their_fix() {
    let rule = |keys: &str| format!("[[sink.dispatchers]]\nmatcher = ['*.*']\n{keys}");
    let handle = |keys: &str| format!("[sink.kafka-config.large-message-handle]\nlarge-message-handle-{keys}");
    for (toml, words) in [
        ("sink.kafka-config.sasl-pasword = 'hunter2'".to_owned(), "did you mean \"sink.kafka-config.sasl-password\""),
        ("sink.kafka-config.required-acks = 0".to_owned(), "required-acks must be -1"),
        ("sink.protocol = 'canal'".to_owned(), "canal-json"),
        ("sink.dispatchers = ['*.*']".to_owned(), "line 1"),
        ("sink.dispatchers = [{ topic = 't' }]".to_owned(), "no matcher"),
        (rule("topics = 't'"), "did you mean \"sink.dispatchers.topic\""),
        (rule("topic = 'a b'"), "not a Kafka topic"),
        (rule("partition = 'index_value'"), "did you mean \"index-value\""),
        (rule("partition = 'columns'"), "need each other"),
        (rule("partition = 'index-value'\nindex = 'i'"), "index is not supported"),
        (rule("target-table = '{tabel}'"), "{table}"),
        (handle("option = 'claim_check'"), "did you mean \"claim-check\""),
        (handle("option = 'claim-check'\nclaim-check-storage-uri = 's3://k:hunter2@bucket/x'"), "file:///"),
        (handle("compression = 'lz4'"), "not supported"),
    ] {
        assert_refused("kafka://h/t", &toml, words);
    }
}

#[test]
fn the_uri_overrides_the_settings() {
    let toml = "[sink]\nprotocol = 'debezium'\n[sink.kafka-config]\npartition-num = 5\ncompression = 'lz4'\n\
                required-acks = -1\nkafka-version = '2.4.0'\nread-timeout = '1m'\nkafka-client-id = 'me'\n\
                sasl-mechanism = 'PLAIN'\nsasl-user = 'u'\nsasl-password = 'hunter2'\n\
                codec-config.enable-tidb-extension = true";
    let settings = settings("kafka://b,[::1]:7/t?partition-num=9", toml).unwrap();
    assert_eq!((settings.partitions, settings.compression, settings.format.extension), (Some(9), "lz4", true));
    assert_eq!(settings.target(), "kafka://[::1]:7,b:9092/t?protocol=debezium");
    let client = settings.client_config();
    let properties = ["client.id", "socket.timeout.ms", "sasl.password"].map(|name| client.get(name).unwrap());
    assert_eq!(properties, ["me-n1", "60000", "hunter2"]);
    assert!(!format!("{:?}", settings.context).contains("hunter2"));
}
