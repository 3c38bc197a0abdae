//! Event filters, column selectors and routing, which apply on the way to every sink.

use tidemill::{Changefeed, Column, ErrorKind, MemorySource, Runtime, Type, Value};

use crate::postgres::reader::{assert_error, line};

const SETTINGS: &str = r#"
    [[filter.event-filters]]
    matcher = ['app.users']
    ignore-event = ['delete']
    ignore-insert-value-expr = "age < 18 or secret = 'test'"

    [[filter.event-filters]]
    matcher = ['app.*']
    ignore-update-new-value-expr = "age is null"

    [sink]
    column-selectors = [{ matcher = ['app.users'], columns = ['*', '!sec*'] }]
    dispatchers = [{ matcher = ['app.users'], target-schema = 'copy_{schema}', target-table = '{table}_v2' }]
"#;

fn shop() -> (MemorySource, [std::sync::Arc<tidemill::Table>; 2]) {
    let source = MemorySource::new();
    let columns =
        || [Column::key("id", Type::Int64), Column::new("secret", Type::Text), Column::new("age", Type::Int64)];
    let tables = ["users", "pets"].map(|name| source.create_table("app", name, columns()).unwrap());
    (source, tables)
}

fn row(id: i64, secret: &str, age: Option<i64>) -> [Value<'_>; 3] {
    [Value::Int(id), Value::Text(secret), age.map_or(Value::Null, Value::Int)]
}

#[tokio::test]
async fn a_subscriber_gets_only_what_the_rules_leave_under_its_new_name() {
    let (source, [users, pets]) = shop();
    let runtime = Runtime::builder().ephemeral().source("memory", source.clone()).start().await.unwrap();
    let mut batches = runtime
        .subscribe(Changefeed::new("feed", "memory://").snapshot(tidemill::Snapshot::Never).settings(SETTINGS))
        .await
        .unwrap();
    let mut work = source.transaction();
    for (id, secret, age) in [(1, "a", Some(17)), (2, "test", Some(30)), (3, "b", None), (4, "c", Some(18))] {
        work = work.insert(&users, row(id, secret, age));
    }
    work = work.update(&users, row(4, "c", Some(18)), row(4, "c", None)).update(
        &users,
        row(3, "b", None),
        row(5, "b", Some(1)),
    );
    work.delete(&users, row(4, "c", None)).insert(&pets, row(1, "kept", Some(2))).commit().unwrap();

    let batch = batches.next().await.unwrap().unwrap();
    let expected = [
        "insert users_v2 (*id=3 age=Null)",
        "insert users_v2 (*id=4 age=18)",
        "delete users_v2 (*id=3 age=Null)",
        "insert users_v2 (*id=3 age=Null) (*id=5 age=1)",
        "insert pets (*id=1 secret='kept' age=2)",
    ];
    assert_eq!(Vec::from_iter(batch.changes().map(line)), expected);
    let table = batch.changes().next().unwrap().table();
    assert_eq!((table.to_string(), table.source_name().to_string()), ("copy_app.users_v2".into(), "app.users".into()));
    batch.ack();
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_filtered_batch_in_the_middle_of_a_transaction_does_not_end_it() {
    let (source, [users, _]) = shop();
    let runtime = Runtime::builder().ephemeral().source("memory", source.clone()).start().await.unwrap();
    let feed =
        Changefeed::new("feed", "memory://").snapshot(tidemill::Snapshot::Never).settings(SETTINGS).memory_quota(1);
    let (mut batches, filler) = (runtime.subscribe(feed).await.unwrap(), "x".repeat(600 << 10));
    let ages = [20, 1, 1, 1, 20].into_iter().zip(0..);
    ages.fold(source.transaction(), |work, (age, id)| work.insert(&users, row(id, &filler, Some(age))))
        .commit()
        .unwrap();
    let mut seen = 0;
    while seen < 2 {
        let batch = batches.next().await.unwrap().unwrap();
        seen += batch.changes().count();
        assert!(seen == 2 || !batch.ends_transaction());
        batch.ack();
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn rules_that_cannot_work_are_refused_at_once() {
    let runtime = Runtime::builder().ephemeral().source("memory", shop().0).start().await.unwrap();
    let filter = |rule| format!("filter.event-filters = [{{ matcher = ['*.*'], {rule} }}]");
    for (settings, words) in [
        (filter("ignore-event = ['delte']"), "did you mean \"delete\""),
        (filter("ignore-insert-value-expr = 'agee > 1'"), "did you mean \"age\""),
        (filter("ignore-insert-value-exp = 'age > 1'"), "ignore-insert-value-expr"),
        (filter("ignore-delete-value-expr = 'age >'"), "ends too soon"),
        (
            "sink.column-selectors = [{ matcher = ['*.*'], columns = ['age'] }]".into(),
            "leaves out id, which is in the key",
        ),
        ("sink.dispatchers = [{ matcher = ['*.*'], target-table = 'all' }]".into(), "are both routed to app.all"),
        ("sink.dispatchers = [{ matcher = ['*.*'], target-table = '{tabel}' }]".into(), "unknown placeholder"),
    ] {
        let error = runtime
            .create(
                Changefeed::new("feed", "memory://")
                    .snapshot(tidemill::Snapshot::Never)
                    .sink("blackhole://")
                    .settings(settings),
            )
            .await
            .unwrap_err();
        assert_error(&error, ErrorKind::Config, &[words]);
    }
    runtime.shutdown().await.unwrap();
}
