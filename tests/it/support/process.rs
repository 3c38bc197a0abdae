//! Child processes: the binary, the examples and PostgreSQL's tools. Each is killed when its handle is dropped.

use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

use super::{PATIENCE, eventually, server_setting};

/// `tidemill`, with no settings from the test's own environment.
pub fn tidemill(folder: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidemill"));
    command.args(args).current_dir(folder).env_clear().env("TMPDIR", folder);
    command
}

/// An example, which `cargo test` builds unless it is told to build only the tests.
pub fn example(name: &str, args: &[&str]) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_BIN_EXE_tidemill")).with_file_name("examples").join(name));
    command.args(args);
    command
}

pub fn pgbench(args: &[&str]) -> Command {
    let mut command = Command::new(PathBuf::from(server_setting("TIDEMILL_TEST_PG_BIN")).join("pgbench"));
    command.args(args);
    command
}

/// A running process, and all that it has written so far.
pub struct Process {
    child: Child,
    output: [Arc<Mutex<String>>; 2],
    readers: Vec<JoinHandle<()>>,
}

/// A process that has ended.
#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

fn collect(pipe: impl AsyncRead + Unpin + Send + 'static, text: Arc<Mutex<String>>) -> JoinHandle<()> {
    tokio::spawn(async move {
        let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
        // A last line without its end was cut off by a kill.
        while pipe.read_until(b'\n', &mut line).await.is_ok() && line.ends_with(b"\n") {
            text.lock().push_str(&String::from_utf8(std::mem::take(&mut line)).unwrap());
        }
    })
}

impl Process {
    pub fn start(command: Command) -> Self {
        Self::start_into(command, Stdio::piped())
    }

    pub fn start_into(mut command: Command, stdout: impl Into<Stdio>) -> Self {
        let spawned = command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let (mut child, output) =
            (spawned.unwrap_or_else(|error| panic!("{command:?}: {error}")), <[Arc<Mutex<String>>; 2]>::default());
        let stdout = child.stdout.take().map(|pipe| collect(pipe, output[0].clone()));
        let stderr = child.stderr.take().map(|pipe| collect(pipe, output[1].clone()));
        Self { child, output, readers: stdout.into_iter().chain(stderr).collect() }
    }

    /// Runs a command to its end.
    pub async fn run(command: Command) -> Ended {
        Self::start(command).wait().await
    }

    /// Waits for the first line, on either output, that contains `words`.
    pub async fn line(&mut self, words: &str) -> String {
        eventually(&format!("a line says {words:?}"), async || {
            let ended = self.readers.iter().all(JoinHandle::is_finished);
            let find =
                |text: &Arc<Mutex<String>>| text.lock().lines().find(|line| line.contains(words)).map(str::to_owned);
            let found = self.output.iter().find_map(find);
            assert!(found.is_some() || !ended, "it ended without {words:?}: {:?}", self.output[1].lock());
            found
        })
        .await
    }

    /// Waits until `tidemill run` has started its changefeed.
    pub async fn ready(mut self) -> Self {
        self.line("delivering changes after").await;
        self
    }

    /// The most memory that it has had at once, in bytes.
    pub fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id().unwrap())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")).unwrap();
        kib.parse::<u64>().unwrap() << 10
    }

    /// The whole lines that it has written to standard output so far.
    pub fn stdout(&self) -> String {
        self.output[0].lock().clone()
    }

    pub fn send(&self, signal: i32) {
        // SAFETY: it takes no pointer, and the id is that of a child which has not been waited for.
        unsafe { libc::kill(self.child.id().unwrap().cast_signed(), signal) };
    }

    pub async fn signal(self, signal: i32) -> Ended {
        self.send(signal);
        self.wait().await
    }

    pub async fn wait(mut self) -> Ended {
        let status = tokio::time::timeout(PATIENCE, self.child.wait()).await;
        let status = status.unwrap_or_else(|_| panic!("it did not end: {:?}", self.output[1].lock())).unwrap();
        for reader in self.readers {
            reader.await.unwrap();
        }
        let [stdout, stderr] = self.output.map(|text| std::mem::take(&mut *text.lock()));
        Ended { status, stdout, stderr }
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self
    }

    /// Each line of standard output, as JSON.
    pub fn changes(&self) -> Vec<serde_json::Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
