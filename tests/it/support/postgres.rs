//! A database of its own for each test, on the shared PostgreSQL or on a private one.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use super::{PATIENCE, eventually, server_setting};

pub async fn connect(uri: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(uri, NoTls).await.expect("PostgreSQL takes a connection");
    tokio::spawn(connection);
    client
}

/// The first column of every row, as text; NULL is empty.
pub async fn column(client: &Client, sql: &str) -> Vec<String> {
    let messages = client.simple_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    let first = |message| match message {
        SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
        _ => None,
    };
    messages.into_iter().filter_map(first).collect()
}

/// A fresh database, owned by a fresh role of the same name that has LOGIN and REPLICATION and is no superuser.
/// Both are dropped with it.
pub struct Database {
    name: String,
    /// `user:password` of a superuser.
    superuser: String,
    address: String,
    client: Client,
    on_shared_server: bool,
}

impl Database {
    pub const PASSWORD: &str = "hunter2-secret";

    /// On the shared server.
    pub async fn create() -> Self {
        Self::create_on(&server_setting("TIDEMILL_TEST_POSTGRES"), true, "").await
    }

    /// On the shared server, with these options of CREATE DATABASE.
    pub async fn create_with(options: &str) -> Self {
        Self::create_on(&server_setting("TIDEMILL_TEST_POSTGRES"), true, options).await
    }

    async fn create_on(server: &str, on_shared_server: bool, options: &str) -> Self {
        let (superuser, rest) = server.trim_start_matches("postgres://").split_once('@').expect("a URI with a user");
        let address = rest.split('/').next().unwrap().to_owned();
        let (name, password) = (format!("test_{:012x}", fastrand::u64(..1 << 48)), Self::PASSWORD);
        let admin = connect(server).await;
        column(&admin, &format!("CREATE ROLE {name} LOGIN REPLICATION PASSWORD '{password}'")).await;
        column(&admin, &format!("CREATE DATABASE {name} OWNER {name} TEMPLATE template0 {options}")).await;
        let client = connect(&format!("postgres://{name}:{password}@{address}/{name}")).await;
        let database = Self { name, superuser: superuser.to_owned(), address, client, on_shared_server };
        database.as_superuser(&format!("ALTER SCHEMA public OWNER TO {}", database.name)).await;
        database
    }

    /// The name of the database, and of its role.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `host:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The source URI, as the owning role. It has no query part.
    pub fn uri(&self) -> String {
        format!("postgres://{0}:{1}@{2}/{0}", self.name, Self::PASSWORD, self.address)
    }

    pub fn superuser_uri(&self) -> String {
        format!("postgres://{}@{}/{}", self.superuser, self.address, self.name)
    }

    /// A connection as the owning role.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// A further connection as the owning role.
    pub async fn connect(&self) -> Client {
        connect(&self.uri()).await
    }

    /// Replaces the connection, after a restart of the server.
    pub async fn reconnect(&mut self) {
        self.client = self.connect().await;
    }

    /// Runs statements as the owning role. Several in one call are one transaction.
    pub async fn execute(&self, sql: &str) {
        self.column(sql).await;
    }

    /// The first column of every row, as text.
    pub async fn column(&self, sql: &str) -> Vec<String> {
        column(&self.client, sql).await
    }

    /// As [`column`](Self::column), as a superuser.
    pub async fn as_superuser(&self, sql: &str) -> Vec<String> {
        column(&connect(&self.superuser_uri()).await, sql).await
    }

    /// The server's major version.
    pub async fn version(&self) -> u32 {
        self.column("SHOW server_version_num").await[0].parse::<u32>().unwrap() / 10_000
    }

    /// The names of this database's replication slots.
    pub async fn slots(&self) -> Vec<String> {
        self.column("SELECT slot_name FROM pg_replication_slots WHERE database = current_database() ORDER BY 1").await
    }

    /// The names of its publications.
    pub async fn publications(&self) -> Vec<String> {
        self.column("SELECT pubname FROM pg_publication ORDER BY 1").await
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if !self.on_shared_server {
            return;
        }
        let (name, server) = (&self.name, format!("postgres://{}@{}/postgres", self.superuser, self.address));
        let remove = async || {
            let admin = connect(&server).await;
            column(&admin, &format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false")).await;
            eventually("the database can be dropped", async || {
                let sessions =
                    format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'");
                column(&admin, &sessions).await;
                admin.batch_execute(&format!("DROP DATABASE {name}")).await.ok()
            })
            .await;
            column(&admin, &format!("DROP ROLE {name}")).await;
        };
        // The test's own runtime cannot be blocked on, and may be unwinding.
        let run = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(remove());
        std::thread::scope(|scope| scope.spawn(run).join().ok());
    }
}

/// A PostgreSQL of a test's own, for what would disturb others: its settings, TLS, restarts, promotion, and writing
/// transactions that stay open. It ends with the thread that started it.
pub struct PrivateServer {
    home: TempDir,
    port: u16,
    process: Option<Child>,
}

impl PrivateServer {
    /// Starts one with logical decoding, SCRAM over TCP, a socket in [`folder`](Self::folder), and these further lines
    /// of postgresql.conf.
    pub async fn start(settings: &[&str]) -> Self {
        let mut server = Self::prepare(settings);
        server.resume().await;
        server
    }

