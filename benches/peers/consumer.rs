//! The programs under measurement. Each run of each has its own place in the log, taken before the changes that it reads.
//!
//! All but `pg_recvlogical` end their standard error with `N changes delivered`. On standard output:
//! - after a backlog, Debezium prints the rows, nanoseconds and CPU nanoseconds of its second half;
//! - for latency, Debezium and the host print one line when their first row arrives, and at the end each row's
//!   microseconds from commit to arrival, one to a line.

use std::process::Command;

use clap::ValueEnum;

use crate::broker::Topics;
use crate::process::{self, Ended};
use crate::server::{PUBLICATION, Server};
use crate::{Result, debezium, host, name};

const NOT_A_PROGRAM: &str = "native replication runs inside its target";
const STDOUT: &str = "stdout://";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Consumer {
    /// The binary, to blackhole://?protocol=debezium
    Tidemill,
    /// The binary, to stdout://
    Stdout,
    /// A host program on the library
    Host,
    /// PostgreSQL's own client, which parses nothing
    #[value(name = "pg_recvlogical")]
    Recvlogical,
    /// The Debezium embedded engine
    Debezium,
    /// A PostgreSQL subscription or a MySQL replica; for a copy, the server's own tools
    Native,
}

impl Consumer {
    pub fn label(self, destination: Destination) -> &'static str {
        match self {
            Self::Tidemill if destination == Destination::Kafka => "Tidemill to `kafka://…?protocol=debezium`",
            Self::Tidemill => "Tidemill to `blackhole://?protocol=debezium`",
            Self::Stdout => "Tidemill to `stdout://`",
            Self::Host => "Tidemill in a host program",
            Self::Recvlogical => "`pg_recvlogical`",
            Self::Debezium => "Debezium",
            Self::Native => "Native replication",
        }
    }
}

/// Where `tidemill` and `debezium` put their records.
#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Nowhere,
    Kafka,
}

/// What a run is to read.
#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub task: host::Task,
    pub rows: u64,
    /// The LSN at which the last row's transaction ends, if it is written already.
    pub end: Option<&'a str>,
}

/// One run of one consumer, holding its place in the server's log.
pub struct Run<'a> {
    pub consumer: Consumer,
    /// Of its slot, or of its data directory.
    pub name: String,
    pub topics: Option<Topics>,
    server: &'a Server,
}

impl<'a> Run<'a> {
    /// Takes the place: the run will read what is committed from now on.
    pub fn reserve(server: &'a Server, consumer: Consumer, destination: Destination, number: u32) -> Result<Self> {
        let name = format!("{}_{number}", name(consumer));
        let topics = (destination == Destination::Kafka).then(|| Topics::create(server, &name)).transpose()?;
        let run = Self { consumer, name, topics, server };
        match consumer {
            Consumer::Tidemill => drop(process::run(&mut run.binary(&run.sink()))?),
            Consumer::Stdout => drop(process::run(&mut run.binary(STDOUT))?),
            Consumer::Host => drop(process::run(&mut run.host(host::Task::Subscribe, 0)?)?),
            Consumer::Recvlogical => server.create_slot(&run.name)?,
            Consumer::Debezium => debezium::reserve(server, &run.name)?,
            Consumer::Native => return Err(NOT_A_PROGRAM.into()),
        }
        Ok(run)
    }

    pub fn command(&self, Reading { task, rows, end }: Reading) -> Result<Command> {
        match self.consumer {
            Consumer::Tidemill => Ok(self.binary(&self.sink())),
            Consumer::Stdout => Ok(self.binary(STDOUT)),
            Consumer::Host => self.host(task, rows),
            Consumer::Recvlogical => Ok(self.recvlogical(end.ok_or("pg_recvlogical reads only a backlog")?)),
            Consumer::Debezium => {
                let goal = if task == host::Task::Latency { debezium::Goal::Latency } else { debezium::Goal::Backlog };
                debezium::command(self.server, &self.name, goal, rows, self.brokers())
            }
            Consumer::Native => Err(NOT_A_PROGRAM.into()),
        }
    }

    /// Fails unless the consumer delivered exactly `rows` rows.
    pub fn check(&self, ended: &Ended, rows: u64) -> Result {
        // It counts nothing, but exits with success only at the end position.
        if self.consumer == Consumer::Recvlogical {
            return Ok(());
        }
        check_delivered(&self.name, ended, rows)
    }

    fn brokers(&self) -> Option<&str> {
        self.topics.as_ref().map(|topics| &*topics.brokers)
    }

    fn sink(&self) -> String {
        let topics = |brokers| format!("kafka://{brokers}/{}.{{schema}}.{{table}}", self.name);
        self.brokers().map_or("blackhole://".to_owned(), topics) + "?protocol=debezium"
    }

    fn binary(&self, sink: &str) -> Command {
        tidemill(self.server, &self.name, sink)
    }

    fn host(&self, task: host::Task, rows: u64) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([host::ROLE, &name(task), &rows.to_string(), &self.server.uri]);
        command.arg(self.server.scratch.join(&self.name));
        Ok(command)
    }

    fn recvlogical(&self, end: &str) -> Command {
        let mut command = self.server.program("pg_recvlogical");
        command.args(["--dbname", &self.server.uri, "--slot", &self.name, "--start", "--no-loop", "--endpos", end]);
        command.args([
            "-o",
            "proto_version=1",
            "-o",
            &format!("publication_names={PUBLICATION}"),
            "--file",
            "/dev/null",
        ]);
        command
    }
}

/// The binary, which carries what has been committed since its last run under this name.
pub fn tidemill(source: &Server, name: &str, sink: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidemill"));
    command.args(["run", "--source-uri", &source.uri_for_tidemill(), "--sink-uri", sink, "--snapshot", "never"]);
    command.args(["--until-caught-up", "--data-dir"]).arg(source.scratch.join(name));
    command
}

pub fn check_delivered(name: &str, ended: &Ended, rows: u64) -> Result {
    let counted = ended.stderr.lines().last().and_then(|line| line.split_once(" changes delivered"));
    let delivered = counted.and_then(|(before, _)| before.split_whitespace().last()?.parse().ok());
    if delivered == Some(rows) {
        Ok(())
    } else {
        Err(format!("{name} should have delivered {rows} changes, but said:\n{}", ended.stderr).into())
    }
}
