//! A Kafka broker that tests may freeze, kill and restart. They share it, one at a time.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::JoinHandle;

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::proxy::listener;
use super::{eventually, server_setting};

static BROKER: Mutex<Option<Broker>> = Mutex::const_new(None);

/// It has the settings of the broker that `tests/run` starts, and ends with the test process.
pub struct Broker {
    /// The listener that advertises itself.
    pub address: String,
    /// The listener that advertises [`front`](Self::front).
    pub behind_proxy: String,
    /// Where a test's proxy accepts.
    pub front: TcpListener,
    home: PathBuf,
    /// Its id, and the thread that waits for it.
    process: Option<(u32, JoinHandle<()>)>,
}

impl Broker {
    /// Waits until no other test has it, and gives it running.
    pub async fn take() -> MappedMutexGuard<'static, Self> {
        let mut broker = MutexGuard::map(BROKER.lock().await, |broker| broker.get_or_insert_with(Self::prepare));
        // The test before may have failed in mid-outage.
        match broker.process {
            Some(_) => broker.thaw(),
            None => broker.start().await,
        }
        broker
    }

    fn prepare() -> Self {
        let (front, free) = (listener(), [listener(), listener(), listener()]);
        let [address, behind_proxy, controller] = free.map(|port| port.local_addr().unwrap().to_string());
        let shared = PathBuf::from(server_setting("TIDEMILL_TEST_KAFKA_SETTINGS"));
        // `tests/run` removes that folder.
        let home = tempfile::tempdir_in(shared.parent().unwrap()).unwrap().keep();
        // The last line for a key wins. A restarted broker must wait out its old session, so that is short.
        let settings = format!(
            "{}
            listeners=PLAINTEXT://{address},PROXIED://{behind_proxy},CONTROLLER://{controller}
            advertised.listeners=PLAINTEXT://{address},PROXIED://{}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT
            controller.quorum.voters=1@{controller}
            log.dirs={}
            broker.heartbeat.interval.ms=500
            broker.session.timeout.ms=4000",
            fs::read_to_string(&shared).unwrap(),
            front.local_addr().unwrap(),
            home.join("data").display(),
        );
        fs::write(home.join("settings"), settings).unwrap();
        let format = "kafka.tools.StorageTool format --cluster-id TidemillTestCluster00B --config settings";
        assert!(java(&home, format).status().unwrap().success(), "{}", log(&home));
        Self { address, behind_proxy, front, home, process: None }
    }

    /// Starts it, and waits until it takes requests. Its partitions and coordinators may need longer.
    pub async fn start(&mut self) {
        let (mut command, (report, started)) = (java(&self.home, "kafka.Kafka settings"), std::sync::mpsc::channel());
        // The kernel kills it when the thread that started it ends, so that cannot be a test's.
        let keeper = std::thread::spawn(move || {
            let mut child = command.spawn().unwrap();
            report.send(child.id()).unwrap();
            child.wait().unwrap();
        });
        let (_, keeper) = self.process.insert((started.recv().unwrap(), keeper));
        eventually("the broker has started", async || {
            let log = log(&self.home);
            assert!(!keeper.is_finished(), "{log}");
            log.contains("Kafka Server started").then_some(())
        })
        .await;
    }

    pub fn freeze(&self) {
        self.signal(libc::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(libc::SIGCONT);
    }

    pub fn kill(&mut self) {
        self.signal(libc::SIGKILL);
        self.process.take().unwrap().1.join().unwrap();
    }

    fn signal(&self, signal: i32) {
        let (id, keeper) = self.process.as_ref().expect("the broker was started");
        assert!(!keeper.is_finished(), "the broker has ended: {}", log(&self.home));
        // SAFETY: it takes no pointer, and the id is that of a child which is still being waited for.
        unsafe { libc::kill(id.cast_signed(), signal) };
    }
}

/// A program from the broker's class path. Its output replaces the log.
fn java(home: &Path, arguments: &str) -> Command {
    let (mut command, log) = (Command::new("setsid"), fs::File::create(home.join("log")).unwrap());
    command.args(["setpriv", "--pdeathsig", "KILL"]).args(server_setting("TIDEMILL_TEST_KAFKA_JAVA").lines());
    command.args(arguments.split(' ')).current_dir(home);
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
    command
}

fn log(home: &Path) -> String {
    String::from_utf8_lossy(&fs::read(home.join("log")).unwrap()).into_owned()
}
