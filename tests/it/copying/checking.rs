//! `tidemill check`, and that `run` goes by the same findings.

use super::wide_table;
use crate::sql::{Db, Engine};
use crate::support::mysql::{Flavor, Server, on_both};
use crate::support::postgres::PrivateServer;
use crate::support::process::{Ended, Process, tidemill};

on_both!(every_binlog_setting_and_a_short_retention_are_listed);

async fn command(args: &[&str]) -> Ended {
    Process::run(tidemill(tempfile::tempdir().unwrap().path(), args)).await
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    assert_eq!(words.iter().find(|words| !text.contains(**words)), None, "{text}");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn every_unmet_prerequisite_of_both_sides_is_listed_with_its_fix() {
    let server = PrivateServer::start(&["wal_level=replica"]).await;
    let (source, target) = (server.database().await, Db::new(Engine::Postgres).await);
    let objects = "CREATE VIEW report AS SELECT 1; CREATE FUNCTION total() RETURNS int RETURN 1; GRANT SELECT ON t TO PUBLIC;
                   CREATE TRIGGER quiet BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()";
    source
        .execute(&format!("CREATE TABLE bare (n int); {}; {}; {objects}", wide_table("t", 1), wide_table("u", 1)))
        .await;
    let role = source.column("SELECT current_user").await.concat();
    source.as_superuser(&format!("ALTER ROLE {role} NOREPLICATION")).await;
    target.execute(&format!("{}; CREATE TABLE public.u (id int PRIMARY KEY)", wide_table("public.t", 1))).await;
    let uris = ["--source-uri", &source.uri(), "--sink-uri", &target.uri()];
    let fixes = [
        "ALTER SYSTEM SET wal_level = logical",
        "\" REPLICATION",
        "\"bare\" REPLICA IDENTITY FULL",
        "public.t already has rows",
        "ADD COLUMN \"n\"",
    ];
    let checked = command(&[&["check"], &uris[..]].concat()).await;
    assert_eq!(checked.status.code(), Some(1));
    assert_has(&checked.stdout, &fixes);
    assert_has(
        &checked.stdout,
        &[
            "5 prerequisites",
            "risk: max_slot_wal_keep_size",
            "public.report",
            "public.total",
            "quiet on",
            "grants on public.t",
        ],
    );
    let refused = command(&[&["run"], &uris[..]].concat()).await;
    assert_has(&refused.stderr, &fixes);
    let made = "SELECT nspname FROM pg_namespace WHERE nspname = 'tidemill' UNION ALL SELECT tablename FROM pg_tables WHERE tablename = 'bare'";
    assert_eq!((target.lines(made).await, source.publications().await), (vec![], vec![]));

    source.as_superuser("CREATE ROLE rds_superuser").await;
    let managed = command(&["check", "--json", "--source-uri", &source.uri()]).await;
    let fixes = managed.changes()[0]["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}\n", it["severity"], it["remedy"]))
        .collect::<String>();
    assert_has(
        &fixes,
        &["\"unmet\" \"set rds.logical_replication = 1 in the instance's parameter group", "GRANT rds_replication"],
    );
}

async fn every_binlog_setting_and_a_short_retention_are_listed(flavor: Flavor) {
    let options = ["--binlog-row-image=MINIMAL", "--binlog-row-metadata=MINIMAL", "--binlog-expire-logs-seconds=600"];
    let (source, target) = tokio::join!(Server::start(flavor, &options), Server::start(Flavor::MariaDb, &[]));
    source
        .execute(&format!(
            "{}; CREATE VIEW report AS SELECT 1; CREATE TABLE m (n int) ENGINE = MyISAM; INSERT INTO m VALUES (1)",
            wide_table("t", 99)
        ))
        .await;
    let check = async |source: &str, sink: &str| {
        command(&["check", "--source-uri", source, "--sink-uri", sink, "--catch-up-rate", "1"]).await
    };
    let checked = check(&source.uri(), &target.uri()).await;
    assert_eq!(checked.status.code(), Some(1));
    let expected = [
        "binlog_row_image = FULL",
        "binlog_row_metadata = FULL",
        "ENGINE = InnoDB",
        "kept for 600 seconds, and the copy may take",
    ];
    assert_has(&checked.stdout, &expected);
    assert_has(
        &checked.stdout,
        &["GRANT LOCK TABLES", "may not make shop.t", "TO 'cdc'@'127.0.0.1'", "not copied: views report"],
    );
    source
        .execute("SET GLOBAL binlog_row_image = FULL, GLOBAL binlog_row_metadata = FULL; ALTER TABLE m ENGINE = InnoDB")
        .await;
    assert_has(&check(&source.uri(), &target.admin_uri()).await.succeeded().stdout, &["All prerequisites are met"]);
}
