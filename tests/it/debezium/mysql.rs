//! The same comparison with Debezium's connector for MySQL.

use serde_json::{Value as Json, json};

use super::{Origin, Pair, check_round_trip, check_tables, differences, payload, run_both, without_ours};
use crate::support::mysql::{Flavor, Server};

/// The columns of `losses` as Debezium has them and as we do, without schemas and with them.
fn losses() -> Json {
    json!({
        "defaulted": [42, null, null],
        "huge": [-1, u64::MAX, u64::MAX.to_string()],
        "ancient": [978_307_200_000_i64, -62_135_596_800_000_i64, -62_135_596_800_000_i64],
        "no_year": [1900, 0, 0],
        "no_day": [null, "0000-00-00", "0000-00-00"],
        "no_moment": [null, "0000-00-00T00:00:00", "0000-00-00T00:00:00"],
        "no_stamp": [null, "0000-00-00T00:00:00Z", "0000-00-00T00:00:00Z"],
        "rounded": [f64::from(12.3_f32), 12.3, 12.3],
        "document": ["[10000000000000000000000,10000000]", "[1e22,10000000.0]", "[1e22,10000000.0]"],
        "label": [r"a\\b", r"a\b", r"a\b"],
    })
}

/// An insert, a delete and a tombstone, in which Debezium's values are to differ from ours in just the listed ways.
fn check_losses(pair: &Pair, schemas: bool, found: &mut Vec<String>) {
    let [theirs, ours] = [&pair.theirs, &pair.ours].map(|partitions| partitions.concat());
    for (records, side) in [(&theirs, 0), (&ours, 1 + usize::from(schemas))] {
        for (index, image) in ["after", "before"].into_iter().enumerate() {
            for (name, forms) in losses().as_object().unwrap() {
                let value = &payload(&records[index].1.value)[image][name];
                differences(format!("losses/{side}/{image}/{name}"), &forms[side], value, found);
            }
        }
    }
    assert_eq!((&theirs[2], theirs.len()), (&ours[2], ours.len()));
}

/// The log has no defaults, so a key's schema lacks them. That is to be the only difference, but it moves the record.
fn check_defaulted_key(pair: &Pair, found: &mut Vec<String>) {
    let [theirs, ours] = [&pair.theirs, &pair.ours].map(|partitions| {
        let [(key, message)] = &partitions.concat()[..] else { panic!("there should be one record") };
        json!([key, without_ours(message.value.clone())])
    });
    let without_default = theirs.to_string().replace(r#"\"default\":7,"#, "").replace(r#""default":7,"#, "");
    differences(pair.table.clone(), &without_default.parse().unwrap(), &ours, found);
}

async fn compare(schemas: bool) {
    let (server, folder) = (Server::start(Flavor::MySql, &[]).await, tempfile::tempdir().unwrap());
    server.execute(include_str!("mysql_tables.sql")).await;
    let tables = server.connect().await.column("SHOW TABLES").await;
    let origin = Origin { uri: server.uri(), schema: "shop", tables, settings: String::new() };
    let change = async || {
        for statements in include_str!("mysql_changes.sql").split("\n\n") {
            server.execute(statements).await;
        }
    };
    let (mut pairs, mut found) = (run_both(origin, change, schemas, folder.path()).await, Vec::new());
    check_round_trip(&pairs, schemas, folder.path(), &mut found).await;
    for pair in pairs.extract_if(.., |pair| schemas && pair.table == "defaulted_keys") {
        check_defaulted_key(&pair, &mut found);
    }
    check_tables(&pairs, |pair, found| check_losses(pair, schemas, found), &mut found);
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn debezium_itself_gives_the_same_records_without_schemas_on_mysql() {
    compare(false).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn debezium_itself_gives_the_same_records_with_schemas_on_mysql() {
    compare(true).await;
}
