//! Debezium itself and Tidemill on the same SQL, into the same broker. Debezium's records pass through Kafka's Java
//! producer, which chooses their partitions. Each allowance here is a difference that `docs/formats.md` lists.

mod mysql;

use std::path::Path;
use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use rdkafka::Message as _;
use rdkafka::message::BorrowedMessage;
use serde_json::{Value as Json, json};
use tidemill::{Changefeed, Runtime, Snapshot};
use tokio::process::Command;
use tokio::time::timeout;

use crate::support::PATIENCE;
use crate::support::kafka::{Message, Topic};
use crate::support::postgres::Database;
use crate::support::process::Process;

const PARTITIONS: usize = 5;

/// A message, and the text of its key.
type Record = (String, Message);

/// A table's topics, by partition.
struct Pair {
    table: String,
    theirs: Vec<Vec<Record>>,
    ours: Vec<Vec<Record>>,
}

/// A database whose tables are made and still empty.
struct Origin {
    uri: String,
    schema: &'static str,
    tables: Vec<String>,
    /// For Debezium.
    settings: String,
}

fn java(folder: &Path, args: &[&str]) -> Command {
    static CLASSPATH: OnceLock<String> = OnceLock::new();
    let classpath = CLASSPATH.get_or_init(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/debezium/build");
        let built = std::process::Command::new(script).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        String::from_utf8(built.stdout).unwrap().trim().to_owned()
    });
    let mut command = Command::new("java");
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"]);
    command.args(["-cp", classpath]).args(args).current_dir(folder);
    command
}

async fn read(topics: &[Topic]) -> Vec<Vec<Vec<Record>>> {
    let record = |message: &BorrowedMessage<'_>| {
        (String::from_utf8(message.key().unwrap_or_default().to_vec()).unwrap(), message.into())
    };
    join_all(topics.iter().map(|topic| topic.read_as(record))).await
}

fn payload(json: &Json) -> &Json {
    json.get("payload").unwrap_or(json)
}

fn is_truncate((_, message): &Record) -> bool {
    payload(&message.value)["op"] == "t"
}

async fn run_both(origin: Origin, change: impl AsyncFnOnce(), schemas: bool, folder: &Path) -> Vec<Pair> {
    let Origin { uri, schema, tables, settings } = origin;
    let fresh = Topic::fresh();
    let (brokers, prefix) = (fresh.brokers.clone(), fresh.name.clone());
    let [theirs, ours] = [prefix.clone(), format!("{prefix}-ours")].map(|prefix| {
        let topic = |table| fresh.sibling(format!("{prefix}.{schema}.{table}"));
        tables.iter().map(topic).collect::<Vec<_>>()
    });
    join_all(theirs.iter().chain(&ours).map(|topic| topic.create(PARTITIONS as i32, &[]))).await;

    let settings = format!(
        "uri={uri}\ntopic.prefix={prefix}\nconverter.schemas.enable={schemas}
        skipped.operations=none\npoll.interval.ms=10\n{settings}"
    );
    std::fs::write(folder.join("settings"), settings).unwrap();
    if uri.starts_with("mysql:") {
        Process::run(java(folder, &["Consumer", "mark", "0", "settings"])).await.succeeded();
    }

    let options = format!("protocol=debezium&debezium-topic-prefix={prefix}&debezium-disable-schema={}", !schemas);
    let sink = format!("kafka://{brokers}/{prefix}-ours.{{schema}}.{{table}}?{options}");
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    runtime.create(Changefeed::new("feed", uri).sink(sink).snapshot(Snapshot::Never)).await.unwrap();
    change().await;
    timeout(PATIENCE, runtime.caught_up("feed")).await.unwrap().unwrap();
    runtime.shutdown().await.unwrap();
    let ours = read(&ours).await;

    // The last change is a delete, so Debezium is not stopped early if it has as many rows as we do.
    let rows = ours.iter().flatten().flatten().filter(|(_, message)| !message.value.is_null());
    let rows = rows.clone().count() - rows.filter(|record| is_truncate(record)).count() / PARTITIONS * (PARTITIONS - 1);
    Process::run(java(folder, &["Consumer", "backlog", &rows.to_string(), "settings", &brokers])).await.succeeded();
    let topics = read(&theirs).await.into_iter().zip(ours);
    tables.into_iter().zip(topics).map(|(table, (theirs, ours))| Pair { table, theirs, ours }).collect()
}