    /// As [`start`](Self::start), but it does not run until [`resume`](Self::resume).
    pub fn prepare(settings: &[&str]) -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self { home: tempfile::tempdir().unwrap(), port, process: None };
        server.hand_over(server.folder());
        server.write("password", Database::PASSWORD.as_bytes());
        let options = "--pgdata data --username postgres --pwfile password --auth scram-sha-256 --encoding UTF8";
        let output = server.command("initdb").args(options.split(' ')).args(["--no-locale", "--no-sync"]).output();
        assert!(output.as_ref().is_ok_and(|output| output.status.success()), "{output:?}");
        let sockets = format!("unix_socket_directories = '{}'", server.folder().display());
        server.configure(&[&format!("port = {port}"), &sockets, "listen_addresses = '127.0.0.1'"]);
        server.configure(&["wal_level = logical", "fsync = off", "shared_buffers = 16MB"]);
        server.configure(settings);
        server
    }

    /// Appends to postgresql.conf, for the next start.
    pub fn configure(&self, settings: &[&str]) {
        let mut file = fs::OpenOptions::new().append(true).open(self.folder().join("data/postgresql.conf")).unwrap();
        writeln!(file, "{}", settings.join("\n")).unwrap();
    }

    /// The folder that holds `data` and the Unix socket.
    pub fn folder(&self) -> &Path {
        self.home.path()
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Writes a file under [`folder`](Self::folder) that only the server's user may read.
    pub fn write(&self, name: &str, contents: &[u8]) {
        let path = self.folder().join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        self.hand_over(&path);
    }

    pub fn superuser_uri(&self) -> String {
        format!("postgres://postgres:{}@127.0.0.1:{}/postgres", Database::PASSWORD, self.port)
    }

    pub async fn database(&self) -> Database {
        Database::create_on(&self.superuser_uri(), false, "").await
    }

    /// Starts the server, and waits until it takes connections.
    pub async fn resume(&mut self) {
        let log = self.folder().join("log");
        let output = fs::OpenOptions::new().create(true).append(true).open(&log).unwrap();
        let spawned = self.command("postgres").args(["-D", "data"]).stdout(Stdio::null()).stderr(output).spawn();
        let (state, process) = (self.folder().join("data/postmaster.pid"), self.process.insert(spawned.unwrap()));
        eventually("the server is ready", async || {
            assert!(process.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            fs::read_to_string(&state).ok().filter(|state| state.contains("\nready"))
        })
        .await;
    }

    /// A fast shutdown, which waits for the walsenders.
    pub async fn stop(&mut self) {
        self.signal(libc::SIGINT);
        let process = self.process.as_mut().expect("the server is running");
        eventually("the server has shut down", async || process.try_wait().unwrap()).await;
        self.process = None;
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.resume().await;
    }

    /// Copies a stopped server's folder, slots and all, replacing `to`. The live one is `data`.
    pub fn copy_folder(&self, from: &str, to: &str) {
        fs::remove_dir_all(self.folder().join(to)).ok();
        assert!(Command::new("cp").args(["-a", from, to]).current_dir(self.folder()).status().unwrap().success());
    }

    /// Starts a stopped server as a standby.
    pub async fn resume_as_standby(&mut self) {
        self.write("data/standby.signal", b"");
        self.resume().await;
    }

    /// Promotes a standby, which starts a new timeline.
    pub async fn promote(&self) {
        assert_eq!(column(&connect(&self.superuser_uri()).await, "SELECT pg_promote()").await, ["t"]);
    }

    fn is_root(&self) -> bool {
        fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
    }

    /// PostgreSQL refuses to run as root.
    fn hand_over(&self, path: &Path) {
        if self.is_root() {
            assert!(Command::new("chown").arg("postgres:").arg(path).status().unwrap().success());
        }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "QUIT"]).current_dir(self.folder()).stdin(Stdio::null());
        if self.is_root() {
            command.args(["--reuid", "postgres", "--regid", "postgres", "--clear-groups"]);
        }
        command.arg(PathBuf::from(server_setting("TIDEMILL_TEST_PG_BIN")).join(program));
        command
    }

    fn signal(&self, signal: i32) {
        if let Some(process) = &self.process {
            // SAFETY: it takes no pointer, and the id is that of a child which has not been waited for.
            unsafe { libc::kill(process.id().cast_signed(), signal) };
        }
    }
}

impl Drop for PrivateServer {
    fn drop(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        let running =
            |server: &mut Self| server.process.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)));
        if running(self) {
            self.signal(libc::SIGQUIT);
        }
        while running(self) && Instant::now() < deadline {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}
