//! Reaching a server and logging in, and what is said when that fails.

use tidemill::ErrorKind::{self, Config, Denied, Prerequisite, Unavailable};
use tidemill::Source;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::reader::{Feed, TABLE, assert_error, database, source, table_id};
use crate::support::postgres::{Database, PrivateServer};
use crate::support::tls::certify;

async fn assert_refused(uri: &str, kind: ErrorKind, words: &str) {
    assert_error(&source(uri).identify().await.expect_err(uri), kind, &[words]);
}

async fn assert_capture_refused(db: &Database, kind: ErrorKind, words: &str) {
    let source = source(&db.uri());
    assert_error(&source.capture(&[table_id(&source, "t").await]).await.unwrap_err(), kind, &[words]);
    source.remove().await.unwrap();
    assert_eq!((db.slots().await, db.publications().await), (vec![], vec![]));
}

/// A server of ours that answers each login with these bytes, and then says nothing.
async fn scripted(answer: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Ok((mut socket, _)) = listener.accept().await {
            assert_ne!(socket.read(&mut [0; 1024]).await.unwrap(), 0);
            socket.write_all(&answer).await.unwrap();
            open.push(socket);
        }
    });
    address
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_wrong_login_or_privilege_is_named_with_its_fix() {
    let db = database(TABLE).await;
    let (uri, name) = (db.uri(), db.name());
    assert_refused(&uri.replace("secret", "secret2"), Denied, "correct the user or the password").await;
    assert_refused(&uri.replace(":hunter2-secret", ""), Denied, "TIDEMILL_SOURCE_PASSWORD").await;
    assert_refused(&format!("{uri}x"), Config, "correct the database name").await;
    assert_refused(&format!("{uri}?sslmode=require"), Prerequisite, "does not offer TLS").await;
    assert_refused(&format!("{uri}?channel_binding=require"), Denied, "channel binding").await;
    assert_refused(&format!("{uri}?options=-c%20nonsense=1"), Config, "nonsense").await;

    db.as_superuser(&format!("REVOKE CREATE ON DATABASE {name} FROM {name}")).await;
    assert_capture_refused(&db, Denied, "GRANT CREATE ON DATABASE").await;
    db.as_superuser(&format!("ALTER ROLE {name} NOREPLICATION")).await;
    assert_capture_refused(&db, Denied, &format!("ALTER ROLE \"{name}\" REPLICATION")).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_server_that_is_not_set_up_is_named_with_its_fix() {
    let mut server = PrivateServer::start(&["wal_level = replica"]).await;
    let mut db = server.database().await;
    db.execute(TABLE).await;
    assert_capture_refused(&db, Prerequisite, "ALTER SYSTEM SET wal_level = logical").await;
    db.execute("SELECT pg_create_physical_replication_slot('taken')").await;
    for (setting, kind, words) in [
        ("max_replication_slots = 1", Prerequisite, "raise max_replication_slots"),
        ("max_wal_senders = 0", Unavailable, "raise max_wal_senders"),
    ] {
        server.configure(&["wal_level = logical", setting]);
        server.restart().await;
        db.reconnect().await;
        assert_capture_refused(&db, kind, words).await;
    }
    server.stop().await;
    assert_refused(&db.uri(), Unavailable, &format!("cannot connect to PostgreSQL at {}", db.address())).await;
}

#[tokio::test]
async fn what_is_not_a_usable_server_is_refused() {
    let old = b"R\0\0\0\x08\0\0\0\0S\0\0\0\x18server_version\x0013.9\0Z\0\0\0\x05I";
    let unproven = b"R\0\0\0\x17\0\0\0\x0aSCRAM-SHA-256\0\0R\0\0\0\x08\0\0\0\0";
    for (answer, mode, kind, words) in [
        (&old[..], "disable", Prerequisite, "PostgreSQL 13"),
        (unproven, "disable", ErrorKind::Data, "in the middle of SCRAM"),
        (b"R\0\0\0\x08\0\0\0\x07", "disable", Denied, "GSSAPI"),
        (b"HTTP/1.1 400 Bad Request\r\n", "prefer", Unavailable, "does not speak"),
        (b"", "prefer", Unavailable, "no answer in 1s"),
    ] {
        let address = scripted(answer.to_vec()).await;
        assert_refused(&format!("postgres://u:p@{address}/d?sslmode={mode}&connect_timeout=1"), kind, words).await;
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn every_way_of_logging_in_reaches_the_same_log() {
    let mut server = PrivateServer::prepare(&["password_encryption = md5"]);
    let rules = "local all all password\nhost all postgres 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 md5\n";
    server.write("data/pg_hba.conf", rules.as_bytes());
    server.resume().await;
    let db = server.database().await;
    db.execute(TABLE).await;
    let (name, folder, port) = (db.name(), server.folder().display(), server.port());
    let socket = format!("postgres:///{name}?host={folder}&port={port}&user={name}&password={}", Database::PASSWORD);
    let second = db.uri().replace('@', &format!("@{},", scripted(b"?".to_vec()).await)) + "?application_name=mine";
    let identity = source(&db.superuser_uri()).identify().await.unwrap();
    for (id, uri) in [db.uri(), socket, second].iter().enumerate() {
        let mut feed = Feed::start_on(source(uri), &["t"]).await;
        assert_eq!(feed.source.identify().await.unwrap(), identity);
        db.execute(&format!("INSERT INTO t VALUES ({id}, 0)")).await;
        assert_eq!(feed.lines().await, [format!("insert t (*id={id} v=0)")]);
        let named = db.column("SELECT 1 FROM pg_stat_replication WHERE application_name = 'mine'").await;
        assert_eq!(named.len(), usize::from(id == 2));
    }
    assert_ne!(source(&server.superuser_uri()).identify().await.unwrap(), identity);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn each_sslmode_checks_what_it_promises() {
    let mut server = PrivateServer::start(&[]).await;
    let db = server.database().await;
    db.execute(TABLE).await;
    let files = tempfile::tempdir().unwrap();
    let folder = files.path();
    certify(folder, "ca", "authority", "sha256", None);
    certify(folder, "own", "stranger", "sha512", None);
    certify(folder, "server", "server", "sha384", Some("ca"));
    certify(folder, "client", db.name(), "sha256", Some("ca"));
    let install = |server: &PrivateServer, from: &str, to: &str| {
        server.write(&format!("data/{to}"), &std::fs::read(folder.join(from)).unwrap());
    };
    for name in ["ca.crt", "server.crt", "server.key"] {
        install(&server, name, name);
    }
    server.configure(&["ssl = on", "ssl_ca_file = 'ca.crt'"]);
    server.write(
        "data/pg_hba.conf",
        b"hostssl postgres all 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 scram-sha-256\n",
    );
    server.restart().await;

    let uri = |query: &str| format!("{}?{}", db.uri(), query.replace('@', &format!("{}/", folder.display())));
    let by_name = |query: &str| uri(query).replace("127.0.0.1", "localhost");
    let by_certificate = |query: &str| uri(query).replace(":hunter2-secret", "") + "&dbname=postgres";
    for good in [
        uri(""),
        uri("sslmode=allow"),
        uri("sslmode=require&channel_binding=require"),
        uri("sslmode=require&channel_binding=disable"),
        uri("sslmode=verify-full&sslrootcert=@ca.crt"),
        by_name("sslmode=verify-ca&sslrootcert=@ca.crt"),
        by_certificate("sslcert=@client.crt&sslkey=@client.key"),
    ] {
        source(&good).identify().await.expect(&good);
    }
    for (bad, kind, words) in [
        (uri("sslmode=disable"), Denied, "pg_hba.conf"),
        (uri("sslmode=verify-full"), Denied, "sslrootcert"),
        (uri("sslmode=require&sslrootcert=@own.crt"), Denied, "was not accepted"),
        (uri("sslmode=verify-ca&sslrootcert=@missing.crt"), Config, "missing.crt"),
        (by_name("sslmode=verify-full&sslrootcert=@ca.crt"), Denied, "localhost"),
        (by_certificate("sslmode=require"), Denied, "certificate"),
    ] {
        assert_refused(&bad, kind, words).await;
    }

    install(&server, "own.crt", "server.crt");
    install(&server, "own.key", "server.key");
    server.write("data/pg_hba.conf", b"host all all 127.0.0.1/32 scram-sha-256\n");
    server.restart().await;
    let pinned = uri("sslmode=verify-full&sslrootcert=@own.crt&channel_binding=require");
    let mut feed = Feed::start_on(source(&pinned), &["t"]).await;
    db.as_superuser("INSERT INTO t SELECT generate_series(1, 20000)").await;
    assert_eq!(feed.lines().await.len(), 20000);
    assert_eq!(db.as_superuser("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)").await, ["t"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_connection_that_goes_silent_fails_the_stream() {
    let db = database(TABLE).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let uri = db.uri().replace(db.address(), &listener.local_addr().unwrap().to_string());
    // Each signal silences the connections that are open, without closing them.
    let (silence, server) = (watch::Sender::new(()), db.address().to_owned());
    let signals = silence.clone();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let (mut far, mut silenced) = (TcpStream::connect(&server).await.unwrap(), signals.subscribe());
            tokio::spawn(async move {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                    _ = silenced.changed() => std::future::pending().await,
                }
            });
        }
    });
    let mut feed = Feed::start_on(source(&uri), &["t"]).await;
    feed.events().await;
    silence.send_replace(());
    assert_error(&feed.live().await.error().await, Unavailable, &["went silent"]);
}