/// The columns of `losses` as Debezium has them and as we do, without schemas and with them.
fn losses() -> Json {
    let parcel = json!({"grams": 7, "price": "bg==", "sent": 2});
    let ring = |corners: u8| {
        let wkb = [&[1, 3, 0, 0, 0, 1, 0, 0, 0, corners, 0, 0, 0][..], &vec![0; 16 * usize::from(corners)]].concat();
        json!({"wkb": BASE64_STANDARD.encode(wkb), "srid": null, "extensions": {"type": "polygon"}})
    };
    json!({
        "ring": [ring(2), ring(3), ring(3)],
        "defaulted": [42, null, null],
        "nan": [null, "NaN", "NaN"],
        "endless": [null, "Infinity", "Infinity"],
        "zeros": [{"scale": 1, "value": "Cw=="}, {"scale": 2, "value": "bg=="}, {"scale": 2, "value": "bg=="}],
        "never": [2_146_033_979, "infinity", "infinity"],
        "ages": [i64::MAX, 3.15576e19, "31557600000000000000"],
        "grid": [[null, null], [[1, 2], [3, 4]], "[[1,2],[3,4]]"],
        "shifted": [[5, 6], {"lower_bounds": [0], "elements": [5, 6]}, r#"{"lower_bounds":[0],"elements":[5,6]}"#],
        "box": [null, parcel, parcel],
        "spans": [null, [86_400_000_000_i64], [86_400_000_000_i64]],
        "lsn": [null, "0/1", "0/1"],
        "identifier": [null, "me", "me"],
        "masks": [null, ["BQ=="], ["BQ=="]],
    })
}

/// Takes out of a value what is meant to differ in every table.
fn without_ours(mut value: Json) -> Json {
    let remove = |object: &mut Json, names: &[&str]| {
        object.as_object_mut().into_iter().for_each(|fields| fields.retain(|name, _| !names.contains(&&**name)));
    };
    if let Some(fields) = value.pointer_mut("/schema/fields").and_then(Json::as_array_mut) {
        fields.retain(|field| field["field"] != "exact");
    }
    let envelope = if value.get("payload").is_some() { &mut value["payload"] } else { &mut value };
    remove(envelope, &["ts_ms", "ts_us", "ts_ns", "exact"]);
    let is_truncate = envelope["op"] == "t";
    if let Some(source) = envelope.get_mut("source") {
        // Debezium has the time of MySQL's statements only in milliseconds.
        if is_truncate && source["connector"] == "mysql" {
            for (name, unit) in [("ts_us", 1000), ("ts_ns", 1_000_000)] {
                source[name] = json!(source[name].as_i64().unwrap() / unit);
            }
        }
        let of_mysql = ["version", "server_id", "gtid", "file", "pos", "row", "thread"];
        for name in if source["connector"] == "mysql" { &of_mysql[..] } else { &["version", "lsn", "sequence"] } {
            *source.get_mut(name).expect(name) = Json::Null;
        }
    }
    value
}

/// Adds each place at which the two differ.
fn differences(path: String, theirs: &Json, ours: &Json, found: &mut Vec<String>) {
    match (theirs, ours) {
        (Json::Object(left), Json::Object(right)) if left.keys().eq(right.keys()) => {
            left.iter().for_each(|(name, value)| differences(format!("{path}/{name}"), value, &right[name], found));
        }
        (Json::Array(left), Json::Array(right)) if left.len() == right.len() => {
            for (index, (theirs, ours)) in left.iter().zip(right).enumerate() {
                let name = theirs["field"].as_str().map_or(index.to_string(), str::to_owned);
                differences(format!("{path}/{name}"), theirs, ours, found);
            }
        }
        _ if theirs != ours => found.push(format!("{path}: Debezium has {theirs}, and we have {ours}")),
        _ => {}
    }
}

/// What is to be the same in both of a table's topics.
fn comparable(table: &str, partitions: &[Vec<Record>]) -> Json {
    let describe = |(key, message): &Record| {
        // Only Debezium repeats a delete's header on its tombstone.
        let headers = if message.value.is_null() { &[][..] } else { &message.headers };
        json!({"key": key, "headers": headers, "value": without_ours(message.value.clone())})
    };
    let keyed = |records: &Vec<Record>| records.iter().filter(|(key, _)| !key.is_empty()).map(describe).collect();
    // A record without a key goes to any one partition there. Here a truncate goes to all, and has no tombstone.
    let keyless = partitions.iter().flatten().filter(|(key, message)| key.is_empty() && !message.value.is_null());
    let mut keyless: Vec<_> = keyless.map(describe).collect();
    keyless.sort_by_key(Json::to_string);
    keyless.dedup();
    let keyed: Vec<Json> = partitions.iter().map(keyed).collect();
    assert!(partitions.len() == PARTITIONS && partitions.iter().any(|records| !records.is_empty()), "{table}");
    json!({"keyed": keyed, "keyless": keyless})
}

/// An insert, a delete and a tombstone, in which Debezium's values are to differ from ours in just the listed ways.
fn check_losses(pair: &Pair, schemas: bool, found: &mut Vec<String>) {
    let [theirs, ours] = [&pair.theirs, &pair.ours].map(|partitions| partitions.concat());
    let losses = losses();
    for (records, side) in [(&theirs, 0), (&ours, 1 + usize::from(schemas))] {
        let [insert, delete] = [0, 1].map(|index| payload(&records[index].1.value));
        for (name, forms) in losses.as_object().unwrap() {
            differences(format!("losses/{side}/{name}"), &forms[side], &insert["after"][name], found);
        }
        let invented = if side == 0 { json!([42, ""]) } else { json!([null, null]) };
        assert_eq!(json!([delete["before"]["defaulted"], delete["before"]["required"]]), invented);
    }
    assert_eq!((&theirs[2], theirs.len()), (&ours[2], ours.len()));
}

/// Kafka Connect reads each key and value, finds it true to its schema, and loses nothing of it.
async fn check_round_trip(pairs: &[Pair], schemas: bool, folder: &Path, found: &mut Vec<String>) {
    let messages = pairs.iter().flat_map(|pair| pair.ours.iter().flatten());
    let all = messages.flat_map(|(_, message)| [&message.key, &message.value]);
    // Without a schema the converter has no type for a number beyond 64 bits.
    let is_narrow = |json: &Json| {
        json["after"]["ages"].is_null() && ["before", "after"].iter().all(|image| json[image]["huge"].is_null())
    };
    let is_read = |json: &&Json| !json.is_null() && (schemas || is_narrow(json));
    let sent: Vec<_> = all.filter(is_read).collect();
    std::fs::write(folder.join("lines"), sent.iter().map(|json| format!("{json}\n")).collect::<String>()).unwrap();
    let read = Process::run(java(folder, &["RoundTrip", &schemas.to_string(), "lines"])).await.succeeded().changes();
    differences("JsonConverter".into(), &json!(read), &json!(sent), found);
}

fn check_tables(pairs: &[Pair], check_losses: impl Fn(&Pair, &mut Vec<String>), found: &mut Vec<String>) {
    for pair in pairs {
        if pair.table == "losses" {
            check_losses(pair, found);
        } else {
            let [theirs, ours] = [&pair.theirs, &pair.ours].map(|partitions| comparable(&pair.table, partitions));
            differences(pair.table.clone(), &theirs, &ours, found);
        }
    }
}

async fn compare(schemas: bool) {
    let (database, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    database.execute(include_str!("tables.sql")).await;
    database.as_superuser("CREATE PUBLICATION peer FOR ALL TABLES").await;
    let slot = database.name();
    database.execute(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")).await;
    let tables = database.column("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1").await;
    let settings = format!("slot.name={slot}\npublication.name=peer");
    let origin = Origin { uri: database.uri(), schema: "public", tables, settings };
    let change = async || {
        for transaction in include_str!("changes.sql").split("\n\n") {
            database.execute(transaction).await;
        }
    };
    let (pairs, mut found) = (run_both(origin, change, schemas, folder.path()).await, Vec::new());
    check_tables(&pairs, |pair, found| check_losses(pair, schemas, found), &mut found);
    // Debezium requires an enum array's elements, which may be NULL, and trims a numeric outside the key too.
    let is_trimmed = |place: &str| place.starts_with("constant_keys/") && place.contains("/after/zeros");
    found.retain(|place| !place.contains("/labels/items/optional:") && !is_trimmed(place));

    let kinds = pairs.iter().find(|pair| pair.table == "kinds").unwrap().ours.concat();
    let first = kinds.iter().map(|(_, message)| payload(&message.value)).find(|it| it["after"]["id"] == 1).unwrap();
    let exact = json!({
        "bits": "10110", "any_bits": "1100000000", "tz": "01:02:03.5+05:30", "tz2": "01:02:03-01:00",
        "span": "P2Y3M-4DT5H6M7.000008S", "tzs": r#"["01:00:00+02:00"]"#,
    });
    assert_eq!(first["exact"], json!({"after": exact}));

    check_round_trip(&pairs, schemas, folder.path(), &mut found).await;
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn debezium_itself_gives_the_same_records_without_schemas() {
    compare(false).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn debezium_itself_gives_the_same_records_with_schemas() {
    compare(true).await;
}
