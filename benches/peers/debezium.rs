//! How the Debezium embedded engine is set up and started.

use std::process::Command;
use std::sync::OnceLock;

use crate::server::{Engine, PUBLICATION, Server};
use crate::{HERE, Result, process};

const JVM_FLAGS: [&str; 4] =
    ["-XX:+UseParallelGC", "-Xms1g", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"];

/// What the engine is tuned for.
#[derive(Clone, Copy)]
pub enum Goal {
    /// Only to note its place in MySQL's log, and the tables' definitions there.
    Mark,
    Backlog,
    Latency,
    Snapshot,
}

/// Fetches the jars and compiles our consumer, the first time that it is called.
pub fn classpath() -> Result<&'static str> {
    static CLASSPATH: OnceLock<String> = OnceLock::new();
    if let Some(classpath) = CLASSPATH.get() {
        return Ok(classpath);
    }
    // Standard error is left to the user, who may be asked for a password by sudo.
    let built = Command::new(format!("{HERE}/debezium/build")).stderr(std::io::stderr()).output()?;
    if !built.status.success() {
        return Err("Debezium is not to be had: leave it out with --peers".into());
    }
    Ok(CLASSPATH.get_or_init(|| String::from_utf8_lossy(&built.stdout).trim().to_owned()))
}

/// Holds a place in the log under the name `slot`: a slot on PostgreSQL, and the engine's own files on MySQL.
pub fn reserve(server: &Server, slot: &str) -> Result {
    classpath()?;
    match server.engine {
        Engine::Postgres => server.create_slot(slot),
        Engine::MySql => process::run(&mut command(server, slot, Goal::Mark, 0, None)?).map(drop),
    }
}

/// The command that reads `rows` rows from a reserved place. With `brokers` it sends them to topics that start with
/// the slot's name.
pub fn command(server: &Server, slot: &str, goal: Goal, rows: u64, brokers: Option<&str>) -> Result<Command> {
    let (mode, batch, queue, poll_ms) = match goal {
        Goal::Mark => ("mark", 2048, 8192, 10),
        Goal::Backlog | Goal::Snapshot => ("backlog", 8192, 32768, 10),
        Goal::Latency => ("latency", 2048, 8192, 1),
    };
    let (uri, snapshot) = (&server.uri, if matches!(goal, Goal::Snapshot) { "initial" } else { "no_data" });
    let settings = format!(
        "uri={uri}
        snapshot.mode={snapshot}
        slot.name={slot}
        publication.name={PUBLICATION}
        topic.prefix={slot}
        converter.schemas.enable=false
        max.batch.size={batch}
        max.queue.size={queue}
        poll.interval.ms={poll_ms}"
    );
    let file = server.scratch.join(format!("{slot}.properties"));
    std::fs::write(&file, settings)?;
    let mut command = Command::new("java");
    command.current_dir(&server.scratch).args(JVM_FLAGS);
    command.args(["-cp", classpath()?, "Consumer", mode, &rows.to_string()]).arg(file).args(brokers);
    Ok(command)
}
